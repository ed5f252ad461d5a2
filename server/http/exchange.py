"""One request and its reply, as handlers see them. Used from the event loop only."""

from __future__ import annotations

import asyncio
import functools
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from email.utils import formatdate
from http import HTTPStatus
from typing import TYPE_CHECKING, Protocol

from .statuses import SmallReply

if TYPE_CHECKING:
    from promlake.query.guard.view import View

    from .credentials import Account

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class ClientLeftError(Exception):
    """Nobody is there to answer."""


class Wire(Protocol):
    """What an exchange needs of its connection."""

    address: str
    is_lost: bool
    is_writable: asyncio.Event
    write_stall_seconds: float

    def write(self, data: bytes) -> None: ...

    def more_input(self) -> Awaitable[None]: ...

    def reset_on_close(self, will_reset: bool) -> None: ...


class Exchange:
    """It begins when the request's head has arrived. The names in `headers` are in lower case."""

    # Set by access control. A request may then narrow its `view`.
    account: Account
    view: View | None
    # Set by whoever has read it.
    body = b""
    # Whether all of the body has arrived, and whether its client waits to be asked for it.
    is_whole = awaits_continue = False
    # Whether its handler is cancelled when the client hangs up.
    is_cancellable = False
    # HTTP/1.0 does not: there, a long reply ends with its connection.
    takes_chunks = True
    # 0 until the reply begins.
    status = 0
    is_answered = False

    def __init__(
        self, connection: Wire, method: str, path: str, query: bytes, headers: dict[bytes, bytes]
    ) -> None:
        self.connection = connection
        self.method, self.path, self.query, self.headers = method, path, query, headers
        self.keeps_alive = True
        # The part of the body that has arrived, and that nobody has taken.
        self.unread: list[bytes] = []
        self.unread_bytes = 0

    def take_arrived(self) -> bytes:
        piece = b"".join(self.unread)
        self.unread, self.unread_bytes = [], 0
        return piece

    async def receive(self) -> bytes:
        """The next piece of the body. It is the last if the request `is_whole` by then."""
        while not (self.unread or self.is_whole):
            if self.awaits_continue:
                self.awaits_continue = False
                self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if self.connection.is_lost:
                raise ClientLeftError
            await self.connection.more_input()
        return self.take_arrived()

    def send(self, reply: SmallReply) -> None:
        lines = header_lines((name.encode(), value.encode()) for name, value in reply.headers.items())
        self.send_whole(reply.status, lines, reply.body)

    def send_whole(self, status: int, lines: bytes, body: bytes) -> None:
        """`lines` are from `header_lines`."""
        length = b"" if status == 204 else b"content-length: %d\r\n" % len(body)
        head = self._head(status, lines + length)
        self.connection.write(head if self.method == "HEAD" else head + body)
        self.is_answered = True

    def begin_chunks(self, lines: bytes) -> None:
        """Unless `end_chunks` follows, the connection is broken off, so that half cannot pass as whole."""
        if not self.takes_chunks:
            self.connection.reset_on_close(True)
        self.connection.write(self._head(200, lines + b"transfer-encoding: chunked\r\n" * self.takes_chunks))

    async def send_chunk(self, chunk: bytes) -> None:
        await self.connection.is_writable.wait()
        if chunk:
            self.connection.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self.takes_chunks else chunk)

    def end_chunks(self) -> None:
        if self.takes_chunks:
            self.connection.write(b"0\r\n\r\n")
        else:
            self.connection.reset_on_close(False)
        self.is_answered = True

    def _head(self, status: int, lines: bytes) -> bytes:
        self.status = status
        # A client that was never asked for its body may send it, or its next request.
        if self.awaits_continue and not self.is_whole:
            self.keeps_alive = False
        ending = b"\r\n" if self.keeps_alive else b"connection: close\r\n\r\n"
        return _first_lines(status, int(time.time())) + lines + ending


Handler = Callable[[Exchange], Awaitable[None]]


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    lines = [name + b": " + value for name, value in headers]
    if _CONTROL_CHARACTER.search(b"".join(lines)):
        raise ValueError("a header of the reply has a control character")
    return b"\r\n".join([*lines, b""])


@functools.lru_cache(maxsize=16)
def _first_lines(status: int, time_seconds: int) -> bytes:
    date = formatdate(time_seconds, usegmt=True).encode()
    phrase = _PHRASES.get(status, b"")
    return b"HTTP/1.1 %d %b\r\ndate: %b\r\nx-content-type-options: nosniff\r\n" % (status, phrase, date)
