"""Estimates where data is uneven: beside other metrics, in part of the range, and under churn."""

import pytest

from tests.query.guard.support import END, GPUS, START, fleet, metric, reconfigure
from tests.support.remote_write import write
from tests.support.server import Server

HOUR = 3600
HISTORY = START + 24 * HOUR
CHURN = START + 48 * HOUR
JOB_SERIES, PODS, GENERATIONS = 300, 100, 10


def uneven_series():
    yield {"__name__": "steady"}, [((HISTORY + minute * 60) * 1000, 1) for minute in range(24 * 60)]
    for name, hour in (("first_job", 0), ("second_job", 1)):
        samples = [((HISTORY + hour * HOUR + minute * 60) * 1000, 1) for minute in range(60)]
        yield from (({"__name__": name, "rank": str(rank)}, samples) for rank in range(JOB_SERIES))
    for generation in range(GENERATIONS):
        samples = [((CHURN + generation * 360) * 1000, 1)]
        yield from (({"__name__": "pod", "pod": f"{generation}-{n}"}, samples) for n in range(PODS))


@pytest.fixture(scope="module")
def _flushed_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimates")
    (folder / "config.yaml").write_text("retention: '0'\n")
    with Server(folder / "data", "--config", folder / "config.yaml") as server:
        write(server.url, fleet())
        write(server.url, uneven_series())
        server.flush()
        yield server


@pytest.fixture
def server(_flushed_server):
    reconfigure(_flushed_server)
    return _flushed_server


@pytest.mark.parametrize(
    ("query", "time"),
    [
        ("count_over_time(gpu_util[1h])", END),
        ("count_over_time(latency_bucket[1h])", END),
        ('count_over_time(gpu_util{gpu="1"}[2m])', END),
        ("count_over_time(first_job[24h])", HISTORY + 24 * HOUR - 1),
        ("count_over_time(second_job[24h])", HISTORY + 24 * HOUR - 1),
        ("count_over_time(steady[24h])", HISTORY + 24 * HOUR - 1),
    ],
)
def test_the_estimate_of_flushed_samples_is_near_the_truth(server, query, time):
    estimate = server.data("/api/v1/query_cost", {"query": query, "time": time})
    real = server.query(query, time, stats="all")["stats"]
    assert estimate["samplesScanned"] == pytest.approx(real["samplesScanned"], rel=0.25)


def test_a_selector_is_not_refused_for_series_that_came_and_went_within_the_hour(server):
    reconfigure(server, max_reply_series=PODS)
    assert len(server.query("pod", CHURN + 360)["result"]) == PODS

    scanned = metric(server, "promlake_read_samples_total")
    for query, time in (("latency_bucket", END), ('{pod!=""}', CHURN + 360)):
        assert "max_reply_series" in server.get("/api/v1/query", {"query": query, "time": time}).text
    assert metric(server, "promlake_read_samples_total") == scanned


@pytest.mark.parametrize(
    ("setting", "needed"),
    [("max_reply_series", GPUS), ("max_reply_points", GPUS * 41), ("max_query_samples", GPUS * 41)],
)
def test_the_cost_names_the_refusal_that_the_query_gets(server, setting, needed):
    params = {"query": "gpu_util", "start": START, "end": END, "step": 15, "stats": "all"}
    reconfigure(server, **{setting: needed})
    assert "refusal" not in server.data("/api/v1/query_range_cost", params)
    assert server.get("/api/v1/query_range", params).status_code == 200
    reconfigure(server, **{setting: needed - 1})
    assert setting in server.data("/api/v1/query_range_cost", params)["refusal"]
    assert setting in server.get("/api/v1/query_range", params).json()["error"]


def test_label_values_without_a_selector_are_priced_and_never_over_the_cap(server):
    reconfigure(server, max_query_series=GPUS, cheap_lookup_cost=1e-6, lookup_burst=1e-9, lookup_rate=1e-9)
    touched = metric(server, "promlake_read_series_total")
    assert len(server.data("/api/v1/label/gpu/values")) == 8
    assert metric(server, "promlake_read_series_total") == touched + GPUS
    assert server.get("/api/v1/label/instance/values").status_code == 429
