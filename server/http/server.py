"""uvicorn's server, on a socket that is already open. Used from the event loop only."""

import logging
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from .connections import ConnectionLimiter
from .front import Front
from .protocol import Connection, UnfinishedHeads

# Longer than Prometheus keeps an idle connection, so that it never writes to one that is being closed.
_KEEP_ALIVE_SECONDS = 330


class HttpServer(uvicorn.Server):
    """`ConnectionLimiter` accepts in uvicorn's place, which has no limit and cannot end a TLS handshake."""

    def __init__(self, front: Front, listener: socket.socket) -> None:
        config = uvicorn.Config(
            front,
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._connections = ConnectionLimiter(listener, self._new_connection, lambda: front.access.tls)
        self._heads = UnfinishedHeads()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._connections.start_accepting()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._connections.stop_accepting()
        await super().shutdown()

    def drop_connections(self) -> None:
        """Each read then ends as it does when its client hangs up."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _new_connection(self, accepted: socket.socket) -> Connection:
        state = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        return Connection(self._connections, accepted, self._heads, **state)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """lifecycle.py handles them. uvicorn would end the process before the store is closed."""
        return nullcontext()
