"""Calls that change the server's state."""

import asyncio
import logging

from fastapi import APIRouter, Request, Response

from promlake.common.errors import BadInputError
from promlake.query.api.lookups import matching_work, parse_matches
from promlake.query.api.pattern_trial import PatternTrial
from promlake.server.http.statuses import DisabledError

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
        if patterns := [[matcher] for selector in selectors for matcher in selector if matcher.is_pattern]:
            await services.reads.serve(client_of(request), PatternTrial(patterns, time_range_ms[1], work))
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
