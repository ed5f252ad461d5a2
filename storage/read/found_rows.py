"""Samples from row groups in memory and from the head, with one kernel call to count and one to copy.

A call for each group would pass the GIL back and forth, which costs more than reading a few minutes of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import I64, I64x2D, MutI64, MutI64x2D, helper, integers_at, kernel
from promlake.common.words import as_int
from promlake.model.rows import Assembled, Piece, copy_runs, in_time_order
from promlake.storage.parquet.parts import ADDRESSES, RowGroup, find_runs_within

_NOTHING = np.empty(0, np.int64)
_SERIES, _ROWS, _IDS, _STARTS, _ENDS, _TIMES, _CELLS = range(7)


class GroupsAtHand(NamedTuple):
    """In the order of their writing, each with the first and end position of the ids that it may hold."""

    groups: Sequence[RowGroup]
    shares: Sequence[tuple[int, int]]


class FoundRows:
    """`later` has a run for each id."""

    def __init__(
        self, at_hand: GroupsAtHand, ids: NDArray[np.int64], span_ms: tuple[int, int], later: Piece | None
    ) -> None:
        self._groups = at_hand.groups  # The table has only their addresses.
        addresses = b"".join([group.addresses for group in at_hand.groups])
        table = np.frombuffer(addresses, np.int64).reshape(-1, ADDRESSES.size // 8)
        shares = np.array(at_hand.shares, np.int64).reshape(-1, 2)
        runs = np.empty((2, sum([end - first for first, end in at_hand.shares])), np.int64)
        self._places = table, shares, runs
        self._later = (_NOTHING,) * 4 if later is None else later[1:5]
        self._offsets = np.zeros(len(ids) + 1, np.int64)
        self.count = _count(*self._places, ids, *span_ms, *self._later[:2], self._offsets)

    def copy(self) -> Assembled:
        ts_ms, cells = np.empty(self.count, np.int64), np.empty(self.count, np.int64)
        cursors = self._offsets[:-1].copy()
        _copy(*self._places, *self._later, np.arange(len(cursors)), cursors, ts_ms, cells)
        return in_time_order(Assembled(self._offsets, ts_ms, cells, None))[0]


@helper
def _array(groups: I64x2D, group: int, field: int) -> I64:
    return integers_at(groups[group, field], groups[group, _ROWS if field >= _TIMES else _SERIES])


@kernel
def _count(
    groups: I64x2D,
    shares: I64x2D,
    runs: MutI64x2D,
    wanted: I64,
    start_ms: int,
    end_ms: int,
    later_starts: I64,
    later_ends: I64,
    offsets: MutI64,
) -> int:
    """`runs` gets the first and end row of each id in each group, group after group."""
    at = as_int(0)
    for group in range(len(groups)):
        first, end = shares[group, 0], shares[group, 1]
        starts, ends = runs[0, at : at + end - first], runs[1, at : at + end - first]
        find_runs_within(
            _array(groups, group, as_int(_IDS)),
            _array(groups, group, as_int(_STARTS)),
            _array(groups, group, as_int(_ENDS)),
            _array(groups, group, as_int(_TIMES)),
            wanted[first:end],
            start_ms,
            end_ms,
            starts,
            ends,
        )
        for i in range(end - first):
            offsets[first + i + 1] += ends[i] - starts[i]
        at += end - first
    for i in range(len(wanted)):
        offsets[i + 1] += offsets[i] + (later_ends[i] - later_starts[i] if len(later_starts) else 0)
    return offsets[len(wanted)]


@kernel
def _copy(
    groups: I64x2D,
    shares: I64x2D,
    runs: I64x2D,
    later_starts: I64,
    later_ends: I64,
    later_ts: I64,
    later_cells: I64,
    targets: I64,
    cursors: MutI64,
    out_ts: MutI64,
    out: MutI64,
) -> None:
    at = as_int(0)
    for group in range(len(groups)):
        first, end = shares[group, 0], shares[group, 1]
        starts, ends = runs[0, at : at + end - first], runs[1, at : at + end - first]
        ts_ms, cells = _array(groups, group, as_int(_TIMES)), _array(groups, group, as_int(_CELLS))
        copy_runs(targets[first:end], starts, ends, ts_ms, cells, cursors, out_ts, out)
        at += end - first
    copy_runs(
        targets[: len(later_starts)], later_starts, later_ends, later_ts, later_cells, cursors, out_ts, out
    )
