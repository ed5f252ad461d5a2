"""The fill modifiers: each side of a join gains stand-ins for the series that only the other side has."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block
from promlake.query.engine.cells import ABSENT
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels.moves import mark_present
from promlake.query.promql.nodes import Cardinality, VectorMatching

from .base import OfVector, Operator, Task, ready
from .joins import signature_names
from .sets import union


def filled(matching: VectorMatching, left: Operator, right: Operator) -> tuple[Operator, Operator]:
    """As in Prometheus, `fill_right` fills the unique side, even where `group_right` puts it on the left."""
    is_swapped = matching.cardinality is Cardinality.ONE_TO_MANY
    many, one = (right, left) if is_swapped else (left, right)
    filled_many = many
    if matching.fill_left is not None:
        one = _Watched(one, matching)
        filled_many = union(many, _StandIns(one, matching, matching.fill_left, one), matching)
    if matching.fill_right is not None:
        one = union(one, _StandIns(many, matching, matching.fill_right), matching)
    return (one, filled_many) if is_swapped else (filled_many, one)


def _signatures(vector: Operator, matching: VectorMatching) -> labelsets.Groups:
    vector.context.meter.reserve(16 * vector.labels.size)
    return labelsets.group(vector.labels, signature_names(vector.labels, matching))


class _Watched(OfVector):
    """Notes where each signature has a value. A join reads this side first, so the other side can ask."""

    def __init__(self, vector: Operator, matching: VectorMatching) -> None:
        super().__init__(vector, vector.labels)
        self._groups = _signatures(vector, matching)
        self.held_bytes_per_step += self._groups.size
        self.end_run()

    def end_run(self) -> None:
        self.seen = np.zeros((0, 0), np.bool_)

    def tasks(self, grid: Grid) -> Iterator[Task]:
        self.context.meter.release(self.seen.size)
        self.context.meter.reserve(self._groups.size * grid.size)
        self.seen = np.zeros((self._groups.size, grid.size), np.bool_)
        for block in self._vector.blocks(grid):
            mark_present(block.cells, self._groups.ids[block.rows], self.seen)
            yield ready(block)


class _StandIns(Operator):
    """The value for each signature of `other`: at every step, or only where `watched` has that signature."""

    def __init__(
        self, other: Operator, matching: VectorMatching, value: float, watched: _Watched | None = None
    ) -> None:
        names = signature_names(other.labels, matching)
        super().__init__(
            other.context, labelsets.take(other.labels, _signatures(other, matching).firsts, names)
        )
        self._value, self._watched = value, watched

    def tasks(self, grid: Grid) -> Iterator[Task]:
        shape = self.labels.size, grid.size
        wanted = np.broadcast_to(True, shape) if self._watched is None else self._watched.seen
        for first, end in self.context.row_ranges(0, *shape):
            yield functools.partial(self._block, first, wanted[first:end])

    def _block(self, first: int, wanted: NDArray[np.bool_]) -> Block:
        return Block(np.arange(len(wanted)) + first, np.where(wanted, self._value, ABSENT))
