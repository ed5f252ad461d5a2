"""What holds on every route of a real server: counters, the size of replies, and who sees whose reads."""

import re
import time
from pathlib import Path

import httpx
import pytest
from cramjam import snappy
from prometheus_client.parser import text_string_to_metric_families

from promlake.common.protobuf_writing import varint
from promlake.query.guard.refusals import OUTCOMES
from tests.query.guard.test_regexes import COSTLIER, UUIDS
from tests.support.peers import free_port
from tests.support.remote_write import write
from tests.support.server import Server

CHECKOUT = Path(__file__).parents[3]
NOW = int(time.time()) - 10
CLIENTS = """\
clients:
  - {name: operator, token: s3cret-operator, scopes: [read, write, sql, admin]}
  - {name: ann, token: s3cret-ann, scopes: [read]}
  - {name: bob, token: s3cret-bob, scopes: [read]}
"""
RULES = "groups: [{name: g, rules: [{record: one, expr: vector(1), labels: {text: %s}}]}]"


def bearer(name):
    return {"Authorization": f"Bearer s3cret-{name}"}


def own_samples(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A server, and its metrics before any request."""
    folder = tmp_path_factory.mktemp("whole")
    (folder / "auth.yaml").write_text(CLIENTS)
    (folder / "rules.yaml").write_text(RULES % ("".join(UUIDS) * 10))
    flags = ["--auth-file", folder / "auth.yaml", "--rules", folder / "rules.yaml", "--enable-admin-api"]
    flags += ["--max-reply-size", "1MiB", "--alertmanager-url", f"http://127.0.0.1:{free_port()}"]
    with Server(folder / "data", *flags, headers=bearer("operator")) as server:
        samples = own_samples(server)
        # Federation looks back only five minutes, and NOW dates from the collection of the tests.
        points = [(NOW * 1000, 1), (int(time.time()) * 1000, 1)]
        series = [({"__name__": "long", "text": "".join(UUIDS[i:] + UUIDS[:i])}, points) for i in range(100)]
        series += [({"__name__": "own", f"name_{i}": "x"}, points) for i in range(3000)]
        write(server.url, series, extra_headers=bearer("operator"))
        yield server, samples


@pytest.fixture
def server(started):
    return started[0]


def test_each_series_that_an_alert_or_a_panel_takes_a_rate_of_exists_at_the_start(started, tmp_path):
    with Server(tmp_path / "data", "--object-store", (tmp_path / "bucket").as_uri()) as writer:
        of_bucket = [one for one in own_samples(writer) if one.name.startswith("promlake_object_store_")]
    files = [*CHECKOUT.glob("rules/fleet/*.yaml"), *CHECKOUT.glob("grafana/dashboards/*.json")]
    text = "".join(file.read_text() for file in files).replace('\\"', '"')
    used = set(re.findall(r"(?:rate|increase)\(\s*(promlake_\w+)(\{[^}]*\})?", text))
    assert len(used) > 10
    for name, matchers in used:
        found = [sample.labels for sample in started[1] + of_bucket if sample.name == name]
        assert found, name
        for label, values in re.findall(r'(\w+)=~?"([\w|]+)"', matchers):
            assert set(values.split("|")) <= {labels[label] for labels in found}, name
    queries = [s for s in started[1] if s.name == "promlake_reads_total" and s.labels["kind"] == "query"]
    assert {sample.labels["outcome"]: sample.value for sample in queries} == dict.fromkeys(OUTCOMES, 0)


def remote_read(server, metric):
    def field(key, content):
        return bytes([key]) + varint(len(content)) + content

    matcher = field(0x1A, field(0x12, b"__name__") + field(0x1A, metric.encode()))
    query = b"\x08" + varint(NOW * 1000) + b"\x10" + varint(NOW * 1000) + matcher
    return server.post("/api/v1/read", content=bytes(snappy.compress_raw(field(0x0A, query))))


ROUTES = {
    "query": lambda server, name: server.get("/api/v1/query", {"query": name, "time": NOW}),
    "range": lambda server, name: server.get(
        "/api/v1/query_range", {"query": name, "start": NOW, "end": NOW + 2, "step": 1}
    ),
    "series": lambda server, name: server.get("/api/v1/series", {"match[]": name}),
    "federate": lambda server, name: server.get("/federate", {"match[]": name}),
    "remote read": remote_read,
}


@pytest.mark.parametrize("ask", ROUTES.values(), ids=ROUTES)
def test_too_long_a_reply_is_refused_before_it_starts_and_one_of_many_names_is_whole(server, ask):
    reply = ask(server, "long")
    assert reply.status_code == 422 and "max_reply_size is 1MiB" in reply.text
    for _ in range(2):  # A range comes from the cache the second time.
        reply = ask(server, "own")
        content = bytes(snappy.decompress_raw(reply.content)) if ask is remote_read else reply.content
        assert sorted(map(int, re.findall(rb"name_(\d+)", content))) == list(range(3000))


def test_label_values_have_the_limit_too(server):
    reply = server.get("/api/v1/label/text/values", {"match[]": "long"})
    assert reply.status_code == 422 and "max_reply_size" in reply.text
    assert len(server.data("/api/v1/label/text/values", {"match[]": "long", "limit": 5})) == 5


def test_a_reply_that_passes_the_limit_on_its_way_is_broken_off(server):
    query = " or ".join(f'label_replace(vector(1 / 7), "a", "{i}", "", "")' for i in range(7))
    with pytest.raises(httpx.TransportError):
        server.get("/api/v1/query_range", {"query": query, "step": 0.01, "start": NOW, "end": NOW + 100})


@pytest.mark.parametrize("path", ["/api/v1/rules", "/api/v1/admin/tsdb/delete_series"])
def test_a_costly_pattern_is_refused_outside_reads_too(server, path):
    reply = server.post(path, {"match[]": [f'{{text=~"{COSTLIER}"}}', "own"]})
    assert reply.status_code == 422 and "5 s of CPU" in reply.text
    assert server.query("count(own)", NOW)["result"][0]["value"][1] == "3000"


def test_only_its_account_and_admins_see_a_reads_text(server):
    server.get("/api/v1/query", {"query": "long # private", "time": NOW}, headers=bearer("ann"))
    for ranking in ("refused_queries", "expensive_queries"):
        replies = {
            name: server.get(f"/api/v1/status/{ranking}", {"limit": 0}, headers=bearer(name)).text
            for name in ("ann", "bob", "operator")
        }
        assert [name for name, text in replies.items() if "private" in text] == ["ann", "operator"]
        assert '"ann"' in replies["bob"]
