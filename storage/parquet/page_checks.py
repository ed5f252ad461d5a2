"""Checks the pages of a column chunk, as this package writes them, without decoding them.

A page's CRC does not cover its header, so the header is held against the footer and the page's own layout.
"""

from typing import NamedTuple

import cramjam
from isal.isal_zlib import crc32

from promlake.common.units import MIB

# From parquet.thrift, and Thrift's compact protocol.
_DICTIONARY_PAGE, _DATA_PAGE_V2 = 2, 3
_PLAIN, _RLE_DICTIONARY = 0, 8
_ENCODINGS = {0: "PLAIN", 5: "DELTA_BINARY_PACKED", 8: "RLE_DICTIONARY", 9: "BYTE_STREAM_SPLIT"}
_TRUE, _FALSE, _INT64, _BINARY = 1, 2, 6, 8
_NEXT_INT32, _NEXT_TRUE, _NEXT_FALSE, _NEXT_STRUCT = 0x15, 0x11, 0x12, 0x1C
_DICTIONARY_HEADER, _DATA_HEADER = 0x3C, 0x4C
_DICTIONARY_END = b"\x12\x00\x00"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# Arrow gives up a dictionary for plain values only once it is this large.
_FULL_DICTIONARY_BYTES = MIB
# Past this, a wrong count of entries is left to the reader, which refuses it but may not name the file.
_MOST_ENTRIES_COUNTED = 1024
_LENGTH_BYTES = 4

# In place of the first byte of a header's statistics, it makes them a field that readers skip.
UNKNOWN_STRUCT = 0xFC


class Chunk(NamedTuple):
    """What the footer says of a column chunk."""

    start: int
    end: int
    uncompressed_bytes: int
    rows: int
    values: int
    encodings: tuple[str, ...]
    is_double: bool
    max_repetition: int
    max_definition: int


def check_pages(content: memoryview, chunk: Chunk) -> list[int]:
    """Raises ValueError or IndexError for damage. Returns where the headers' statistics start.

    Nothing vouches for those, so a reader must not be let skip pages by them.
    """
    header, statistics = _Thrift(content), []
    uncompressed_bytes = rows = values = dictionary_bytes = 0
    while (start := header.at) < len(content):
        kind, size_bytes, stored_bytes, checksum = header.integers(4)
        if kind == _DICTIONARY_PAGE:
            _require(start == 0 and header.byte() == _DICTIONARY_HEADER)
            entries, encoding = header.integers(2)
            _require(encoding == _PLAIN and header.take(len(_DICTIONARY_END)) == _DICTIONARY_END)
            dictionary_bytes = size_bytes
            header_bytes, page = header.at - start, header.page(stored_bytes, checksum)
            _require(0 <= entries * _LENGTH_BYTES <= size_bytes)
            if entries <= _MOST_ENTRIES_COUNTED:
                _require(_holds_strings(cramjam.zstd.decompress(page), entries))
        else:
            _require(kind == _DATA_PAGE_V2 and header.byte() == _DATA_HEADER)
            count, nulls, page_rows, encoding, definition_bytes, repetition_bytes = header.integers(6)
            compression = header.byte()
            statistics.append(header.at)
            _require(header.byte() == _NEXT_STRUCT)
            header.skip_struct()
            _require(header.take(2) == b"\0\0")
            header_bytes, page = header.at - start, header.page(stored_bytes, checksum)

            _require(_ENCODINGS.get(encoding) in chunk.encodings)
            if dictionary_bytes and (not values or dictionary_bytes < _FULL_DICTIONARY_BYTES):
                _require(encoding == _RLE_DICTIONARY)
            level_bytes = repetition_bytes + definition_bytes
            _require(0 <= nulls <= (count if chunk.max_definition else 0))
            _require(min(repetition_bytes, definition_bytes) >= 0)
            _require(not chunk.is_double or size_bytes == level_bytes + 8 * (count - nulls))
            if compression == _NEXT_TRUE:
                _require(page[level_bytes : level_bytes + len(_ZSTD_MAGIC)] == _ZSTD_MAGIC)
            else:
                _require(compression == _NEXT_FALSE and size_bytes == stored_bytes)
                _require(_level_bytes(page, count, chunk.max_repetition) == repetition_bytes)
                _require(
                    _level_bytes(page[repetition_bytes:], count, chunk.max_definition) == definition_bytes
                )
            rows, values = rows + page_rows, values + count
        uncompressed_bytes += header_bytes + size_bytes
    _require((uncompressed_bytes, rows, values) == (chunk.uncompressed_bytes, chunk.rows, chunk.values))
    return statistics


def _holds_strings(dictionary: cramjam.Buffer, count: int) -> bool:
    content, at = bytes(dictionary), 0
    for _ in range(count):
        at += _LENGTH_BYTES + int.from_bytes(content[at : at + _LENGTH_BYTES], "little")
    return at == len(content)


def _level_bytes(page: memoryview, count: int, max_level: int) -> int:
    """The length of the runs that hold `count` levels."""
    runs, bits = _Thrift(page), max_level.bit_length()
    while bits and count > 0:
        length, is_packed = divmod(runs.varint(), 2)
        runs.take(length * bits if is_packed else 1)
        count -= 8 * length if is_packed else length
    return runs.at


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("a page fails its checks")


class _Thrift:
    def __init__(self, content: memoryview) -> None:
        self._content = content
        self.at = 0

    def byte(self) -> int:
        self.at += 1
        return self._content[self.at - 1]

    def take(self, size_bytes: int) -> memoryview:
        _require(0 <= size_bytes <= len(self._content) - self.at)
        self.at += size_bytes
        return self._content[self.at - size_bytes : self.at]

    def page(self, size_bytes: int, checksum: int) -> memoryview:
        content = self.take(size_bytes)
        _require(crc32(content) == checksum % 2**32)
        return content

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self.byte()
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ValueError("a number does not end")

    def integers(self, count: int) -> list[int]:
        """Fields with consecutive numbers."""
        numbers = []
        for _ in range(count):
            _require(self.byte() == _NEXT_INT32)
            zigzag = self.varint()
            _require(zigzag < 2**32)
            numbers.append((zigzag >> 1) ^ -(zigzag & 1))
        return numbers

    def skip_struct(self) -> None:
        while field := self.byte():
            step, kind = divmod(field, 16)
            _require(step > 0 and kind in (_TRUE, _FALSE, _INT64, _BINARY))
            if kind == _INT64:
                self.varint()
            elif kind == _BINARY:
                self.take(self.varint())
