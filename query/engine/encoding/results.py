"""Results as the JSON of Prometheus's HTTP API, in pieces of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import orjson
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of, string_buffers
from promlake.common.jit import I8, I64, U8, MutI8, MutU8, helper, kernel
from promlake.common.numbers import format_number
from promlake.common.words import PADDING_BYTES, copy_bytes
from promlake.model.labels import LabelTable
from promlake.query.engine.cells import holds_histogram
from promlake.query.engine.histograms.table import Histograms
from promlake.query.engine.kernels.integers import signed, unsigned
from promlake.query.engine.labelsets import group_keys
from promlake.query.engine.result import QueryResult
from promlake.query.promql.functions import ValueType

from .digits import time_texts, value_texts
from .histograms import histogram_strings
from .labels import LabelWriter
from .texts import Texts, bytes_of, room_for

_LABEL_BYTES_PER_CHUNK = 1 << 19
_POINTS_PER_CHUNK = 1 << 14
_COMMA = ord(",")

# Flags for a point. A series' histograms start a list of their own, after its floats.
_HISTOGRAM, _STARTS_SERIES, _STARTS_LIST, _ENDS_SERIES = 1, 2, 4, 8
_MOST_BESIDE_A_VALUE = 64  # Bytes of time and punctuation.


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
    batches = LabelWriter(labels).batches(_LABEL_BYTES_PER_CHUNK)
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
    if not len(result):
        return
    points_per_chunk = _POINTS_PER_CHUNK
    if result.histograms is not None:
        points_per_chunk //= min(1 + int(np.diff(result.histograms.offsets).max(initial=0)), points_per_chunk)
        result = _floats_first(result)
    for first_row, labels in LabelWriter(result.labels).batches(_LABEL_BYTES_PER_CHUNK):
        offsets = result.offsets[first_row : first_row + len(labels.offsets)]
        end = int(offsets[-1])
        for first in range(offsets[0], end, points_per_chunk):
            yield _chunk(result, labels, offsets, first, min(first + points_per_chunk, end))


def _chunk(
    result: QueryResult, labels: Texts, offsets: NDArray[np.int64], first: int, end: int
) -> NDArray[np.uint8]:
    """The points `first:end`, which belong to some of the series that have these labels and offsets."""
    cells, ts_ms, flags = result.values[first:end], result.ts_ms[first:end], np.zeros(end - first, np.int8)
    low, high = _mark_series(offsets, first, flags)
    if result.histograms is None:
        values = value_texts(cells)
    else:
        is_histogram = holds_histogram(cells)
        follows_float = ~np.append(holds_histogram(result.values[first - 1]), is_histogram[:-1])
        flags[is_histogram] |= _HISTOGRAM
        flags[is_histogram & follows_float] |= _STARTS_LIST
        values = _mixed_texts(cells, is_histogram, result.histograms)
    distinct = group_keys(ts_ms)
    times, label_offsets = time_texts(ts_ms[distinct.firsts]), labels.offsets[low : high + 1]
    out = room_for(
        values.offsets[-1] + label_offsets[-1] - label_offsets[0] + _MOST_BESIDE_A_VALUE * len(flags)
    )
    size = _write_points(
        flags, *_PUNCTUATION[result.kind], label_offsets, labels.data, distinct.ids, *times, *values, out
    )
    return out[:size]


def _floats_first(result: QueryResult) -> QueryResult:
    """A series lists its floats and then its histograms."""
    rows = np.repeat(np.arange(len(result)), np.diff(result.offsets))
    order = np.argsort(2 * rows + result.is_histogram, kind="stable")
    return replace(result, ts_ms=result.ts_ms[order], values=result.values[order])


def _mixed_texts(cells: NDArray[np.float64], is_histogram: NDArray[np.bool_], table: Histograms) -> Texts:
    floats = value_texts(cells[~is_histogram])
    offsets, data = string_buffers(histogram_strings(table.of_cells(cells)))
    lengths = np.empty(len(cells), np.int64)
    lengths[~is_histogram], lengths[is_histogram] = np.diff(floats.offsets), np.diff(offsets)
    texts, is_histogram_byte = Texts.blank(offsets_of(lengths)), np.repeat(is_histogram, lengths)
    texts.content[~is_histogram_byte] = floats.content
    texts.content[is_histogram_byte] = data[: offsets[-1]]
    return texts


@kernel
def _mark_series(offsets: I64, first: int, flags: MutI8) -> tuple[int, int]:
    """Flag the ends of series among the points from `first` on. Returns the range of those that start."""
    low = high = 0
    for row in range(len(offsets)):
        at = offsets[row] - first
        low, high = low + (at < 0), high + (at < len(flags))
        if 0 <= at < len(flags):
            flags[at] |= _STARTS_SERIES
        if 0 < at <= len(flags):
            flags[at - 1] |= _ENDS_SERIES
    return low, high


@helper
def _append(offsets: I64, data: U8, number: int, out: MutU8, at: int) -> int:
    size = offsets[unsigned(number + 1)] - offsets[unsigned(number)]
    copy_bytes(data, offsets[unsigned(number)], size, out, at)
    return at + size


@kernel
def _write_points(
    flags: I8,
    mark_offsets: I64,
    marks: U8,
    label_offsets: I64,
    labels: U8,
    time_numbers: I64,
    time_offsets: I64,
    times: U8,
    value_offsets: I64,
    values: U8,
    out: MutU8,
) -> int:
    at = row = signed(0)
    for i in range(len(flags)):
        mark = 4 * flags[i]
        if flags[i] & _STARTS_SERIES:
            at = _append(mark_offsets, marks, mark, out, at)
            at = _append(label_offsets, labels, row, out, at)
            row += 1
        at = _append(mark_offsets, marks, mark + 1, out, at)
        at = _append(time_offsets, times, time_numbers[i], out, at)
        at = _append(mark_offsets, marks, mark + 2, out, at)
        at = _append(value_offsets, values, i, out, at)
        at = _append(mark_offsets, marks, mark + 3, out, at)
    return at
