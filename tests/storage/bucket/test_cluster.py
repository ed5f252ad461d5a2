"""Writers and a query node as real servers, against one server that is fed everything."""

import random
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import yaml

from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS, now_ms
from promlake.storage.bucket.calls.messages import Message
from tests.storage.bucket.support import Cluster, start_together
from tests.storage.helpers import MIDNIGHT_MS
from tests.support.remote_write import STALE, Exemplar, Histogram, Metadata, Series, write
from tests.support.server import Server
from tests.support.waiting import wait_for

START_MS, END_MS = MIDNIGHT_MS - HOUR_MS, MIDNIGHT_MS + 2 * HOUR_MS
# Tests that share the servers keep to their own days.
GUARD_MS, OUTAGE_MS = MIDNIGHT_MS - 2 * DAY_MS, MIDNIGHT_MS + 2 * DAY_MS
SCOPES = {"read": ["read"], "cluster": ["cluster"], "all": ["read", "write", "admin", "cluster"]}
ALLOWED = {"authorization": "Bearer all-token"}
RANGE = {"start": START_MS / 1000, "end": END_MS / 1000}
QUERIES = [
    "requests_total",
    "sum by (team) (rate(requests_total[10m]))",
    "count_over_time(requests_total[1h])",
    "max by (team) (requests_total) * on (team) group_left (owner) team_info",
    "histogram_quantile(0.9, sum(rate(latency[15m])))",
    'count by (__name__) ({__name__=~".+"})',
]


