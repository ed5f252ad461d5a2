"""Quantiles, fractions and variances, estimated from native histograms' buckets."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.common.jit import F64, I8, I64, F64x2D, MutF64, MutI8, helper, kernel
from promlake.query.engine.kernels.integers import signed

from .buckets import spell_out
from .table import COUNT, CUSTOM_SCHEMA, SUM, Histograms

# Remarks on a histogram that has observed NaN, which it counts but puts in no bucket.
NAN_RESULT, NAN_SKEW, NAN_EXCLUDED = 1, 2, 3
# Flags for a histogram's shape. With buckets of one sign only, its zero bucket has that sign too.
_POSITIVE, _NEGATIVE, _CUSTOM = 1, 2, 4


def variances(table: Histograms) -> NDArray[np.float64]:
    """Each observation counts as its bucket's middle: geometric for exponential buckets."""
    buckets = spell_out(table.compacted())
    owners = np.repeat(np.arange(table.size), np.diff(buckets.offsets))
    lowers, uppers = buckets.lowers, buckets.uppers
    middles = np.where((lowers <= 0) & (uppers >= 0), 0, np.copysign(np.sqrt(lowers * uppers), uppers))
    middles = np.where(table.schemas[owners] == CUSTOM_SCHEMA, (lowers + uppers) / 2, middles)
    distances = middles - (table.totals[:, SUM] / table.totals[:, COUNT])[owners]
    return np.bincount(owners, buckets.counts * distances * distances, table.size) / table.totals[:, COUNT]


def estimate(
    table: Histograms, parameters: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.int8]]:
    """One row of `parameters` asks for quantiles, two for fractions between them. Also gives remarks."""
    buckets = spell_out(table)
    negatives = np.diff(offsets_of(table.keys < 0)[table.offsets])
    shapes = (np.diff(table.offsets) > negatives) * _POSITIVE + (negatives > 0) * _NEGATIVE
    shapes = (shapes + (table.schemas == CUSTOM_SCHEMA) * _CUSTOM).astype(np.int8)
    out, remarks = np.empty(table.size), np.zeros(table.size, np.int8)
    _estimate(table.totals, shapes, *buckets[:4], np.ascontiguousarray(parameters), remarks, out)
    return out, remarks


@helper
def _one_sided(lower: float, upper: float, shape: int) -> tuple[float, float]:
    if lower <= 0 <= upper and shape & (_POSITIVE | _NEGATIVE) == _POSITIVE:
        return 0.0, upper
    if lower <= 0 <= upper and shape & (_POSITIVE | _NEGATIVE) == _NEGATIVE:
        return lower, 0.0
    return lower, upper


@helper
def _within(lower: float, upper: float, shape: int, share: float) -> float:
    if shape & _CUSTOM or lower <= 0 <= upper:
        return lower + (upper - lower) * share
    log_lower, log_upper = math.log2(abs(lower)), math.log2(abs(upper))
    if lower > 0:
        return 2.0 ** (log_lower + (log_upper - log_lower) * share)
    return -(2.0 ** (log_upper + (log_lower - log_upper) * (1 - share)))


@helper
def _interpolate(lower: float, upper: float, shape: int, share: float) -> float:
    if shape & _CUSTOM:
        if lower == -math.inf and upper <= 0:
            return upper
        if lower != -math.inf and upper == math.inf:
            return lower
        lower = 0.0 if lower == -math.inf else lower
    else:
        lower, upper = _one_sided(lower, upper, shape)
    return _within(lower, upper, shape, share)


@helper
def _rank(
    lowers: F64, uppers: F64, counts: F64, first: int, end: int, shape: int, value: float, most: float
) -> float:
    """How many observations lie below the value."""
    rank = 0.0
    for b in range(first, end):
        is_linear = shape & _CUSTOM or lowers[b] <= 0 <= uppers[b]
        lower, upper = _one_sided(lowers[b], uppers[b], shape)
        if lower < value < upper:
            log_lower, log_upper, log_value = (
                math.log2(abs(lower)),
                math.log2(abs(upper)),
                math.log2(abs(value)),
            )
            if lower == -math.inf and is_linear:
                rank += counts[b]
            elif is_linear:
                rank += counts[b] * (value - lower) / (upper - lower)
            elif value > 0:
                rank += counts[b] * ((log_value - log_lower) / (log_upper - log_lower))
            else:
                rank += counts[b] * (1 - (log_value - log_upper) / (log_lower - log_upper))
        if lower >= value or upper > value:
            return most if rank > most else rank
        rank += counts[b]
    return most


@kernel
def _estimate(
    totals: F64x2D,
    shapes: I8,
    offsets: I64,
    lowers: F64,
    uppers: F64,
    counts: F64,
    parameters: F64x2D,
    remarks: MutI8,
    out: MutF64,
) -> None:
    for h in range(len(out)):
        first, end, shape, total = offsets[h], offsets[h + 1], signed(shapes[h]), totals[h, COUNT]
        low, high = parameters[0, h], parameters[len(parameters) - 1, h]
        has_nan = math.isnan(totals[h, SUM])
        counted = 0.0 if has_nan else total
        for b in range(first, end if has_nan else first):
            counted += counts[b]
        if len(parameters) == 1 and (low < 0 or low > 1):
            out[h] = math.copysign(math.inf, low)
        elif total == 0 or low != low or high != high:
            out[h] = math.nan
        elif len(parameters) == 2 and low >= high:
            out[h] = 0.0
        elif len(parameters) == 2:
            below_low = _rank(lowers, uppers, counts, first, end, shape, low, counted)
            out[h] = (_rank(lowers, uppers, counts, first, end, shape, high, counted) - below_low) / total
            remarks[h] = NAN_EXCLUDED if counted < total else 0
        else:
            # Count from the nearer end, unless NaNs, which rank highest, make the top unknown.
            is_upward = has_nan or low < 0.5
            rank = (low if is_upward else 1 - low) * total
            passed = lower = upper = count = 0.0
            for k in range(end - first):
                b = first + k if is_upward else end - 1 - k
                lower, upper, count = lowers[b], uppers[b], counts[b]
                passed += count
                if count != 0 and passed >= rank:
                    break
            passed = total if passed > total else passed
            if passed < rank:
                out[h] = math.nan if has_nan else _interpolate(lower, upper, shape, 1.0)
                remarks[h] = NAN_RESULT if has_nan else 0
            else:
                rank = rank - (passed - count) if is_upward else passed - rank
                is_open = shape & _CUSTOM and (upper <= 0 if lower == -math.inf else upper == math.inf)
                remarks[h] = NAN_SKEW if counted < total and not is_open else 0
                out[h] = _interpolate(lower, upper, shape, rank / count)
