"""What is running, and who has cost or been refused the most.

These do not pass the guard: they read no stored data, and must answer when it is overwhelmed.
"""

import logging
from typing import Any

from fastapi import APIRouter, Request, Response

from promlake.common.units import now_ms
from promlake.query.guard.ledger import MAX_ENTRIES
from promlake.query.guard.read import Kind
from promlake.server.http.statuses import NotFoundError

from .replies import success
from .requests import GET_AND_POST, client_of, read_params, services_of

logger = logging.getLogger(__name__)

router = APIRouter(prefix="/api/v1")

_DEFAULT_LIMIT = 20
_HIDDEN = "(another account's: it needs the admin scope)"


@router.api_route("/status/running_queries", methods=GET_AND_POST)
async def running_queries(request: Request) -> Response:
    return _listing(request, services_of(request).reads.ledger.list_running())


@router.api_route("/status/expensive_queries", methods=GET_AND_POST)
async def expensive_queries(request: Request) -> Response:
    return _listing(
        request, services_of(request).reads.ledger.list_expensive(await _limit(request), now_ms())
    )


@router.api_route("/status/refused_queries", methods=GET_AND_POST)
async def refused_queries(request: Request) -> Response:
    return _listing(request, services_of(request).reads.ledger.list_refused(await _limit(request), now_ms()))


@router.api_route("/admin/cancel_query", methods=["POST", "PUT"])
async def cancel_query(request: Request) -> Response:
    query_id = (await read_params(request)).integer("id", 0)
    if not services_of(request).reads.ledger.cancel(query_id):
        raise NotFoundError(f"no running query has id {query_id}: see /api/v1/status/running_queries")
    client = client_of(request)
    logger.info("%s cancelled query %d", client.identity or client.address, query_id)
    return success({})


async def _limit(request: Request) -> int:
    return (await read_params(request)).count("limit", _DEFAULT_LIMIT) or MAX_ENTRIES


def _listing(request: Request, entries: list[dict[str, Any]]) -> Response:
    """What another account asked is for admins. Rules are no secret: /api/v1/rules lists them."""
    if not request.state.access.is_admin(dict(request.scope["headers"])):
        for entry in entries:
            if entry["kind"] != Kind.RULE and entry["client"]["identity"] != request.state.identity:
                entry |= {name: _HIDDEN for name in ("query", "lastError") if entry.get(name)}
    return success(entries)
