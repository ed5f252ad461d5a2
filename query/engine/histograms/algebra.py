"""Adding, scaling and comparing histograms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, offsets_of
from promlake.query.engine.context import Context

from .adding import RECONCILED_ADDING, RECONCILED_SUBTRACTING, add_terms, reconcile
from .buckets import POWERS
from .table import COUNT, GAUGE, NOT_RESET, RESET, UNKNOWN, ZERO_COUNT, ZERO_THRESHOLD, Histograms

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]

# The terms of a mean are scaled by this, which is exact, so that their sum cannot overflow.
MEAN_WEIGHT = 2.0**-32
_BUCKETS_PER_CALL = 1 << 16
_HINTS = UNKNOWN | RESET | NOT_RESET | GAUGE


class Sums(NamedTuple):
    """Each is its row of `parts` plus that of `errors`, which has the same buckets.

    A sum fails if it mixes custom and exponential buckets: `culprits` is then the first such term, else -1.
    """

    parts: Histograms
    errors: Histograms
    culprits: Numbers
    flags: NDArray[np.int8]

    @property
    def failed(self) -> Flags:
        return self.culprits >= 0

    @property
    def has_conflicting_resets(self) -> bool:
        return bool((self.flags & (RESET | NOT_RESET) == RESET | NOT_RESET).any())

    @property
    def reconciling_operations(self) -> list[str]:
        """Those that met custom buckets with other bounds."""
        flags = np.bitwise_or.reduce(self.flags[~self.failed])
        names = {RECONCILED_ADDING: "addition", RECONCILED_SUBTRACTING: "subtraction"}
        return [name for flag, name in names.items() if flags & flag]

    def finished(self) -> Histograms:
        parts, hints = self.parts, self.parts.hints
        totals = parts.totals + self.errors.totals
        totals[:, ZERO_THRESHOLD] = parts.totals[:, ZERO_THRESHOLD]
        agreed = np.where(hints & (hints - 1) == 0, hints, np.int8(UNKNOWN))
        table = parts._replace(totals=totals, counts=parts.counts + self.errors.counts, hints=agreed)
        return table.as_gauges(parts.is_gauge).compacted()


def add_up(
    context: Context,
    table: Histograms,
    terms: Numbers,
    firsts: Numbers,
    ends: Numbers,
    weights: NDArray[np.float64],
    coarsens_first: bool = False,
) -> Sums:
    """Sum `i` adds the histograms numbered `terms[firsts[i]:ends[i]]`, each times its weight. None is empty.

    It has their coarsest schema, their widest zero bucket and the custom bounds that they share. With
    `coarsens_first` it has that schema from the start, which can widen the zero bucket further.
    """
    size = len(firsts)
    shared_offsets, shared, flags, culprits = _reconciled(context, table, terms, weights, firsts, ends)
    (totals, total_errors), schemas = np.zeros((2, size, 4)), np.empty(size, np.int32)
    lengths = np.zeros(size, np.int64)
    columns = (table.totals, table.schemas, *table[3:], POWERS)
    wanted = (terms, weights, firsts, np.where(culprits < 0, ends, firsts), shared_offsets, shared)
    outputs = (totals, total_errors, schemas, lengths)
    keys, counts = [np.empty(0, np.int64)], [np.empty((2, 0))]
    done, room, held_bytes = 0, _BUCKETS_PER_CALL, 0
    while done < size:
        context.checkpoint()
        (moved, key_room), count_room = np.empty((2, 2 * room), np.int64), np.empty((2, 2 * room))
        before = done
        rooms = (moved, key_room, count_room[0], count_room[1])
        done = add_terms(*columns, *wanted, coarsens_first, *outputs, *rooms, done)
        used = int(lengths[before:done].sum())
        context.meter.reserve(48 * used)
        held_bytes += 48 * used
        keys.append(key_room[:used].copy())
        counts.append(count_room[:, :used].copy())
        room *= 2 if done == before else 1
    sums, errors = np.hstack(counts)
    parts = Histograms(
        totals,
        schemas,
        flags & _HINTS,
        offsets_of(lengths),
        np.concatenate(keys),
        sums,
        shared_offsets,
        shared,
    )
    total_errors[:, ZERO_THRESHOLD] = totals[:, ZERO_THRESHOLD]
    context.meter.release(held_bytes)
    return Sums(parts, parts._replace(totals=total_errors, counts=errors), culprits, flags)


def _reconciled(
    context: Context, table: Histograms, terms: Numbers, weights: Any, firsts: Numbers, ends: Numbers
) -> tuple[Numbers, NDArray[np.float64], NDArray[np.int8], Numbers]:
    """The sums' bounds with their offsets, their flags and their culprits."""
    leaders = terms[firsts]
    lengths = np.diff(table.bound_offsets)[leaders]
    offsets, bounds = offsets_of(lengths), table.bounds[expand_ranges(table.bound_offsets[leaders], lengths)]
    flags, culprits, done = np.zeros(len(firsts), np.int8), np.full(len(firsts), -1), 0
    inputs = (table.schemas, table.hints, table.bound_offsets, table.bounds, terms, weights, firsts, ends)
    while done < len(firsts):
        context.checkpoint()
        done = reconcile(*inputs, offsets, bounds, lengths, flags, culprits, done)
    return offsets_of(lengths), bounds[expand_ranges(offsets[:-1], lengths)], flags, culprits


