"""One binary operator, applied to pairs of rows."""

from __future__ import annotations

import numpy as np

from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import Cells
from promlake.query.engine.context import Context
from promlake.query.engine.histograms.algebra import multiply
from promlake.query.engine.histograms.table import Histograms
from promlake.query.engine.kernels.arithmetic import GIVE_BOOL, KEEP_LEFT, KEEP_RIGHT, OPERATORS, operate
from promlake.query.promql.nodes import COMPARISON_OPERATORS, Binary

from .base import Operator, Scalar
from .elementwise import Mapped
from .histogram_operations import operate_on_histograms
from .renaming import drop_metadata


def keeps_metadata(node: Binary) -> bool:
    """Only a filter leaves values as they were."""
    return node.op in COMPARISON_OPERATORS and not node.return_bool


def apply(
    context: Context,
    node: Binary,
    left: Block,
    left_rows: Rows,
    right: Block,
    right_rows: Rows,
    keep: int = KEEP_LEFT,
) -> tuple[Cells, Histograms | None]:
    """`left_rows` and `right_rows` are positions in the blocks."""
    out = np.empty((len(left_rows), left.cells.shape[1]))
    outcome = GIVE_BOOL if node.return_bool else keep
    operate(OPERATORS[node.op], outcome, left.cells, left_rows, right.cells, right_rows, out)
    if left.histograms is None and right.histograms is None:
        return out, None
    return out, operate_on_histograms(context, node, left.take(left_rows), right.take(right_rows), out)


def with_scalar(node: Binary, vector: Operator, scalar: Scalar, scalar_is_left: bool) -> Operator:
    def function(block: Block, parameters: Cells) -> Block:
        own = (block, np.arange(len(block.rows)))
        other = (Block(np.zeros(1, np.int64), parameters), np.zeros(len(block.rows), np.int64))
        if scalar_is_left:
            return Block(block.rows, *apply(vector.context, node, *other, *own, KEEP_RIGHT))
        return Block(block.rows, *apply(vector.context, node, *own, *other))

    result = Mapped(vector, function, [scalar], gives_histograms=node.op in ("*", "/"))
    return result if keeps_metadata(node) else drop_metadata(result)


def negate(vector: Operator) -> Operator:
    def function(block: Block, parameters: Cells) -> Block:
        cells = np.where(np.isnan(block.cells), block.cells, -block.cells)
        table = block.histograms
        return Block(block.rows, cells, None if table is None else multiply(table, np.full(table.size, -1.0)))

    return drop_metadata(Mapped(vector, function, gives_histograms=True), whole_range=True)
