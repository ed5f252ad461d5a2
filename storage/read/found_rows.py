"""The samples of a few series, counted and copied from all their row groups and the head in one kernel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.jit import I64, I64x2D, Int, MutI64, brief_kernel, helper, integers_at
from promlake.common.words import as_int
from promlake.model.rows import ROW_BYTES, Assembled, Piece, few_rows, first_at_least, in_time_order
from promlake.storage.parquet.parts import ADDRESSES, RowGroup


def rows_from(
    groups: Sequence[RowGroup], ids: NDArray[np.int64], span_ms: tuple[int, int], later: Piece | None
) -> Assembled | None:
    """The groups are in the order of their writing, and `later` has a run for each id. None for many rows."""
    addresses = b"".join([group.addresses for group in groups])
    table, nothing = (
        np.frombuffer(addresses, np.int64).reshape(-1, ADDRESSES.size // 8),
        np.empty(0, np.int64),
    )
    offsets = np.zeros(len(ids) + 1, np.int64)
    inputs = (table, ids, *span_ms, *((nothing,) * 4 if later is None else later[1:5]), offsets)
    if (count := _gather(*inputs, nothing, nothing)) > few_rows():
        return None
    with work.holding(ROW_BYTES * count):
        ts_ms, cells = np.empty((2, count), np.int64)
        _gather(*inputs, ts_ms, cells)
    return in_time_order(Assembled(offsets, ts_ms, cells, None))[0]


@helper
def _append(ts_ms: I64, cells: I64, first: Int, end: Int, out_ts: MutI64, out: MutI64, at: int) -> int:
    if len(out):
        # Unsigned indexes need no check for wrapping, which lets the loop vectorise.
        source, target = np.uint64(first), np.uint64(at)
        for k in range(np.uint64(end - first)):
            out_ts[target + k], out[target + k] = ts_ms[source + k], cells[source + k]
    return at + as_int(end - first)


@brief_kernel
def _gather(
    groups: I64x2D,
    wanted: I64,
    start_ms: int,
    end_ms: int,
    head_starts: I64,
    head_ends: I64,
    head_ts: I64,
    head_cells: I64,
    offsets: MutI64,
    out_ts: MutI64,
    out: MutI64,
) -> int:
    """Return how many rows there are. With empty outputs, that is all."""
    count = as_int(0)
    for i in range(len(wanted)):
        for group in range(len(groups)):
            series, rows = groups[group, 0], groups[group, 1]
            ids = integers_at(groups[group, 2], series)
            at = first_at_least(ids, np.int64(0), series, wanted[i])
            if at < series and ids[at] == wanted[i]:
                first, end = (
                    integers_at(groups[group, 3], series)[at],
                    integers_at(groups[group, 4], series)[at],
                )
                ts_ms, cells = integers_at(groups[group, 5], rows), integers_at(groups[group, 6], rows)
                first = first_at_least(ts_ms, first, end, start_ms)
                end = first_at_least(ts_ms, first, end, end_ms + 1)
                count = _append(ts_ms, cells, first, end, out_ts, out, count)
        if len(head_starts):
            count = _append(head_ts, head_cells, head_starts[i], head_ends[i], out_ts, out, count)
        offsets[i + 1] = count
    return count
