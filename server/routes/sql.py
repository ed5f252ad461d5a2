"""SQL over HTTP."""

from contextlib import suppress

import orjson
from fastapi import APIRouter, Request, Response

from promlake.common.units import format_bytes
from promlake.query.api.sql import SqlStatement
from promlake.query.sql.messages import INCOMPLETE_HEADER, TRUNCATED_HEADER, Format, Parameters
from promlake.query.sql.runner import MAX_QUERY_BYTES, SqlQuery
from promlake.server.http.parameters import invalid

from .replies import ReplyResponse
from .requests import GET_AND_POST, client_of, read_params, services_of

router = APIRouter()


@router.api_route("/api/v1/sql", methods=GET_AND_POST)
async def sql(request: Request) -> Response:
    params = await read_params(request)
    query, limit, format_name = params.text("query"), params.count("limit"), params.text("format", "json")
    if not query.strip():
        raise invalid("query", "it is empty: send one SELECT statement as a form field")
    if len(query.encode()) > MAX_QUERY_BYTES:
        raise invalid("query", f"it is longer than {format_bytes(MAX_QUERY_BYTES)}: shorten it")
    if format_name not in list(Format):
        raise invalid("format", f"choose one of {', '.join(Format)}")
    wanted = Format(format_name)
    if (partial := params.text("allow_partial", "false")) not in ("true", "false"):
        raise invalid("allow_partial", "choose true or false")

    sent = SqlQuery(query, _parameters(params.text("parameters")), wanted, limit, partial == "true")
    return await serve_statement(request, sent, params.duration_ms("timeout"))


async def serve_statement(request: Request, sent: SqlQuery, timeout_ms: int | None = None) -> Response:
    services, wanted = services_of(request), sent.format
    read = SqlStatement(services.sql, services.reads.engine, services.usage.record, sent)
    reply = await services.reads.serve(client_of(request), read, timeout_ms)
    notes = {TRUNCATED_HEADER: read.summary.truncation, INCOMPLETE_HEADER: read.summary.gaps}
    headers = {name: text.encode("unicode_escape").decode() for name, text in notes.items() if text}
    if wanted is not Format.JSON:
        headers["Content-Disposition"] = f'attachment; filename="result.{wanted}"'
    return ReplyResponse(reply, wanted.media_type, headers)


def _parameters(text: str) -> Parameters:
    if len(text) > MAX_QUERY_BYTES:
        raise invalid("parameters", f"it is longer than {format_bytes(MAX_QUERY_BYTES)}: shorten it")
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        if isinstance(values := orjson.loads(text or "[]"), list | dict):
            orjson.dumps([[[values]]])  # It fails if they are nested too deeply to pass on.
            return values
    raise invalid("parameters", "send a JSON list for ?, or a JSON object for $name")
