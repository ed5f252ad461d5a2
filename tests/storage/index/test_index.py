"""Lookups against plain Python over random label sets."""

import random
import re

import numpy as np
import pytest

from promlake.common.errors import BadInputError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.matchers import Matcher, MatchOp
from promlake.storage.head import generation
from promlake.storage.index import segment, series_files
from promlake.storage.read import stored_reader
from tests.storage.helpers import MIDNIGHT_MS, keyed, listed, open_store, read, selectors, series, write

ALWAYS = (MIN_TIME_MS, MAX_TIME_MS)
NAMES = ["__name__", "a", "A", "le", "é.b"]
VALUES = ["1", "1.5", "1x5", "10", "a|b", "a", "b", "\n", "日本", "\\", "(a)"]
PATTERNS = [
    "",
    ".*",
    ".+",
    "a|b",
    r"a\|b",
    r"(1\.5|10)",
    "1.5",
    "(?:a|)",
    "1.*",
    r"\\",
    r"\(a\)",
    "(a)|(b)",
    "(?i)A",
    ".",
]


def random_matcher(rng):
    op = rng.choice(list(MatchOp))
    values = ["", *VALUES] if op in (MatchOp.EQUAL, MatchOp.NOT_EQUAL) else PATTERNS
    return Matcher(rng.choice([*NAMES, "unknown"]), op, rng.choice(values))


def matches(matcher, labels):
    value = dict(labels).get(matcher.name, "")
    is_literal = matcher.op in (MatchOp.EQUAL, MatchOp.NOT_EQUAL)
    found = (
        value == matcher.value if is_literal else re.fullmatch(matcher.value, value, re.DOTALL) is not None
    )
    return found != matcher.is_negated


@pytest.mark.parametrize("seed", range(3))
def test_lookups_agree_with_plain_python(tmp_path, monkeypatch, seed):
    for module in (segment, generation):
        monkeypatch.setattr(module, "TARGET_SERIES", 64)
    rng, everything = random.Random(seed), set()
    with open_store(tmp_path) as store:
        for _ in range(12):
            added = [
                frozenset(
                    (name, rng.choice(VALUES)) for name in NAMES if name == "__name__" or rng.random() < 0.6
                )
                for _ in range(rng.choice([3, 20, 150]))
            ]
            write(store, [(labels, MIDNIGHT_MS + rng.choice([-1, 0]), 1.0) for labels in added])
            everything.update(added)
            if rng.random() < 0.5:
                store.flush_head()
            for _ in range(15):
                union = [
                    [random_matcher(rng) for _ in range(rng.randrange(1, 4))]
                    for _ in range(rng.choice([1, 1, 2]))
                ]
                expected = {s for s in everything if any(all(matches(m, s) for m in one) for one in union)}
                name, limit = rng.choice(NAMES), rng.randrange(1, 40)
                with store.reader() as view:
                    found = [frozenset(s.items()) for s in view.select(union, *ALWAYS).labels.to_dicts()]
                    assert (
                        len(found) == len(expected) == view.count_series(union, *ALWAYS)
                        and set(found) == expected
                    )
                    some = {
                        frozenset(s.items()) for s in view.select(union, *ALWAYS, limit).labels.to_dicts()
                    }
                    assert some <= expected and len(some) == min(limit, len(expected))
                    assert view.label_names(union, *ALWAYS) == sorted(
                        {name for s in expected for name, _ in s}
                    )
                    values = sorted({dict(s)[name] for s in expected if name in dict(s)})
                    # None of the segments count as small, one does, and all do.
                    for small_bytes in (0, 12_000, 1 << 20):
                        monkeypatch.setattr(
                            "promlake.storage.read.stored_reader.SMALL_TEXT_BYTES", small_bytes
                        )
                        assert view.label_values(name, union, *ALWAYS).to_pylist() == values


@pytest.mark.parametrize("pattern", ["(", "a)(b", "a**", r"(a)\1", "(?=a)"])
def test_invalid_pattern_is_refused(pattern):
    with pytest.raises(BadInputError, match="error parsing regexp"):
        Matcher("a", MatchOp.REGEX, pattern)


def test_series_that_each_have_their_own_label_take_linear_space(tmp_path):
    samples = [(series("m", **{f"l{i}": "x"}), MIDNIGHT_MS, 1.0) for i in range(5000)]
    with open_store(tmp_path) as store:
        write(store, samples)
        store.flush()
        assert listed(store, '{l4321="x"}') == {series("m", l4321="x")}
    assert sum(path.stat().st_size for path in tmp_path.glob("index/*/*")) < 150 * len(samples)


def test_lookups_honour_time_to_the_hour(tmp_path):
    pods = [series("up", pod=hour) for hour in range(4)]
    with open_store(tmp_path) as store:
        write(store, [(pod, MIDNIGHT_MS + (hour - 2) * HOUR_MS + 5, 1.0) for hour, pod in enumerate(pods)])
        for step in (lambda: None, store.flush_head, store.flush):
            step()
            with store.reader() as view:
                assert view.label_values("pod", [], MIDNIGHT_MS - 1, MIDNIGHT_MS).to_pylist() == ["1", "2"]
                assert view.label_names([], MIDNIGHT_MS + 2 * HOUR_MS, MAX_TIME_MS) == []


