"""Several writers' rollups give the answers of their merged samples, on a query node and in Ray's tasks."""

import random
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from promlake.common.arrays import offsets_of
from promlake.common.errors import ExecutionError
from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS
from promlake.model.rollups import cuts_of, summarise
from promlake.model.rows import Samples
from promlake.query.engine.engine import Engine, Grid
from promlake.query.engine.settings import EngineSettings
from promlake.storage.bucket.query_node.shared_hours import Extents, prove
from tests.query.cluster.test_worker import cluster_of_one_worker, in_tasks  # noqa: F401
from tests.query.engine.panels import random_panel
from tests.query.engine.rolled_up import ask, assert_same, rows_read, untidy_values
from tests.query.engine.support import append_grid
from tests.storage.bucket.support import Cluster, lake_settings, open_lake
from tests.storage.bucket.test_following import filled
from tests.storage.helpers import MIDNIGHT_MS, STALE, metric_value, open_store
from tests.support.remote_write import write
from tests.support.waiting import wait_for

FIRST_MS, LAST_MS = MIDNIGHT_MS - 7 * HOUR_MS, MIDNIGHT_MS + 7 * HOUR_MS
HOURLY, FINE = (Grid.range(FIRST_MS, LAST_MS, minutes * MINUTE_MS) for minutes in (60, 10))


def scrapes_ms(rng, start_ms, end_ms, interval_ms=15_000, outages=0):
    ts_ms = np.arange(start_ms + rng.integers(interval_ms), end_ms - 200, interval_ms)
    ts_ms += rng.integers(0, 200, len(ts_ms))
    for down_ms in rng.integers(start_ms, end_ms, outages):
        # Many begin or end near an hour's edge.
        down_ms -= rng.choice([0, down_ms % HOUR_MS + rng.integers(-20_000, 20_000)])
        length_ms = rng.choice([-1, 1]) * rng.choice([interval_ms, 4 * MINUTE_MS, HOUR_MS - 290_000, HOUR_MS])
        ts_ms = ts_ms[(ts_ms < down_ms + min(length_ms, 0)) | (ts_ms > down_ms + max(length_ms, 0))]
    return ts_ms


