"""Checks the pages of a column chunk, as this package writes them, without decoding them.

A page's CRC does not cover its header, so the header is held against the footer and the page's own layout.
"""

from typing import NamedTuple

import cramjam

from promlake.common.units import MIB

from .page_headers import DataHeader, DictionaryHeader, Encoding, PageReader, passes_checksum, require

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# Arrow gives up a dictionary for plain values only once it is this large.
_FULL_DICTIONARY_BYTES = MIB
# Past this, a wrong count of entries is left to the reader, which refuses it but may not name the file.
_MOST_ENTRIES_COUNTED = 1024
_LENGTH_BYTES = 4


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
    reader, statistics = PageReader(content), []
    uncompressed_bytes = rows = values = dictionary_bytes = 0
    while (start := reader.at) < len(content):
        header = reader.header()
        if isinstance(header, DataHeader):
            statistics.append(reader.at)
            reader.skip_statistics()
        uncompressed_bytes += reader.at - start + header.size_bytes
        page = reader.take(header.stored_bytes)
        require(passes_checksum(page, header))
        if isinstance(header, DataHeader):
            if dictionary_bytes and (not values or dictionary_bytes < _FULL_DICTIONARY_BYTES):
                require(header.encoding == Encoding.RLE_DICTIONARY)
            _check_data(page, header, chunk)
            rows, values = rows + header.rows, values + header.values
        else:
            require(start == 0)
            _check_dictionary(page, header)
            dictionary_bytes = header.size_bytes
    require((uncompressed_bytes, rows, values) == (chunk.uncompressed_bytes, chunk.rows, chunk.values))
    return statistics


def _check_dictionary(page: memoryview, header: DictionaryHeader) -> None:
    """Its entries are strings, each after its length."""
    require(header.encoding == Encoding.PLAIN and 0 <= header.entries * _LENGTH_BYTES <= header.size_bytes)
    if header.entries <= _MOST_ENTRIES_COUNTED:
        content, at = bytes(cramjam.zstd.decompress(page)), 0
        for _ in range(header.entries):
            at += _LENGTH_BYTES + int.from_bytes(content[at : at + _LENGTH_BYTES], "little")
        require(at == len(content))


def _check_data(page: memoryview, header: DataHeader, chunk: Chunk) -> None:
    repetition_bytes, definition_bytes = header.repetition_bytes, header.definition_bytes
    level_bytes = repetition_bytes + definition_bytes
    require(Encoding(header.encoding).name in chunk.encodings)
    require(0 <= header.nulls <= (header.values if chunk.max_definition else 0))
    require(min(repetition_bytes, definition_bytes) >= 0)
    require(not chunk.is_double or header.size_bytes == level_bytes + 8 * (header.values - header.nulls))
    if header.is_compressed:
        require(page[level_bytes : level_bytes + len(_ZSTD_MAGIC)] == _ZSTD_MAGIC)
    else:
        require(header.size_bytes == header.stored_bytes)
        require(_level_bytes(page, header.values, chunk.max_repetition) == repetition_bytes)
        require(
            _level_bytes(page[repetition_bytes:], header.values, chunk.max_definition) == definition_bytes
        )


def _level_bytes(page: memoryview, count: int, max_level: int) -> int:
    """The length of the runs that hold `count` levels."""
    runs, bits = PageReader(page), max_level.bit_length()
    while bits and count > 0:
        length, is_packed = divmod(runs.varint(), 2)
        runs.take(length * bits if is_packed else 1)
        count -= 8 * length if is_packed else length
    return runs.at
