"""Packs series into small blocks that can be checked and read alone. No block outlives its process.

A block has a checksum, its size and its first id, each a word, and then series of one metric by rising id.
A series has its id's distance from the last one, its number of samples, their size in bytes, and the samples.
A sample starts with a byte that says which bytes of its value changed, and whether its interval did.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.errors import DamagedFileError
from promlake.common.jit import (
    I32,
    I64,
    U8,
    I64x2D,
    MutI64,
    MutI64x2D,
    MutU8,
    brief_kernel,
    helper,
    kernel,
)
from promlake.common.protobuf_writing import put_varint, zigzag
from promlake.common.words import PADDING_BYTES, as_int, borrowed, leading_word, put_word, word_at
from promlake.model.keys import Keys
from promlake.model.rows import ROW_BYTES, Assembled, Piece, few_rows, first_at_least

# The memory that lists the blocks is 16 bytes for each.
BLOCK_BYTES = 8192

_SIZE, _FIRST_ID, _HEADER_BYTES = 8, 16, 24
# Times lie within an hour, so the change of an interval takes at most four bytes.
_MOST_SAMPLE_BYTES, _MOST_SERIES_BYTES = 13, _HEADER_BYTES + 8 + 4 + 4
_SAMPLES_WITH_SHORT_SIZE = 255 // _MOST_SAMPLE_BYTES
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Blocks(NamedTuple):
    """Block `i` starts with the series numbered `first_series[i]`, and ends at `ends[i]` of `content`."""

    content: NDArray[np.uint8]
    first_series: NDArray[np.int64]
    ends: NDArray[np.int64]


def pack(keys: Keys, rows: Assembled, hour_ms: int) -> Blocks:
    """The rows lie in the hour that starts then."""
    most_bytes = _MOST_SERIES_BYTES * len(keys) + _MOST_SAMPLE_BYTES * len(rows.ts_ms) + PADDING_BYTES
    content, listed = np.empty(most_bytes, np.uint8), np.empty((2, len(keys)), np.int64)
    codes, ids = np.ascontiguousarray(keys.metrics.codes, np.int32), np.ascontiguousarray(keys.ids)
    count = _pack(codes, ids, rows.offsets, rows.ts_ms, rows.cells, hour_ms, BLOCK_BYTES, content, *listed)
    return Blocks(content[: listed[1, count - 1]], listed[0, :count], listed[1, :count])


def unpack(
    content: NDArray[np.uint8],
    sources: NDArray[np.int64],
    ids: NDArray[np.int64],
    span_ms: tuple[int, int],
    head: Piece | None,
) -> Assembled | None:
    """The rows of the rising ids in the order of the blocks, and then of the head. None if they are many.

    Each source is the end of its blocks in the padded content, and the start of their hour.
    """
    found = np.zeros((len(ids), 2 * len(sources)), np.int64)
    if (count := _find_series(content, sources, ids, found)) < 0:
        raise DamagedFileError("a hot copy fails its checksum")
    latest = (ids[:0],) * 4 if head is None else head[1:5]
    if (count := count + len(latest[2])) > few_rows():
        return None
    with work.holding(ROW_BYTES * count):
        offsets, rows = np.zeros(len(ids) + 1, np.int64), np.empty((2, count), np.int64)
        kept = _unpack(content, sources, found, *span_ms, *latest, offsets, rows[0], rows[1])
        rows = rows[:, :kept] if 2 * kept >= count else rows[:, :kept].copy()  # A view keeps them all.
    return Assembled(offsets, rows[0], rows[1], None)


@helper
def _mixed(state: np.uint64, word: np.uint64) -> np.uint64:
    """It can be undone, so no change to one word goes unseen."""
    return ((state << np.uint64(23) | state >> np.uint64(41)) ^ word) * _MIXER


@helper
def _checksum(data: U8, start: int, end: int) -> np.uint64:
    """In four chains, which the processor works on side by side."""
    at, a, b, c, d = start + _SIZE, _MIXER, _MIXER, _MIXER, _MIXER
    while at + 32 <= end:
        a, b = _mixed(a, word_at(data, at)), _mixed(b, word_at(data, at + 8))
        c, d = _mixed(c, word_at(data, at + 16)), _mixed(d, word_at(data, at + 24))
        at += 32
    for rest in range(at, end, 8):
        a = _mixed(a, leading_word(data, rest, end - rest))
    return _mixed(_mixed(_mixed(a, b), c), d)


@helper
def _put_samples(ts_ms: I64, cells: I64, last_ms: int, out: MutU8, at: int) -> int:
    interval_ms = last_cell = as_int(0)
    for row in range(len(ts_ms)):
        change_ms, changed = ts_ms[row] - last_ms - interval_ms, np.uint64(cells[row] ^ last_cell)
        interval_ms, last_ms, last_cell = ts_ms[row] - last_ms if row else 0, ts_ms[row], cells[row]
        skipped = as_int(trailing_zeros(changed)) >> 3 & 7
        size = 8 - skipped - (as_int(leading_zeros(changed)) >> 3)
        out[at] = size << 4 | skipped << 1 | (change_ms != 0)
        put_word(out, at + 1, changed >> np.uint64(8 * skipped))
        at += 1 + size
        if change_ms:
            at = put_varint(out, at, zigzag(change_ms))
    return at


@kernel
def _pack(
    codes: I32,
    ids: I64,
    offsets: I64,
    ts_ms: I64,
    cells: I64,
    hour_ms: int,
    block_bytes: int,
    out: MutU8,
    first_series: MutI64,
    ends: MutI64,
) -> int:
    ts_ms, cells, out = borrowed(ts_ms), borrowed(cells), borrowed(out)
    count = at = start = as_int(0)
    for series in range(len(ids)):
        is_first = at == start
        if is_first:
            first_series[count], at = series, at + _HEADER_BYTES
            put_word(out, start + _FIRST_ID, np.uint64(ids[series]))
        first, end = offsets[series], offsets[series + 1]
        size_at = put_varint(out, at, 0 if is_first else ids[series] - ids[series - 1])
        size_at = put_varint(out, size_at, end - first)
        samples_at = size_at + (1 if end - first <= _SAMPLES_WITH_SHORT_SIZE else 4)
        at = _put_samples(ts_ms[first:end], cells[first:end], hour_ms, out, samples_at)
        for byte in range(samples_at - size_at):
            out[size_at + byte] = (at - samples_at) >> 8 * byte & 0xFF
        if at - start >= block_bytes or series + 1 == len(ids) or codes[series + 1] != codes[series]:
            put_word(out, start + _SIZE, np.uint64(at - start))
            put_word(out, start, _checksum(out, start, at))
            ends[count], count, start = at, count + 1, at
    return count


@helper
def _varint(data: U8, at: int) -> tuple[int, int]:
    """Of bytes that have passed their checksum."""
    number, shift = as_int(data[at]) & 0x7F, 7
    while data[at] & 0x80:
        at += 1
        number, shift = number | (as_int(data[at]) & 0x7F) << shift, shift + 7
    return number, at + 1


@brief_kernel
def _find_series(data: U8, sources: I64x2D, wanted: I64, found: MutI64x2D) -> int:
    """For each id and source, note where its samples start and how many they are. Return their sum, or -1."""
    data = borrowed(data)
    total = start = as_int(0)
    for source in range(len(sources)):
        while start < sources[source, 0]:
            size = as_int(word_at(data, start + _SIZE))
            end, at = start + size, start + _HEADER_BYTES
            if size <= _HEADER_BYTES or size > sources[source, 0] - start:
                return -1
            if word_at(data, start) != _checksum(data, start, end):
                return -1
            series_id, start = as_int(word_at(data, start + _FIRST_ID)), end
            i = first_at_least(wanted, np.int64(0), len(wanted), series_id)
            while at < end and i < len(wanted):
                distance, at = _varint(data, at)
                count, at = _varint(data, at)
                series_id, width = series_id + distance, 1 if count <= _SAMPLES_WITH_SHORT_SIZE else 4
                while i < len(wanted) and wanted[i] < series_id:
                    i += 1
                if i < len(wanted) and wanted[i] == series_id:
                    found[i, 2 * source], found[i, 2 * source + 1], total = at + width, count, total + count
                at += width + as_int(leading_word(data, at, width))
    return total


@brief_kernel
def _unpack(
    data: U8,
    sources: I64x2D,
    found: I64x2D,
    start_ms: int,
    end_ms: int,
    head_starts: I64,
    head_ends: I64,
    head_ts: I64,
    head_cells: I64,
    offsets: MutI64,
    out_ts: MutI64,
    out: MutI64,
) -> int:
    data, row = borrowed(data), np.uint64(0)
    for i in range(len(found)):
        for source in range(len(sources)):
            at, ts_ms, interval_ms, cell = found[i, 2 * source], sources[source, 1], as_int(0), np.uint64(0)
            for sample in range(found[i, 2 * source + 1]):
                control = as_int(data[np.uint64(at)])
                cell ^= leading_word(data, at + 1, control >> 4) << np.uint64(4 * (control & 14))
                at += 1 + (control >> 4)
                if control & 1:
                    change_ms, at = _varint(data, at)
                    interval_ms += change_ms >> 1 ^ -(change_ms & 1)
                ts_ms, interval_ms = ts_ms + interval_ms, interval_ms if sample else 0
                out_ts[row], out[row] = ts_ms, as_int(cell)
                row += np.uint64((start_ms <= ts_ms) & (ts_ms <= end_ms))
        if len(head_starts):
            for k in range(head_starts[i], head_ends[i]):
                out_ts[row], out[row] = head_ts[k], head_cells[k]
                row += np.uint64(1)
        offsets[i + 1] = row
    return as_int(row)
