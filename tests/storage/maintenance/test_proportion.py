"""Work on history follows what has changed, not how much is stored or how it arrived."""

import numpy as np
from prometheus_client import CollectorRegistry

from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.tombstones import Tombstone, write_tombstones
from promlake.storage.head.head import HeadView
from promlake.storage.layout import Layout
from promlake.storage.maintenance import compaction
from tests.storage.helpers import (
    MIDNIGHT_MS,
    keyed,
    metric_value,
    open_store,
    read,
    read_glob,
    selectors,
    series,
    write,
)
from tests.storage.maintenance.test_compaction import count, scrape
from tests.storage.maintenance.test_housekeeping import spy


def delete_slowly(store, clock, pods, pause_ms):
    """With the background task's turns in between."""
    for pod in pods:
        store.delete_series(selectors(f'm{{pod="{pod}"}}'), MIN_TIME_MS, MIDNIGHT_MS + pod)
        clock.let_pass(pause_ms)
        while store.components.deleter.step_if_due():
            pass


def test_deletes_that_follow_each_other_rewrite_their_hour_once(tmp_path, clock, monkeypatch):
    with open_store(tmp_path) as store:
        write(store, scrape(MIDNIGHT_MS, range(60)))
        store.flush()
        merges = spy(monkeypatch, compaction, "merge_parts")
        delete_slowly(store, clock, range(49), 1000)
        delete_slowly(store, clock, [49], MINUTE_MS)
        assert len(merges) == 1 and read_glob(tmp_path) == keyed(scrape(MIDNIGHT_MS, range(50, 60)))


def test_deletes_that_never_pause_reach_the_files_too(tmp_path, clock):
    with open_store(tmp_path) as store:
        write(store, scrape(MIDNIGHT_MS, range(2)))
        store.flush()
        delete_slowly(store, clock, [0, *range(2, 80)], 4000)
        assert read_glob(tmp_path) == keyed(scrape(MIDNIGHT_MS, [1]))


def test_late_samples_look_at_no_finished_delete(tmp_path, monkeypatch):
    open_store(tmp_path).close()
    gone = tuple(selectors("gone"))
    applied = [Tombstone(gone, MIN_TIME_MS, MAX_TIME_MS, applied=True, name=str(n)) for n in range(500)]
    write_tombstones(Layout(tmp_path).tombstones, applied)
    with open_store(tmp_path) as store:
        write(store, scrape(MIDNIGHT_MS))
        store.delete_series(selectors("other"), MIN_TIME_MS, MAX_TIME_MS)
        looks = spy(monkeypatch, Tombstone, "overlaps")
        results = write(store, [(series(name), MIDNIGHT_MS, 1.0) for name in ("gone", "other")])
        assert len(looks) == 1 and [refusal.points for refusal in results.refusals] == [1]


def test_a_flush_of_many_days_reads_each_row_of_the_head_once(tmp_path, monkeypatch):
    samples = [sample for day in range(12) for sample in scrape(MIDNIGHT_MS + day * DAY_MS)]
    with open_store(tmp_path) as store:
        write(store, samples)
        reads = spy(monkeypatch, HeadView, "read")
        store.flush_head()
        assert sum(head.size for head, *_ in reads) == len(samples)
        assert read(store) == keyed(samples)


def test_sealing_a_backfill_lists_the_recent_files_only_a_few_times(tmp_path, clock, monkeypatch):
    with open_store(tmp_path) as store:
        write(store, [sample for hour in [*range(20), 23] for sample in scrape(MIDNIGHT_MS + hour * HOUR_MS)])
        store.flush_head()
        store.maintain()
        clock.let_pass(2 * HOUR_MS)
        listings = spy(monkeypatch, Catalog, "recent_parts")
        store.maintain()
    assert count(tmp_path, "samples/*/*/*") >= 20 and len(listings) < 10


def test_merges_go_on_during_a_seal(tmp_path, tiny_files, monkeypatch):
    """Both of the hour that is being sealed and of the next."""
    samples, most_files, registry = scrape(MIDNIGHT_MS, range(400)), [], CollectorRegistry()

    def flush_meanwhile(part, *_):
        if part in inputs:
            times_ms = MIDNIGHT_MS + len(most_files) + np.array([1, HOUR_MS])
            samples.extend((series("m", pod=0), int(ts_ms), 1.0) for ts_ms in times_ms)
            write(store, samples[-2:])
            store.flush_head()
            most_files.append(count(tmp_path, "recent/*/*") - len(inputs))

    with open_store(tmp_path, registry=registry) as store:
        write(store, samples)
        store.flush_head()
        inputs = store.components.catalog.recent_parts()
        with monkeypatch.context() as patch:
            spy(patch, store.components.catalog, "read_part", flush_meanwhile)
            store.flush()
        assert len(most_files) > 30 and max(most_files) <= 2 * 12
        assert metric_value(registry, "storage_written_rows_total", stage="merge") > 0
        assert read(store) == keyed(samples)


def test_times_at_both_ends_of_the_range_are_refused_without_a_warning(tmp_path, recwarn):
    with open_store(tmp_path) as store:
        result = write(store, [(series("m"), ts_ms, 1.0) for ts_ms in (-(2**63), 2**63 - 1)])
    assert {refusal.reason for refusal in result.refusals} == {"too_old", "too_far_ahead"}
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]
