"""A few series come from the hot copies of the last hours' parts, and are always what the parts hold."""

import errno
import os
import random
import resource
import struct
import weakref

import pytest

from promlake.common.units import HOUR_MS, now_ms
from promlake.model.tables import Table
from promlake.storage.hot import blocks, copies, reading
from promlake.storage.parquet import part_writer
from promlake.storage.parquet.parts import RowGroup
from tests.storage.helpers import STALE, keyed, open_store, read, selectors, series, write

NODES = 60
AT_ONCE = {"block_samples": 10**6}


@pytest.fixture
def hour_ms():
    return now_ms() // HOUR_MS * HOUR_MS


def any_value(rng):
    bits = struct.unpack("<d", struct.pack("<Q", rng.getrandbits(62) << rng.randrange(3)))[0]
    return rng.choice([STALE, 0.0, -0.0, 1.0, float("inf"), rng.random(), float(rng.randrange(10**9)), bits])


def fill(store, hour_ms, seed=1):
    """A sealed hour, recent files and a head, in which series and times come in any order, and some twice."""
    rng, samples = random.Random(seed), []
    times_ms = [hour_ms - HOUR_MS, hour_ms - 1, hour_ms, *(hour_ms - 15_000 * step for step in range(40))]
    times_ms += [hour_ms - rng.randrange(-1000, HOUR_MS) for _ in range(60)]
    for then in (store.flush, store.flush_head, store.flush_head, lambda: None):
        batch = [
            (
                series(rng.choice("abc"), node=rng.randrange(NODES), gpu=rng.randrange(3)),
                time_ms,
                any_value(rng),
            )
            for time_ms in rng.choices(times_ms, k=3000)
        ]
        batch += [(series("b", node=seed, gpu=9), time_ms, any_value(rng)) for time_ms in times_ms]
        write(store, batch)
        samples += batch
        then()
    return keyed(samples)


@pytest.fixture
def stored(tmp_path, hour_ms):
    with open_store(tmp_path) as store:
        yield store, fill(store, hour_ms)


