"""What every request meets first: the probes, access control, and the wait for start-up.

It imports nothing heavy, so that it can answer while the rest is still loading.
"""

from collections.abc import Awaitable, Callable, Mapping

from starlette.types import Receive, Scope, Send

from promlake.common.errors import PromlakeError, RetryLaterError

from .access import WRITE_PATH, Access
from .asgi import send_reply
from .statuses import SmallReply, error_reply, text_reply

Headers = Mapping[bytes, bytes]
Handler = Callable[[Scope, Headers, Receive, Send], Awaitable[None]]

HEALTHY_PATH = "/-/healthy"
READY_PATH = "/-/ready"


class Front:
    """`phase` says what the server is doing while it is not ready."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.phase = "starting"
        self.on_refusal: Callable[[int], None] = lambda status: None
        # Once it is ready: that of remote write, and that of every other route.
        self.handlers: tuple[Handler, Handler] | None = None
        self.is_closed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        headers = dict(scope["headers"])
        try:
            self.access.check_host(headers)
            if path in (HEALTHY_PATH, READY_PATH):
                await send_reply(send, self._probe(path))
                return
            scope["state"]["identity"] = self.access.admit(path, headers)
            scope["state"]["access"] = self.access
            write, others = self._handlers_if_ready()
        except PromlakeError as error:
            reply = error_reply(error, as_text=path == WRITE_PATH)
            self.on_refusal(reply.status)
            await send_reply(send, reply)
            return
        await (write if path == WRITE_PATH else others)(scope, headers, receive, send)

    def _probe(self, path: str) -> SmallReply:
        if path == HEALTHY_PATH:
            return text_reply(200, "promlake is healthy.")
        try:
            self._handlers_if_ready()
        except RetryLaterError as error:
            return error_reply(error, as_text=True)
        return text_reply(200, "promlake is ready.")

    def _handlers_if_ready(self) -> tuple[Handler, Handler]:
        if self.is_closed:
            raise RetryLaterError("promlake is shutting down")
        if self.handlers is None:
            raise RetryLaterError(f"promlake is not ready: it is {self.phase}")
        return self.handlers
