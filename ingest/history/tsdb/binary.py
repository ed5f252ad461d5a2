"""Files, checksums and big-endian numbers. Files are read, never mapped, so that they take no memory."""

import os
from collections.abc import Callable
from typing import IO

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import numpy_of, offsets_of
from promlake.common.crc32c import crc32c
from promlake.common.jit import I64, U8, MutBools, MutU8, helper, kernel
from promlake.common.words import PADDING_BYTES, as_int, borrowed, copy_bytes, word_at
from promlake.ingest.wire import read_varint, unzigzag

CHECKSUM_BYTES = 4
_READ_AHEAD_BYTES = 4096
_pread = numba.types.ExternalFunction(
    "pread", numba.int64(numba.int32, numba.uintp, numba.int64, numba.int64)
)

# Takes a sentence about something that could not be read. The same one may come many times.
ReportDamage = Callable[[str], None]


class DamageError(Exception):
    """A whole file cannot be used."""


def padded(content: bytes) -> NDArray[np.uint8]:
    """With the spare bytes at the end that every kernel here needs."""
    return np.frombuffer(bytearray(content) + bytes(PADDING_BYTES), np.uint8)


def read_at(file: IO[bytes], offset: int, size_bytes: int) -> bytes:
    return os.pread(file.fileno(), size_bytes, offset)


def read_ranges(file: IO[bytes], starts: I64, lengths: I64) -> tuple[NDArray[np.uint8], bool]:
    """One after another and padded, and whether all could be read. The others are zeros."""
    out = np.zeros(int(lengths.sum()) + PADDING_BYTES, np.uint8)
    ahead = np.empty(_READ_AHEAD_BYTES + PADDING_BYTES, np.uint8)
    return out, _read_ranges(file.fileno(), np.ascontiguousarray(starts), offsets_of(lengths), ahead, out)


def binaries_of(offsets: I64, data: U8) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def binary_buffers(binaries: pa.LargeBinaryArray) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The offsets, from 0, and just the bytes that they cover."""
    if len(binaries) == 0:
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offset_buffer, data = binaries.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(binaries) + 1, 8 * binaries.offset)
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def integers_of(column: pa.ChunkedArray) -> NDArray[np.int64]:
    return numpy_of(column.combine_chunks(), np.int64)


@kernel
def _read_ranges(descriptor: int, starts: I64, offsets: I64, ahead: MutU8, out: MutU8) -> bool:
    ahead_start = ahead_end = 0
    is_whole = True
    for i in range(len(starts)):
        start, length = starts[i], offsets[i + 1] - offsets[i]
        if length > _READ_AHEAD_BYTES:
            is_whole &= _pread(descriptor, out.ctypes.data + np.uint64(offsets[i]), length, start) == length
        elif length:
            if start < ahead_start or start + length > ahead_end:
                ahead_start = start
                ahead_end = start + _pread(descriptor, ahead.ctypes.data, _READ_AHEAD_BYTES, start)
            if start >= 0 and length <= ahead_end - start:
                copy_bytes(ahead, start - ahead_start, length, out, offsets[i])
            else:
                is_whole = False
    return is_whole


@helper
def big_endian(data: U8, position: int) -> int:
    """Eight bytes. Past the end it gives the last ones, so a caller need only check its position later."""
    word = as_int(word_at(data, min(position, len(data) - 8)))
    word = (word & 0x00FF00FF00FF00FF) << 8 | (word >> 8) & 0x00FF00FF00FF00FF
    word = (word & 0x0000FFFF0000FFFF) << 16 | (word >> 16) & 0x0000FFFF0000FFFF
    return word << 32 | (word >> 32) & 0xFFFFFFFF


@helper
def read_signed(data: U8, position: int, end: int) -> tuple[int, int]:
    number, position = read_varint(data, position, end)
    return unzigzag(number), position


@helper
def read_text(data: U8, position: int, end: int) -> tuple[int, int]:
    """Where the bytes after a length start and stop. They stop past `end` if they do not fit."""
    length, start = read_varint(data, position, end)
    return start, start + length if 0 <= length <= end - start else end + 1


@helper
def has_checksum(data: U8, start: int, end: int, checksum_at: int) -> bool:
    return crc32c(data, start, end, as_int(0)) == (big_endian(data, checksum_at) >> 32) & 0xFFFFFFFF


@kernel
def checksum_of(data: U8, size_bytes: int, earlier: int) -> int:
    return crc32c(data, as_int(0), size_bytes, earlier)


@kernel
def mark_intact(data: U8, starts: I64, ends: I64, is_intact: MutBools) -> None:
    """Each range is followed by its checksum."""
    data = borrowed(data)
    for i in range(len(starts)):
        is_intact[i] = starts[i] < ends[i] and has_checksum(data, starts[i], ends[i], ends[i])


def ends_with_its_checksum(content: bytes) -> bool:
    size_bytes = len(content) - CHECKSUM_BYTES
    return size_bytes >= 0 and checksum_of(padded(content), size_bytes, 0) == int.from_bytes(
        content[size_bytes:]
    )
