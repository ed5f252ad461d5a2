"""Queries read and verify only the pieces of an index that they need, and stay out of the way of writes."""

import random
import shutil
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from promlake.common.errors import RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.labels import PackedLabels
from promlake.storage.catalog import reconcile
from promlake.storage.index import mapped_segment, series_files
from promlake.storage.index.segment import Segment
from promlake.storage.maintenance.check import check
from promlake.storage.maintenance.scrub import Scrubber
from tests.storage.helpers import MIDNIGHT_MS, listed, open_store, selectors, series, write

SERIES = [
    series(f"m{n % 20}", node=n // 200, uid=f"{n * 2654435761:040x}", sometimes=n % 300 if n % 3 else "")
    for n in range(20_000)
]
SERIES = [frozenset(pair for pair in labels if pair[1]) for labels in SERIES]
ONE_NODE = 'm3{node="17"}'
OF_NODE = {labels for labels in SERIES if labels >= series("m3", node=17)}
DAYS = 3
TODAY_MS = MIDNIGHT_MS + DAYS * DAY_MS


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with open_store(directory := tmp_path_factory.mktemp("stored")) as store:
        for day in range(DAYS):
            write(store, [(labels, MIDNIGHT_MS + day * DAY_MS, 1.0) for labels in SERIES])
        write(store, [(series("live"), TODAY_MS + 9 * HOUR_MS, 1.0)])
        store.flush()
    return directory


@pytest.fixture
def history(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "history")


@pytest.fixture
def verified(monkeypatch):
    """The size of each piece of an index that is checksummed."""
    sizes = []

    def counting(data, *start):
        sizes.append(len(data))
        return zlib.crc32(data, *start)

    for module in (mapped_segment, series_files):
        monkeypatch.setattr(module, "crc32", counting)
    return sizes


def indexes(directory):
    return sorted(directory.glob("index/*/*.index"))[:DAYS]


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_one_node_verifies_a_small_part_and_the_next_little_more(history, verified):
    for path in sorted(history.glob("series/*/*"))[:DAYS]:
        flip(path, 100)
    with open_store(history) as store:
        assert listed(store, ONE_NODE) == OF_NODE
        assert sum(verified) < sum(path.stat().st_size for path in indexes(history)) / 6
        verified.clear()
        with store.reader() as reader:
            assert len(reader.select(selectors('m3{node="18"}'), MIN_TIME_MS, MAX_TIME_MS)) == 10
        assert not verified
        store.maintain()
    assert not check(history).quarantined  # Nothing has read the public files.


@pytest.mark.parametrize("small_block_rows", [0, 8192])
def test_damage_anywhere_changes_no_answer(history, monkeypatch, small_block_rows):
    monkeypatch.setattr(mapped_segment, "_SMALL_BLOCK_ROWS", small_block_rows)
    path, rng = indexes(history)[0], random.Random(small_block_rows)
    content, uid = path.read_bytes(), dict(min(OF_NODE, key=sorted))["uid"].encode()
    needed = [20, content.index(uid), len(content) - 1]
    for position in [*needed, *rng.sample(range(len(content)), 4)]:
        path.write_bytes(content)
        flip(path, position)
        with open_store(history) as store:
            assert listed(store, ONE_NODE, MIDNIGHT_MS, MIDNIGHT_MS) == OF_NODE
            store.maintain()
        assert path.read_bytes() == content or position not in needed


def test_a_repair_by_another_query_does_not_vouch_for_the_damaged_labels(history, monkeypatch):
    path, segments, labels_of = indexes(history)[0], [], Segment.labels
    flip(path, path.read_bytes().index(dict(min(OF_NODE, key=sorted))["uid"].encode()))

    def pack_just_before_a_repair(*arguments):
        segments[-1].values("uid")
        return PackedLabels(*arguments)

    monkeypatch.setattr(Segment, "labels", lambda self, rows: segments.append(self) or labels_of(self, rows))
    monkeypatch.setattr("promlake.storage.index.segment.PackedLabels", pack_just_before_a_repair)
    with open_store(history) as store:
        assert listed(store, ONE_NODE, MIDNIGHT_MS, MIDNIGHT_MS) == OF_NODE


def test_losing_the_public_file_too_never_looks_whole(history):
    path = indexes(history)[0]
    flip(path, path.read_bytes().index(dict(min(OF_NODE, key=sorted))["uid"].encode()))
    min(history.glob("series/*/*")).unlink()
    with open_store(history) as store:
        with pytest.raises(RetryLaterError, match="index is damaged"):
            listed(store, ONE_NODE, MIDNIGHT_MS, MIDNIGHT_MS)
        with store.reader() as reader:
            assert not len(reader.select(selectors(ONE_NODE), MIDNIGHT_MS, MIDNIGHT_MS)) and reader.warnings


def test_an_index_of_format_1_is_read_whole_until_it_is_upgraded(history, verified):
    contents = {path: path.read_bytes() for path in indexes(history)}
    for path, content in contents.items():
        path.write_bytes(content[: series_files.read_chunk_checksums(path)[0]])
    with open_store(history) as store:
        assert listed(store, ONE_NODE) == OF_NODE
        assert sum(verified) > 0.99 * sum(map(len, contents.values()))
        store.maintain()
        assert listed(store, ONE_NODE) == OF_NODE
    assert {path: path.read_bytes() for path in contents} == contents and not check(history).quarantined


def test_hours_that_change_reach_the_next_query(history):
    late_ms = MIDNIGHT_MS + 5 * HOUR_MS
    with open_store(history, index_cache_size=2**21) as store:
        assert listed(store, "m3", late_ms, late_ms) == set()
        write(store, [(SERIES[3], late_ms, 1.0)])
        store.flush_head()
        store.components.index.cache.discard(indexes(history)[0].stem)
        assert listed(store, "m3", late_ms, late_ms) == {SERIES[3]}


def test_a_long_query_does_not_evict_what_writes_need(history, verified):
    with open_store(history, index_cache_size=0) as store:
        write(store, [(series("late", n=0), TODAY_MS - 1, 1.0)])
        with store.reader() as reader:
            assert len(reader.label_values("uid", [], MIN_TIME_MS, MAX_TIME_MS)) == len(SERIES)
        verified.clear()
        write(store, [(series("late", n=1), TODAY_MS - 1, 1.0)])
        assert not verified


def test_a_write_and_a_flush_finish_while_a_query_waits_for_the_same_index(history, monkeypatch):
    is_loading, may_go_on, read_hours = threading.Event(), threading.Event(), series_files.read_hours

    def read_slowly(path):
        hours = read_hours(path)
        if not is_loading.is_set():
            is_loading.set()
            assert may_go_on.wait(60)
        return hours

    late_ms = MIDNIGHT_MS + 5 * HOUR_MS
    with open_store(history) as store, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(series_files, "read_hours", read_slowly)
        query = pool.submit(listed, store, ONE_NODE, MIDNIGHT_MS, MIDNIGHT_MS)
        assert is_loading.wait(60)
        write(store, [(SERIES[3], late_ms, 1.0)])
        store.flush_head()
        assert not query.done()
        may_go_on.set()
        assert query.result() == OF_NODE
        store.components.index.cache.discard(indexes(history)[0].stem)
        assert listed(store, "m3", late_ms, late_ms) == {SERIES[3]}  # Not the hours that the query read.


def test_a_flush_finishes_while_a_query_waits_for_a_manifest(history, monkeypatch):
    def flush_meanwhile(*arguments, **options):
        monkeypatch.undo()
        write(store, [(series("live"), TODAY_MS + 10 * HOUR_MS, 1.0)])
        pool.submit(store.flush_head).result(60)
        flushed.append(True)
        return reconcile.reconcile(*arguments, **options)

    flushed = []
    with ThreadPoolExecutor(1) as pool, open_store(history) as store:
        monkeypatch.setattr(reconcile, "reconcile", flush_meanwhile)
        assert listed(store, ONE_NODE, MIDNIGHT_MS + DAY_MS, MIDNIGHT_MS + DAY_MS) == OF_NODE and flushed


def test_a_start_opens_recent_days_ahead_of_queries(history, monkeypatch):
    with open_store(history) as store:
        list(store.components.index.open_recent())
        monkeypatch.delattr(series_files, "read_hours")
        assert listed(store, ONE_NODE, MIDNIGHT_MS, TODAY_MS - 1) == OF_NODE


def test_the_scrubber_repairs_what_no_query_reads(history, clock):
    paths = [indexes(history)[0], sorted(history.glob("series/*/*"))[1]]
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents, strict=True):
        flip(path, len(content) // 2)
    with open_store(history) as store:
        scrubber = Scrubber(store.components.catalog, store.components.index)
        for _ in range(30):
            clock.let_pass(HOUR_MS)
            scrubber.step()
    assert [path.read_bytes() for path in paths] == contents
