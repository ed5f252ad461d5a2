"""A reader to which only some series exist. It is the one place where a team's view is enforced on reads."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import pyarrow as pa

from promlake.common.units import DAY_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.batch import MetricMetadata
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Selector, intersect
from promlake.storage.head.changes import Changes
from promlake.storage.index.cardinality import SeriesCounts

from .reader import DaySeries, Reader
from .selection import Selection

# Metadata has no labels, so the series of its metric say whose it is. All of history would take too long.
_METADATA_DAYS = 7


def metadata_span_ms(reader: Reader) -> tuple[int, int]:
    days = reader.days(MIN_TIME_MS, MAX_TIME_MS)[-_METADATA_DAYS:] or [0]
    return days[0] * DAY_MS, (days[-1] + 1) * DAY_MS - 1


class RestrictedReader(Reader):
    """It adds `within` to all selectors, and so costs what those matchers would cost in a query.

    It forwards nothing by default, so that a method that readers gain cannot pass it unfiltered.
    """

    def __init__(self, reader: Reader, within: Sequence[Selector]) -> None:
        self._reader, self.within = reader, within
        self.change_count = reader.change_count

    def close(self) -> None:
        self._reader.close()

    @property
    def changes(self) -> Changes:
        return self._reader.changes

    @property
    def warnings(self) -> list[str]:
        return self._reader.warnings

    def without_warnings(self) -> AbstractContextManager[None]:
        return self._reader.without_warnings()

    def finish_selecting(self) -> None:
        self._reader.finish_selecting()

    def accept_partial(self) -> None:
        self._reader.accept_partial()

    def absent_writers(self, start_ms: int, end_ms: int) -> frozenset[str]:
        return self._reader.absent_writers(start_ms, end_ms)

    def metadata(self) -> Mapping[str, MetricMetadata]:
        known = self._reader.metadata()
        metrics = set(self.label_values(METRIC_NAME, [], *metadata_span_ms(self)).to_pylist())
        return {name: entry for name, entry in known.items() if not metrics.isdisjoint(entry.metrics(name))}

    def select(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None = None
    ) -> Selection:
        return self._reader.select(intersect(selectors, self.within), start_ms, end_ms, limit)

    def days(self, start_ms: int, end_ms: int) -> list[int]:
        return self._reader.days(start_ms, end_ms)

    def select_in_day(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> DaySeries:
        return self._reader.select_in_day(intersect(selectors, self.within), start_ms, end_ms)

    def count_series(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, stop_after: int | None = None
    ) -> int:
        return self._reader.count_series(intersect(selectors, self.within), start_ms, end_ms, stop_after)

    def count_index_rows(self, start_ms: int, end_ms: int) -> int:
        """Here every lookup has selectors, and is priced like one."""
        return self.count_series([], start_ms, end_ms)

    def label_names(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> list[str]:
        return self._reader.label_names(intersect(selectors, self.within), start_ms, end_ms)

    def label_values(
        self, name: str, selectors: Sequence[Selector], start_ms: int, end_ms: int
    ) -> pa.StringArray:
        return self._reader.label_values(name, intersect(selectors, self.within), start_ms, end_ms)

    def cardinality(self, start_ms: int, end_ms: int, selectors: Sequence[Selector] = ()) -> SeriesCounts:
        return self._reader.cardinality(start_ms, end_ms, intersect(selectors, self.within))
