"""The end of a Parquet file: its footer, the footer's length in four bytes, and the magic bytes."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from promlake.common.errors import DamagedFileError

# Takes a start and an end.
ReadRange = Callable[[int, int], bytes]

MAGIC = b"PAR1"
_TRAILER_BYTES = 8

# A footer that vouches for itself has this key. The value is the footer's CRC-32 while it held the zeros.
_CHECKSUM_KEY, _ZEROS = "promlake.footer_crc32", "00000000"
OWN_CHECKSUM = {_CHECKSUM_KEY: _ZEROS}
# In a stored footer, two bytes that give the value's type and length come between the key and the value.
_BEFORE_CHECKSUM = _CHECKSUM_KEY.encode() + b"\x18\x08"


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


def fill_own_checksum(path: Path) -> None:
    """For a file that was just written with OWN_CHECKSUM."""
    footer, size_bytes = read_footer(path)
    with path.open("r+b") as file:
        file.seek(size_bytes - len(footer) + footer.rindex(_BEFORE_CHECKSUM) + len(_BEFORE_CHECKSUM))
        file.write(b"%08x" % zlib.crc32(footer))


def has_own_checksum(footer: bytes) -> bool:
    """False also if the footer fails it."""
    before, key, rest = footer.rpartition(_BEFORE_CHECKSUM)
    stored, after = rest[: len(_ZEROS)], rest[len(_ZEROS) :]
    return stored == b"%08x" % zlib.crc32(before + key + _ZEROS.encode() + after)
