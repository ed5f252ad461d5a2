"""A stored Parquet file for a reader that checks nothing itself, such as DuckDB.

Only the footer and the column chunks that the reader asks for are read and checked.
"""

import bisect
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pyarrow.parquet as pq
from isal.isal_zlib import crc32

from promlake.common.cache import Cache
from promlake.common.errors import DamagedFileError
from promlake.common.units import MIB

from .columns import reporting_damage
from .footers import ReadRange, chunk_span, fetch_footer, has_own_checksum, parse_footer
from .page_checks import Chunk, check_pages
from .page_headers import UNKNOWN_STRUCT

# Readers guess a footer's length, and so take in the pages before it, which would then have to be checked.
# They are shown this many zeros between the two instead, which Parquet allows.
_GAP_BYTES = MIB // 4
_BYTES_A_FOOTER_BYTE, _LEAST_FOOTER_GUESS_BYTES = 200, 2048
_BLOCK_BYTES = 8 * MIB
# As Arrow holds a footer in memory, against its stored size.
_PARSED_SIZE_FACTOR = 8


class Expected(NamedTuple):
    """What a manifest knows of a file. One that is newer than its manifest has only its pages checked."""

    size_bytes: int
    footer_checksum: int | None = None
    checksum: int | None = None


class CheckedFooter(NamedTuple):
    start: int
    raw: bytes
    metadata: pq.FileMetaData


class CheckedFile:
    """Thread-safe. Raises DamagedFileError. `footers` bounds the memory of all of a query's files."""

    def __init__(self, name: str, expected: Expected, footers: Cache[CheckedFooter]) -> None:
        self._name = name
        self._expected = expected
        self._footers = footers
        # By the start of each chunk that was read in parts, and found whole: its headers' statistics.
        self._checked: dict[int, list[int]] = {}

    @property
    def size_bytes(self) -> int:
        """As the reader sees it."""
        return self._expected.size_bytes + _GAP_BYTES

    def read(self, source: ReadRange, start: int, end: int) -> bytes:
        footer = self._footers.get(self) or self._read_footer(source)
        after_gap = footer.start + _GAP_BYTES
        pieces = [
            self._read_pages(source, footer, start, min(end, footer.start)) if start < footer.start else b"",
            bytes(max(min(end, after_gap) - max(start, footer.start), 0)),
            footer.raw[max(start - after_gap, 0) : max(end - after_gap, 0)],
        ]
        return b"".join(pieces)

    def _read_pages(self, source: ReadRange, footer: CheckedFooter, start: int, end: int) -> bytearray:
        content = self._exactly(source, start, end)
        served = bytearray(content)
        for chunk in _chunks_within(footer, start, end):
            if start <= chunk.start and chunk.end <= end:
                statistics = self._check(memoryview(content)[chunk.start - start : chunk.end - start], chunk)
            else:
                if chunk.start not in self._checked:
                    before = self._exactly(source, chunk.start, start)
                    within = content[max(chunk.start - start, 0) : chunk.end - start]
                    whole = b"".join([before, within, self._exactly(source, end, chunk.end)])
                    self._checked[chunk.start] = self._check(memoryview(whole), chunk)
                statistics = self._checked[chunk.start]
            for offset in statistics:
                if start <= chunk.start + offset < end:
                    served[chunk.start + offset - start] = UNKNOWN_STRUCT
        return served

    def _check(self, content: memoryview, chunk: Chunk) -> list[int]:
        try:
            return check_pages(content, chunk)
        except (ValueError, IndexError):
            raise DamagedFileError(f"{self._name} fails its checksum") from None

    def _exactly(self, source: ReadRange, start: int, end: int) -> bytes:
        content = source(start, end) if start < end else b""
        if len(content) < end - start:
            raise DamagedFileError(f"{self._name} is cut short")
        return content

    def _read_footer(self, source: ReadRange) -> CheckedFooter:
        size_bytes = self._expected.size_bytes
        guess_bytes = size_bytes // _BYTES_A_FOOTER_BYTE + _LEAST_FOOTER_GUESS_BYTES
        raw = fetch_footer(partial(self._exactly, source), size_bytes, self._name, guess_bytes)
        if not self._is_intact(source, raw):
            raise DamagedFileError(f"{self._name} fails its checksum")
        with reporting_damage(self._name):
            footer = CheckedFooter(size_bytes - len(raw), raw, parse_footer(raw))
        self._footers.put(self, footer, _PARSED_SIZE_FACTOR * len(raw))
        return footer

    def _is_intact(self, source: ReadRange, footer: bytes) -> bool:
        size_bytes, footer_checksum, checksum = self._expected
        if footer_checksum is not None:
            return crc32(footer) == footer_checksum
        if checksum is None or has_own_checksum(footer):
            return True
        # An older series file has nothing but the checksum of the whole to vouch for its footer.
        found = 0
        for start in range(0, size_bytes, _BLOCK_BYTES):
            found = crc32(self._exactly(source, start, min(start + _BLOCK_BYTES, size_bytes)), found)
        return found == checksum


def _chunks_within(footer: CheckedFooter, start: int, end: int) -> Iterator[Chunk]:
    metadata = footer.metadata
    groups = range(metadata.num_row_groups)
    after = bisect.bisect_right(groups, start, key=lambda at: chunk_span(metadata.row_group(at).column(0))[0])
    for group in map(metadata.row_group, groups[max(after - 1, 0) :]):
        for number in range(group.num_columns):
            column = group.column(number)
            first, stop = chunk_span(column)
            if first >= end:
                return
            if stop > start:
                levels = metadata.schema.column(number)
                yield Chunk(
                    first,
                    stop,
                    column.total_uncompressed_size,
                    group.num_rows,
                    column.num_values,
                    column.encodings,
                    column.physical_type == "DOUBLE",
                    levels.max_repetition_level,
                    levels.max_definition_level,
                )
