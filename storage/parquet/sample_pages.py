"""Decodes the Parquet pages of samples as this package writes them: one zstd page a column and row group.

This skips the copies and the set-up of Arrow's reader, which are a fifth to a half of its time.
Each function returns None for a page that is anything else, a damaged one included. Arrow then decides.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.jit import U8, U64, Int, MutI64, helper, kernel
from promlake.model.tables import STALE_BITS

from .page_headers import Encoding, PageReader, passes_checksum


class _Page(NamedTuple):
    encoding: int
    nulls: int
    levels: NDArray[np.uint8]
    values: NDArray[np.uint8]


def decode_integers(chunk: bytes | memoryview, rows: int) -> NDArray[np.int64] | None:
    """Of a column without nulls."""
    page = _open(chunk, rows)
    if page is None or page.nulls:
        return None
    if page.encoding == Encoding.PLAIN and len(page.values) == 8 * rows:
        return page.values.view(np.int64)
    if page.encoding != Encoding.DELTA_BINARY_PACKED:
        return None
    words, out = np.zeros(len(page.values) // 8 + 2, np.uint64), np.empty(rows, np.int64)
    words.view(np.uint8)[: len(page.values)] = page.values
    return out if _decode_deltas(page.values, words, out) else None


def decode_cells(chunk: bytes | memoryview, rows: int) -> NDArray[np.int64] | None:
    """The bits of doubles, a null being a stale marker."""
    page = _open(chunk, rows)
    if (
        page is None
        or page.encoding not in (Encoding.PLAIN, Encoding.BYTE_STREAM_SPLIT)
        or len(page.values) != 8 * (rows - page.nulls)
    ):
        return None
    if page.encoding == Encoding.PLAIN and not page.nulls:
        return page.values.view(np.int64)
    out = np.empty(rows, np.int64)
    if page.encoding == Encoding.PLAIN:
        out[page.nulls :] = page.values.view(np.int64)
    else:
        _join_streams(page.values, out[page.nulls :])
    return out if not page.nulls or _spread(page.levels, page.nulls, out) else None


def _open(chunk: bytes | memoryview, rows: int) -> _Page | None:
    try:
        header = PageReader(memoryview(chunk)).header()
    except (ValueError, IndexError):
        return None
    if header.values != rows or header.repetition_bytes:
        return None
    stored, level_bytes = memoryview(chunk)[-header.stored_bytes :], header.definition_bytes
    is_plausible = 0 <= header.nulls <= rows and 0 <= level_bytes <= header.size_bytes <= 9 * rows + 4096
    if not is_plausible or not passes_checksum(stored, header):
        return None
    levels, values = np.frombuffer(stored[:level_bytes], np.uint8), stored[level_bytes:]
    try:
        if header.is_compressed:
            plain = np.frombuffer(pa.decompress(values, header.size_bytes - level_bytes, "zstd"), np.uint8)
        else:
            plain = np.array(values)  # The copy is aligned.
    except (OSError, pa.ArrowInvalid):
        return None
    return _Page(header.encoding, header.nulls, levels, plain)


@helper
def _varint(data: U8, at: Int) -> tuple[Any, Any]:
    """The number, and where it ends: past the end of the data if it is cut short."""
    number, shift = np.int64(0), 0
    while at < len(data) and shift < 64:
        number |= (np.int64(data[at]) & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return number, at
    return 0, len(data) + 1


@helper
def _signed(number: int) -> np.int64:
    return np.int64(np.uint64(number) >> np.uint64(1)) ^ -(number & 1)


@kernel
def _decode_deltas(data: U8, words: U64, out: MutI64) -> bool:
    """False unless `data` holds exactly enough numbers. `words` has the same bytes, and a word more."""
    block_rows, at = _varint(data, np.int64(0))
    runs, at = _varint(data, at)
    count, at = _varint(data, at)
    first, at = _varint(data, at)
    if at > len(data) or count != len(out) or count == 0 or not 0 < runs <= block_rows <= 65536:
        return False
    run_rows = block_rows // runs
    if run_rows % 8:
        return False
    value = _signed(first)
    out[0], row = value, 1
    while row < count:
        least, widths_at = _varint(data, at)
        least, at = _signed(least), widths_at + runs
        if at > len(data):
            return False
        for run in range(runs):
            if row == count:
                break
            width, size = np.int64(data[widths_at + run]), min(run_rows, count - row)
            if width > 64 or at + (size * width + 7) // 8 > len(data):
                return False
            target = out[row : row + size]
            if width == 0:
                for k in range(size):
                    value += least
                    target[k] = value
            else:
                bit, mask = np.uint64(8 * at), ~np.uint64(0) >> np.uint64(64 - width)
                for k in range(size):
                    word, shift = bit >> np.uint64(6), bit & np.uint64(63)
                    high = words[word + np.uint64(1)] << np.uint64(1) << (np.uint64(63) - shift)
                    value += least + np.int64((words[word] >> shift | high) & mask)
                    target[k] = value
                    bit += np.uint64(width)
            row, at = row + size, at + run_rows * width // 8
    return True


@kernel
def _join_streams(data: U8, out: MutI64) -> None:
    count = len(out)
    a, b, c, d = data[:count], data[count:], data[2 * count :], data[3 * count :]
    e, f, g, h = data[4 * count :], data[5 * count :], data[6 * count :], data[7 * count :]
    for i in range(count):
        low = np.int64(a[i]) | np.int64(b[i]) << 8 | np.int64(c[i]) << 16 | np.int64(d[i]) << 24
        out[i] = (
            low | np.int64(e[i]) << 32 | np.int64(f[i]) << 40 | np.int64(g[i]) << 48 | np.int64(h[i]) << 56
        )


@kernel
def _spread(levels: U8, source: int, cells: MutI64) -> bool:
    """Move the values from `source` on to their rows, and mark the other rows stale."""
    row, at = 0, np.int64(0)
    while row < len(cells):
        header, at = _varint(levels, at)
        is_packed, length = header & 1, header >> 1
        size_bytes = length if is_packed else 1
        if length <= 0 or size_bytes > len(levels) - at:
            return False
        size = min(8 * length if is_packed else length, len(cells) - row)
        if not is_packed and levels[at] == 1:
            if source + size > len(cells):
                return False
            for k in range(np.uint64(size)):
                cells[np.uint64(row) + k] = cells[np.uint64(source) + k]
            source += size
        else:
            for i in range(size):
                if not (is_packed and levels[at + (i >> 3)] >> (i & 7) & 1):
                    cells[row + i] = STALE_BITS
                elif source == len(cells):
                    return False
                else:
                    cells[row + i] = cells[source]
                    source += 1
        row, at = row + size, at + size_bytes
    return source == len(cells)
