"""Grafana's requests, in the order that it sends them, each answered as a real Prometheus answers it."""

import json
from urllib.parse import urlencode

import pytest

from tests.query.promql.test_against_prometheus import as_in_3_5
from tests.support.raw_http import exchange

UTILISATION = "DCGM_FI_DEV_GPU_UTIL"
PANEL_HEADERS = {
    "X-Dashboard-Uid": "gpus",
    "X-Panel-Id": "4",
    "X-Grafana-User": "ada",
    "X-Grafana-Org-Id": "1",
}


def in_any_order(data):
    """Prometheus promises no order among series."""
    if isinstance(data, dict) and data.get("resultType") in ("vector", "matrix"):
        return data | {"result": in_any_order(data["result"])}
    if isinstance(data, list) and data and isinstance(data[0], dict):
        return sorted(data, key=lambda item: json.dumps(item, sort_keys=True))
    return data


@pytest.fixture(params=["GET", "POST"])
def same(request, twins):
    """Asks both servers, promlake by either method, and returns the data that they agree on."""

    def ask(endpoint, params=None, headers=None, *, may_be_empty=False):
        path = f"/api/v1/{endpoint}"
        where = {"params" if request.param == "GET" else "data": params}
        ours = twins.promlake.request(request.param, path, headers=headers, **where)
        theirs = twins.prometheus.get(path, params=params)
        assert (ours.status_code, ours.headers["content-type"]) == (200, "application/json"), ours.text
        body, expected = ours.json(), theirs.json()
        if endpoint == "parse_query":
            body = as_in_3_5(body)
        assert body | {"data": in_any_order(body["data"])} == expected | {
            "data": in_any_order(expected["data"])
        }
        found = body["data"].get("result", body["data"]) if isinstance(body["data"], dict) else body["data"]
        assert found or may_be_empty
        return found

    return ask


@pytest.fixture
def window(twins):
    """Lookups are widened to Grafana's cache interval, so they end in the future."""
    return {"start": twins.start - 600, "end": twins.end + 600}


def test_health_check(same, twins):
    assert same("query", {"query": "1+1", "time": "4"}) == [4, "2"]
    for method in ("GET", "POST"):
        build = twins.promlake.request(method, "/api/v1/status/buildinfo").json()["data"]
        assert "features" not in build
        assert build["version"].startswith("3.14.")
        assert build.keys() >= twins.prometheus.api("status/buildinfo", {}).keys()


def test_data_source_start_up(same, twins):
    probe = {"query": "test", "start": (twins.end - 1800) * 1000, "end": twins.end * 1000}
    assert same("query_exemplars", probe, may_be_empty=True) == []
    assert same("rules") == {"groups": []}


def test_editor_opens(same, twins, window):
    assert UTILISATION in same("label/__name__/values", window | {"limit": 40000})
    assert "k8s.pod_name" in same("labels", window | {"limit": 40000})
    # Prometheus serves only the metadata of what it scrapes itself.
    assert twins.promlake.get("/api/v1/metadata", {"limit": 40000}).json()["data"] == {
        UTILISATION: [{"type": "gauge", "help": "GPU utilization (in %).", "unit": ""}]
    }


def test_typing_a_metric_name(same, window):
    for pattern in (".*GPU.*", "(?i).*gpu_util"):
        params = window | {"match[]": f'{{__name__=~"{pattern}"}}', "limit": 1000}
        assert same("label/__name__/values", params) == [UTILISATION]


def test_variables(same, twins, window):
    assert len(same("label/instance/values", window | {"match[]": UTILISATION, "limit": 40000})) == 60
    assert same("label/job/values", window | {"limit": 0}) == ["api", "dcgm", "otel"]
    assert "le" in same("labels", window | {"match[]": '{__name__=~".*bucket.*"}'})
    assert same("label/__name__/values", window | {"match[]": '{__name__=~"u."}'}) == ["up"]
    assert (
        len(same("query", {"query": f"topk(3, sum by (instance) ({UTILISATION}))", "time": twins.end})) == 3
    )
    assert len(same("series", window | {"match[]": 'up{job="dcgm"}'})) == 60


