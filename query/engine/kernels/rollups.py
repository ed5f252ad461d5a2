"""Window functions of rollups, whose columns model/rollups.py describes. See `windows` for what a window is.

No window ends within a run. One may start within a run, and then holds its *tail*. The kernels take that to
be the run's last one or two samples, and `mark_long_tails` finds where it may be more.
"""

import math

from promlake.common.jit import F64, I64, MutBools2D, MutF64x2D, MutI64x2D, helper, kernel
from promlake.model.rows import first_at_least
from promlake.query.engine.cells import absent

from .integers import signed, unsigned
from .statistics import kahan_add
from .windows import ONE, advance, extrapolation, live_steps

COUNT, SUM, MEAN = range(3)

# A window of up to this many runs adds them all again.
_MOST_RESCANS = 16


@kernel
def mark_long_tails(
    offsets: I64,
    ts_ms: I64,
    counts: I64,
    spans_ms: I64,
    last_gaps_ms: I64,
    shortest_gaps_ms: I64,
    starts_ms: I64,
    unproved: MutBools2D,
) -> None:
    """Window `step` holds what is after `starts_ms[step]`. A run's third last sample must not be."""
    for row in range(len(offsets) - 1):
        if offsets[row] == offsets[row + 1]:
            continue
        step = first_at_least(
            starts_ms, signed(0), len(starts_ms), ts_ms[offsets[row]] - spans_ms[offsets[row]]
        )
        for run in range(unsigned(offsets[row]), unsigned(offsets[row + 1])):
            first_ms = ts_ms[run] - spans_ms[run]
            third_last_ms = (
                ts_ms[run] - last_gaps_ms[run] - shortest_gaps_ms[run] if counts[run] > 3 else first_ms
            )
            while step < len(starts_ms) and starts_ms[unsigned(step)] < third_last_ms:
                unproved[row, step] |= starts_ms[unsigned(step)] >= first_ms
                step += 1


@helper
def _is_a_run_a_step(
    ts_ms: I64, first: int, end: int, ends_ms: I64, first_step: int, end_step: int, length_ms: int
) -> bool:
    """As where the window and the step are one bucket. Several steps are then worked out at a time."""
    holds = signed(end - first) == end_step - first_step
    holds &= len(ends_ms) == 1 or ends_ms[1] - ends_ms[0] >= length_ms
    for k in range(end - first if holds else unsigned(0)):
        age_ms = ends_ms[unsigned(first_step) + k] - ts_ms[first + k]
        holds &= (age_ms >= 0) & (age_ms < length_ms)
    return holds


@kernel
def add_up(
    function: int,
    offsets: I64,
    ts_ms: I64,
    counts: I64,
    sums: F64,
    sum_errors: F64,
    spans_ms: I64,
    last_gaps_ms: I64,
    previous_values: F64,
    last_values: F64,
    ends_ms: I64,
    length_ms: int,
    suffixes: MutF64x2D,
    out: MutF64x2D,
) -> None:
    """COUNT takes no floats, and without tails the last four columns are empty.

    Long windows are split at a pivot, as in `windows.add_overlapping`. `suffixes` is scratch, with a count, a
    sum and its error for each run of the longest series.
    """
    adds, has_tails = function != COUNT, len(spans_ms) > 0
    for row in range(len(offsets) - 1):
        first = low = high = pivot = seen = unsigned(offsets[row])
        end = unsigned(offsets[row + 1])
        rest_count = rest = rest_error = 0.0
        first_step, end_step = live_steps(offsets, ts_ms, ends_ms, length_ms, row, out)
        if (
            adds
            and not has_tails
            and _is_a_run_a_step(ts_ms, first, end, ends_ms, first_step, end_step, length_ms)
        ):
            for k in range(end - first):
                run = first + k
                total = sums[run] + (0.0 if abs(sums[run]) == math.inf else sum_errors[run])
                total = total / counts[run] if function == MEAN else total
                out[row, unsigned(first_step) + k] = total if counts[run] else absent()
            continue
        for step in range(unsigned(first_step), unsigned(end_step)):
            start_ms = ends_ms[step] - length_ms
            high = advance(ts_ms, high, end, ends_ms[step])
            whole = low = advance(ts_ms, low, high, start_ms)
            count = total = error = 0.0
            if has_tails and low < high and ts_ms[low] - spans_ms[low] <= start_ms:
                whole += ONE
                count = 2.0 if ts_ms[low] - last_gaps_ms[low] > start_ms else 1.0
                if adds:
                    total, error = kahan_add(
                        previous_values[low] if count == 2 else 0.0, 0.0, last_values[low]
                    )
            if high - whole <= _MOST_RESCANS:
                for run in range(whole, high):
                    count += counts[run]
                    if adds:
                        total, error = kahan_add(total, error + sum_errors[run], sums[run])
            else:
                if whole >= pivot:
                    pivot = seen = run = high
                    size = part = part_error = rest_count = rest = rest_error = 0.0
                    while run > whole:
                        run -= ONE
                        size += counts[run]
                        if adds:
                            part, part_error = kahan_add(part, part_error + sum_errors[run], sums[run])
                        at = run - first
                        suffixes[at, 0], suffixes[at, 1], suffixes[at, 2] = size, part, part_error
                for run in range(seen, high):
                    rest_count += counts[run]
                    if adds:
                        rest, rest_error = kahan_add(rest, rest_error + sum_errors[run], sums[run])
                seen, at = high, whole - first
                count += suffixes[at, 0] + rest_count
                total, error = kahan_add(total, error + suffixes[at, 2], suffixes[at, 1])
                total, error = kahan_add(total, error + rest_error, rest)
            if count == 0:
                out[row, step] = absent()
            elif function == MEAN:
                out[row, step] = (total + error) / count
            else:
                out[row, step] = total + error if adds else count


