"""SQL over HTTP."""

from fastapi import APIRouter, Request, Response

from promlake.common.units import format_bytes
from promlake.query.guard.read import Kind
from promlake.query.meter import Cost
from promlake.query.sql.messages import INCOMPLETE_HEADER, TRUNCATED_HEADER, Format, Summary
from promlake.query.sql.runner import MAX_QUERY_BYTES, STARTING_MEMORY_BYTES
from promlake.server.http.parameters import invalid

from .replies import ReplyResponse
from .requests import GET_AND_POST, client_of, read_params, services_of

router = APIRouter()


@router.api_route("/api/v1/sql", methods=GET_AND_POST)
async def sql(request: Request) -> Response:
    services, params = services_of(request), await read_params(request)
    query, limit, format_name = params.text("query", ""), params.count("limit"), params.text("format", "json")
    if not query.strip():
        raise invalid("query", "it is empty: send one SELECT statement as a form field")
    if len(query.encode()) > MAX_QUERY_BYTES:
        raise invalid("query", f"it is longer than {format_bytes(MAX_QUERY_BYTES)}: shorten it")
    if format_name not in list(Format):
        raise invalid("format", f"choose one of {', '.join(Format)}")
    wanted = Format(format_name)
    if (partial := params.text("allow_partial", "false")) not in ("true", "false"):
        raise invalid("allow_partial", "choose true or false")
    allow_partial = partial == "true"

    summaries: list[Summary] = []
    reply = await services.reads.run(
        client_of(request),
        Kind.SQL,
        query,
        lambda reader, meter: services.sql.run(query, wanted, limit, allow_partial, meter, summaries.append),
        price=lambda reader, meter: Cost(memory_bytes=STARTING_MEMORY_BYTES),
        timeout_ms=params.duration_ms("timeout"),
        compress=wanted is not Format.PARQUET,
    )
    # The guard returns once the body has begun, and so after the summary.
    notes = {TRUNCATED_HEADER: summaries[-1].truncation, INCOMPLETE_HEADER: summaries[-1].gaps}
    headers = {name: text.encode("unicode_escape").decode() for name, text in notes.items() if text}
    if wanted is not Format.JSON:
        headers["Content-Disposition"] = f'attachment; filename="result.{wanted}"'
    return ReplyResponse(reply, wanted.media_type, headers)
