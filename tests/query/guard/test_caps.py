"""Reads that are too large, and large ones that are not, on a real server."""

import json
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.query.guard.support import BUCKETS, END, ENDLESS, GPUS, NODES, START, metric, reconfigure
from tests.support.remote_write import write
from tests.support.server import Server

RANGE = {"start": START, "end": END, "step": 15}
TRUNCATED = ["results truncated due to limit"]


def refusal(reply):
    body = reply.json()
    assert (reply.status_code, body["status"], body["errorType"]) == (422, "error", "execution"), body
    assert "data" not in body
    return body["error"]


def test_the_incident_with_default_settings_before_and_after_a_flush_and_a_restart(tmp_path):
    count = 200_000

    def check():
        error = refusal(server.get("/api/v1/series", {"match[]": '{le!=""}'}))
        assert "200,000 series, but max_lookup_series is 100,000" in error and "`limit`" in error

        touched = metric(server, "promlake_read_series_total")
        limited = server.get("/api/v1/series", {"match[]": '{le!=""}', "limit": 10}).json()
        assert (len(limited["data"]), limited["warnings"]) == (10, TRUNCATED)
        assert metric(server, "promlake_read_series_total") - touched <= 11

        counted = server.query_range("count(m)", END, END + 240, 1)["result"]
        assert [value for _, value in counted[0]["values"]] == [str(count)] * 241

    with Server(tmp_path, "--retention", "0") as server:
        for first in range(0, count, 20_000):
            labels = (
                {"__name__": "m", "le": str(n % 20), "id": str(n // 20)} for n in range(first, first + 20_000)
            )
            write(server.url, [(one, [(END * 1000, 1)]) for one in labels])
        check()
        server.flush()
        check()
        server.kill()
        server.start()
        check()
        above_the_cap = server.get("/api/v1/series", {"match[]": "m", "limit": 150_000}).json()
        assert len({(one["id"], one["le"]) for one in above_the_cap["data"]}) == 150_000


@pytest.mark.parametrize(
    ("limit", "returned", "warnings"),
    [(GPUS - 1, GPUS - 1, TRUNCATED), (GPUS, GPUS, None), (10**15, GPUS, None)],
)
def test_a_limit_is_met_exactly_whatever_the_cap(server, limit, returned, warnings):
    reconfigure(server, max_lookup_series=10)
    body = server.get("/api/v1/series", {"match[]": ["gpu_util", '{gpu="1"}'], "limit": limit}).json()
    assert (len(body["data"]), body.get("warnings")) == (returned, warnings)


@pytest.mark.parametrize(
    ("setting", "needed", "path", "params"),
    [
        ("max_lookup_series", GPUS, "series", {"match[]": "gpu_util"}),
        ("max_reply_series", GPUS, "series", {"match[]": "gpu_util", "limit": 10**6}),
        ("max_reply_series", GPUS, "query", {"query": "gpu_util + 1", "time": END}),
        ("max_reply_points", GPUS * 41, "query_range", {"query": "gpu_util", **RANGE}),
        (
            "max_query_series",
            GPUS + BUCKETS,
            "query",
            {"query": "sum(gpu_util or latency_bucket)", "time": END},
        ),
        ("max_query_series", BUCKETS, "labels", {"match[]": "latency_bucket"}),
        ("max_query_samples", GPUS * 41, "query", {"query": "sum(rate(gpu_util[1h]))", "time": END}),
    ],
)
def test_a_cap_refuses_one_more_than_it_allows_and_says_so(server, setting, needed, path, params):
    reconfigure(server, **{setting: needed - 1})
    error = refusal(server.get(f"/api/v1/{path}", params))
    assert f"{needed:,}" in error and f"{setting} is {needed - 1:,}" in error
    reconfigure(server, **{setting: needed})
    assert server.get(f"/api/v1/{path}", params).status_code == 200


def test_a_filter_is_not_refused_for_the_points_that_it_drops(server):
    reconfigure(server, max_reply_points=1000, max_reply_series=10)
    assert len(server.query_range(f"gpu_util >= {NODES - 1}", **RANGE)["result"]) == 8


@pytest.mark.parametrize(
    ("settings", "query"),
    [
        ({"max_query_samples": 1_000_000}, ENDLESS),
        ({"max_query_memory": "8MiB"}, 'count_values("v", gpu_util + time() / 1e4)'),
        ({"max_query_memory": "8MiB"}, "gpu_util * on (instance, gpu) gpu_util"),
    ],
)
def test_the_meter_stops_what_the_index_cannot_foresee(server, settings, query):
    reconfigure(server, **settings)
    error = refusal(server.get("/api/v1/query_range", {"query": query, **RANGE, "step": 0.1}))
    assert next(iter(settings)) in error


def test_the_estimate_is_near_the_real_cost_and_reads_no_samples(server):
    query = "sum by (gpu) (rate(gpu_util[5m]))"
    scanned = metric(server, "promlake_read_samples_total")
    estimate = server.data("/api/v1/query_range_cost", {"query": query, **RANGE})
    instant = server.data("/api/v1/query_cost", {"query": query, "time": END})
    assert metric(server, "promlake_read_samples_total") == scanned

    real = server.query_range(query, **RANGE, stats="all")["stats"]
    assert estimate["seriesTouched"] == real["seriesTouched"] == instant["estimate"]["seriesTouched"] == GPUS
    assert real["samplesScanned"] == real["samples"]["totalQueryableSamples"] == GPUS * 41
    assert estimate["samplesScanned"] == pytest.approx(GPUS * 41, rel=0.4)
    assert instant["samplesScanned"] == pytest.approx(GPUS * 20, rel=0.4)
    assert "refusal" not in estimate

    reconfigure(server, max_query_samples=1000)
    assert (
        "max_query_samples" in server.data("/api/v1/query_range_cost", {"query": query, **RANGE})["refusal"]
    )


def test_a_variable_of_7500_nodes_fits_in_a_url(server):
    nodes = "|".join(rf"node-{n:04}|10\\.0\\.{n // 256}\\.{n % 256}:9400" for n in range(7500))
    selector = f'gpu_util{{instance=~"({nodes})"}}'
    assert len(get_long_url(server, "/api/v1/label/instance/values", {"match[]": selector})) == NODES
    counted = get_long_url(server, "/api/v1/query", {"query": f"count({selector})", "time": END})
    assert counted["result"][0]["value"][1] == str(GPUS)


def get_long_url(server, path, params):
    """httpx refuses a URL over 64 KiB."""
    url = f"{server.url}{path}?{urlencode(params)}"
    assert len(url) > 300_000
    with build_opener(ProxyHandler({})).open(url) as reply:
        return json.load(reply)["data"]


@pytest.mark.parametrize(
    ("path", "params"),
    [
        ("series", {"match[]": "{ le != '' }"}),
        ("label/job/values", {"match[]": ["gpu_util", "{le!=``}"]}),
        ("query", {"query": 'sum(rate({"le"!=""}[5m]))'}),
        ("query_exemplars", {"query": '{le!=""}'}),
        ("query", {"query": 'count_values("v", up)'}),
    ],
)
def test_a_blocked_pattern_holds_however_it_is_spelled_until_the_next_reload(server, path, params):
    reconfigure(
        server, blocked_reads=[{"pattern": r'^\{le!=""\}$|count_values', "reason": "ask the on-call"}]
    )
    error = refusal(server.get(f"/api/v1/{path}", params))
    assert "blocked_reads" in error and "ask the on-call" in error
    assert server.get("/api/v1/series", {"match[]": 'latency_bucket{le="1"}'}).status_code == 200
    reconfigure(server)
    assert server.get(f"/api/v1/{path}", params).status_code == 200


def test_cardinality_still_answers_when_there_are_too_many_series_to_query(server):
    reconfigure(server, max_query_series=10)
    found = server.data("/api/v1/status/tsdb", {"start": START, "end": END})
    assert found["seriesCountByMetricName"][0] == {"name": "latency_bucket", "value": BUCKETS}
