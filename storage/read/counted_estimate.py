"""How many rows some series have, from reading a few of them.

The usual estimate is quicker, but it uses the averages of row groups, which other series share.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS

from .lives import Lives

# Neighbours share row groups, so series are read in a few runs.
_RUNS, _RUN_SERIES = 4, 64
_MIDDLE_HOURS = 4

CountRows = Callable[[NDArray[np.int64], int, int], int]


def counted_estimate(lives: Lives, start_ms: int, end_ms: int, count_rows: CountRows) -> float:
    """Exact for a few series over a few hours. The first and last hour, which may be cut, are always read."""

    def rows_in(hour: int) -> float:
        span_ms = max(start_ms, hour * HOUR_MS), min(end_ms, (hour + 1) * HOUR_MS - 1)
        some = _some_of(alive := lives.rows_between(*span_ms))
        return count_rows(some, *span_ms) * len(alive) / len(some) if len(alive) else 0

    def series_hours(first_hour: int, last_hour: int) -> int:
        return lives.series_hours(first_hour * HOUR_MS, last_hour * HOUR_MS)

    if not len(series := lives.rows_between(start_ms, end_ms)):
        return 0
    firsts = lives.first_hours[series].clip(start_ms // HOUR_MS)
    lasts = lives.last_hours[series].clip(None, end_ms // HOUR_MS)
    first, last = int(firsts.min()), int(lasts.max())
    if last - first <= _MIDDLE_HOURS + 1:
        return sum(map(rows_in, range(first, last + 1)))
    # Each lies within some series' life, however few hours have any.
    shares = (np.arange(_MIDDLE_HOURS) + 0.5) / _MIDDLE_HOURS
    chosen = (shares * len(series)).astype(np.int64)
    hours = (firsts[chosen] + shares * (lasts - firsts)[chosen]).astype(np.int64)
    counted = {hour: rows_in(hour) for hour in {first, last, *hours.tolist()}}
    middle = counted.keys() - {first, last} or {first, last}
    rate = sum(counted[hour] for hour in middle) / max(sum(series_hours(hour, hour) for hour in middle), 1)
    return counted[first] + counted[last] + rate * series_hours(first + 1, last - 1)


def _some_of(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    if len(rows) <= _RUNS * _RUN_SERIES:
        return rows
    starts = np.linspace(0, len(rows) - _RUN_SERIES, _RUNS).astype(np.int64)
    return rows[(starts[:, None] + np.arange(_RUN_SERIES)).ravel()]
