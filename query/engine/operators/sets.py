"""`and`, `unless` and `or`. They hold only whether each signature has a value at each step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.model.labels import FEW_NAMES, LabelTable
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import ABSENT
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels.moves import mark_present
from promlake.query.promql.nodes import VectorMatching

from .base import OfVector, Operator, Task, ready, then
from .gather import Holding
from .joins import signature_names, signatures
from .renaming import Merged, identical_rows
from .scalars import NoSeries


def _are_apart(one: LabelTable, other: LabelTable, matching: VectorMatching) -> bool:
    """Whether a side is empty, or always has a label that the other never has.

    That is usual for an `or` of the forms that a metric can take, and spares reading every label.
    """
    if not one.size or not other.size:
        return True
    own = [
        (side, name)
        for side, opposite in ((one, other), (other, one))
        for name in signature_names(side, matching)
        if not opposite.has(name)
    ]
    return len(own) <= FEW_NAMES and any(side.peek(name).codes.all() for side, name in own)


class _Presence(NamedTuple):
    """Where a marker has values, for the signatures that it shares with a subject."""

    slot_count: int
    marker_slots: Rows
    subject_slots: Rows

    @classmethod
    def of(cls, marker: Operator, subject: Operator, matching: VectorMatching) -> "_Presence":
        if _are_apart(marker.labels, subject.labels, matching):
            marker_signatures, count = np.zeros(marker.labels.size, np.int64), 1
            subject_signatures = np.ones(subject.labels.size, np.int64)
        else:
            marker_signatures, subject_signatures, count = signatures(marker, subject, matching)
        marker.context.meter.reserve(8 * (marker.labels.size + subject.labels.size))
        is_shared = np.zeros(count + 1, np.bool_)
        subject_signatures = np.minimum(subject_signatures, count)
        is_shared[subject_signatures] = True
        is_shared[count] = False
        slots = np.where(is_shared, np.cumsum(is_shared) - 1, -1)
        # The last slot, which -1 selects, is never marked.
        return cls(int(np.count_nonzero(is_shared)) + 1, slots[marker_signatures], slots[subject_signatures])

    def mark(self, seen: NDArray[np.bool_], block: Block) -> None:
        mark_present(block.cells, self.marker_slots[block.rows], seen)

    def filter(self, seen: NDArray[np.bool_], block: Block, keep_seen: bool) -> Block:
        wanted = seen[self.subject_slots[block.rows]] == keep_seen
        return block._replace(cells=np.where(wanted, block.cells, ABSENT))


class Filtered(OfVector):
    """`and` with `keep_matched`, else `unless`."""

    def __init__(self, left: Operator, right: Operator, matching: VectorMatching, keep_matched: bool) -> None:
        super().__init__(left, left.labels, right)
        self._right, self._keep_matched = right, keep_matched
        self._presence = _Presence.of(right, left, matching)
        self.held_bytes_per_step += self._presence.slot_count
        self.may_hold_histograms = left.may_hold_histograms

    def tasks(self, grid: Grid) -> Iterator[Task]:
        presence = self._presence
        with Holding(self.context) as holding:
            seen = holding.zeros(np.bool_, presence.slot_count, grid.size)
            for block in self._right.blocks(grid):
                presence.mark(seen, block)
            yield from then(
                self._vector.tasks(grid), lambda block: presence.filter(seen, block, self._keep_matched)
            )


class _Appended(Operator):
    """The left rows, then the right ones where no left one matches. Their labels may repeat."""

    def __init__(self, left: Operator, right: Operator, matching: VectorMatching) -> None:
        super().__init__(left.context, LabelTable.concatenate([left.labels, right.labels]), left, right)
        self._left, self._right = left, right
        self._presence = _Presence.of(left, right, matching)
        self.shares_signatures = self._presence.slot_count > 1
        self.held_bytes_per_step += self._presence.slot_count
        self.max_rows_per_step = left.max_rows_per_step + right.max_rows_per_step

    def tasks(self, grid: Grid) -> Iterator[Task]:
        presence, shift = self._presence, self._left.labels.size
        with Holding(self.context) as holding:
            seen = holding.zeros(np.bool_, presence.slot_count, grid.size)
            for block in self._left.blocks(grid):
                presence.mark(seen, block)
                yield ready(block)
            yield from then(
                self._right.tasks(grid),
                lambda block: presence.filter(seen, block, False)._replace(rows=block.rows + shift),
            )


def union(left: Operator, right: Operator, matching: VectorMatching) -> Operator:
    if isinstance(left, NoSeries) or isinstance(right, NoSeries):
        return right if isinstance(left, NoSeries) else left
    both = _Appended(left, right, matching)
    if both.shares_signatures and not (groups := identical_rows(both, both.labels)).are_single:
        return Merged(both, both.labels, groups)
    return both
