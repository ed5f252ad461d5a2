"""The end of a Parquet file: its footer, the footer's length in four bytes, and the magic bytes."""

import os
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from promlake.common.errors import DamagedFileError

# Takes a start and an end.
ReadRange = Callable[[int, int], bytes]

MAGIC = b"PAR1"
_TRAILER_BYTES = 8


def fetch_footer(read: ReadRange, size_bytes: int, name: object, guess_bytes: int = _TRAILER_BYTES) -> bytes:
    """With its trailer. It takes one read if it is no longer than the guess, and otherwise two."""
    tail = read(max(size_bytes - guess_bytes, 0), size_bytes)
    length = int.from_bytes(tail[-_TRAILER_BYTES : -len(MAGIC)], "little") + _TRAILER_BYTES
    if not tail.endswith(MAGIC) or length > size_bytes:
        raise DamagedFileError(f"{name} is cut short, or is not Parquet")
    if length > len(tail):
        tail = read(size_bytes - length, size_bytes - len(tail)) + tail
    return tail[-length:]


def read_footer(path: Path) -> tuple[bytes, int]:
    """Also gives the size of the file."""
    with path.open("rb", buffering=0) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        footer = fetch_footer(
            lambda start, end: os.pread(file.fileno(), end - start, start), size_bytes, path
        )
    return footer, size_bytes


def parse_footer(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(MAGIC + footer))


def chunk_span(column: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Where its pages start and end in the file."""
    start = column.dictionary_page_offset or column.data_page_offset
    return start, start + column.total_compressed_size
