"""Aggregations that give one series for each group."""

from collections.abc import Iterator

import numpy as np

from promlake.model.labels import METRIC_NAME
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import ABSENT, Cells
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels import folds
from promlake.query.engine.labelsets import DROP_MARK
from promlake.query.promql.nodes import Aggregate

from .base import OfVector, Operator, Scalar, Task, in_blocks, ready
from .gather import CELL_BYTES, Holding, held_cell_bytes, materialised
from .histogram_sums import GroupSums

# Each aggregation's fold, and how many arrays its state has.
FOLDS = {
    "count": (folds.COUNT, 1),
    "group": (folds.COUNT, 1),
    "min": (folds.MIN, 2),
    "max": (folds.MAX, 2),
    "sum": (folds.SUM, 3),
    "avg": (folds.MEAN, 3),
    "stdvar": (folds.VARIANCE, 3),
    "stddev": (folds.VARIANCE, 3),
}


def _arrays_of(state: Cells) -> tuple[Cells, Cells, Cells]:
    """The three that a fold takes. Where it needs fewer, the last stands in for the rest."""
    return state[0], state[min(1, len(state) - 1)], state[-1]


def fold_into(aggregation: str, state: Cells, cells: Cells, groups: Rows) -> None:
    """`state` has the fold's arrays, each with a row for each group and a column for each step."""
    folds.fold(FOLDS[aggregation][0], cells, groups, *_arrays_of(state))


def grouping_names(node: Aggregate, vector: Operator) -> list[str]:
    if node.without:
        return labelsets.names_without(vector.labels, {METRIC_NAME, *node.grouping})
    return list(node.grouping)


class _Grouped(OfVector):
    def __init__(self, node: Aggregate, vector: Operator, *parameters: Scalar) -> None:
        names = grouping_names(node, vector)
        self._node = node
        self._groups = labelsets.group(vector.labels, names)
        leaders = self._groups.firsts
        if DROP_MARK in vector.labels.names:  # A group loses its name if any of its series is due to.
            marked, leaders = np.flatnonzero(vector.labels.column(DROP_MARK).codes), leaders.copy()
            leaders[self._groups.ids[marked]] = marked
        labels = labelsets.take(vector.labels, leaders, names)
        super().__init__(vector, labels, *parameters)
        self.may_hold_histograms &= node.op in ("sum", "avg")

    def _note_ignored_histograms(self, block: Block) -> None:
        if block.has_histograms():
            self.context.notes.histogram_not_aggregated(self._node.op, self._node.expr)


class Folded(_Grouped):
    """Series are folded in one by one, in storage order, so neither threads nor blocks change a rounding."""

    def __init__(self, node: Aggregate, vector: Operator) -> None:
        super().__init__(node, vector)
        self._fold, self._state_size = FOLDS[node.op]
        self.held_bytes_per_step += self.labels.size * (
            (self._state_size - 1) * CELL_BYTES + held_cell_bytes(self)
        )

    def tasks(self, grid: Grid) -> Iterator[Task]:
        with Holding(self.context) as holding:
            state = holding.zeros(np.float64, self._state_size, self.labels.size, grid.size)
            sums = (
                GroupSums(self._node, self._vector, grid.size, holding) if self.may_hold_histograms else None
            )
            self._fill(state, sums, grid)
            for first, end in self.context.row_ranges(0, self.labels.size, grid.size):
                block = Block(np.arange(first, end), self._finish(*_arrays_of(state[:, first:end])))
                yield ready(sums.finish(block) if sums else block)

    def _fill(self, state: Cells, sums: GroupSums | None, grid: Grid) -> None:
        for block in self._vector.blocks(grid):
            groups = self._groups.ids[block.rows]
            fold_into(self._node.op, state, block.cells, groups)
            if sums:
                sums.add(block, groups)
            elif block.histograms is not None and self._fold != folds.COUNT:
                self._note_ignored_histograms(block)
        if sums:
            sums.end()

    def _finish(self, counts: Cells, firsts: Cells, seconds: Cells) -> Cells:
        match self._node.op:
            case "group":
                values = np.ones_like(counts)
            case "sum":
                values = firsts + seconds
            case "avg":
                values = np.where(counts < 0, firsts + seconds, firsts / counts + seconds / counts)
            case "stdvar":
                values = seconds / counts
            case "stddev":
                values = np.sqrt(seconds / counts)
            case _:
                values = firsts
        return np.where(counts != 0, values, ABSENT)


class Quantiles(_Grouped):
    def __init__(self, node: Aggregate, vector: Operator, quantile: Scalar) -> None:
        super().__init__(node, vector, quantile)
        self._quantile = quantile
        self._offsets, self._members = self._groups.members()
        self.held_bytes_per_step += (
            vector.labels.size * held_cell_bytes(vector) + self.labels.size * CELL_BYTES
        )

    def tasks(self, grid: Grid) -> Iterator[Task]:
        quantiles = self._quantile.values(grid)
        self.context.notes.check_extreme_quantiles(quantiles, self._node.param or self._node)
        with Holding(self.context) as holding:
            with materialised(self._vector, grid) as whole:
                self._note_ignored_histograms(whole)
                out, scratch, done = holding.cells(self.labels.size, grid.size), np.empty(len(whole.rows)), 0
                while done < out.size:
                    self.context.checkpoint()
                    done = folds.group_quantiles(
                        whole.cells, self._offsets, self._members, quantiles, scratch, out, done
                    )
            del whole
            yield from in_blocks(self.context, Block(np.arange(len(out)), out))
