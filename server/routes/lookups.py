"""Series, labels and metadata."""

from fastapi import APIRouter, Request, Response

from promlake.common.errors import BadInputError
from promlake.server.http.parameters import unescape_label_name

from .replies import ReplyResponse
from .requests import GET_AND_POST, client_of, read_params, services_of

router = APIRouter(prefix="/api/v1")


@router.api_route("/series", methods=GET_AND_POST)
async def series(request: Request) -> Response:
    params = await read_params(request)
    reply = await services_of(request).reads.series(
        client_of(request), params.required_matches(), *params.time_range_ms(), params.count("limit")
    )
    return ReplyResponse(reply)


@router.api_route("/labels", methods=GET_AND_POST)
async def label_names(request: Request) -> Response:
    params = await read_params(request)
    reply = await services_of(request).reads.label_names(
        client_of(request), params.texts("match[]"), *params.time_range_ms(), params.count("limit")
    )
    return ReplyResponse(reply)


@router.api_route("/label/{name:path}/values", methods=GET_AND_POST)
async def label_values(request: Request) -> Response:
    name = unescape_label_name(request.path_params["name"])
    if not name:
        raise BadInputError('invalid label name: ""')
    params = await read_params(request)
    reply = await services_of(request).reads.label_values(
        client_of(request), name, params.texts("match[]"), *params.time_range_ms(), params.count("limit")
    )
    return ReplyResponse(reply)


@router.api_route("/metadata", methods=GET_AND_POST)
async def metadata(request: Request) -> Response:
    params = await read_params(request)
    reply = await services_of(request).reads.metadata(
        client_of(request), params.text("metric", ""), params.integer("limit", -1)
    )
    return ReplyResponse(reply)
