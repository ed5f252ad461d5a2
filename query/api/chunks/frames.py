"""A frame for each series: a length, a checksum and a `ChunkedReadResponse`.

Prometheus would take several frames of one series for several series, so even a long one has only one.
Each kernel writes into a buffer that its caller has sized for the worst case.
"""

import numpy as np

from promlake.common.crc32c import crc32c
from promlake.common.jit import I32, I64, U8, I64x2D, MutI64, MutU8, helper, kernel
from promlake.common.protobuf_writing import (
    LENGTH_BYTES,
    MAX_BUCKET_BYTES,
    MAX_HISTOGRAM_BYTES,
    MAX_SAMPLE_BYTES,
    bucket_sides,
    fill_length,
    flat_lists,
    histogram_scalars,
    open_message,
    put_bytes,
    put_integer,
    put_labels,
)
from promlake.common.words import as_int
from promlake.model.labels import LabelRows
from promlake.model.rows import Rows, Samples
from promlake.query.api.remote_read_encoding import label_buffers, most_label_bytes

from .bits import put_bits, write_floats, write_histogram

_SAMPLES_PER_CHUNK = 120
_XOR, _FLOAT_HISTOGRAM = 1, 3
_CHECKSUM_BYTES = 4
# Of a frame or a chunk, without its labels and samples.
_MAX_OPENING_BYTES = 48


def encode_chunks(samples: Samples, histograms: Rows | None) -> tuple[I64, U8]:
    """How many bytes each series' chunks take, and all of them."""
    offsets = np.zeros(len(samples.offsets), np.int64)
    if histograms is None or not len(histograms.ts_ms):
        chunked = (offsets.copy(), offsets[:0], offsets[:1], np.empty(0, np.uint8))
    else:
        chunked = (histograms.offsets, histograms.ts_ms, *_histogram_chunks(histograms))
    openings = len(offsets) + len(samples.ts_ms) // _SAMPLES_PER_CHUNK + len(chunked[1])
    most_bytes = _MAX_OPENING_BYTES * openings + MAX_SAMPLE_BYTES * len(samples.ts_ms) + len(chunked[3])
    out = np.empty(most_bytes, np.uint8)
    _write_chunks(samples.offsets, samples.ts_ms, samples.values.view(np.int64), *chunked, offsets, out)
    return np.diff(offsets), out[: offsets[-1]].copy()


def encode_frames(query: int, labels: LabelRows, starts: I64, lengths: I64, chunks: U8) -> bytes:
    """A series without chunks is left out."""
    out = np.empty(most_label_bytes(labels) + _MAX_OPENING_BYTES * len(labels) + lengths.sum(), np.uint8)
    return out[: _write_frames(query, *label_buffers(labels), starts, lengths, chunks, out)].tobytes()


def _histogram_chunks(histograms: Rows) -> tuple[I64, U8]:
    payload = histograms.payload
    scalars, (negative, positive) = histogram_scalars(payload, histograms.ts_ms), bucket_sides(payload)
    bounds = flat_lists(payload.column("custom_values"), np.int64)
    buckets = len(negative[1]) + len(positive[1]) + len(bounds[1])
    out = np.empty(
        (_MAX_OPENING_BYTES + MAX_HISTOGRAM_BYTES) * len(scalars) + MAX_BUCKET_BYTES * buckets, np.uint8
    )
    offsets = np.zeros(len(scalars) + 1, np.int64)
    _write_histogram_chunks(scalars, *positive, *negative, *bounds, offsets, out)
    return offsets, out[: offsets[-1]]


@helper
def _open_chunk(out: MutU8, at: int, first_ms: int, last_ms: int, encoding: int) -> tuple[int, int]:
    """Where the chunk starts, and where its data does."""
    start = open_message(out, at, 2)
    at = put_integer(out, put_integer(out, put_integer(out, start, 1, first_ms), 2, last_ms), 3, encoding)
    return start, open_message(out, at, 4)


