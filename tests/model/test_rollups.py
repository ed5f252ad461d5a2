import math

import numpy as np
import pytest

from promlake.common.units import HOUR_MS
from promlake.model.rollups import FIVE_MINUTES_MS, cuts_of, summarise
from promlake.model.rows import Samples
from promlake.model.tables import STALE_BITS

STALE = np.int64(STALE_BITS).view(np.float64)


def rows_of(ts_ms, values, width_ms=HOUR_MS):
    samples = Samples(np.array([0, 0, len(ts_ms)]), np.array(ts_ms), np.array(values, np.float64))
    rollups = summarise(samples, cuts_of(width_ms, range(3)))
    assert rollups.offsets.tolist() == [0, 0, len(rollups.ts_ms)]
    return {"ts": rollups.ts_ms.tolist()} | {name: list(cells) for name, cells in rollups.columns.items()}


def test_a_row_sums_up_its_samples():
    assert rows_of([10, 25, 39, 55, 100], [5, 7, 0, 9, 2]) == {
        "ts": [100],
        "count": [5],
        "zero_count": [1],
        "span_ms": [90],
        "last_gap_ms": [45],
        "shortest_gap_ms": [14],
        "longest_gap_ms": [45],
        "interval_ms": [15],
        "sum": [23],
        "sum_error": [0],
        "reset_sum": [16],
        "min": [0],
        "max": [9],
        "first_value": [5],
        "previous_value": [9],
        "last_value": [2],
    }


def test_a_run_includes_its_end_but_stays_in_its_hour():
    ts_ms = [1, FIVE_MINUTES_MS, FIVE_MINUTES_MS + 1, HOUR_MS - 1, HOUR_MS, HOUR_MS + 1]
    assert rows_of(ts_ms, [1] * 6, FIVE_MINUTES_MS)["count"] == [2, 1, 1, 1, 1]
    assert rows_of(ts_ms, [1] * 6)["count"] == [4, 1, 1]


def test_a_stale_marker_is_a_row_without_values():
    rows = rows_of([1, 2, 3, 4], [1, 2, STALE, 3])
    assert (rows["ts"], rows["count"], rows["sum"]) == ([2, 3, 4], [2, 0, 1], [3, 0, 3])
    assert (np.array(rows["min"]).view(np.int64) == STALE_BITS).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("values", "total", "error", "most"),
    [
        ([1e100, 1, 2], 1e100, 3, 1e100),
        ([math.nan, 1, 2], math.nan, 0, 2),
        ([1, math.inf, 2], math.inf, 0, math.inf),
        ([1e308, 1e308, -1e308], math.inf, math.nan, 1e308),
    ],
)
def test_unusual_values(values, total, error, most):
    rows = rows_of([1, 2, 3], values)
    np.testing.assert_equal([rows["sum"], rows["sum_error"], rows["max"]], [[total], [error], [most]])
