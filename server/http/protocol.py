"""One HTTP/1.1 connection. httptools parses it, and one task answers its requests in turn.

- A URL may be longer than the 65,535 bytes that httptools parses, as Grafana's are on a large fleet.
- The head of a request, which is its URL and headers, is limited in size and in time.
- A client that never sends a request, or stops taking its reply, is cut off.
- `ConnectionLimiter` learns when it is the client's turn, and closes those that have waited longest.

All of it runs on the event loop. The parser calls the methods whose names start with `on_`.
"""

import asyncio
import logging
import socket
import struct
from collections import deque
from collections.abc import Hashable
from typing import cast
from urllib.parse import quote, unquote

import httptools

from promlake.common.units import KIB, MIB, format_bytes

from .connections import STALL_SECONDS, ConnectionLimiter
from .exchange import Exchange, Handler, header_lines
from .statuses import error_reply, text_reply

logger = logging.getLogger(__name__)

# Grafana puts a variable with every node of a fleet into a GET URL: 300 KB for 7,500 nodes.
MAX_HEAD_BYTES = 4 * MIB
MAX_UNFINISHED_HEAD_BYTES = 64 * MIB
_MOST_UNREAD_BYTES = 128 * KIB
# Longer than Prometheus keeps an idle connection, so that it never writes to one that is being closed.
_KEEP_ALIVE_SECONDS = 330
_TLS_GOODBYE_SECONDS = 1.0


class UnfinishedHeads:
    """The heads that are still arriving, over all connections. When they hold too much, the oldest go."""

    def __init__(self) -> None:
        # The oldest first.
        self._bytes_of: dict[asyncio.Transport, int] = {}
        self._total_bytes = 0

    def add(self, transport: asyncio.Transport, size_bytes: int) -> int:
        """Returns the size of this connection's head so far."""
        head_bytes = self._bytes_of[transport] = self._bytes_of.get(transport, 0) + size_bytes
        self._total_bytes += size_bytes
        while self._total_bytes > MAX_UNFINISHED_HEAD_BYTES:
            oldest = next(iter(self._bytes_of))
            self.remove(oldest)
            oldest.abort()
        return head_bytes

    def remove(self, transport: asyncio.Transport) -> None:
        self._total_bytes -= self._bytes_of.pop(transport, 0)


