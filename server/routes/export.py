"""Raw samples for another Prometheus: federation and remote read."""

import asyncio

from fastapi import APIRouter, Request, Response

from ...query.federate import Federation
from ...query.guard.read import Kind
from ...query.remote_read import RemoteRead
from ...storage.units import milliseconds, now_ms
from ..replies import ReplyResponse
from ..requests import GET_AND_POST, client_of, read_params, services_of

router = APIRouter()


@router.api_route("/federate", methods=GET_AND_POST)
async def federate(request: Request) -> Response:
    services, matches = services_of(request), (await read_params(request)).texts("match[]")
    end_ms = now_ms()
    start_ms = end_ms - milliseconds(services.settings.lookback_delta)
    allow_utf8 = "escaping=allow-utf-8" in request.headers.get("accept", "")
    federation = Federation(matches, start_ms, end_ms, services.settings.external_labels, allow_utf8)
    reply = await services.reads.run(
        client_of(request),
        Kind.FEDERATE,
        " ".join(matches),
        federation.chunks,
        scans=federation.scans,
        can_warn=False,
    )
    escaping = "allow-utf-8" if allow_utf8 else "underscores"
    return ReplyResponse(reply, f"text/plain; version=0.0.4; charset=utf-8; escaping={escaping}")


@router.post("/api/v1/read")
async def remote_read(request: Request) -> Response:
    services = services_of(request)
    read = await asyncio.to_thread(RemoteRead, await request.body(), services.settings.external_labels)
    reply = await services.reads.run(
        client_of(request),
        Kind.REMOTE_READ,
        read.text,
        read.chunks,
        scans=read.scans,
        price=read.price,
        compress=False,
        can_warn=False,
    )
    return ReplyResponse(reply, "application/x-protobuf", {"content-encoding": "snappy"})