def counter(node, times_ms, value=lambda time_ms: (time_ms - START_MS) // 1000 % 5000):
    labels = {"__name__": "requests_total", "node": f"n{node}", "team": f"t{node % 3}"}
    return Series(labels, [(time_ms, float(value(time_ms))) for time_ms in times_ms])


def answers_of(server):
    found = {query: server.query_range(query, *RANGE.values(), 300) for query in QUERIES}
    for path, params in [
        ("series", {"match[]": '{__name__=~".+"}'}),
        ("labels", {}),
        ("label/node/values", {"match[]": '{team="t1"}'}),
        ("query_exemplars", {"query": "latency"}),
        ("metadata", {}),
    ]:
        reply = server.get(f"/api/v1/{path}", RANGE | params).json()
        assert reply["data"] and "warnings" not in reply
        found[path] = sorted(reply["data"], key=str) if isinstance(reply["data"], list) else reply["data"]
    return found


def assert_same_answers(node, single):
    ours, theirs = answers_of(node), answers_of(single)
    for query in QUERIES:
        rounded = [
            [
                (row["metric"], [(t, f"{float(v):.9g}") for t, v in row["values"]])
                for row in found.pop(query)["result"]
            ]
            for found in (ours, theirs)
        ]
        assert rounded[0] == rounded[1] != [], query
    assert ours == theirs


def reply_to(server, query, time_ms):
    return server.get("/api/v1/query", {"query": query, "time": time_ms / 1000})


def write_to(server, series):
    write(server.url, series, version=2, extra_headers=ALLOWED)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Two writers that ask for tokens, a lenient query node and a strict one."""
    folder = tmp_path_factory.mktemp("lake")
    auth, token, rules = folder / "auth.yaml", folder / "token", folder / "rules.yaml"
    clients = [{"name": name, "token": f"{name}-token", "scopes": scopes} for name, scopes in SCOPES.items()]
    auth.write_text(yaml.safe_dump({"clients": clients}))
    token.write_text("cluster-token\n")
    rules.write_text("groups: []")
    with Cluster(folder) as cluster:
        role = ("--role", "query", "--writer-token-file", token)
        node = cluster.server("query", *role, "--rules", rules).start()
        while_empty = reply_to(node, "up", END_MS).json()
        a, b, strict = start_together(
            cluster,
            cluster.server(
                "a", "--writer-id", "a", "--auth-file", auth, "--object-cache-size", "0", headers=ALLOWED
            ),
            cluster.server("b", "--writer-id", "b", "--auth-file", auth, headers=ALLOWED),
            cluster.server("strict", *role, "--unreachable-writers", "error", "--max-query-series", "100"),
        )
        yield SimpleNamespace(**locals())


@pytest.fixture
def single(tmp_path):
    with Server(tmp_path, "--retention", "0", "--enable-admin-api") as server:
        yield server


def test_a_query_node_says_that_its_bucket_has_no_writers(lake):
    assert "has no writers yet" in lake.while_empty["warnings"][0]


def test_two_writers_answer_as_one_server_fed_everything(lake, single):
    a, b, node, bucket, rng = lake.a, lake.b, lake.node, lake.cluster.bucket, random.Random(1)

    def send(writers, series):
        for server in (single, *writers):
            write_to(server, series)

    for hour, start_ms in enumerate(range(START_MS, END_MS, HOUR_MS)):
        times_ms = range(start_ms, start_ms + HOUR_MS, MINUTE_MS)
        for number in range(12):  # Each series moves about, and is at times sent to both.
            send(rng.choice([[a], [b], [a, b]]), [counter(number, times_ms[: rng.choice([60, 45])])])
        owners = [{"__name__": "team_info", "team": f"t{team}", "owner": f"ö{team}"} for team in range(3)]
        send([b], [Series(labels, [(time_ms, 1.0) for time_ms in times_ms]) for labels in owners])
        counts = [(time_ms, (time_ms - START_MS) // MINUTE_MS) for time_ms in times_ms]
        histograms = [(t, Histogram(count=3 * n, sum=4.0 * n, positive={0: n, 2: 2 * n})) for t, n in counts]
        exemplars = [Exemplar(start_ms, 1.0, {"trace": str(hour)})]
        send(
            [(a, b)[hour % 2]],
            [Series({"__name__": "latency"}, histograms, exemplars, Metadata("histogram", "Help."))],
        )
        assert_same_answers(node, single)
        [node, a, node][hour].flush()
        assert_same_answers(node, single)
    assert list(bucket.glob("histograms/*/*/*")) and list(bucket.glob("exemplars/*/*/*"))

    late = counter(1, [START_MS + 90_000])
    send([a], [late, Series(late.labels, [(END_MS - 20 * MINUTE_MS + 1, STALE)])])
    assert_same_answers(node, single)
    for server in (node, single):
        deleted = {"match[]": '{node="n2"}', "start": MIDNIGHT_MS / 1000 - 600}
        assert server.post("/api/v1/admin/tsdb/delete_series", deleted).status_code == 204
    assert_same_answers(node, single)
    assert len(node.data("/api/v1/series", {"match[]": "requests_total", "limit": 5, **RANGE})) == 5
    assert node.get("/api/v1/status/tsdb", RANGE).json()["data"]["headStats"]["numSeries"] > 0

    refused = write(node.url, [late], check=False)
    assert refused.status_code == 503 and "send them to a writer" in refused.text
    for operation, body in [
        ("rows", b"nonsense"),
        ("rows", Message({"span_ms": [0, 1]}).encode()),
        ("x", b""),
    ]:
        assert a.post(f"/api/v1/writer/{operation}", content=body).status_code == 400
    assert single.post("/api/v1/writer/status").status_code == 404


def test_the_guard_and_access_cover_the_whole_query(lake):
    for number, writer in enumerate((lake.a, lake.b)):
        write_to(writer, [counter(60 * number + i, [GUARD_MS]) for i in range(60)])
    team = {"query": 'requests_total{team="t0"}', "time": GUARD_MS / 1000}
    lake.token.write_text("read-token\n")
    denied = reply_to(lake.node, "requests_total", now_ms()).json()
    lake.token.write_text("cluster-token\n")
    assert "cluster scope" in denied["warnings"][0]
    wait_for(lambda: len(lake.node.data("/api/v1/query", team)["result"]) == 40)
    refused = reply_to(lake.strict, "count(requests_total)", GUARD_MS)
    assert refused.status_code == 422 and "max_query_series" in refused.json()["error"]
    cost = lake.strict.data("/api/v1/query_cost", team)
    assert (cost["seriesTouched"], cost["samplesScanned"]) == (40, 40)
    assert "cluster-token" not in lake.node.log + lake.node.get("/api/v1/status/flags").text


def test_a_second_writer_with_the_same_name_is_refused(lake):
    with pytest.raises(RuntimeError, match=f"Another server, at {lake.a.url}, is running as the writer 'a'"):
        lake.cluster.server("second", "--writer-id", "a").start()
    write_to(lake.a, [counter(0, [GUARD_MS + HOUR_MS])])
    lake.a.flush()


def test_a_writer_that_is_down_gives_a_warning_or_an_error(lake):
    def counted(server, time_ms):
        return server.query("count(requests_total)", time_ms / 1000)["result"][0]["value"][1]

    b, lenient, strict, open_ms = lake.b, lake.node, lake.strict, OUTAGE_MS + 3 * HOUR_MS
    for number, writer in enumerate((lake.a, b)):
        write_to(writer, [counter(number, [OUTAGE_MS, OUTAGE_MS + HOUR_MS])])
        writer.flush()
        write_to(writer, [counter(number, [open_ms])])
    assert counted(strict, open_ms) == "2"
    b.kill()

    partial = reply_to(lenient, "count(requests_total)", open_ms).json()
    assert partial["data"]["result"][0]["value"][1] == "1" and "writer 'b'" in partial["warnings"][0]
    assert "writer 'b'" in lenient.get("/api/v1/labels").json()["warnings"][0]
    refused = reply_to(strict, "count(requests_total)", open_ms)
    assert refused.status_code == 503 and "writer 'b'" in refused.json()["error"]
    assert counted(strict, OUTAGE_MS) == "2"
    assert "needs every writer" in lenient.post("/api/v1/admin/flush").json()["error"]

    b.url = None  # It comes back at another address.
    b.start()
    for server in (strict, lenient):
        wait_for(lambda server=server: reply_to(server, "up", open_ms).json().keys() == {"status", "data"})
        assert counted(server, open_ms) == "2"


def test_rules_on_a_query_node_see_all_writers_and_store_in_one(lake):
    a, b, node = lake.a, lake.b, lake.node
    time_ms = now_ms()  # One for both, or an interval between the two would rightly sum only the first.
    for number, writer in enumerate((a, b)):
        histogram = Series(
            {"__name__": "latency", "n": str(number)}, [(time_ms, Histogram(2, 3, positive={1: 2}))]
        )
        write_to(writer, [counter(number, [time_ms], lambda _: 2), histogram])
    rules = [
        {"record": "all:requests", "expr": "sum(requests_total)"},
        {"record": "all:latency", "expr": "sum(latency)"},
        {"alert": "Busy", "expr": "all:requests > 2"},
    ]
    group = {"name": "g", "interval": "1s", "query_offset": "0s", "rules": rules}
    lake.rules.write_text(yaml.safe_dump({"groups": [group]}))
    assert node.post("/-/reload").is_success
    wait_for(lambda: node.query('ALERTS{alertstate="firing"}')["result"])
    assert a.query("all:requests")["result"][0]["value"][1] == "4" and not b.query("all:requests")["result"]
    assert wait_for(lambda: node.query("histogram_count(all:latency)")["result"])[0]["value"][1] == "4"

    a.kill()  # A sum that lacks its part is not stored.
    wait_for(lambda: node.data("/api/v1/rules")["groups"][0]["rules"][0].get("lastError"))
    a.start()
    resumed = time.time()
    stamp = "timestamp(all:requests)"
    wait_for(lambda: any(float(found["value"][1]) > resumed for found in node.query(stamp)["result"]))
    wait_for(lambda: node.query("min_over_time(all:requests[5m])")["result"][0]["value"][1] == "4")
    assert not b.query("all:requests")["result"]


def test_none_of_it_is_imported_unless_asked_for():
    code = "import sys, promlake.server.api; print(*{'obstore', 'ray', 'fsspec'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b"\n"
