"""Reading a request's body, within bounds of size and time."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from promlake.common.errors import RetryLaterError
from promlake.common.units import MIB

from .exchange import Exchange

BODY_TIMEOUT_SECONDS = 60
_MIN_BUDGET_BYTES = 64 * MIB


@dataclass(eq=False, slots=True)
class _UnfinishedBody:
    deadline: asyncio.Timeout
    content: bytearray = field(default_factory=bytearray)
    is_dropped: bool = False


class BufferBudget:
    """Bounds the bytes held for one kind of request, each and in total. Used from the event loop only.

    When it is full, the bodies that have been arriving for longest are dropped, so that stalled and
    trickling clients cost only themselves.
    """

    def __init__(self, max_request_bytes: Callable[[], int], check_size: Callable[[int], None]) -> None:
        """`check_size` raises for a body over the maximum."""
        self._check_size = check_size
        self._max_request_bytes = max_request_bytes
        self._held_bytes = 0
        # The oldest first.
        self._unfinished: dict[_UnfinishedBody, None] = {}

    def take(self, size_bytes: int) -> None:
        while self._held_bytes + size_bytes > max(_MIN_BUDGET_BYTES, 2 * self._max_request_bytes()):
            if not self._unfinished:
                raise RetryLaterError("too many large requests are arriving at once; try again shortly")
            oldest = next(iter(self._unfinished))
            self._release(oldest)
            oldest.is_dropped = True
            if not oldest.deadline.expired():
                oldest.deadline.reschedule(0)
        self._held_bytes += size_bytes

    def give_back(self, size_bytes: int) -> None:
        self._held_bytes -= size_bytes

    async def read_body(self, exchange: Exchange) -> bytes:
        """The caller gives its length back. Bytes count as they arrive, so a mere promise holds nothing."""
        if exchange.is_whole:
            self._check_size(exchange.unread_bytes)
            self.take(exchange.unread_bytes)
            return exchange.take_arrived()
        self._check_size(int(exchange.headers.get(b"content-length", 0)))
        body = _UnfinishedBody(asyncio.timeout(BODY_TIMEOUT_SECONDS))
        try:
            async with body.deadline:
                return await self._receive_all(body, exchange)
        except TimeoutError:
            if body.is_dropped:
                raise RetryLaterError(
                    "the body was arriving too slowly, and others needed its memory; try again"
                ) from None
            raise RetryLaterError(f"the body did not arrive within {BODY_TIMEOUT_SECONDS} s") from None
        finally:
            self._release(body)

    async def _receive_all(self, body: _UnfinishedBody, exchange: Exchange) -> bytes:
        while not body.is_dropped:
            piece = await exchange.receive()
            self._check_size(len(body.content) + len(piece))
            self.take(len(piece))
            if body.is_dropped:
                self.give_back(len(piece))
            elif not exchange.is_whole:
                body.content += piece
                self._unfinished[body] = None
            else:
                whole = b"".join((body.content, piece)) if body.content else piece
                body.content.clear()
                return whole
        raise TimeoutError

    def _release(self, body: _UnfinishedBody) -> None:
        self._unfinished.pop(body, None)
        self.give_back(len(body.content))
        body.content.clear()
