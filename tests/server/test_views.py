"""A team behind a view must get the replies of a server that has only its series."""

import re
import time
from typing import NamedTuple

import cramjam
import pytest

from promlake.common.yaml_source import ConfigError
from promlake.model.read_messages import STREAMED_REPLY, ReadMatcher, ReadQuery, ReadRequest
from promlake.query.guard.view import View
from promlake.query.sql.connection import METRIC_MACROS, RANGE_MACROS, TABLE_MACROS, VIEWS
from promlake.server.api import ROUTERS
from promlake.server.http.credentials import Account, Credentials
from promlake.server.routes.guard import _shown
from tests.model.test_fingerprint import documented_fingerprint
from tests.support.remote_write import Exemplar, Histogram, Metadata, Series, write
from tests.support.server import Server
from tests.support.waiting import wait_for

FILTERS = ['{namespace="vision"}', '{job=~"common.*", namespace=""}']
CLIENTS = f"""\
clients:
  - {{name: root, token: root, scopes: [read, write, sql, admin, cluster]}}
  - {{name: vision, token: vision, scopes: [read, write, sql, admin, cluster], selector: {FILTERS}}}
  - {{name: secret, token: secret, scopes: [read, sql], selector: '{{namespace="secret"}}'}}
"""
RULES = """\
groups:
  - name: all
    interval: 1s
    rules:
      - {alert: Busy, expr: 'last_over_time(busy[1h]) > 0', annotations: {pod: '{{ $labels.pod }}'}}
      - {alert: Quiet, expr: 'last_over_time(busy[1h]) < 0', labels: {namespace: vision}}
"""
SECRET_RULES = """\
      - {alert: SecretQuiet, expr: 'busy{pod="secret-0"} < 0', labels: {namespace: '{{ $labels.pod }}'}}
      - {alert: SecretAlert, expr: 'last_over_time(busy{namespace="secret"}[1h])'}
  - name: secret-group
    rules: [{record: 'secret:sum', expr: 'sum(secret_loss)'}]
"""
NOW = int(time.time())
START = NOW // 3600 * 3600 - 3 * 3600
TIMES = range(START, NOW, 60)
RANGE = {"start": START, "end": NOW}
STEPS = RANGE | {"step": 300}
SPAN = f"to_timestamp({START}), to_timestamp({NOW})"
UTILISATION = "DCGM_FI_DEV_GPU_UTIL"
# Everything of the other team's has this in it.
SECRET = re.compile(rb"secret", re.IGNORECASE)

