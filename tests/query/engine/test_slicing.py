"""Neither threads, nor the size of blocks, nor time slices may change a single byte of an answer."""

import math
import random

import numpy as np
import pytest

from promlake.common.errors import ExecutionError
from promlake.query.engine import context
from promlake.query.engine.grid import Grid
from promlake.query.meter import Meter
from tests.differential.queries import QueryMaker
from tests.differential.untidy import END_MS, START_MS, fleet
from tests.query.engine.support import answered, append_grid, encoded, open_store, send

GRID = Grid.range(START_MS, END_MS, 97_000)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("data")) as store:
        send(store, fleet(random.Random(0)))
        yield store


def outcome(store, query, grid, threads):
    meter = Meter()
    try:
        with answered(store, query, grid, meter, threads) as result:
            assert meter.memory_bytes >= 16 * result.point_count
            return encoded(result)
    except ExecutionError:
        return None


def compare(store, monkeypatch, query, grid):
    """Returns the answer, or None for an error."""
    whole = outcome(store, query, grid, threads=1)
    with monkeypatch.context() as patch:
        patch.setattr(context, "BLOCK_CELLS", 64)
        patch.setattr(context, "HELD_BYTES", 1500)
        assert outcome(store, query, grid, threads=3) == whole, query
    return whole


@pytest.mark.parametrize(
    "query",
    [
        "sum by (code) (rate(requests_total[5m]))",
        "avg without (gpu) (temperature)",
        "topk by (job) (2, temperature)",
        "bottomk(scalar(sum(up)), requests_total)",
        "limitk by (code) (2, requests_total)",
        "quantile by (job) (0.3, requests_total)",
        'count_values by (job) ("value", round(temperature, 40))',
        "requests_total * on (job) group_left (version) topk by (job) (1, timestamp(target_info))",
        "errors_total / requests_total > 0.01 or requests_total unless on (job, instance) up == 0",
        "histogram_quantile(0.9, sum by (job, le) (rate(latency_seconds_bucket[5m])))",
        "sum by (job) (rate(rpc_seconds[3m]))",
        "avg(migrating) or migrating",
        "max_over_time(sum by (job) (rate(requests_total[2m]))[20m:17s])",
        "last_over_time(rpc_seconds[10m:7m])",
        "up + sum without () (up @ end())",
        "info(up)",
        "avg_over_time(requests_total[20m])",
        "avg by (job) (first_over_time(rpc_seconds[max_of(step(), 5m)])) </ 2",
        "increase(requests_total[2m] anchored) + rate(requests_total[2m] smoothed) + requests_total smoothed",
        "rate(rpc_seconds[2m] smoothed) + rpc_seconds smoothed or changes(migrating[5m] anchored)",
        "(requests_total > 500) * on (job, instance) group_left () fill(2) (up == 1)",
        'histogram_quantiles(latency_seconds_bucket, "q", 0.9, time() % 3 / 4)',
        'histogram_quantiles(rpc_seconds, "q", 0.9, time() % 3 / 4)',
    ],
)
def test_each_kind_of_operator(store, monkeypatch, query):
    for grid in (GRID, Grid.instant(START_MS + 1_500_000)):
        assert len(compare(store, monkeypatch, query, grid)) > len("[]")


def test_generated_queries(store, monkeypatch):
    maker = QueryMaker(random.Random(0))
    answers = [compare(store, monkeypatch, maker.vector(2), GRID) for _ in range(60)]
    assert sum(answer not in (None, b"[]") for answer in answers) > 35


@pytest.mark.parametrize("function", ["sum_over_time", "avg_over_time"])
def test_long_windows_add_up_like_single_ones(tmp_path, function):
    """A range query slides its sums, which an instant query cannot. A huge value must leave no trace."""
    ts_ms = np.arange(300) * 1000
    values = np.random.default_rng(0).random((4, len(ts_ms)))
    values[1, 50], values[2, 90], values[3, 130] = 1e100, np.nan, np.inf
    with open_store(tmp_path) as store:
        append_grid(store, [{"__name__": "x", "i": str(i)} for i in range(4)], ts_ms, values)
        for i, row in enumerate(values):
            with answered(store, f'{function}(x{{i="{i}"}}[1m])', Grid.range(0, 299_000, 1000)) as result:
                windows = [row[max(end - 60, 0) : end] for end in range(1, 301)]
                expected = [math.fsum(w) / (len(w) if function == "avg_over_time" else 1) for w in windows]
                np.testing.assert_allclose(result.values, expected, rtol=1e-15)
