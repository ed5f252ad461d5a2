"""The web console's files, and the report on unused metrics that it shows."""

import functools
from importlib import resources
from pathlib import PurePath
from urllib.parse import urlencode

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from promlake.query.api.usage import UsageReport
from promlake.query.promql.functions import AGGREGATIONS, FILL_MODIFIERS, FUNCTIONS
from promlake.server.http.statuses import JSON, NotFoundError

from .replies import CompressibleResponse, serve
from .requests import GET_AND_POST, read_params, services_of

router = APIRouter()

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": JSON,
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Only these files may run, they may talk only to this server, and no text can become markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_DEFAULT_LIMIT = 100


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return _file("index.html")


@router.api_route("/graph", methods=["GET", "HEAD"])
async def graph(request: Request) -> Response:
    """Prometheus's links, which alerts carry."""
    params = await read_params(request)
    state = {
        "query": params.text("g0.expr"),
        "view": "table" if params.text("g0.tab") in ("1", "table") else "chart",
        "range": params.text("g0.range_input", "1h"),
        "end": params.text("g0.end_input"),
    }
    return RedirectResponse(f"./#/promql?{urlencode(state)}")


@router.api_route("/console/{name}", methods=["GET", "HEAD"])
async def asset(request: Request) -> Response:
    return _file(request.path_params["name"])


@router.api_route("/api/v1/status/usage", methods=GET_AND_POST)
async def usage(request: Request) -> Response:
    services = services_of(request)
    params, is_shared = await read_params(request), services.settings.object_store is not None
    limit, start_ms = params.count("limit", _DEFAULT_LIMIT), params.time_ms("start", 0)
    read = UsageReport(services.usage, limit, start_ms, is_shared)
    return await serve(request, read)


def _file(name: str) -> Response:
    if name not in _files():
        raise NotFoundError(f"the console has no file {name[:100]!r}; its page is at /")
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    return CompressibleResponse(_files()[name], headers=_HEADERS, media_type=media_type)


@functools.cache
def _files() -> dict[str, bytes]:
    """By name, so that no path from a request reaches the disk."""
    folder = resources.files(__package__.rpartition(".")[0]) / "console"
    files = {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in _MEDIA_TYPES}
    return files | {"functions.json": orjson.dumps(sorted([*FUNCTIONS, *AGGREGATIONS, *FILL_MODIFIERS]))}