def test_ad_hoc_filters(same, window):
    params = window | {"match[]": f'{{__name__=~"up|{UTILISATION}",job="dcgm"}}'}
    assert same("labels", params) == ["__name__", "gpu", "instance", "job"]
    assert same("label/gpu/values", params) == ["0", "1"]


def test_lookups_through_series(same, window):
    assert len(same("series", window | {"match[]": '{__name__!=""}', "limit": 40000})) == 184
    assert len(same("series", window | {"match[]": ["up", '{job="api",le!=""}', '{le="0.5"}']})) == 62
    assert len(same("series", {"match[]": '{le!=""}'})) == 2


@pytest.mark.parametrize("endpoint", ["series", "labels", "label/instance/values", "query"])
def test_a_limit_truncates_with_a_warning(twins, endpoint):
    params = {"match[]": "up", "query": "up", "time": twins.end, "limit": 2}
    for server in (twins.promlake, twins.prometheus):
        body = server.get(f"/api/v1/{endpoint}", params=params).json()
        assert len(body["data"]["result"] if endpoint == "query" else body["data"]) == 2
        assert body["warnings"] == ["results truncated due to limit"]


def test_panels(same, twins):
    grid = {"start": twins.start, "end": twins.end, "step": 60, "timeout": "25s"}
    selector = rf'{UTILISATION}{{instance=~"(10\\.0\\.0\\.1:9400|10\\.0\\.0\\.2:9400)"}}'
    assert len(same("query_range", grid | {"query": f"max_over_time({selector}[1m0s])"}, PANEL_HEADERS)) == 4
    instant = {
        "query": f"sum(count_over_time({selector}[1200s]))",
        "time": twins.end - 0.123,
        "timeout": "25s",
    }
    assert same("query", instant, PANEL_HEADERS | {"FromAlert": "true", "X-Rule-Name": "Idle"})
    exemplars = same("query_exemplars", grid | {"query": "rate(request_seconds_bucket[1h0m15s])"})
    assert exemplars[0]["exemplars"][0]["labels"] == {"trace_id": "abc"}


def test_notices_come_even_with_an_empty_result(same, twins):
    params = {"query": "histogram_quantile(0.9, up)", "time": twins.end}
    assert twins.promlake.get("/api/v1/query", params).json()["warnings"]
    assert same("query", params, may_be_empty=True) == []


def test_extra_parameters(twins):
    extras = {"stats": "all", "max_samples_processed_warning_threshold": 1, "tenant": "x"}
    params = {"query": "count(up)", "time": twins.end}
    data = twins.promlake.post("/api/v1/query", params, params=extras).json()["data"]
    expected = twins.prometheus.api("query", params | extras)
    assert data["result"] == expected["result"]
    assert data["stats"]["timings"].keys() == expected["stats"]["timings"].keys()


@pytest.mark.parametrize(("stats", "warnings"), [("true", 0), ("all", 0), ("1", 1)])
def test_stats_count_the_samples_read_and_warn_of_other_values(twins, stats, warnings):
    reply = twins.promlake.get("/api/v1/query", {"query": "up", "time": twins.end, "stats": stats}).json()
    assert reply["data"]["stats"]["samples"]["samplesRead"] >= len(reply["data"]["result"]) > 0
    assert len(reply.get("warnings", [])) == warnings


def test_the_body_and_the_url_are_merged(twins):
    def both(path, **request):
        ours, theirs = (server.post(path, **request).json() for server in (twins.promlake, twins.prometheus))
        assert in_any_order(ours["data"]) == in_any_order(theirs["data"])
        return ours["data"]

    assert both("/api/v1/query", params={"query": "1", "time": 1}, data={"time": 2})["result"] == [2, "1"]
    assert len(both("/api/v1/series", params={"match[]": "up"}, data={"match[]": "recently_added"})) == 61
    suggestions = twins.promlake.post("/api/v1/label/job/values", params={"match[]": "up"})
    assert suggestions.json()["data"] == ["dcgm"]


