"""One binary operator, applied to pairs of rows of floats or histograms."""

import functools
from collections.abc import Iterator

import numpy as np

from promlake.query.engine.blocks import Block, HistogramPool, Rows
from promlake.query.engine.cells import (
    ABSENT,
    Cells,
    absent_cells,
    histogram_cells,
    histogram_numbers,
    holds_float,
    holds_histogram,
)
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.algebra import add_pairs, are_equal, divide, multiply
from promlake.query.engine.histograms.table import Histograms
from promlake.query.engine.histograms.trimming import trim
from promlake.query.engine.kernels.arithmetic import GIVE_BOOL, KEEP_LEFT, KEEP_RIGHT, OPERATORS, operate
from promlake.query.promql.nodes import ARITHMETIC_OPERATORS, TRIM_OPERATORS, Binary

from .base import OfVector, Operator, Scalar, Task, then
from .elementwise import Mapped
from .renaming import drop_metadata

# The operators that are defined where a side is a histogram.
_HISTOGRAM_OPERATORS = {
    ("histogram", "histogram"): ("+", "-", "==", "!="),
    ("histogram", "float"): ("*", "/", *TRIM_OPERATORS),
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
    if node.op in TRIM_OPERATORS:
        out = absent_cells(len(left_rows), left.cells.shape[1])
        if (holds_float(left.cells[left_rows]) & holds_float(right.cells[right_rows])).any():
            context.notes.incompatible_types("float", node.op, "float", node)
    else:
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
            cells, floats = (a[pairs], b[pairs]) if right_kind == "float" else (b[pairs], a[pairs])
            changed = _with_floats(node.op, table.of_cells(cells), floats)
            out[pairs] = results.adopt(histogram_cells(np.arange(changed.size)), changed)
    return results.table()


def _with_floats(operator: str, table: Histograms, floats: Cells) -> Histograms:
    if operator in TRIM_OPERATORS:
        return trim(table, floats, keeps_lower=operator == "</")
    return (multiply if operator == "*" else divide)(table, floats).compacted()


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
    if sums.has_conflicting_resets:
        context.notes.conflicting_resets("addition" if node.op == "+" else "subtraction", node)
    context.notes.reconciled_buckets(sums.reconciling_operations, node)
    result = sums.finished().as_gauges(node.op == "-")
    return np.where(sums.failed, ABSENT, histogram_cells(np.arange(len(left)))), result


class _WithScalar(OfVector):
    def __init__(self, node: Binary, vector: Operator, scalar: Scalar | Cells, scalar_is_left: bool) -> None:
        super().__init__(vector, vector.labels, *([scalar] if isinstance(scalar, Scalar) else []))
        self._node, self._scalar, self._scalar_is_left = node, scalar, scalar_is_left
        self.may_hold_histograms &= node.op in _HISTOGRAM_OPERATORS["histogram", "float"]

    def tasks(self, grid: Grid) -> Iterator[Task]:
        numbers = self._scalar.values(grid)[None] if isinstance(self._scalar, Scalar) else self._scalar
        return then(self._vector.tasks(grid), functools.partial(self._apply, numbers))

    def _apply(self, numbers: Cells, block: Block) -> Block:
        (size, steps), node = block.cells.shape, self._node
        rows = np.arange(size)
        if numbers is self._scalar:
            other, other_rows = Block(rows, numbers[block.rows].repeat(steps, 1)), rows
        else:
            other, other_rows = Block(rows[:1], numbers), np.zeros(size, np.int64)
        if self._scalar_is_left:
            return Block(block.rows, *apply(self.context, node, other, other_rows, block, rows, KEEP_RIGHT))
        return Block(block.rows, *apply(self.context, node, block, rows, other, other_rows))


def with_scalar(node: Binary, vector: Operator, scalar: Scalar | Cells, scalar_is_left: bool) -> Operator:
    """In place of a scalar, it takes a column with a constant for each of the vector's rows."""
    result = _WithScalar(node, vector, scalar, scalar_is_left)
    return drop_metadata(result) if node.return_bool or node.op in ARITHMETIC_OPERATORS else result


def negate(vector: Operator) -> Operator:
    def function(block: Block, parameters: Cells) -> Block:
        cells = np.where(np.isnan(block.cells), block.cells, -block.cells)
        table = block.histograms
        return Block(block.rows, cells, None if table is None else multiply(table, np.full(table.size, -1.0)))

    return drop_metadata(Mapped(vector, function, gives_histograms=True))
