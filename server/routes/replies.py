"""What a route answers with."""

import asyncio
import gzip
from collections.abc import Mapping

import orjson
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from promlake.common.units import KIB
from promlake.query.guard.read import Read
from promlake.query.guard.reply import Reply
from promlake.server.http.statuses import JSON

from .requests import accepts_gzip, client_of, services_of

_MIN_GZIP_BYTES = 4 * KIB
# The guard's own deadline comes first, so that it can record why the reply ended.
_STALL_MARGIN_SECONDS = 1


def success(data: object) -> Response:
    """For what is already in memory and did not come through the guard."""
    return CompressibleResponse(orjson.dumps({"status": "success", "data": data}), media_type=JSON)


async def serve(request: Request, read: Read, timeout_ms: int | None = None) -> Response:
    """For a read whose answer is JSON."""
    return ReplyResponse(await services_of(request).reads.serve(client_of(request), read, timeout_ms))


class CompressibleResponse(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if len(self.body) >= _MIN_GZIP_BYTES and accepts_gzip(scope):
            self.body = await asyncio.to_thread(gzip.compress, self.body, 1)
            self.headers.update({"content-encoding": "gzip", "content-length": str(len(self.body))})
        await super().__call__(scope, receive, send)


class ReplyResponse(Response):
    """Sends a reply of the guard, and closes it. If it fails midway, the connection is broken off."""

    def __init__(
        self, reply: Reply, media_type: str = JSON, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(reply.body, headers=headers, media_type=media_type)
        self._reply = reply
        if reply.is_gzip:
            self.raw_headers.append((b"content-encoding", b"gzip"))
        if reply.body is None:
            del self.headers["content-length"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(chunk: bytes) -> None:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

        try:
            patience = services_of(Request(scope)).settings.slow_reader_timeout
            scope["state"]["allow_write_stall"](patience.total_seconds() + _STALL_MARGIN_SECONDS)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if self._reply.body is None:
                await self._reply.send(write)
            await send({"type": "http.response.body", "body": self.body})
        finally:
            self._reply.close()
