"""Series as the `timeseries` entries of a remote-read result, in protobuf.

Each kernel writes into a buffer that its caller has sized for the worst case.
"""

import numpy as np

from promlake.common.arrays import string_buffers
from promlake.common.jit import I32, I64, U8, I64x2D, MutI64, MutU8, kernel
from promlake.common.protobuf_writing import (
    MAX_BUCKET_BYTES,
    MAX_HISTOGRAM_BYTES,
    MAX_MESSAGE_OPENING_BYTES,
    MAX_SAMPLE_BYTES,
    bucket_sides,
    fill_length,
    flat_lists,
    histogram_scalars,
    open_message,
    put_bytes,
    put_double,
    put_doubles,
    put_integer,
    put_labels,
    put_sample,
    put_spans,
    zigzag,
)
from promlake.model.labels import LabelRows
from promlake.model.rows import Rows, Samples


def most_label_bytes(labels: LabelRows) -> int:
    pair_bytes = np.diff(string_buffers(labels.names)[0]) + np.diff(string_buffers(labels.values)[0])
    return int((pair_bytes + 3 * MAX_MESSAGE_OPENING_BYTES)[labels.pairs].sum(dtype=np.int64))


def label_buffers(labels: LabelRows) -> tuple[I64, I32, I32, U8, I32, U8]:
    return labels.offsets, labels.pairs, *string_buffers(labels.names), *string_buffers(labels.values)


def encode_series(labels: LabelRows, samples: Samples, histograms: Rows | None) -> memoryview:
    """Series without points are left out."""
    if histograms is None or len(histograms.ts_ms) == 0:
        histogram_offsets, encoded_histograms = np.zeros(len(labels) + 1, np.int64), np.empty(0, np.uint8)
    else:
        row_offsets, encoded_histograms = _encoded_histograms(histograms)
        histogram_offsets = row_offsets[histograms.offsets]
    most_bytes = (
        most_label_bytes(labels)
        + MAX_MESSAGE_OPENING_BYTES * len(labels)
        + MAX_SAMPLE_BYTES * len(samples.ts_ms)
        + len(encoded_histograms)
    )
    out = np.empty(most_bytes, np.uint8)
    size = _write_series(
        *label_buffers(labels),
        *(samples.offsets, samples.ts_ms, samples.values.view(np.int64)),
        *(histogram_offsets, encoded_histograms, out),
    )
    return out[:size].data


def _encoded_histograms(histograms: Rows) -> tuple[I64, U8]:
    """All go as float histograms, which is how they are stored."""
    payload = histograms.payload
    scalars, sides = histogram_scalars(payload, histograms.ts_ms), bucket_sides(payload)
    custom = flat_lists(payload.column("custom_values"), np.int64)
    buckets = len(sides[0][1]) + len(sides[1][1]) + len(custom[1])
    out = np.empty(MAX_HISTOGRAM_BYTES * len(scalars) + MAX_BUCKET_BYTES * buckets, np.uint8)
    offsets = np.zeros(len(scalars) + 1, np.int64)
    _write_histograms(scalars, *sides[0], *sides[1], *custom, offsets, out)
    return offsets, out[: offsets[-1]]


@kernel
def _write_series(
    pair_offsets: I64,
    pairs: I32,
    name_offsets: I32,
    names: U8,
    value_offsets: I32,
    values: U8,
    sample_offsets: I64,
    ts_ms: I64,
    value_bits: I64,
    histogram_offsets: I64,
    histograms: U8,
    out: MutU8,
) -> int:
    at = 0
    for i in range(len(pair_offsets) - 1):
        if sample_offsets[i] == sample_offsets[i + 1] and histogram_offsets[i] == histogram_offsets[i + 1]:
            continue
        series_start, own = open_message(out, at, 1), pairs[pair_offsets[i] : pair_offsets[i + 1]]
        at = put_labels(out, series_start, own, name_offsets, names, value_offsets, values)
        for k in range(sample_offsets[i], sample_offsets[i + 1]):
            at = put_sample(out, at, ts_ms[k], value_bits[k])
        at = put_bytes(out, at, histograms, histogram_offsets[i], histogram_offsets[i + 1])
        fill_length(out, series_start, at)
    return at


@kernel
def _write_histograms(
    scalars: I64x2D,
    negative_offsets: I32,
    negative_indexes: I32,
    negative_counts: I64,
    positive_offsets: I32,
    positive_indexes: I32,
    positive_counts: I64,
    custom_offsets: I32,
    custom_values: I64,
    offsets: MutI64,
    out: MutU8,
) -> None:
    for i in range(len(scalars)):
        at = histogram_start = open_message(out, offsets[i], 4)
        for column, field in enumerate((2, 3, 5, 7)):
            at = put_double(out, at, field, scalars[i, column])
        for field, number in ((4, zigzag(scalars[i, 4])), (14, scalars[i, 5]), (15, scalars[i, 6])):
            at = put_integer(out, at, field, number)
        for field, rows, indexes, counts in (
            (8, negative_offsets, negative_indexes, negative_counts),
            (11, positive_offsets, positive_indexes, positive_counts),
        ):
            start, end = rows[i], rows[i + 1]
            at = put_spans(out, at, field, indexes, start, end)
            at = put_doubles(out, at, field + 2, counts, start, end)
        start, end = custom_offsets[i], custom_offsets[i + 1]
        at = put_doubles(out, at, 16, custom_values, start, end)
        fill_length(out, histogram_start, at)
        offsets[i + 1] = at
