"""Anchored and smoothed windows, which also use the nearest sample beyond an edge, within a margin."""

from promlake.common.jit import F64, I64, I64x2D, MutF64x2D, MutI64x2D, helper, kernel
from promlake.model.rows import first_at_least
from promlake.query.engine.cells import absent

from .integers import signed, unsigned
from .windows import advance


@kernel
def find_edges(
    offsets: I64,
    ts_ms: I64,
    ends_ms: I64,
    length_ms: int,
    margin_ms: int,
    is_smoothed: bool,
    lows: MutI64x2D,
    highs: MutI64x2D,
) -> None:
    """Each window uses the samples `low:high`. There are none if it has no answer."""
    for row in range(len(offsets) - 1):
        first, end = offsets[row], offsets[row + 1]
        inside = beyond = unsigned(first)
        for step in range(len(ends_ms)):
            start_ms, end_ms = ends_ms[step] - length_ms, ends_ms[step]
            inside = advance(ts_ms, inside, unsigned(end), start_ms)
            beyond = advance(ts_ms, beyond, unsigned(end), end_ms - 1 if is_smoothed else end_ms)
            low, high = signed(inside), signed(beyond)
            if low > first and ts_ms[low - 1] > start_ms - margin_ms:
                low -= 1
            if is_smoothed and high < end and ts_ms[high] <= end_ms + margin_ms:
                high += 1
            if not (low < high and ts_ms[low] <= end_ms and (ts_ms[high - 1] > start_ms or length_ms == 0)):
                low = high = first
            lows[row, step], highs[row, step] = low, high


@helper
def _between(ts_ms: I64, values: F64, earlier: int, at_ms: int, is_counter: bool) -> float:
    """On the line to the next sample. A counter that was reset is taken to rise from 0."""
    start, end = values[earlier], values[earlier + 1]
    if is_counter and end < start:
        start = 0.0
    return start + (end - start) * (at_ms - ts_ms[earlier]) / (ts_ms[earlier + 1] - ts_ms[earlier])


@helper
def _at_start(ts_ms: I64, values: F64, low: int, high: int, at_ms: int, is_counter: bool) -> float:
    is_before = ts_ms[low] < at_ms and low + 1 < high
    return _between(ts_ms, values, low, at_ms, is_counter) if is_before else values[low]


@helper
def _at_end(ts_ms: I64, values: F64, high: int, at_ms: int, is_counter: bool) -> float:
    return (
        _between(ts_ms, values, high - 2, at_ms, is_counter) if ts_ms[high - 1] > at_ms else values[high - 1]
    )


@kernel
def edge_values(
    ts_ms: I64, values: F64, lows: I64x2D, highs: I64x2D, times_ms: I64, is_end: bool, out: MutF64x2D
) -> None:
    """Interpolated at each window's start or end, which is at `times_ms`."""
    for row in range(len(out)):
        for step in range(len(times_ms)):
            low, high = lows[row, step], highs[row, step]
            if low == high:
                out[row, step] = absent()
            elif is_end:
                out[row, step] = _at_end(ts_ms, values, high, times_ms[step], False)
            else:
                out[row, step] = _at_start(ts_ms, values, low, high, times_ms[step], False)


@kernel
def edge_changes(
    ts_ms: I64,
    values: F64,
    lows: I64x2D,
    highs: I64x2D,
    ends_ms: I64,
    length_ms: int,
    is_smoothed: bool,
    is_counter: bool,
    resets: I64,
    divisor: float,
    out: MutF64x2D,
) -> None:
    """From each window's start to its end. `resets` are the samples of a counter that are below the last."""
    for row in range(len(out)):
        for step in range(len(ends_ms)):
            low, high, end_ms = lows[row, step], highs[row, step], ends_ms[step]
            if low == high:
                out[row, step] = absent()
                continue
            left = values[low]
            if is_smoothed:
                left = _at_start(ts_ms, values, low, high, end_ms - length_ms, is_counter)
            right = _at_end(ts_ms, values, high, end_ms, is_counter)
            lost, before_right = 0.0, left
            if is_counter and low + 2 < high:
                lost, before_right = left if values[low + 1] < left else 0.0, values[high - 2]
                reset = first_at_least(resets, signed(0), len(resets), low + 2)
                while reset < len(resets) and resets[reset] < high - 1:
                    lost += values[resets[reset] - 1]
                    reset += 1
            if is_counter and right < before_right:
                lost += before_right
            out[row, step] = (right - left + lost) / divisor
