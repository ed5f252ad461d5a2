"""The public JSON API in OpenAPI's words, for generators of clients."""

import functools
from typing import Any, NamedTuple

import yaml

from .http.parameters import invalid
from .services import VERSION

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


_TIME = _TEXT | {"description": "Unix seconds or RFC 3339"}
_DURATION = _TEXT | {"description": "Seconds, or a duration such as 1m30s"}
_PARAMETERS = {
    **dict.fromkeys(("query", "metric", "group_next_token"), _TEXT),
    **dict.fromkeys(("time", "start", "end"), _TIME),
    **dict.fromkeys(("step", "timeout", "lookback_delta"), _DURATION),
    **dict.fromkeys(("limit", "group_limit"), _TEXT | {"type": "integer"}),
    **dict.fromkeys(("exclude_alerts", "allow_partial"), _TEXT | {"type": "boolean"}),
    **dict.fromkeys(("rule_name[]", "rule_group[]", "file[]"), _list(_TEXT)),
    **dict.fromkeys(("match[]", "extra_filters[]"), _list(_TEXT) | {"description": "Any of these selectors"}),
    "extra_label": _list(_TEXT) | {"description": "Only series with all these labels, each as name=value"},
    "parameters": _TEXT | {"description": "A JSON list for ?, or a JSON object for $name"},
    "stats": _TEXT | {"enum": ["true", "all"]},
    "type": _TEXT | {"enum": ["alert", "record"]},
}

_LABELS, _OBJECTS = _map(_TEXT), _list(_object())
_POINT = _list({}) | {"description": "Unix seconds, then a number as text or a native histogram"}
_SERIES = _object(
    metric=_LABELS, value=_POINT, values=_list(_POINT), histogram=_POINT, histograms=_list(_POINT)
)
_RESULT = _object(
    resultType=_TEXT | {"enum": ["vector", "matrix", "scalar", "string"]},
    result={"anyOf": [_list(_SERIES), _POINT]},
    stats=_object(),
)
_COST = _object(seriesTouched={"type": "integer"}, samplesScanned={"type": "integer"}, refusal=_TEXT)
_ALERTS = _list(_object(labels=_LABELS, annotations=_LABELS, state=_TEXT, activeAt=_TEXT, value=_TEXT))
_RULE = _object(name=_TEXT, query=_TEXT, labels=_LABELS, health=_TEXT, type=_TEXT)
_GROUP = _object(name=_TEXT, file=_TEXT, rules=_list(_RULE))


class Operation(NamedTuple):
    """A parameter with `!` is required. Without `data`, the reply is empty."""

    summary: str
    parameters: str
    data: Schema | None


