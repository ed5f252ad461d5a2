"""Quantiles and fractions of classic histograms, whose cumulative buckets are separate series."""

import math

from promlake.common.jit import F64, I64, F64x2D, MutF64, MutF64x2D, helper, kernel
from promlake.query.engine.cells import absent, is_float

# Neighbouring buckets this close, relatively, differ only by rounding.
_TOLERANCE = 1e-12
# The columns of a histogram's repairs: how many, their bounds, the largest fall, and their steps.
_COUNT, _LOWEST, _HIGHEST, _FALL, _FIRST, _LAST = range(6)
NO_REPAIRS = (0.0, math.inf, -math.inf, 0.0, math.inf, -math.inf)


@helper
def _make_monotonic(bounds: F64, counts: MutF64, size: int, step: int, repairs: MutF64) -> None:
    """Where a count really fell, that is added to `repairs`."""
    fell = False
    for i in range(1, size):
        previous, count = counts[i - 1], counts[i]
        if abs(count - previous) < _TOLERANCE * (abs(count) + abs(previous)):
            counts[i] = previous
        elif count < previous:
            counts[i] = previous
            fell = True
            repairs[_LOWEST], repairs[_HIGHEST] = (
                min(repairs[_LOWEST], bounds[i]),
                max(repairs[_HIGHEST], bounds[i]),
            )
            repairs[_FALL] = max(repairs[_FALL], previous - count)
    if fell:
        repairs[_FIRST], repairs[_LAST] = min(repairs[_FIRST], step), step
        repairs[_COUNT] += 1


@helper
def _quantile(bounds: F64, counts: F64, size: int, quantile: float) -> float:
    if size < 2 or counts[size - 1] == 0:
        return math.nan
    rank = quantile * counts[size - 1]
    low, high = 0, size - 1
    while low < high:
        middle = (low + high) >> 1
        if counts[middle] >= rank:
            high = middle
        else:
            low = middle + 1
    if low == size - 1:
        return bounds[size - 2]
    if low == 0 and bounds[0] <= 0:
        return bounds[0]
    start, below = (bounds[low - 1], counts[low - 1]) if low else (0.0, 0.0)
    return start + (bounds[low] - start) * ((rank - below) / (counts[low] - below))


@helper
def _rank(bounds: F64, counts: F64, size: int, value: float) -> float:
    """How many observations lie below the value. A first bucket with a positive end starts at 0."""
    start, below = 0.0 if bounds[0] > 0 else -math.inf, 0.0
    for i in range(size):
        if start >= value:
            break
        if bounds[i] > value:
            below += (counts[i] - below) * (
                1.0 if start == -math.inf else (value - start) / (bounds[i] - start)
            )
            break
        start, below = bounds[i], counts[i]
    return counts[size - 1] if below > counts[size - 1] else below


@kernel
def estimate_classic(
    cells: F64x2D,
    offsets: I64,
    members: I64,
    member_bounds: F64,
    parameters: F64x2D,
    bounds: MutF64,
    counts: MutF64,
    repairs: MutF64x2D,
    out: MutF64x2D,
) -> None:
    """One row of `parameters` asks for a quantile, two for the fraction between them.

    Histogram `h` is the rows `members[offsets[h]:offsets[h + 1]]`, by rising bound. `bounds` and `counts`
    are scratch.
    """
    for histogram in range(len(offsets) - 1):
        for step in range(cells.shape[1]):
            size = 0
            for member in range(offsets[histogram], offsets[histogram + 1]):
                count = cells[members[member], step]
                if not is_float(count):
                    continue
                if size and bounds[size - 1] == member_bounds[member]:
                    counts[size - 1] += count
                else:
                    bounds[size], counts[size] = member_bounds[member], count
                    size += 1
            first, last = parameters[0, step], parameters[len(parameters) - 1, step]
            if size == 0:
                result = absent()
            elif len(parameters) == 1 and (first < 0 or first > 1):
                result = math.copysign(math.inf, first)
            elif bounds[size - 1] != math.inf or first != first or last != last:
                result = math.nan
            elif len(parameters) == 1:
                _make_monotonic(bounds, counts, size, step, repairs[histogram])
                result = _quantile(bounds, counts, size, first)
            elif counts[size - 1] == 0:
                result = math.nan
            elif first >= last:
                result = 0.0
            else:
                result = (_rank(bounds, counts, size, last) - _rank(bounds, counts, size, first)) / counts[
                    size - 1
                ]
            out[histogram, step] = result
