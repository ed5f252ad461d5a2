"""One binary operator, applied to pairs of rows of floats or histograms."""

import numpy as np

from promlake.query.engine.blocks import Block, HistogramPool, Rows
from promlake.query.engine.cells import (
    ABSENT,
    Cells,
    histogram_cells,
    histogram_numbers,
    holds_float,
    holds_histogram,
)
from promlake.query.engine.context import Context
from promlake.query.engine.histograms.algebra import add_pairs, are_equal, divide, multiply
from promlake.query.engine.histograms.table import Histograms
from promlake.query.engine.kernels.arithmetic import GIVE_BOOL, KEEP_LEFT, KEEP_RIGHT, OPERATORS, operate
from promlake.query.promql.nodes import COMPARISON_OPERATORS, Binary

from .base import Operator, Scalar
from .elementwise import Mapped
from .renaming import drop_metadata

# The operators that are defined where a side is a histogram.
_HISTOGRAM_OPERATORS = {
    ("histogram", "histogram"): ("+", "-", "==", "!="),
    ("histogram", "float"): ("*", "/"),
    ("float", "histogram"): ("*",),
}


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
    return out, _operate_on_histograms(context, node, left.take(left_rows), right.take(right_rows), out)


def _operate_on_histograms(
    context: Context, node: Binary, left: Block, right: Block, out: Cells
) -> Histograms | None:
    """Fill the cells of `out` that pair a histogram with anything, and return the table for them."""
    inputs, results = HistogramPool(), HistogramPool()
    a, b = inputs.adopt(left.cells, left.histograms), inputs.adopt(right.cells, right.histograms)
    table = inputs.table()
    if table is None:
        return None
    holds = {"float": holds_float, "histogram": holds_histogram}
    for (left_kind, right_kind), operators in _HISTOGRAM_OPERATORS.items():
        pairs = holds[left_kind](a) & holds[right_kind](b)
        if not pairs.any():
            continue
        if node.op not in operators:
            context.notes.incompatible_types(left_kind, node.op, right_kind, node)
        elif left_kind == right_kind:
            out[pairs] = results.adopt(*_between_histograms(context, node, table, a[pairs], b[pairs]))
        else:
            cells, factors = (a[pairs], b[pairs]) if right_kind == "float" else (b[pairs], a[pairs])
            scaled = (multiply if node.op == "*" else divide)(table.of_cells(cells), factors).compacted()
            out[pairs] = results.adopt(histogram_cells(np.arange(scaled.size)), scaled)
    return results.table()


def _between_histograms(
    context: Context, node: Binary, table: Histograms, left: Cells, right: Cells
) -> tuple[Cells, Histograms]:
    numbers = histogram_numbers(left), histogram_numbers(right)
    if node.op in ("==", "!="):
        holds = are_equal(table, *numbers) == (node.op == "==")
        return holds.astype(np.float64) if node.return_bool else np.where(holds, left, ABSENT), table
    sums = add_pairs(context, table, *numbers, 1.0 if node.op == "+" else -1.0)
    if sums.failed.any():
        context.notes.incompatible_layouts(node.op, node)
    result = (
        sums.histograms if node.op == "+" else sums.histograms._replace(is_gauge=table.is_gauge[numbers[0]])
    )
    return np.where(sums.failed, ABSENT, histogram_cells(np.arange(len(left)))), result


def with_scalar(node: Binary, vector: Operator, scalar: Scalar, scalar_is_left: bool) -> Operator:
    def function(block: Block, parameters: Cells) -> Block:
        own = (block, np.arange(len(block.rows)))
        other = (Block(np.zeros(1, np.int64), parameters), np.zeros(len(block.rows), np.int64))
        if scalar_is_left:
            return Block(block.rows, *apply(vector.context, node, *other, *own, KEEP_RIGHT))
        return Block(block.rows, *apply(vector.context, node, *own, *other))

    is_filter = node.op in COMPARISON_OPERATORS and not node.return_bool
    result = Mapped(vector, function, [scalar], gives_histograms=node.op in ("*", "/"))
    return result if is_filter else drop_metadata(result)


def negate(vector: Operator) -> Operator:
    def function(block: Block, parameters: Cells) -> Block:
        cells = np.where(np.isnan(block.cells), block.cells, -block.cells)
        table = block.histograms
        return Block(block.rows, cells, None if table is None else multiply(table, np.full(table.size, -1.0)))

    return drop_metadata(Mapped(vector, function, gives_histograms=True), whole_range=True)
