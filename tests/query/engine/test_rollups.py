"""Rollups give the answers that the samples give, and are read wherever they can."""

import os
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from promlake.common.errors import ExecutionError
from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS
from promlake.query.engine.engine import Grid
from promlake.query.engine.operators import selectors as stored
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse_selector
from promlake.storage.directory_reader import read_directory
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.query.engine.panels import random_panel
from tests.query.engine.rolled_up import (
    FIRST_MS,
    LAST_MS,
    METRICS,
    ask,
    assert_same,
    build_rollups,
    rows_read,
    untidy_times,
    untidy_values,
)
from tests.query.engine.support import CappedMeter, append_grid, send
from tests.storage.conftest import clock  # noqa: F401
from tests.storage.helpers import MIDNIGHT_MS, listed, open_store, selectors
from tests.support.remote_write import Histogram, Series

SEEDS = [int(seed) for seed in os.environ.get("DIFFERENTIAL_SEEDS", "1").split(",")]


def write_untidy(store, rng):
    """Most of it is rolled up. Late rows are in a file and in the head, and a delete is pending."""
    held_back = []
    for node in range(9):
        ts_ms = untidy_times(rng, node)
        values = untidy_values(rng, len(ts_ms))
        pods = ts_ms.searchsorted(np.sort(rng.integers(FIRST_MS, LAST_MS, 4 * (node > 5))))
        for pod, life in enumerate(np.split(np.arange(len(ts_ms)), pods)):
            labels = [{"__name__": name, "job": f"j{node % 2}", "pod": f"{node}-{pod}"} for name in METRICS]
            hours = (ts_ms[life] - FIRST_MS) // HOUR_MS
            is_late = np.isin(hours, (2, 15)) & (life % 7 == 0) | (hours >= 30)
            held_back.append((labels, ts_ms[life[is_late]], values[:, life[is_late]]))
            if not is_late.all():
                append_grid(store, labels, ts_ms[life[~is_late]], values[:, life[~is_late]])
    build_rollups(store, METRICS)
    for is_due in (lambda ts_ms: ts_ms < MIDNIGHT_MS, lambda ts_ms: ts_ms >= MIDNIGHT_MS):
        store.flush_head()
        for labels, ts_ms, values in held_back:
            if is_due(ts_ms).any():
                append_grid(store, labels, ts_ms[is_due(ts_ms)], values[:, is_due(ts_ms)])
    store.delete_series(
        selectors('{pod=~"[12]-0"}'), MIDNIGHT_MS + 100 * MINUTE_MS, MIDNIGHT_MS + 4 * HOUR_MS
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_rollups_give_the_answers_of_the_samples(tmp_path, seed):
    rng, used = random.Random(seed), Counter()
    with open_store(tmp_path, head_samples=2_000_000) as store:
        write_untidy(store, np.random.default_rng(seed))
        for _ in range(150):
            query, grid = random_panel(rng, METRICS, FIRST_MS, LAST_MS)
            lookback_ms = rng.choice([None, None, 40_000, 17 * MINUTE_MS, 3 * HOUR_MS])
            meter = CappedMeter(1 << 20, strict=False) if rng.random() < 0.2 else Meter()
            answer, rows, _ = ask(store, query, grid, meter=meter, lookback_ms=lookback_ms)
            expected, *_ = ask(store, query, grid, samples_only=True, lookback_ms=lookback_ms)
            assert_same(answer, expected, f"{query} {grid} {lookback_ms}")
            used.update(resolution for resolution, count in rows.items() if count)
    assert min(used["1h"], used["5m"]) > 40


NODES = 20
SCRAPES_MS = np.arange(FIRST_MS, LAST_MS, 15_000)
HOURLY, FINE = (Grid.range(FIRST_MS + 2 * HOUR_MS, LAST_MS, minutes * MINUTE_MS) for minutes in (60, 20))


def write_steady(store):
    """With jitter, across the edges of buckets for the first node."""
    rng = np.random.default_rng(0)
    for node in range(NODES):
        ts_ms = SCRAPES_MS + 700 * node + rng.integers(-50, 50, len(SCRAPES_MS)) + 15_000
        values = rng.random((2, len(ts_ms))).cumsum(axis=1)
        append_grid(
            store, [{"__name__": name, "node": str(node)} for name in METRICS[:2]], ts_ms[:-2], values[:, :-2]
        )


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("steady"), head_samples=2_000_000) as store:
        write_steady(store)
        build_rollups(store, ["energy_total"])
        yield store


