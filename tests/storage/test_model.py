"""Random histories against a dictionary, read back through storage, PromQL, SQL and the raw glob."""

import math
import random

import pytest

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.model.rollups import FIVE_MINUTES_MS
from promlake.query import connect
from promlake.storage.maintenance.check import check
from tests.storage.helpers import (
    MIDNIGHT_MS,
    STALE,
    keyed,
    listed,
    open_store,
    read,
    read_glob,
    read_promql,
    read_sql,
    selectors,
    series,
    without_stale,
    write,
)
from tests.storage.stored_rollups import assert_valid_rollups_agree, public_rollups, summary

SERIES = [series(f"m{i % 4}", node=f"n{i // 4}", **({"pod": f"pöd'{i}"} if i % 3 else {})) for i in range(24)]
FIRST_MS, LAST_MS = MIDNIGHT_MS - 2 * HOUR_MS, MIDNIGHT_MS + 2 * HOUR_MS
VALUES = [STALE, math.nan, -0.0, math.inf, 5e-324]


class Model:
    def __init__(self):
        self.samples = {}
        self.deletes = []  # Those that are not yet in the files.

    def write(self, samples):
        """Return how many are refused."""
        for key, value in keyed(samples).items():
            if not self.is_deleted(key):
                self.samples.setdefault(key, value)
        return sum(self.is_deleted(sample) for sample in samples)

    def delete(self, pair, start_ms, end_ms):
        self.deletes.append((pair, start_ms, end_ms))
        self.samples = {key: value for key, value in self.samples.items() if not self.is_deleted(key)}

    def is_deleted(self, key):
        return any(pair in key[0] and start <= key[1] <= end for pair, start, end in self.deletes)


def random_samples(rng, now_ms):
    def time_ms():
        is_late = rng.random() < 0.15
        return (rng.randrange(FIRST_MS, now_ms + 1) if is_late else now_ms) // MINUTE_MS * MINUTE_MS

    return [
        (rng.choice(SERIES), time_ms(), rng.choice(VALUES) if rng.random() < 0.1 else rng.random())
        for _ in range(rng.randrange(1, 60))
    ]


def random_range(rng):
    return sorted(rng.randrange(FIRST_MS, LAST_MS) // MINUTE_MS * MINUTE_MS for _ in range(2))


def random_pair(rng):
    name, value = rng.choice(sorted(rng.choice(SERIES)))
    return (name, value), f'{{{name}="{value}"}}'


def assert_agrees(store, model, rng):
    assert read(store) == model.samples
    (pair, selector), (start_ms, end_ms) = random_pair(rng), random_range(rng)
    matching = {key: value for key, value in model.samples.items() if pair in key[0]}
    assert read(store, selector, start_ms, end_ms) == {
        k: v for k, v in matching.items() if start_ms <= k[1] <= end_ms
    }
    hours = range(start_ms // HOUR_MS, end_ms // HOUR_MS + 1)
    expected = {labels for labels, ts_ms in matching if ts_ms // HOUR_MS in hours}
    assert listed(store, selector, start_ms, end_ms) == expected
    with store.reader() as reader:
        assert reader.count_series(selectors(selector), start_ms, end_ms) == len(expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_history(tmp_path, tiny_files, clock, seed):
    rng, model, sent = random.Random(seed), Model(), []
    settings = {"head_samples": 100_000, "active_series_window": "5m", "index_cache_size": seed % 2 << 20}
    store = open_store(tmp_path, **settings)
    store.components.rollups.demand.note(["m1"], FIRST_MS)
    sql = connect(tmp_path)
    for step, now_ms in enumerate(range(FIRST_MS, LAST_MS, 2 * MINUTE_MS)):
        sent.append(rng.choice(sent) if sent and rng.random() < 0.15 else random_samples(rng, now_ms))
        assert sum(refusal.points for refusal in write(store, sent[-1]).refusals) == model.write(sent[-1])
        action = rng.choices(["none", "head", "maintain", "flush", "delete", "restart"], [8, 10, 3, 1, 1, 2])[
            0
        ]
        if action == "head":
            store.flush_head()
            if step % 4 == 0 and not model.deletes:
                assert_valid_rollups_agree(tmp_path, model.samples)
                assert_valid_rollups_agree(tmp_path, model.samples, FIVE_MINUTES_MS, "m1")
        elif action == "maintain":
            clock.let_pass(rng.choice([0, 2 * MINUTE_MS]))
            store.maintain()
            model.deletes.clear()
        elif action == "flush":
            store.flush()
            model.deletes.clear()
            assert read_glob(tmp_path) == model.samples
            assert public_rollups(tmp_path) == summary(model.samples)
        elif action == "delete":
            (pair, selector), span_ms = random_pair(rng), random_range(rng)
            store.delete_series(selectors(selector), *span_ms)
            model.delete(pair, *span_ms)
        elif action == "restart":
            store.close()
            store = open_store(tmp_path, **settings)
        assert_agrees(store, model, rng)
        if action == "delete" or step % 12 == 0:
            assert read_promql(store, LAST_MS) == without_stale(model.samples)
            assert read_sql(sql) == without_stale(model.samples)
            published = read_glob(tmp_path)
            assert all(
                model.is_deleted(key) or model.samples[key] == value for key, value in published.items()
            )
    store.flush()
    store.build_rollups()
    assert read_glob(tmp_path) == model.samples
    assert public_rollups(tmp_path) == summary(model.samples)
    store.close()
    assert check(tmp_path).problems == check(tmp_path).quarantined == []
