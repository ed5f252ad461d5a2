"""Merging the states that the engine's folds leave for different series of the same groups."""

import numpy as np

from promlake.query.engine.cells import Cells
from promlake.query.engine.kernels import folds

# Below this, no sum of any number of series overflows, nor any sum of their squares.
_LARGEST_SAFE = 1e140


def depends_on_order(fold: int) -> bool:
    """Whether an overflow on the way can change the result."""
    return fold in (folds.SUM, folds.MEAN, folds.VARIANCE)


def might_overflow(cells: Cells) -> bool:
    """NaN and the infinities do not count: they give the same result in any order."""
    sizes = np.abs(cells)
    large = sizes > _LARGEST_SAFE
    return bool(large.any()) and bool(np.isfinite(sizes[large]).any())


def merged(fold: int, earlier: Cells, later: Cells) -> Cells:
    """The state after the series of both. Neither may have folded values that `might_overflow`."""
    # A mean that has met an infinity has a negative count. It is as good as a sum from then on.
    counts, more = np.abs(earlier[0]), np.abs(later[0])
    total = counts + more
    if fold == folds.COUNT:
        return total[None]
    first, second = earlier[1], later[1]
    if fold in (folds.MIN, folds.MAX):
        wins = np.isnan(first) | (second < first if fold == folds.MIN else second > first)
        parts = [np.where(wins, second, first)]
    elif fold == folds.VARIANCE:
        distance = second - first
        squares = earlier[2] + later[2] + distance * distance * (counts * more / total)
        parts = [first + distance * (more / total), squares]
    else:
        result = first + second
        lost = np.where(np.abs(first) >= np.abs(second), (first - result) + second, (second - result) + first)
        parts = [result, np.where(np.isinf(result), 0.0, earlier[2] + later[2] + lost)]
    return np.where(counts == 0, later, np.where(more == 0, earlier, [total, *parts]))
