"""What a route takes from its request."""

import asyncio
import re

from fastapi import Request

from promlake.common.errors import UnsupportedMediaError
from promlake.common.units import KIB
from promlake.query.guard.requester import Requester
from promlake.server.http.exchange import Exchange
from promlake.server.http.parameters import Parameters
from promlake.server.services import Services

from .narrowing import narrow_view

# Grafana uses either method on most routes, whatever it is set to.
GET_AND_POST = ["GET", "POST"]

_MAX_INLINE_FORM_BYTES = 16 * KIB
_FORM = b"application/x-www-form-urlencoded"
_GZIP = re.compile(rb"(?:^|,)\s*gzip\s*(?:,|$|;\s*q=(?:1|0\.0*[1-9]))", re.IGNORECASE)


def services_of(request: Request) -> Services:
    return request.scope["services"]


def exchange_of(request: Request) -> Exchange:
    return request.scope["exchange"]


def client_of(request: Request) -> Requester:
    exchange = exchange_of(request)
    address, identity = exchange.connection.address, exchange.account.name
    return Requester.from_headers(address, identity, exchange.headers, accepts_gzip(exchange), exchange.view)


def accepts_gzip(exchange: Exchange) -> bool:
    return _GZIP.search(exchange.headers.get(b"accept-encoding", b"")[:200]) is not None


async def read_params(request: Request) -> Parameters:
    """Those of the form body, followed by those of the URL. They may narrow the view of `client_of`."""
    exchange = exchange_of(request)
    media_type = exchange.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    if exchange.body and media_type == b"multipart/form-data":
        raise UnsupportedMediaError(f"send parameters as {_FORM.decode()}, or in the URL")
    form, query = exchange.body if media_type == _FORM else b"", exchange.query
    if len(form) + len(query) <= _MAX_INLINE_FORM_BYTES:
        return narrow_view(exchange, Parameters(form, query))
    return await asyncio.to_thread(lambda: narrow_view(exchange, Parameters(form, query)))
