"""Which metrics and labels have the most series, in the shape of Prometheus's /status/tsdb."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from promlake.common.units import HOUR_MS, MINUTE_MS, now_ms
from promlake.model.matchers import Selector
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange, SeriesCount

from .envelope import Envelope
from .lookups import parse_matches


def count_up_to_cap(attempt: Attempt, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> int:
    """A report is priced but never over the cap: it is needed most when there are too many series."""
    cap = attempt.settings.max_query_series
    return min(attempt.reader.count_series(selectors, start_ms, end_ms, cap), cap)


class CardinalityLookup(Read):
    """By default over the last two hours, which is about what Prometheus's head holds."""

    def __init__(
        self, limit: int, start_ms: int | None, end_ms: int | None, matches: Sequence[str] = ()
    ) -> None:
        # Rounded, so that requests at the same moment are identical.
        self._end_ms = (now_ms() // MINUTE_MS + 1) * MINUTE_MS if end_ms is None else end_ms
        self._start_ms = self._end_ms - 2 * HOUR_MS if start_ms is None else start_ms
        self._limit, self._matches = limit, matches
        key = (self._start_ms, self._end_ms, limit, tuple(matches))
        super().__init__(Kind.CARDINALITY, " ".join(["status/tsdb", *matches]), key)

    def parse(self) -> Sequence[SelectorRange]:
        self._selectors = parse_matches(self._matches)
        return [SelectorRange(selector, self._start_ms, self._end_ms) for selector in self._selectors]

    def count(self, attempt: Attempt) -> SeriesCount:
        return SeriesCount(count_up_to_cap(attempt, self._selectors, self._start_ms, self._end_ms))

    def answer(self, attempt: Attempt) -> Envelope:
        attempt.meter.add_series(attempt.series)
        found = attempt.reader.cardinality(self._start_ms, self._end_ms, self._selectors)
        data = {
            "headStats": {
                "numSeries": found.series,
                "numLabelPairs": found.label_pairs,
                "chunkCount": 0,  # There are no chunks here.
                "minTime": self._start_ms,
                "maxTime": self._end_ms,
            },
            "seriesCountByMetricName": self._top(found.metrics, "series", "metric"),
            "labelValueCountByLabelName": self._top(found.labels, "values", "name"),
            "memoryInBytesByLabelName": self._top(found.labels, "bytes", "name"),
            "seriesCountByLabelValuePair": self._top(found.pairs, "series", "name", "value"),
        }
        return Envelope.around(data, attempt.reader.warnings)

    def _top(self, table: pa.Table, count: str, *names: str) -> list[dict[str, Any]]:
        if not table.num_rows:
            return []
        order = [(count, "descending"), *((name, "ascending") for name in names)]
        top = table.take(pc.select_k_unstable(table, self._limit, order)).sort_by(order)
        return [
            {"name": "=".join(row[name] for name in names), "value": row[count]} for row in top.to_pylist()
        ]
