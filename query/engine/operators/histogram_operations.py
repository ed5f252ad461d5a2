"""Binary operators where either side is a histogram."""

from __future__ import annotations

import numpy as np

from promlake.query.engine.blocks import Block, HistogramPool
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
from promlake.query.promql.nodes import Binary

_DEFINED = {
    ("histogram", "histogram"): ("+", "-", "==", "!="),
    ("histogram", "float"): ("*", "/"),
    ("float", "histogram"): ("*",),
}


def operate_on_histograms(
    context: Context, node: Binary, left: Block, right: Block, out: Cells
) -> Histograms | None:
    """Fill the cells of `out` that pair a histogram with anything, and return the table for them."""
    inputs, results = HistogramPool(), HistogramPool()
    a, b = inputs.adopt(left.cells, left.histograms), inputs.adopt(right.cells, right.histograms)
    table = inputs.table()
    if table is None:
        return None
    holds = {"float": holds_float, "histogram": holds_histogram}
    for (left_kind, right_kind), operators in _DEFINED.items():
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
