"""What kernels write protobuf with. A `put_` helper takes the place to write at, and returns the next."""

import numpy as np
import pyarrow as pa

from .arrays import numpy_of
from .jit import I32, I64, U8, I64x2D, MutU8, helper

VARINT, FIXED_64, DELIMITED = 0, 1, 2
# A length is padded to this size, so that it can be filled in once what follows is written.
LENGTH_BYTES = 5
MAX_MESSAGE_OPENING_BYTES = 2 + LENGTH_BYTES
MAX_SAMPLE_BYTES = 22
MAX_HISTOGRAM_BYTES = 100
MAX_BUCKET_BYTES = 8 + MAX_MESSAGE_OPENING_BYTES + 22


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def histogram_scalars(histograms: pa.RecordBatch, ts_ms: I64) -> I64x2D:
    """A row holds the bits of count, sum, zero threshold and zero count, then schema, reset hint and time."""
    numbers = ("count", "sum", "zero_threshold", "zero_count")
    columns = [
        *(numpy_of(histograms.column(name), np.int64) for name in numbers),
        numpy_of(histograms.column("schema"), np.int32),
        numpy_of(histograms.column("reset_hint"), np.int8),
        ts_ms,
    ]
    return np.stack(columns, axis=1)


def bucket_sides(histograms: pa.RecordBatch) -> list[tuple[I32, I32, I64]]:
    """Each histogram's offsets, the indexes and the bits of the counts: negative, then positive."""
    return [
        (
            *flat_lists(histograms.column(f"{side}_indexes"), np.int32),
            flat_lists(histograms.column(f"{side}_counts"), np.int64)[1],
        )
        for side in ("negative", "positive")
    ]


def flat_lists(column: pa.ListArray, dtype: type) -> tuple[I32, np.ndarray]:
    offsets = numpy_of(column.offsets, np.int32)
    return offsets - offsets[0], numpy_of(column.flatten(), dtype)


@helper
def put_varint(out: MutU8, at: int, number: int) -> int:
    while number < 0 or number > 0x7F:
        out[at] = number & 0x7F | 0x80
        number = number >> 7 & 0x01FFFFFFFFFFFFFF
        at += 1
    out[at] = number
    return at + 1


@helper
def put_64_bits(out: MutU8, at: int, bits: int) -> int:
    for k in range(8):
        out[at + k] = bits >> 8 * k & 0xFF
    return at + 8


@helper
def zigzag(number: int) -> int:
    return number << 1 ^ number >> 63


@helper
def put_integer(out: MutU8, at: int, field: int, number: int) -> int:
    out[at] = field << 3 | VARINT
    return put_varint(out, at + 1, number)


@helper
def put_double(out: MutU8, at: int, field: int, bits: int) -> int:
    out[at] = field << 3 | FIXED_64
    return put_64_bits(out, at + 1, bits)


@helper
def open_message(out: MutU8, at: int, field: int) -> int:
    """Returns where its content starts, for `fill_length`."""
    out[at] = field << 3 | DELIMITED
    return at + 1 + LENGTH_BYTES


@helper
def fill_length(out: MutU8, start: int, end: int) -> None:
    for k in range(LENGTH_BYTES):
        out[start - LENGTH_BYTES + k] = (end - start) >> 7 * k & 0x7F | (0x80 if k < LENGTH_BYTES - 1 else 0)


@helper
def put_bytes(out: MutU8, at: int, data: U8, start: int, end: int) -> int:
    for k in range(end - start):
        out[at + k] = data[start + k]
    return at + end - start


@helper
def put_text(out: MutU8, at: int, field: int, offsets: I32, data: U8, number: int) -> int:
    start, end = offsets[number], offsets[number + 1]
    out[at] = field << 3 | DELIMITED
    return put_bytes(out, put_varint(out, at + 1, end - start), data, start, end)


@helper
def put_labels(
    out: MutU8, at: int, pairs: I32, name_offsets: I32, names: U8, value_offsets: I32, values: U8
) -> int:
    """They are field 1 of every kind of series."""
    for pair in pairs:
        start = open_message(out, at, 1)
        at = put_text(out, put_text(out, start, 1, name_offsets, names, pair), 2, value_offsets, values, pair)
        fill_length(out, start, at)
    return at


@helper
def put_sample(out: MutU8, at: int, ts_ms: int, bits: int) -> int:
    """As in remote write and remote read."""
    end = put_integer(out, put_double(out, at + 2, 1, bits), 2, ts_ms)
    out[at], out[at + 1] = 2 << 3 | DELIMITED, end - at - 2
    return end


@helper
def put_doubles(out: MutU8, at: int, field: int, bits: I64, start: int, end: int) -> int:
    if end > start:
        at = put_varint(out, put_varint(out, at, field << 3 | DELIMITED), 8 * (end - start))
        for k in range(start, end):
            at = put_64_bits(out, at, bits[k])
    return at


@helper
def span_length(indexes: I32, start: int, end: int) -> int:
    length = 1
    while start + length < end and indexes[start + length] == indexes[start] + length:
        length += 1
    return length


@helper
def put_spans(out: MutU8, at: int, field: int, indexes: I32, start: int, end: int) -> int:
    """A span is a run of consecutive indexes, placed by its gap from the one before."""
    next_index = 0
    while start < end:
        length, gap = span_length(indexes, start, end), indexes[start] - next_index
        span_end = put_integer(out, put_integer(out, at + 2, 1, zigzag(gap)), 2, length)
        out[at], out[at + 1] = field << 3 | DELIMITED, span_end - at - 2
        at, next_index, start = span_end, indexes[start] + length, start + length
    return at
