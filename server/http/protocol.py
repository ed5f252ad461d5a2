"""One HTTP connection: uvicorn's own, with what uvicorn has no setting for.

- A URL may be longer than the 65,535 bytes that httptools parses, as Grafana's are on a large fleet.
- The head of a request, which is its URL and headers, is limited in size and in time.
- A client that never sends a request, or stops taking its reply, is cut off.
- `ConnectionLimiter` learns when it is the client's turn, and closes those that have waited longest.
- A route can break off its reply, through `abort_connection` in the request's state.

Each method runs on the event loop, and adds to uvicorn's method of the same name. Those are not uvicorn's
public interface, so pyproject.toml allows only its tested release.
"""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from promlake.common.units import MIB, format_bytes

from .connections import STALL_SECONDS, ConnectionLimiter

# Grafana puts a variable with every node of a fleet into a GET URL: 300 KB for 7,500 nodes.
MAX_HEAD_BYTES = 4 * MIB
MAX_UNFINISHED_HEAD_BYTES = 64 * MIB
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


class _Deadline:
    """Starting it again while it runs does not put it off."""

    _timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(seconds, on_expiry)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class Connection(HttpToolsProtocol):
    """`key` is how `connections` knows it."""

    # A route may change this for its connection, through `allow_write_stall` in the request's state.
    write_stall_seconds = STALL_SECONDS

    def __init__(
        self, connections: ConnectionLimiter, key: Hashable, heads: UnfinishedHeads, **uvicorn_arguments: Any
    ) -> None:
        super().__init__(**uvicorn_arguments)
        self._all_connections = connections
        self._key = key
        self._heads = heads
        self._is_in_head = False
        self._head_deadline, self._write_deadline = _Deadline(), _Deadline()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_client()
        self._close_when_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._all_connections.note_closed(self._key)
        self._end_head()
        self._write_deadline.cancel()
        if self.timeout_keep_alive_task is not None:
            self.timeout_keep_alive_task.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._is_in_head:
            self._limit_head(len(data))
        elif not self._owes_reply():
            # Blank lines, or the body of a request that was refused.
            self._close_when_idle()

    def on_message_begin(self) -> None:
        self._is_in_head = True
        if not self._owes_reply():
            self._wait_for_client()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._end_head()
        # httptools is given only the path, which is short.
        self.url, _, query = self.url.partition(b"?")
        super().on_headers_complete()
        self.scope["query_string"] = query
        self.scope["state"]["abort_connection"] = self.transport.abort
        self.scope["state"]["allow_write_stall"] = self._allow_write_stall

    def on_message_complete(self) -> None:
        if self._owes_reply():
            self._all_connections.note_serving(self._key)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._wait_for_client()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_deadline.start(self.write_stall_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        self._write_deadline.cancel()
        super().resume_writing()

    def shutdown(self) -> None:
        super().shutdown()
        # Closing TLS waits for the peer's goodbye, which an idle client may never send.
        if self.scheme == "https" and not self._owes_reply():
            self.loop.call_later(_TLS_GOODBYE_SECONDS, self.transport.abort)

    def _owes_reply(self) -> bool:
        """uvicorn's `cycle` is the latest request whose head has arrived."""
        return self.cycle is not None and not self.cycle.response_complete

    def _wait_for_client(self) -> None:
        self._all_connections.note_waiting(self._key, self.transport.abort)

    def _allow_write_stall(self, seconds: float) -> None:
        self.write_stall_seconds = seconds

    def _close_when_idle(self) -> None:
        """uvicorn starts this timer only after a reply, and cancels it when anything arrives."""
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _limit_head(self, added_bytes: int) -> None:
        self._head_deadline.start(STALL_SECONDS, self.transport.abort)
        if self._heads.add(self.transport, added_bytes) > MAX_HEAD_BYTES and not self.transport.is_closing():
            limit = format_bytes(MAX_HEAD_BYTES)
            self.send_400_response(
                f"The URL and headers are larger than {limit}: use POST, with a form body."
            )

    def _end_head(self) -> None:
        self._is_in_head = False
        self._heads.remove(self.transport)
        self._head_deadline.cancel()
