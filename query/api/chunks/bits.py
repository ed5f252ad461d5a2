"""Prometheus's chunks, which are streams of bits. A `put_` helper takes and returns a place in bits."""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from promlake.common.jit import I32, I64, MutU8, helper
from promlake.common.protobuf_writing import put_varint, span_length, zigzag
from promlake.common.words import as_int

# The widths that a number can have. Its prefix has a 1 for each width that it passes over.
_TIME_WIDTHS = np.array([0, 14, 17, 20, 64])
_WIDTHS = np.array([0, 3, 6, 9, 12, 18, 25, 56, 64])
_CUSTOM_SCHEMA, _GAUGE_HINT, _GAUGE_FLAGS = -53, 3, 0b11000000


@helper
def put_bits(out: MutU8, at: int, bits: int, count: int) -> int:
    left = as_int(count)
    while left > 0:
        free = 8 - (at & 7)
        taken = min(free, left)
        left -= taken
        out[at >> 3] = (out[at >> 3] if free < 8 else 0) | (bits >> left & (1 << taken) - 1) << free - taken
        at += taken
    return at


@helper
def _put_sized(out: MutU8, at: int, number: int, is_signed: bool, widths: I64) -> int:
    # A signed number of n bits lies in (-2 ** (n - 1), 2 ** (n - 1)].
    magnitude = (number - 1 if number > 0 else -number) << 1 if is_signed else number
    choice = 0 if number == 0 else 1
    while number != 0 and choice < len(widths) - 1 and magnitude >> widths[choice] != 0:
        choice += 1
    at = put_bits(out, at, as_int(-1), choice)
    at = put_bits(out, at, as_int(0), as_int(choice < len(widths) - 1))
    return put_bits(out, at, number, widths[choice])


@helper
def write_floats(out: MutU8, start: int, ts_ms: I64, values: I64) -> int:
    """An XOR chunk. It takes and returns a place in bytes."""
    out[start], out[start + 1] = len(ts_ms) >> 8, len(ts_ms) & 0xFF
    at = put_bits(out, 8 * put_varint(out, start + 2, zigzag(ts_ms[0])), values[0], as_int(64))
    leading = trailing = as_int(64)
    for i in range(1, len(ts_ms)):
        if i == 1:
            at = 8 * put_varint(out, at >> 3, ts_ms[1] - ts_ms[0])
        else:
            at = _put_sized(out, at, ts_ms[i] - 2 * ts_ms[i - 1] + ts_ms[i - 2], True, _TIME_WIDTHS)
        changed = values[i] ^ values[i - 1]
        if changed == 0:
            at = put_bits(out, at, changed, as_int(1))
            continue
        if leading_zeros(changed) >= leading and trailing_zeros(changed) >= trailing:
            at = put_bits(out, at, as_int(0b10), as_int(2))
        else:
            leading, trailing = min(leading_zeros(changed), 31), trailing_zeros(changed)
            at = put_bits(out, at, 0b11 << 11 | leading << 6 | (64 - leading - trailing) & 63, as_int(13))
        at = put_bits(out, at, changed >> trailing, 64 - leading - trailing)
    return at + 7 >> 3


@helper
def _put_spans(out: MutU8, at: int, indexes: I32) -> int:
    count = as_int(0)
    for k in range(len(indexes)):
        count += k == 0 or indexes[k] != indexes[k - 1] + 1
    at, start = _put_sized(out, at, count, False, _WIDTHS), as_int(0)
    while start < len(indexes):
        length = span_length(indexes, start, len(indexes))
        gap = as_int(indexes[start]) - (indexes[start - 1] + 1 if start else 0)
        at = _put_sized(out, _put_sized(out, at, length, False, _WIDTHS), gap, True, _WIDTHS)
        start += length
    return at


@helper
def write_histogram(
    out: MutU8,
    start: int,
    scalars: I64,
    positive_indexes: I32,
    positive_counts: I64,
    negative_indexes: I32,
    negative_counts: I64,
    bounds: I64,
) -> int:
    """A float histogram chunk of one sample, so that no layout has to be shared. Places are in bytes.

    `scalars` is a row of `histogram_scalars`.
    """
    count, total, zero_threshold, zero_count, schema, hint, ts_ms = scalars
    out[start], out[start + 1], out[start + 2] = 0, 1, _GAUGE_FLAGS if hint == _GAUGE_HINT else 0
    out[start + 3] = 255 if zero_threshold else 0
    at = put_bits(out, 8 * (start + 4), zero_threshold, 64 if zero_threshold else 0)
    at = _put_sized(out, at, schema, True, _WIDTHS)
    at = _put_spans(out, _put_spans(out, at, positive_indexes), negative_indexes)
    if schema == _CUSTOM_SCHEMA:
        at = _put_sized(out, at, len(bounds), False, _WIDTHS)
        for bits in bounds:
            at = put_bits(out, put_bits(out, at, as_int(0), as_int(1)), bits, as_int(64))
    at = _put_sized(out, at, ts_ms, True, _WIDTHS)
    for bits in (count, zero_count, total):
        at = put_bits(out, at, bits, as_int(64))
    for counts in (positive_counts, negative_counts):
        for bits in counts:
            at = put_bits(out, at, bits, as_int(64))
    return at + 7 >> 3