@helper
def _list_runs(
    first: int,
    end: int,
    ts_ms: I64,
    counts: I64,
    first_values: F64,
    last_values: F64,
    reset_sums: F64,
    lists: MutI64x2D,
) -> tuple[int, int]:
    """List a series' runs that have samples, their times, their running count, and those with resets.

    A reset may be within a run, or between it and the one before. Returns the lengths of the lists.
    """
    kept = resets = unsigned(0)
    samples, before = 0, -math.inf
    for run in range(unsigned(first), unsigned(end)):
        if counts[run]:
            samples += counts[run]
            lists[0, kept], lists[1, kept], lists[2, kept] = run, ts_ms[run], samples
            if len(reset_sums) and (first_values[run] < before or reset_sums[run] != 0):
                lists[3, resets] = kept
                resets += ONE
            before = last_values[run]
            kept += ONE
    return kept, resets


@kernel
def extrapolate(
    offsets: I64,
    ts_ms: I64,
    counts: I64,
    spans_ms: I64,
    first_values: F64,
    last_values: F64,
    reset_sums: F64,
    last_gaps_ms: I64,
    previous_values: F64,
    ends_ms: I64,
    length_ms: int,
    divisor: float,
    lists: MutI64x2D,
    out: MutF64x2D,
) -> None:
    """`rate` and `increase`, or `delta` if `reset_sums` is empty. Without tails the last two columns are.

    `lists` is scratch: four rows as long as the longest series.
    """
    is_counter = len(reset_sums) > 0
    runs, times_ms, running_counts, resets = lists[0], lists[1], lists[2], lists[3]
    for row in range(len(offsets) - 1):
        end, reset_count = _list_runs(
            offsets[row], offsets[row + 1], ts_ms, counts, first_values, last_values, reset_sums, lists
        )
        low = high = first_reset = unsigned(0)
        first_step, end_step = live_steps(offsets, ts_ms, ends_ms, length_ms, row, out)
        for step in range(unsigned(first_step), unsigned(end_step)):
            start_ms = ends_ms[step] - length_ms
            high = advance(times_ms, high, end, ends_ms[step])
            low = advance(times_ms, low, high, start_ms)
            out[row, step] = absent()
            if low == high:
                continue
            run, last = unsigned(runs[low]), unsigned(runs[high - ONE])
            first_ms, first_value, count = ts_ms[run] - spans_ms[run], first_values[run], counts[run]
            lost = reset_sums[run] if is_counter else 0.0
            if first_ms <= start_ms:
                first_ms, first_value, count = ts_ms[run] - last_gaps_ms[run], previous_values[run], 2
                if first_ms <= start_ms:
                    first_ms, first_value, count = ts_ms[run], last_values[run], 1
                lost = first_value if is_counter and last_values[run] < first_value else 0.0
            intervals = count - 1 + running_counts[high - ONE] - running_counts[low]
            if intervals == 0:
                continue
            change = last_values[last] - first_value + lost
            reset = first_reset = advance(resets, first_reset, reset_count, signed(low))
            while reset < reset_count and resets[reset] < signed(high):
                run, before = runs[resets[reset]], last_values[runs[resets[reset] - 1]]
                change += before if first_values[run] < before else 0.0
                change += reset_sums[run]
                reset += ONE
            covered_ms = ts_ms[last] - first_ms
            zero_share = first_value / change if is_counter and change > 0 and first_value >= 0 else math.inf
            factor = extrapolation(
                first_ms - start_ms, covered_ms, ends_ms[step] - ts_ms[last], intervals, zero_share
            )
            out[row, step] = change * (factor / divisor)
