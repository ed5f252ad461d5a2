"""Series, labels and metadata."""

from fastapi import APIRouter, Request, Response

from promlake.common.errors import BadInputError
from promlake.query.api.labels import LabelNamesLookup, LabelValuesLookup
from promlake.query.api.metadata import MetadataLookup
from promlake.query.api.series import SeriesLookup
from promlake.server.http.parameters import unescape_label_name

from .replies import serve
from .requests import GET_AND_POST, read_params

router = APIRouter(prefix="/api/v1")
LABEL_VALUES_PATH = "/api/v1/label/{name:path}/values"


@router.api_route("/series", methods=GET_AND_POST)
async def series(request: Request) -> Response:
    params = await read_params(request)
    read = SeriesLookup(params.required_matches(), *params.time_range_ms(), params.count("limit"))
    return await serve(request, read)


@router.api_route("/labels", methods=GET_AND_POST)
async def label_names(request: Request) -> Response:
    params = await read_params(request)
    read = LabelNamesLookup(params.texts("match[]"), *params.time_range_ms(), params.count("limit"))
    return await serve(request, read)


@router.api_route(LABEL_VALUES_PATH.removeprefix(router.prefix), methods=GET_AND_POST)
async def label_values(request: Request) -> Response:
    name = unescape_label_name(request.path_params["name"])
    if not name:
        raise BadInputError('invalid label name: ""')
    params = await read_params(request)
    read = LabelValuesLookup(name, params.texts("match[]"), *params.time_range_ms(), params.count("limit"))
    return await serve(request, read)


@router.api_route("/metadata", methods=GET_AND_POST)
async def metadata(request: Request) -> Response:
    params = await read_params(request)
    return await serve(request, MetadataLookup(params.text("metric"), params.integer("limit", -1)))
