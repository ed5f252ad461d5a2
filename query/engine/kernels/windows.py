"""Functions of the floats in a sliding window that cost the same whatever its length.

Window `step` is `(ends_ms[step] - length_ms, ends_ms[step]]`, and the ends never fall.
"""

import math

from promlake.common.jit import F64, I64, MutF64, MutF64x2D, MutI64, MutI64x2D, helper, kernel
from promlake.common.words import borrowed
from promlake.model.rows import first_at_least
from promlake.query.engine.cells import absent

from .integers import signed, unsigned
from .statistics import kahan_add

# The functions of `slide`.
COUNT, PRESENT, FIRST, LAST, TIME_OF_FIRST, TIME_OF_LAST = range(6)
IRATE, IDELTA, CHANGES, RESETS, MIN, MAX, TIME_OF_MIN, TIME_OF_MAX = range(6, 14)

ONE = unsigned(1)
# Looking at each sample this often costs less than the queue, whose branches cannot be predicted.
_MOST_RESCANS = 4


@helper
def advance(ts_ms: I64, position: int, end: int, through_ms: int) -> int:
    while position < end and ts_ms[position] <= through_ms:
        position += ONE
    return position


@helper
def live_steps(
    offsets: I64, ts_ms: I64, ends_ms: I64, length_ms: int, row: int, out: MutF64x2D
) -> tuple[int, int]:
    """The steps whose windows may hold samples of this row. Its other cells are made absent.

    Under churn, most series live for a small part of the range.
    """
    first, end = offsets[row], offsets[row + 1]
    low = high = signed(0)
    if first < end:
        low = first_at_least(ends_ms, low, len(ends_ms), ts_ms[first])
        high = first_at_least(ends_ms, low, len(ends_ms), ts_ms[end - 1] + length_ms)
    for step in range(unsigned(low)):
        out[row, step] = absent()
    for step in range(unsigned(high), unsigned(len(ends_ms))):
        out[row, step] = absent()
    return low, high


@kernel
def find_bounds(
    offsets: I64, ts_ms: I64, ends_ms: I64, length_ms: int, lows: MutI64x2D, highs: MutI64x2D
) -> None:
    """Each window is the samples `low:high`."""
    for row in range(len(offsets) - 1):
        low = high = unsigned(offsets[row])
        end = unsigned(offsets[row + 1])
        for step in range(len(ends_ms)):
            high = advance(ts_ms, high, end, ends_ms[step])
            low = advance(ts_ms, low, high, ends_ms[step] - length_ms)
            lows[row, step] = low
            highs[row, step] = high


@helper
def extrapolation(before_ms: int, covered_ms: int, after_ms: int, intervals: int, zero_share: float) -> float:
    """How much to stretch a change so that it covers the window.

    A gap at either end of over 1.1 sampling intervals means that the series starts or ends there, half an
    interval out. A counter is not stretched back past zero, which lies `zero_share` of the covered time back.
    """
    before, covered, after = before_ms / 1000, covered_ms / 1000, after_ms / 1000
    interval = covered / intervals
    if before >= interval * 1.1:
        before = interval / 2
    if covered * zero_share < before:
        before = covered * zero_share
    if after >= interval * 1.1:
        after = interval / 2
    return (covered + before + after) / covered


@kernel
def find_extrapolations(
    before_ms: I64, covered_ms: I64, after_ms: I64, intervals: I64, zero_shares: F64, out: MutF64
) -> None:
    for i in range(len(out)):
        out[i] = extrapolation(before_ms[i], covered_ms[i], after_ms[i], intervals[i], zero_shares[i])


@kernel
def extrapolate(
    offsets: I64,
    ts_ms: I64,
    values: F64,
    ends_ms: I64,
    length_ms: int,
    is_counter: bool,
    divisor: float,
    resets: MutI64,
    out: MutF64x2D,
) -> None:
    """`rate`, `increase` and `delta`. `resets` is scratch, as long as the longest series."""
    offsets, ts_ms, ends_ms, out = borrowed(offsets), borrowed(ts_ms), borrowed(ends_ms), borrowed(out)
    for row in range(len(offsets) - 1):
        low = high = unsigned(offsets[row])
        end = unsigned(offsets[row + 1])
        reset_count = first_reset = unsigned(0)
        if is_counter:
            for i in range(offsets[row] + 1, offsets[row + 1]):
                if values[unsigned(i)] < values[unsigned(i - 1)]:
                    resets[reset_count] = i
                    reset_count += ONE
        # Evenly scraped series have the same factor at every step.
        known = (0, 0, 0)
        known_factor = 0.0
        first_step, end_step = live_steps(offsets, ts_ms, ends_ms, length_ms, row, out)
        for step in range(unsigned(first_step), unsigned(end_step)):
            end_ms = ends_ms[step]
            high = advance(ts_ms, high, end, end_ms)
            low = advance(ts_ms, low, high, end_ms - length_ms)
            if high - low <= ONE:
                out[row, step] = absent()
                continue
            last = high - ONE
            change = values[last] - values[low]
            if first_reset < reset_count:
                first_reset = advance(resets, first_reset, reset_count, signed(low))
                reset = first_reset
                while reset < reset_count and resets[reset] < signed(high):
                    change += values[unsigned(resets[reset] - 1)]
                    reset += ONE
            before_ms, covered_ms = ts_ms[low] - end_ms + length_ms, ts_ms[last] - ts_ms[low]
            after_ms, intervals = end_ms - ts_ms[last], signed(last - low)
            if is_counter and change > 0 and 0 <= values[low] * covered_ms <= change * length_ms:
                factor = extrapolation(before_ms, covered_ms, after_ms, intervals, values[low] / change)
                out[row, step] = change * (factor / divisor)
                continue
            if before_ms != known[0] or after_ms != known[1] or intervals != known[2]:
                known = (before_ms, after_ms, intervals)
                known_factor = extrapolation(before_ms, covered_ms, after_ms, intervals, math.inf) / divisor
            out[row, step] = change * known_factor


