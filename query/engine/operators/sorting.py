"""The `sort` functions. Order shows only at a single step: range results are sorted by labels."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import ranges_within, string_buffers
from promlake.model.labels import LabelColumn, sorted_dictionary
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid

from .base import OfVector, Operator, Task, in_blocks
from .elementwise import Mapped
from .gather import Holding, collect

_DIGITS = 20
_BYTES_PER_CALL = 1 << 17


class _Sorted(OfVector):
    def __init__(self, vector: Operator, order: Callable[[Block], Rows]) -> None:
        super().__init__(vector, vector.labels)
        self._order = order

    def tasks(self, grid: Grid) -> Iterator[Task]:
        if grid.size > 1:
            yield from self._vector.tasks(grid)
            return
        points = collect(self._vector, grid)
        whole = Block(points.rows, points.cells[:, None], points.histograms)
        yield from in_blocks(self.context, whole.take(self._order(whole)))
        self.context.meter.release(points.size_bytes)


def sort_by_value(vector: Operator, descending: bool) -> Operator:
    """NaN comes last either way, and histograms are dropped."""
    floats = Mapped(vector, lambda block, _: block.floats_only())
    return _Sorted(
        floats, lambda whole: np.argsort(whole.cells[:, 0] * (-1 if descending else 1), kind="stable")
    )


def sort_by_labels(vector: Operator, names: Sequence[str], descending: bool) -> Operator:
    def order(whole: Block) -> Rows:
        labels = labelsets.take(labelsets.without(vector.labels, (labelsets.DROP_MARK,)), whole.rows)
        rows = labelsets.sorted_order(labels)
        for name in filter(labels.has, reversed(dict.fromkeys(names))):
            vector.context.checkpoint()
            ranks = _natural_ranks(labels.compact_column(name), vector.context)
            vector.context.checkpoint()
            rows = rows[labelsets.stable_order(ranks[rows])]
        return rows[::-1] if descending else rows

    operator = _Sorted(vector, order)
    operator.can_be_kept = False  # Each run reads the labels.
    return operator


def _natural_ranks(column: LabelColumn, context: Context) -> NDArray[np.int32]:
    """Runs of digits compare as numbers: `gpu2` comes before `gpu10`."""
    pieces = []
    with Holding(context) as holding:
        for first, end in ranges_within(string_buffers(column.values)[0], _BYTES_PER_CALL):
            context.checkpoint()
            # Pad each run to one width, and end the text before it with a character below any other.
            values = column.values[first:end]
            with context.meter.holding(2 * _DIGITS * values.nbytes):
                padded = pc.replace_substring_regex(values, r"[0-9]+", "0" * _DIGITS + r"\0")
                padded = pc.replace_substring_regex(padded, rf"0*([0-9]{{{_DIGITS},}})", r"\1")
                pieces.append(pc.replace_substring_regex(padded, r"([^0-9])([0-9])", "\\1\x01\\2"))
            holding.reserve(4 * pieces[-1].nbytes)
        return sorted_dictionary(pa.concat_arrays(pieces))[0][column.codes]
