"""Writes the fields of remote write 1.0, and gathers them into bodies of a size that is stored quickly."""

import functools
import struct
from collections.abc import Mapping, Sequence

import cramjam

from promlake.common.errors import TooLargeError
from promlake.common.units import MIB, format_bytes

STALE = struct.pack("<Q", 0x7FF0000000000002)
_BODY_BYTES = 2 * MIB
# OTLP has a resource's and a histogram's labels once, and remote write has them for each series.
_MOST_EXPANSION = 4

double = struct.Struct("<d").pack


@functools.lru_cache(maxsize=4096)
def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def delimited(field: int, content: bytes) -> bytes:
    return varint(field << 3 | 2) + varint(len(content)) + content


def label(name: str, value: str) -> bytes:
    return delimited(1, delimited(1, name.encode()) + delimited(2, value.encode()))


def labels(values: Mapping[str, str]) -> bytes:
    return b"".join([label(name, value) for name, value in values.items()])


@functools.lru_cache(maxsize=256)
def sample_at(time_ms: int) -> bytes:
    """A sample without its last 8 bytes, which are its value."""
    return delimited(2, b"\x10" + varint(time_ms) + b"\x09" + bytes(8))[:-8]


def exemplar(values: Mapping[str, str], value: float, time_ms: int) -> bytes:
    return delimited(3, labels(values) + b"\x11" + double(value) + b"\x18" + varint(time_ms))


def histogram(
    count: float,
    total: float,
    schema: int,
    zero_threshold: float,
    zero_count: float,
    sides: bytes,
    time_ms: int,
) -> bytes:
    """With counts as doubles. `sides` are made by `buckets`."""
    numbers = struct.pack("<BdBdBdBd", 0x11, count, 0x19, total, 0x29, zero_threshold, 0x39, zero_count)
    return delimited(4, numbers + b"\x20" + _signed(schema) + sides + b"\x78" + varint(time_ms))


def buckets(is_positive: bool, first_index: int, counts: Sequence[int]) -> bytes:
    if not counts:
        return b""
    spans_field = 11 if is_positive else 8
    span = b"\x08" + _signed(first_index) + b"\x10" + varint(len(counts))
    return delimited(spans_field, span) + delimited(spans_field + 2, struct.pack(f"<{len(counts)}d", *counts))


def _signed(number: int) -> bytes:
    return varint(number << 1 ^ number >> 63)


class Bodies:
    """Raises TooLargeError as soon as it is given more than the limits allow."""

    def __init__(self, max_samples: int, max_decompressed_bytes: int) -> None:
        self.samples = 0
        self._max_samples = max_samples
        self._max_bytes = max_decompressed_bytes
        # A bucket of a native histogram counts twice against the receiver's limit, at most.
        self._body_bytes = min(_BODY_BYTES, max_decompressed_bytes // 4)
        self._bodies: list[bytes] = []
        self._open = bytearray()
        self._closed_bytes = 0

    def add_series(self, fields: bytes) -> None:
        """A series with one sample."""
        self.samples += 1
        self._open += b"\x0a" + varint(len(fields)) + fields
        if len(self._open) >= self._body_bytes:
            self._close_body()

    def add_metadata(self, type_number: int, name: str, description: str, unit: str) -> None:
        texts = delimited(2, name.encode()) + delimited(4, description.encode()) + delimited(5, unit.encode())
        self._open += delimited(3, bytes([1 << 3, type_number]) + texts)

    def take(self) -> list[bytes]:
        """What was added since the last call."""
        if self._open:
            self._close_body()
        taken, self._bodies = self._bodies, []
        return taken

    def _close_body(self) -> None:
        self._closed_bytes += len(self._open)
        if self.samples > self._max_samples:
            raise TooLargeError(
                f"the request has more samples than max_write_samples ({self._max_samples}). "
                "Send smaller batches or raise the setting"
            )
        if self._closed_bytes > _MOST_EXPANSION * self._max_bytes:
            raise TooLargeError(
                f"the request's series expand to more than {_MOST_EXPANSION} times "
                f"max_write_decompressed_size ({format_bytes(self._max_bytes)}). "
                "Send smaller batches or raise the setting"
            )
        self._bodies.append(bytes(cramjam.snappy.compress_raw(self._open)))
        self._open = bytearray()
