"""The files of chunks_head, which hold the head's full chunks."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.common.jit import MutI64x2D, MutU8, kernel
from promlake.common.units import MIB
from promlake.common.words import PADDING_BYTES, as_int

from .binary import (
    CHECKSUM_BYTES,
    DamageError,
    big_endian,
    binaries_of,
    has_checksum,
    padded,
    read_at,
    read_text,
)

_HEADER = b"\x01\x30\xbc\x91\x01\0\0\0"
_READ_BYTES = 4 * MIB
_ENCODING_AT = 24
_OUT_OF_ORDER = 0x80


class HeadChunks(NamedTuple):
    """Each of `contents` is an encoding and the chunk's data."""

    refs: NDArray[np.int64]
    first_ms: NDArray[np.int64]
    last_ms: NDArray[np.int64]
    is_out_of_order: NDArray[np.bool_]
    contents: pa.LargeBinaryArray


def read_head_chunks(path: Path) -> Iterator[HeadChunks]:
    """Raises DamageError after the last chunk that is whole, if anything but zeros follows it."""
    with path.open("rb") as file:
        header = read_at(file, 0, len(_HEADER))
        if header != _HEADER and any(header):
            raise DamageError("it is not a file of chunks")
        position = len(_HEADER)
        while content := read_at(file, position, _READ_BYTES):
            data, rows = padded(content), np.empty((len(content) // _ENCODING_AT + 1, 6), np.int64)
            used_bytes, count = _find_chunks(data, rows)
            if not count:
                if data.any():
                    raise DamageError("some chunks are damaged or cut off")
                return
            refs, first_ms, last_ms, is_late = rows[:count, :4].T.copy()
            contents = binaries_of(rows[:count, 4:].ravel(), data).take(arrow_of(2 * np.arange(count)))
            yield HeadChunks(refs, first_ms, last_ms, is_late > 0, contents)
            position += used_bytes


@kernel
def _find_chunks(data: MutU8, rows: MutI64x2D) -> tuple[int, int]:
    """Moves each chunk's encoding to just before its data. Returns the bytes and rows used."""
    size = len(data) - PADDING_BYTES - CHECKSUM_BYTES
    position = count = as_int(0)
    while True:
        start, end = read_text(data, position + _ENCODING_AT + 1, size)
        if end > size or not has_checksum(data, position, end, end):
            return position, count
        for column in range(3):
            rows[count, column] = big_endian(data, position + 8 * column)
        encoding = data[position + _ENCODING_AT]
        data[start - 1] = encoding & ~_OUT_OF_ORDER
        rows[count, 3], rows[count, 4], rows[count, 5] = encoding & _OUT_OF_ORDER, start - 1, end
        position, count = end + CHECKSUM_BYTES, count + 1
