"""What the server says about itself."""

import asyncio
import os
import platform
import socket
import threading

import yaml
from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from promlake.common.errors import BadInputError
from promlake.common.units import format_time, now_ms
from promlake.query.api.cardinality import CardinalityLookup
from promlake.query.api.limits import LimitsReport
from promlake.server.features import features_of
from promlake.server.openapi import openapi_text
from promlake.server.services import VERSION
from promlake.server.setting_forms import shown_settings, value_text

from .replies import CompressibleResponse, serve, success
from .requests import GET_AND_POST, client_of, read_params, services_of

router = APIRouter()

# The Prometheus whose answers promlake gives.
_PROMETHEUS_VERSION = "3.14.0"
_MAX_CARDINALITY_ROWS = 10_000
_NEAREST_TO_A_LIMIT = 20


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    body = await asyncio.to_thread(encode, services_of(request).registry)
    return CompressibleResponse(body, media_type=media_type)


@router.api_route("/api/v1/status/buildinfo", methods=GET_AND_POST)
async def build_info(request: Request) -> Response:
    # Tools choose features by `version`. With a `features` key, Grafana would take this for Mimir.
    return success(
        {
            "version": _PROMETHEUS_VERSION,
            "revision": f"promlake-{VERSION}",
            "branch": "",
            "buildUser": "",
            "buildDate": "",
            "goVersion": "",
            "promlakeVersion": VERSION,
            "pythonVersion": platform.python_version(),
        }
    )


@router.api_route("/api/v1/features", methods=GET_AND_POST)
async def features(request: Request) -> Response:
    return success(features_of(services_of(request).settings))


@router.api_route("/api/v1/status/flags", methods=GET_AND_POST)
async def flags(request: Request) -> Response:
    shown = shown_settings(services_of(request).settings)
    return success({name.replace("_", "-"): text for name, text in shown.items()})


@router.api_route("/api/v1/status/config", methods=GET_AND_POST)
async def configuration(request: Request) -> Response:
    """The settings that Prometheus's own file has too, in its form. Tools look here for external labels."""
    settings = services_of(request).settings
    shared = {
        "evaluation_interval": value_text("rule_interval", settings.rule_interval),
        "rule_query_offset": value_text("rule_query_offset", settings.rule_query_offset),
        "external_labels": dict(settings.external_labels),
    }
    return success({"yaml": yaml.safe_dump({"global": shared, "rule_files": list(settings.rules)})})


@router.api_route("/api/v1/openapi.yaml", methods=GET_AND_POST)
async def specification(request: Request) -> Response:
    version = (await read_params(request)).text("openapi_version", "3.1")
    return CompressibleResponse(await asyncio.to_thread(openapi_text, version), media_type="application/yaml")


@router.api_route("/api/v1/status/runtimeinfo", methods=GET_AND_POST)
async def runtime_info(request: Request) -> Response:
    services = services_of(request)
    return success(
        {
            "startTime": format_time(services.started_ms),
            "CWD": os.getcwd(),
            "hostname": socket.gethostname(),
            "serverTime": format_time(now_ms()),
            "reloadConfigSuccess": services.is_last_reload_successful,
            "lastConfigTime": format_time(services.configured_ms),
            **({} if client_of(request).view else {"threadCount": threading.active_count()}),
            "storageRetention": value_text("retention", services.settings.retention),
        }
    )


@router.api_route("/api/v1/status/tsdb", methods=GET_AND_POST)
async def cardinality(request: Request) -> Response:
    params = await read_params(request)
    limit = params.integer("limit", 10)
    if not 0 < limit <= _MAX_CARDINALITY_ROWS:
        raise BadInputError(f"limit must be a positive number, up to {_MAX_CARDINALITY_ROWS}")
    start_ms, end_ms = (params.time_ms(name) if params.text(name) else None for name in ("start", "end"))
    return await serve(request, CardinalityLookup(limit, start_ms, end_ms, params.texts("match[]")))


@router.api_route("/api/v1/status/limits", methods=GET_AND_POST)
async def limits(request: Request) -> Response:
    await read_params(request)
    client, services = client_of(request), services_of(request)
    # The server's limits count everyone's series.
    only_client = client.identity if client.view else None
    return await serve(request, LimitsReport(lambda: services.limit_uses(_NEAREST_TO_A_LIMIT, only_client)))


@router.api_route("/api/v1/targets", methods=GET_AND_POST)
async def targets(request: Request) -> Response:
    """promlake scrapes nothing."""
    return success({"activeTargets": [], "droppedTargets": [], "droppedTargetCounts": {}})


@router.api_route("/api/v1/scrape_pools", methods=GET_AND_POST)
async def scrape_pools(request: Request) -> Response:
    return success({"scrapePools": []})
