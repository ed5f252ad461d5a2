"""What changed in the number of series between two times, and which metrics take the disk."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from promlake.common.units import MIB, MINUTE_MS
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange, SeriesCount
from promlake.query.meter import Cost
from promlake.storage.index.cardinality import SeriesCounts
from promlake.storage.maintenance.metric_sizes import MetricSize

from .cardinality import count_up_to_cap
from .envelope import Envelope
from .lookups import parse_matches

# Long enough for every target to have been scraped. The index then rounds it out to whole hours.
_ACTIVE_MS = 5 * MINUTE_MS
# A guess, which keeps it out of the way of small reads. It holds one row group at a time.
_WEIGHING = Cost(samples=100_000_000, memory_bytes=64 * MIB)


class Growth(Read):
    """The first `limit` changes of each kind, from the largest rise down."""

    def __init__(self, matches: Sequence[str], before_ms: int, after_ms: int, limit: int) -> None:
        text = " ".join(["console/growth", *matches])
        super().__init__(Kind.CARDINALITY, text, key=(tuple(matches), before_ms, after_ms, limit))
        self._matches, self._limit = matches, limit
        self._spans_ms = [(time_ms - _ACTIVE_MS, time_ms) for time_ms in (before_ms, after_ms)]

    def parse(self) -> Sequence[SelectorRange]:
        self._selectors = parse_matches(self._matches)
        return [
            SelectorRange(selector, *span_ms) for selector in self._selectors for span_ms in self._spans_ms
        ]

    def count(self, attempt: Attempt) -> SeriesCount:
        return SeriesCount(max(count_up_to_cap(attempt, self._selectors, *span) for span in self._spans_ms))

    def answer(self, attempt: Attempt) -> Envelope:
        attempt.meter.add_series(attempt.series)
        before, after = (
            _tables_of(attempt.reader.cardinality(*span, self._selectors)) for span in self._spans_ms
        )
        changes = {kind: self._largest_changes(before[kind], after[kind]) for kind in before}
        totals = {"before": _total(before["metrics"]), "after": _total(after["metrics"])}
        return Envelope.around(totals | changes, attempt.reader.warnings)

    def _largest_changes(self, before: pa.Table, after: pa.Table) -> list[dict[str, Any]]:
        names = pc.unique(pa.concat_tables([before, after])["name"])
        counts = [
            each["count"].take(pc.index_in(names, each["name"])).fill_null(0) for each in (before, after)
        ]
        changes = pc.subtract(counts[1], counts[0])
        table = pa.table([names, *counts, changes], ["name", "before", "after", "change"])
        order = [("change", "descending"), ("name", "ascending")]
        return table.filter(pc.not_equal(changes, 0)).sort_by(order)[: self._limit].to_pylist()


def _tables_of(counts: SeriesCounts) -> dict[str, pa.Table]:
    tables = {
        "jobs": counts.pairs.filter(pc.equal(counts.pairs["name"], "job")).select(["value", "series"]),
        "metrics": counts.metrics.select(["metric", "series"]),
        "labels": counts.labels.select(["name", "values"]),
    }
    return {kind: table.rename_columns(["name", "count"]) for kind, table in tables.items()}


def _total(table: pa.Table) -> int:
    return pc.sum(table["count"]).as_py() or 0


class DiskReport(Read):
    """It reads everyone's files, so no view applies to it."""

    def __init__(self, measure: Callable[[], Sequence[MetricSize]], limit: int) -> None:
        super().__init__(Kind.CONSOLE, "console/disk", key=limit)
        self._measure, self._limit = measure, limit

    def estimate(self, attempt: Attempt) -> Cost:
        return _WEIGHING

    def answer(self, attempt: Attempt) -> Envelope:
        sizes = self._measure()
        return Envelope.around(
            {"bytes": sum(each.size_bytes for each in sizes), "metrics": sizes[: self._limit]}
        )