@pytest.mark.parametrize(
    ("query", "grid", "resolution"),
    [
        ("energy_total", FINE, "5m"),
        ("rate(energy_total[20m15s])", FINE, "5m"),
        ("irate(energy_total[1m] offset 5m)", FINE, "5m"),
        ("timestamp(util)", HOURLY, "1h"),
        ("increase(energy_total[1h15s])", HOURLY, "1h"),
        ("max_over_time(util[1h15s])", HOURLY, "1h"),
        ("avg_over_time(util[1d] offset 1h)", HOURLY, "1h"),
        ("min_over_time(util[1d:1h])", Grid.instant(LAST_MS - 1234), "1h"),
    ],
)
def test_aligned_queries_read_no_samples_and_are_priced_so(steady, query, grid, resolution):
    rows, expected = rows_read(steady, query, grid), ask(steady, query, grid)[2]
    assert rows[resolution] == pytest.approx(expected[resolution], rel=0.1) and rows[resolution]
    # A subquery's points count as samples.
    assert rows["raw"] == expected["raw"] == (24 * NODES if ":" in query else 0)


def test_a_long_window_reads_samples_only_at_its_edges(steady):
    rows = rows_read(steady, "avg_over_time(util[1d])", Grid.instant(LAST_MS - 100 * MINUTE_MS + 1234))
    assert rows["1h"] >= 23 * NODES and rows["raw"] == pytest.approx(240 * NODES, abs=2 * NODES)


def test_only_the_cells_that_rollups_cannot_prove_are_read_from_samples(steady):
    """The first node's jitter can put a third sample into the tail."""
    rows = rows_read(steady, "rate(energy_total[1h30s])", HOURLY)
    assert rows["1h"] and 0 < rows["raw"] < len(SCRAPES_MS)


@pytest.mark.parametrize(
    ("query", "grid"),
    [
        ("rate(energy_total[1h2m])", HOURLY),
        ("stddev_over_time(energy_total[1h])", HOURLY),
        ("energy_total", Grid.range(FIRST_MS, LAST_MS, 7 * MINUTE_MS)),
    ],
)
def test_what_rollups_cannot_answer_does_not_read_them(steady, query, grid):
    rows = rows_read(steady, query, grid)
    assert rows["raw"] and not rows["1h"] + rows["5m"]


def test_only_long_ranges_at_short_steps_ask_for_five_minute_rollups(steady):
    for grid in (HOURLY, Grid.range(LAST_MS - 6 * HOUR_MS, LAST_MS, 5 * MINUTE_MS)):
        ask(steady, "util", grid)
    for expected in (False, True):
        steady.build_rollups()
        assert bool(ask(steady, "util", FINE)[1]["5m"]) == expected


def test_a_long_range_streams_through_little_memory(steady):
    query = "sum(rate(energy_total[20m15s]))"
    assert rows_read(steady, query, FINE, meter=CappedMeter(400_000))["5m"] * 8 * 9 > 400_000


def send_histograms(store, *metrics):
    times_ms = range(FIRST_MS, FIRST_MS + 6 * HOUR_MS, 20 * MINUTE_MS)
    samples = [(time_ms, Histogram(1, 1.0, positive={0: 1})) for time_ms in times_ms]
    send(store, [Series({"__name__": metric}, samples) for metric in metrics])


def test_native_histograms_keep_only_their_own_series_from_rollups(tmp_path):
    ts_ms, grid = SCRAPES_MS[:1440] + 1, Grid.range(FIRST_MS, FIRST_MS + 6 * HOUR_MS, HOUR_MS)
    with open_store(tmp_path) as store:
        send_histograms(store, "a", "z")
        append_grid(store, [{"__name__": "m"}, {"__name__": "z", "kind": "float"}], ts_ms, np.ones((2, 1440)))
        store.flush()
        assert rows_read(store, "count_over_time(m[1h])", grid)["1h"]
        assert not rows_read(store, "count_over_time(z[1h])", grid)["1h"]


def test_samples_are_read_only_of_the_series_that_are_alive(tmp_path, monkeypatch):
    """With churn, a long range has many more series than any hour."""
    hours, pods, asked = 8, 100, []
    with open_store(tmp_path) as store:
        for hour in range(hours):
            labels = [{"__name__": "util", "pod": f"{hour}-{pod}"} for pod in range(pods)]
            append_grid(store, labels, SCRAPES_MS[240 * hour :][:240] + 1, np.ones((pods, 240)))
        store.flush()
        monkeypatch.setattr(stored, "efficient_span_ms", lambda *arguments: HOUR_MS)
        grid = Grid.range(FIRST_MS, FIRST_MS + hours * HOUR_MS, 7 * MINUTE_MS)
        rows_read(store, "count(util)", grid)
        read = stored.read_samples
        monkeypatch.setattr(
            stored, "read_samples", lambda *given: asked.append(len(given[2])) or read(*given)
        )
        ask(store, "count(util)", grid)
    assert len(asked) >= hours and max(asked) <= 3 * pods


def test_sums_that_cancel_or_overflow(tmp_path):
    ts_ms = FIRST_MS + 1 + 20 * MINUTE_MS * np.arange(12)
    values = [[1e100, 1, 1, 1, -1e100, *[1] * 7], [-1e308, 0, 0, 1e308, 1e308, *[1] * 7]]
    with open_store(tmp_path) as store:
        append_grid(store, [{"__name__": "odd", "node": node} for node in "ab"], ts_ms, np.array(values))
        store.flush()
        for function in ("sum_over_time", "avg_over_time"):
            assert rows_read(store, f"{function}(odd[4h])", Grid.instant(FIRST_MS + 4 * HOUR_MS))["1h"]


