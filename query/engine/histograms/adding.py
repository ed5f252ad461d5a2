"""The kernel that adds histograms, one after another as Prometheus does."""

from promlake.common.jit import F64, I32, I64, F64x2D, MutF64, MutF64x2D, MutI32, MutI64, helper, kernel
from promlake.query.engine.kernels.integers import signed

from .buckets import FINEST_SCHEMA
from .table import COUNT, CUSTOM_SCHEMA, KEY_BIAS, SUM, ZERO_COUNT, ZERO_THRESHOLD

_VISITS_PER_CALL = 2_000_000


@helper
def _upper_bound(index: int, schema: int, powers: F64) -> float:
    position = index << (FINEST_SCHEMA - schema)
    return powers[position & 255] * 2.0 ** float(position >> 8)


@helper
def _fits(first: int, other: int, schemas: I32, bound_offsets: I64, bounds: F64) -> bool:
    start, other_start = bound_offsets[first], bound_offsets[other]
    size = bound_offsets[first + 1] - start
    fits = (schemas[first] == CUSTOM_SCHEMA) == (schemas[other] == CUSTOM_SCHEMA)
    fits &= size == bound_offsets[other + 1] - other_start
    for k in range(size if fits else 0):
        fits &= bounds[start + k] == bounds[other_start + k]
    return fits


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
    first: int,
    end: int,
    schema: int,
    shift: int,
    threshold: float,
    sign: float,
    powers: F64,
    out_keys: MutI64,
    out_counts: MutF64,
    start: int,
    size: int,
) -> tuple[int, float]:
    """Add buckets, made `shift` schemas coarser, to the `size` at `start`, by way of the scratch half.

    Returns how many there now are, and the count of those left out for beginning below the threshold.
    """
    old, new = start, len(out_keys) // 2
    scratch, left_out = new, 0.0
    for b in range(first, end):
        index = abs(keys[b]) - KEY_BIAS
        if threshold > 0 and _upper_bound(index - 1, schema, powers) < threshold:
            left_out += sign * counts[b]
            continue
        key = ((index - 1) >> shift) + 1 + KEY_BIAS
        key = key if keys[b] > 0 else -key
        while old < start + size and out_keys[old] <= key:
            out_keys[new], out_counts[new] = out_keys[old], out_counts[old]
            old += 1
            new += 1
        if new == scratch or out_keys[new - 1] != key:
            out_keys[new], out_counts[new] = key, 0.0
            new += 1
        out_counts[new - 1] += sign * counts[b]
    for b in range(old, start + size):
        out_keys[new], out_counts[new] = out_keys[b], out_counts[b]
        new += 1
    size = 0
    for b in range(scratch, new):
        out_keys[start + size], out_counts[start + size] = out_keys[b], out_counts[b]
        size += out_counts[b] != 0
    return size, left_out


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
    signs: F64,
    firsts: I64,
    ends: I64,
    coarsens_first: bool,
    out_totals: MutF64x2D,
    out_schemas: MutI32,
    out_lengths: MutI64,
    culprits: MutI64,
    out_keys: MutI64,
    out_counts: MutF64,
    done: int,
) -> int:
    """Work out sums from number `done` on, as many as fit, and return the next one's number.

    Their buckets go into the first half of `out_keys` and `out_counts`; the second half is scratch.
    """
    used = visits = nothing = signed(0)
    for number in range(done, len(firsts)):
        if visits > _VISITS_PER_CALL:
            return number
        first, end = firsts[number], ends[number]
        schema, threshold = signed(schemas[terms[first]]), totals[terms[first], ZERO_THRESHOLD]
        for term in range(end - 1, first - 1, -1):
            if not _fits(terms[first], terms[term], schemas, bound_offsets, bounds):
                culprits[number] = term
            if coarsens_first:
                schema = min(schema, schemas[terms[term]])
        visits += end - first
        size = nothing
        count = total = zero_count = 0.0
        for term in range(first, end if culprits[number] < 0 else first):
            h, sign = terms[term], signs[term]
            low, high, own_schema, own_threshold = (
                offsets[h],
                offsets[h + 1],
                signed(schemas[h]),
                totals[h, ZERO_THRESHOLD],
            )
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
                    out_keys,
                    out_counts,
                    used,
                    used + size,
                    schema,
                    shift,
                    cut,
                    1.0,
                    powers,
                    out_keys,
                    out_counts,
                    used,
                    nothing,
                )
                zero_count += left_out
                threshold, schema = wider, schema - shift
            cut, shift = wider if own_threshold < wider else 0.0, own_schema - schema
            size, left_out = _merge(
                keys,
                counts,
                low,
                high,
                own_schema,
                shift,
                cut,
                sign,
                powers,
                out_keys,
                out_counts,
                used,
                size,
            )
            count += sign * totals[h, COUNT]
            total += sign * totals[h, SUM]
            zero_count += sign * totals[h, ZERO_COUNT] + left_out
            visits += size + high - low
        out_totals[number, COUNT], out_totals[number, SUM] = count, total
        out_totals[number, ZERO_COUNT], out_totals[number, ZERO_THRESHOLD] = zero_count, threshold
        out_schemas[number], out_lengths[number] = schema, size
        used += size
    return len(firsts)
