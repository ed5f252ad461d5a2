"""Cutting a query into shards and merging their results changes no answer. These tests need no Ray."""

import json
import math
import random
from itertools import permutations, product
from types import SimpleNamespace

import numpy as np
import pytest

from promlake.common.errors import ExecutionError
from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS
from promlake.query.cluster import dispatch, offload
from promlake.query.cluster.per_series import is_per_series
from promlake.query.cluster.settings import RaySettings
from promlake.query.cluster.splitting import Extent, cut
from promlake.query.engine import context
from promlake.query.engine.engine import Engine, Grid
from promlake.query.engine.settings import EngineSettings
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.storage.bucket.settings import BucketSettings
from tests.differential.answers import difference
from tests.differential.queries import QueryMaker
from tests.differential.untidy import END_MS, START_MS, fleet
from tests.query.engine.support import CappedMeter, append_grid, encoded, open_store, send

GRID = Grid.range(START_MS, END_MS, 97_000)
FOLDS = ("sum", "avg", "min", "max", "count", "group", "stddev", "stdvar")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("data")) as store:
        send(store, fleet(random.Random(0)))
        yield store


@pytest.fixture
def shards(monkeypatch):
    """Those evaluated so far. The cluster is out of reach, so the server evaluates them all itself."""
    seen, evaluate = [], dispatch.evaluate
    monkeypatch.setattr(
        offload, "RayCluster", lambda address: SimpleNamespace(cpus=0, obstacle=lambda: "it is down")
    )
    monkeypatch.setattr(dispatch, "evaluate", lambda shard, at: seen.append(shard) or evaluate(shard, at))
    return seen


def reply(store, query, grid, task_samples=None, min_samples=0, meter=None, **settings):
    planners = []
    if task_samples:
        ray = RaySettings(ray_min_samples=min_samples, ray_task_samples=task_samples).model_copy(
            update={"ray_address": "auto"}
        )
        planners.append(offload.Offload(ray, BucketSettings()).new_planner)
    engine = Engine(EngineSettings(query_threads=2, **settings), None, *planners)
    try:
        with store.reader() as reader:
            result = engine.prepare(reader, parse(query), grid, meter or Meter()).run()
            data = {"resultType": result.kind.value, "result": json.loads(encoded(result))}
            return {"data": data, "warnings": result.warnings, "infos": result.infos}
    except ExecutionError as error:
        return {"errorType": "execution", "error": str(error)}
    finally:
        engine.close()


@pytest.mark.parametrize("delayed_name_removal", [False, True])
def test_generated_queries(store, shards, monkeypatch, delayed_name_removal):
    rng, cut_queries = random.Random(int(delayed_name_removal)), 0
    maker = QueryMaker(rng)
    for number in range(150):
        query = maker.query() if number % 2 else f"{rng.choice(FOLDS)} by (job) ({maker.vector(number % 4)})"
        grid = Grid.instant(END_MS - 61_000) if number % 5 == 0 or "[" in query[-40:].split(")")[-1] else GRID
        whole = reply(store, query, grid, delayed_name_removal=delayed_name_removal)
        shards.clear()
        with monkeypatch.context() as patch:
            if number % 3 == 0:
                patch.setattr(context, "BLOCK_CELLS", 16)
                patch.setattr(context, "HELD_BYTES", 6000)
            in_shards = reply(store, query, grid, 300, delayed_name_removal=delayed_name_removal)
        assert difference(query, in_shards, whole) is None, query
        assert (in_shards.get("warnings"), in_shards.get("infos")) == (
            whole.get("warnings"),
            whole.get("infos"),
        )
        cut_queries += len(shards) > 1
    assert cut_queries > 50


@pytest.mark.parametrize(
    "query",
    [
        "max(temperature @ start() + time())",
        "max(rate(requests_total[5m] @ end() offset 3m))",
        "max by (job) (timestamp(up offset -2m))",
        "count(rate(temperature[2m]))",
        "max_over_time(max(irate(errors_total[1m]))[10m:30s])",
        "min(quantile_over_time(1.5, up[2m:7m]))",
        "max(double_exponential_smoothing(up[2m], 1, 0.5))",
        "topk(2, avg_over_time(temperature[2m]))",
        "histogram_quantile(0.9, max by (le) (rate(latency_seconds_bucket[2m])))",
    ],
)
def test_modifiers_notes_and_errors_come_out_exactly(store, shards, query):
    assert reply(store, query, GRID, 20) == reply(store, query, GRID)
    assert shards


