"""A cell is one series at one step, held in a double: a float, nothing, or a histogram's number.

The last two are signalling NaNs, which no arithmetic produces and which never come in from storage. So
whatever only moves cells around (joins, filters, set operators) handles all three kinds alike.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import helper
from promlake.model.tables import STALE_BITS

Cells = NDArray[np.float64]

ABSENT_BITS = STALE_BITS
ABSENT = np.int64(ABSENT_BITS).view(np.float64)
_HISTOGRAM_TAG = 0x7FF1
_TAG_SHIFT = 48
_NUMBER_MASK = (1 << _TAG_SHIFT) - 1


def absent_cells(*shape: int) -> Cells:
    bits = np.empty(shape, np.int64)
    bits.fill(ABSENT_BITS)
    return bits.view(np.float64)


def present(cells: Cells) -> NDArray[np.bool_]:
    return cells.view(np.int64) != ABSENT_BITS


def holds_histogram(cells: Cells) -> NDArray[np.bool_]:
    return cells.view(np.int64) >> _TAG_SHIFT == _HISTOGRAM_TAG


def holds_float(cells: Cells) -> NDArray[np.bool_]:
    return present(cells) & ~holds_histogram(cells)


def histogram_cells(numbers: NDArray[Any]) -> Cells:
    return (numbers.astype(np.int64) | _HISTOGRAM_TAG << _TAG_SHIFT).view(np.float64)


def histogram_numbers(cells: Cells) -> NDArray[np.int64]:
    """Meaningful for the cells that hold histograms."""
    return cells.view(np.int64) & _NUMBER_MASK


@helper
def absent() -> float:
    return np.int64(ABSENT_BITS).view(np.float64)


@helper
def is_present(cell: float) -> bool:
    return np.float64(cell).view(np.int64) != ABSENT_BITS


@helper
def is_float(cell: float) -> bool:
    bits = np.float64(cell).view(np.int64)
    return (bits != ABSENT_BITS) & (bits >> _TAG_SHIFT != _HISTOGRAM_TAG)
