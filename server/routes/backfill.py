"""What `promlake rules backfill` asks of the server."""

import asyncio
import base64

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter

from promlake.query.api.expressions import parse_query, range_grid
from promlake.query.promql.functions import ValueType
from promlake.rules.backfill.window import Window, WindowRead
from promlake.server.http.parameters import Parameters, invalid

from .replies import success
from .requests import client_of, read_params, services_of

router = APIRouter()


@router.api_route("/api/v1/admin/backfill", methods=["POST", "PUT"])
async def backfill(request: Request) -> Response:
    services = services_of(request)
    read = WindowRead(services.reads, await asyncio.to_thread(_window_of, await read_params(request)))
    await services.reads.serve(client_of(request), read)
    filling, refusals = read.filling, []
    if filling.samples or filling.markers:
        results = await asyncio.to_thread(services.rules.destination.append, [filling.batch])
        refusals = [refusal for result in results for refusal in result.refusals]
    return success(
        {
            "samples": max(filling.samples - sum(refusal.points for refusal in refusals), 0),
            "staleMarkers": filling.markers,
            "alreadyStored": filling.already_stored,
            "refusal": refusals[0].message if refusals else "",
            "series": len(filling.batch.fingerprints),
            "last": base64.urlsafe_b64encode(filling.last.tobytes()).decode(),
        }
    )


def _window_of(params: Parameters) -> Window:
    if not (record := params.text("record")):
        raise invalid("record", "a metric name is needed")
    if parse_query(query := params.text("query")).type not in (ValueType.VECTOR, ValueType.SCALAR):
        raise invalid("query", "it must give an instant vector or a scalar")
    try:
        labels = TypeAdapter(dict[str, str]).validate_json(params.text("labels", "{}"))
        if "" in labels:
            raise ValueError
    except ValueError:
        raise invalid("labels", "it must be a JSON object of names and texts") from None
    try:
        previous = np.frombuffer(base64.urlsafe_b64decode(params.text("previous")), np.uint64)
    except ValueError:
        raise invalid("previous", "it must be `last` of an earlier reply") from None
    step_ms = params.required_duration_ms("step")
    grid = range_grid(params.time_ms("start"), params.time_ms("end"), step_ms)
    times_ms = range(grid.start_ms, grid.end_ms + 1, step_ms)
    return Window(record, query, labels, params.count("limit"), times_ms, previous)
