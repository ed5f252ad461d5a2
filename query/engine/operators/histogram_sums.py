"""`sum` and `avg` across series, for the cells that hold histograms."""

import numpy as np

from promlake.query.engine import notes
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import ABSENT, histogram_cells, holds_histogram, present
from promlake.query.engine.histograms.algebra import add_up, divide
from promlake.query.engine.histograms.table import Histograms
from promlake.query.promql.nodes import Aggregate

from .base import Operator
from .gather import Holding

# A term's target, row and weight, with the temporaries that sort them.
_TERM_BYTES = 64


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

    def finish(self, floats: Block) -> Block:
        """Put the histograms among the sums of floats for some consecutive groups."""
        if not self._tables:
            return floats
        (targets, _, weights), cells = self._terms[0], floats.cells.ravel()
        shift = floats.rows[0] * self._steps
        numbers = np.arange(*np.searchsorted(targets, [shift, shift + len(cells)]))
        table = self._tables[0].take(numbers)
        if self._node.op == "avg":
            table = divide(table, weights[numbers].astype(np.float64))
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
        targets, rows, weights = terms[:, order]
        firsts = np.flatnonzero(np.diff(targets, prepend=-1))
        table = Histograms.concatenate(self._tables)
        sums = add_up(self._context, table, order, firsts, np.append(firsts[1:], len(order)))
        is_new = sums.failed & ~np.isin(targets[firsts], self._failed_targets)
        for message, wanted in (
            (notes.MIXED_SCHEMAS, sums.mixes_schemas),
            (notes.MIXED_BOUNDS, ~sums.mixes_schemas),
        ):
            self._context.notes.about_metrics(
                message, self._labels, rows[sums.culprits[is_new & wanted]], self._node.expr
            )
        self._failed_targets = np.append(self._failed_targets, targets[firsts[is_new]])
        self._tables = [sums.histograms]
        self._terms = [np.array([targets[firsts], rows[firsts], np.add.reduceat(weights, firsts)])]