class Connection(asyncio.Protocol):
    """`key` is how `limiter` knows it. It is in `opened` until it is lost and its last handler has ended."""

    transport: asyncio.Transport
    task: asyncio.Task[None]
    # A route may change this for its connection.
    write_stall_seconds = STALL_SECONDS

    def __init__(
        self,
        handle: Handler,
        limiter: ConnectionLimiter,
        key: Hashable,
        heads: UnfinishedHeads,
        opened: set["Connection"],
    ) -> None:
        self._handle, self._limiter, self._key, self._heads = handle, limiter, key, heads
        self._opened = opened
        self._loop = asyncio.get_running_loop()
        self.address = ""
        self.is_lost = False
        self.is_writable = asyncio.Event()
        self.is_writable.set()

        # The head that is arriving. The parser fills these without running any Python.
        self._url: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}
        self.on_url, self.on_header = self._url.append, self._fields.__setitem__
        self._is_in_head = False
        self._start_parser()

        # Those that are not answered yet, and the one whose body is arriving, which may have been.
        self._unanswered: deque[Exchange] = deque()
        self._arriving: Exchange | None = None
        self._input: asyncio.Future[None] | None = None
        self._is_paused = False
        self._active_at = self._loop.time()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._head_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if peer := transport.get_extra_info("peername"):
            self.address = peer[0].removeprefix("::ffff:")
        self._opened.add(self)
        self.task = self._loop.create_task(self._serve())
        self.task.add_done_callback(self._forget)
        self._limiter.note_waiting(self._key, self.transport.abort)
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._limiter.note_closed(self._key)
        if self._head_timer is not None:
            self._end_slow_head()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self.resume_writing()
        self._wake()
        if self._unanswered and self._unanswered[0].is_cancellable:
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        self._active_at = self._loop.time()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse("This is not a valid HTTP/1.1 request.")
        # Fields after a body are trailers, which are bounded like a head and then dropped.
        if (self._is_in_head or self._fields) and not self.transport.is_closing():
            self._limit_head(len(data))
        if unanswered := self._unanswered:
            if len(unanswered) > 1 or unanswered[0].unread_bytes > _MOST_UNREAD_BYTES:
                self._pause_reading()
            self._wake()

    def pause_writing(self) -> None:
        self.is_writable.clear()
        self._write_timer = self._loop.call_later(self.write_stall_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        self.is_writable.set()
        if self._write_timer is not None:
            self._write_timer.cancel()

    def on_message_begin(self) -> None:
        self._is_in_head = True
        if not self._unanswered:
            self._limiter.note_waiting(self._key, self.transport.abort)

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        if self._head_timer is not None:
            self._end_slow_head()
        # httptools is given only the path, which is short.
        target, _, query = b"".join(self._url).partition(b"?")
        path = httptools.parse_url(target).path.decode("ascii")
        headers = {name.lower(): value.rstrip(b" \t") for name, value in self._fields.items()}
        self._url.clear()
        self._fields.clear()
        parser = self._parser
        exchange = self._arriving = Exchange(
            self, parser.get_method().decode(), unquote(path) if "%" in path else path, query, headers
        )
        exchange.takes_chunks = parser.get_http_version() != "1.0"
        exchange.keeps_alive = exchange.takes_chunks and parser.should_keep_alive()
        exchange.awaits_continue = headers.get(b"expect", b"").lower() == b"100-continue"
        self._unanswered.append(exchange)

    def on_body(self, piece: bytes) -> None:
        if (exchange := self._arriving) is not None and not exchange.is_answered:
            exchange.unread.append(piece)
            exchange.unread_bytes += len(piece)

    def on_message_complete(self) -> None:
        self._fields.clear()
        if self._head_timer is not None:
            self._end_slow_head()
        if self._arriving is not None:
            self._arriving.is_whole, self._arriving = True, None
        if self._unanswered:
            self._limiter.note_serving(self._key)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def reset_on_close(self, will_reset: bool) -> None:
        """An ordinary close would tell an HTTP/1.0 client that its reply is whole."""
        if not self.transport.is_closing():
            linger = struct.pack("ii", will_reset, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def more_input(self) -> asyncio.Future[None]:
        """It is done when more of a request has arrived, or the connection is lost."""
        if self._is_paused:
            self._resume_reading()
        self._input = self._loop.create_future()
        return self._input

    def shut_down(self) -> None:
        """After the request in hand, if there is one."""
        if self._unanswered:
            self._unanswered[0].keeps_alive = False
            return
        # Closing TLS waits for the peer's goodbye, which an idle client may never send.
        if self.transport.get_extra_info("sslcontext"):
            self._loop.call_later(_TLS_GOODBYE_SECONDS, self.transport.abort)
        self.transport.close()

    async def _serve(self) -> None:
        unanswered = self._unanswered
        while not self.is_lost:
            if not unanswered:
                await self.more_input()
            elif not self.is_writable.is_set():
                await self.is_writable.wait()
            else:
                # Only a connection that is being read shows a hang-up.
                if self._is_paused and len(unanswered) == 1 and unanswered[0].is_whole:
                    self._resume_reading()
                try:
                    await self._handle(unanswered[0])
                except Exception as error:
                    logger.exception("A request failed")
                    if not unanswered[0].status:
                        unanswered[0].send(error_reply(error))
                self._end_exchange()
                if unanswered:
                    await asyncio.sleep(0)  # Other connections get their turn.

    def _end_exchange(self) -> None:
        exchange = self._unanswered.popleft()
        self._active_at = self._loop.time()
        if not (self._unanswered and self._unanswered[0].is_whole):
            self._limiter.note_waiting(self._key, self.transport.abort)
        if not exchange.is_answered:
            self._unanswered.clear()
            self.transport.abort()
        elif not exchange.keeps_alive:
            self._unanswered.clear()
            self.transport.close()
        elif exchange.unread:
            exchange.take_arrived()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._opened.discard(self)
        self._unanswered.clear()
        self._arriving = None
        self._url.clear()
        self._fields.clear()
        del self._parser  # It holds this object, and perhaps a long header.
        if not self.is_lost:
            self.transport.abort()

    def _wake(self) -> None:
        if self._input is not None and not self._input.done():
            self._input.set_result(None)

    def _pause_reading(self) -> None:
        if not (self._is_paused or self.transport.is_closing()):
            self._is_paused = True
            self.transport.pause_reading()

    def _resume_reading(self) -> None:
        self._is_paused = False
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _close_if_idle(self) -> None:
        """One timer that looks now and then costs less than a new one for each request."""
        idle_seconds = 0 if self._unanswered else self._loop.time() - self._active_at
        if idle_seconds >= _KEEP_ALIVE_SECONDS:
            self.transport.abort()
        else:
            self._idle_timer = self._loop.call_later(_KEEP_ALIVE_SECONDS - idle_seconds, self._close_if_idle)

    def _start_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # It is ignored.

    def _decline_upgrade(self, after_head: bytes) -> None:
        """Java's client offers HTTP/2 unasked. The parser then skips the body, so it gets a plain head."""
        offer = self._unanswered.pop()
        if offer.method == "CONNECT":
            return self._refuse("This server is not a proxy.")
        first_line = b"%b %b?%b HTTP/1.1\r\n" % (
            offer.method.encode(),
            quote(offer.path).encode(),
            offer.query,
        )
        offer.headers.pop(b"upgrade", None)
        fields = header_lines((offer.headers | {b"connection": b"close"}).items())
        self._start_parser()
        self.data_received(first_line + fields + b"\r\n" + after_head)

    def _refuse(self, reason: str) -> None:
        """A request that cannot be read ends the connection, and any other request on it."""
        if not (self._unanswered and self._unanswered[0].status):
            refused = Exchange(self, "", "", b"", {})
            refused.keeps_alive = False
            refused.send(text_reply(400, reason))
        self.transport.close()

    def _limit_head(self, added_bytes: int) -> None:
        self._head_timer = self._head_timer or self._loop.call_later(STALL_SECONDS, self.transport.abort)
        if self._heads.add(self.transport, added_bytes) > MAX_HEAD_BYTES:
            limit = format_bytes(MAX_HEAD_BYTES)
            self._refuse(f"The URL and headers are larger than {limit}: use POST, with a form body.")

    def _end_slow_head(self) -> None:
        assert self._head_timer
        self._heads.remove(self.transport)
        self._head_timer.cancel()
        self._head_timer = None
