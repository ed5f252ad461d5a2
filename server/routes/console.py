"""The web console's files, and the report on unused metrics that it shows."""

import functools
from collections.abc import Iterator
from importlib import resources
from pathlib import PurePath
from urllib.parse import urlencode

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from promlake.common.units import now_ms
from promlake.query.api.envelope import enveloped
from promlake.query.api.usage import ACTIVE_MS
from promlake.query.guard.read import Kind, Scan
from promlake.query.meter import Meter
from promlake.query.promql.functions import AGGREGATIONS, FUNCTIONS
from promlake.server.http.statuses import JSON, NotFoundError
from promlake.storage.read.reader import Reader

from .replies import CompressibleResponse, ReplyResponse
from .requests import GET_AND_POST, client_of, read_params, services_of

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
_ONE_OF_SEVERAL = (
    "Only the reads sent to this server are seen here, and others that share its bucket may use any metric. "
    "So it cannot know which are unused, and lists none."
)


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return _file("index.html")


@router.api_route("/graph", methods=["GET", "HEAD"])
async def graph(request: Request) -> Response:
    """Prometheus's links, which alerts carry."""
    params = await read_params(request)
    state = {
        "query": params.text("g0.expr", ""),
        "view": "table" if params.text("g0.tab") in ("1", "table") else "chart",
        "range": params.text("g0.range_input", "1h"),
        "end": params.text("g0.end_input", ""),
    }
    return RedirectResponse(f"./#/promql?{urlencode(state)}")


@router.api_route("/console/{name}", methods=["GET", "HEAD"])
async def asset(request: Request) -> Response:
    return _file(request.path_params["name"])


@router.api_route("/api/v1/status/usage", methods=GET_AND_POST)
async def usage(request: Request) -> Response:
    services, end_ms = services_of(request), now_ms()
    params, is_shared = await read_params(request), services.settings.object_store is not None
    limit, start_ms = params.count("limit", _DEFAULT_LIMIT), params.time_ms("start", 0)
    active = Scan([], end_ms - ACTIVE_MS, end_ms)

    def work(reader: Reader, meter: Meter) -> Iterator[bytes]:
        report = services.usage.report(reader, meter, limit, start_ms, is_shared)
        return enveloped([orjson.dumps(report)], [*[_ONE_OF_SEVERAL] * is_shared, *reader.warnings])

    client = client_of(request)
    reply = await services.reads.run(client, Kind.CARDINALITY, "status/usage", work, scans=lambda: [active])
    return ReplyResponse(reply)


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
    return files | {"functions.json": orjson.dumps(sorted([*FUNCTIONS, *AGGREGATIONS]))}
