"""The kernel that adds histograms, one after another as Prometheus does, with compensated sums."""

import math

from promlake.common.jit import (
    F64,
    I8,
    I32,
    I64,
    F64x2D,
    MutF64,
    MutF64x2D,
    MutI8,
    MutI32,
    MutI64,
    helper,
    kernel,
)
from promlake.query.engine.kernels.integers import signed
from promlake.query.engine.kernels.statistics import kahan_add

from .buckets import FINEST_SCHEMA
from .table import COUNT, CUSTOM_SCHEMA, KEY_BIAS, SUM, ZERO_COUNT, ZERO_THRESHOLD

# Flags beside a sum's hints: custom bounds had to be reconciled to add a term, or to subtract one.
RECONCILED_ADDING, RECONCILED_SUBTRACTING = 16, 32

_VISITS_PER_CALL = 2_000_000


@helper
def _upper_bound(index: int, schema: int, powers: F64) -> float:
    position = index << (FINEST_SCHEMA - schema)
    return powers[position & 255] * 2.0 ** float(position >> 8)


@helper
def _intersect(bounds: F64, first: int, end: int, shared: MutF64, start: int, size: int) -> int:
    """Keep those of the `size` shared bounds at `start` that are also among these. Returns how many."""
    kept = signed(0)
    for k in range(start, start + size):
        while first < end and bounds[first] < shared[k]:
            first += 1
        if first < end and bounds[first] == shared[k]:
            shared[start + kept] = shared[k]
            kept += 1
    return kept


@helper
def _move_keys(keys: I64, first: int, end: int, own: F64, shared: F64, moved: MutI64) -> None:
    """The buckets' keys under the `shared` bounds, which are some of their `own`."""
    index = signed(0)
    for b in range(first, end):
        upper = own[max(keys[b] - KEY_BIAS, 0)] if keys[b] - KEY_BIAS < len(own) else math.inf
        while index < len(shared) and shared[index] < upper:
            index += 1
        moved[b - first] = index + KEY_BIAS


@helper
def _widen(keys: I64, counts: F64, first: int, end: int, schema: int, threshold: float, powers: F64) -> float:
    """A zero bucket must not end inside a bucket that is in use."""
    for b in range(first, end):
        index = abs(keys[b]) - KEY_BIAS
        upper = _upper_bound(index, schema, powers)
        if counts[b] != 0 and _upper_bound(index - 1, schema, powers) < threshold < upper:
            return upper
    return threshold


@helper
def _merge(
    keys: I64,
    counts: F64,
    errors: F64,
    schema: int,
    shift: int,
    threshold: float,
    weight: float,
    powers: F64,
    out_keys: MutI64,
    out_counts: MutF64,
    out_errors: MutF64,
    start: int,
    size: int,
) -> tuple[int, float]:
    """Add buckets, made `shift` schemas coarser, to the `size` at `start`, by way of the scratch half.

    `errors` may be empty. Returns how many buckets there now are, and the count of those left out for
    beginning below the threshold.
    """
    old, new = start, len(out_keys) // 2
    scratch, left_out = new, 0.0
    for b in range(len(keys)):
        index, error = abs(keys[b]) - KEY_BIAS, errors[b] if len(errors) else 0.0
        if threshold > 0 and _upper_bound(index - 1, schema, powers) < threshold:
            left_out += weight * counts[b] + error
            continue
        key = ((index - 1) >> shift) + 1 + KEY_BIAS
        key = key if keys[b] > 0 else -key
        while old < start + size and out_keys[old] <= key:
            out_keys[new], out_counts[new], out_errors[new] = out_keys[old], out_counts[old], out_errors[old]
            old += 1
            new += 1
        if new == scratch or out_keys[new - 1] != key:
            out_keys[new], out_counts[new], out_errors[new] = key, 0.0, 0.0
            new += 1
        out_counts[new - 1], out_errors[new - 1] = kahan_add(
            out_counts[new - 1], out_errors[new - 1] + error, weight * counts[b]
        )
    for b in range(old, start + size):
        out_keys[new], out_counts[new], out_errors[new] = out_keys[b], out_counts[b], out_errors[b]
        new += 1
    end = start
    for b in range(scratch, new):
        out_keys[end], out_counts[end], out_errors[end] = out_keys[b], out_counts[b], out_errors[b]
        end += out_counts[b] != 0 or out_errors[b] != 0
    return end - start, left_out


