"""Giving rows new labels, and dealing with those that then become one series."""

from collections.abc import Iterator

import numpy as np

from promlake.common.errors import ExecutionError
from promlake.model.labels import LabelColumn, LabelTable
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels.moves import mark_present, overlay
from promlake.query.engine.labelsets import DROP_MARK, METADATA, Groups

from .base import OfVector, Operator, Task, in_blocks, ready, then
from .gather import Holding, held_cell_bytes

SAME_LABELS = "vector cannot contain metrics with the same labelset"


class Renamed(OfVector):
    """The same rows under other labels, which the caller knows to be all different."""

    def tasks(self, grid: Grid) -> Iterator[Task]:
        return self._vector.tasks(grid)


def crowded_slots(groups: Groups) -> tuple[Rows, Rows]:
    """The groups of several rows, and for each row its group's position among them, or -1."""
    crowded = np.flatnonzero(groups.sizes() > 1)
    slots = np.full(groups.size, -1)
    slots[crowded] = np.arange(len(crowded))
    return crowded, slots[groups.ids]


class OneAtATime(OfVector):
    """Fails if two rows of a group have values at the same step."""

    def __init__(self, vector: Operator, groups: Groups, message: str) -> None:
        super().__init__(vector, vector.labels)
        self._crowded, self._slots = crowded_slots(groups)
        self._message = message
        self.held_bytes_per_step += len(self._crowded)

    def tasks(self, grid: Grid) -> Iterator[Task]:
        with Holding(self.context) as holding:
            seen = holding.zeros(np.bool_, len(self._crowded), grid.size)
            for block in self._vector.blocks(grid):
                if mark_present(block.cells, self._slots[block.rows], seen):
                    raise ExecutionError(self._message)
                yield ready(block)


class Merged(OfVector):
    """Each group becomes one row. Its members never have values at the same step."""

    def __init__(self, vector: Operator, labels: LabelTable, groups: Groups) -> None:
        super().__init__(vector, labelsets.take(labels, groups.firsts))
        self._ids = groups.ids
        self._crowded, self._slots = crowded_slots(groups)
        self.held_bytes_per_step += len(self._crowded) * (held_cell_bytes(vector) + 4)

    def tasks(self, grid: Grid) -> Iterator[Task]:
        if grid.size == 1:  # Nothing needs holding back, which keeps the order of a sorted input.
            yield from then(
                self._vector.tasks(grid), lambda block: self._renumber(block.without_empty_rows())
            )
            return
        with Holding(self.context) as holding:
            cells = holding.cells(len(self._crowded), grid.size)
            owners, clashes = holding.zeros(np.int32, *cells.shape), np.zeros((grid.size, 2), np.int64)
            for block in self._vector.blocks(grid):
                slots = self._slots[block.rows]
                held = block.take(slots >= 0)
                overlay(holding.adopt(held), held.rows, slots[slots >= 0], cells, owners, clashes)
                yield ready(self._renumber(block.take(slots < 0)))
            yield from in_blocks(self.context, Block(self._crowded, cells, holding.histograms()))

    def _renumber(self, block: Block) -> Block:
        return block._replace(rows=self._ids[block.rows])


class OnlyOneEver(OfVector):
    """Each group becomes one row, and fails if two of its members have values, even at different times."""

    def __init__(self, vector: Operator, labels: LabelTable, groups: Groups) -> None:
        super().__init__(vector, labelsets.take(labels, groups.firsts))
        self._ids = groups.ids
        self._owners = np.full(groups.size, -1)

    def end_run(self) -> None:
        self._owners.fill(-1)

    def tasks(self, grid: Grid) -> Iterator[Task]:
        for block in self.context.in_order(then(self._vector.tasks(grid), Block.without_empty_rows)):
            ids = self._ids[block.rows]
            unowned = self._owners[ids] < 0
            self._owners[ids[unowned]] = block.rows[unowned]
            if (self._owners[ids] != block.rows).any():
                raise ExecutionError(SAME_LABELS)
            yield ready(block._replace(rows=ids))


def identical_rows(vector: Operator, labels: LabelTable) -> Groups:
    vector.context.meter.reserve(16 * labels.size)
    return labelsets.group(labels, labels.names, marks_count=True)


def rename(
    vector: Operator, labels: LabelTable, whole_range: bool = False, message: str = SAME_LABELS
) -> Operator:
    """Give the rows labels that may repeat.

    Prometheus objects to twins at one step, and after a function of a range vector to twins anywhere in the
    `whole_range`.
    """
    groups = identical_rows(vector, labels)
    if groups.are_single:
        return Renamed(vector, labels)
    if whole_range:
        return OnlyOneEver(vector, labels, groups)
    return Merged(OneAtATime(vector, groups, message), labels, groups)


def drop_metadata(vector: Operator, whole_range: bool = False) -> Operator:
    labels = vector.labels
    if not any(map(labels.has, METADATA)):
        return vector
    if vector.context.delays_name_removal:
        marked = labels.with_columns({DROP_MARK: labelsets.constant_column(labels.size, "1")})
        # Rows may differ by their marks alone.
        return rename(vector, marked) if DROP_MARK in labels.names else Renamed(vector, marked)
    bare = labelsets.without(labels, METADATA)
    if labelsets.are_constant(labels, METADATA):
        return Renamed(vector, bare)
    return rename(vector, bare, whole_range)


def spare_metadata(vector: Operator) -> Operator:
    """Some functions make Prometheus forget that a delayed removal is due."""
    if DROP_MARK not in vector.labels.names:
        return vector
    return rename(vector, labelsets.without(vector.labels, (DROP_MARK,)))


def drop_marked_metadata(labels: LabelTable) -> LabelTable:
    """The end of delayed name removal."""
    spared = labels.column(DROP_MARK).codes == 0
    columns = {name: labels.column(name) for name in METADATA if name in labels.names}
    dropped = {name: LabelColumn(column.codes * spared, column.values) for name, column in columns.items()}
    return labelsets.without(labels, (DROP_MARK,)).with_columns(dropped)
