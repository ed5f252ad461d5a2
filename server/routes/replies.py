"""What a route answers with."""

import asyncio
import functools
import gzip
from collections.abc import Mapping

import orjson
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from promlake.common.units import KIB
from promlake.query.guard.read import Read
from promlake.query.guard.reply import Reply
from promlake.server.http.exchange import Exchange, header_lines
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
        if len(self.body) >= _MIN_GZIP_BYTES and accepts_gzip(scope["exchange"]):
            self.body = await asyncio.to_thread(gzip.compress, self.body, 1)
            self.headers.update({"content-encoding": "gzip", "content-length": str(len(self.body))})
        await super().__call__(scope, receive, send)


class ReplyResponse(Response):
    """Sends a reply of the guard, and closes it. If it fails midway, the connection is broken off."""

    background = None

    def __init__(
        self, reply: Reply, media_type: str = JSON, headers: Mapping[str, str] | None = None
    ) -> None:
        self._reply, self._media_type, self._more_headers = reply, media_type, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.send_to(scope["exchange"])

    async def send_to(self, exchange: Exchange) -> None:
        reply = self._reply
        try:
            lines = _content_lines(self._media_type, reply.is_gzip)
            if more := self._more_headers:
                lines += header_lines((name.lower().encode(), text.encode()) for name, text in more.items())
            exchange.connection.write_stall_seconds = reply.patience_seconds + _STALL_MARGIN_SECONDS
            if reply.body is not None:
                exchange.send_whole(200, lines, reply.body)
            else:
                exchange.begin_chunks(lines)
                await reply.send(exchange.send_chunk)
                exchange.end_chunks()
        finally:
            reply.close()


@functools.lru_cache(maxsize=64)
def _content_lines(media_type: str, is_gzip: bool) -> bytes:
    if media_type.startswith("text/") and "charset=" not in media_type:
        media_type += "; charset=utf-8"
    return header_lines([(b"content-type", media_type.encode()), *[(b"content-encoding", b"gzip")] * is_gzip])
