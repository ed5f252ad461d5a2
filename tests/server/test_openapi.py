"""What the server says of its API and its settings is what it does."""

import subprocess

import pytest
import yaml

from promlake.common.units import now_ms
from tests.support.remote_write import write
from tests.support.requirements import require_peer
from tests.support.server import Server

TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
REQUIRED = {"query": "up", "match[]": "up", "start": "0", "end": "60", "step": "60"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--enable-admin-api", "--external-labels", "site=a", "--rule-interval", "90s")
    with Server(tmp_path_factory.mktemp("openapi"), *flags) as running:
        write(running.url, [({"__name__": "up"}, [(now_ms(), 1.0)])])
        yield running


def fits(value, schema):
    if "anyOf" in schema:
        return any(fits(value, choice) for choice in schema["anyOf"])
    if not isinstance(value, TYPES.get(schema.get("type"), object)):
        return False
    if isinstance(value, dict):
        named, others = schema.get("properties", {}), schema.get("additionalProperties", {})
        return all(fits(item, named.get(name, others)) for name, item in value.items())
    return not isinstance(value, list) or all(fits(item, schema.get("items", {})) for item in value)


def test_each_operation_needs_its_required_parameters_and_replies_as_described(server):
    paths = yaml.safe_load(server.get("/api/v1/openapi.yaml").text)["paths"]
    assert {"/query_range", "/label/{name}/values", "/admin/tsdb/snapshot"} < set(paths)
    for path, methods in paths.items():
        verb, operation = next(iter(methods.items()))
        given = REQUIRED | ({"query": "SELECT 1"} if path == "/sql" else {})
        names = [
            each["name"] for each in operation["parameters"] if each["required"] and each["in"] == "query"
        ]
        url = "/api/v1" + path.format(name="__name__")
        reply = server.request(verb, url, params={name: given[name] for name in names})
        described = operation["responses"][str(reply.status_code)]
        assert not reply.content or fits(reply.json(), described["content"]["application/json"]["schema"]), (
            path
        )
        for absent in names:
            rest = {name: given[name] for name in names if name != absent}
            assert server.request(verb, url, params=rest).status_code == 400, (path, absent)


def test_the_version_can_be_chosen(server):
    replies = [server.get("/api/v1/openapi.yaml", {"openapi_version": each}) for each in ("3.2", "2")]
    assert replies[0].text.startswith("openapi: 3.2.0\n") and replies[1].status_code == 400


def test_the_configuration_is_one_that_prometheus_takes(server, tmp_path):
    (file := tmp_path / "prometheus.yaml").write_text(server.data("/api/v1/status/config")["yaml"])
    shared = {"evaluation_interval": "1m30s", "rule_query_offset": "15s", "external_labels": {"site": "a"}}
    assert yaml.safe_load(file.read_text())["global"] == shared
    subprocess.run([require_peer("promtool"), "check", "config", file], check=True)
