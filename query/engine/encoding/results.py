"""Results as the JSON of Prometheus's HTTP API, in pieces of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import orjson
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of, string_buffers
from promlake.common.jit import F64, I64, U8, Bools, MutU8, brief_kernel, helper
from promlake.common.numbers import format_number
from promlake.common.words import PADDING_BYTES, borrowed, copy_bytes, put_word
from promlake.model.labels import LabelTable
from promlake.query.engine.histograms.table import Histograms
from promlake.query.engine.kernels.integers import signed, unsigned
from promlake.query.engine.result import QueryResult
from promlake.query.promql.functions import ValueType

from .digits import LONGEST_VALUE, LOWEST_PLAIN, LOWEST_SCIENTIFIC, respell, shortest_digits, write_time
from .histograms import histogram_strings
from .labels import json_batches
from .texts import Texts, bytes_of, room_for

_LABEL_BYTES_PER_CHUNK = 1 << 19
_POINTS_PER_CHUNK = 1 << 14
_COMMA = ord(",")
_BEFORE_TIME, _BEFORE_VALUE, _AFTER_VALUE = np.frombuffer(b',[,""]', np.uint16).astype(np.uint64)

# Flags for a point. A series' histograms start a list of their own, after its floats.
_HISTOGRAM, _STARTS_SERIES, _STARTS_LIST, _ENDS_SERIES = 1, 2, 4, 8
_MOST_POINT_BYTES = LONGEST_VALUE + 64  # With its time and punctuation.
_NO_FLAGS, _NO_TEXTS = np.empty(0, np.bool_), Texts.blank(np.zeros(1, np.int64))


def _punctuation(is_matrix: bool) -> Texts:
    """For each combination of flags: what comes before the labels, the time and the value, and after that."""
    pieces = []
    for flags in range(16):
        key, quote = ("histogram", "") if flags & _HISTOGRAM else ("value", '"')
        opening = f',"{key}s":[[' if is_matrix else f',"{key}":['
        if not flags & _STARTS_SERIES:
            opening = "]" + opening if flags & _STARTS_LIST else ",["
        closing = ("]]}" if is_matrix else "]}") if flags & _ENDS_SERIES else "]"
        pieces += [',{"metric":' if flags & _STARTS_SERIES else "", opening, "," + quote, quote + closing]
    return Texts(
        offsets_of(np.array([len(piece) for piece in pieces])),
        bytes_of("".join(pieces).encode() + bytes(PADDING_BYTES)),
    )


_PUNCTUATION = {ValueType.MATRIX: _punctuation(True), ValueType.VECTOR: _punctuation(False)}


def result_chunks(result: QueryResult) -> Iterator[bytes]:
    """The value of `data.result`. Several threads may encode one result at once."""
    if result.kind in _PUNCTUATION:
        return _as_array(_series_chunks(result))
    text = result.text if result.kind is ValueType.STRING else format_number(result.values[0])
    return iter([b"[%s,%s]" % (format_number(result.ts_ms[0] / 1000).encode(), orjson.dumps(text))])


def label_set_chunks(labels: LabelTable) -> Iterator[bytes]:
    """A JSON array of objects, in the table's order."""
    batches = json_batches(labels, _LABEL_BYTES_PER_CHUNK)
    return _as_array(np.insert(texts.content, texts.offsets[:-1], _COMMA) for _, texts in batches)


def _as_array(chunks: Iterator[NDArray[np.uint8]]) -> Iterator[bytes]:
    """The chunks have a comma before every element. A small array comes in one piece."""
    previous = next(chunks, None)
    if previous is None:
        yield b"[]"
        return
    previous[0] = ord("[")
    for chunk in chunks:
        yield previous.tobytes()
        previous = chunk
    yield previous.tobytes() + b"]"


def _series_chunks(result: QueryResult) -> Iterator[NDArray[np.uint8]]:
    points_per_chunk, is_histogram, table = _POINTS_PER_CHUNK, _NO_FLAGS, result.histograms
    if not result.labels.size:
        return
    if table is not None:
        points_per_chunk //= min(1 + int(np.diff(table.offsets).max(initial=0)), points_per_chunk)
        result = _floats_first(result)
        is_histogram = result.is_histogram
    for first_row, labels in json_batches(result.labels, _LABEL_BYTES_PER_CHUNK):
        offsets = result.offsets[first_row : first_row + len(labels.offsets)]
        last = offsets.item(-1)
        for first in range(offsets.item(0), last, points_per_chunk):
            end = min(first + points_per_chunk, last)
            yield _chunk(result, is_histogram, labels, offsets, slice(first, end))


