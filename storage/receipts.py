"""A receipt says how much of a log file was acknowledged, so that a file that shrank or went is noticed.

It is written after the log's fsync, and is never synced itself. A power cut can leave it behind the log, but
never ahead. It is removed before its log file.
"""

import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from promlake.common import durable
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS

RECEIPTS = "receipts"

_VERSION = 1
_FIELDS = struct.Struct("<HQQqq")  # Version, the log file's number, and the fields of Receipt.


class Receipt(NamedTuple):
    size_bytes: int = 0
    min_ts_ms: int = MAX_TIME_MS
    max_ts_ms: int = MIN_TIME_MS

    def encode(self, number: int) -> bytes:
        fields = _FIELDS.pack(_VERSION, number, *self)
        return fields + zlib.crc32(fields).to_bytes(4, "little")


def receipt_folder(log_folder: Path) -> Path:
    return log_folder.with_name(RECEIPTS)


def receipt_path(log_path: Path) -> Path:
    return receipt_folder(log_path.parent) / log_path.name


def read_receipt(log_path: Path) -> Receipt:
    """One that is absent or torn claims nothing."""
    try:
        content = receipt_path(log_path).read_bytes()
        receipt = Receipt(*_FIELDS.unpack_from(content)[2:])
        return receipt if receipt.encode(int(log_path.stem)) == content else Receipt()
    except (FileNotFoundError, struct.error, ValueError):
        return Receipt()


def span_from(log_path: Path) -> tuple[int, int]:
    """The times in this file and in later ones, whose rows may belong to series that it introduced."""
    names = [name for name in durable.list_names(receipt_folder(log_path.parent)) if name >= log_path.name]
    receipts = [Receipt(), *(read_receipt(log_path.with_name(name)) for name in names)]
    return min(r.min_ts_ms for r in receipts), max(r.max_ts_ms for r in receipts)
