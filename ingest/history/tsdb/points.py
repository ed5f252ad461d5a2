"""Samples, histograms and exemplars, each already written as its field of a remote-write 1.0 series."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, offsets_of
from promlake.common.jit import I64, I64x2D, MutBools, MutU8, helper, kernel
from promlake.common.protobuf_writing import (
    DELIMITED,
    FIXED_64,
    LENGTH_BYTES,
    VARINT,
    fill_length,
    put_64_bits,
    put_sample,
    put_varint,
    zigzag,
)
from promlake.common.words import as_int
from promlake.model.tables import STALE_BITS

from .binary import binaries_of, binary_buffers

EXEMPLAR_TAG, _HISTOGRAM_TAG = (field << 3 | DELIMITED for field in (3, 4))
CUSTOM_SCHEMA = -53
GAUGE_HINT = 3

# A kernel's row for a point: who it belongs to, its time, and where its field ends.
POINT_COLUMNS = 3

# A histogram is an array of integers, with doubles as their bits. It starts with these. Each of the last
# five is where a list starts, and the next where it ends. A span is an offset and a length.
IS_FLOAT, HINT, SCHEMA, THRESHOLD, COUNT, ZERO_COUNT, SUM = range(7)
POSITIVE_SPANS, NEGATIVE_SPANS, POSITIVE_BUCKETS, NEGATIVE_BUCKETS, BOUNDS = range(7, 17, 2)
FIRST_LIST = 17
HISTOGRAM_NUMBERS = 1 << 17


class Points(NamedTuple):
    series: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    fields: pa.LargeBinaryArray

    @classmethod
    def of_rows(cls, rows: NDArray[np.int64], out: NDArray[np.uint8]) -> Self:
        offsets = np.append(0, rows[:, 2])
        return cls(rows[:, 0].copy(), rows[:, 1].copy(), binaries_of(offsets, out[: offsets[-1]].copy()))

    @classmethod
    def joined(cls, parts: Sequence["Points"]) -> Self:
        series, times, fields = zip(*parts, strict=True)
        return cls(np.concatenate(series), np.concatenate(times), pa.concat_arrays(fields))

    def take(self, rows: NDArray[Any]) -> "Points":
        return Points(self.series[rows], self.ts_ms[rows], self.fields.take(arrow_of(rows)))

    def where(self, wanted: NDArray[np.bool_]) -> "Points":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def sorted_by(self, keys: NDArray[Any]) -> "Points":
        """Equal ones keep their order."""
        return self if (keys[1:] >= keys[:-1]).all() else self.take(np.argsort(keys, kind="stable"))

    def are_exemplars(self) -> NDArray[np.bool_]:
        offsets, data = binary_buffers(self.fields)
        return data[offsets[:-1]] == EXEMPLAR_TAG


def series_table(keys: pa.LargeBinaryArray, points: Points) -> pa.Table:
    """A row for each key, with lists of its points, which are numbered by their key's position."""
    points = points.sorted_by(points.series)
    offsets = arrow_of(offsets_of(np.bincount(points.series, minlength=len(keys))))
    lists = (pa.LargeListArray.from_arrays(offsets, one) for one in (arrow_of(points.ts_ms), points.fields))
    return pa.Table.from_arrays([keys, *lists], ["key", "ts_ms", "fields"])


class Tombstones:
    """Made from rows of a series and the first and last time that is deleted."""

    def __init__(self, rows: NDArray[np.int64]) -> None:
        self._rows = rows[np.argsort(rows[:, 0])]
        self._series = self._rows[:, 0].copy()

    def spare(self, series: NDArray[np.int64], ts_ms: NDArray[np.int64]) -> NDArray[np.bool_]:
        is_spared = np.ones(len(series), np.bool_)
        if len(self._rows):
            _clear_deleted(self._rows, self._series.searchsorted(series), series, ts_ms, is_spared)
        return is_spared


@kernel
def _clear_deleted(tombstones: I64x2D, firsts: I64, series: I64, ts_ms: I64, is_spared: MutBools) -> None:
    for i in range(len(series)):
        row = firsts[i]
        while row < len(tombstones) and tombstones[row, 0] == series[i]:
            if tombstones[row, 1] <= ts_ms[i] <= tombstones[row, 2]:
                is_spared[i] = False
            row += 1


@helper
def put_number(out: MutU8, at: int, tag: int, number: int) -> int:
    out[at] = tag
    return put_64_bits(out, at + 1, number) if tag & 7 == FIXED_64 else put_varint(out, at + 1, number)


@helper
def put_histogram(out: MutU8, at: int, ts_ms: int, histogram: I64) -> int:
    """-1 if there is no room. Whether a counter was reset is left for queries to see, as in Prometheus."""
    if at + 128 + 13 * max(histogram[BOUNDS + 1], histogram[NEGATIVE_BUCKETS + 1]) > len(out):
        return -1
    if histogram[SUM] == STALE_BITS:
        return put_sample(out, at, ts_ms, histogram[SUM])
    is_float = histogram[IS_FLOAT]
    out[at] = _HISTOGRAM_TAG
    at = start = at + 1 + LENGTH_BYTES
    for tag, number in (
        ((1 + is_float) << 3 | is_float, histogram[COUNT]),
        (as_int(3 << 3 | FIXED_64), histogram[SUM]),
        (as_int(4 << 3 | VARINT), zigzag(histogram[SCHEMA])),
        (as_int(5 << 3 | FIXED_64), histogram[THRESHOLD]),
        ((6 + is_float) << 3 | is_float, histogram[ZERO_COUNT]),
        (as_int(14 << 3 | VARINT), histogram[HINT] * (histogram[HINT] == GAUGE_HINT)),
        (as_int(15 << 3 | VARINT), ts_ms),
    ):
        at = put_number(out, at, tag, number)
    for spans, field in ((POSITIVE_SPANS, 11), (NEGATIVE_SPANS, 8)):
        for k in range(histogram[spans], histogram[spans + 1], 2):
            end = put_number(out, at + 2, as_int(1 << 3 | VARINT), zigzag(histogram[k]))
            end = put_number(out, end, as_int(2 << 3 | VARINT), histogram[k + 1])
            out[at], out[at + 1] = field << 3 | DELIMITED, end - at - 2
            at = end
    for numbers, field in ((POSITIVE_BUCKETS, 12), (NEGATIVE_BUCKETS, 9), (BOUNDS, 16)):
        if histogram[numbers] < histogram[numbers + 1]:
            tag = (field if numbers == BOUNDS else field + is_float) << 3 | DELIMITED
            at = first = put_varint(out, at, tag) + LENGTH_BYTES
            for k in range(histogram[numbers], histogram[numbers + 1]):
                if is_float or numbers == BOUNDS:
                    at = put_64_bits(out, at, histogram[k])
                else:
                    at = put_varint(out, at, zigzag(histogram[k]))
            fill_length(out, first, at)
    fill_length(out, start, at)
    return at
