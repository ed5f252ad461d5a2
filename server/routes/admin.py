"""Calls that change the server's state."""

import asyncio
import logging
from functools import partial

from fastapi import APIRouter, Request, Response

from promlake.common.errors import BadInputError
from promlake.common.units import DAY_MS, now_ms
from promlake.query.api.lookups import matching_work, parse_matches
from promlake.query.api.reads import Kind
from promlake.query.meter import Meter
from promlake.server.http.statuses import DisabledError
from promlake.storage.read.reader import Reader

from .replies import success
from .requests import client_of, read_params, services_of

logger = logging.getLogger(__name__)

router = APIRouter()
_POST_AND_PUT = ["POST", "PUT"]


@router.api_route("/-/reload", methods=_POST_AND_PUT)
async def reload(request: Request) -> Response:
    try:
        needing_restart = await asyncio.to_thread(services_of(request).reload)
    except BadInputError as error:
        return Response(f"failed to reload config: {error}\n", 500, media_type="text/plain")
    lines = [f"{name} changes at the next restart\n" for name in needing_restart]
    return Response("".join(lines), media_type="text/plain")


@router.api_route("/api/v1/admin/flush", methods=_POST_AND_PUT)
async def flush(request: Request) -> Response:
    await services_of(request).maintain(lambda store: store.flush())
    return success({})


@router.api_route("/api/v1/admin/tsdb/delete_series", methods=_POST_AND_PUT)
async def delete_series(request: Request) -> Response:
    require_admin_api(request)
    params = await read_params(request)
    matches, time_range_ms = params.required_matches(), params.time_range_ms()
    services = services_of(request)
    with matching_work() as work:
        selectors = await asyncio.to_thread(work.run, lambda: parse_matches(matches))
        # Reads and writes match a delete's selectors too, so a costly one must show before it is stored.
        if patterns := [[matcher] for selector in selectors for matcher in selector if matcher.is_pattern]:

            def try_patterns(reader: Reader, meter: Meter) -> list[bytes]:
                present_ms = now_ms()
                for end_ms in {min(time_range_ms[1], present_ms), present_ms}:
                    work.run(partial(reader.count_series, patterns, end_ms - DAY_MS, end_ms))
                return []

            await services.reads.run(client_of(request), Kind.METADATA, "delete_series", try_patterns)
    await services.maintain(lambda store: store.delete_series(selectors, *time_range_ms))
    client = client_of(request)
    logger.info("%s deleted series: %.1000r", client.identity or client.address, matches)
    return Response(status_code=204)


@router.api_route("/api/v1/admin/tsdb/clean_tombstones", methods=_POST_AND_PUT)
async def clean_tombstones(request: Request) -> Response:
    require_admin_api(request)
    await services_of(request).maintain(lambda store: store.clean_tombstones())
    return Response(status_code=204)


@router.api_route("/api/v1/admin/tsdb/snapshot", methods=_POST_AND_PUT)
async def snapshot(request: Request) -> Response:
    require_admin_api(request)
    return success({"name": await services_of(request).maintain(lambda store: store.snapshot())})


def require_admin_api(request: Request) -> None:
    if not services_of(request).settings.enable_admin_api:
        raise DisabledError("admin APIs disabled: start the server with --enable-admin-api")
