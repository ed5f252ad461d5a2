"""Prometheus's protobuf format: `io.prometheus.client.MetricFamily` messages, each after its length.

Each kernel writes into a buffer that its caller has sized for the worst case.
"""

import numpy as np

from promlake.common.arrays import numpy_of, string_buffers
from promlake.common.jit import I32, I64, U8, Bools, I64x2D, MutI64, MutU8, kernel
from promlake.common.protobuf_writing import (
    DELIMITED,
    FIXED_64,
    LENGTH_BYTES,
    MAX_BUCKET_BYTES,
    MAX_HISTOGRAM_BYTES,
    MAX_MESSAGE_OPENING_BYTES,
    bucket_sides,
    fill_length,
    histogram_scalars,
    open_message,
    put_bytes,
    put_double,
    put_doubles,
    put_integer,
    put_labels,
    put_spans,
    put_text,
    zigzag,
)
from promlake.query.meter import Meter

from .families import Families, SeriesType

_METRIC_TYPES = {
    SeriesType.FLOAT: 3,
    SeriesType.CLASSIC_HISTOGRAM: 4,
    SeriesType.NATIVE_HISTOGRAM: 4,
    SeriesType.NATIVE_GAUGE_HISTOGRAM: 5,
}
# The openings of its family and of itself, and its time.
_MAX_SERIES_BYTES = 40
_UNTYPED_OPENING = (5 << 3 | DELIMITED, 9, 1 << 3 | FIXED_64)


def encode_protobuf(families: Families, meter: Meter) -> bytes:
    if families.type is SeriesType.FLOAT:
        sample_offsets, samples = _untyped(families)
    elif families.type is SeriesType.CLASSIC_HISTOGRAM:
        sample_offsets, samples = _classic(families)
    else:
        sample_offsets, samples = _native(families)
    series_bytes = families.text_bytes(3 * MAX_MESSAGE_OPENING_BYTES) + _MAX_SERIES_BYTES
    most_bytes = int(series_bytes.sum()) + len(samples)
    with meter.holding(2 * most_bytes):
        out, labels = np.empty(most_bytes, np.uint8), families.labels
        size = _write_families(
            _METRIC_TYPES[families.type],
            families.metric_codes,
            *string_buffers(families.metrics),
            labels.offsets,
            labels.pairs,
            *string_buffers(labels.names),
            *string_buffers(labels.values),
            families.ts_ms,
            sample_offsets,
            samples,
            out,
        )
        return out[:size].tobytes()


def _untyped(families: Families) -> tuple[I64, U8]:
    count = len(families.values)
    openings = np.tile(np.array(_UNTYPED_OPENING, np.uint8), (count, 1))
    samples = np.hstack([openings, families.values.view(np.uint8).reshape(count, 8)])
    return np.arange(count + 1) * samples.shape[1], samples.ravel()


def _classic(families: Families) -> tuple[I64, U8]:
    buckets, scalars = families.classic_buckets(), histogram_scalars(families.histograms, families.ts_ms)
    offsets, out = _buffers(len(scalars), len(buckets.upper_bounds))
    bits = buckets.upper_bounds.view(np.int64), buckets.cumulative_counts.view(np.int64)
    _write_classic(scalars, buckets.offsets, *bits, offsets, out)
    return offsets, out[: offsets[-1]]


def _native(families: Families) -> tuple[I64, U8]:
    scalars = histogram_scalars(families.histograms, families.ts_ms)
    negative, positive = bucket_sides(families.histograms)
    offsets, out = _buffers(len(scalars), len(negative[1]) + len(positive[1]))
    is_empty = numpy_of(families.histograms.column("count"), np.float64) == 0
    _write_native(scalars, is_empty, *negative, *positive, offsets, out)
    return offsets, out[: offsets[-1]]


def _buffers(histograms: int, buckets: int) -> tuple[MutI64, MutU8]:
    most_bytes = MAX_HISTOGRAM_BYTES * histograms + MAX_BUCKET_BYTES * buckets
    return np.zeros(histograms + 1, np.int64), np.empty(most_bytes, np.uint8)


@kernel
def _write_families(
    metric_type: int,
    metric_codes: I32,
    metric_offsets: I32,
    metrics: U8,
    pair_offsets: I64,
    pairs: I32,
    name_offsets: I32,
    names: U8,
    value_offsets: I32,
    values: U8,
    ts_ms: I64,
    sample_offsets: I64,
    samples: U8,
    out: MutU8,
) -> int:
    at = family_start = 0
    for i in range(len(ts_ms)):
        if i == 0 or metric_codes[i] != metric_codes[i - 1]:
            family_start = at + LENGTH_BYTES
            at = put_text(out, family_start, 1, metric_offsets, metrics, metric_codes[i])
            at = put_integer(out, at, 3, metric_type)
        at = series_start = open_message(out, at, 4)
        own = pairs[pair_offsets[i] : pair_offsets[i + 1]]
        at = put_labels(out, at, own, name_offsets, names, value_offsets, values)
        at = put_bytes(out, at, samples, sample_offsets[i], sample_offsets[i + 1])
        at = put_integer(out, at, 6, ts_ms[i])
        fill_length(out, series_start, at)
        fill_length(out, family_start, at)
    return at


@kernel
def _write_classic(
    scalars: I64x2D, bucket_offsets: I64, bound_bits: I64, count_bits: I64, offsets: MutI64, out: MutU8
) -> None:
    for i in range(len(scalars)):
        start = open_message(out, offsets[i], 7)
        at = put_double(out, put_double(out, start, 4, scalars[i, 0]), 2, scalars[i, 1])
        for k in range(bucket_offsets[i], bucket_offsets[i + 1]):
            out[at], out[at + 1] = 3 << 3 | DELIMITED, 18
            at = put_double(out, put_double(out, at + 2, 4, count_bits[k]), 2, bound_bits[k])
        fill_length(out, start, at)
        offsets[i + 1] = at


@kernel
def _write_native(
    scalars: I64x2D,
    is_empty: Bools,
    negative_offsets: I32,
    negative_indexes: I32,
    negative_counts: I64,
    positive_offsets: I32,
    positive_indexes: I32,
    positive_counts: I64,
    offsets: MutI64,
    out: MutU8,
) -> None:
    for i in range(len(scalars)):
        at = histogram_start = open_message(out, offsets[i], 7)
        for column, field in enumerate((4, 2, 6, 8)):
            at = put_double(out, at, field, scalars[i, column])
        at = buckets_start = put_integer(out, at, 5, zigzag(scalars[i, 4]))
        # With a count of 0 it is read as an integer histogram, whose buckets would have another form.
        if not is_empty[i]:
            for field, rows, indexes, counts in (
                (9, negative_offsets, negative_indexes, negative_counts),
                (12, positive_offsets, positive_indexes, positive_counts),
            ):
                at = put_spans(out, at, field, indexes, rows[i], rows[i + 1])
                at = put_doubles(out, at, field + 2, counts, rows[i], rows[i + 1])
        if at == buckets_start:
            # An empty span is what tells it from a classic histogram.
            out[at], out[at + 1] = 12 << 3 | DELIMITED, 0
            at += 2
        fill_length(out, histogram_start, at)
        offsets[i + 1] = at
