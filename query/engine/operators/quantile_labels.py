"""`histogram_quantiles`, which puts each quantile in a label."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from promlake.common.arrays import offsets_of
from promlake.common.numbers import format_general
from promlake.model.labels import LabelColumn
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block
from promlake.query.engine.cells import ABSENT, Cells
from promlake.query.engine.grid import Grid

from .base import OfVector, Operator, Scalar, Task, ready
from .buckets import Estimated
from .relabelling import check_name
from .renaming import rename


def label_quantiles(estimated: Estimated, name: str, quantiles: Sequence[Scalar], grid: Grid) -> Operator:
    check_name(name, "quantile", "histogram_quantiles")
    spread = _ByQuantile(estimated, name, quantiles, grid)
    return rename(spread, spread.labels)


class _ByQuantile(OfVector):
    """A question's rows come once for each value that its quantile takes over the steps."""

    def __init__(self, estimated: Estimated, name: str, quantiles: Sequence[Scalar], grid: Grid) -> None:
        self._quantiles, self._size = quantiles, estimated.rows_per_question
        self._values = [
            np.unique(np.concatenate([quantile.values(part) for part in quantile.slices(grid)]))
            for quantile in quantiles
        ]
        self._offsets = offsets_of(np.array([len(values) for values in self._values]))
        count = int(self._offsets[-1])
        estimated.context.meter.reserve(32 * count * self._size)
        texts = pa.array(map(_label_value, np.concatenate(self._values).tolist()), pa.string())
        column = LabelColumn.from_strings(texts).take(np.arange(count).repeat(self._size))
        labels = labelsets.take(estimated.labels, np.tile(np.arange(self._size), count))
        super().__init__(estimated, labels.with_columns({name: column}))

    def tasks(self, grid: Grid) -> Iterator[Task]:
        asked: list[Cells] = [quantile.values(grid) for quantile in self._quantiles]
        for block in self._vector.blocks(grid):
            questions, rows = np.divmod(block.rows, self._size)
            question = questions[0]  # No block has two.
            variants = self._offsets[question] + np.searchsorted(self._values[question], asked[question])
            for variant in np.unique(variants):
                cells = np.where(variants == variant, block.cells, ABSENT)
                yield ready(Block(variant * self._size + rows, cells))


def _label_value(quantile: float) -> str:
    """As OpenMetrics writes numbers: a whole one ends in ".0"."""
    text = format_general(quantile + 0.0)
    return text + ".0" if text.lstrip("-").isdigit() else text