@kernel
def slide(
    function: int,
    offsets: I64,
    ts_ms: I64,
    values: F64,
    ends_ms: I64,
    length_ms: int,
    marks: MutI64,
    out: MutF64x2D,
) -> None:
    """`marks` is scratch, as long as the longest series.

    It queues the window's changes or resets, or else the samples that may yet become its extreme.
    """
    sign = -1.0 if function in (MIN, TIME_OF_MIN) else 1.0
    overlaps_little = len(ends_ms) < 2 or length_ms <= _MOST_RESCANS * (ends_ms[1] - ends_ms[0])
    rescans = overlaps_little and function in (MIN, MAX)
    for row in range(len(offsets) - 1):
        first = low = high = unsigned(offsets[row])
        end = unsigned(offsets[row + 1])
        head = tail = unsigned(0)
        first_step, end_step = live_steps(offsets, ts_ms, ends_ms, length_ms, row, out)
        for step in range(unsigned(first_step), unsigned(end_step)):
            unseen = high
            high = advance(ts_ms, high, end, ends_ms[step])
            low = advance(ts_ms, low, high, ends_ms[step] - length_ms)
            last = high - ONE
            if high == low:
                result = absent()
            elif rescans:
                result = values[low]
                for i in range(low + ONE, high):
                    if sign * values[i] > sign * result or result != result:
                        result = values[i]
            elif function >= MIN:
                for i in range(max(unseen, low), high):
                    value = sign * values[i]
                    while tail > head:
                        rival = sign * values[unsigned(marks[tail - ONE])]
                        # Of equal values, the extreme is the first, but its time is that of the last.
                        if not (value > rival or rival != rival or (value == rival and function > MAX)):
                            break
                        tail -= ONE
                    marks[tail] = i
                    tail += ONE
                head = advance(marks, head, tail, signed(low) - 1)
                result = values[marks[head]] if function <= MAX else ts_ms[marks[head]] / 1000
            elif function >= CHANGES:
                for i in range(max(unseen, first + ONE), high):
                    value, previous = values[i], values[i - ONE]
                    differs = value != previous and (value == value or previous == previous)
                    if differs if function == CHANGES else value < previous:
                        marks[tail] = i
                        tail += ONE
                head = advance(marks, head, tail, signed(low))
                result = float(tail - head)
            elif function >= IRATE:
                if last == low:
                    result = absent()
                else:
                    value, previous = values[last], values[last - ONE]
                    result = value if function == IRATE and value < previous else value - previous
                    if function == IRATE:
                        result /= (ts_ms[last] - ts_ms[last - ONE]) / 1000
            elif function == COUNT:
                result = float(high - low)
            elif function == PRESENT:
                result = 1.0
            elif function <= LAST:
                result = values[low if function == FIRST else last]
            else:
                result = ts_ms[low if function == TIME_OF_FIRST else last] / 1000
            out[row, step] = result


@kernel
def add_overlapping(
    offsets: I64,
    ts_ms: I64,
    values: F64,
    ends_ms: I64,
    length_ms: int,
    wants_mean: bool,
    tails: MutF64x2D,
    out: MutF64x2D,
) -> bool:
    """Sums or means. Returns False if it cannot go on, since a sum is infinite.

    A window is split at a pivot. `tails`, which is scratch, has the sum from each sample up to the pivot, and
    the sum past it grows as the window slides. Nothing is subtracted, so a huge value leaves no trace.
    """
    for row in range(len(offsets) - 1):
        first = low = high = pivot = unsigned(offsets[row])
        end = unsigned(offsets[row + 1])
        rest = rest_error = 0.0
        first_step, end_step = live_steps(offsets, ts_ms, ends_ms, length_ms, row, out)
        for step in range(unsigned(first_step), unsigned(end_step)):
            unseen = high
            high = advance(ts_ms, high, end, ends_ms[step])
            low = advance(ts_ms, low, high, ends_ms[step] - length_ms)
            if low == high:
                out[row, step] = absent()
                continue
            if low >= pivot:
                pivot = unseen = i = high
                total = error = rest = rest_error = 0.0
                while i > low:
                    i -= ONE
                    total, error = kahan_add(total, error, values[i])
                    tails[i - first, 0], tails[i - first, 1] = total, error
            for i in range(unseen, high):
                rest, rest_error = kahan_add(rest, rest_error, values[i])
            total, error = kahan_add(tails[low - first, 0], tails[low - first, 1] + rest_error, rest)
            if abs(total) == math.inf:
                return False
            total, error = kahan_add(total, 0.0, error)
            size = float(high - low) if wants_mean else 1.0
            out[row, step] = total / size + error / size
    return True
