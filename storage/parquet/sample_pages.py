"""Decodes the Parquet pages of samples as this package writes them, with zstd and checksums.

This skips the copies and the set-up of Arrow's reader, which are a fifth to a half of its time.
Each function returns None for a page that is anything else, a damaged one included. Arrow then decides.
"""

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from promlake.common.jit import U8, I64x2D, Int, MutI64, helper, kernel
from promlake.common.words import PADDING_BYTES, as_int, borrowed, word_at
from promlake.model.tables import STALE_BITS

from .page_headers import (
    BYTE_STREAM_SPLIT,
    CHECKSUM,
    DELTA_BINARY_PACKED,
    ENCODING,
    IS_COMPRESSED,
    LEVEL_BYTES,
    NULLS,
    PLAIN,
    ROWS,
    SIZE_BYTES,
    START,
    STORED_BYTES,
    list_pages,
    varint,
    with_sign,
)

_ZSTD = pa.Codec("zstd")
_PADDING = bytes(PADDING_BYTES)
_COMPRESSED_PADDING = _ZSTD.compress(_PADDING, asbytes=True)


def decode_integers(chunk: bytes | memoryview, rows: int) -> NDArray[np.int64] | None:
    """Of a column without nulls."""
    pages = list_pages(chunk, rows)
    return None if pages is None or pages[:, NULLS].any() else _decode_chunk(memoryview(chunk), pages)


def decode_cells(chunk: bytes | memoryview, rows: int) -> NDArray[np.int64] | None:
    """The bits of doubles, a null being a stale marker."""
    pages = list_pages(chunk, rows)
    return None if pages is None else _decode_chunk(memoryview(chunk), pages)


def _decode_chunk(chunk: memoryview, pages: NDArray[np.int64]) -> NDArray[np.int64] | None:
    """The rows of its pages, end to end. zstd takes all their frames in one call."""
    frames, uncompressed, size_bytes, rows, is_plain = [], [], 0, 0, True
    for page in pages.tolist():
        content = chunk[page[START] :][: page[STORED_BYTES]]
        if len(content) != page[STORED_BYTES] or crc32(content) != page[CHECKSUM] % 2**32:
            return None
        if page[IS_COMPRESSED]:
            frames.append(content[page[LEVEL_BYTES] :])
            size_bytes += page[SIZE_BYTES] - page[LEVEL_BYTES]
        uncompressed.append(content[: page[LEVEL_BYTES]] if page[IS_COMPRESSED] else content)
        is_plain = is_plain and page[IS_COMPRESSED] and page[ENCODING] == PLAIN and not page[NULLS]
        rows += page[ROWS]
    try:
        inflated = _ZSTD.decompress(b"".join([*frames, _COMPRESSED_PADDING]), size_bytes + PADDING_BYTES)
    except (OSError, pa.ArrowInvalid):
        return None
    if is_plain:
        return np.frombuffer(inflated, np.int64, rows) if size_bytes == 8 * rows else None
    rest, out = np.frombuffer(b"".join([*uncompressed, _PADDING]), np.uint8), np.empty(rows, np.int64)
    return out if _decode(pages, np.frombuffer(inflated, np.uint8), rest, out) else None


@helper
def _decode_deltas(data: U8, at: Int, end: Int, out: MutI64) -> bool:
    """False unless the bytes `at:end`, which padding follows, hold exactly enough numbers."""
    block_rows, at = varint(data, at, end)
    runs, at = varint(data, at, end)
    count, at = varint(data, at, end)
    first, at = varint(data, at, end)
    if at > end or count != len(out) or count == 0 or not 0 < runs <= block_rows <= 65536:
        return False
    run_rows = block_rows // runs
    if run_rows % 8:
        return False
    value = with_sign(first)
    out[0], row = value, 1
    while row < count:
        least, widths_at = varint(data, at, end)
        least, at = with_sign(least), widths_at + runs
        if at > end:
            return False
        for run in range(runs):
            if row == count:
                break
            width, size = np.int64(data[widths_at + run]), min(run_rows, count - row)
            if width > 64 or at + (size * width + 7) // 8 > end:
                return False
            target = out[row : row + size]
            if width == 0:
                for k in range(size):
                    value += least
                    target[k] = value
            else:
                bit, mask = 8 * at, ~np.uint64(0) >> np.uint64(64 - width)
                for k in range(size):
                    word = word_at(data, bit >> 3) >> np.uint64(bit & 7)
                    if width > 56:
                        word |= word_at(data, (bit >> 3) + 8) << np.uint64(1) << np.uint64(63 - (bit & 7))
                    value += least + np.int64(word & mask)
                    target[k] = value
                    bit += width
            row, at = row + size, at + run_rows * width // 8
    return True


@helper
def _join_streams(data: U8, out: MutI64) -> None:
    count = len(out)
    a, b, c, d = data[:count], data[count:], data[2 * count :], data[3 * count :]
    e, f, g, h = data[4 * count :], data[5 * count :], data[6 * count :], data[7 * count :]
    for i in range(count):
        low = np.int64(a[i]) | np.int64(b[i]) << 8 | np.int64(c[i]) << 16 | np.int64(d[i]) << 24
        out[i] = (
            low | np.int64(e[i]) << 32 | np.int64(f[i]) << 40 | np.int64(g[i]) << 48 | np.int64(h[i]) << 56
        )


@helper
def _spread(levels: U8, source: int, cells: MutI64) -> bool:
    """Move the values from `source` on to their rows, and mark the other rows stale."""
    row, at = 0, np.int64(0)
    while row < len(cells):
        header, at = varint(levels, at, len(levels))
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


@kernel
def _decode(pages: I64x2D, inflated: U8, rest: U8, out: MutI64) -> bool:
    """`inflated` has the values of the compressed pages. `rest` has the levels, and the other values."""
    inflated, rest, out = borrowed(inflated), borrowed(rest), borrowed(out)
    row = inflated_at = rest_at = as_int(0)
    for page in pages:
        levels, size_bytes = rest[rest_at : rest_at + page[LEVEL_BYTES]], page[SIZE_BYTES] - page[LEVEL_BYTES]
        rest_at += len(levels)
        if page[IS_COMPRESSED]:
            data, at, inflated_at = inflated, inflated_at, inflated_at + size_bytes
        else:
            data, at, rest_at = rest, rest_at, rest_at + size_bytes
        values = out[row + page[NULLS] : row + page[ROWS]]
        if page[ENCODING] == DELTA_BINARY_PACKED:
            if not _decode_deltas(data, at, at + size_bytes, values):
                return False
        elif page[ENCODING] == BYTE_STREAM_SPLIT and size_bytes == 8 * len(values):
            _join_streams(data[at:], values)
        elif page[ENCODING] == PLAIN and size_bytes == 8 * len(values):
            for i in range(len(values)):
                values[i] = word_at(data, at + 8 * i)
        else:
            return False
        if page[NULLS] and not _spread(levels, page[NULLS], out[row : row + page[ROWS]]):
            return False
        row += page[ROWS]
    return True
