"""Kernels that move cells without looking inside them."""

import numpy as np

from promlake.common.jit import (
    F64,
    I64,
    F64x2D,
    MutBools2D,
    MutF64,
    MutF64x2D,
    MutI32x2D,
    MutI64,
    MutI64x2D,
    brief_kernel,
    kernel,
)
from promlake.query.engine.cells import ABSENT_BITS, absent, is_present

from .integers import signed, unsigned
from .windows import live_steps


@kernel
def pick_latest(
    offsets: I64, ts_ms: I64, cells: F64, ends_ms: I64, lookback_ms: int, want_time: bool, out: MutF64x2D
) -> None:
    """Each series' last sample in each window. A stale marker is already an absent cell."""
    for row in range(len(offsets) - 1):
        first, end = offsets[row], offsets[row + 1]
        after = first
        low, high = live_steps(offsets, ts_ms, ends_ms, lookback_ms, row, out)
        for step in range(unsigned(low), unsigned(high)):
            end_ms = ends_ms[step]
            while after < end and ts_ms[unsigned(after)] <= end_ms:
                after += 1
            cell = absent()
            last = unsigned(after - 1)
            if after > first and ts_ms[last] > end_ms - lookback_ms:
                cell = cells[last]
                if want_time and is_present(cell):
                    cell = ts_ms[last] / 1000
            out[row, step] = cell


@kernel
def keep_present(
    offsets: I64,
    ts_ms: I64,
    shared_times: bool,
    cells: F64,
    out_offsets: MutI64,
    out_ts_ms: MutI64,
    out: MutF64,
) -> None:
    """Drop absent cells. With `shared_times`, `ts_ms` is one row long. The outputs need one spare place."""
    kept = unsigned(0)
    out_offsets[0] = 0
    for row in range(len(offsets) - 1):
        shift = offsets[row] if shared_times else 0
        for i in range(offsets[row], offsets[row + 1]):
            cell = cells[unsigned(i)]
            out_ts_ms[kept] = ts_ms[unsigned(i - shift)]
            out[kept] = cell
            kept += unsigned(is_present(cell))
        out_offsets[row + 1] = kept


@brief_kernel
def list_points(
    cells: F64x2D,
    rows: I64,
    order: I64,
    start_ms: int,
    step_ms: int,
    places: MutI64,
    out_rows: MutI64,
    offsets: MutI64,
    points: MutI64x2D,
) -> int:
    """The times and bits of the present cells, for the rows that have any, in `order`. Returns their number.

    `places` is zeroed scratch, for every possible row. `points` needs one spare column.
    """
    for place in range(len(rows)):
        places[rows[place]] = place + 1
    count, kept, bits = 0, unsigned(0), cells.view(np.int64)
    offsets[0] = 0
    for row in order:
        place = places[row] - 1
        for step in range(cells.shape[1] if place >= 0 else 0):
            points[0, kept], points[1, kept] = start_ms + step * step_ms, bits[place, step]
            kept += unsigned(bits[place, step] != ABSENT_BITS)
        if signed(kept) > offsets[count]:
            out_rows[count], offsets[count + 1] = row, kept
            count += 1
    return count


@kernel
def has_nan(values: F64) -> bool:
    found = False
    for i in range(unsigned(len(values))):
        found |= values[i] != values[i]
    return found


@kernel
def mark_present(cells: F64x2D, slots: I64, seen: MutBools2D) -> bool:
    """Mark each row's steps in its slot, unless that is -1. Returns whether any was marked already."""
    clashed = False
    for row in range(len(slots)):
        slot = slots[row]
        if slot >= 0:
            for step in range(cells.shape[1]):
                here = is_present(cells[row, step])
                clashed |= here & seen[slot, step]
                seen[slot, step] |= here
    return clashed


@kernel
def overlay(
    cells: F64x2D, rows: I64, slots: I64, into: MutF64x2D, owners: MutI32x2D, clashes: MutI64x2D
) -> None:
    """Lay each row's present cells over its slot, unless that is -1, and note which row filled each.

    `clashes[step]` gets the first two rows that met at that step, the later one first.
    """
    for row in range(len(slots)):
        slot = slots[row]
        if slot >= 0:
            for step in range(cells.shape[1]):
                if is_present(cells[row, step]):
                    if is_present(into[slot, step]) and clashes[step, 0] < 0:
                        clashes[step, 0] = rows[row]
                        clashes[step, 1] = owners[slot, step]
                    into[slot, step] = cells[row, step]
                    owners[slot, step] = rows[row]


@kernel
def keep_first(cells: F64x2D, groups: I64, limits: I64, counts: MutI64x2D, out: MutF64x2D) -> None:
    """Keep a cell while its group has had fewer than the step's limit."""
    for row in range(len(groups)):
        group = groups[row]
        for step in range(cells.shape[1]):
            cell = cells[row, step]
            out[row, step] = cell if counts[group, step] < limits[step] else absent()
            counts[group, step] += is_present(cell)
