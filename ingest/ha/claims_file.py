"""Keeps the claims across restarts, in a file that grows only when a series is new or changes replica.

The file is a list of checksummed blocks of records. A series' last record holds all its claims.
"""

import logging
import os
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable

from .claims import CLAIMS

logger = logging.getLogger(__name__)

RECORD = np.dtype([("fingerprint", "<u8", 2), ("starts_ms", "<i8", CLAIMS), ("owners", "<i4", CLAIMS)])
# How many records follow, the same with its bits inverted, and their CRC-32.
_HEADER = struct.Struct("<III")
_ALL_BITS = 0xFFFFFFFF


class ClaimsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        # None while the file's end is in doubt, as after a failed write. It must then be replaced.
        self.records: int | None = None

    def read(self) -> NDArray[np.void]:
        try:
            content = memoryview(self._path.read_bytes())
        except FileNotFoundError:
            return np.empty(0, RECORD)
        blocks, at = [], 0
        while at + _HEADER.size <= len(content):
            count, inverted, checksum = _HEADER.unpack_from(content, at)
            start, end = at + _HEADER.size, at + _HEADER.size + count * RECORD.itemsize
            is_header_whole = count ^ inverted == _ALL_BITS
            if is_header_whole and end > len(content):  # A crash cut it off, before its samples were stored.
                break
            if not is_header_whole or zlib.crc32(content[start:end]) != checksum:
                # The earlier blocks may have been overruled, so they are of no use either.
                logger.warning(
                    "%s is damaged, and is started afresh. No samples are lost, but those that an HA replica "
                    "sends for times before now may be stored beside the other replica's.",
                    self._path,
                )
                return np.empty(0, RECORD)
            blocks.append(content[start:end])
            at = end
        records = np.frombuffer(b"".join(blocks), RECORD)
        self.records = len(records) if at == len(content) else None
        return records

    def append(self, records: NDArray[np.void]) -> None:
        before, self.records = self.records, None
        assert before is not None
        with self._path.open("ab") as file:
            file.writelines(_block(records))
            file.flush()
            os.fsync(file.fileno())
        self.records = before + len(records)

    def replace(self, records: NDArray[np.void]) -> None:
        self.records = None
        durable.write_file(self._path, _block(records))
        self.records = len(records)


def _block(records: NDArray[np.void]) -> list[bytes | memoryview]:
    content = records.view(np.uint8).data
    return [_HEADER.pack(len(records), len(records) ^ _ALL_BITS, zlib.crc32(content)), content]