def test_a_series_that_returns_with_another_id_is_one_series(tmp_path, clock):
    returning, steady = series("m", pod="returning"), series("m", pod="steady")
    samples = []
    with open_store(tmp_path) as store:
        for day in range(3):
            for labels, hour in ((returning, 1), (steady, 5), (returning, 9), (steady, 13)):
                samples.append((labels, MIDNIGHT_MS + day * DAY_MS + hour * HOUR_MS, float(hour)))
                write(store, samples[-1:])
                store.flush_head()
                assert store.active_series == 1
        with store.reader() as view:
            selection = view.select([], *ALWAYS)
            assert len(selection) == 2 < len(selection.keys)
        assert read(store, block_samples=1) == keyed(samples)


def test_counting_many_series_over_days_is_close(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_reader, "COUNTED_EXACTLY", 2000)
    with open_store(tmp_path) as store:
        for day in range(3):
            pods = range(day * 2000, day * 2000 + 6000)
            write(store, [(series("m", pod=pod), MIDNIGHT_MS + day * DAY_MS, 1.0) for pod in pods])
        with store.reader() as view:
            assert view.count_series([], *ALWAYS) == pytest.approx(10_000, rel=0.08)
            assert 100 < view.count_series([], *ALWAYS, stop_after=100) <= 6000


def test_estimate_is_close_under_heavy_churn(tmp_path):
    """Pods that live five minutes, beside steady series, over sealed, recent and logged rows."""
    with open_store(tmp_path, head_samples=1_000_000) as store:
        for period in range(30):
            times_ms = [MIDNIGHT_MS + (period * 20 + scrape) * 15_000 for scrape in range(20)]
            labels = [series("pod", pod=f"{period}-{i}") for i in range(40)]
            write(store, [(one, ts_ms, 1.0) for one in labels for ts_ms in times_ms])
            {11: store.flush, 20: store.flush_head}.get(period, lambda: None)()
        for span_ms in (ALWAYS, (MIDNIGHT_MS + HOUR_MS // 2, MIDNIGHT_MS + 2 * HOUR_MS)):
            with store.reader() as view:
                estimate = view.select(selectors("pod"), *span_ms).estimate_samples(*span_ms)
            assert estimate == pytest.approx(len(read(store, "pod", *span_ms, block_samples=10**6)), rel=0.15)


def test_cardinality(tmp_path):
    with open_store(tmp_path) as store:
        write(store, [(series("old", node="gone"), MIDNIGHT_MS, 1.0)])
        for metric, nodes in (("a", 3), ("bb", 2)):
            write(store, [(series(metric, node=node), MIDNIGHT_MS + HOUR_MS, 1.0) for node in range(nodes)])
            store.flush_head()
        with store.reader() as view:
            found = view.cardinality(MIDNIGHT_MS + HOUR_MS, MAX_TIME_MS)
            assert view.cardinality(0, 1).series == 0
    assert (found.series, found.label_pairs) == (5, 5)
    assert found.metrics.to_pydict() == {"metric": ["a", "bb"], "series": [3, 2]}
    assert found.labels.to_pydict() == {
        "name": ["__name__", "node"],
        "values": [2, 3],
        "bytes": [7, 5],
        "series": [5, 5],
    }
    assert np.sum(found.pairs["series"].to_pylist()) == 10


def test_old_samples_do_not_load_their_days_index_again_for_each_request(tmp_path, monkeypatch):
    old = [series("up", node=node) for node in range(5000)]
    with open_store(tmp_path, index_cache_size=0) as store:
        write(store, [(each, MIDNIGHT_MS, 1) for each in old])
        write(store, [(series("live"), MIDNIGHT_MS + 9 * HOUR_MS, 1)])
        store.flush()
        assert store.active_series == 1
        loads, read_index = [], series_files.read_index
        monkeypatch.setattr(series_files, "read_index", lambda *args: loads.append(1) or read_index(*args))
        for each in old[:10]:
            write(store, [(each, MIDNIGHT_MS + 1, 1)])
        assert len(loads) == 1


def test_series_stay_in_memory_while_their_senders_catch_up(tmp_path):
    now_ms = MIDNIGHT_MS + 9 * HOUR_MS
    behind = [series("up", node=node) for node in range(50)]
    with open_store(tmp_path) as store:
        write(store, [(series("ended"), now_ms - HOUR_MS, 1), (series("ALERTS"), now_ms, 1)])
        write(store, [(each, now_ms - 3 * HOUR_MS, 1) for each in behind])
        store.flush()
        assert store.active_series == 1 + len(behind)
        write(store, [(series("live", node=node), now_ms, 1) for node in range(1000)])
        store.flush()
        assert store.active_series == 1 + 1000
