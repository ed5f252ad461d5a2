"""`</` and `>/`: a histogram's observations on one side of a threshold."""

import numpy as np
from numpy.typing import NDArray

from .buckets import bounds_of
from .table import COUNT, SUM, ZERO_COUNT, ZERO_THRESHOLD, Histograms

Floats = NDArray[np.float64]


def trim(table: Histograms, thresholds: Floats, keeps_lower: bool) -> Histograms:
    """Where anything goes, the count is that of the buckets, and the sum is estimated from their middles."""
    table = table.compacted()
    owners = table.owners()
    lowers, uppers = bounds_of(table)
    shares, middles = _kept(lowers, uppers, table.is_custom[owners], thresholds[owners], keeps_lower)
    counts = np.where(shares == 0, 0, table.counts * shares)

    def by_histogram(values: NDArray[np.float64] | NDArray[np.bool_]) -> Floats:
        return np.bincount(owners, values, table.size).astype(np.float64)

    # With buckets of one sign only, the zero bucket has that sign too.
    signs = np.sign(by_histogram(table.keys > 0)) - np.sign(by_histogram(table.keys < 0))
    widths, old_zeros = table.totals[:, ZERO_THRESHOLD], table.totals[:, ZERO_COUNT]
    zero_bounds = np.where(signs > 0, 0, -widths), np.where(signs < 0, 0, widths)
    zero_shares, zero_middles = _kept(*zero_bounds, np.True_, thresholds, keeps_lower)
    if keeps_lower:  # As in Prometheus, a zero bucket without a width goes at a cut of 0.
        zero_shares[thresholds <= zero_bounds[0]] = 0
    zeros = np.where(old_zeros > 0, old_zeros * zero_shares, 0)

    totals = table.totals.copy()
    totals[:, ZERO_COUNT] = np.where(old_zeros > 0, zeros, old_zeros)
    totals[:, COUNT] = by_histogram(counts) + zeros
    totals[:, SUM] = by_histogram(np.where(counts == 0, 0, counts * middles))
    totals[:, SUM] += np.where(zeros == 0, 0, zeros * zero_middles)
    is_cut = (by_histogram(shares != 1) > 0) | ((old_zeros > 0) & (zero_shares != 1))
    return table._replace(totals=np.where(is_cut[:, None], totals, table.totals), counts=counts).compacted()


def _kept(
    lowers: Floats, uppers: Floats, is_linear: NDArray[np.bool_] | np.bool_, cuts: Floats, keeps_lower: bool
) -> tuple[Floats, Floats]:
    """The share of each bucket that stays, and the middle of that part."""
    is_whole = uppers <= cuts if keeps_lower else lowers >= cuts
    is_split = (lowers < cuts) & (cuts < uppers)
    # A first bucket with a positive end is taken to start at 0, unless the cut is below that.
    starts_at_zero = np.isneginf(lowers) & (uppers > 0) & np.isfinite(uppers) & ~(is_split & (cuts < 0))
    lowers = np.where(starts_at_zero, 0, lowers)
    low, cut, high = (np.where(is_linear, each, np.log2(np.abs(each))) for each in (lowers, cuts, uppers))
    below = (cut - low) / (high - low)
    # Of a bucket without an end, all stays if the part that has no end does, and else nothing.
    is_endless = np.isinf(lowers) | np.isinf(uppers)
    stays = (np.isneginf(lowers) & (uppers <= 0)) if keeps_lower else (np.isfinite(lowers) & np.isinf(uppers))
    shares = np.where(is_endless, stays, below if keeps_lower else 1 - below)
    if keeps_lower:
        uppers = np.where(is_split, cuts, uppers)
    else:
        lowers = np.where(is_split, cuts, lowers)
    middles = np.where(is_linear, (lowers + uppers) / 2, np.copysign(np.sqrt(lowers * uppers), uppers))
    finite_ends = np.nan_to_num(np.where(np.isinf(lowers), uppers, lowers), posinf=0)
    return np.where(is_split, shares, is_whole), np.where(is_endless, finite_ends, middles)
