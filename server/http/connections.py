"""Accepts connections, and keeps them from using up the descriptors that the store needs."""

import asyncio
import logging
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial

logger = logging.getLogger(__name__)

STALL_SECONDS = 30.0
_MOST_FILES_KEPT_BACK = 4096
# When turns of the loop are slow, a crowd that keeps reconnecting would otherwise fill the backlog.
_ACCEPTS_PER_TURN = 32
# Time for a new connection to send its request, before it can be closed in favour of another.
_GRACE_SECONDS = 0.25
_PAUSE_SECONDS = 0.05
_LOG_INTERVAL_SECONDS = 60


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def max_connections() -> int:
    return open_file_limit() - min(open_file_limit() // 2, _MOST_FILES_KEPT_BACK)


class ConnectionLimiter:
    """At the limit, the connection that has waited longest for its client is closed to make room.

    If all are being served, new ones wait in the backlog. Used from the event loop only.
    """

    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[[socket.socket], asyncio.Protocol],
        current_tls: Callable[[], ssl.SSLContext | None],
    ) -> None:
        self._listener = listener
        self._new_protocol = new_protocol
        self._current_tls = current_tls
        self._limit = max_connections()
        self._open: set[Hashable] = set()
        # Since when each has waited, and how to close it. The longest wait comes first.
        self._waiting: OrderedDict[Hashable, tuple[float, Callable[[], None]]] = OrderedDict()
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}
        self._next_log = 0.0

    def start_accepting(self) -> None:
        if self._listener.fileno() >= 0:
            self._listener.setblocking(False)
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def stop_accepting(self) -> list[asyncio.Task[None]]:
        """Returns the handshakes that are still to end."""
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        # Cancelled, uvloop would close one without telling its protocol, which would then never end.
        for accepted in self._handshakes.values():
            _shut_down(accepted)
        return list(self._handshakes)

    def note_waiting(self, key: Hashable, close: Callable[[], None]) -> None:
        """From now on it is the client's turn: to shake hands, to begin a request or to finish one."""
        if key in self._open:
            self._waiting[key] = (time.monotonic(), close)
            self._waiting.move_to_end(key)

    def note_serving(self, key: Hashable) -> None:
        self._waiting.pop(key, None)

    def note_closed(self, key: Hashable) -> None:
        self._open.discard(key)
        self._waiting.pop(key, None)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if len(self._open) > self._limit and not self._make_room():
                return self._pause()
            try:
                accepted, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                self._log(f"Cannot accept a connection: {error.strerror}")
                self._make_room()
                return self._pause()
            self._open.add(accepted)
            self.note_waiting(accepted, partial(_shut_down, accepted))
            handshake = asyncio.create_task(self._connect(accepted))
            self._handshakes[handshake] = accepted
            handshake.add_done_callback(self._handshakes.pop)

    async def _connect(self, accepted: socket.socket) -> None:
        tls = self._current_tls()
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                partial(self._new_protocol, accepted),
                accepted,
                ssl=tls,
                ssl_handshake_timeout=STALL_SECONDS if tls else None,
            )
        except OSError:
            self.note_closed(accepted)

    def _make_room(self) -> bool:
        self._log(f"{len(self._open):,} connections are open, so idle and stalled ones are being closed")
        for key, (since, close) in self._waiting.items():
            if time.monotonic() - since < _GRACE_SECONDS:
                break
            self.note_closed(key)
            close()
            return True
        return False

    def _pause(self) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener.fileno())
        loop.call_later(_PAUSE_SECONDS, self.start_accepting)

    def _log(self, trouble: str) -> None:
        if time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + _LOG_INTERVAL_SECONDS
            logger.warning(
                "%s. The limit on open files (ulimit -n) is %d, which allows %d connections: raise it.",
                *(trouble, open_file_limit(), self._limit),
            )


def _shut_down(accepted: socket.socket) -> None:
    """The event loop owns the descriptor, and closes it when it sees the end."""
    with suppress(OSError):
        accepted.shutdown(socket.SHUT_RDWR)