def test_a_damaged_rollup_is_answered_from_the_samples(tmp_path):
    with open_store(tmp_path) as store:
        append_grid(store, [{"__name__": "util"}], SCRAPES_MS[:2000] + 1, np.arange(2000)[None])
        store.flush()
        path = sorted(tmp_path.glob("rollups/date=*/*.parquet"))[1]
        path.write_bytes(path.read_bytes()[::-1])
        rows = rows_read(store, "avg_over_time(util[1h])", HOURLY)
    assert rows["1h"] and rows["raw"]


class TestAfterTheSamplesExpire:
    """Those of `util` are gone until an hour after midnight."""

    ANSWERED = ("util", "rate(util[1h15s])", "avg_over_time(util[2h])", '{node="3"} > 0 or util')
    END_MS = MIDNIGHT_MS + 4 * HOUR_MS

    @pytest.fixture
    def expired(self, tmp_path, clock):  # noqa: F811
        clock.set(self.END_MS + HOUR_MS)
        ts_ms = SCRAPES_MS[SCRAPES_MS < self.END_MS]
        with open_store(tmp_path) as store:
            for name, node in (("util", 1), ("util", 2), ("energy_total", 3)):
                values = np.arange(len(ts_ms))[None] * node
                append_grid(store, [{"__name__": name, "node": str(node)}], ts_ms + 1000 * node, values)
            send_histograms(store, "latency")
            store.flush()
            self.before = [ask(store, query, HOURLY, samples_only=True)[0] for query in self.ANSWERED]
        overrides = [{"selector": '{__name__=~"util|latency"}', "retention": "2d"}]
        settings = StoreSettings(retention="9d", retention_overrides=overrides, rollup_retention="30d")
        with Store(tmp_path, settings, parse_selector=parse_selector, background=False) as store:
            now_ms = MIDNIGHT_MS + 2 * DAY_MS + HOUR_MS + MINUTE_MS
            clock.let_pass(now_ms - store.components.state.clocks.retention_now_ms())
            store.maintain()
            yield store

    def test_hourly_queries_go_on_working_and_deletes_reach_them(self, expired):
        for query, before in zip(self.ANSWERED, self.before, strict=True):
            assert_same(ask(expired, query, HOURLY)[0], before, query)
        assert len(listed(expired, "util", FIRST_MS, FIRST_MS + HOUR_MS)) == 2
        assert ask(expired, "energy_total", FINE)[0][0]
        assert ask(expired, "util", Grid.range(MIDNIGHT_MS + 2 * HOUR_MS, LAST_MS, MINUTE_MS))[0][0]
        expired.delete_series(selectors('{node="1"}'), FIRST_MS, MIDNIGHT_MS - 1)
        for _ in ("pending", "applied"):
            (points,) = ask(expired, 'count_over_time(util{node="1"}[1h])', HOURLY)[0][0].values()
            assert points[0, 0] == MIDNIGHT_MS + HOUR_MS
            expired.clean_tombstones()

    def test_other_reads_are_refused_with_a_way_out(self, expired):
        for query, grid, remedy in [
            ("sum(util)", FINE, "Use a step of 1h"),
            ("rate(util[61m])", HOURLY, "Use a window of 1h and a step of 1h"),
            ("stddev_over_time(util[1h])", HOURLY, r"cannot answer stddev_over_time\(\)"),
            ("util[2d]", Grid.instant(LAST_MS), "cannot list samples"),
            ("util", Grid.instant(MIDNIGHT_MS - 10 * MINUTE_MS), "whole hours"),
            ("rate(latency[1h])", HOURLY, "native histograms of latency"),
        ]:
            with pytest.raises(ExecutionError, match=f"nly hourly rollups are kept.*{remedy}"):
                ask(expired, query, grid)
        with expired.reader() as reader, pytest.raises(ExecutionError, match="19:00:00Z to 2026-03-02T01"):
            reader.select(selectors("util"), FIRST_MS, LAST_MS).read(0, 2, FIRST_MS, LAST_MS)


def test_a_reader_beside_the_server_outlasts_the_rollups_that_it_meant_to_read(tmp_path):
    labels, ts_ms, query = [{"__name__": "util"}], SCRAPES_MS[::20] + 1, "count_over_time(util[1h])"
    with open_store(tmp_path) as store:
        append_grid(store, labels, ts_ms, np.ones((1, len(ts_ms))))
        build_rollups(store, [])
        expected = ask(store, query, HOURLY)[0]
        beside = read_directory(tmp_path)
        beside.select([], FIRST_MS, LAST_MS)
        append_grid(store, [{"__name__": "other"}], ts_ms, np.ones((1, len(ts_ms))))
        build_rollups(store, [])
    assert_same(ask(SimpleNamespace(reader=lambda: beside), query, HOURLY)[0], expected)
