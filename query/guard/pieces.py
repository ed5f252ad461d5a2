"""Cuts a reply into pieces that are worth a trip to the event loop, and compresses them."""

from collections.abc import Callable, Iterable

# Three times as fast as zlib at the same size, on a reply of 400,000 points.
from isal import isal_zlib

from promlake.common.units import KIB

from .refusals import check_reply_bytes

PIECE_BYTES = 256 * KIB
_SMALLEST_GZIPPED_BYTES = KIB
_LEVEL = 1
_GZIP_FRAMING = 16 + isal_zlib.MAX_WBITS


class Pieces:
    """The first piece is made at once, so that a small reply is whole and an early error is a clean one."""

    def __init__(
        self, chunks: Iterable[bytes], may_gzip: bool, checkpoint: Callable[[], None], max_bytes: int
    ) -> None:
        self.is_finished = False
        self.plain_bytes = 0
        self._chunks = iter(chunks)
        self._checkpoint = checkpoint
        self._max_bytes = max_bytes
        try:
            plain = self._gather()
        except BaseException:
            self.close()
            raise
        self.is_gzip = may_gzip and len(plain) >= _SMALLEST_GZIPPED_BYTES
        self._compressor = isal_zlib.compressobj(_LEVEL, wbits=_GZIP_FRAMING) if self.is_gzip else None
        self.is_whole = self.is_finished
        self.current = self._compress(plain)

    def advance(self) -> None:
        self.current = self._compress(self._gather())

    def close(self) -> None:
        if close := getattr(self._chunks, "close", None):
            close()

    def _gather(self) -> bytes:
        gathered, size_bytes = [], 0
        for chunk in self._chunks:
            self._checkpoint()
            gathered.append(chunk)
            size_bytes += len(chunk)
            if size_bytes >= PIECE_BYTES:
                break
        else:
            self.is_finished = True
        self.plain_bytes += size_bytes
        check_reply_bytes(self.plain_bytes, self._max_bytes)
        return b"".join(gathered)

    def _compress(self, plain: bytes) -> bytes:
        if self._compressor is None:
            return plain
        return self._compressor.compress(plain) + (self._compressor.flush() if self.is_finished else b"")
