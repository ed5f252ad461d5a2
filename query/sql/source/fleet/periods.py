"""A job's readings as matrices, with a row for each GPU and a column for each period of some hours."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.rollups import FIVE_MINUTES_MS
from promlake.query.sql.source.selecting import Span
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection

from .runs import Runs, hour_numbers, read_runs

Matrix = NDArray[np.float64]
PERIODS_AN_HOUR = HOUR_MS // FIVE_MINUTES_MS


def windows_of(reader: Reader, span_ms: Span, most_hours: int) -> Iterator[Span]:
    """Consecutive spans within the days that have data."""
    step_ms = min(max(most_hours, 1), 24) * HOUR_MS
    for day in reader.days(*span_ms):
        day_end_ms = (day + 1) * DAY_MS
        for start_ms in range(day * DAY_MS, day_end_ms, step_ms):
            window_ms = max(start_ms, span_ms[0]), min(start_ms + step_ms - 1, day_end_ms - 1, span_ms[1])
            if window_ms[0] <= window_ms[1]:
                yield window_ms


class Periods:
    """Some series' runs. A period is `width_ms` long, or an hour where the samples have expired."""

    def __init__(
        self,
        selection: Selection,
        rows: NDArray[np.int64],
        span_ms: Span,
        width_ms: int,
        names: Sequence[str],
    ) -> None:
        self.runs: Runs = read_runs(selection, rows, span_ms, width_ms, names)
        starts_ms = (hour_numbers(span_ms)[:, None] * HOUR_MS + np.arange(0, HOUR_MS, width_ms)).ravel()
        is_expired = np.isin(starts_ms // HOUR_MS, selection.expired_hours(*span_ms, rows))
        starts_ms = starts_ms[~is_expired | (starts_ms % HOUR_MS == 0)]
        # A run includes the end of its period, unless that is the end of an hour.
        last_ms = self.runs.last_ms
        self.of_runs = starts_ms.searchsorted(last_ms - (last_ms % HOUR_MS > 0), "right") - 1
        self.starts_ms = np.maximum(starts_ms, span_ms[0])
        self.ends_ms = np.minimum(np.append(starts_ms[1:], span_ms[1] + 1), span_ms[1] + 1)

    def sums(self, rows: NDArray[Any], size: int, values: NDArray[Any]) -> NDArray[Any]:
        """`rows` has the row of each series, in a matrix with `size` of them."""
        width = len(self.starts_ms)
        cells = rows[self.runs.series] * width + self.of_runs
        return np.bincount(cells, values, size * width).reshape(size, width)


def ratio(totals: Matrix, counts: Matrix) -> Matrix:
    """NaN where there is no count."""
    return np.divide(totals, counts, out=np.full(totals.shape, np.nan), where=counts > 0)


def medians_of_peers(values: Matrix, clusters: NDArray[np.int32]) -> Matrix:
    """For each cell, that of its column's numbers in the same cluster."""
    medians, periods = np.empty_like(values), np.arange(values.shape[1])
    for cluster in np.unique(clusters):
        rising = np.sort(values[clusters == cluster], axis=0)
        count = np.count_nonzero(~np.isnan(rising), axis=0)
        medians[clusters == cluster] = (rising[(count - 1) // 2, periods] + rising[count // 2, periods]) / 2
    return medians
