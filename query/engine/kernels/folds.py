"""Aggregation: fold rows of floats into a state for each group and step."""

import math

from promlake.common.jit import F64, I64, F64x2D, MutF64, MutF64x2D, MutI64, MutI64x2D, helper, kernel
from promlake.query.engine.cells import absent, is_float, is_present

from .integers import unsigned
from .statistics import kahan_add, mean_add, quantile_of

COUNT, SUM, MEAN, MIN, MAX, VARIANCE = range(6)

# This many cells are found empty with a few vector instructions.
_RUN_STEPS = 32


@helper
def _is_empty_run(cells: F64x2D, row: int, first: int) -> bool:
    found = False
    for k in range(_RUN_STEPS):
        found |= is_present(cells[row, unsigned(first + k)])
    return not found


@helper
def _filled_steps(cells: F64x2D, row: int) -> tuple[int, int]:
    """Outside them the row is empty, as most of it is where pods come and go."""
    first, end = 0, cells.shape[1]
    while end - first >= _RUN_STEPS and _is_empty_run(cells, row, first):
        first += _RUN_STEPS
    while end - first >= _RUN_STEPS and _is_empty_run(cells, row, end - _RUN_STEPS):
        end -= _RUN_STEPS
    return unsigned(first), unsigned(end)


@helper
def _sums_fit(cells: F64x2D, row: int, counts: F64x2D, sums: F64x2D, group: int) -> bool:
    """If so, `mean_add` would only add, which is done for several steps at a time."""
    overflows = False
    for step in range(unsigned(cells.shape[1])):
        overflows |= (counts[group, step] < 0) | (abs(sums[group, step] + cells[row, step]) == math.inf)
    return not overflows


@kernel
def fold(
    function: int, cells: F64x2D, groups: I64, counts: MutF64x2D, firsts: MutF64x2D, seconds: MutF64x2D
) -> None:
    """The state starts as zeros. Only COUNT sees histograms.

    `firsts` and `seconds` hold a sum and its error, or an extreme, or a mean and the squared deviations.
    """
    for row in range(len(groups)):
        group = groups[row]
        first_step, end_step = _filled_steps(cells, row)
        is_long_mean = function == MEAN and end_step - first_step >= _RUN_STEPS
        if function == COUNT:
            for step in range(first_step, end_step):
                counts[group, step] += 1.0 if is_present(cells[row, step]) else 0.0
        elif function == SUM or (is_long_mean and _sums_fit(cells, row, counts, firsts, group)):
            for step in range(first_step, end_step):
                value = cells[row, step]
                counts[group, step] += 1.0 if is_float(value) else 0.0
                firsts[group, step], seconds[group, step] = kahan_add(
                    firsts[group, step], seconds[group, step], value if is_float(value) else 0.0
                )
        else:
            for step in range(first_step, end_step):
                value = cells[row, step]
                if not is_float(value):
                    continue
                count, first = counts[group, step], firsts[group, step]
                if function == MEAN:
                    first, seconds[group, step], count = mean_add(first, seconds[group, step], count, value)
                elif function == VARIANCE:
                    count += 1
                    distance = value - first
                    first += distance / count
                    seconds[group, step] += distance * (value - first)
                else:
                    if count == 0 or first != first or (value < first if function == MIN else value > first):
                        first = value
                    count += 1
                counts[group, step], firsts[group, step] = count, first


@kernel
def group_quantiles(
    cells: F64x2D, offsets: I64, members: I64, quantiles: F64, scratch: MutF64, out: MutF64x2D, done: int
) -> int:
    """Fill some more of `out`, after its first `done` cells. Returns how many are now filled."""
    steps = cells.shape[1]
    visits = 0
    while done < out.size and visits < 1_000_000:
        group, step = done // steps, done % steps
        size = 0
        for member in range(offsets[group], offsets[group + 1]):
            scratch[size] = cells[members[member], step]
            size += is_float(scratch[size])
        out[group, step] = quantile_of(scratch, size, quantiles[step]) if size else absent()
        visits += offsets[group + 1] - offsets[group]
        done += 1
    return done


@helper
def _is_worse(a: float, b: float, sign: float) -> bool:
    return math.isnan(a) or sign * a < sign * b


@kernel
def keep_best(
    cells: F64x2D,
    rows: I64,
    groups: I64,
    sign: float,
    limits: I64,
    places: I64,
    sizes: MutI64x2D,
    values: MutF64,
    owners: MutI64,
) -> None:
    """Keep the highest `sign * value` of each group and step in a binary heap, the worst on top.

    Group `g` has room for `places[g + 1] - places[g]` entries at each step.
    """
    steps = cells.shape[1]
    for row in range(len(rows)):
        group = groups[row]
        room = places[group + 1] - places[group]
        for step in range(steps):
            value = cells[row, step]
            top = places[group] * steps + step * room
            size = sizes[group, step]
            if size < limits[step]:
                if not is_float(value):
                    continue
                sizes[group, step] += 1
                at = size
                while at > 0 and _is_worse(value, values[top + ((at - 1) >> 1)], sign):
                    parent = (at - 1) >> 1
                    values[top + at], owners[top + at] = values[top + parent], owners[top + parent]
                    at = parent
            elif size > 0 and value == value and _is_worse(values[top], value, sign):
                at = 0
                while 2 * at + 1 < size:
                    child = 2 * at + 1
                    if child + 1 < size and _is_worse(values[top + child + 1], values[top + child], sign):
                        child += 1
                    if not _is_worse(values[top + child], value, sign):
                        break
                    values[top + at], owners[top + at] = values[top + child], owners[top + child]
                    at = child
            else:
                continue
            values[top + at], owners[top + at] = value, rows[row]
