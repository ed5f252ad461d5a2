"""Adding, scaling and comparing histograms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, offsets_of
from promlake.query.engine.context import Context

from .adding import add_terms
from .buckets import POWERS
from .table import COUNT, CUSTOM_SCHEMA, ZERO_COUNT, ZERO_THRESHOLD, Histograms

Numbers = NDArray[np.int64]

_BUCKETS_PER_CALL = 1 << 16


class Sums(NamedTuple):
    """A sum fails if its terms' buckets are incompatible: `culprits` is then the first such term, else -1."""

    histograms: Histograms
    culprits: Numbers
    mixes_schemas: NDArray[np.bool_]  # It failed for mixing custom and exponential buckets.

    @property
    def failed(self) -> NDArray[np.bool_]:
        return self.culprits >= 0


def add_up(
    context: Context,
    table: Histograms,
    terms: Numbers,
    firsts: Numbers,
    ends: Numbers,
    signs: Any = None,
    coarsens_first: bool = False,
) -> Sums:
    """Sum `i` adds the histograms numbered `terms[firsts[i]:ends[i]]`, each times its sign. None is empty.

    It has their coarsest schema and widest zero bucket, and no empty buckets. With `coarsens_first` it has
    that schema from the start, which can widen the zero bucket further.
    """
    size = len(firsts)
    signs = np.ones(len(terms)) if signs is None else signs
    totals, schemas = np.zeros((size, 4)), np.empty(size, np.int32)
    lengths, culprits = np.zeros(size, np.int64), np.full(size, -1)
    columns = (table.totals, table.schemas, *table[3:])
    wanted, outputs = (terms, signs, firsts, ends, coarsens_first), (totals, schemas, lengths, culprits)
    keys, counts = [np.empty(0, np.int64)], [np.empty(0)]
    done, room, held_bytes = 0, _BUCKETS_PER_CALL, 0
    while done < size:
        context.checkpoint()
        key_room, count_room = np.empty(2 * room, np.int64), np.empty(2 * room)
        before = done
        done = add_terms(*columns, POWERS, *wanted, *outputs, key_room, count_room, done)
        used = int(lengths[before:done].sum())
        context.meter.reserve(32 * used)
        held_bytes += 32 * used
        keys.append(key_room[:used].copy())
        counts.append(count_room[:used].copy())
        room *= 2 if done == before else 1
    leaders = terms[firsts]
    bound_lengths = np.diff(table.bound_offsets)[leaders]
    gauges = offsets_of(table.is_gauge[terms])
    sums = Histograms(
        totals,
        schemas,
        gauges[ends] > gauges[firsts],
        offsets_of(lengths),
        np.concatenate(keys),
        np.concatenate(counts),
        offsets_of(bound_lengths),
        table.bounds[expand_ranges(table.bound_offsets[leaders], bound_lengths)],
    )
    context.meter.release(held_bytes)
    is_custom = table.schemas == CUSTOM_SCHEMA
    return Sums(sums, culprits, (culprits >= 0) & (is_custom[terms[culprits]] != is_custom[leaders]))


def add_pairs(context: Context, table: Histograms, left: Numbers, right: Numbers, sign: float) -> Sums:
    firsts = np.arange(len(left)) * 2
    terms, signs = np.column_stack([left, right]).ravel(), np.tile([1.0, sign], len(left))
    return add_up(context, table, terms, firsts, firsts + 2, signs)


def multiply(table: Histograms, factors: NDArray[np.float64]) -> Histograms:
    return _scale(table, factors, np.multiply)


def divide(table: Histograms, divisors: NDArray[np.float64]) -> Histograms:
    """Dividing by zero leaves only the totals."""
    return _scale(table.keep_buckets(np.repeat(divisors != 0, np.diff(table.offsets))), divisors, np.divide)


def _scale(table: Histograms, by: NDArray[np.float64], operation: Callable[..., Any]) -> Histograms:
    totals = operation(table.totals, by[:, None])
    totals[:, ZERO_THRESHOLD] = table.totals[:, ZERO_THRESHOLD]
    return table._replace(
        totals=totals, counts=operation(table.counts, np.repeat(by, np.diff(table.offsets)))
    )


def find_resets(context: Context, table: Histograms, later: Numbers, earlier: Numbers) -> NDArray[np.bool_]:
    """Whether a counter must have restarted between the two: a count fell, or the buckets got finer."""
    growth = add_pairs(context, table, later, earlier, -1.0)
    totals = growth.histograms.totals
    return (
        growth.failed
        | (table.schemas[later] > table.schemas[earlier])
        | (totals[:, ZERO_THRESHOLD] != table.totals[later, ZERO_THRESHOLD])
        | (totals[:, COUNT] < 0)
        | (totals[:, ZERO_COUNT] < 0)
        | _any_in_runs(growth.histograms.counts < 0, growth.histograms.offsets)
    )


def are_equal(table: Histograms, left: Numbers, right: Numbers) -> NDArray[np.bool_]:
    """Bit for bit, so a NaN equals itself."""
    table = table.compacted()
    bits = table.totals.view(np.int64)
    equal = (table.schemas[left] == table.schemas[right]) & (bits[left] == bits[right]).all(axis=1)
    for offsets, column in (
        (table.offsets, table.keys),
        (table.offsets, table.counts),
        (table.bound_offsets, table.bounds),
    ):
        lengths, bits = np.diff(offsets), column.view(np.int64)
        equal &= lengths[left] == lengths[right]
        compared = lengths[left] * equal
        differs = (
            bits[expand_ranges(offsets[left], compared)] != bits[expand_ranges(offsets[right], compared)]
        )
        equal &= ~_any_in_runs(differs, offsets_of(compared))
    return equal


def _any_in_runs(flags: NDArray[np.bool_], offsets: Numbers) -> NDArray[np.bool_]:
    return np.diff(np.searchsorted(np.flatnonzero(flags), offsets)) > 0
