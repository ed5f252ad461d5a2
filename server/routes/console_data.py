"""The data of the console's pages. These routes are private to it, and change with it."""

from fastapi import APIRouter, Request, Response

from promlake.common.units import DAY_MS, now_ms
from promlake.model.fleet.readings import examples, node_charts
from promlake.query.api.fleet import teams
from promlake.query.api.fleet.gpu_map import FleetMap
from promlake.query.api.fleet.job import JobView
from promlake.query.api.growth import DiskReport, Growth
from promlake.query.api.labels import LabelValuesLookup
from promlake.query.guard.read import Kind
from promlake.query.sql.messages import Format
from promlake.query.sql.runner import SqlQuery
from promlake.server.http.parameters import Parameters, invalid

from .replies import serve, success
from .requests import GET_AND_POST, read_params, services_of
from .sql import serve_statement

router = APIRouter(prefix="/api/v1/console")

_LISTED_ROWS = 10
_JOB_GPUS, _MOST_JOB_GPUS = 100, 2000
_LAST_DAY = 2_932_896  # Of the year 9999.


@router.api_route("/fleet", methods=GET_AND_POST)
async def fleet(request: Request) -> Response:
    time_ms = (await read_params(request)).time_ms("time", now_ms())
    return await serve(request, FleetMap(services_of(request).reads.engine, time_ms))


@router.api_route("/node", methods=GET_AND_POST)
async def node(request: Request) -> Response:
    params = await read_params(request)
    is_hourly = params.text("hourly") == "true"
    return success(node_charts(params.text("cluster"), _required(params, "node"), is_hourly))


@router.api_route("/examples", methods=GET_AND_POST)
async def example_queries(request: Request) -> Response:
    await read_params(request)
    return success(examples())


@router.api_route("/job", methods=GET_AND_POST)
async def job(request: Request) -> Response:
    params = await read_params(request)
    limit = min(params.count("limit") or _JOB_GPUS, _MOST_JOB_GPUS)
    return await serve(
        request, JobView(params.text("team"), _required(params, "job"), _span_ms(params), limit)
    )


@router.api_route("/teams", methods=GET_AND_POST)
async def usage_by_team(request: Request) -> Response:
    params = await read_params(request)
    if params.text("format") == Format.CSV:
        text, wanted = teams.every_job(*_span_ms(params)), Format.CSV
    else:
        text, wanted = teams.teams_and_wasteful_jobs(*_span_ms(params)), Format.JSON
    return await serve_statement(request, SqlQuery(text, [], wanted, 0, False))


@router.api_route("/growth", methods=GET_AND_POST)
async def growth(request: Request) -> Response:
    params = await read_params(request)
    return await serve(request, Growth(params.texts("match[]"), *_span_ms(params), _LISTED_ROWS))


@router.api_route("/disk", methods=GET_AND_POST)
async def disk(request: Request) -> Response:
    await read_params(request)
    return await serve(request, DiskReport(services_of(request).metric_sizes, _LISTED_ROWS))


@router.api_route("/values", methods=GET_AND_POST)
async def values(request: Request) -> Response:
    """Unlike `label/{name}/values`, it does not count as a use of the metric."""
    params = await read_params(request)
    label, matches, limit = _required(params, "label"), params.texts("match[]"), params.count("limit")
    return await serve(request, LabelValuesLookup(label, matches, *_span_ms(params), limit, Kind.COMPLETION))


def _required(params: Parameters, name: str) -> str:
    if not (text := params.text(name)):
        raise invalid(name, "it is missing")
    return text


def _span_ms(params: Parameters) -> tuple[int, int]:
    start_ms, end_ms = params.time_ms("start"), params.time_ms("end")
    if not 0 <= start_ms < end_ms < _LAST_DAY * DAY_MS:
        raise invalid("end", "it must be after the start, and both between the years 1970 and 9999")
    return start_ms, end_ms
