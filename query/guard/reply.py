"""A reply's body, ready to send. Used only on the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from promlake.common.errors import QueryCancelledError
from promlake.common.units import KIB, MIB, format_duration, milliseconds

from .lanes import Size
from .pieces import PIECE_BYTES, Pieces
from .refusals import SlowReaderError
from .request import ReadRequest
from .run import Run
from .settings import GuardSettings

Write = Callable[[bytes], Awaitable[None]]

_SLOWEST_BYTES_PER_SECOND = 128 * KIB
# A piece, the encoder's and the compressor's buffers, and the socket's.
_BUFFER_BYTES = 2 * MIB


class Reply:
    """A small reply is whole in `body`. Otherwise `body` is None, and it must be sent or closed."""

    def __init__(self, body: bytes | None, is_gzip: bool, settings: GuardSettings) -> None:
        self.body = body
        self.is_gzip = is_gzip
        self.patience_seconds = settings.slow_reader_timeout.total_seconds()

    async def send(self, write: Write) -> None:
        await write(self.body or b"")

    def close(self) -> None:
        """Free what it holds. Sending does so too."""


class LongReply(Reply):
    """Made piece by piece, no faster than the client reads. The read's memory stays charged meanwhile."""

    def __init__(
        self, request: ReadRequest, run: Run, on_close: Callable[[BaseException | None], None]
    ) -> None:
        assert run.pieces
        super().__init__(None, run.pieces.is_gzip, request.settings)
        self._request, self._run = request, run
        self._on_close: Callable[[BaseException | None], None] | None = on_close
        self._seconds_behind = 0.0
        run.context.pool.overdraw(_BUFFER_BYTES)

    async def send(self, write: Write) -> None:
        """If this raises, part of the reply is missing, and the connection must be aborted."""
        # Only one request can continue the reply that the run began.
        begun = None if self._request.is_follower else self._run.pieces
        try:
            pieces = begun or await self._next_piece(None)
            while True:
                self._request.reply_bytes = pieces.plain_bytes
                for start in range(0, len(pieces.current), PIECE_BYTES):
                    await self._write(write, pieces.current[start : start + PIECE_BYTES])
                if pieces.is_finished:
                    break
                await self._next_piece(pieces)
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

    def close(self) -> None:
        self._close(QueryCancelledError("the reply was not sent"))

    async def _next_piece(self, pieces: Pieces | None) -> Pieces:
        request, run = self._request, self._run
        request.check_wanted()
        queue = run.context.lanes.queues[run.queue.lane, Size.PIECE]
        making = queue.submit(request.client.key, partial(run.next_piece, pieces))
        try:
            return await request.wait_for(making, request.check_wanted)
        finally:
            making.cancel()

    async def _write(self, write: Write, piece: bytes) -> None:
        patience, start = self._request.settings.slow_reader_timeout, time.monotonic()

        def seconds_left() -> float:
            if (left := start + patience.total_seconds() - self._seconds_behind - time.monotonic()) > 0:
                return left
            behind = format_duration(milliseconds(patience))
            raise SlowReaderError(
                f"the client fell {behind} behind in reading its reply (slow_reader_timeout)"
            )

        sending = asyncio.ensure_future(write(piece))
        try:
            await self._request.wait_for(sending, seconds_left)
        finally:
            sending.cancel()
        self._request.network_seconds += time.monotonic() - start
        lost_seconds = time.monotonic() - start - len(piece) / _SLOWEST_BYTES_PER_SECOND
        self._seconds_behind = max(self._seconds_behind + lost_seconds, 0)

    def _close(self, error: BaseException | None) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            self._run.context.pool.give_back(_BUFFER_BYTES)
            on_close(error)