@kernel
def _write_histogram_chunks(
    scalars: I64x2D,
    positive_offsets: I32,
    positive_indexes: I32,
    positive_counts: I64,
    negative_offsets: I32,
    negative_indexes: I32,
    negative_counts: I64,
    bound_offsets: I32,
    bounds: I64,
    offsets: MutI64,
    out: MutU8,
) -> None:
    for i in range(len(scalars)):
        start, data_start = _open_chunk(out, offsets[i], scalars[i, 6], scalars[i, 6], _FLOAT_HISTOGRAM)
        above = slice(positive_offsets[i], positive_offsets[i + 1])
        below = slice(negative_offsets[i], negative_offsets[i + 1])
        offsets[i + 1] = write_histogram(
            out,
            data_start,
            scalars[i],
            positive_indexes[above],
            positive_counts[above],
            negative_indexes[below],
            negative_counts[below],
            bounds[bound_offsets[i] : bound_offsets[i + 1]],
        )
        fill_length(out, data_start, offsets[i + 1])
        fill_length(out, start, offsets[i + 1])


@helper
def _put_chunks(
    out: MutU8, at: int, ts_ms: I64, values: I64, histogram_ms: I64, chunk_offsets: I64, chunks: U8
) -> int:
    """Floats and histograms in the order of time. Where both have the same time, the float stays."""
    first = as_int(0)
    for h in range(len(histogram_ms) + 1):
        stop = len(ts_ms) if h == len(histogram_ms) else first
        while stop < len(ts_ms) and ts_ms[stop] <= histogram_ms[h]:
            stop += 1
        while first < stop:
            end = min(first + _SAMPLES_PER_CHUNK, stop)
            start, data_start = _open_chunk(out, at, ts_ms[first], ts_ms[end - 1], _XOR)
            at, first = write_floats(out, data_start, ts_ms[first:end], values[first:end]), end
            fill_length(out, data_start, at)
            fill_length(out, start, at)
        if h < len(histogram_ms) and not (first and ts_ms[first - 1] == histogram_ms[h]):
            at = put_bytes(out, at, chunks, chunk_offsets[h], chunk_offsets[h + 1])
    return at


@kernel
def _write_chunks(
    sample_offsets: I64,
    ts_ms: I64,
    value_bits: I64,
    histogram_offsets: I64,
    histogram_ms: I64,
    chunk_offsets: I64,
    chunks: U8,
    offsets: MutI64,
    out: MutU8,
) -> None:
    for i in range(len(offsets) - 1):
        floats = slice(sample_offsets[i], sample_offsets[i + 1])
        low, high = histogram_offsets[i], histogram_offsets[i + 1]
        offsets[i + 1] = _put_chunks(
            out,
            offsets[i],
            ts_ms[floats],
            value_bits[floats],
            histogram_ms[low:high],
            chunk_offsets[low:],
            chunks,
        )


@kernel
def _write_frames(
    query: int,
    pair_offsets: I64,
    pairs: I32,
    name_offsets: I32,
    names: U8,
    value_offsets: I32,
    values: U8,
    starts: I64,
    lengths: I64,
    chunks: U8,
    out: MutU8,
) -> int:
    at = as_int(0)
    for i in range(len(starts)):
        if lengths[i] == 0:
            continue
        checksum_at = at + LENGTH_BYTES
        start, own = checksum_at + _CHECKSUM_BYTES, pairs[pair_offsets[i] : pair_offsets[i + 1]]
        series_start = open_message(out, start, 1)
        at = put_labels(out, series_start, own, name_offsets, names, value_offsets, values)
        at = put_bytes(out, at, chunks, starts[i], starts[i] + lengths[i])
        fill_length(out, series_start, at)
        at = put_integer(out, at, 2, query)
        fill_length(out, checksum_at, at - _CHECKSUM_BYTES)
        put_bits(out, 8 * checksum_at, crc32c(out, start, at, as_int(0)), as_int(32))
    return at
