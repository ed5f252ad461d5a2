"""Runs of samples, from stored rollups where those serve, and the time that they stand for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import consecutive_ranges
from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from promlake.model.rollups import Rollups, cuts_of
from promlake.query.sql.source.blocks import Rows
from promlake.query.sql.source.selecting import Span
from promlake.storage.read import stored_rollups
from promlake.storage.read.selection import SAMPLES, Selection

# As read, and with all that is worked out from it.
BYTES_A_RUN = 320
# A sample stands for no longer, as in PromQL.
LONGEST_INTERVAL_MS = 5 * MINUTE_MS
# A time plus a GPU's number, shifted by this, orders a day's runs by GPU and then by time.
GPU_SHIFT = 32
GAUGE_COLUMNS = ("sum", "max")
COUNTER_COLUMNS = ("first_value", "last_value", "reset_sum")

# No real reading is this large. Past the second size, a sum has lost the other readings.
_FAILED_READING, _EXACT_READING = 2.0**30, 2.0**40
# Scrapes are a few milliseconds late or early, but their intervals are round.
_INTERVAL_UNIT_MS = 100


class Runs(NamedTuple):
    """Within a day, in the order of the selection's series and then of time. `hours` are from 0 to 23."""

    series: NDArray[np.int64]
    hours: NDArray[np.int64]
    first_ms: NDArray[np.int64]
    last_ms: NDArray[np.int64]
    columns: dict[str, NDArray[Any]]

    @classmethod
    def of(cls, columns: dict[str, NDArray[Any]]) -> "Runs":
        last_ms = columns["ts"]
        hours = (last_ms - last_ms[:1] // DAY_MS * DAY_MS) // HOUR_MS
        return cls(columns["series"], hours, last_ms - columns["span_ms"], last_ms, columns)

    def readable(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The count and the sum of a gauge's samples, without failed readings."""
        count, total, most = (self.columns[name] for name in ("count", *GAUGE_COLUMNS))
        is_known = np.isfinite(total) & (most < _EXACT_READING)
        if is_known.all() and most.max(initial=0) < _FAILED_READING:
            return count.astype(np.float64), total
        failed, rest = np.divmod(np.where(is_known, total, 0), np.where(most > _FAILED_READING, most, np.inf))
        return np.where(is_known, count - np.maximum(failed, 0), 0), np.where(np.isfinite(rest), rest, 0)

    def rises(self) -> NDArray[np.float64]:
        """Of a counter, from each run's first sample to its last."""
        first, last, lost = (self.columns[name] for name in COUNTER_COLUMNS)
        with np.errstate(invalid="ignore"):
            return last - first + lost

    def intervals_ms(self, otherwise_ms: int = 0) -> NDArray[np.int64]:
        """Each run's scrape interval. One gap may be an outage, so a shorter run goes by the others."""
        intervals_ms, is_long = self.columns["interval_ms"], self.columns["count"] > 2
        if not is_long.all():
            of_series = np.full(self.series[-1] + 1, self._usual_interval_ms(is_long, otherwise_ms))
            of_series[self.series[is_long]] = intervals_ms[is_long]
            intervals_ms = np.where(is_long, intervals_ms, of_series[self.series])
        rounded_ms = (intervals_ms + _INTERVAL_UNIT_MS // 2) // _INTERVAL_UNIT_MS * _INTERVAL_UNIT_MS
        return np.where(rounded_ms < SECOND_MS, intervals_ms, np.minimum(rounded_ms, LONGEST_INTERVAL_MS))

    def _usual_interval_ms(self, is_long: NDArray[np.bool_], otherwise_ms: int) -> int:
        own_ms = self.columns["interval_ms"]
        if is_long.any():
            return _median(own_ms[is_long])
        between_ms = (self.first_ms[1:] - self.last_ms[:-1])[self.series[1:] == self.series[:-1]]
        gaps_ms = np.concatenate([own_ms[own_ms > 0], between_ms])
        return otherwise_ms or (_median(gaps_ms) if len(gaps_ms) else 0)


def _median(gaps_ms: NDArray[np.int64]) -> int:
    """The lower one, of about a thousand of them."""
    rising_ms = np.sort(gaps_ms[:: len(gaps_ms) // 1000 + 1])
    return int(rising_ms[(len(rising_ms) - 1) // 2])


def hour_numbers(span_ms: Span) -> NDArray[np.int64]:
    return np.arange(span_ms[0] // HOUR_MS, span_ms[1] // HOUR_MS + 1)


def read_runs(
    selection: Selection, rows: NDArray[np.int64], span_ms: Span, width_ms: int, names: Sequence[str]
) -> Runs:
    """Where samples have expired, runs are hourly, and an hour counts if it begins within the span."""
    start_ms, end_ms = span_ms
    hours, expired = hour_numbers(span_ms), selection.expired_hours(*span_ms, rows)
    whole = hours[(start_ms <= hours * HOUR_MS) & ((hours + 1) * HOUR_MS <= end_ms + 1)]
    stored = np.setdiff1d(np.intersect1d(selection.rollup_hours(width_ms, *span_ms), whole), expired)
    spans = [
        stored_rollups.Span(width, first * HOUR_MS, end * HOUR_MS - 1)
        for width, some in ((width_ms, stored), (HOUR_MS, expired[expired * HOUR_MS >= start_ms]))
        for first, end in consecutive_ranges(some)
    ]
    spans += (
        stored_rollups.Span(SAMPLES, max(first * HOUR_MS, start_ms), min(end * HOUR_MS - 1, end_ms))
        for first, end in consecutive_ranges(np.setdiff1d(hours, np.union1d(stored, expired)))
    )
    spans.sort(key=lambda span: span.start_ms)
    wanted = ("count", "span_ms", "interval_ms", *names)
    return runs_of_rollups(selection.read_rollups(rows, spans, cuts_of(width_ms, hours), wanted)[0], rows)


def runs_of_rollups(rollups: Rollups, rows: NDArray[np.int64]) -> Runs:
    """Of the series `rows`, without stale markers."""
    offsets, ts_ms, columns = rollups
    offsets, columns = Rows(offsets, {"ts": ts_ms, **columns}).where(columns["count"] > 0)
    return Runs.of({"series": rows.repeat(np.diff(offsets)), **columns})
