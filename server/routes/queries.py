"""PromQL: running it, pricing it, and reading it back."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from promlake.common.units import now_ms
from promlake.query.api.exemplars import Exemplars
from promlake.query.api.expressions import range_grid
from promlake.query.api.queries import Query
from promlake.query.api.query_cost import QueryCost
from promlake.query.api.syntax import FormatQuery, SyntaxTree
from promlake.query.engine.grid import Grid
from promlake.server.http.parameters import Parameters

from .replies import serve
from .requests import GET_AND_POST, read_params, services_of

router = APIRouter(prefix="/api/v1")


@router.api_route("/query", methods=GET_AND_POST)
async def query(request: Request) -> Response:
    return await _query(request, _instant)


@router.api_route("/query_range", methods=GET_AND_POST)
async def query_range(request: Request) -> Response:
    return await _query(request, _steps)


@router.api_route("/query_cost", methods=GET_AND_POST)
async def query_cost(request: Request) -> Response:
    return await _cost(request, _instant)


@router.api_route("/query_range_cost", methods=GET_AND_POST)
async def query_range_cost(request: Request) -> Response:
    return await _cost(request, _steps)


@router.api_route("/query_exemplars", methods=GET_AND_POST)
async def query_exemplars(request: Request) -> Response:
    params = await read_params(request)
    return await serve(request, Exemplars(params.text("query"), *params.time_range_ms()))


@router.api_route("/format_query", methods=GET_AND_POST)
async def format_query(request: Request) -> Response:
    return await serve(request, FormatQuery((await read_params(request)).text("query")))


@router.api_route("/parse_query", methods=GET_AND_POST)
async def syntax_tree(request: Request) -> Response:
    return await serve(request, SyntaxTree((await read_params(request)).text("query")))


def _instant(params: Parameters) -> Grid:
    return Grid.instant(params.time_ms("time", now_ms()))


def _steps(params: Parameters) -> Grid:
    return range_grid(params.time_ms("start"), params.time_ms("end"), params.required_duration_ms("step"))


async def _query(request: Request, grid_of: Callable[[Parameters], Grid]) -> Response:
    reads, params = services_of(request).reads, await read_params(request)
    read = Query(
        reads.results,
        reads.provisional,
        params.text("query"),
        grid_of(params),
        params.duration_ms("lookback_delta"),
        params.count("limit"),
        stats=params.text("stats"),
    )
    return await serve(request, read, params.duration_ms("timeout"))


async def _cost(request: Request, grid_of: Callable[[Parameters], Grid]) -> Response:
    engine, params = services_of(request).reads.engine, await read_params(request)
    read = QueryCost(engine, params.text("query"), grid_of(params), params.duration_ms("lookback_delta"))
    return await serve(request, read)