@kernel
def reconcile(
    schemas: I32,
    hints: I8,
    bound_offsets: I64,
    bounds: F64,
    terms: I64,
    weights: F64,
    firsts: I64,
    ends: I64,
    shared_offsets: I64,
    shared: MutF64,
    shared_lengths: MutI64,
    flags: MutI8,
    culprits: MutI64,
    done: int,
) -> int:
    """Cut each sum's `shared` bounds, at first those of its first term, down to those that all terms have.

    It starts at sum number `done`, and returns the next one's number.
    """
    visits = signed(0)
    for number in range(done, len(firsts)):
        if visits > _VISITS_PER_CALL:
            return number
        is_custom = schemas[terms[firsts[number]]] == CUSTOM_SCHEMA
        for term in range(firsts[number], ends[number]):
            h, size = terms[term], shared_lengths[number]
            flags[number] |= hints[h]
            if (schemas[h] == CUSTOM_SCHEMA) != is_custom:
                culprits[number] = term
                break
            low, high = bound_offsets[h], bound_offsets[h + 1]
            shared_lengths[number] = _intersect(bounds, low, high, shared, shared_offsets[number], size)
            if shared_lengths[number] < max(size, high - low):
                is_added = math.copysign(1.0, weights[term]) > 0
                flags[number] |= RECONCILED_ADDING if is_added else RECONCILED_SUBTRACTING
            visits += 1 + high - low
    return len(firsts)


@kernel
def add_terms(
    totals: F64x2D,
    schemas: I32,
    offsets: I64,
    keys: I64,
    counts: F64,
    bound_offsets: I64,
    bounds: F64,
    powers: F64,
    terms: I64,
    weights: F64,
    firsts: I64,
    ends: I64,
    shared_offsets: I64,
    shared: F64,
    coarsens_first: bool,
    out_totals: MutF64x2D,
    total_errors: MutF64x2D,
    out_schemas: MutI32,
    out_lengths: MutI64,
    moved: MutI64,
    out_keys: MutI64,
    out_counts: MutF64,
    out_errors: MutF64,
    done: int,
) -> int:
    """Work out sums from number `done` on, as many as fit, and return the next one's number.

    Their buckets go into the first half of the last three arrays; the second half is scratch, as is `moved`.
    """
    used = visits = nothing = signed(0)
    for number in range(done, len(firsts)):
        if visits > _VISITS_PER_CALL:
            return number
        first, end = firsts[number], ends[number]
        schema, threshold = signed(schemas[terms[first]]), totals[terms[first], ZERO_THRESHOLD]
        for term in range(first, end if coarsens_first else first):
            schema = min(schema, schemas[terms[term]])
        visits += end - first
        size = nothing
        count = total = zero_count = count_error = total_error = zero_error = 0.0
        for term in range(first, end):
            h, weight = terms[term], weights[term]
            if weight == 0:
                continue
            low, high = offsets[h], offsets[h + 1]
            own_schema, own_threshold = signed(schemas[h]), totals[h, ZERO_THRESHOLD]
            if used + size + high - low > len(out_keys) // 2:
                return number
            # The zero buckets are reconciled first, at each side's own schema.
            wider, tried = max(threshold, own_threshold), min(threshold, own_threshold)
            while tried < wider:
                tried = wider
                if own_threshold < wider:
                    wider = _widen(keys, counts, low, high, own_schema, wider, powers)
                if threshold < wider:
                    wider = _widen(out_keys, out_counts, used, used + size, schema, wider, powers)
            if threshold < wider or own_schema < schema:
                cut, shift = wider if threshold < wider else 0.0, max(schema - own_schema, 0)
                size, left_out = _merge(
                    out_keys[used : used + size],
                    out_counts[used : used + size],
                    out_errors[used : used + size],
                    schema,
                    shift,
                    cut,
                    1.0,
                    powers,
                    out_keys,
                    out_counts,
                    out_errors,
                    used,
                    nothing,
                )
                zero_count += left_out
                threshold, schema = wider, schema - shift
            own_keys = keys[low:high]
            if bound_offsets[h + 1] - bound_offsets[h] > shared_offsets[number + 1] - shared_offsets[number]:
                own_bounds = bounds[bound_offsets[h] : bound_offsets[h + 1]]
                kept_bounds = shared[shared_offsets[number] : shared_offsets[number + 1]]
                _move_keys(keys, low, high, own_bounds, kept_bounds, moved)
                own_keys = moved[: high - low]
            size, left_out = _merge(
                own_keys,
                counts[low:high],
                counts[:0],
                own_schema,
                own_schema - schema,
                wider if own_threshold < wider else 0.0,
                weight,
                powers,
                out_keys,
                out_counts,
                out_errors,
                used,
                size,
            )
            count, count_error = kahan_add(count, count_error, weight * totals[h, COUNT])
            total, total_error = kahan_add(total, total_error, weight * totals[h, SUM])
            zero_count, zero_error = kahan_add(
                zero_count, zero_error, weight * totals[h, ZERO_COUNT] + left_out
            )
            visits += size + high - low
        out_totals[number, COUNT], total_errors[number, COUNT] = count, count_error
        out_totals[number, SUM], total_errors[number, SUM] = total, total_error
        out_totals[number, ZERO_COUNT], total_errors[number, ZERO_COUNT] = zero_count, zero_error
        out_totals[number, ZERO_THRESHOLD] = threshold
        out_schemas[number], out_lengths[number] = schema, size
        used += size
    return len(firsts)