_NARROWING = "extra_label extra_filters[]"
_INSTANT, _RANGE = (
    f"query! time lookback_delta {_NARROWING}",
    f"query! start! end! step! lookback_delta {_NARROWING}",
)
_LOOKUP = f"start end limit {_NARROWING}"
_RULES = (
    f"type rule_name[] rule_group[] file[] match[] exclude_alerts group_limit group_next_token {_NARROWING}"
)
OPERATIONS = {
    "query": Operation("Evaluate PromQL at one time", f"{_INSTANT} timeout limit stats", _RESULT),
    "query_range": Operation("Evaluate PromQL at each step", f"{_RANGE} timeout limit stats", _RESULT),
    "query_cost": Operation("Price an instant query", _INSTANT, _COST),
    "query_range_cost": Operation("Price a range query", _RANGE, _COST),
    "query_exemplars": Operation(
        "List a query's exemplars",
        f"query! start end {_NARROWING}",
        _list(_object(seriesLabels=_LABELS, exemplars=_OBJECTS)),
    ),
    "format_query": Operation("Format a query", "query!", _TEXT),
    "parse_query": Operation("Give a query's syntax tree", "query!", _object()),
    "series": Operation("List series", f"match[]! {_LOOKUP}", _list(_LABELS)),
    "labels": Operation("List label names", f"match[] {_LOOKUP}", _list(_TEXT)),
    "label/{name}/values": Operation("List a label's values", f"match[] {_LOOKUP}", _list(_TEXT)),
    "metadata": Operation("Describe metrics", f"metric limit {_NARROWING}", _map(_list(_LABELS))),
    "sql": Operation(
        "Run a SELECT statement", f"query! parameters limit timeout allow_partial {_NARROWING}", _object()
    ),
    "rules": Operation("List rules", _RULES, _object(groups=_list(_GROUP), groupNextToken=_TEXT)),
    "alerts": Operation("List active alerts", _NARROWING, _object(alerts=_ALERTS)),
    "alertmanagers": Operation("List Alertmanagers", "", _map(_list(_LABELS))),
    "features": Operation("List what is supported", "", _map(_map({"type": "boolean"}))),
    "status/tsdb": Operation("Count series by metric and label", f"match[] {_LOOKUP}", _object()),
    "status/buildinfo": Operation("Give the version", "", _LABELS),
    "status/config": Operation("Give the settings that Prometheus has too", "", _object(yaml=_TEXT)),
    "status/flags": Operation("Give all settings", "", _LABELS),
    "status/runtimeinfo": Operation("Describe the process", "", _object()),
    "admin/flush": Operation("Write everything to Parquet", "", _object()),
    "admin/tsdb/snapshot": Operation("Make a snapshot", "", _object(name=_TEXT)),
    "admin/tsdb/delete_series": Operation("Delete samples", "match[]! start end", None),
    "admin/tsdb/clean_tombstones": Operation("Remove deleted samples from the files", "", None),
}


@functools.cache
def openapi_text(version: str) -> str:
    if version not in ("3.1", "3.2"):
        raise invalid("openapi_version", "choose 3.1 or 3.2")
    schemes = {scheme: {"type": "http", "scheme": scheme} for scheme in ("basic", "bearer")}
    document = {
        "openapi": f"{version}.0",
        "info": {"title": "promlake", "version": VERSION},
        "servers": [{"url": "."}],
        "security": [{}, *({scheme: []} for scheme in schemes)],
        "paths": {f"/{path}": _methods(path, operation) for path, operation in OPERATIONS.items()},
        "components": {"securitySchemes": schemes},
    }
    return yaml.dump(document, Dumper=_WithoutAliases, sort_keys=False)


class _WithoutAliases(yaml.SafeDumper):
    """Some parsers allow only a few."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _methods(path: str, operation: Operation) -> Schema:
    is_required = {word.rstrip("!"): word.endswith("!") for word in operation.parameters.split()}
    in_path = [{"name": "name", "in": "path", "required": True, "schema": _TEXT}] * ("{name}" in path)
    in_url = [
        {"name": name, "in": "query", "required": required, "schema": _PARAMETERS[name]}
        for name, required in is_required.items()
    ]
    form = _object(**{name: _PARAMETERS[name] for name in is_required})
    form["required"] = list(filter(is_required.get, is_required))

    def method(verb: str, **details: Any) -> Schema:
        name = "_".join([verb, *path.replace("{name}/", "").split("/")])
        return {
            "operationId": name,
            "summary": operation.summary,
            **details,
            "responses": _replies(operation),
        }

    if path.startswith("admin/"):
        return {"post": method("post", parameters=in_url)}
    methods = {"get": method("get", parameters=in_path + in_url)}
    if is_required:  # A form holds more than a URL.
        body = {"content": {"application/x-www-form-urlencoded": {"schema": form}}}
        methods["post"] = method("post", parameters=in_path, requestBody=body)
    return methods


def _replies(operation: Operation) -> Schema:
    def reply(description: str, **fields: Schema) -> Schema:
        schema = _object(status=_TEXT, **fields)
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    failure = {"default": reply("An error", errorType=_TEXT, error=_TEXT)}
    if operation.data is None:
        return {"204": {"description": "Done"}} | failure
    return {"200": reply("Success", data=operation.data, warnings=_list(_TEXT), infos=_list(_TEXT))} | failure
