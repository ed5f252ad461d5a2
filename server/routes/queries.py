"""PromQL: running it, and reading it back."""

import json
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from promlake.common.units import now_ms
from promlake.query.api.envelope import enveloped
from promlake.query.api.expressions import parse_query
from promlake.query.guard.read import Kind
from promlake.query.promql.json_tree import to_json_tree
from promlake.server.http.parameters import Parameters

from .replies import ReplyResponse
from .requests import GET_AND_POST, client_of, read_params, services_of

router = APIRouter(prefix="/api/v1")


@router.api_route("/query", methods=GET_AND_POST)
async def query(request: Request) -> Response:
    params = await read_params(request)
    reply = await services_of(request).reads.query(
        client_of(request), params.text("query", ""), params.time_ms("time", now_ms()), **_options(params)
    )
    return ReplyResponse(reply)


@router.api_route("/query_range", methods=GET_AND_POST)
async def query_range(request: Request) -> Response:
    params = await read_params(request)
    reply = await services_of(request).reads.query_range(
        client_of(request),
        params.text("query", ""),
        params.time_ms("start"),
        params.time_ms("end"),
        params.required_duration_ms("step"),
        **_options(params),
    )
    return ReplyResponse(reply)


@router.api_route("/query_exemplars", methods=GET_AND_POST)
async def query_exemplars(request: Request) -> Response:
    params = await read_params(request)
    reply = await services_of(request).reads.exemplars(
        client_of(request), params.text("query", ""), *params.time_range_ms()
    )
    return ReplyResponse(reply)


@router.api_route("/format_query", methods=GET_AND_POST)
async def format_query(request: Request) -> Response:
    params = await read_params(request)
    return ReplyResponse(
        await services_of(request).reads.format_query(client_of(request), params.text("query", ""))
    )


@router.api_route("/parse_query", methods=GET_AND_POST)
async def syntax_tree(request: Request) -> Response:
    text = (await read_params(request)).text("query", "")

    def work(*_: object) -> Iterator[bytes]:
        # orjson does not nest as deeply as a query may.
        return enveloped([json.dumps(to_json_tree(parse_query(text)), separators=(",", ":")).encode()])

    return ReplyResponse(
        await services_of(request).reads.run(client_of(request), Kind.FORMAT_QUERY, text, work)
    )


def _options(params: Parameters) -> dict[str, Any]:
    return {
        "limit": params.count("limit"),
        "timeout_ms": params.duration_ms("timeout"),
        "lookback_ms": params.duration_ms("lookback_delta"),
        "stats": bool(params.text("stats")),
    }
