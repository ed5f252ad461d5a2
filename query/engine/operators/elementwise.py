"""Functions that turn each cell into one cell."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.query.engine.blocks import Block
from promlake.query.engine.cells import (
    ABSENT,
    Cells,
    histogram_numbers,
    holds_float,
    holds_histogram,
    present,
)
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.estimates import variances
from promlake.query.engine.histograms.table import COUNT, SUM, Histograms

from .base import OfVector, Operator, Scalar, Task, stack_values, then

# It gets a block and one row of values for each scalar parameter.
BlockFunction = Callable[[Block, Cells], Block]


class Mapped(OfVector):
    def __init__(
        self,
        vector: Operator,
        function: BlockFunction,
        parameters: Sequence[Scalar] = (),
        gives_histograms: bool = False,
    ) -> None:
        super().__init__(vector, vector.labels, *parameters)
        self._function = function
        self._parameters = parameters
        self.may_hold_histograms &= gives_histograms

    def tasks(self, grid: Grid) -> Iterator[Task]:
        parameters = stack_values(self._parameters, grid)
        return then(self._vector.tasks(grid), lambda block: self._function(block, parameters))


def step_time(block: Block, times: Cells) -> Block:
    """`timestamp()` of anything but a selector."""
    return Block(block.rows, np.where(present(block.cells), times, ABSENT))


def _of_floats(function: Callable[..., Any]) -> BlockFunction:
    def apply(block: Block, parameters: Cells) -> Block:
        is_float = present(block.cells) if block.histograms is None else holds_float(block.cells)
        return Block(block.rows, np.where(is_float, function(block.cells, *parameters), ABSENT))

    return apply


def _of_histograms(function: Callable[[Histograms], Cells]) -> BlockFunction:
    def apply(block: Block, parameters: Cells) -> Block:
        cells = np.full_like(block.cells, ABSENT)
        if block.histograms is not None:
            found = holds_histogram(block.cells)
            cells[found] = function(block.histograms)[histogram_numbers(block.cells[found])]
        return Block(block.rows, cells)

    return apply


def _clamp(values: Cells, low: Any, high: Any) -> Cells:
    # Go's Min and Max let an infinity win over NaN.
    capped = np.where((values == -np.inf) | (high == -np.inf), -np.inf, np.minimum(values, high))
    clamped = np.where((capped == np.inf) | (low == np.inf), np.inf, np.maximum(capped, low))
    return np.where(high < low, ABSENT, clamped)


def _round(values: Cells, nearest: Any = 1.0) -> Cells:
    inverse = 1.0 / nearest
    return np.floor(values * inverse + 0.5) / inverse


def _log2(values: Cells) -> Cells:
    fraction, exponent = np.frexp(values)
    return np.where(fraction == 0.5, exponent - 1, exponent + np.log(fraction) * (1 / math.log(2)))


def _calendar(values: Cells, unit: str) -> NDArray[np.datetime64]:
    fits = np.abs(values) < 2.0**63
    seconds = np.where(fits, values, 0).astype(np.int64)
    # As in Go on x86, NaN and what does not fit 64 bits count as 2**63 seconds.
    days = np.where(fits, seconds // 86400, 2**63 // 86400)
    return days.astype("datetime64[D]").astype(f"datetime64[{unit}]")


def _second_of_day(values: Cells) -> NDArray[np.int64]:
    fits = np.abs(values) < 2.0**63
    return np.where(fits, np.where(fits, values, 0).astype(np.int64) % 86400, 2**63 % 86400)


def _day_within(values: Cells, unit: str) -> NDArray[np.int64]:
    return (_calendar(values, "D") - _calendar(values, unit)).astype(np.int64) + 1


def _days_in_month(values: Cells) -> NDArray[np.int64]:
    month = _calendar(values, "M")
    return ((month + np.timedelta64(1, "M")).astype("datetime64[D]") - month).astype(np.int64)


_DATE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "minute": lambda values: _second_of_day(values) // 60 % 60,
    "hour": lambda values: _second_of_day(values) // 3600,
    "day_of_week": lambda values: (_calendar(values, "D").astype(np.int64) + 4) % 7,
    "day_of_month": lambda values: _day_within(values, "M"),
    "day_of_year": lambda values: _day_within(values, "Y"),
    "days_in_month": _days_in_month,
    "month": lambda values: _calendar(values, "M").astype(np.int64) % 12 + 1,
    "year": lambda values: _calendar(values, "Y").astype(np.int64) + 1970,
}

_NUMPY_NAMES = "abs ceil floor exp sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **_DATE_FUNCTIONS,
    "ln": np.log,
    "log2": _log2,
    "log10": lambda values: np.log(values) * math.log10(math.e),
    "deg": lambda values: values * 180 / math.pi,
    "rad": lambda values: values * math.pi / 180,
    "sgn": lambda values: np.where(values == 0, values, np.sign(values)),
    "round": _round,
    "clamp": _clamp,
    "clamp_min": lambda values, low: _clamp(values, low, np.inf),
    "clamp_max": lambda values, high: _clamp(values, -np.inf, high),
}
# Multiplying by 1 quiets a stored NaN whose bits would otherwise pass for another kind of cell.
_HISTOGRAM_FUNCTIONS: dict[str, Callable[[Histograms], Cells]] = {
    "histogram_count": lambda table: table.totals[:, COUNT] * 1.0,
    "histogram_sum": lambda table: table.totals[:, SUM] * 1.0,
    "histogram_avg": lambda table: table.totals[:, SUM] / table.totals[:, COUNT],
    "histogram_stdvar": variances,
    "histogram_stddev": lambda table: np.sqrt(variances(table)),
}
ELEMENTWISE_FUNCTIONS = {
    **{name: _of_floats(function) for name, function in _FLOAT_FUNCTIONS.items()},
    **{name: _of_histograms(function) for name, function in _HISTOGRAM_FUNCTIONS.items()},
}