def add_pairs(context: Context, table: Histograms, left: Numbers, right: Numbers, sign: float) -> Sums:
    firsts = np.arange(len(left)) * 2
    terms, signs = np.column_stack([left, right]).ravel(), np.tile([1.0, sign], len(left))
    return add_up(context, table, terms, firsts, firsts + 2, signs)


def multiply(table: Histograms, factors: NDArray[np.floating]) -> Histograms:
    return _scale(table, factors, np.multiply)


def divide(table: Histograms, divisors: NDArray[np.floating]) -> Histograms:
    """Dividing by zero leaves only the totals."""
    return _scale(table.keep_buckets(np.repeat(divisors != 0, np.diff(table.offsets))), divisors, np.divide)


def _scale(table: Histograms, by: NDArray[np.floating], operation: Callable[..., Any]) -> Histograms:
    totals = operation(table.totals, by[:, None])
    totals[:, ZERO_THRESHOLD] = table.totals[:, ZERO_THRESHOLD]
    counts = operation(table.counts, np.repeat(by, np.diff(table.offsets)))
    return table._replace(totals=totals, counts=counts).as_gauges(by < 0)


def find_resets(context: Context, table: Histograms, later: Numbers, earlier: Numbers) -> Flags:
    """Whether a counter must have restarted between the two: a count fell, or the buckets got finer."""
    growth = add_pairs(context, table, later, earlier, -1.0)
    totals = growth.parts.totals
    return (
        growth.failed
        | (table.schemas[later] > table.schemas[earlier])
        | (totals[:, ZERO_THRESHOLD] != table.totals[later, ZERO_THRESHOLD])
        | (totals[:, COUNT] < 0)
        | (totals[:, ZERO_COUNT] < 0)
        | _any_in_runs(growth.parts.counts < 0, growth.parts.offsets)
    )


def have_one_layout(table: Histograms, left: Numbers, right: Numbers) -> Flags:
    return (
        (table.schemas[left] == table.schemas[right])
        & (table.totals[left, ZERO_THRESHOLD] == table.totals[right, ZERO_THRESHOLD])
        & _are_equal_runs(table.bounds, table.bound_offsets, left, right)
    )


def are_equal(table: Histograms, left: Numbers, right: Numbers) -> Flags:
    """Bit for bit, so a NaN equals itself."""
    table = table.compacted()
    bits = table.totals.view(np.int64)
    return (
        have_one_layout(table, left, right)
        & (bits[left] == bits[right]).all(axis=1)
        & _are_equal_runs(table.keys, table.offsets, left, right)
        & _are_equal_runs(table.counts, table.offsets, left, right)
    )


def _are_equal_runs(column: NDArray[Any], offsets: Numbers, left: Numbers, right: Numbers) -> Flags:
    lengths, bits = np.diff(offsets), column.view(np.int64)
    equal = lengths[left] == lengths[right]
    compared = lengths[left] * equal
    differs = bits[expand_ranges(offsets[left], compared)] != bits[expand_ranges(offsets[right], compared)]
    return equal & ~_any_in_runs(differs, offsets_of(compared))


def _any_in_runs(flags: Flags, offsets: Numbers) -> Flags:
    return np.diff(np.searchsorted(np.flatnonzero(flags), offsets)) > 0
