"""Every route but those of writes and the probes, and the life of a request to one of them."""

import asyncio
import logging
import time

from fastapi import FastAPI, Request
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Scope

from promlake.common.errors import BadInputError, PromlakeError, QueryCancelledError, RetryLaterError
from promlake.common.units import format_bytes

from .http.bodies import BufferBudget
from .http.connections import max_connections, open_file_limit
from .http.exchange import ClientLeftError, Exchange, header_lines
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
_CLIENT_LEFT = error_reply(QueryCancelledError()).status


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
        busiest = (route for module in (queries, lookups) for route in module.router.routes)
        self._busiest = {route.path: route for route in busiest if isinstance(route, APIRoute)}

    async def handle(self, exchange: Exchange) -> None:
        """If its client hangs up, this is cancelled."""
        started, held_bytes = time.perf_counter(), 0
        exchange.is_cancellable = True
        scope = {"type": "http", "exchange": exchange, "services": self._services}
        try:
            exchange.body = await self._budget.read_body(exchange)
            held_bytes = len(exchange.body)
            if exchange.query:
                self._budget.take(len(exchange.query))
                held_bytes += len(exchange.query)
            await self._route(exchange, scope)
        except ClientLeftError:
            exchange.status = _CLIENT_LEFT
        except asyncio.CancelledError:
            exchange.status = _CLIENT_LEFT
            raise
        except Exception as error:
            _fail(exchange, error)
        finally:
            self._budget.give_back(held_bytes)
            handler = getattr(scope.get("route"), "path", "none")
            self._metrics.observe(handler, exchange.status, time.perf_counter() - started)

    async def _route(self, exchange: Exchange, scope: Scope) -> None:
        """The routes that dashboards use are called directly: FastAPI would double a tiny read's cost."""
        if self._in_progress >= self._most_in_progress:
            raise RetryLaterError(
                f"{self._in_progress:,} requests are in progress, which is all that the limit on open files "
                f"(ulimit -n, {open_file_limit()}) allows: try again, or raise it"
            )
        path = exchange.path
        route = self._busiest.get(path)
        if route is None and (found := self._busiest[lookups.LABEL_VALUES_PATH].path_regex.match(path)):
            route, scope["path_params"] = self._busiest[lookups.LABEL_VALUES_PATH], found.groupdict()
        self._in_progress += 1
        try:
            if route is None or exchange.method not in (route.methods or ()):
                await _call_asgi(self._app, exchange, scope)
            else:
                scope["route"] = route
                await (await route.endpoint(Request(scope))).send_to(exchange)
        finally:
            self._in_progress -= 1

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


async def _call_asgi(app: ASGIApp, exchange: Exchange, scope: Scope) -> None:
    """The body has been read. Replies are whole, but for the guard's, which write to the exchange."""
    start: Message = {}

    async def receive() -> Message:
        return {"type": "http.request", "body": exchange.body, "more_body": False}

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            start.update(message)
            return
        assert not message.get("more_body")
        lines = header_lines(header for header in start["headers"] if header[0] != b"content-length")
        exchange.send_whole(start["status"], lines, message["body"])

    headers = list(exchange.headers.items())
    scope.update(method=exchange.method, path=exchange.path, query_string=exchange.query, headers=headers)
    await app(scope, receive, send)


def _fail(exchange: Exchange, error: Exception) -> None:
    path = exchange.path[:200]
    if isinstance(error, HTTPException) and error.status_code == 405:
        error = WrongMethodError(f"{path} takes {(error.headers or {})['Allow']}, not {exchange.method}")
    elif isinstance(error, HTTPException):
        error = NotFoundError(f"there is nothing at {path}")
    elif not isinstance(error, PromlakeError):
        logger.error("%s %r failed", exchange.method, path, exc_info=error)
    reply = error_reply(error)
    if exchange.status:  # Too late for a status. The reply stays unfinished, which breaks its connection.
        logger.warning("Broke off a reply to %r: %s", path, error)
        exchange.status = reply.status
    else:
        exchange.send(reply)
