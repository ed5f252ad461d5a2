"""`sum` and `avg` across series, for the cells that hold histograms."""

import numpy as np

from promlake.query.engine import notes
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import ABSENT, histogram_cells, holds_histogram, present
from promlake.query.engine.context import Context
from promlake.query.engine.histograms.algebra import MEAN_WEIGHT, Sums, add_up, divide
from promlake.query.engine.histograms.table import Histograms
from promlake.query.promql.nodes import Aggregate, Expr

from .base import Operator
from .gather import Holding

# A term's target, row and weight, with the temporaries that sort them.
_TERM_BYTES = 64


def note_aggregation(context: Context, sums: Sums, where: Expr) -> None:
    if sums.reconciling_operations:
        context.notes.reconciled_buckets(["aggregation"], where)
    if sums.has_conflicting_resets:
        context.notes.conflicting_resets("aggregation", where)


class GroupSums:
    """Terms wait until they outweigh the sums so far, and are then added in the order in which they came."""

    def __init__(self, node: Aggregate, vector: Operator, steps: int, holding: Holding) -> None:
        self._context, self._labels = vector.context, vector.labels
        self._node, self._steps, self._holding = node, steps, holding
        self._tables: list[Histograms] = []
        # For each histogram: its cell in the output, its input row, and how many series it stands for.
        self._terms: list[Rows] = []
        self._failed_targets = np.empty(0, np.int64)
        self._reserved_bytes = 0
        self._weight = MEAN_WEIGHT if node.op == "avg" else 1.0
        # Once there are sums, the first table has their parts and then their errors.
        self._sums: Sums | None = None

    def add(self, block: Block, groups: Rows) -> None:
        if block.histograms is None or not block.has_histograms():
            return
        positions, steps = np.nonzero(holds_histogram(block.cells))
        self._tables.append(block.histograms.of_cells(block.cells))
        self._terms.append(
            np.array([groups[positions] * self._steps + steps, block.rows[positions], np.ones_like(steps)])
        )
        sizes = [2 * table.size_bytes + _TERM_BYTES * table.size for table in self._tables]
        self._holding.reserve(max(sum(sizes) - self._reserved_bytes, 0))
        self._reserved_bytes = max(sum(sizes), self._reserved_bytes)
        if sum(sizes[1:]) >= sizes[0]:
            self._add_up()

    def end(self) -> None:
        if self._tables:
            self._add_up()
        if self._sums is not None:
            self._tables, self._terms = [self._sums.finished()], [self._terms[0][:, : len(self._sums.flags)]]
            self._sums = None

    def finish(self, floats: Block) -> Block:
        """Put the histograms among the sums of floats for some consecutive groups."""
        if not self._tables:
            return floats
        (targets, _, sizes), cells = self._terms[0], floats.cells.ravel()
        shift = floats.rows[0] * self._steps
        numbers = np.arange(*np.searchsorted(targets, [shift, shift + len(cells)]))
        table = self._tables[0].take(numbers)
        if self._node.op == "avg":
            table = divide(table, sizes[numbers] * MEAN_WEIGHT)
        places = targets[numbers] - shift
        has_failed = np.isin(targets[numbers], self._failed_targets)
        is_mixed = present(cells[places])
        if is_mixed.any():
            self._context.notes.mixed_aggregation(self._node.expr)
        cells[places] = np.where(has_failed | is_mixed, ABSENT, histogram_cells(np.arange(table.size)))
        return floats._replace(histograms=table)

    def _add_up(self) -> None:
        terms = np.hstack(self._terms)
        order = np.argsort(terms[0], kind="stable")
        targets, rows, sizes = terms[:, order]
        firsts = np.flatnonzero(np.diff(targets, prepend=-1))
        table = Histograms.concatenate(self._tables)
        weights = np.where(order < (0 if self._sums is None else self._tables[0].size), 1.0, self._weight)
        sums = add_up(self._context, table, order, firsts, np.append(firsts[1:], len(order)), weights)
        is_new = sums.failed & ~np.isin(targets[firsts], self._failed_targets)
        culprits = rows[sums.culprits[is_new]]
        self._context.notes.about_metrics(notes.MIXED_SCHEMAS, self._labels, culprits, self._node.expr)
        note_aggregation(self._context, sums, self._node.expr)
        self._failed_targets = np.append(self._failed_targets, targets[firsts[is_new]])
        of_parts = np.array([targets[firsts], rows[firsts], np.add.reduceat(sizes, firsts)])
        self._sums, self._tables = sums, [Histograms.concatenate([sums.parts, sums.errors])]
        self._terms = [np.hstack([of_parts, of_parts * [[1], [1], [0]]])]