@pytest.mark.parametrize(
    "query",
    [
        'sum(rate({__name__=~"(requests|errors)_total"}[5m]))',
        'sum(label_replace(pod_memory_bytes, "pod", "", "", ""))',
        "sum(rate(rpc_seconds[5m]))",
        "count(migrating)",
    ],
)
def test_series_that_become_one_and_native_histograms_are_not_cut(store, shards, query):
    assert reply(store, query, GRID, 20) == reply(store, query, GRID)
    assert not shards


def test_infinities_nan_and_overflow_come_out_as_in_order(tmp_path, shards):
    """Each step has other values for the same three series, and each series is a shard."""
    ordinary, huge = (1.5, -0.0, math.inf, -math.inf, math.nan), (1e308, -1e308, 1e200, math.inf, 2.0)
    with open_store(tmp_path) as store:
        for name, values in (("ordinary", product(ordinary, repeat=3)), ("huge", product(huge, repeat=3))):
            columns = np.array([*values, *permutations((1e16, 1.0, -1e16))]).T
            grid = Grid(START_MS, 1000, columns.shape[1])
            append_grid(store, [{"__name__": name, "i": i} for i in "abc"], grid.times_ms(), columns)
            for fold in FOLDS:
                query = f"{fold}({name})"
                shards.clear()
                assert difference(query, reply(store, query, grid, 1), reply(store, query, grid)) is None, (
                    query
                )
                assert [shard.first for shard in shards] == [0, 1, 2]


def test_only_a_query_over_the_threshold_is_cut_and_only_its_large_selectors(store, shards):
    query = 'sum(requests_total) / sum(sparse{instance="a:1"})'
    meter = Meter()
    whole = reply(store, query, GRID, meter=meter)
    assert reply(store, query, GRID, 10**9, min_samples=2 * meter.samples) == whole
    assert not shards
    assert reply(store, query, GRID, 10**9, min_samples=meter.samples // 2) == whole
    assert [shard.wanted.selector.name for shard in shards] == ["requests_total"]


@pytest.mark.parametrize("query", ["sum(sum by (i) (x))", "topk(1, max_over_time(x[10m]))"])
def test_results_fit_the_query_s_memory(tmp_path, shards, query):
    """Whole, the inner result would take more than the limit."""
    times_ms = START_MS + np.arange(1500) * MINUTE_MS
    values = np.random.default_rng(0).integers(0, 10**9, (2000, len(times_ms)))
    grid, meter = Grid(START_MS, 5 * MINUTE_MS, 300), CappedMeter(4 * 2**20)
    with open_store(tmp_path) as store:
        append_grid(store, [{"__name__": "x", "i": str(i)} for i in range(len(values))], times_ms, values)
        assert reply(store, query, grid, 10**9, meter=meter) == reply(store, query, grid)
    assert len(shards) > 8


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("-clamp(rate(x[5m] offset 1h) * 2 > time(), 0, pi())", True),
        ('label_replace(max_over_time(abs(x)[1h:]), "a", "b", "", "")', True),
        ("x / x", False),
        ("x * scalar(y)", False),
        ("vector(1) * scalar(x)", False),
        ("x or vector(0)", False),
        ("abs(sum(x))", False),
        ("absent_over_time(x[5m])", False),
        ("histogram_quantile(0.5, x)", False),
        ("abs(" * 70 + "x" + ")" * 70, False),
    ],
)
def test_which_expressions_are_per_series(query, expected):
    assert is_per_series(parse(query)) is expected


@pytest.mark.parametrize(
    ("extent", "shape"),
    [
        (Extent(100, 30 * DAY_MS, 5 * MINUTE_MS), (100, 1)),
        (Extent(5_000_000, HOUR_MS, 5 * MINUTE_MS), (1, 100)),
        (Extent(50_000, 4 * DAY_MS, 5 * MINUTE_MS), (10, 10)),
        (Extent(100, 8 * DAY_MS, 7 * DAY_MS), (1, 100)),
    ],
)
def test_long_ranges_are_cut_by_time_and_wide_ones_by_series(extent, shape):
    slices, ranges = cut(Grid(0, MINUTE_MS, 1000), extent, 100)
    assert (len(slices), len(ranges)) == shape
