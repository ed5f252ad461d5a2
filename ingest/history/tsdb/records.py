"""The records of Prometheus's write-ahead logs. One that is malformed is left out whole."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.common.jit import I64, U8, MutI64, MutI64x2D, MutU8, helper, kernel
from promlake.common.protobuf_writing import (
    DELIMITED,
    FIXED_64,
    LENGTH_BYTES,
    VARINT,
    fill_length,
    put_bytes,
    put_sample,
    put_varint,
)
from promlake.common.words import as_int, borrowed, word_at
from promlake.ingest.wire import read_varint

from .binary import ReportDamage, big_endian, binaries_of, read_signed, read_text
from .keys import put_key_part
from .log import Records
from .points import (
    BOUNDS,
    COUNT,
    CUSTOM_SCHEMA,
    EXEMPLAR_TAG,
    FIRST_LIST,
    HINT,
    HISTOGRAM_NUMBERS,
    IS_FLOAT,
    NEGATIVE_SPANS,
    POINT_COLUMNS,
    POSITIVE_SPANS,
    SCHEMA,
    SUM,
    THRESHOLD,
    ZERO_COUNT,
    Points,
    put_histogram,
    put_number,
)

SERIES, _SAMPLES, TOMBSTONES, _EXEMPLARS, _CHUNK_MARKERS, METADATA = range(1, 7)
_HISTOGRAMS, _FLOAT_HISTOGRAMS, _CUSTOM_HISTOGRAMS, _CUSTOM_FLOAT_HISTOGRAMS = range(7, 11)
POINT_TYPES = frozenset({_SAMPLES, _EXEMPLARS, *range(_HISTOGRAMS, _CUSTOM_FLOAT_HISTOGRAMS + 1)})
UNKNOWN_TYPES = frozenset({0, *range(_CUSTOM_FLOAT_HISTOGRAMS + 1, 256)})

_HELP_WORD, _UNIT_WORD = (int.from_bytes(b"\x04" + name, "little") for name in (b"HELP", b"UNIT"))
# No entry of a record grows more than this when it is written as protobuf.
_GROWTH = 16


class Descriptions(NamedTuple):
    """For each entry of metadata: a series' reference, a type, and the start and end of the help and unit."""

    rows: NDArray[np.int64]
    data: NDArray[np.uint8]


def series_in(records: Records, report: ReportDamage) -> pa.Table:
    """Each one's key and reference."""
    rows, out = _entries(records, SERIES, report)
    keys = binaries_of(np.append(0, rows[:, 2]), out)
    return pa.Table.from_arrays([keys, arrow_of(rows[:, 0])], ["key", "ref"])


def tombstones_in(records: Records, report: ReportDamage) -> NDArray[np.int64]:
    """Rows of a reference and the first and last time that is deleted."""
    return _entries(records, TOMBSTONES, report)[0][:, :3].copy()


def descriptions_in(records: Records, report: ReportDamage) -> Descriptions:
    return Descriptions(_entries(records, METADATA, report)[0], records.data)


