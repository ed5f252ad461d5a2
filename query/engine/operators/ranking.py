"""Aggregations that pick some of their input's series: `topk`, `bottomk`, `limitk` and `limit_ratio`."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, offsets_of
from promlake.common.errors import ExecutionError
from promlake.common.lazy import lazy
from promlake.common.numbers import format_general
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, SampleBlock
from promlake.query.engine.cells import ABSENT, Cells
from promlake.query.engine.encoding.labels import hash_labels
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels.folds import keep_best
from promlake.query.engine.kernels.moves import keep_first
from promlake.query.promql.nodes import Aggregate

from .aggregations import grouping_names
from .base import OfVector, Operator, Scalar, Task, in_blocks, ready, then
from .gather import Holding, replay
from .scalars import Constant

# A heap entry, and its share of the arrays that sort the entries afterwards.
_ENTRY_BYTES = 64


class _Limited(OfVector):
    def __init__(self, node: Aggregate, vector: Operator, limit: Scalar) -> None:
        super().__init__(vector, vector.labels, limit)
        self._node, self._limit = node, limit
        self._groups = labelsets.group(vector.labels, grouping_names(node, vector))
        self._group_sizes = self._groups.sizes()
        if isinstance(limit, Constant) and 0 <= limit.value < vector.labels.size:
            most = int(np.minimum(self._group_sizes, int(limit.value)).sum())
            self.max_rows_per_step = min(self.max_rows_per_step, most)

    def _limits(self, grid: Grid) -> NDArray[np.int64]:
        values = self._limit.values(grid)
        if np.isnan(values).any():
            raise ExecutionError("Parameter value is NaN")
        if values.max() >= 1 and values.min() <= -(2.0**63):
            raise ExecutionError(f"Scalar value {format_general(values.min())} underflows int64")
        if values.max() >= 2.0**63:
            raise ExecutionError(f"Scalar value {format_general(values.max())} overflows int64")
        return np.clip(values, 0, self.labels.size).astype(np.int64)


class Best(_Limited):
    """`topk` and `bottomk`. At a single step, each group comes best first."""

    def __init__(self, node: Aggregate, vector: Operator, limit: Scalar) -> None:
        super().__init__(node, vector, limit)
        self._sign = 1.0 if node.op == "topk" else -1.0
        self.may_hold_histograms = False
        entries = self.max_rows_per_step if isinstance(limit, Constant) else self.labels.size
        self.held_bytes_per_step += entries * _ENTRY_BYTES + self._groups.size * 8

    def tasks(self, grid: Grid) -> Iterator[Task]:
        limits = self._limits(grid)
        rooms = np.minimum(self._group_sizes, limits.max())
        places = offsets_of(rooms)
        with Holding(self.context) as holding:
            sizes = holding.zeros(np.int64, self._groups.size, grid.size)
            holding.reserve(int(places[-1]) * grid.size * _ENTRY_BYTES)
            values, owners = np.empty(places[-1] * grid.size), np.empty(places[-1] * grid.size, np.int64)
            for block in self._vector.blocks(grid):
                if limits.any() and block.has_histograms():
                    self.context.notes.histogram_not_aggregated(self._node.op, self._node)
                groups = self._groups.ids[block.rows]
                keep_best(block.cells, block.rows, groups, self._sign, limits, places, sizes, values, owners)
            tops = places[:-1, None] * grid.size + np.arange(grid.size) * rooms[:, None]
            entries = expand_ranges(tops.ravel(), sizes.ravel())
            values, owners = values[entries], owners[entries]
            self.context.checkpoint()
            if grid.size == 1:
                order = np.lexsort((-self._sign * values, self._groups.ids[owners]))
                yield from in_blocks(self.context, Block(owners[order], values[order, None]))
                return
            times_ms = grid.times_ms()
            ts_ms = np.repeat(np.tile(times_ms, len(sizes)), sizes.ravel())
            order = labelsets.stable_order(owners)
            owners = owners[order]
            starts = np.flatnonzero(np.diff(owners, prepend=-1))
            points = SampleBlock(owners[starts], np.append(starts, len(owners)), ts_ms[order], values[order])
            yield from replay(self.context, points, times_ms)


class First(_Limited):
    """`limitk`."""

    def __init__(self, node: Aggregate, vector: Operator, limit: Scalar) -> None:
        super().__init__(node, vector, limit)
        self.held_bytes_per_step += self._groups.size * 8

    def tasks(self, grid: Grid) -> Iterator[Task]:
        limits = self._limits(grid)
        with Holding(self.context) as holding:
            counts = holding.zeros(np.int64, self._groups.size, grid.size)
            for block in self._vector.blocks(grid):
                out = np.empty_like(block.cells)
                keep_first(block.cells, self._groups.ids[block.rows], limits, counts, out)
                yield ready(block._replace(cells=out).without_empty_rows())


class Sampled(Operator):
    """`limit_ratio`: the hash of its labels gives each series a fixed place between 0 and 1."""

    def __init__(self, node: Aggregate, vector: Operator, ratio: Scalar) -> None:
        super().__init__(vector.context, vector.labels, vector, ratio)
        self._node, self._vector, self._ratio = node, vector, ratio

    @lazy
    def _places(self) -> Cells:
        return hash_labels(labelsets.without(self.labels, (labelsets.DROP_MARK,))) / 2.0**64

    def tasks(self, grid: Grid) -> Iterator[Task]:
        all_places, ratios = self._places, self._ratio.values(grid)
        if np.isnan(ratios).any():
            raise ExecutionError("Ratio value is NaN")
        for extreme in {ratios.min(), ratios.max()}:
            if abs(extreme) > 1:
                self.context.notes.capped_ratio(extreme, self._node.param or self._node)

        def sample(block: Block) -> Block:
            places = all_places[block.rows, None]
            wanted = np.where(ratios >= 0, places < ratios, places >= 1 + ratios)
            return block._replace(cells=np.where(wanted, block.cells, ABSENT))

        return then(self._vector.tasks(grid), sample)
