"""What the readers and writers of every Parquet table share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import numpy_of
from promlake.common.errors import DamagedFileError
from promlake.model.tables import STALE_BITS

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
    except (OSError, pa.ArrowException, ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise
        if _SHORTAGE.search(str(error).replace(str(path), "")):
            raise OSError(f"{path} cannot be read just now: {error}") from error
        raise DamagedFileError(f"{path} cannot be read: {str(error).strip()[:200]}") from error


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