def points_in(records: Records, report: ReportDamage) -> Points:
    """In the order in which they were logged, with references in place of series."""
    rows = np.zeros((len(records.data) // 10 + 2, POINT_COLUMNS), np.int64)
    out, histogram = (
        np.empty(_GROWTH * len(records.data) + 512, np.uint8),
        np.empty(HISTOGRAM_NUMBERS, np.int64),
    )
    count, is_malformed = _read_points(records.data, records.offsets, histogram, rows, out)
    if is_malformed:
        report(f"{records.segment}: some records are malformed")
    return Points.of_rows(rows[1 : count + 1], out)


def _entries(
    records: Records, kind: int, report: ReportDamage
) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    rows, out = np.zeros((len(records.data) // 3 + 2, 6), np.int64), np.empty(len(records.data), np.uint8)
    count, is_malformed = _read_entries(records.data, records.offsets, kind, rows, out)
    if is_malformed:
        report(f"{records.segment}: some records are malformed")
    return rows[1 : count + 1], out


@kernel
def _read_entries(data: U8, offsets: I64, kind: int, rows: MutI64x2D, out: MutU8) -> tuple[int, bool]:
    """The series, tombstones or metadata, from row 1."""
    data, out = borrowed(data), borrowed(out)
    count, is_malformed = 0, False
    for record in range(len(offsets) - 1):
        position, end, row = offsets[record] + 1, offsets[record + 1], count
        if data[position - 1] != kind:
            continue
        while position < end:
            row += 1
            if kind == METADATA:
                position = _read_description(data, position, end, rows[row])
                continue
            rows[row, 0] = big_endian(data, position)
            if kind == TOMBSTONES:
                rows[row, 1], position = read_signed(data, position + 8, end)
                rows[row, 2], position = read_signed(data, position, end)
                continue
            labels, position = read_varint(data, position + 8, end)
            rows[row, 2] = rows[row - 1, 2]
            for _ in range(2 * min(labels, end) if labels >= 0 else 2 * end):
                start, position = read_text(data, position, end)
                if position > end:
                    break
                rows[row, 2] = put_key_part(out, rows[row, 2], data, start, position)
        is_malformed |= position > end
        count = count if position > end else row
    return count, is_malformed


@helper
def _read_description(data: U8, position: int, end: int, row: MutI64) -> int:
    row[0], position = read_varint(data, position, end)
    row[1], row[2], row[3], row[4], row[5] = data[position], 0, 0, 0, 0
    fields, position = read_varint(data, position + 1, end)
    while fields and position <= end:
        name = as_int(word_at(data, position)) & 0xFFFFFFFFFF
        start, position = read_text(data, read_text(data, position, end)[1], end)
        if name == _HELP_WORD:
            row[2], row[3] = start, position
        elif name == _UNIT_WORD:
            row[4], row[5] = start, position
        fields -= 1
    return position


@kernel
def _read_points(data: U8, offsets: I64, histogram: MutI64, rows: MutI64x2D, out: MutU8) -> tuple[int, bool]:
    """From row 1, so that each has a row before it which says where its field starts."""
    data, histogram, out = borrowed(data), borrowed(histogram), borrowed(out)
    count, is_malformed = 0, False
    for record in range(len(offsets) - 1):
        position, end, row = offsets[record] + 1, offsets[record + 1], count
        kind = data[position - 1]
        if position == end or not (
            kind in (_SAMPLES, _EXEMPLARS) or _HISTOGRAMS <= kind <= _CUSTOM_FLOAT_HISTOGRAMS
        ):
            continue
        first_ref, first_ms = big_endian(data, position), big_endian(data, position + 8)
        position += 16
        while position < end:
            ref, position = read_signed(data, position, end)
            ts_ms, position = read_signed(data, position, end)
            ts_ms, at = ts_ms + first_ms, rows[row, 2]
            if kind == _SAMPLES:
                at, position = put_sample(out, at, ts_ms, big_endian(data, position)), position + 8
            elif kind == _EXEMPLARS:
                at, position = _copy_exemplar(data, position, end, ts_ms, out, at)
            else:
                histogram[IS_FLOAT] = kind in (_FLOAT_HISTOGRAMS, _CUSTOM_FLOAT_HISTOGRAMS)
                position = _read_histogram(data, position, end, histogram)
                if position <= end:
                    at = put_histogram(out, at, ts_ms, histogram)
            row += 1
            rows[row, 0], rows[row, 1], rows[row, 2] = first_ref + ref, ts_ms, at
        is_malformed |= position > end
        count = count if position > end else row
    return count, is_malformed


@helper
def _copy_exemplar(data: U8, position: int, end: int, ts_ms: int, out: MutU8, at: int) -> tuple[int, int]:
    out[at] = EXEMPLAR_TAG
    first = at + 1 + LENGTH_BYTES
    at = put_number(out, first, as_int(2 << 3 | FIXED_64), big_endian(data, position))
    at = put_number(out, at, as_int(3 << 3 | VARINT), ts_ms)
    labels, position = read_varint(data, position + 8, end)
    while labels and position <= end:
        out[at] = 1 << 3 | DELIMITED
        at = label = at + 1 + LENGTH_BYTES
        for field in range(1, 3):
            start, position = read_text(data, position, end)
            if position <= end:
                out[at] = field << 3 | DELIMITED
                at = put_bytes(out, put_varint(out, at + 1, position - start), data, start, position)
        fill_length(out, label, at)
        labels -= 1
    fill_length(out, first, at)
    return at, position


@helper
def _read_histogram(data: U8, position: int, end: int, histogram: MutI64) -> int:
    is_float = histogram[IS_FLOAT]
    histogram[HINT] = data[position]
    histogram[SCHEMA], position = read_signed(data, position + 1, end)
    for k in (THRESHOLD, ZERO_COUNT, COUNT, SUM):
        if is_float or k in (THRESHOLD, SUM):
            histogram[k], position = big_endian(data, position), position + 8
        else:
            histogram[k], position = read_varint(data, position, end)
    used = FIRST_LIST
    for numbers in range(POSITIVE_SPANS, BOUNDS + 1, 2):
        size = 0
        if numbers != BOUNDS or histogram[SCHEMA] == CUSTOM_SCHEMA:
            size, position = read_varint(data, position, end)
        if not 0 <= size <= min(end - position, (len(histogram) - used) // 2):
            return end + 1
        histogram[numbers] = used
        for _ in range(size):
            if numbers > NEGATIVE_SPANS and (is_float or numbers == BOUNDS):
                histogram[used], position = big_endian(data, position), position + 8
            else:
                histogram[used], position = read_signed(data, position, end)
            used += 1
            if numbers <= NEGATIVE_SPANS:
                histogram[used], position = read_varint(data, position, end)
                used += 1
        histogram[numbers + 1] = used
    return position
