"""Builds Grafana's JSON for variables, panels and dashboards."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from promlake.model.fleet.promql import JOB, NODE, POD

Json = dict[str, Any]

_DATA_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID_COLUMNS = 24
# Grafana rounds a range's share of this to a step. A day gets 5 minutes, and a week or more whole hours,
# which rollups answer.
_POINTS = 220
_NODE_URL = "/d/promlake-node?var-node=${__value.raw}&${cluster:queryparam}&${datasource:queryparam}"


def variable(name: str, selector: str, label: str, *, several: bool = True, hidden: bool = False) -> Json:
    return _variable(name, f"label_values({selector}, {label})", several, hidden)


def result_variable(name: str, query: str, label: str) -> Json:
    """For a label that the query makes. Its values are those at the end of the time range."""
    return _variable(name, f"query_result(group by ({label}) ({query}))", True, False) | {"regex": '/"(.*)"/'}


def _variable(name: str, query: str, several: bool, hidden: bool) -> Json:
    """With `several`, "All" is `.*` and not a list of every value; it also matches a missing label."""
    choice = {
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    return {
        "type": "query",
        "name": name,
        "datasource": _DATA_SOURCE,
        "definition": query,
        "query": query,
        "refresh": 2,  # When the time range changes.
        "sort": 1,
        "hide": 2 if hidden else 0,
        **(choice if several else {}),
    }


def _panel(
    kind: str, title: str, targets: Sequence[Json], unit: str, size: tuple[int, int], about: str
) -> Json:
    return {
        "type": kind,
        "title": title,
        **({"description": about} if about else {}),
        "datasource": _DATA_SOURCE,
        "gridPos": {"w": size[0], "h": size[1]},
        "targets": [{"refId": ascii_uppercase[n], **target} for n, target in enumerate(targets)],
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
    }


def stat(title: str, query: str, unit: str = "none", *, alarming: bool = False, about: str = "") -> Json:
    """One number, as of the end of the time range. An alarming one is red unless it is zero."""
    panel = _panel("stat", title, [{"expr": query, "instant": True, "range": False}], unit, (4, 4), about)
    steps = [{"color": "green", "value": None}, {"color": "red", "value": 1e-9}]
    thresholds = {"mode": "absolute", "steps": steps if alarming else [{"color": "text", "value": None}]}
    panel["fieldConfig"]["defaults"] |= {"thresholds": thresholds, "color": {"mode": "thresholds"}}
    return panel | {"options": {"graphMode": "none", "reduceOptions": {"calcs": ["lastNotNull"]}}}


def chart(
    title: str, queries: Mapping[str, str], unit: str = "short", *, stacked: bool = False, about: str = ""
) -> Json:
    """`queries` maps each legend to its query."""
    targets = [{"expr": query, "legendFormat": legend, "range": True} for legend, query in queries.items()]
    panel = _panel("timeseries", title, targets, unit, (12, 8), about)
    style = {"fillOpacity": 30 if stacked else 0, "stacking": {"mode": "normal" if stacked else "none"}}
    panel["fieldConfig"]["defaults"] |= {"min": 0, "custom": style}
    return panel | {"maxDataPoints": _POINTS, "options": {"tooltip": {"mode": "multi", "sort": "desc"}}}


def table(
    title: str, query: str, value: str, unit: str = "none", *, lowest_first: bool = False, about: str = ""
) -> Json:
    """A ranking at the end of the time range. In a chart, `topk` would draw every series that ever led."""
    target = {"expr": query, "instant": True, "range": False, "format": "table"}
    panel = _panel("table", title, [target], "string", (12, 8), about)
    node_link = {"title": "This node", "url": _NODE_URL + "&${__url_time_range}"}
    panel["fieldConfig"]["defaults"]["noValue"] = "None"
    panel["fieldConfig"]["overrides"] = [
        {"matcher": {"id": "byName", "options": value}, "properties": [{"id": "unit", "value": unit}]},
        {
            "matcher": {"id": "byName", "options": "node"},
            "properties": [{"id": "links", "value": [node_link]}],
        },
    ]
    names = {"Value": value, NODE: "node", POD: "pod", JOB: "job"}
    columns = {"excludeByName": {"Time": True}, "renameByName": names}
    return panel | {
        "maxDataPoints": _POINTS,  # For `$__interval`.
        "transformations": [{"id": "organize", "options": columns}],
        "options": {"sortBy": [{"displayName": value, "desc": not lowest_first}]},
    }


def dashboard(uid: str, title: str, variables: Sequence[Json], panels: Sequence[Json]) -> Json:
    """Panels fill rows from left to right."""
    placed, x, y, height = [], 0, 0, 0
    for number, panel in enumerate(panels, 1):
        size = panel["gridPos"]
        if x + size["w"] > _GRID_COLUMNS or size["h"] != height:
            x, y, height = 0, y + height, size["h"]
        placed.append({"id": number, **panel, "gridPos": {"x": x, "y": y, **size}})
        x += size["w"]
    current = {"text": "promlake", "value": "promlake"}
    data_source = {"type": "datasource", "name": "datasource", "query": "prometheus", "current": current}
    return {
        "uid": f"promlake-{uid}",
        "title": title,
        "tags": ["promlake"],
        "schemaVersion": 39,
        "time": {"from": "now-1h", "to": "now"},
        "refresh": "30s",
        "graphTooltip": 1,
        "links": [
            {
                "type": "dashboards",
                "tags": ["promlake"],
                "asDropdown": True,
                "keepTime": True,
                "title": "Fleet",
            }
        ],
        "templating": {"list": [data_source, *variables]},
        "panels": placed,
    }
