"""What is running, and who has cost or been refused the most.

These do not pass the guard: they read no stored data, and must answer when it is overwhelmed.
"""

import logging
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from promlake.common.units import now_ms
from promlake.query.guard.ledger import MAX_ENTRIES
from promlake.query.guard.read import Kind
from promlake.server.http.credentials import Account, Permission
from promlake.server.http.statuses import NotFoundError

from .replies import success
from .requests import GET_AND_POST, client_of, exchange_of, read_params, services_of

logger = logging.getLogger(__name__)

router = APIRouter(prefix="/api/v1")

_DEFAULT_LIMIT = 20
# Ids count everyone's reads, and memory follows from an estimate that others' series sway.
_NOT_FOR_TEAMS = ("id", "peakMemoryBytes")
_HIDDEN = "(another account's: it needs the admin scope)"


@router.api_route("/status/running_queries", methods=GET_AND_POST)
async def running_queries(request: Request) -> Response:
    return success(_shown(exchange_of(request).account, services_of(request).reads.ledger.list_running()))


@router.api_route("/status/expensive_queries", methods=GET_AND_POST)
async def expensive_queries(request: Request) -> Response:
    return await _ranking(request, services_of(request).reads.ledger.list_expensive)


@router.api_route("/status/refused_queries", methods=GET_AND_POST)
async def refused_queries(request: Request) -> Response:
    return await _ranking(request, services_of(request).reads.ledger.list_refused)


@router.api_route("/admin/cancel_query", methods=["POST", "PUT"])
async def cancel_query(request: Request) -> Response:
    query_id = (await read_params(request)).integer("id", 0)
    if not services_of(request).reads.ledger.cancel(query_id):
        raise NotFoundError(f"no running query has id {query_id}: see /api/v1/status/running_queries")
    client = client_of(request)
    logger.info("%s cancelled query %d", client.identity or client.address, query_id)
    return success({})


async def _ranking(request: Request, top: Callable[[int, int], list[dict[str, Any]]]) -> Response:
    account, limit = exchange_of(request).account, (await read_params(request)).count("limit", _DEFAULT_LIMIT)
    entries = top(limit if limit and account.view is None else MAX_ENTRIES, now_ms())
    return success(_shown(account, entries)[: limit or None])


def _shown(account: Account, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What another account asked is for admins. Rules are secret only from a team, which sees just itself."""
    own = account.name
    if account.view is not None:
        entries = [
            each for each in entries if each["kind"] != Kind.RULE and each["client"]["identity"] == own
        ]
        return [{name: each[name] for name in each if name not in _NOT_FOR_TEAMS} for each in entries]
    if Permission.ADMIN not in account.permissions:
        for entry in entries:
            if entry["kind"] != Kind.RULE and entry["client"]["identity"] != own:
                entry |= {name: _HIDDEN for name in ("query", "lastError") if entry.get(name)}
    return entries
