"""What a route takes from its request."""

import asyncio
import re

from fastapi import Request
from starlette.types import Scope

from promlake.common.errors import UnsupportedMediaError
from promlake.common.units import KIB
from promlake.query.guard.requester import Requester
from promlake.server.http.parameters import Parameters
from promlake.server.services import Services

from .narrowing import narrow_view

# Grafana uses either method on most routes, whatever it is set to.
GET_AND_POST = ["GET", "POST"]

_MAX_INLINE_FORM_BYTES = 16 * KIB
_GZIP = re.compile(rb"(?:^|,)\s*gzip\s*(?:,|$|;\s*q=(?:1|0\.0*[1-9]))", re.IGNORECASE)


def services_of(request: Request) -> Services:
    return request.app.state.services


def client_of(request: Request) -> Requester:
    peer, state = request.scope.get("client"), request.scope["state"]
    address = peer[0].removeprefix("::ffff:") if peer else ""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in state["headers"].items()}
    return Requester.from_headers(
        address, state["identity"], headers, accepts_gzip(request.scope), state["view"]
    )


def accepts_gzip(scope: Scope) -> bool:
    return _GZIP.search(scope["state"]["headers"].get(b"accept-encoding", b"")[:200]) is not None


async def read_params(request: Request) -> Parameters:
    """Those of the form body, followed by those of the URL. They may narrow the view of `client_of`."""
    state, query = request.scope["state"], request.scope["query_string"]
    body, content_type = state["body"], state["headers"].get(b"content-type", b"")
    media_type = content_type.decode("latin-1").partition(";")[0].strip().lower()
    if body and media_type == "multipart/form-data":
        raise UnsupportedMediaError("send parameters as application/x-www-form-urlencoded, or in the URL")
    form = body if media_type == "application/x-www-form-urlencoded" else b""
    if len(form) + len(query) <= _MAX_INLINE_FORM_BYTES:
        return narrow_view(request.scope, Parameters(form, query))
    return await asyncio.to_thread(lambda: narrow_view(request.scope, Parameters(form, query)))
