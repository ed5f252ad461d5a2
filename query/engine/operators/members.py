"""What lets many queries run as one. Each is a member, and every series names the one that it belongs to."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, numpy_of, offsets_of
from promlake.common.errors import ExecutionError, OverLimitError
from promlake.model.labels import LabelColumn, LabelTable
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.context import HISTOGRAM_WEIGHT, SERIES_BYTES
from promlake.query.engine.grid import Grid
from promlake.query.promql.nodes import MEMBER_LABEL, ForEachMember, MemberValues

from .base import Operator, Task, ready

# Past this many series the calls are a small part of the cost, and one large read would hold up many rules.
MOST_MERGED_SERIES = 65_536
# Strays are series that are read, but are no member's. So many cost about what a query of its own does.
_MOST_STRAY_SAMPLES_A_MEMBER = 50_000


class TooLargeToMerge(OverLimitError):
    def __init__(self) -> None:
        super().__init__("The rules read too much to run as one.")


def members_with(labels: LabelTable, wanted: MemberValues) -> tuple[NDArray[np.int64], Rows]:
    """For each series how many members it has the values of, and then those members, series by series."""
    names, count = wanted.names, len(wanted.values)
    own = zip(names, zip(*wanted.values, strict=True), strict=True)
    table = LabelTable.from_columns(count, {name: _column_of(values) for name, values in own})
    groups = labelsets.group(LabelTable.concatenate([table, labels.view(names=names)]), names)
    of_members, of_series = groups.ids[:count], groups.ids[count:]
    sizes = np.bincount(of_members, minlength=groups.size)
    counts = sizes[of_series]
    if counts.sum() > MOST_MERGED_SERIES:
        raise TooLargeToMerge
    return counts, labelsets.stable_order(of_members)[expand_ranges(offsets_of(sizes)[of_series], counts)]


def members_of(labels: LabelTable) -> Rows:
    """Of the series of a `Copied`, or of anything that is made of them."""
    return numpy_of(pc.cast(labels.column(MEMBER_LABEL).to_strings(), pa.int64()), np.int64)


def _column_of(values: Sequence[str]) -> LabelColumn:
    return LabelColumn.from_strings(pa.array(values, pa.string()))


class Copied(Operator):
    """Each member's series keep their order, so its sums round as they would alone."""

    def __init__(self, node: ForEachMember, vector: Operator, grid: Grid) -> None:
        context = vector.context
        if vector.labels.has(MEMBER_LABEL):
            raise ExecutionError(f"Series with the label {MEMBER_LABEL} cannot be shared out.")
        self._counts, members = members_with(vector.labels, node.wanted)
        if strays := vector.labels.size - np.count_nonzero(self._counts):
            samples = sum(map(context.estimate_samples, context.timing.selector_ranges(node.expr, grid)))
            if samples * strays / vector.labels.size > _MOST_STRAY_SAMPLES_A_MEMBER * len(node.wanted.values):
                raise TooLargeToMerge
        context.meter.reserve(SERIES_BYTES * len(members))
        numbers = _column_of(list(map(str, range(len(node.wanted.values))))).take(members)
        labels = labelsets.take(vector.labels, np.arange(vector.labels.size).repeat(self._counts))
        super().__init__(context, labels.with_columns({MEMBER_LABEL: numbers}), vector)
        self._vector, self._firsts = vector, offsets_of(self._counts)

    def tasks(self, grid: Grid) -> Iterator[Task]:
        for block in self._vector.blocks(grid):
            counts = self._counts[block.rows]
            rows, sources = (
                expand_ranges(self._firsts[block.rows], counts),
                np.arange(len(counts)).repeat(counts),
            )
            weight = 1 if block.histograms is None else HISTOGRAM_WEIGHT
            for first, end in self.context.row_ranges(0, len(rows), grid.size * weight):
                yield ready(Block(rows[first:end], block.cells[sources[first:end]], block.histograms))
