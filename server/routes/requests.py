"""What a route takes from its request."""

import asyncio
import re

from fastapi import Request

from promlake.common.errors import UnsupportedMediaError
from promlake.common.units import KIB
from promlake.query.guard.requester import Requester
from promlake.server.http.parameters import Parameters
from promlake.server.services import Services

# Grafana uses either method on most routes, whatever it is set to.
GET_AND_POST = ["GET", "POST"]

_MAX_INLINE_FORM_BYTES = 16 * KIB
_GZIP = re.compile(r"(?:^|,)\s*gzip\s*(?:,|$|;\s*q=(?:1|0\.0*[1-9]))", re.IGNORECASE)


def services_of(request: Request) -> Services:
    return request.app.state.services


def client_of(request: Request) -> Requester:
    address = request.client.host.removeprefix("::ffff:") if request.client else ""
    return Requester.from_headers(address, request.state.identity, request.headers, accepts_gzip(request))


def accepts_gzip(request: Request) -> bool:
    return _GZIP.search(request.headers.get("accept-encoding", "")[:200]) is not None


async def read_params(request: Request) -> Parameters:
    """Those of the form body, followed by those of the URL."""
    body, query = await request.body(), request.scope["query_string"]
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body and media_type == "multipart/form-data":
        raise UnsupportedMediaError("send parameters as application/x-www-form-urlencoded, or in the URL")
    form = body if media_type == "application/x-www-form-urlencoded" else b""
    if len(form) + len(query) <= _MAX_INLINE_FORM_BYTES:
        return Parameters(form, query)
    return await asyncio.to_thread(Parameters, form, query)
