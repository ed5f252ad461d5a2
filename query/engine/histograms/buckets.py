"""Where a histogram's buckets lie."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of

from .table import CUSTOM_SCHEMA, KEY_BIAS, ZERO_COUNT, ZERO_THRESHOLD, Histograms

FINEST_SCHEMA = 8
# The `rules` of `Buckets`, numbered as in the HTTP API.
OPEN_LEFT, OPEN_RIGHT, OPEN, CLOSED = range(4)


def _powers_of_two() -> NDArray[np.float64]:
    """2 ** (i / 256), rounded as Prometheus's bounds are: each schema multiplies up the one before."""
    powers = np.array([1.0, math.nextafter(math.sqrt(2), 0)])
    for schema in range(2, FINEST_SCHEMA + 1):
        powers = np.column_stack([powers, powers * 2**2.0**-schema]).ravel()
    return powers


POWERS = _powers_of_two()


class Buckets(NamedTuple):
    """Histogram `i` has the buckets `offsets[i]:offsets[i + 1]`, rising, with a zero bucket if used."""

    offsets: NDArray[np.int64]
    lowers: NDArray[np.float64]
    uppers: NDArray[np.float64]
    counts: NDArray[np.float64]
    rules: NDArray[np.int8]


def bounds_of(table: Histograms) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The lower and the upper bound of each stored bucket."""
    owners = table.owners()
    schemas, indexes = table.schemas[owners], np.abs(table.keys) - KEY_BIAS
    inner, outer = _upper_bounds(indexes - 1, schemas), _upper_bounds(indexes, schemas)
    is_negative = table.keys < 0
    lowers, uppers = np.where(is_negative, -outer, inner), np.where(is_negative, -inner, outer)
    if len(custom := np.flatnonzero(schemas == CUSTOM_SCHEMA)):
        first, end = table.bound_offsets[owners[custom]], table.bound_offsets[owners[custom] + 1]
        places, bounds = np.clip(first + indexes[custom], first, end), np.append(table.bounds, np.inf)
        lowers[custom] = np.where(places > first, bounds[places - 1], -np.inf)
        uppers[custom] = np.where(places < end, bounds[places], np.inf)
    return lowers, uppers


def spell_out(table: Histograms, as_text: bool = False) -> Buckets:
    """Unless `as_text`, buckets are cut back to the zero bucket's edge, and a negative one is hidden."""
    owners, (lowers, uppers) = table.owners(), bounds_of(table)
    is_negative, is_custom = table.keys < 0, table.is_custom[owners]
    is_first = np.isneginf(lowers) & (table.keys <= KEY_BIAS)
    rules = np.where(is_custom, is_first * CLOSED, np.where(lowers == -uppers, OPEN, is_negative)).astype(
        np.int8
    )
    thresholds, zero_counts = table.totals[:, ZERO_THRESHOLD], table.totals[:, ZERO_COUNT]
    if not as_text:
        lowers = np.where(lowers > 0, np.maximum(lowers, thresholds[owners]), lowers)
        uppers = np.where(uppers < 0, np.minimum(uppers, -thresholds[owners]), uppers)
    has_zero = zero_counts != 0 if as_text else zero_counts > 0
    places = (table.offsets[:-1] + np.diff(offsets_of(is_negative)[table.offsets]))[has_zero]
    return Buckets(
        table.offsets + offsets_of(has_zero),
        np.insert(lowers, places, -thresholds[has_zero]),
        np.insert(uppers, places, thresholds[has_zero]),
        np.insert(table.counts, places, zero_counts[has_zero]),
        np.insert(rules, places, CLOSED),
    )


def _upper_bounds(indexes: NDArray[np.int64], schemas: NDArray[np.int32]) -> NDArray[np.float64]:
    positions = indexes << (FINEST_SCHEMA - np.maximum(schemas, -4))
    with np.errstate(all="ignore"):
        bounds = np.ldexp(POWERS[positions & 255], np.clip(positions >> 8, -2000, 2000).astype(np.int32))
    # The last finite bucket ends at the largest float; the next one counts infinities.
    return np.where(positions == 1024 * 256, np.finfo(np.float64).max, bounds)
