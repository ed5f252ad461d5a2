"""What the readers and writers of every Parquet table share."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import numpy_of
from promlake.common.errors import DamagedFileError
from promlake.model.tables import STALE_BITS

# A key of a footer that vouches for itself: the value is the footer's CRC-32 while it held these zeros.
OWN_CHECKSUM = {"promlake.footer_crc32": "00000000"}
_OWN_CHECKSUM_VALUE = re.compile(rb"promlake\.footer_crc32\x18\x08([0-9a-f]{8})")
# Arrow, Thrift and zstd pass on some of the system's errors as text alone.
_SHORTAGE = re.compile(
    "(?i)too many open files|bad_alloc|not enough memory|out of memory|cannot allocate memory"
    "|(m|re)alloc of size|resource temporarily unavailable|failed to launch"
)


@contextmanager
def reporting_damage(path: object) -> Iterator[None]:
    """Turn Arrow's complaints about a file's contents into DamagedFileError; the system's errors pass."""
    try:
        yield
    except MemoryError:
        raise
    except (OSError, pa.ArrowException, ValueError, KeyError, IndexError, TypeError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise
        if _SHORTAGE.search(str(error).replace(str(path), "")):
            raise OSError(f"{path} cannot be read just now: {error}") from error
        raise DamagedFileError(f"{path} cannot be read: {str(error).strip()[:200]}") from error


def read_footer(path: Path) -> tuple[bytes, int]:
    """A Parquet file's footer with its 8-byte trailer, and the size of the file."""
    with path.open("rb", buffering=0) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        trailer = os.pread(file.fileno(), 8, max(size_bytes - 8, 0))
        length = int.from_bytes(trailer[:4], "little") + 8
        if not trailer.endswith(b"PAR1") or length > size_bytes:
            raise DamagedFileError(f"{path} is cut short, or is not Parquet")
        return os.pread(file.fileno(), length, size_bytes - length), size_bytes


def footer_checksum(path: Path) -> int:
    return zlib.crc32(read_footer(path)[0])


def fill_own_checksum(path: Path) -> None:
    """For a file that was just written with OWN_CHECKSUM."""
    footer, size_bytes = read_footer(path)
    *_, value = _OWN_CHECKSUM_VALUE.finditer(footer)
    with path.open("r+b") as file:
        file.seek(size_bytes - len(footer) + value.start(1))
        file.write(b"%08x" % zlib.crc32(footer))


def has_own_checksum(footer: bytes) -> bool:
    """False also if the footer fails it."""
    return any(
        int(value[1], 16) == zlib.crc32(footer[: value.start(1)] + b"0" * 8 + footer[value.end(1) :])
        for value in _OWN_CHECKSUM_VALUE.finditer(footer)
    )


def value_column(cells: NDArray[np.int64]) -> pa.DoubleArray:
    """The bits of float values as a column in which stale markers are NULL."""
    present = cells != STALE_BITS
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.float64(), len(cells), [validity, pa.py_buffer(cells)])


def value_cells(column: pa.DoubleArray) -> NDArray[np.int64]:
    cells = numpy_of(column, np.int64)
    if column.null_count:
        # Stale markers are rare, so only the bytes of the bitmap that have one are unpacked.
        bitmap = np.frombuffer(column.buffers()[0], np.uint8)
        marked = (bitmap != 0xFF).nonzero()[0]
        bits = (np.unpackbits(bitmap[marked], bitorder="little") == 0).nonzero()[0]
        rows = marked[bits >> 3] * 8 + (bits & 7) - column.offset
        # What lies under a null means nothing to Arrow, so it may be overwritten.
        cells = cells if cells.flags.writeable else cells.copy()
        cells[rows[(rows >= 0) & (rows < len(cells))]] = STALE_BITS
    return cells
