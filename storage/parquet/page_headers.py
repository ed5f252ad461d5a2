"""Reads the headers of Parquet pages, which Arrow does not expose. No other module reads Thrift.

In Thrift's compact protocol a field starts with one byte: the high half is how far its number is from that of
the field before, and the low half is its type. Arrow always writes the same fields in the same order, so
those bytes are known, and anything else raises ValueError or IndexError.
"""

from enum import IntEnum
from typing import NamedTuple

from isal.isal_zlib import crc32

_DATA_PAGE_V2 = 3
_NEXT_INT32, _NEXT_TRUE, _NEXT_FALSE = 0x15, 0x11, 0x12
_DATA_HEADER = 0x4C


class Encoding(IntEnum):
    """As parquet.thrift names and numbers them."""

    PLAIN = 0
    DELTA_BINARY_PACKED = 5
    BYTE_STREAM_SPLIT = 9


class DataHeader(NamedTuple):
    """Its fields are in the stored order. The page holds repetition levels, definition levels and values."""

    size_bytes: int
    stored_bytes: int
    checksum: int
    values: int
    nulls: int
    rows: int
    encoding: int
    definition_bytes: int
    repetition_bytes: int
    is_compressed: bool


def require(holds: bool) -> None:
    if not holds:
        raise ValueError("a page fails its checks")


def passes_checksum(page: memoryview, header: DataHeader) -> bool:
    """The checksum does not cover the header itself."""
    return crc32(page) == header.checksum % 2**32


class PageReader:
    """Steps through a column chunk. `at` is the position of the next byte."""

    def __init__(self, content: memoryview) -> None:
        self._content = content
        self.at = 0

    def header(self) -> DataHeader:
        """After it come its statistics, and then the page."""
        kind, *common = self._integers(4)
        require(kind == _DATA_PAGE_V2 and self._byte() == _DATA_HEADER)
        numbers, compression = self._integers(6), self._byte()
        require(compression in (_NEXT_TRUE, _NEXT_FALSE))
        return DataHeader._make([*common, *numbers, compression == _NEXT_TRUE])

    def varint(self) -> int:
        """Seven bits a byte, the lowest first. The top bit says that more follow."""
        content, at, number, shift = self._content, self.at, 0, 0
        while content[at] >= 0x80 and shift < 63:
            number |= (content[at] & 0x7F) << shift
            at, shift = at + 1, shift + 7
        self.at = at + 1
        return number | content[at] << shift

    def _byte(self) -> int:
        self.at += 1
        return self._content[self.at - 1]

    def _integers(self, count: int) -> list[int]:
        """Fields with consecutive numbers. The lowest bit of each is its sign."""
        numbers = []
        for _ in range(count):
            field, number = self._byte(), self.varint()
            require(field == _NEXT_INT32 and number < 2**32)
            numbers.append((number >> 1) ^ -(number & 1))
        return numbers
