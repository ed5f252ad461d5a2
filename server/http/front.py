"""What every request meets first: the probes, access control, and the wait for start-up.

It imports nothing heavy, so that it can answer while the rest is still loading.
"""

import re
from collections.abc import Callable, Mapping
from urllib.parse import quote

from promlake.common.errors import PromlakeError, RetryLaterError

from .access import WRITE_PATH, Access
from .exchange import Exchange, Handler
from .statuses import SmallReply, error_reply, text_reply

HEALTHY_PATH = "/-/healthy"
READY_PATH = "/-/ready"

# These keep their meaning also where the prefix is /api, /console or /metrics.
_OWN_PATH = re.compile(r"/(?:api/v1|-)/.*|/console/[\w-]+\.\w+|/metrics|/federate|/graph")


class Front:
    """`phase` says what the server is doing while it is not ready."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.phase = "starting"
        self.on_refusal: Callable[[int], None] = lambda status: None
        # Once it is ready: those of the paths that take writes, and that of every other route.
        self.handlers: tuple[Mapping[str, Handler], Handler] | None = None
        self.is_closed = False

    async def handle(self, exchange: Exchange) -> None:
        access, headers = self.access, exchange.headers
        # Before all else, so that access control and the routes see one and the same path.
        path = exchange.path = self._without_prefix(exchange.path)
        try:
            access.check_host(headers)
            if not path:  # The console's links are relative, and need the slash.
                exchange.send(SmallReply(302, {"location": quote(access.path_prefix) + "/"}, b""))
                return
            if path in (HEALTHY_PATH, READY_PATH):
                exchange.send(self._probe(path))
                return
            account = exchange.account = access.admit(path, headers)
            exchange.view = account.view
            writes, others = self._handlers_if_ready()
        except PromlakeError as error:
            exchange.send(error_reply(error, as_text=path == WRITE_PATH))
            self.on_refusal(exchange.status)
            return
        await writes.get(path, others)(exchange)

    def _without_prefix(self, path: str) -> str:
        """Routes answer under the path of `external_url`, and also without it."""
        prefix = self.access.path_prefix
        if prefix and f"{path}/".startswith(f"{prefix}/") and not _OWN_PATH.fullmatch(path):
            return path.removeprefix(prefix)
        return path

    def _probe(self, path: str) -> SmallReply:
        if path == HEALTHY_PATH:
            return text_reply(200, "promlake is healthy.")
        try:
            self._handlers_if_ready()
        except RetryLaterError as error:
            return error_reply(error, as_text=True)
        return text_reply(200, "promlake is ready.")

    def _handlers_if_ready(self) -> tuple[Mapping[str, Handler], Handler]:
        if self.is_closed:
            raise RetryLaterError("promlake is shutting down")
        if self.handlers is None:
            raise RetryLaterError(f"promlake is not ready: it is {self.phase}")
        return self.handlers