QUERIES = [
    "busy",
    '{__name__=~".+", __name__!~"ALERTS.*"}',
    'busy{namespace="secret"} or busy{namespace!="vision"}',
    "sum by (namespace, secret_label) (rate(busy[10m]))",
    f"avg by (namespace) (avg_over_time({UTILISATION}[1h]))",
    "max_over_time(count(busy)[20m:5m] offset 1m)",
    'absent(secret_loss) or absent(busy{pod="secret-0"})',
    "histogram_quantile(0.5, latency)",
    "busy * on () group_left busy",
    "info(busy)",
]
TABLES = [
    *(f"{view} WHERE metric NOT LIKE 'ALERTS%'" for view in VIEWS),
    *(f"{macro}({SPAN}) WHERE metric NOT LIKE 'ALERTS%'" for macro in RANGE_MACROS),
    *(f"{macro}('busy', {SPAN})" for macro in METRIC_MACROS),
    f"promql('sum by (pod) (busy)', {SPAN}, '1h')",
    f"gpu_usage({SPAN})",
    f"job_report('vision', 'vision-0', {SPAN})",
    "(SELECT count(*) FROM samples WHERE labels['namespace'] = 'secret')",
    "(SELECT count(*) FROM series WHERE metric = 'busy')",
    "(DESCRIBE FROM metric_table('busy'))",
]
# Each statement takes a process, so one has all the tables. Ids depend on what else a server was sent.
EVERY_TABLE = " UNION ALL ".join(
    f"SELECT {number} AS number, count(*), md5(string_agg(t::VARCHAR ORDER BY t::VARCHAR)) "
    f"FROM (SELECT COLUMNS(lambda name: name != 'series_id') FROM {table}) t"
    for number, table in enumerate(TABLES)
)
STATEMENTS = [
    f"{EVERY_TABLE} ORDER BY number",
    "SELECT ecret_label FROM metric_table('busy')",
    f"FROM job_report('secret', 'secret-0', {SPAN})",
    "FROM metric_table('secret_loss')",
    "FROM metric_rollups('ecret_loss')",
]
# For each route that a team may use, the parameters of requests whose replies must be those of its twin.
SAME = {
    "/api/v1/query": [{"query": query, "time": NOW} for query in QUERIES],
    "/api/v1/query_range": [
        *({"query": query} | STEPS for query in QUERIES),
        {"query": QUERIES[4], "step": 3600} | RANGE,
    ],
    "/api/v1/query_cost": [{"query": query, "time": NOW} for query in ("busy", "secret_loss")],
    "/api/v1/query_range_cost": [{"query": "rate(busy[5m])"} | STEPS],
    "/api/v1/query_exemplars": [{"query": '{pod=~".+"}'} | RANGE],
    "/api/v1/format_query": [{"query": "busy"}],
    "/api/v1/parse_query": [{"query": "busy"}],
    "/api/v1/series": [
        {"match[]": ["busy", "secret_loss", "latency"]},
        {"match[]": "vision_loss", "limit": 2},
        {"match[]": '{pod="secret-0"}', "limit": 1},
    ],
    "/api/v1/labels": [{}, {"match[]": "busy"} | RANGE],
    "/api/v1/label/{name:path}/values": [{}, {"match[]": "busy"}, {"limit": 2}],
    "/api/v1/metadata": [{}, {"metric": "secret_loss"}, {"limit": 3}],
    "/api/v1/status/tsdb": [{"limit": 100, "start": START, "end": START + 3000}],
    "/api/v1/status/limits": [{}],
    "/api/v1/console/fleet": [{"time": NOW}],
    "/api/v1/console/job": [{"team": team, "job": f"{team}-0"} | RANGE for team in ("vision", "secret")],
    "/api/v1/console/teams": [RANGE],
    "/api/v1/console/growth": [{"start": START - 3600, "end": START + 3000}],
    "/api/v1/console/values": [{"label": "pod"} | RANGE],
    "/api/v1/console/node": [{"node": "n"}],
    "/api/v1/console/examples": [{}],
    "/api/v1/status/buildinfo": [{}],
    "/api/v1/targets": [{}],
    "/api/v1/scrape_pools": [{}],
    "/api/v1/openapi.yaml": [{}],
    "/api/v1/features": [{}],
    "/api/v1/alertmanagers": [{}],
    "/api/v1/alerts": [{}],
    "/api/v1/rules": [{}, {"group_limit": 1}, {"exclude_alerts": "true"}],
    "/api/v1/sql": [{"query": statement} for statement in STATEMENTS],
    "/api/v1/read": [{}, {"accepted_replies": [STREAMED_REPLY]}],
    "/federate": [{"match[]": '{pod=~".+", __name__!~"ALERTS.*"}'}],
    "/": [{}],
    "/graph": [{}],
    "/console/{name}": [{}],
}
# These differ between any two servers.
OF_THE_SERVER = [
    f"/api/v1/status/{name}"
    for name in ("runtimeinfo", "running_queries", "expensive_queries", "refused_queries")
]
_VARYING = re.compile(rb'"(?:activeAt|evaluationTime|lastEvaluation|file)":[^,}]+')


class Pair(NamedTuple):
    alone: Server
    shared: Server


def as_client(name):
    return {"Authorization": f"Bearer {name}"}


def series_of(team, pods, **more):
    def series(name, pod, value_at, kind="gauge", exemplars=(), **labels):
        labels |= {"__name__": name, "namespace": team, "pod": f"{team}-{pod}", "job": "j", "instance": "i"}
        samples = [(seconds * 1000, value_at(step)) for step, seconds in enumerate(TIMES)]
        return Series(labels | more, samples, exemplars, Metadata(kind, f"About {name}."))

    def of_pod(pod):
        gpu = {"Hostname": f"{team}-node", "gpu": str(pod), "UUID": f"GPU-{team}-{pod}"}
        trace = Exemplar(TIMES[-1] * 1000, 1, {"trace_id": team})
        yield series("busy", pod, lambda step: 1.0 + step * pod, exemplars=[trace])
        yield series(f"{team}_loss", pod, lambda step: 1 / (step + 1))
        yield series(f"{team}_seconds_bucket", pod, float, "histogram", le="+Inf")
        yield series("latency", pod, lambda step: Histogram(step, step, positive={pod: step}), "histogram")
        yield series(UTILISATION, pod, lambda step: 50.0 + pod, **gpu)

    info = series("target_info", 0, lambda step: 1.0, **{f"{team}_info": team})
    return [info, *(each for pod in range(pods) for each in of_pod(pod))]