def test_what_is_proved_of_an_hour_is_what_the_ha_rule_does():
    rng, hours = np.random.default_rng(1), 6

    def extents_of(series):
        ts_ms = np.concatenate(series)
        values = np.where(rng.random(len(ts_ms)) < 0.01, STALE, 1.0)
        samples = Samples(offsets_of(np.array([len(each) for each in series])), ts_ms, values)
        return Extents.of(summarise(samples, cuts_of(HOUR_MS, range(hours))), -1, hours + 2)

    intervals_ms = rng.choice([15_000, 29_900, 60_000, 400_000], (400, 2))
    intervals_ms[::2, 1] = intervals_ms[::2, 0]
    first, second = ([scrapes_ms(rng, 0, hours * HOUR_MS, each, 2) for each in own] for own in intervals_ms.T)
    (_, kept), unproved = prove([[extents_of(first), extents_of(second)]])
    offered, taken = (
        np.array([np.bincount(np.array(ts_ms, np.int64) // HOUR_MS, minlength=hours) for ts_ms in series])
        for series in (second, filled(first, second))
    )
    np.testing.assert_array_equal(taken[~unproved], (offered * kept)[~unproved])
    assert np.count_nonzero(kept & ~unproved) > 5 and np.mean(unproved[::2]) < 0.5


def fill(store, rng, sent):
    """`sent` has, for each metric and pod, the times of its samples."""
    for (metric, pod), ts_ms in sent.items():
        labels = [{"__name__": metric, "pod": pod, "job": pod[0]}]
        append_grid(store, labels, ts_ms, untidy_values(rng, len(ts_ms))[:1])
    store.flush()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """An HA pair, and a third writer to which series move, or are also sent."""
    folder, rng = tmp_path_factory.mktemp("shared"), np.random.default_rng(0)
    moved_ms = MIDNIGHT_MS + 100 * MINUTE_MS
    copies = {("copied", "even"): np.arange(FIRST_MS, LAST_MS, 30_000)}
    copies["jittery", "copied"] = scrapes_ms(rng, FIRST_MS, LAST_MS)
    for name, group in (("a", "pair"), ("b", "pair"), ("c", None)):
        sent = {
            ("untidy", "moved"): scrapes_ms(rng, *((FIRST_MS, moved_ms) if group else (moved_ms, LAST_MS)))
        }
        sent["untidy", f"only {name}"] = scrapes_ms(rng, FIRST_MS, LAST_MS)
        if name != "b":
            sent |= copies
        for pod in range(4) if group else ():
            sent["steady", f"s{pod}"] = scrapes_ms(rng, FIRST_MS, LAST_MS)
            sent["untidy", f"u{pod}"] = scrapes_ms(rng, FIRST_MS, LAST_MS, outages=2)
        lake = lake_settings(folder / "bucket", writer_id=name, writer_group=group)
        with open_store(folder / name, lake=lake) as store:
            store.components.rollups.demand.note(["steady", "untidy"], FIRST_MS)
            fill(store, rng, sent)
    with open_lake(folder / "query", folder / "bucket", *"abc") as lake:
        yield lake, lake_settings(folder / "bucket", role="query", retired_writers=tuple("abc"))


def test_panels_give_the_answers_of_the_samples(shared):
    (lake, settings), rng, used, registry = shared, random.Random(1), Counter(), CollectorRegistry()
    tasks = in_tasks(settings, registry, task_samples=500)
    with closing(Engine(EngineSettings(), None, tasks)) as on_ray:
        for number in range(40):
            query, grid = random_panel(rng, ["untidy", "untidy", "copied"], FIRST_MS, LAST_MS)
            answer, rows, _ = ask(lake, query, grid)
            assert_same(answer, ask(lake, query, grid, samples_only=True)[0], f"{query} {grid}")
            used.update(resolution for resolution, count in rows.items() if count)
            if number % 4 == 0:
                assert_same(
                    ask(lake, f"sum({query})", grid, engine=on_ray)[0], ask(lake, f"sum({query})", grid)[0]
                )
        before = metric_value(registry, "ray_tasks_total", outcome="done")
        rows = ask(lake, "sum(rate(steady[10m15s]))", FINE, engine=on_ray)[1]
    assert min(used["1h"], used["5m"]) >= 8
    assert (
        rows["5m"]
        and not rows["raw"]
        and metric_value(registry, "ray_tasks_total", outcome="done") > before + 1
    )


@pytest.mark.parametrize(
    ("query", "grid", "resolution"),
    [
        ("rate(steady[10m15s])", FINE, "5m"),
        ("steady", HOURLY, "1h"),
        ("sum_over_time(copied[1h])", HOURLY, "1h"),
    ],
)
def test_a_healthy_pair_reads_no_samples(shared, query, grid, resolution):
    rows = rows_read(shared[0], query, grid)
    assert rows[resolution] and not rows["raw"]


def test_what_cannot_be_proved_is_priced_as_samples(shared):
    _, rows, expected = ask(shared[0], "sum_over_time(jittery[1h])", HOURLY)
    assert not rows["1h"] + expected["1h"] and expected["raw"] >= rows["raw"] > 0


def test_once_samples_expire_a_pair_answers_from_its_fuller_writer(tmp_path, clock):
    ts_ms, grid = np.arange(FIRST_MS + 1, FIRST_MS + 4 * HOUR_MS, MINUTE_MS), HOURLY
    clock.set(MIDNIGHT_MS + 3 * DAY_MS)
    for name, own_ms in (("a", np.delete(ts_ms, slice(70, 100))), ("b", ts_ms + 7000)):
        lake = lake_settings(tmp_path / "bucket", writer_id=name, writer_group="pair")
        with open_store(tmp_path / name, lake=lake, retention="4d", rollup_retention="30d") as store:
            append_grid(store, [{"__name__": "up"}], own_ms, np.ones((1, len(own_ms))))
            store.flush()
            clock.let_pass(DAY_MS)
            store.maintain()
        clock.jump(-DAY_MS)
    with open_lake(tmp_path / "query", tmp_path / "bucket", "a", "b") as lake:
        (points,) = ask(lake, "count_over_time(up[1h])", grid)[0][0].values()
        assert points[:, 1].tolist() == [60] * 4
        with pytest.raises(ExecutionError, match=r"only hourly rollups are kept.*step of 1h"):
            ask(lake, "up", FINE)


def test_a_query_node_has_its_writers_build_five_minute_rollups_and_adds_their_open_hours(tmp_path):
    def stats():
        times = {"start": FIRST_MS / 1000, "end": LAST_MS / 1000, "step": 600, "stats": "all"}
        data = node.data("/api/v1/query_range", {"query": "sum_over_time(up[10m])", **times})
        return data["result"][0]["values"], data["stats"]["samplesByResolution"]

    samples = [(time_ms, 1.0) for time_ms in range(FIRST_MS + 1, LAST_MS, MINUTE_MS)]
    with Cluster(tmp_path) as cluster:
        writer, node = cluster.writer("a"), cluster.query_node()
        write(writer.url, [({"__name__": "up"}, samples[:200] + samples[201:])])
        writer.flush()
        wait_for(lambda: stats()[1]["5m"] >= 13 * 12)
        write(writer.url, [({"__name__": "up"}, [samples[200]])])
        values, rows = stats()
        price = {"query": "up", "start": FIRST_MS / 1000, "end": LAST_MS / 1000, "step": 600}
        assert node.data("/api/v1/query_range_cost", price)["samplesByResolution"]["5m"] >= 12 * 12
    assert [value for _, value in values] == ["10"] * 14 * 6 and rows["5m"] >= 12 * 12
