"""Snappy and zstd bodies, decompressed within a limit."""

from contextlib import suppress

import cramjam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.errors import BadInputError
from promlake.common.units import MIB
from promlake.common.words import PADDING_BYTES

from .sizes import too_large

ENCODINGS = ("snappy", "zstd")

# Enough for vmagent's blocks. One buffer for every request stays in the processor's cache.
_KEPT_BUFFER_BYTES = 9 * MIB


class Decompressor:
    """For one thread. Each result is overwritten by the next."""

    def __init__(self) -> None:
        self._buffer = np.empty(_KEPT_BUFFER_BYTES + PADDING_BYTES, np.uint8)

    def decompress(self, body: bytes, encoding: str, max_bytes: int) -> NDArray[np.uint8]:
        """The message, followed by PADDING_BYTES of any value."""
        try:
            return self._snappy(body, max_bytes) if encoding == "snappy" else self._zstd(body, max_bytes)
        except (cramjam.DecompressionError, OSError) as error:
            raise BadInputError(
                f"the body is not valid {encoding} ({error}). Check Content-Encoding; Snappy must be in "
                "block format, not framed"
            ) from None

    def _snappy(self, body: bytes, max_bytes: int) -> NDArray[np.uint8]:
        size = cramjam.snappy.decompress_raw_len(body)
        if size > max_bytes:
            raise too_large(max_bytes)
        buffer = self._room_for(size)
        cramjam.snappy.decompress_raw_into(body, buffer[:size])
        return buffer[: size + PADDING_BYTES]

    def _zstd(self, body: bytes, max_bytes: int) -> NDArray[np.uint8]:
        # A frame need not declare its size, and more frames may follow it: only the buffer is a true bound.
        with suppress(cramjam.DecompressionError):
            size = cramjam.zstd.decompress_into(body, self._buffer[: min(_KEPT_BUFFER_BYTES, max_bytes)])
            return self._buffer[: size + PADDING_BYTES]
        # The body is large or damaged. Arrow's stream is slower, but tells the two apart.
        buffer = self._room_for(max_bytes)
        with pa.CompressedInputStream(pa.BufferReader(body), "zstd") as stream:
            size = stream.readinto(buffer[: max_bytes + 1])
        if size > max_bytes:
            raise too_large(max_bytes)
        return buffer[: size + PADDING_BYTES]

    def _room_for(self, size: int) -> NDArray[np.uint8]:
        return self._buffer if size <= _KEPT_BUFFER_BYTES else np.empty(size + PADDING_BYTES, np.uint8)
