"""Raw samples for another Prometheus: federation and remote read."""

import asyncio
import functools
import logging
import re

from fastapi import APIRouter, Request, Response

from promlake.common.units import HOUR_MS, milliseconds, now_ms
from promlake.query.api.federate.escaping import Escaping
from promlake.query.api.federate.federation import Federation
from promlake.query.api.remote_read import RemoteRead
from promlake.server.http.parameters import Parameters

from .narrowing import narrow_view
from .replies import ReplyResponse
from .requests import GET_AND_POST, client_of, exchange_of, read_params, services_of

logger = logging.getLogger(__name__)

router = APIRouter()

_PROTOBUF = "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited"
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_STREAM = "application/x-streamed-protobuf; proto=prometheus.ChunkedReadResponse"
_ESCAPING = re.compile(rf";\s*escaping=({'|'.join(Escaping)})")
_QUALITY = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")


@router.api_route("/federate", methods=GET_AND_POST)
async def federate(request: Request) -> Response:
    services, matches = services_of(request), (await read_params(request)).texts("match[]")
    end_ms = now_ms()
    start_ms = end_ms - milliseconds(services.settings.lookback_delta)
    (as_protobuf, escaping), client = _negotiate(request.headers.get("accept", "")[:2000]), client_of(request)
    federation = Federation(
        matches, start_ms, end_ms, services.settings.external_labels, escaping, as_protobuf
    )
    reply = await services.reads.serve(client, federation)
    if federation.left_out_series:
        _warn_of_left_out_histograms(client.identity or client.address, end_ms // HOUR_MS)
    return ReplyResponse(reply, f"{_PROTOBUF if as_protobuf else _TEXT}; escaping={escaping}")


@router.post("/api/v1/read")
async def remote_read(request: Request) -> Response:
    services, exchange = services_of(request), exchange_of(request)
    narrow_view(exchange, Parameters(exchange.query))
    read = await asyncio.to_thread(RemoteRead, await request.body(), services.settings.external_labels)
    reply = await services.reads.serve(client_of(request), read)
    if read.is_streamed:
        return ReplyResponse(reply, _STREAM)
    return ReplyResponse(reply, "application/x-protobuf", {"content-encoding": "snappy"})


def _negotiate(accept: str) -> tuple[bool, Escaping]:
    """Whether to send protobuf, and the escaping. Prometheus names that only in its offers of text."""
    rated = [(float(found[1]) if (found := _QUALITY.search(o)) else 1.0, o) for o in accept.split(",")]
    offers = [offer for quality, offer in sorted(rated, key=lambda each: -each[0]) if quality]
    chosen = next((offer for offer in offers if _is_protobuf(offer) or "text/plain" in offer), "")
    named = _ESCAPING.search(",".join([chosen, *offers]))
    return _is_protobuf(chosen), Escaping(named[1]) if named else Escaping.UNDERSCORES


def _is_protobuf(offer: str) -> bool:
    return all(part in offer for part in _PROTOBUF.split("; "))


@functools.lru_cache(maxsize=1024)
def _warn_of_left_out_histograms(client: str, hour: int) -> None:
    """The cache makes it once an hour for each client."""
    logger.warning(
        "%s federates native histograms as text, which cannot carry them. In its scrape job, turn on native "
        "histograms or put PrometheusProto first in scrape_protocols.",
        client,
    )
