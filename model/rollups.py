"""Rollups: each row sums up a run of one series' consecutive samples. The columns are public.

A run ends at each multiple of the width, and includes it, as PromQL's windows do. It never leaves the hour
of its folder, so a sample exactly on the hour is a run of its own. So is a stale marker, with a `count` of 0.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.jit import F64, I64, Int, MutF64x2D, MutI64, MutI64x2D, helper, kernel
from promlake.common.units import HOUR_MS, MINUTE_MS

from .rows import Samples, first_at_least
from .tables import KEY_FIELDS, STALE_BITS

FIVE_MINUTES_MS = 5 * MINUTE_MS
WIDTHS_MS = (HOUR_MS, FIVE_MINUTES_MS)

# `ts` is the time of a run's last sample. Gaps lie between its samples, and are 0 where it has none.
INTEGER_COLUMNS = (
    "count",
    "zero_count",
    "span_ms",  # From the first sample to the last.
    "last_gap_ms",
    "shortest_gap_ms",
    "longest_gap_ms",
    "interval_ms",  # The median gap.
)
SUM_COLUMNS = (
    "sum",
    "sum_error",  # What rounding took from `sum`. NaN if the values are so large that a sum may overflow.
    "reset_sum",  # Of the values that were followed by a lower one.
)
# Where there is no such sample, these hold a stale marker in memory and NULL in Parquet.
VALUE_COLUMNS = ("min", "max", "first_value", "previous_value", "last_value")
FLOAT_COLUMNS = (*SUM_COLUMNS, *VALUE_COLUMNS)

ROLLUP_SCHEMA = pa.schema(
    [
        *KEY_FIELDS,
        *(pa.field(name, pa.int64(), nullable=False) for name in INTEGER_COLUMNS),
        *(pa.field(name, pa.float64(), nullable=name in VALUE_COLUMNS) for name in FLOAT_COLUMNS),
    ]
)

# No number of values up to this size can overflow, in whatever order they are added.
_LARGEST_SAFE_VALUE = 1e290


class Rollups(NamedTuple):
    """Series `i` has the rows `offsets[i]:offsets[i + 1]`, in time order. A reader has fewer columns."""

    offsets: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    columns: dict[str, NDArray[Any]]


def cuts_of(width_ms: int, hours: Iterable[int]) -> NDArray[np.int64]:
    """The times after which a stored run ends, within some rising hours since the epoch."""
    within_ms = np.append(np.arange(0, HOUR_MS, width_ms), HOUR_MS - 1)
    return (np.fromiter(hours, np.int64)[:, None] * HOUR_MS + within_ms).ravel()


def summarise(samples: Samples, cuts_ms: NDArray[np.int64]) -> Rollups:
    """No run has samples both up to one of the rising `cuts_ms` and after it."""
    offsets, bounds = np.empty_like(samples.offsets), np.empty(len(samples.ts_ms) + 1, np.int64)
    count = _find_runs(
        samples.offsets, samples.ts_ms, samples.values.view(np.int64), cuts_ms, offsets, bounds
    )
    bounds = bounds[: count + 1]
    integers, floats = (
        np.empty((len(INTEGER_COLUMNS), count), np.int64),
        np.empty((len(FLOAT_COLUMNS), count)),
    )
    _summarise(bounds, samples.ts_ms, samples.values, integers, floats)
    columns = dict(zip((*INTEGER_COLUMNS, *FLOAT_COLUMNS), (*integers, *floats), strict=True))
    return Rollups(offsets, samples.ts_ms[bounds[1:] - 1], columns)


@kernel
def _find_runs(offsets: I64, ts_ms: I64, bits: I64, cuts_ms: I64, run_offsets: MutI64, bounds: MutI64) -> int:
    """Run `i` is the samples `bounds[i]:bounds[i + 1]`."""
    count = 0
    for series in range(len(offsets) - 1):
        run_offsets[series] = count
        at, end = offsets[series], offsets[series + 1]
        cut: Int = 0
        while at < end:
            bounds[count] = at
            count += 1
            if cut < len(cuts_ms) and cuts_ms[cut] < ts_ms[at]:
                cut = first_at_least(cuts_ms, cut + 1, len(cuts_ms), ts_ms[at])
            through_ms = cuts_ms[cut] if cut < len(cuts_ms) else ts_ms[end - 1]
            at += 1
            if bits[at - 1] != STALE_BITS:
                while at < end and ts_ms[np.uint64(at)] <= through_ms and bits[np.uint64(at)] != STALE_BITS:
                    at += 1
    run_offsets[-1], bounds[count] = count, offsets[-1]
    return count


@helper
def _two_sum(a: float, b: float) -> tuple[float, float]:
    """Their sum, and what rounding took from it."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


@helper
def _gaps_ms(ts_ms: I64) -> tuple[Int, Int, Int]:
    """The shortest, the longest and the median, which is found by halving the range between them."""
    if len(ts_ms) < 2:
        return 0, 0, 0
    later_ms = ts_ms[1:]
    shortest = longest = ts_ms[1] - ts_ms[0]
    for i in range(len(later_ms)):
        shortest, longest = min(shortest, later_ms[i] - ts_ms[i]), max(longest, later_ms[i] - ts_ms[i])
    low, high = shortest, longest
    while low < high:
        middle, shorter = (low + high) >> 1, 0
        for i in range(len(later_ms)):
            shorter += later_ms[i] - ts_ms[i] <= middle
        low, high = (low, middle) if 2 * shorter >= len(later_ms) else (middle + 1, high)
    return shortest, longest, low


@kernel
def _summarise(bounds: I64, ts_ms: I64, values: F64, integers: MutI64x2D, floats: MutF64x2D) -> None:
    """The outputs have a row for each of INTEGER_COLUMNS and of FLOAT_COLUMNS."""
    missing = np.int64(STALE_BITS).view(np.float64)
    for run in range(len(bounds) - 1):
        times_ms, members = ts_ms[bounds[run] : bounds[run + 1]], values[bounds[run] : bounds[run + 1]]
        least = most = last = members[0]
        count = 0 if np.float64(last).view(np.int64) == STALE_BITS else len(members)
        total = error = reset_sum = 0.0
        zeros, may_overflow = 0, False
        for i in range(count):
            value = members[i]
            total, lost = _two_sum(total, value)
            error += lost
            zeros += value == 0
            may_overflow |= (abs(value) > _LARGEST_SAFE_VALUE) & (abs(value) < math.inf)
            least = value if (value < least) | (least != least) else least
            most = value if (value > most) | (most != most) else most
            reset_sum += last if value < last else 0.0
            last = value
        total, error = _two_sum(total, error) if abs(total) < math.inf else (total, 0.0)
        integers[0, run], integers[1, run], integers[2, run] = count, zeros, times_ms[-1] - times_ms[0]
        integers[3, run] = times_ms[-1] - times_ms[-2] if count > 1 else 0
        integers[4, run], integers[5, run], integers[6, run] = _gaps_ms(times_ms)
        floats[0, run], floats[1, run], floats[2, run] = total, math.nan if may_overflow else error, reset_sum
        floats[3, run], floats[4, run], floats[5, run] = least, most, members[0]
        floats[6, run], floats[7, run] = members[-2] if count > 1 else missing, last