def fill(url, with_secrets):
    common = Series({"__name__": "up", "job": "common-a"}, [(seconds * 1000, 1.0) for seconds in TIMES])
    others = [common._replace(labels={"__name__": "up", "job": "secret-job"})]
    others += series_of("secret", 4, secret_label="secret-value")
    everything = [*others * with_secrets, common, *series_of("vision", 2)]
    write(url, everything, version=2, extra_headers=as_client("root"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    for name, text in {"auth": CLIENTS, "alone": RULES, "shared": RULES + SECRET_RULES}.items():
        (folder / f"{name}.yaml").write_text(text)
    flags = ["--max-active-series-per-job", "0", "--max-active-series-per-metric", "0", "--enable-admin-api"]
    flags += ["--lookback-delta", "2h"]  # NOW is when the tests were collected.
    alone = Server(folder / "alone", "--rules", folder / "alone.yaml", *flags)
    flags += ["--rules", folder / "shared.yaml", "--auth-file", folder / "auth.yaml"]
    shared = Server(folder / "shared", *flags, headers=as_client("root"))
    with alone, shared:
        for server in (alone, shared):
            fill(server.url, server is shared)
            server.flush()
        wait_for(lambda: len(alone.query("ALERTS")["result"]) == 2)
        wait_for(lambda: len(shared.query("ALERTS")["result"]) == 10)
        yield Pair(alone, shared)


def ask(server, route, form, headers=None, in_url=None):
    path = route.replace("{name:path}", "pod").replace("{name}", "main.js")
    options = {"headers": headers, "params": in_url}
    if path == "/api/v1/read":
        matcher = ReadMatcher(operator=2, name="__name__", value="busy|latency|secret_loss")
        query = ReadQuery(start_ms=START * 1000, end_ms=NOW * 1000, matchers=[matcher.SerializeToString()])
        body = cramjam.snappy.compress_raw(
            ReadRequest(queries=[query.SerializeToString()], **form).SerializeToString()
        )
        reply = server.post(path, content=bytes(body), **options)
        return reply.status_code, reply.content if form else bytes(
            cramjam.snappy.decompress_raw(reply.content)
        )
    reply = server.post(path, form, **options) if "/api/" in path else None
    reply = reply or server.get(path, form | (in_url or {}), headers=headers)
    return reply.status_code, _VARYING.sub(b"", reply.content)


@pytest.mark.parametrize("route", SAME)
def test_a_view_answers_as_a_server_with_only_its_series(pair, route):
    differs_without_a_view = False
    for form in SAME[route]:
        # First, so that whatever is cached has everyone's series.
        if not (differs_without_a_view and route.endswith("/sql")):  # SQL is slow, and has no cache.
            everyones = ask(pair.shared, route, form)
        expected = ask(pair.alone, route, form)
        assert expected[0] < 500, expected
        if route.endswith("/limits"):  # The server's own limits count everyone.
            expected = (200, b'{"status":"success","data":[]}')
        assert ask(pair.shared, route, form, as_client("vision")) == expected, form
        if not route.endswith("/sql"):
            assert ask(pair.shared, route, form, in_url={"extra_filters[]": FILTERS}) == expected, form
            assert ask(pair.shared, route, form) == everyones, form
        differs_without_a_view |= everyones != expected
    has_no_series = route.endswith(("_query", "buildinfo", "targets", "managers", "/", "graph", "{name}"))
    has_no_series |= route.endswith(("/node", "/examples", "/features", "_pools", ".yaml"))
    assert differs_without_a_view != has_no_series


def test_the_statements_cover_every_macro_and_the_reads_use_rollups_and_the_cache(pair):
    assert all(f" {macro}(" in EVERY_TABLE for macro in TABLE_MACROS)
    reply = pair.shared.post(
        "/api/v1/sql", {"query": STATEMENTS[0], "format": "csv"}, headers=as_client("vision")
    )
    is_empty = [line.split(",")[1] == "0" for line in reply.text.splitlines()[1:]]
    assert is_empty == [False] * len(TABLES), reply.text
    form = {"query": QUERIES[4], "step": 3600, "stats": "all"} | RANGE
    stats = pair.shared.post("/api/v1/query_range", form, headers=as_client("vision")).json()["data"]["stats"]
    assert stats["seriesTouched"] == 2 and stats["samplesByResolution"]["1h"] > 0

    def hits():
        return float(
            re.search(r'cache_queries_total{outcome="hit"} (.+)', pair.shared.get("/metrics").text)[1]
        )

    query = 'count(busy) + 0 * count({pod=~".+"})'  # A catch-all is never tiny, and so is cached.
    before, form = hits(), {"query": query, "start": START, "end": START + 3000, "step": 60}
    for client, count in [("vision", "2"), ("secret", "4"), ("root", "6")] * 2:
        reply = pair.shared.post("/api/v1/query_range", form, headers=as_client(client))
        assert {value for _, value in reply.json()["data"]["result"][0]["values"]} == {count}
    assert hits() > before


def test_a_teams_series_ids_join_and_tell_nothing_of_other_series(pair):
    query = (
        "SELECT list(DISTINCT series_id ORDER BY series_id) FROM samples JOIN series "
        "USING (date, metric, series_id) WHERE metric = 'vision_loss'"
    )
    reply = pair.shared.post("/api/v1/sql", {"query": query, "format": "csv"}, headers=as_client("vision"))
    own = [each.labels for each in series_of("vision", 2) if each.labels["__name__"] == "vision_loss"]
    ids = sorted(documented_fingerprint(labels)[0] % 2**53 for labels in own)
    assert re.findall(r"\d+", reply.text) == list(map(str, ids))


def test_every_other_route_is_refused_whatever_the_scopes(pair):
    routes = [route for router in ROUTERS for route in router.routes]
    assert {*SAME, *OF_THE_SERVER} < {route.path for route in routes}
    for route in routes:
        for method in route.methods if route.path not in (*SAME, *OF_THE_SERVER) else ():
            reply = pair.shared.request(method, route.path, headers=as_client("vision"))
            assert reply.status_code == 403, f"compare {route.path} with its twin's reply, or refuse it"
            assert "vision has a selector" in reply.text


def test_a_team_is_not_told_the_numbers_of_reads():
    entry = {"id": 7, "kind": "query", "client": {"identity": "vision"}, "peakMemoryBytes": 1}
    account = Account("vision", frozenset(), View((FILTERS[0],), is_imposed=True))
    assert _shown(account, [entry]) == [{"kind": "query", "client": {"identity": "vision"}}]


def test_the_guards_pages_show_a_team_only_itself(pair):
    for client in ("secret", "root"):
        pair.shared.post("/api/v1/query_range", {"query": "secret_loss"} | STEPS, headers=as_client(client))
    pair.shared.post("/api/v1/query", {"query": "vision_loss"}, headers=as_client("vision"))
    assert SECRET.search(pair.shared.get(OF_THE_SERVER[2], {"limit": 0}).content)
    for path in OF_THE_SERVER[1:]:
        entries = pair.shared.get(path, {"limit": 0}, headers=as_client("vision")).json()["data"]
        assert {entry["client"]["identity"] for entry in entries} <= {"vision"}
    assert (
        len(pair.shared.get(OF_THE_SERVER[2], {"limit": 1}, headers=as_client("vision")).json()["data"]) == 1
    )
    runtime = pair.shared.get(OF_THE_SERVER[0], headers=as_client("vision")).content
    assert not SECRET.search(runtime) and b"threadCount" not in runtime
    rules = pair.shared.get("/api/v1/rules", headers=as_client("vision")).text
    assert set(re.findall(r'"evaluationTime":([^,}]+)', rules)) == {"0"}


@pytest.mark.parametrize(
    ("client", "in_url", "in_body", "pods"),
    [
        ("root", {"extra_label": ["namespace=secret", "pod=secret-1"]}, {}, ["secret-1"]),
        (
            "root",
            {},
            {"extra_filters": ['{pod=~".*-1"}', '{pod="secret-2"}']},
            ["secret-1", "secret-2", "vision-1"],
        ),
        ("root", {"extra_label": "namespace=vision"}, {"extra_filters[]": '{pod=~".*-1"}'}, ["vision-1"]),
        (
            "root",
            {"extra_filters": '{pod="vision-0"}'},
            {"extra_filters[]": '{pod="secret-0"}'},
            ["vision-0"],
        ),
        ("root", {"extra_label": "secret_label="}, {}, ["vision-0", "vision-1"]),
        ("vision", {"extra_label": "namespace=secret"}, {}, []),
        ("vision", {"extra_filters[]": ['{pod=~".*-1"}', '{namespace="secret"}']}, {}, ["vision-1"]),
    ],
)
def test_a_reader_can_only_narrow_itself(pair, client, in_url, in_body, pods):
    options = {"params": in_url, "headers": as_client(client)}
    result = pair.shared.post("/api/v1/query", {"query": "busy"} | in_body, **options).json()["data"][
        "result"
    ]
    assert sorted(each["metric"]["pod"] for each in result) == pods


@pytest.mark.parametrize("selector", ['{__name__=~".+", namespace!="secret"}', '{namespace=~".+", pod=""}'])
def test_a_rule_is_not_in_a_view_for_lacking_a_label(pair, selector):
    reply = pair.shared.get("/api/v1/rules", {"extra_filters[]": selector})
    assert reply.is_success and not SECRET.search(reply.content)


def test_sql_can_be_narrowed_too(pair):
    form = {
        "query": "SELECT DISTINCT pod FROM metric_table('busy')",
        "format": "csv",
        "extra_label": "pod=secret-1",
    }
    assert pair.shared.post("/api/v1/sql", form).text.split() == ["pod", "secret-1"]


@pytest.mark.parametrize(
    ("path", "form", "message"),
    [
        ("query", {"extra_label": "namespace"}, "write it as name=value"),
        ("query", {"extra_filters[]": "{a="}, "extra_filters[]"),
        ("rules", {"extra_filters[]": ""}, "extra_filters[]"),
        ("query", {"extra_label": ["a=b"] * 101}, "may have 100 values"),
        ("admin/tsdb/delete_series", {"extra_label": "a=b", "match[]": "busy"}, "cannot apply extra_label"),
    ],
)
def test_a_narrowing_is_never_ignored(pair, path, form, message):
    reply = pair.shared.post(f"/api/v1/{path}", {"query": "busy"} | form)
    assert reply.status_code == 400 and message in reply.json()["error"]


def test_a_query_node_keeps_to_the_view_and_a_reload_changes_it_at_once(pair, tmp_path):
    (auth := tmp_path / "auth.yaml").write_text(CLIENTS)
    (tmp_path / "bucket").mkdir()
    bucket = ("--object-store", f"file://{tmp_path}/bucket")
    first, second = (Server(tmp_path / name, *bucket, "--writer-id", name) for name in "ab")
    flags = (*bucket, "--role", "query", "--auth-file", auth, "--lookback-delta", "2h")
    with first, second:
        for writer in (first, second):
            fill(writer.url, with_secrets=True)
        first.flush()
        with Server(tmp_path / "node", *flags, headers=as_client("root")) as node:
            for route in ("query_range", "series", "metadata", "status/tsdb"):
                for form in SAME[route := f"/api/v1/{route}"][-2:]:
                    assert ask(node, route, form, as_client("vision")) == ask(pair.alone, route, form), form
            auth.write_text(CLIENTS.replace('"vision"}', '"secret"}'))
            assert node.post("/-/reload").is_success
            route, form = "/api/v1/query_range", {"query": "busy"} | STEPS
            assert ask(node, route, form, as_client("vision")) == ask(node, route, form, as_client("secret"))
            second.kill()
            for client in ("root", "vision"):
                (warning,) = node.get("/api/v1/labels", headers=as_client(client)).json()["warnings"]
                assert "may be missing" in warning and ("'b'" in warning) == (client == "root")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("selector:", "selector is empty"),
        ("selector: []", "selector is empty"),
        ("selector: '{}'", "selector is empty"),
        ("selector: ['{a=\"b\"}', '']", "selector is empty"),
        ('selector: {a="b"}', "put quotes around"),
        ("selector: 'a=b'", "selector is not valid"),
        ("selector: 'sum(a)'", "selector is not valid"),
        ("max_active_series: -1", "must be a whole number"),
        ("selector: a\n- {name: team, token: new, scopes: read}", "needs the same selector"),
    ],
)
def test_a_doubtful_selector_never_opens_everything(tmp_path, lines, message):
    (tmp_path / "auth.yaml").write_text(f"clients:\n- name: team\n  token: t\n  scopes: read\n  {lines}\n")
    with pytest.raises(ConfigError, match=rf"auth.yaml:[56]: .*{message}"):
        Credentials(tmp_path / "auth.yaml")
