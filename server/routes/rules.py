"""Rules, their alerts, and where the alerts are sent."""

import asyncio
from collections.abc import Sequence

from fastapi import APIRouter, Request, Response

from promlake.model.matchers import Selector
from promlake.query.api.lookups import matching_work, parse_matches
from promlake.rules.listing import RuleFilter, list_alerts, list_rules
from promlake.server.http.parameters import Parameters, invalid

from .replies import success
from .requests import GET_AND_POST, exchange_of, read_params, services_of

router = APIRouter()

_BOOLEANS = {"": False, "0": False, "f": False, "false": False, "1": True, "t": True, "true": True}
# A listing runs Python for each alert. One at a time, a storm of them cannot starve the server.
_listing = asyncio.Lock()


@router.api_route("/api/v1/rules", methods=GET_AND_POST)
async def rules(request: Request) -> Response:
    params = await read_params(request)
    exclude_alerts = _BOOLEANS.get(params.text("exclude_alerts").lower())
    if exclude_alerts is None:
        raise invalid("exclude_alerts", "it must be true or false")
    limit, token = params.integer("group_limit", 0), params.text("group_next_token")
    if limit <= 0 and (token or params.text("group_limit")):
        raise invalid("group_limit", "group_limit needs to be greater than 0 to paginate over the groups")
    groups = services_of(request).rules.groups

    def reply() -> Response:
        wanted = _filter_of(params, _selectors_of_view(request))
        return success(
            list_rules(groups, wanted, with_alerts=not exclude_alerts, group_limit=limit, first_token=token)
        )

    async with _listing:
        with matching_work() as work:
            return await asyncio.to_thread(work.run, reply)


@router.api_route("/api/v1/alerts", methods=GET_AND_POST)
async def alerts(request: Request) -> Response:
    await read_params(request)
    groups = services_of(request).rules.groups
    async with _listing:
        with matching_work() as work:
            return await asyncio.to_thread(
                work.run, lambda: success(list_alerts(groups, _selectors_of_view(request)))
            )


@router.api_route("/api/v1/alertmanagers", methods=GET_AND_POST)
async def alertmanagers(request: Request) -> Response:
    active = [{"url": url} for url in services_of(request).rules.notifier.endpoints]
    return success({"activeAlertmanagers": active, "droppedAlertmanagers": []})


def _selectors_of_view(request: Request) -> Sequence[Selector]:
    return view.selectors if (view := exchange_of(request).view) else ()


def _filter_of(params: Parameters, within: Sequence[Selector]) -> RuleFilter:
    kind = params.text("type").lower()
    if kind not in ("", "alert", "record"):
        raise invalid("type", f"not supported value {kind[:100]!r}; use alert or record")
    # Grafana sends each of these both with and without the brackets.
    files, groups, names = (
        set(filter(None, params.texts(f"{name}[]") or params.texts(name)))
        for name in ("file", "rule_group", "rule_name")
    )
    return RuleFilter(kind, files, groups, names, parse_matches(params.texts("match[]")), within)
