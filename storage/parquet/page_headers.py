"""Reads the headers of Parquet pages, which Arrow does not expose. No other module reads Thrift.

In Thrift's compact protocol a field starts with one byte: the high half is how far its number is from that of
the field before, and the low half is its type. Arrow always writes the same fields in the same order, so
those bytes are known, and anything else raises ValueError or IndexError.
"""

from enum import IntEnum
from typing import NamedTuple

from isal.isal_zlib import crc32

# In place of the first byte of a header's statistics, it makes them a field that readers skip.
UNKNOWN_STRUCT = 0xFC

_DICTIONARY_PAGE, _DATA_PAGE_V2 = 2, 3
_TRUE, _FALSE, _INT64, _BINARY = 1, 2, 6, 8
_NEXT_INT32, _NEXT_TRUE, _NEXT_FALSE, _NEXT_STRUCT = 0x15, 0x11, 0x12, 0x1C
_DICTIONARY_HEADER, _DATA_HEADER = 0x3C, 0x4C
_HEADER_END = b"\0\0"  # Of the inner struct, and of the outer.


class Encoding(IntEnum):
    """As parquet.thrift names and numbers them."""

    PLAIN = 0
    DELTA_BINARY_PACKED = 5
    RLE_DICTIONARY = 8
    BYTE_STREAM_SPLIT = 9


class DictionaryHeader(NamedTuple):
    size_bytes: int
    stored_bytes: int
    checksum: int
    entries: int
    encoding: int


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


def passes_checksum(page: memoryview, header: DictionaryHeader | DataHeader) -> bool:
    """The checksum does not cover the header itself."""
    return crc32(page) == header.checksum % 2**32


class PageReader:
    """Steps through a column chunk. `at` is the position of the next byte."""

    def __init__(self, content: memoryview) -> None:
        self._content = content
        self.at = 0

    def header(self) -> DictionaryHeader | DataHeader:
        """After a DataHeader come its statistics, and then the page."""
        kind, *common = self._integers(4)
        if kind == _DICTIONARY_PAGE:
            require(self._byte() == _DICTIONARY_HEADER)
            header = DictionaryHeader._make(common + self._integers(2))
            require(self._byte() == _NEXT_FALSE and self.take(2) == _HEADER_END)  # It is not sorted.
            return header
        require(kind == _DATA_PAGE_V2 and self._byte() == _DATA_HEADER)
        numbers, compression = self._integers(6), self._byte()
        require(compression in (_NEXT_TRUE, _NEXT_FALSE))
        return DataHeader._make([*common, *numbers, compression == _NEXT_TRUE])

    def skip_statistics(self) -> None:
        require(self._byte() == _NEXT_STRUCT)
        while field := self._byte():
            step, kind = divmod(field, 16)
            require(step > 0 and kind in (_TRUE, _FALSE, _INT64, _BINARY))
            if kind == _INT64:
                self.varint()
            elif kind == _BINARY:
                self.take(self.varint())
        require(self.take(2) == _HEADER_END)

    def take(self, size_bytes: int) -> memoryview:
        require(0 <= size_bytes <= len(self._content) - self.at)
        self.at += size_bytes
        return self._content[self.at - size_bytes : self.at]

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
