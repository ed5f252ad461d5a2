import pytest
from prometheus_client import CollectorRegistry

from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.directory_reader import read_directory
from tests.storage.helpers import (
    MIDNIGHT_MS,
    keyed,
    metric_value,
    open_store,
    read,
    read_from,
    read_glob,
    series,
    write,
)
from tests.support.waiting import wait_for


def scrape(ts_ms, pods=range(5)):
    return [(series("m", pod=pod), ts_ms, float(pod)) for pod in pods]


def count(directory, pattern):
    return len(list(directory.glob(pattern)))


def test_an_hour_has_few_files_while_it_fills_and_is_sealed_once_quiet(tmp_path, clock):
    samples = []
    clock.set(MIDNIGHT_MS)
    with open_store(tmp_path) as store:
        for minute in range(60):
            samples += scrape(MIDNIGHT_MS + minute * MINUTE_MS)
            write(store, samples[-5:])
            store.flush_head()
            store.maintain()
            assert count(tmp_path, "recent/*/*") <= 11 and not read_glob(tmp_path)
            clock.let_pass(MINUTE_MS)
        for _ in range(5):
            clock.let_pass(MINUTE_MS)
            store.maintain()
        assert read_glob(tmp_path) == keyed(samples)
        assert (
            count(tmp_path, "samples/*/*/*"),
            count(tmp_path, "recent/*"),
            count(tmp_path, "staging/*"),
        ) == (1, 0, 0)


def test_a_trickle_of_late_samples_is_merged_in_batches(tmp_path, clock):
    with open_store(tmp_path) as store:
        samples = scrape(MIDNIGHT_MS) + scrape(MIDNIGHT_MS + DAY_MS)
        write(store, samples)
        store.flush()
        names = set()
        for late in range(1, 130):
            samples += scrape(MIDNIGHT_MS + late, pods=[late % 7])
            write(store, samples[-1:])
            store.flush_head()
            clock.let_pass(30_000)
            store.maintain()
            names.update(tmp_path.glob("samples/date=2026-03-02/*/*"))
            assert count(tmp_path, "recent/*/*") <= 14
        assert len(names) == 2 and read(store) == keyed(samples)


def test_backfill_leaves_one_file_an_hour(tmp_path, clock):
    samples = []
    with open_store(tmp_path) as store:
        for pod in range(3):
            added = [sample for hour in range(100) for sample in scrape(MIDNIGHT_MS + hour * HOUR_MS, [pod])]
            write(store, added)
            store.flush_head()
            store.maintain()
            samples += added
            assert count(tmp_path, "recent/*/*") <= (72 + 2) * 3  # Hours waiting, and those not yet over.
        for _ in range(2):
            clock.let_pass(2 * HOUR_MS)
            store.maintain()
    assert read_glob(tmp_path) == keyed(samples)
    assert (count(tmp_path, "samples/*/*/*"), count(tmp_path, "recent/*/*")) == (100, 0)


def test_the_backlog_is_reported_without_waiting_for_compaction(tmp_path, clock):
    registry = CollectorRegistry()
    clock.set(MIDNIGHT_MS)
    with open_store(tmp_path, background=True, registry=registry) as store:
        with store.components.compactor.lock:
            for minute in range(6):
                write(store, scrape(MIDNIGHT_MS + minute * MINUTE_MS))
                store.flush_head()
            wait_for(lambda: metric_value(registry, "compaction_backlog_rows") == 30)
        wait_for(lambda: metric_value(registry, "compaction_backlog_rows") == 0)


def test_a_large_fleet_can_write_at_once_after_a_restart_with_a_full_head(tmp_path):
    scrapes = [scrape(MIDNIGHT_MS + minute * MINUTE_MS, range(20)) for minute in range(4)]
    with open_store(tmp_path, head_samples=10) as store:
        write(store, scrapes[0])
        store.flush_head()
        write(store, scrapes[1] + scrapes[2][:10])
    with open_store(tmp_path, head_samples=10) as store:
        write(store, scrapes[3])
        assert read(store) == keyed(scrapes[0] + scrapes[1] + scrapes[2][:10] + scrapes[3])


def test_more_recent_files_than_one_merge_takes(tmp_path):
    with open_store(tmp_path) as store:
        samples = [(series("m"), MIDNIGHT_MS + number // 2, float(number)) for number in range(70)]
        for sample in samples:
            write(store, [sample])
            store.flush_head()
        store.flush()
    assert read_glob(tmp_path) == keyed(samples)


def test_files_outlive_their_readers(tmp_path, tiny_files, clock):
    sealed, recent = scrape(MIDNIGHT_MS, range(80)), scrape(MIDNIGHT_MS + 1, range(80))
    with open_store(tmp_path, sample_cache_size=0) as store:
        write(store, sealed)
        store.flush()
        write(store, recent)
        store.flush_head()
        with store.reader() as reader, read_directory(tmp_path) as beside:
            assert len(beside.select([], MIDNIGHT_MS, MIDNIGHT_MS + 1)) == 80
            assert read_from(reader) == keyed(sealed + recent)
            write(store, scrape(MIDNIGHT_MS + 2, range(90)))
            store.flush()
            clock.let_pass(MINUTE_MS)
            store.maintain()
            assert read_from(reader) == keyed(sealed + recent) and not reader.warnings
            assert keyed(sealed + recent).items() <= read_from(beside).items() and not beside.warnings
        store.maintain()
        assert count(tmp_path, "staging/*") == 0


def test_many_late_rows_rewrite_only_the_files_that_they_touch(tmp_path, tiny_files, monkeypatch):
    monkeypatch.setattr("promlake.storage.maintenance.compaction.CHEAP_TO_RESEAL_ROWS", 0)
    samples = scrape(MIDNIGHT_MS, range(200))
    late = [sample for ms in range(1, 30) for sample in scrape(MIDNIGHT_MS + ms, [100])]
    with open_store(tmp_path) as store:
        write(store, samples)
        store.flush()
        before = set(tmp_path.glob("samples/*/*/*"))
        write(store, late)
        store.flush()
    assert len(before) > 3 and len(before - set(tmp_path.glob("samples/*/*/*"))) == 1
    assert read_glob(tmp_path) == keyed(samples + late)


@pytest.mark.parametrize("days", [3, 30])
def test_start_up_reads_no_history(tmp_path, monkeypatch, days):
    with open_store(tmp_path) as store:
        write(store, [sample for day in range(days) for sample in scrape(MIDNIGHT_MS + day * DAY_MS)])
        store.flush()
    latest = scrape(MIDNIGHT_MS + (days - 1) * DAY_MS + 1, range(6))
    with open_store(tmp_path) as store:
        write(store, latest)
    loaded, read_manifest = [], Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda path, day: loaded.append(day) or read_manifest(path, day))
    with open_store(tmp_path) as store:
        assert read(store, "", latest[0][1], latest[0][1]) == keyed(latest)
    assert len(set(loaded)) == 1