def test_metrics_drilldown(same, twins, window):
    assert "gpu" in same("labels", window | {"match[]": '{__name__=~".+",}'})
    assert twins.promlake.data("/api/v1/metadata", {"metric": "up"}) == {}
    assert list(twins.promlake.data("/api/v1/metadata", {"metric": UTILISATION})) == [UTILISATION]
    everything = 'group by (__name__) ({__name__!=""}%s)'
    recent = same(
        "query",
        {"query": f"{everything % ''} unless on (__name__) {everything % ' offset 10m'}", "time": twins.end},
    )
    assert [series["metric"] for series in recent] == [{"__name__": "recently_added"}]
    selector = f'{UTILISATION}{{__ignore_usage__=""}}'
    assert same("query", {"query": f"max({selector} and {selector} > -Inf)", "time": twins.end})


def test_utf8_names(same, twins):
    assert same("label/U__k8s_2e_pod__name/values") == ["träger-0"]
    assert same("label/U__a_2f_b/values") == ["slash"]
    assert same("query", {"query": '{"my.metric","k8s.pod_name"="träger-0"}', "time": twins.end})


def test_alerting_pages(same):
    filters = {
        "file[]": "a",
        "rule_group[]": "b",
        "rule_name": "c",
        "exclude_alerts": "true",
        "group_limit": 40,
    }
    assert same("rules", filters) == {"groups": []}
    assert same("alerts") == {"alerts": []}


@pytest.mark.parametrize(
    "time",
    [
        "1700000000",
        "1700000000.1235",
        "1.7e9",
        "+.5",
        "-1.5",
        "2023-11-14T22:13:20Z",
        "2023-11-14T23:43:20.1239+01:30",
    ],
)
def test_spellings_of_times(same, time):
    same("query", {"query": "time()", "time": time})


@pytest.mark.parametrize("step", ["15", "0.5", "1.001", "1e1", "1m", "1m0s", "1m30s", "1500ms"])
def test_spellings_of_steps(same, step):
    same("query_range", {"query": "time()", "start": "100.25", "end": "1970-01-01T00:05:00Z", "step": step})


@pytest.mark.parametrize("nodes", [7_500, 40_000])
def test_a_variable_of_every_node_in_a_get_url(twins, nodes):
    addresses = "|".join(rf"10\\.0\\.{node // 250}\\.{node % 250}:9400" for node in range(1, nodes))
    target = "/api/v1/label/instance/values?" + urlencode({"match[]": f'up{{instance=~"({addresses})"}}'})
    assert len(target) > 35 * nodes
    status, body = exchange(twins.promlake.url, "GET", target)
    assert status == 200
    assert len(json.loads(body)["data"]) == 59


@pytest.mark.parametrize(
    ("offered", "used"),
    [
        ("gzip", "gzip"),
        ("zstd, br, gzip;q=0.5", "gzip"),
        ("zstd", None),
        ("gzip;q=0", None),
        ("identity", None),
    ],
)
def test_compression_is_gzip_or_none(twins, offered, used):
    params = {"query": UTILISATION, "start": twins.start, "end": twins.end, "step": 1}
    reply = twins.promlake.get("/api/v1/query_range", params, headers={"Accept-Encoding": offered})
    assert reply.headers.get("content-encoding") == used
    assert reply.headers["transfer-encoding"] == "chunked"
    assert reply.content.index(b'"resultType"') < reply.content.index(b'"result"')
    assert [len(series["values"]) for series in reply.json()["data"]["result"]] == [1201] * 120


def test_formatting_and_parsing(same):
    query = {"query": 'sum  by(job)(rate(up{a=~"b"}[300s] offset 1m))/ on(job) group_left x'}
    assert same("format_query", query).startswith("sum by (job) (rate(")
    assert same("parse_query", query)["type"] == "binaryExpr"


def test_features_name_what_the_server_can_do(server):
    features = server.get("/api/v1/features").json()["data"]
    assert features["api"]["admin"] and features["api"]["remote_write_receiver"]
    assert features["promql"]["smoothed"] and not features["promql"]["delayed_name_removal"]
    assert features["promql_functions"]["first_over_time"] and features["promql_operators"]["</"]
    assert "start_timestamp" not in features["promql_functions"]
