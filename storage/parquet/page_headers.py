"""Reads the headers of Parquet pages, which Arrow does not expose. No other module reads Thrift.

In Thrift's compact protocol a field starts with one byte: the high half is how far its number is from that of
the field before, and the low half is its type. Arrow always writes the same fields in the same order, so
those bytes are known, and anything else is refused.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import U8, Int, MutI64x2D, brief_kernel, helper
from promlake.common.words import as_int

# A page's fields, in the stored order. It holds definition levels, and then values, which may be compressed.
KIND, SIZE_BYTES, STORED_BYTES, CHECKSUM, VALUES, NULLS, ROWS, ENCODING, LEVEL_BYTES, REPEAT_BYTES = range(10)
IS_COMPRESSED, START = 10, 11
# As parquet.thrift names and numbers them.
PLAIN, DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT = 0, 5, 9

_DATA_PAGE_V2 = 3
_NEXT_INT32, _NEXT_TRUE, _NEXT_FALSE = 0x15, 0x11, 0x12
_DATA_HEADER = 0x4C
_INT32, _INT64, _BINARY, _STRUCT = 5, 6, 8, 12
_MOST_PAGES = 256


def list_pages(chunk: bytes | memoryview, rows: int) -> NDArray[np.int64] | None:
    """The fields of each page of a column chunk. None unless they are all plausible, and have these rows."""
    pages = np.empty((_MOST_PAGES, START + 1), np.int64)
    count = _list_pages(np.frombuffer(chunk, np.uint8), rows, pages)
    return pages[:count].copy() if count else None


@helper
def varint(data: U8, at: Int, end: Int) -> tuple[Any, Any]:
    """Seven bits a byte, the lowest first. Gives the number and where it ends: past `end` if cut short."""
    number, shift = np.int64(0), 0
    while at < end and shift < 64:
        number |= (np.int64(data[at]) & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return number, at
    return 0, end + 1


@helper
def with_sign(number: int) -> np.int64:
    """From its lowest bit."""
    return np.int64(np.uint64(number) >> np.uint64(1)) ^ -(number & 1)


@brief_kernel
def _list_pages(data: U8, rows: int, pages: MutI64x2D) -> int:
    at, end = as_int(0), len(data)
    for count in range(len(pages)):
        page = pages[count]
        for field in range(IS_COMPRESSED):
            if field == VALUES:
                at = at + 1 if at < end and data[at] == _DATA_HEADER else end
            if at >= end or data[at] != _NEXT_INT32:
                return 0
            number, at = varint(data, at + 1, end)
            page[field] = with_sign(number & 0xFFFFFFFF)
        if at >= end or not _NEXT_TRUE <= data[at] <= _NEXT_FALSE:
            return 0
        page[IS_COMPRESSED], at, depth = data[at] == _NEXT_TRUE, at + 1, 2
        while depth and at < end:  # Past the statistics, to the end of both headers.
            kind, at = data[at] & 15, at + 1
            depth += int(kind == _STRUCT) - int(kind == 0)
            if _INT32 <= kind <= _INT64 or kind == _BINARY:
                number, at = varint(data, at, end)
                at += number & 0xFFFF if kind == _BINARY else 0
        page[START], at, rows = at, at + page[STORED_BYTES], rows - page[VALUES]
        if not (
            page[KIND] == _DATA_PAGE_V2
            and depth == page[REPEAT_BYTES] == 0
            and 0 <= page[NULLS] <= page[VALUES] == page[ROWS] > 0
            and 0 <= page[LEVEL_BYTES] <= min(page[SIZE_BYTES], page[STORED_BYTES])
            and page[SIZE_BYTES] <= 9 * page[VALUES] + 4096
            and (page[IS_COMPRESSED] or page[SIZE_BYTES] == page[STORED_BYTES])
        ):
            return 0
        if rows <= 0:
            return count + 1 if rows == 0 and at == end else 0
    return 0
