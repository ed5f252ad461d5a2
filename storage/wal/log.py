"""The write-ahead log: checksummed records in numbered files.

Each record is a 40-byte header, laid out by `_FIELDS`, and a body that `records.py` encodes. Only the writer
appends, under its lock. Any process may read.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from isal.isal_zlib import crc32

from promlake.common import durable
from promlake.common.units import MIB, now_ms
from promlake.storage.receipts import Receipt, read_receipt, receipt_folder, receipt_path, span_from

from .records import PointsRecord, Record, Registration, decode, encode

_VERSION = 1
_MAGIC = b"\x89PLK"
# Magic, version, kind, body length, first and last time, the body's CRC-32; then the CRC-32 of all that.
_FIELDS = struct.Struct("<4sHHQqqI")
_HEADER_BYTES = _FIELDS.size + 4
_NAME = re.compile(r"[0-9]{16}\.log")
_sync_data = "fdatasync" if hasattr(os, "fdatasync") else "fsync"


@dataclass(frozen=True)
class TornTail:
    """From `offset` on, a write that never finished, and so was never acknowledged."""

    offset: int


@dataclass(frozen=True)
class DamagedRecord:
    """`span_ms` is the time range that it held, if its header is intact. It is empty if no rows were lost."""

    offset: int
    span_ms: tuple[int, int] | None


@dataclass(frozen=True)
class LostTail(DamagedRecord):
    """From `offset` on, records that were acknowledged and are gone."""

    lost_bytes: int

    @property
    def reason(self) -> str:
        return f"has lost {self.lost_bytes:,} bytes of acknowledged writes"


def log_files(folder: Path) -> list[Path]:
    return [folder / name for name in durable.list_names(folder) if _NAME.fullmatch(name)]


@contextlib.contextmanager
def opened_log(folder: Path) -> Iterator[list[BinaryIO]]:
    """All files at once, so that a server cannot take one away later.

    One that is gone was flushed, unless its receipt is still there. Then it reads as an empty file.
    """
    with contextlib.ExitStack() as stack:
        files: list[BinaryIO] = []
        for path in _known_files(folder):
            try:
                files.append(stack.enter_context(path.open("rb")))
            except FileNotFoundError:
                if receipt_path(path).exists():
                    files.append(stack.enter_context(open(path, "rb", opener=_open_nothing)))
        yield files


def remove_log(folder: Path, paths: Iterable[Path]) -> None:
    """Receipts first, or a crash in between would look like a loss."""
    paths = sorted(paths)
    for parent in (receipt_folder(folder), folder):
        for path in paths:
            (parent / path.name).unlink(missing_ok=True)
        durable.make_folder(parent)
        durable.sync(parent)


def _known_files(folder: Path) -> list[Path]:
    return sorted({folder / path.name for path in [*log_files(folder), *log_files(receipt_folder(folder))]})


def _open_nothing(path: str, flags: int) -> int:
    return os.open(os.devnull, flags)


class LogWriter:
    """Appends to one file at a time, created on first use. Not thread-safe."""

    def __init__(self, folder: Path, *, with_receipts: bool = False) -> None:
        self._folder = folder
        self._with_receipts = with_receipts
        # From the clock, so that a name in the quarantine is not used again.
        self._number = max([now_ms(), *(int(path.stem) for path in _known_files(folder))])
        self._descriptor: int | None = None
        self._size_bytes = 0
        self._receipt = Receipt()
        self._receipt_descriptor: int | None = None

    @property
    def path(self) -> Path:
        return self._folder / f"{self._number:016d}.log"

    def append(self, records: Sequence[Record]) -> int:
        """Make the records durable in `path`, and return their size. After an OSError none of them counts."""
        data = memoryview(b"".join(piece for record in records for piece in _frame(record)))
        try:
            descriptor = self._open() if self._descriptor is None else self._descriptor
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], self._size_bytes + written)
            getattr(os, _sync_data)(descriptor)
        except OSError:
            self._abandon()
            raise
        self._size_bytes += len(data)
        if self._with_receipts:
            self._write_receipt(records)
        return len(data)

    def close(self) -> None:
        """The next append starts a new file."""
        for descriptor in (self._descriptor, self._receipt_descriptor):
            if descriptor is not None:
                with contextlib.suppress(OSError):  # All that counts was already synced.
                    os.close(descriptor)
        self._descriptor = self._receipt_descriptor = None
        self._size_bytes, self._receipt = 0, Receipt()

    def _write_receipt(self, records: Sequence[Record]) -> None:
        _, min_ts_ms, max_ts_ms = self._receipt
        for record in records:
            if isinstance(record, PointsRecord):
                min_ts_ms, max_ts_ms = min(min_ts_ms, record.min_ts_ms), max(max_ts_ms, record.max_ts_ms)
        self._receipt = Receipt(self._size_bytes, min_ts_ms, max_ts_ms)
        with contextlib.suppress(OSError):  # The records are durable, and the next append tries again.
            if self._receipt_descriptor is None:
                self._receipt_descriptor = os.open(receipt_path(self.path), os.O_WRONLY | os.O_CREAT, 0o644)
            os.pwrite(self._receipt_descriptor, self._receipt.encode(self._number), 0)

    def _open(self) -> int:
        self._number += 1
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        durable.sync(self._folder)
        return self._descriptor

    def _abandon(self) -> None:
        # After a failed fsync the kernel may call lost pages clean, so this file is never written again.
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                if self._size_bytes:
                    os.ftruncate(self._descriptor, self._size_bytes)
                else:
                    self.path.unlink()
        self.close()


def read_log(file: BinaryIO) -> Iterator[Record | TornTail | DamagedRecord]:
    """Every intact record, one at a time, and what lies between and after them."""
    path = Path(file.name)
    acknowledged_bytes = read_receipt(path).size_bytes  # Before the size, which a server may be raising.
    end = size_bytes = os.fstat(file.fileno()).st_size
    for item in _read_records(file, size_bytes):
        if isinstance(item, TornTail):
            end = item.offset
        else:
            yield item
    if end < acknowledged_bytes:
        yield LostTail(end, span_from(path), acknowledged_bytes - end)
    elif end < size_bytes:
        yield TornTail(end)


def _read_records(file: BinaryIO, size_bytes: int) -> Iterator[Record | TornTail | DamagedRecord]:
    offset, last_series_header = 0, b""
    while offset < size_bytes:
        file.seek(offset)
        header = file.read(_HEADER_BYTES)
        if len(header) < _HEADER_BYTES:
            yield TornTail(offset)
            return
        if not _is_intact(header):
            following = _find_header(file, offset + 1)
            # One flipped bit leaves either the magic or the rest intact. A torn write leaves a stub or zeros.
            was_header = (header.startswith(_MAGIC) and any(header[-8:])) or _is_intact(_MAGIC + header[4:])
            yield DamagedRecord(offset, None) if following is not None or was_header else TornTail(offset)
            offset = size_bytes if following is None else following
            continue
        _, version, kind, length, min_ts_ms, max_ts_ms, checksum = _FIELDS.unpack_from(header)
        durable.require_known_version(file.name, version, _VERSION)
        body = file.read(length)
        if len(body) < length:
            yield TornTail(offset)
            return
        if crc32(body) != checksum:
            has_copy = header == last_series_header or (
                file.read(_HEADER_BYTES) == header and crc32(file.read(length)) == checksum
            )
            yield DamagedRecord(offset, (0, -1) if has_copy else (min_ts_ms, max_ts_ms))
        elif header != last_series_header:
            yield (record := decode(kind, min_ts_ms, max_ts_ms, body))
            last_series_header = header if isinstance(record, Registration) else b""
        offset += _HEADER_BYTES + length


def _frame(record: Record) -> list[bytes]:
    kind, min_ts_ms, max_ts_ms, arrays = encode(record)
    body = b"".join(arrays)  # Each checksum lets go of the GIL.
    fields = _FIELDS.pack(_MAGIC, _VERSION, kind, len(body), min_ts_ms, max_ts_ms, crc32(body))
    pieces = [fields, crc32(fields).to_bytes(4, "little"), body]
    # Twice, since all later rows of these series would be lost with it.
    return 2 * pieces if isinstance(record, Registration) else pieces


def _is_intact(header: bytes) -> bool:
    return (
        len(header) == _HEADER_BYTES
        and header.startswith(_MAGIC)
        and crc32(header[:-4]) == int.from_bytes(header[-4:], "little")
    )


def _find_header(file: BinaryIO, offset: int) -> int | None:
    while True:
        file.seek(offset)
        block = file.read(MIB + _HEADER_BYTES)
        found = block.find(_MAGIC)
        while found >= 0:
            if _is_intact(block[found : found + _HEADER_BYTES]):
                return offset + found
            found = block.find(_MAGIC, found + 1)
        if len(block) <= MIB:
            return None
        offset += MIB