def _chunk(
    result: QueryResult,
    is_histogram: NDArray[np.bool_],
    labels: Texts,
    offsets: NDArray[np.int64],
    some: slice,
) -> NDArray[np.uint8]:
    """Some of the points of the series that have these labels and offsets."""
    ts_ms, cells = np.ascontiguousarray(result.ts_ms[some]), np.ascontiguousarray(result.values[some])
    table = result.histograms
    histograms = _NO_TEXTS if table is None else _histogram_texts(table.of_cells(cells))
    out = room_for(len(labels.data) + len(histograms.data) + _MOST_POINT_BYTES * len(cells))
    digits, texts = shortest_digits(cells), (*_PUNCTUATION[result.kind], *labels, *histograms)
    return out[: _write_points(offsets, some.start, ts_ms, cells, digits, is_histogram, *texts, out)]


def _floats_first(result: QueryResult) -> QueryResult:
    """A series lists its floats and then its histograms."""
    rows = np.repeat(np.arange(len(result)), np.diff(result.offsets))
    order = np.argsort(2 * rows + result.is_histogram, kind="stable")
    return replace(result, ts_ms=result.ts_ms[order], values=result.values[order])


def _histogram_texts(table: Histograms) -> Texts:
    offsets, data = string_buffers(histogram_strings(table))
    texts = Texts.blank(offsets.astype(np.int64))
    texts.content[:] = data[: offsets[-1]]
    return texts


@helper
def _append(offsets: I64, data: U8, number: int, out: MutU8, at: int) -> int:
    size = offsets[unsigned(number + 1)] - offsets[unsigned(number)]
    copy_bytes(data, offsets[unsigned(number)], size, out, at)
    return at + size


@brief_kernel
def _write_points(
    offsets: I64,
    first: int,
    ts_ms: I64,
    values: F64,
    digits: U8,
    is_histogram: Bools,
    mark_offsets: I64,
    marks: U8,
    label_offsets: I64,
    labels: U8,
    histogram_offsets: I64,
    histograms: U8,
    out: MutU8,
) -> int:
    """Some points from `first` on, of the series that have these `offsets` and labels. Returns the size.

    `is_histogram` is for all of the result's points, or else empty.
    """
    mark_offsets, marks, digits, out = (
        borrowed(mark_offsets),
        borrowed(marks),
        borrowed(digits),
        borrowed(out),
    )
    at = row = histogram = signed(0)
    start, lowest_plain, lowest_scientific = signed(1), signed(LOWEST_PLAIN), signed(LOWEST_SCIENTIFIC)
    for i in range(len(values)):
        point = first + i
        # Most are floats in the middle of a series, whose punctuation needs no looking up.
        if (
            not len(is_histogram)
            and offsets[unsigned(row)] < point
            and point + 1 < offsets[unsigned(row + 1)]
        ):
            put_word(out, at, _BEFORE_TIME)
            at = write_time(ts_ms[i], out, at + 2)
            put_word(out, at, _BEFORE_VALUE)
            start, at = respell(values[i], digits, start, lowest_plain, lowest_scientific, out, at + 2)
            put_word(out, at, _AFTER_VALUE)
            at += 2
            continue
        while offsets[unsigned(row + 1)] <= point:
            row += 1
        flags = _STARTS_SERIES * (point == offsets[unsigned(row)])
        flags |= _ENDS_SERIES * (point + 1 == offsets[unsigned(row + 1)])
        if len(is_histogram) and is_histogram[point]:
            flags |= _HISTOGRAM if is_histogram[point - 1] else _HISTOGRAM | _STARTS_LIST
        if flags & _STARTS_SERIES:
            at = _append(mark_offsets, marks, 4 * flags, out, at)
            at = _append(label_offsets, labels, row, out, at)
        at = write_time(ts_ms[i], out, _append(mark_offsets, marks, 4 * flags + 1, out, at))
        at = _append(mark_offsets, marks, 4 * flags + 2, out, at)
        start, end = respell(values[i], digits, start, lowest_plain, lowest_scientific, out, at)
        if flags & _HISTOGRAM:  # In place of its NaN.
            end = _append(histogram_offsets, histograms, histogram, out, at)
            histogram += 1
        at = _append(mark_offsets, marks, 4 * flags + 3, out, end)
    return at
