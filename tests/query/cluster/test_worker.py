"""A server's and a worker's side of a task together, in this process. These tests need no Ray."""

import pickle
import socket
import tempfile
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.query.cluster import offload, worker
from promlake.query.cluster.settings import RaySettings
from promlake.query.cluster.worker_store import claim_cache_folder
from promlake.query.engine.engine import Engine, Grid
from promlake.query.engine.settings import EngineSettings
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.storage.bucket.query_node.merged_store import MergedStore
from promlake.storage.bucket.writer import claim
from tests.storage.bucket.support import lake_settings
from tests.storage.helpers import MIDNIGHT_MS, metric_value, open_store, series, write


@pytest.fixture(autouse=True)
def cluster_of_one_worker(tmp_path, monkeypatch):
    def submit(task):
        result = Future()
        result.set_result(pickle.dumps(runner.run(pickle.loads(task))))
        return 0, result

    runner = worker.TaskRunner(tmp_path / "worker")
    cluster = SimpleNamespace(cpus=1, obstacle=lambda: None, submit=submit, cancel=lambda number: False)
    monkeypatch.setattr(offload, "RayCluster", lambda address: cluster)
    monkeypatch.setattr(claim, "LISTING_SECONDS", 0)


def scrapes(times_ms):
    return [(series("x"), MIDNIGHT_MS + time_ms, 1.0) for time_ms in times_ms]


def counts(store, grid, *planners):
    with closing(Engine(EngineSettings(), None, *planners)) as engine, store.reader() as reader:
        result = engine.prepare(reader, parse("sum(count_over_time(x[5m]))"), grid, Meter()).run()
        assert not reader.warnings
        return result.to_series()


def in_tasks(settings, registry, task_samples=1):
    ray = RaySettings(ray_min_samples=0, ray_task_samples=task_samples).model_copy(
        update={"ray_address": "auto"}
    )
    return offload.Offload(ray, settings, registry).new_planner


def test_a_pair_that_fails_over_between_two_time_slices_gives_the_local_answer(tmp_path):
    """The first writer's last sample is at 00:59:55, and hides the second's at 01:00:02."""
    for name, times_ms in (("p", range(10_000, HOUR_MS, 15_000)), ("q", range(2000, 2 * HOUR_MS, 15_000))):
        joined = lake_settings(tmp_path / "bucket", writer_id=name, writer_group="g")
        with open_store(tmp_path / name, lake=joined) as store:
            write(store, scrapes(times_ms))
            store.flush()
    settings = lake_settings(tmp_path / "bucket", role="query", retired_writers=("p", "q"))
    grid, registry = Grid(MIDNIGHT_MS + 45 * MINUTE_MS, 5 * MINUTE_MS, 8), CollectorRegistry()
    with MergedStore(settings, tmp_path / "query") as lake:
        assert counts(lake, grid, in_tasks(settings, registry)) == counts(lake, grid)
    assert metric_value(registry, "ray_tasks_total", outcome="done") == 2


def test_the_server_reads_what_its_tasks_cannot_reach(tmp_path):
    """Nothing answers at the address that it advertises, and the bucket has not heard of its last hour."""
    grid, registry = Grid(MIDNIGHT_MS, 5 * MINUTE_MS, 73), CollectorRegistry()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = lake_settings(tmp_path / "bucket", advertise_url=url)
        with open_store(tmp_path / "data", lake=settings) as store:
            write(store, scrapes(range(0, 5 * HOUR_MS, MINUTE_MS)))
            store.flush()
            write(store, scrapes(range(5 * HOUR_MS, 6 * HOUR_MS, MINUTE_MS)))
            [(_, points, _)] = counts(store, grid, in_tasks(settings, registry))
    assert sum(count for _, count in points) == 360
    assert metric_value(registry, "ray_fallbacks_total", reason="incomplete") == 1
    assert metric_value(registry, "ray_tasks_total", outcome="done") == 0


def test_a_worker_removes_the_caches_of_dead_workers_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "promlake-ray-dead" / "cache").mkdir(parents=True)
    living = {claim_cache_folder(), claim_cache_folder()}
    assert len(living) == 2 and set(tmp_path.glob("promlake-ray-*")) == living
