"""Raw samples for another Prometheus: federation and remote read."""

import asyncio
import functools
import logging
import re

from fastapi import APIRouter, Request, Response

from promlake.common.units import HOUR_MS, milliseconds, now_ms
from promlake.query.api.federate.federation import Federation
from promlake.query.api.remote_read import RemoteRead
from promlake.server.http.parameters import Parameters

from .narrowing import narrow_view
from .replies import ReplyResponse
from .requests import GET_AND_POST, client_of, read_params, services_of

logger = logging.getLogger(__name__)

router = APIRouter()

_PROTOBUF = "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited"
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_QUALITY = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")


@router.api_route("/federate", methods=GET_AND_POST)
async def federate(request: Request) -> Response:
    services, matches = services_of(request), (await read_params(request)).texts("match[]")
    end_ms = now_ms()
    start_ms = end_ms - milliseconds(services.settings.lookback_delta)
    accept, client = request.headers.get("accept", "")[:2000], client_of(request)
    allow_utf8, as_protobuf = "escaping=allow-utf-8" in accept, _prefers_protobuf(accept)
    federation = Federation(
        matches, start_ms, end_ms, services.settings.external_labels, allow_utf8, as_protobuf
    )
    reply = await services.reads.serve(client, federation)
    if federation.left_out_series:
        _warn_of_left_out_histograms(client.identity or client.address, end_ms // HOUR_MS)
    escaping = "allow-utf-8" if allow_utf8 else "underscores"
    return ReplyResponse(reply, f"{_PROTOBUF if as_protobuf else _TEXT}; escaping={escaping}")


@router.post("/api/v1/read")
async def remote_read(request: Request) -> Response:
    services = services_of(request)
    narrow_view(request.scope, Parameters(request.scope["query_string"]))
    read = await asyncio.to_thread(RemoteRead, await request.body(), services.settings.external_labels)
    reply = await services.reads.serve(client_of(request), read)
    return ReplyResponse(reply, "application/x-protobuf", {"content-encoding": "snappy"})


def _prefers_protobuf(accept: str) -> bool:
    """Of the formats that federation has, the one with the highest quality wins, and else the first."""
    best_quality, is_protobuf = 0.0, False
    for offer in accept.split(","):
        quality = float(found[1]) if (found := _QUALITY.search(offer)) else 1.0
        offers_protobuf = all(part in offer for part in _PROTOBUF.split("; "))
        if quality > best_quality and (offers_protobuf or "text/plain" in offer):
            best_quality, is_protobuf = quality, offers_protobuf
    return is_protobuf


@functools.lru_cache(maxsize=1024)
def _warn_of_left_out_histograms(client: str, hour: int) -> None:
    """The cache makes it once an hour for each client."""
    logger.warning(
        "%s federates native histograms as text, which cannot carry them. In its scrape job, turn on native "
        "histograms or put PrometheusProto first in scrape_protocols.",
        client,
    )
