"""Scalar expressions, and the conversions between scalars and vectors."""

from collections.abc import Iterator

import numpy as np

from promlake.model.labels import LabelTable
from promlake.query.engine.blocks import Block
from promlake.query.engine.cells import ABSENT, Cells
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels import folds
from promlake.query.engine.kernels.arithmetic import GIVE_BOOL, OPERATORS, operate
from promlake.query.engine.kernels.moves import mark_present
from promlake.query.engine.labelsets import NO_LABELS

from .base import Operator, Scalar, Task, ready, stack_values

_ONLY_ROW = np.zeros(1, np.int64)


class Constant(Scalar):
    def __init__(self, context: Context, value: float) -> None:
        super().__init__(context)
        self.value = value

    def values(self, grid: Grid) -> Cells:
        values = np.empty(grid.size)
        values.fill(self.value)
        return values


class Time(Scalar):
    def values(self, grid: Grid) -> Cells:
        return grid.times_ms() / 1000


class ScalarOperation(Scalar):
    def __init__(self, operator: str, left: Scalar, right: Scalar) -> None:
        super().__init__(left.context, left, right)
        self._operator = OPERATORS[operator]
        self._left = left
        self._right = right

    def values(self, grid: Grid) -> Cells:
        left, right = self._left.values(grid)[None], self._right.values(grid)[None]
        out = np.empty((1, grid.size))
        operate(self._operator, GIVE_BOOL, left, _ONLY_ROW, right, _ONLY_ROW, out)
        return out[0]


class Extreme(Scalar):
    """`max_of` with the sign 1, and `min_of` with -1."""

    def __init__(self, sign: int, left: Scalar, right: Scalar) -> None:
        super().__init__(left.context, left, right)
        self._sign, self._operands = sign, (left, right)

    def values(self, grid: Grid) -> Cells:
        values = self._sign * stack_values(self._operands, grid)
        # As in Go, an infinity wins over NaN.
        return self._sign * np.where((values == np.inf).any(axis=0), np.inf, values.max(axis=0))


class OnlyValue(Scalar):
    """`scalar()`: the vector's one float, else NaN."""

    def __init__(self, vector: Operator) -> None:
        super().__init__(vector.context, vector)
        self._vector = vector
        self.may_hold_histograms = False

    def values(self, grid: Grid) -> Cells:
        counts, values = np.zeros((2, 1, grid.size))
        for block in self._vector.blocks(grid):
            folds.fold(folds.MAX, block.cells, np.zeros(len(block.rows), np.int64), counts, values, values)
        return np.where(counts[0] == 1, values[0], np.nan)


class OneSeries(Operator):
    """`vector()`."""

    def __init__(self, scalar: Scalar) -> None:
        super().__init__(scalar.context, NO_LABELS, scalar)
        self._scalar = scalar

    def tasks(self, grid: Grid) -> Iterator[Task]:
        yield ready(Block(_ONLY_ROW, self._scalar.values(grid)[None]))


class NoSeries(Operator):
    """Unlike other operators without series, it has no error or note to give, so plans may leave it out."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, LabelTable.from_columns(0, {}))

    def tasks(self, grid: Grid) -> Iterator[Task]:
        return iter(())


class Absent(Operator):
    """1 at the steps where the vector is empty."""

    def __init__(self, vector: Operator, labels: LabelTable) -> None:
        super().__init__(vector.context, labels, vector)
        self._vector = vector
        self.may_hold_histograms = False

    def tasks(self, grid: Grid) -> Iterator[Task]:
        seen = np.zeros((1, grid.size), np.bool_)
        for block in self._vector.blocks(grid):
            mark_present(block.cells, np.zeros(len(block.rows), np.int64), seen)
        yield ready(Block(_ONLY_ROW, np.where(seen, ABSENT, 1.0)))
