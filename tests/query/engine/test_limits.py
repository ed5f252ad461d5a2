"""A query stays within its memory, reports its real cost, and stops when told to."""

import gc
import tracemalloc

import numpy as np
import pytest

from promlake.common.errors import BadInputError, OverLimitError, QueryCancelledError
from promlake.common.units import MIB
from promlake.query.engine.engine import Engine
from promlake.query.engine.grid import Grid
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from tests.query.engine.support import CappedMeter, answered, append_grid, open_store

PODS, BUCKETS, SAMPLES, INTERVAL_MS = 2000, ("1", "2", "+Inf"), 60, 60_000
END_MS = (SAMPLES - 1) * INTERVAL_MS
# The 6,000 buckets take 32 MiB at these 700 steps.
GRID = Grid.range(0, END_MS, 5058)
LIMIT_BYTES = 8 * MIB


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rng, ts_ms = np.random.default_rng(0), np.arange(SAMPLES) * INTERVAL_MS
    buckets = [
        {"__name__": "wait_bucket", "pod": str(pod), "le": le} for pod in range(PODS) for le in BUCKETS
    ]
    owners = [{"__name__": "owner", "pod": str(pod), "team": str(pod % 5)} for pod in range(PODS)]
    with open_store(tmp_path_factory.mktemp("data")) as store:
        append_grid(store, buckets, ts_ms, rng.random((PODS, len(BUCKETS), SAMPLES)).cumsum(1).cumsum(2))
        append_grid(store, owners, ts_ms, np.ones((PODS, SAMPLES)))
        yield store


@pytest.mark.parametrize(
    "query",
    [
        "count(wait_bucket)",
        "sum by (le) (abs(rate(wait_bucket[5m]) * 2))",
        "topk(3, wait_bucket)",
        "quantile(0.5, wait_bucket)",
        "max(histogram_quantile(0.9, sum by (pod, le) (rate(wait_bucket[5m]))))",
        "sum by (team) (wait_bucket * on (pod) group_left (team) owner)",
        "count(wait_bucket > 9 or wait_bucket unless on (pod) owner < 1)",
        "sum(max_over_time(wait_bucket[2m:7s]))",
        'count_values("owners", owner)',
    ],
)
def test_large_queries_fit_a_small_limit(store, query):
    with answered(store, query, Grid.instant(END_MS)):
        pass  # Kernels and caches load outside the measurement.
    tracemalloc.start()
    try:
        with answered(store, query, GRID, CappedMeter(LIMIT_BYTES)) as result:
            peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.point_count > 0.9 * GRID.size
    assert peak_bytes < LIMIT_BYTES


@pytest.mark.parametrize(
    "query",
    [
        "wait_bucket",
        'count_values("value", wait_bucket)',
        "sum_over_time(vector(1)[10y:1ms])",
        "label_join(" * 30 + "owner" + ', "pod", "", "pod", "pod")' * 30,
    ],
    ids=["large reply", "many values", "many subquery steps", "doubling labels"],
)
def test_what_cannot_fit_is_refused(store, query):
    with pytest.raises(OverLimitError), answered(store, query, GRID, CappedMeter(LIMIT_BYTES)):
        pass


def test_the_estimate_is_near_the_real_cost(store):
    meter = Meter()
    with store.reader() as reader:
        prepared = Engine().prepare(reader, parse("sum by (le) (rate(wait_bucket[5m]))"), GRID, meter)
        estimate = prepared.estimate
        assert meter.samples == 0
        result = prepared.run()
    assert estimate.series == meter.series == PODS * len(BUCKETS)
    assert meter.samples == meter.series * (SAMPLES - 1) == pytest.approx(estimate.samples, rel=0.3)
    assert result.point_count <= estimate.points == len(BUCKETS) * GRID.size
    assert meter.peak_memory_bytes <= estimate.memory_bytes


class Impatient(Meter):
    """It cancels the query at one of the checkpoints after the first sample."""

    def __init__(self, patience):
        super().__init__()
        self._patience = patience

    def checkpoint(self):
        self._patience -= self.samples > 0
        if self._patience < 0:
            raise QueryCancelledError("cancelled")


def test_one_heavy_series_has_checkpoints_inside(store):
    query = 'quantile_over_time(0.5, owner{pod="1"}[1h:50ms])'
    with pytest.raises(QueryCancelledError), answered(store, query, GRID, Impatient(10)):
        pass


def test_a_cancelled_query_frees_its_memory_at_once(store):
    meter = Impatient(8)
    gc.disable()
    tracemalloc.start()
    try:
        with pytest.raises(QueryCancelledError), answered(store, "quantile(0.5, wait_bucket)", GRID, meter):
            pass
        held_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak_bytes > 30 * MIB
    assert held_bytes < MIB and meter.memory_bytes < MIB


def test_a_range_query_needs_a_vector_or_a_scalar(store):
    with pytest.raises(BadInputError, match="range vector"), answered(store, "owner[5m]", GRID):
        pass
