"""A reply's body, ready to send."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from promlake.common.errors import QueryCancelledError
from promlake.common.units import KIB, MIB, format_duration, milliseconds

from .memory import MemoryPool
from .pieces import PIECE_BYTES, Pieces
from .refusals import SlowReaderError
from .run import Run
from .settings import GuardSettings
from .ticket import Ticket

__all__ = ["LongReply", "Reply", "SlowReaderError"]

Write = Callable[[bytes], Awaitable[None]]

_SLOWEST_BYTES_PER_SECOND = 128 * KIB
# A piece, the encoder's and the compressor's buffers, and the socket's.
_BUFFER_BYTES = 2 * MIB


class Reply:
    """A small reply is whole in `body`. Otherwise `body` is None, and it must be sent or closed."""

    def __init__(self, body: bytes | None, is_gzip: bool) -> None:
        self.body = body
        self.is_gzip = is_gzip

    async def send(self, write: Write) -> None:
        await write(self.body or b"")

    def close(self) -> None:
        """Free what it holds. Sending does so too."""


class LongReply(Reply):
    """Made piece by piece, no faster than the client reads. The read's memory stays charged meanwhile."""

    def __init__(
        self,
        run: Run,
        pieces: Pieces,
        ticket: Ticket,
        pool: MemoryPool,
        settings: GuardSettings,
        on_close: Callable[[BaseException | None], None],
    ) -> None:
        super().__init__(None, pieces.is_gzip)
        self._run = run
        self._pieces = pieces
        self._ticket = ticket
        self._pool = pool
        self._patience = settings.slow_reader_timeout
        self._on_close: Callable[[BaseException | None], None] | None = on_close
        self._seconds_behind = 0.0
        ticket.reply_bytes = pieces.plain_bytes
        pool.overdraw(_BUFFER_BYTES)

    async def send(self, write: Write) -> None:
        """If this raises, part of the reply is missing, and the connection must be aborted."""
        ticket, pieces = self._ticket, self._pieces
        make_piece = partial(self._run.more_pieces, pieces)
        try:
            while True:
                for start in range(0, len(pieces.current), PIECE_BYTES):
                    await self._write(write, pieces.current[start : start + PIECE_BYTES])
                if pieces.is_finished:
                    break
                async with ticket.waiting():
                    await asyncio.wrap_future(self._run.lane.senders.submit(ticket.client.key, make_piece))
                ticket.reply_bytes = pieces.plain_bytes
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

    def close(self) -> None:
        self._close(QueryCancelledError("the reply was not sent"))

    async def _write(self, write: Write, piece: bytes) -> None:
        start = time.monotonic()
        try:
            async with self._ticket.waiting(
                self._patience.total_seconds() - self._seconds_behind, self._too_slow
            ):
                await write(piece)
        finally:
            waited_seconds = time.monotonic() - start
            self._ticket.network_seconds += waited_seconds
        self._seconds_behind = max(
            self._seconds_behind + waited_seconds - len(piece) / _SLOWEST_BYTES_PER_SECOND, 0
        )

    def _too_slow(self) -> SlowReaderError:
        patience = format_duration(milliseconds(self._patience))
        return SlowReaderError(
            f"the client fell {patience} behind in reading its reply (slow_reader_timeout)"
        )

    def _close(self, error: BaseException | None) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            self._pool.give_back(_BUFFER_BYTES)
            on_close(error)
