"""A block's index, read from start to end in small pieces. Its postings are not needed."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.common.jit import I64, U8, MutI64, MutI64x2D, MutU8, kernel
from promlake.common.units import MIB
from promlake.common.words import PADDING_BYTES, as_int, borrowed
from promlake.ingest.history.span import TimeSpan
from promlake.ingest.wire import read_varint

from .binary import (
    CHECKSUM_BYTES,
    DamageError,
    ReportDamage,
    binaries_of,
    binary_buffers,
    checksum_of,
    ends_with_its_checksum,
    has_checksum,
    padded,
    read_at,
    read_ranges,
    read_signed,
    read_text,
)
from .keys import put_key_part

_MAGIC, _VERSION = b"\xba\xaa\xd7\x00", 2
_CONTENTS = struct.Struct(">6QI")
_ALIGNMENT_BYTES = 16
_READ_BYTES, _LARGEST_ENTRY_BYTES = MIB // 4, 64 * MIB
# Only the first symbol of each group has its place in memory.
_GROUP_SYMBOLS = 64


class IndexedSeries(NamedTuple):
    """Series `i` has the chunks `chunk_refs[chunk_offsets[i]:chunk_offsets[i + 1]]`."""

    ids: NDArray[np.int64]
    keys: pa.LargeBinaryArray
    chunk_offsets: NDArray[np.int64]
    chunk_refs: NDArray[np.int64]


class Index:
    """Raises DamageError or OSError unless it can be read. It keeps no file open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            header = read_at(file, 0, 5)
            contents = read_at(file, max(size_bytes - _CONTENTS.size, 0), _CONTENTS.size)
            if header[:4] != _MAGIC or len(contents) < _CONTENTS.size or not ends_with_its_checksum(contents):
                raise DamageError("its index is cut off or damaged")
            if header[4] != _VERSION:
                raise DamageError(f"its index has version {header[4]}, and only {_VERSION} is read")
            symbols, series, *others, _ = _CONTENTS.unpack(contents)
            if not symbols <= series <= size_bytes:
                raise DamageError("its index's table of contents is wrong")
            self._series_start = -(-series // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            self._series_end = min([size_bytes, *(offset for offset in others if offset >= series)])
            self._symbols_start = symbols
            # Checked now, so that a block's parents can stand in for it; kept only while it is read.
            self._symbol_count, _ = self._locate_symbols(file)
        self._groups: NDArray[np.int64] | None = None

    def forget(self) -> None:
        self._groups = None

    def series(self, span: TimeSpan, report: ReportDamage) -> Iterator[IndexedSeries]:
        """Those with chunks in the span, and only these chunks."""
        with self._path.open("rb") as file:
            if self._groups is None:
                _, self._groups = self._locate_symbols(file)
            position, wanted_bytes = self._series_start, _READ_BYTES
            while position + CHECKSUM_BYTES < self._series_end:
                content = read_at(file, position, min(wanted_bytes, self._series_end - position))
                is_all = len(content) < wanted_bytes or wanted_bytes >= _LARGEST_ENTRY_BYTES
                rows = np.zeros((len(content) // _ALIGNMENT_BYTES + 2, 3), np.int64)
                symbols, chunks = np.empty(len(content), np.int64), np.empty(len(content), np.int64)
                used_bytes, count, is_damaged = _read_series(
                    padded(content), is_all, self._symbol_count, *span, rows, symbols, chunks
                )
                if is_damaged:
                    report(f"{self._path}: some series are damaged")
                if count:
                    places, symbol_offsets, chunk_offsets = rows[: count + 1].T.copy()
                    keys = self._keys(file, self._groups, symbols[: symbol_offsets[-1]], symbol_offsets)
                    yield IndexedSeries(
                        (position + places[1:]) // _ALIGNMENT_BYTES, keys, chunk_offsets, chunks
                    )
                if is_all and not used_bytes:
                    raise DamageError("its index is cut off")
                position += used_bytes
                wanted_bytes = _READ_BYTES if used_bytes else 4 * wanted_bytes

    def _locate_symbols(self, file: IO[bytes]) -> tuple[int, NDArray[np.int64]]:
        """How many there are, and where each group starts and the last one ends."""
        header = read_at(file, self._symbols_start, 8)
        position, end = self._symbols_start + 8, self._symbols_start + 4 + int.from_bytes(header[:4])
        checksum, count, groups = checksum_of(padded(header[4:]), len(header[4:]), 0), 0, []
        wanted_bytes = _READ_BYTES
        while position < end <= self._series_start and wanted_bytes <= _LARGEST_ENTRY_BYTES:
            data = padded(read_at(file, position, min(wanted_bytes, end - position)))
            starts = np.empty(len(data) // _GROUP_SYMBOLS + 1, np.int64)
            used_bytes, count, found = _find_groups(data, count, starts)
            groups.append(position + starts[:found])
            checksum = checksum_of(data, used_bytes, checksum)
            position += used_bytes
            wanted_bytes = _READ_BYTES if used_bytes else 4 * wanted_bytes
        if position != end or checksum != int.from_bytes(read_at(file, end, CHECKSUM_BYTES)):
            raise DamageError("its index's symbols are damaged")
        return count, np.concatenate([*groups, [end]])

    def _keys(self, file: IO[bytes], groups: I64, symbols: I64, offsets: I64) -> pa.LargeBinaryArray:
        distinct, places = np.unique(symbols, return_inverse=True)
        wanted, group_places = np.unique(distinct // _GROUP_SYMBOLS, return_inverse=True)
        data, is_whole = read_ranges(file, groups[wanted], groups[wanted + 1] - groups[wanted])
        ends, out = np.zeros(len(distinct) + 1, np.int64), np.empty(len(data), np.uint8)
        numbers = group_places * _GROUP_SYMBOLS + distinct % _GROUP_SYMBOLS
        if not is_whole or not _copy_symbols(data, numbers, ends, out):
            raise DamageError("its index's symbols cannot be read")
        part_offsets, parts = binary_buffers(binaries_of(ends, out).take(arrow_of(places)))
        return binaries_of(part_offsets[offsets], parts)


@kernel
def _find_groups(data: U8, count: int, starts: MutI64) -> tuple[int, int, int]:
    """The bytes of whole symbols, the new count of symbols, and how many groups start here."""
    size = len(data) - PADDING_BYTES
    position = found = as_int(0)
    while True:
        _, stop = read_text(data, position, size)
        if stop > size:
            return position, count, found
        if count % _GROUP_SYMBOLS == 0:
            starts[found] = position
            found += 1
        position, count = stop, count + 1


@kernel
def _copy_symbols(data: U8, rising_numbers: I64, ends: MutI64, out: MutU8) -> bool:
    data, size = borrowed(data), len(data) - PADDING_BYTES
    start = stop = passed = as_int(0)
    for i in range(len(rising_numbers)):
        while passed <= rising_numbers[i]:
            start, stop = read_text(data, stop, size)
            passed += 1
        if stop > size:
            return False
        ends[i + 1] = put_key_part(out, ends[i], data, start, stop)
    return True


@kernel
def _read_series(
    data: U8,
    is_all: bool,
    symbol_count: int,
    start_ms: int,
    end_ms: int,
    rows: MutI64x2D,
    symbols: MutI64,
    chunks: MutI64,
) -> tuple[int, int, bool]:
    """From row 1: a series' position, and where its symbols and chunks end. Returns the bytes and rows used.

    After damage it tries each aligned position until a checksum fits.
    """
    data, size = borrowed(data), len(data) - PADDING_BYTES
    position = count = as_int(0)
    is_damaged = False
    while position + CHECKSUM_BYTES < size:
        at, end = read_text(data, position, size)
        if end + CHECKSUM_BYTES > size and not is_all:
            break
        is_intact = at < end <= size - CHECKSUM_BYTES and has_checksum(data, at, end, end)
        used_symbols, used_chunks = rows[count, 1], rows[count, 2]
        if is_intact:
            labels, at = read_varint(data, at, end)
            is_intact = 0 <= labels <= (end - at) // 2
            for _ in range(2 * labels if is_intact else 0):
                symbols[used_symbols], at = read_varint(data, at, end)
                is_intact &= 0 <= symbols[used_symbols] < symbol_count
                used_symbols += 1
            left, at = read_varint(data, at, end)
            last_ms = ref = as_int(0)
            for chunk in range(min(left, end - at)):
                gap_ms, at = read_varint(data, at, end) if chunk else read_signed(data, at, end)
                length_ms, at = read_varint(data, at, end)
                step, at = read_signed(data, at, end) if chunk else read_varint(data, at, end)
                last_ms, ref = last_ms + gap_ms + length_ms, ref + step
                if at <= end and last_ms - length_ms <= end_ms and last_ms >= start_ms:
                    chunks[used_chunks] = ref
                    used_chunks += 1
            is_intact &= at == end
        if is_intact and used_chunks > rows[count, 2]:
            count += 1
            rows[count, 0], rows[count, 1], rows[count, 2] = position, used_symbols, used_chunks
        is_damaged |= not is_intact
        position = (end + CHECKSUM_BYTES - 1 if is_intact else position) // _ALIGNMENT_BYTES + 1
        position *= _ALIGNMENT_BYTES
    return position, count, is_damaged
