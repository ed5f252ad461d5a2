import weakref

import numpy as np
import pytest

from promlake.common import work
from promlake.common.units import DAY_MS
from promlake.model.matchers import Matcher, MatchOp
from promlake.model.tables import Table
from promlake.storage.head import head as head_module
from promlake.storage.head.generation import Generation
from promlake.storage.head.head import Head
from promlake.storage.wal.records import PointsRecord
from tests.storage.helpers import MIDNIGHT_MS, open_store, series, write


def test_ids_that_share_a_bucket_are_told_apart_by_every_high_bit():
    chance = np.random.default_rng(5)
    series = np.array([0, 2**53 - 1, *(7 + (1 << bit) for bit in range(3, 53))])
    ids, ts_ms = chance.choice(series, 3000), np.arange(3000)
    head = Head(10)
    for some in np.split(ts_ms, 3):
        head.append(PointsRecord(Table.SAMPLES, ids[some], some, some / 2, some[0], some[-1]))
    view = head.view
    assert np.array_equal(view.ids()[1:], ids)
    odd = np.arange(1, 3001, 2, dtype=np.int32)
    for rows, is_held in ((view, ts_ms >= 0), (view.take(odd, view.ids()[odd]), ts_ms % 2 == 0)):
        piece = rows.read(series, series, 0, 3000)
        for one, start, end in zip(series, piece.starts, piece.ends, strict=True):
            assert np.array_equal(piece.ts_ms[start:end], ts_ms[is_held & (ids == one)])
    assert view.activity(np.array([7, 0]), 0, 1, first_only=True).astype(bool).tolist() == [False, True]


def test_times_of_any_spread_are_kept_exactly_and_wide_rows_count_twice():
    chance = np.random.default_rng(6)
    series, count = np.array([3, 3 + 2**21, 2**53 - 1]), 20_000
    ids, ts_ms = chance.choice(series, count), chance.integers(-(2**61), 2**61, count)
    ts_ms[::2] = chance.integers(-DAY_MS, DAY_MS, count // 2)
    generation, views = Generation(1, 10 * count), []
    for some in np.split(np.arange(count), 4):
        span_ms = ts_ms[some].min(), ts_ms[some].max()
        generation.add_points(PointsRecord(Table.SAMPLES, ids[some], ts_ms[some], some / 2, *span_ms))
        views.append(generation.view().heads[Table.SAMPLES])
    wide_rows = generation.heads[Table.SAMPLES].wide_rows
    assert count / 4 < wide_rows < count and generation.fullness == (count + wide_rows) / (10 * count)
    for view in views:
        piece = view.read(series, series, -(2**61), 2**61)
        for one, start, end in zip(series, piece.starts, piece.ends, strict=True):
            rows = np.flatnonzero(ids[: view.size] == one)
            assert np.array_equal(piece.ts_ms[start:end], ts_ms[rows])
            assert np.array_equal(piece.cells[start:end].view(np.float64), rows / 2)
        assert np.array_equal(view.ids()[1:], ids[: view.size])
    assert np.array_equal(view.rows_by_day()[-1] - 1, np.flatnonzero(ts_ms // DAY_MS == -1))


def test_a_live_fleet_whose_ids_come_from_a_hundred_starts_has_no_wide_rows():
    ids, head = np.random.default_rng(7).integers(0, 2**47, 100), Head(10)
    for ts_ms in range(1_800_000_000_000, 1_800_003_600_000, 60_000):
        head.append(PointsRecord(Table.SAMPLES, ids, np.full(100, ts_ms), np.zeros(100), ts_ms, ts_ms))
    assert head.wide_rows == 0


def test_flushed_heads_that_reads_still_hold_borrow_from_the_sample_cache(tmp_path):
    def cache_bytes():
        store.shed_memory()
        return store.components.caches.budget.limit_bytes

    with open_store(tmp_path, head_samples=1000, sample_cache_size=40_000) as store:
        readers, sizes = [], []
        for turn in range(4):
            write(store, [(series("m"), MIDNIGHT_MS + 1000 * turn + i, i) for i in range(1000)])
            readers.append(store.reader())
            store.flush_head()
            sizes.append(cache_bytes())
        assert sizes == [40_000, 25_000, 10_000, 10_000]
        while readers:
            readers.pop().close()
        assert cache_bytes() == 40_000


@pytest.mark.parametrize("steps", ["", "finish", "finish select", "finish select finish"])
def test_a_slow_read_frees_a_flushed_head_and_still_sees_just_what_it_saw(tmp_path, monkeypatch, steps):
    def select(metric):
        return reader.select([[Matcher("__name__", MatchOp.EQUAL, metric)]], 0, MIDNIGHT_MS + 9)

    monkeypatch.setattr(head_module, "_EMPTY_HEAD_ROWS", 0)
    with open_store(tmp_path) as store:
        write(store, [(series(metric), MIDNIGHT_MS + at, at) for at in (2, -1, 1) for metric in "ab"])
        held = weakref.ref(store.components.writer.heads()[0][1].rows)
        with store.reader() as reader:
            selections = [select("a")]
            for step in steps.split():
                reader.finish_selecting() if step == "finish" else selections.append(select("b"))
            write(store, [(series(metric), MIDNIGHT_MS + 3, 3) for metric in "ab"])
            write(store, [(series("other", n=n), MIDNIGHT_MS, n) for n in range(100)])
            store.shed_memory()
            store.flush_head()
            assert held() is not None
            store.shed_memory()
            for selection in selections:
                assert selection.read(0, 1, 0, MIDNIGHT_MS + 9).values.tolist() == [-1, 1, 2]
            assert (held() is None) == steps.endswith("finish")
            if held() is None:
                with pytest.raises(work.ViewLost):
                    select("other")
