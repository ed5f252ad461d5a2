"""What kernels write protobuf with. A `put_` helper takes the place to write at, and returns the next."""

import numpy as np
import pyarrow as pa

from .arrays import numpy_of
from .jit import I32, I64, U8, I64x2D, MutU8, helper

VARINT, FIXED_64, DELIMITED = 0, 1, 2
# A length is padded to this size, so that it can be filled in once what follows is written.
LENGTH_BYTES = 5
MAX_MESSAGE_OPENING_BYTES = 2 + LENGTH_BYTES
MAX_HISTOGRAM_BYTES = 100
MAX_BUCKET_BYTES = 8 + MAX_MESSAGE_OPENING_BYTES + 22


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
def fill_length(out: MutU8, start: int, end: int) -> None:
    for k in range(LENGTH_BYTES):
        out[start - LENGTH_BYTES + k] = (end - start) >> 7 * k & 0x7F | (0x80 if k < LENGTH_BYTES - 1 else 0)


@helper
def put_bytes(out: MutU8, at: int, data: U8, start: int, end: int) -> int:
    for k in range(end - start):
        out[at + k] = data[start + k]
    return at + end - start


@helper
def put_doubles(out: MutU8, at: int, field: int, bits: I64, start: int, end: int) -> int:
    if end > start:
        at = put_varint(out, put_varint(out, at, field << 3 | DELIMITED), 8 * (end - start))
        for k in range(start, end):
            at = put_64_bits(out, at, bits[k])
    return at


@helper
def put_spans(out: MutU8, at: int, field: int, indexes: I32, start: int, end: int) -> int:
    """A span is a run of consecutive indexes, placed by its gap from the one before."""
    next_index = 0
    while start < end:
        length = 1
        while start + length < end and indexes[start + length] == indexes[start] + length:
            length += 1
        gap = indexes[start] - next_index
        out[at], out[at + 2] = field << 3 | DELIMITED, 1 << 3 | VARINT
        after_gap = put_varint(out, at + 3, gap << 1 ^ gap >> 63)
        out[after_gap] = 2 << 3 | VARINT
        span_end = put_varint(out, after_gap + 1, length)
        out[at + 1] = span_end - at - 2
        at, next_index, start = span_end, indexes[start] + length, start + length
    return at
