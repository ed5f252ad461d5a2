"""uvicorn's HTTP connection, with room for very long URLs and no patience for stalled clients."""

import asyncio
from collections.abc import Hashable
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from promlake.common.units import MIB, format_bytes

from .connections import STALL_SECONDS, Connections

# Grafana puts a variable with every node of a fleet into a GET URL: 300 KB for 7,500 nodes.
MAX_HEAD_BYTES = 4 * MIB
# For all connections together.
MAX_UNFINISHED_HEAD_BYTES = 64 * MIB
_TLS_GOODBYE_SECONDS = 1.0


class Connection(HttpToolsProtocol):
    """The head of a request is its URL and headers."""

    # The oldest first.
    _unfinished_heads: ClassVar[dict["Connection", None]] = {}
    _unfinished_head_bytes = 0
    _head_bytes = 0
    _is_in_head = False
    _write_stall_seconds = STALL_SECONDS
    _head_deadline: asyncio.TimerHandle | None = None
    _write_deadline: asyncio.TimerHandle | None = None

    def __init__(self, all_connections: Connections, key: Hashable, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._all_connections = all_connections
        self._key = key

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all_connections.note_waiting(self._key, transport.abort)
        self._close_when_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._all_connections.note_closed(self._key)
        self._end_head()
        self._cancel_write_deadline()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._is_in_head:
            self._count_head(len(data))
        elif self.cycle is None or self.cycle.response_complete:
            # Blank lines, or the body of a request that was refused.
            self._close_when_idle()

    def on_message_begin(self) -> None:
        self._is_in_head = True
        if self.cycle is None or self.cycle.response_complete:
            self._all_connections.note_waiting(self._key, self.transport.abort)
        super().on_message_begin()

    def on_message_complete(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            self._all_connections.note_serving(self._key)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._all_connections.note_waiting(self._key, self.transport.abort)
        super().on_response_complete()

    def on_headers_complete(self) -> None:
        self._end_head()
        # httptools parses no URL over 65,535 bytes, so it is given only the path.
        self.url, _, query = self.url.partition(b"?")
        super().on_headers_complete()
        self.scope["query_string"] = query
        self.scope["state"]["abort_connection"] = self.transport.abort
        self.scope["state"]["allow_write_stall"] = self._allow_write_stall

    def shutdown(self) -> None:
        super().shutdown()
        # Closing TLS waits for the peer's goodbye, which an idle client may never send.
        if self.scheme == "https" and (self.cycle is None or self.cycle.response_complete):
            self.loop.call_later(_TLS_GOODBYE_SECONDS, self.transport.abort)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_deadline = self.loop.call_later(self._write_stall_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        self._cancel_write_deadline()
        super().resume_writing()

    def _allow_write_stall(self, seconds: float) -> None:
        self._write_stall_seconds = seconds

    def _close_when_idle(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _count_head(self, size_bytes: int) -> None:
        self._head_bytes += size_bytes
        Connection._unfinished_head_bytes += size_bytes
        self._unfinished_heads[self] = None
        if self._head_bytes > MAX_HEAD_BYTES:
            limit = format_bytes(MAX_HEAD_BYTES)
            self.send_400_response(
                f"The URL and headers are larger than {limit}: use POST, with a form body."
            )
        elif self._head_deadline is None:
            self._head_deadline = self.loop.call_later(STALL_SECONDS, self.transport.abort)
        while Connection._unfinished_head_bytes > MAX_UNFINISHED_HEAD_BYTES:
            oldest = next(iter(self._unfinished_heads))
            oldest._end_head()
            oldest.transport.abort()

    def _end_head(self) -> None:
        self._is_in_head = False
        self._unfinished_heads.pop(self, None)
        Connection._unfinished_head_bytes -= self._head_bytes
        self._head_bytes = 0
        if self._head_deadline is not None:
            self._head_deadline.cancel()
            self._head_deadline = None

    def _cancel_write_deadline(self) -> None:
        if self._write_deadline is not None:
            self._write_deadline.cancel()
            self._write_deadline = None
