"""The HTTP server, on a socket that is already open. Only `stop` is for other threads than the event loop."""

import asyncio
import socket

from .connections import ConnectionLimiter
from .front import Front
from .protocol import Connection, UnfinishedHeads


class HttpServer:
    def __init__(self, front: Front, listener: socket.socket) -> None:
        self.connections: set[Connection] = set()
        self._front = front
        self._limiter = ConnectionLimiter(listener, self._new_connection, lambda: front.access.tls)
        self._heads = UnfinishedHeads()
        self._loop = asyncio.get_running_loop()
        self._must_stop = asyncio.Event()

    async def serve(self) -> None:
        """Until `stop`, and then until the requests in hand have ended."""
        self._limiter.start_accepting()
        await self._must_stop.wait()
        handshakes = self._limiter.stop_accepting()
        for connection in list(self.connections):
            connection.shut_down()
        await asyncio.gather(*handshakes, return_exceptions=True)
        while self.connections:
            await asyncio.wait([connection.task for connection in self.connections])

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._must_stop.set)

    def drop_connections(self) -> None:
        """Each read then ends as it does when its client hangs up."""
        for connection in list(self.connections):
            connection.transport.abort()

    def _new_connection(self, accepted: socket.socket) -> Connection:
        return Connection(self._front.handle, self._limiter, accepted, self._heads, self.connections)