@pytest.fixture
def decoded(monkeypatch):
    calls, original = [], RowGroup.read
    monkeypatch.setattr(RowGroup, "read", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


def of_node(samples, node, start_ms=0, end_ms=2**62, metric="b"):
    wanted = series(metric, node=node)
    return {key: bits for key, bits in samples.items() if wanted <= key[0] and start_ms <= key[1] <= end_ms}


def copies_of(store):
    catalog = store.components.catalog
    return [part.hot_copy for day in sorted(catalog.days) for part in catalog.manifest(day).all_parts()]


@pytest.mark.parametrize(("seed", "block_bytes", "gap_bytes"), [(1, 8192, 10_000), (2, 100, 0), (3, 1, 300)])
def test_a_node_is_read_without_decoding_any_row_group(
    tmp_path, monkeypatch, decoded, hour_ms, seed, block_bytes, gap_bytes
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(reading, "_GAP_BYTES", gap_bytes)
    monkeypatch.setattr(part_writer, "FILE_GROUPS", 3)
    monkeypatch.setitem(part_writer.GROUP_ROWS, Table.SAMPLES, 400)
    with open_store(tmp_path) as store:
        samples, rng = fill(store, hour_ms, seed), random.Random(seed)
        decoded.clear()
        for node in range(NODES):
            metric, start_ms = rng.choice("abc"), hour_ms - 15_000 * rng.choice([1, 39, 240])
            span_ms = start_ms, rng.choice([hour_ms - 1, hour_ms, hour_ms + 1000])
            found = read(store, f'{metric}{{node="{node}"}}', *span_ms, **AT_ONCE)
            assert found == of_node(samples, node, *span_ms, metric)
        assert read(store, f'b{{node="{seed}"}}', **AT_ONCE) == of_node(samples, seed)
        assert not decoded


@pytest.mark.parametrize("dropped", range(3))
def test_parts_with_and_without_copies_mix(stored, dropped):
    store, samples = stored
    copies_of(store)[dropped].file = None
    for node in (1, 2, 1):
        assert read(store, f'b{{node="{node}"}}', **AT_ONCE) == of_node(samples, node)


def test_only_the_parts_before_the_copies_are_decoded(stored, monkeypatch):
    (store, samples), names, original = stored, set(), RowGroup.read
    monkeypatch.setattr(RowGroup, "read", lambda part, *rest: names.add(part.name) or original(part, *rest))
    copies_of(store)[0].file = None
    with store.reader() as reader:
        selection = reader.select(selectors('b{node="1"}'), 0, 2**60)
        assert len(selection.read(0, len(selection), 0, 2**60).ts_ms) == len(of_node(samples, 1))
    assert len(names) == 1


@pytest.mark.parametrize(("most_rows", "is_decoded"), [(250, False), (150, True)])
def test_more_rows_than_copies_give_at_once_are_taken_hour_by_hour(
    tmp_path, hour_ms, decoded, monkeypatch, most_rows, is_decoded
):
    counts = {4: 100, 3: 200, 2: 100, 1: 100}
    times_ms = [hour_ms - ago * HOUR_MS + step for ago, count in counts.items() for step in range(count)]
    samples = [(series("b", node=1), time_ms, float(time_ms)) for time_ms in times_ms]
    with open_store(tmp_path) as store:
        write(store, samples)
        store.flush()
        monkeypatch.setattr(blocks, "few_rows", lambda: most_rows)
        decoded.clear()
        with store.reader() as reader:
            assert reader.select(selectors("b"), 0, 2**60).read(0, 1, 0, 2**60).ts_ms.tolist() == times_ms
        assert len(decoded) == 2 * is_decoded


@pytest.mark.parametrize("spoil", ["zeros", "bit", "cut"])
def test_a_damaged_copy_changes_no_answer(stored, decoded, spoil):
    store, samples = stored
    copy = copies_of(store)[0]
    content = bytearray(os.pread(copy.file.descriptor, copy.file.size_bytes, 0))
    content[::500] = bytes(byte ^ 4 for byte in content[::500])
    os.ftruncate(copy.file.descriptor, 0)
    os.pwrite(copy.file.descriptor, {"zeros": bytes(len(content)), "bit": content, "cut": b""}[spoil], 0)
    decoded.clear()
    assert read(store, 'b{node="1"}', **AT_ONCE) == of_node(samples, 1)
    assert decoded


def test_a_file_system_that_can_only_wait_is_asked_once(stored, decoded, monkeypatch):
    (store, samples), preadv, refused = stored, os.preadv, []

    def only_waiting(descriptor, buffers, start, flags=0):
        if flags:
            refused.append(start)
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return preadv(descriptor, buffers, start)

    monkeypatch.setattr(os, "preadv", only_waiting)
    monkeypatch.setattr(reading, "_POLLED_SECONDS", 10)
    decoded.clear()
    assert read(store, 'b{node="1"}', **AT_ONCE) == of_node(samples, 1)
    assert len(refused) <= 2 and not decoded


def test_deleted_samples_leave_the_copies_with_their_parts(stored):
    store, samples = stored
    store.components.tidy()
    files = set(store.directory.glob("hot/*"))
    store.delete_series(selectors('b{node="1"}'), 0, 2**60)
    assert read(store, 'b{node="1"}', **AT_ONCE) == {}
    store.clean_tombstones()
    assert read(store, 'b{node=~"1|2"}', **AT_ONCE) == of_node(samples, 2)
    store.components.tidy()
    assert len(files) > 2 and not any(path.exists() for path in files)


def test_a_start_leaves_the_files_of_a_killed_process_to_the_background(tmp_path):
    with open_store(tmp_path):
        (tmp_path / "hot").mkdir()
        (left := tmp_path / "hot" / "left").write_bytes(b"blocks")
    with open_store(tmp_path) as store:
        assert left.exists()
        store.components.tidy()
        assert not left.exists()


def test_copies_go_when_their_hour_is_six_hours_over(stored, hour_ms, monkeypatch):
    store, samples = stored
    oldest = weakref.ref(copies_of(store)[0].file)
    monkeypatch.setattr(copies, "now_ms", lambda: hour_ms + 6 * HOUR_MS)
    store.components.tidy()
    assert oldest() is None
    assert {copy.hour_ms for copy in copies_of(store) if copy.file} == {hour_ms}
    assert read(store, 'b{node="1"}', **AT_ONCE) == of_node(samples, 1)
    assert store.components.catalog.hot_copies.begin(hour_ms // HOUR_MS - 1) is None


def test_copies_leave_a_short_disk_to_the_data(stored, hour_ms):
    store, samples = stored
    hot, newest = store.components.catalog.hot_copies, copies_of(store)[-1]
    room_bytes = hot.size_bytes
    hot.room_bytes = lambda: room_bytes
    store.components.tidy()
    assert newest.file and 0 < hot.size_bytes < room_bytes / 4
    room_bytes = 0
    store.flush()
    assert not any(copy and copy.file for copy in copies_of(store))
    assert read(store, 'b{node="1"}', **AT_ONCE) == of_node(samples, 1)


@pytest.mark.parametrize("short_of", ["disk", "files"])
def test_the_latest_hour_gets_its_copy_at_the_cost_of_earlier_ones(tmp_path, hour_ms, monkeypatch, short_of):
    def flush_hour(hours_ago):
        write(store, [(series("b", node=node), hour_ms - hours_ago * HOUR_MS, 1.0) for node in range(NODES)])
        store.flush_head()
        return {(hour_ms - copy.hour_ms) // HOUR_MS for copy in copies_of(store) if copy and copy.file}

    with open_store(tmp_path) as store:
        flush_hour(4)
        assert flush_hour(3) == {3, 4}
        hot = store.components.catalog.hot_copies
        if short_of == "disk":
            hot.room_bytes = lambda room_bytes=4 * hot.size_bytes: room_bytes
        else:
            monkeypatch.setattr(
                copies, "_OPEN_FILES_SHARE", 2.5 / resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            )
        assert flush_hour(0) == {0, 3}
        assert flush_hour(5) == {0, 3}


def test_after_a_restart_the_parts_that_a_node_was_read_from_get_copies_again(tmp_path, hour_ms, decoded):
    with open_store(tmp_path) as store:
        samples = fill(store, hour_ms)
    with open_store(tmp_path, sample_cache_size=1) as store:
        assert not store.components.copy_a_part()
        assert read(store, 'b{node="1"}', **AT_ONCE) == of_node(samples, 1)
        while store.components.copy_a_part():
            pass
        decoded.clear()
        assert read(store, 'b{node="2"}', **AT_ONCE) == of_node(samples, 2)
        assert not decoded
