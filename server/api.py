"""Every route but those of writes and the probes, and the life of a request to one of them."""

import asyncio
import logging
import time

from fastapi import FastAPI, Request
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from promlake.common.errors import BadInputError, PromlakeError, QueryCancelledError, RetryLaterError
from promlake.common.units import format_bytes

from .http.asgi import BufferBudget, ClientLeftError, send_reply
from .http.connections import max_connections, open_file_limit
from .http.front import Headers
from .http.metrics import HttpMetrics
from .http.statuses import NotFoundError, WrongMethodError, error_reply
from .routes import (
    admin,
    backfill,
    console,
    console_data,
    export,
    guard,
    lookups,
    queries,
    rules,
    sql,
    status,
    writer,
)
from .services import Services

logger = logging.getLogger(__name__)

ROUTERS = [
    module.router
    for module in (
        *(queries, lookups, status, guard, rules, sql, export),
        *(console, console_data, admin, backfill, writer),
    )
]


class Api:
    def __init__(self, services: Services, metrics: HttpMetrics) -> None:
        self._metrics = metrics
        self._services = services
        self._budget = BufferBudget(lambda: services.settings.max_request_size, self._check_body_size)
        self._in_progress = 0
        # The other connections are kept for writes and probes.
        self._most_in_progress = max_connections() * 3 // 4
        self._app = _RoutesOnly(
            routes=[route for router in ROUTERS for route in router.routes],
            openapi_url=None,
            redirect_slashes=False,
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self._app.state.services = services
        busiest = (route for module in (queries, lookups) for route in module.router.routes)
        self._busiest = {route.path: route for route in busiest if isinstance(route, APIRoute)}

    async def __call__(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        exchange = _Exchange(receive, send)
        held_bytes = 0
        try:
            exchange.body = await self._budget.read_body(headers, receive)
            held_bytes = len(exchange.body)
            scope["state"]["body"], scope["state"]["headers"] = exchange.body, headers
            self._budget.take(len(scope["query_string"]))
            held_bytes += len(scope["query_string"])
            await self._run(exchange, scope)
        except ClientLeftError:
            exchange.status = error_reply(QueryCancelledError()).status
        except Exception as error:
            await exchange.fail(_explained(error, scope), scope)
        finally:
            self._budget.give_back(held_bytes)
        handler = getattr(scope.get("route"), "path", "none")
        self._metrics.observe(handler, exchange.status, time.perf_counter() - started)

    async def _run(self, exchange: "_Exchange", scope: Scope) -> None:
        if self._in_progress >= self._most_in_progress:
            raise RetryLaterError(
                f"{self._in_progress:,} requests are in progress, which is all that the limit on open files "
                f"(ulimit -n, {open_file_limit()}) allows: try again, or raise it"
            )
        self._in_progress += 1
        try:
            await exchange.run(self._route, scope)
        finally:
            self._in_progress -= 1

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The routes that dashboards use are called directly: FastAPI would add a tenth to a tiny read."""
        path = scope["path"]
        route = self._busiest.get(path)
        if route is None and (found := self._busiest[lookups.LABEL_VALUES_PATH].path_regex.match(path)):
            route, scope["path_params"] = self._busiest[lookups.LABEL_VALUES_PATH], found.groupdict()
        if route is None or scope["method"] not in (route.methods or ()):
            await self._app(scope, receive, send)
            return
        scope["app"], scope["route"] = self._app, route
        response = await route.endpoint(Request(scope, receive))
        await response(scope, receive, send)

    def _check_body_size(self, size_bytes: int) -> None:
        if size_bytes > (limit_bytes := self._services.settings.max_request_size):
            raise BadInputError(
                f"the request body is larger than max_request_size, {format_bytes(limit_bytes)}: "
                "send less, or raise the setting"
            )


class _RoutesOnly(FastAPI):
    """Errors pass through to `Api`, which answers them all in one shape."""

    def build_middleware_stack(self) -> ASGIApp:
        return AsyncExitStackMiddleware(self.router)


class _Exchange:
    """One request whose body has been read. If its client hangs up, its route is cancelled."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.body = b""
        self.status = 0
        self._receive = receive
        self._send = send
        self._watcher: asyncio.Handle | asyncio.Task[None]

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            async with asyncio.timeout(None) as deadline:
                # A request that never waits is over before the watch begins.
                self._watcher = asyncio.get_running_loop().call_soon(self._watch, deadline)
                try:
                    await app(scope, self._replay_body, self._forward)
                finally:
                    self._watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientLeftError from None
            raise

    async def fail(self, error: Exception, scope: Scope) -> None:
        if not isinstance(error, PromlakeError):
            logger.error("%s %r failed", scope["method"], scope["path"][:200], exc_info=error)
        reply = error_reply(error)
        if self.status:
            # Too late for a status. Only a broken connection keeps half a reply from passing as whole.
            logger.warning("Broke off a reply to %r: %s", scope["path"][:200], error)
            scope["state"]["abort_connection"]()
            await self._receive()
        else:
            await send_reply(self._send, reply)
        self.status = reply.status

    def _watch(self, deadline: asyncio.Timeout) -> None:
        self._watcher = asyncio.create_task(self._expire_on_hang_up(deadline))

    async def _expire_on_hang_up(self, deadline: asyncio.Timeout) -> None:
        await self._receive()
        deadline.reschedule(0)

    async def _replay_body(self) -> Message:
        return {"type": "http.request", "body": self.body, "more_body": False}

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
        await self._send(message)


def _explained(error: Exception, scope: Scope) -> Exception:
    if not isinstance(error, HTTPException):
        return error
    path = scope["path"][:200]
    if error.status_code == 405:
        return WrongMethodError(f"{path} takes {(error.headers or {})['Allow']}, not {scope['method']}")
    return NotFoundError(f"there is nothing at {path}")
