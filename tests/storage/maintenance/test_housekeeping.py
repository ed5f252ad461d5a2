"""Background work neither repeats itself nor keeps other work waiting, and races lose nothing."""

import errno
import os
import shutil

import pytest
from prometheus_client import CollectorRegistry

from promlake.common import durable
from promlake.common.errors import RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS
from promlake.storage.catalog import reconcile
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.policy import Policy
from promlake.storage.maintenance import compaction
from promlake.storage.maintenance.check import check
from promlake.storage.maintenance.info import describe
from promlake.storage.maintenance.retention import Retention
from promlake.storage.parquet.parts import Part
from tests.storage.helpers import (
    MIDNIGHT_MS,
    keyed,
    metric_value,
    open_beside,
    open_store,
    read,
    read_from,
    read_glob,
    selectors,
    series,
    write,
)
from tests.storage.maintenance.test_removal import BUCKET, ERRORS, OTHER, hourly, published_metrics
from tests.support.waiting import wait_for

SHORT_BUCKETS = {"retention_overrides": [{"selector": "latency_bucket", "retention": "6h"}]}


def no_space(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def spy(monkeypatch, owner, name, before=lambda *arguments: None):
    """Returns the list of calls so far."""
    calls, real = [], getattr(owner, name)

    def watched(*arguments, **options):
        calls.append(arguments)
        before(*arguments)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, watched)
    return calls


def test_late_rows_that_come_during_a_seal_wait_their_turn(tmp_path, clock, monkeypatch):
    def straggle(*_):
        if len(merges) < 5:
            write(store, [(OTHER, MIDNIGHT_MS + len(merges), 1.0)])
            store.flush_head()

    with open_store(tmp_path) as store:
        write(store, [*hourly(OTHER, [0]), *hourly(ERRORS, [24])])
        store.flush()
        write(store, hourly(ERRORS, [0]))
        store.flush_head()
        store.maintain()
        clock.let_pass(HOUR_MS)
        merges = spy(monkeypatch, compaction, "merge_parts", straggle)
        store.maintain()
        assert len(merges) == 1


def test_an_override_rewrites_each_hour_once_and_then_rests(tmp_path, clock, monkeypatch):
    clock.set(MIDNIGHT_MS + 6 * HOUR_MS - MINUTE_MS)
    with open_store(tmp_path, **SHORT_BUCKETS) as store:
        write(
            store, [sample for labels in (BUCKET, OTHER, series("a")) for sample in hourly(labels, range(6))]
        )
        store.flush()
        clock.let_pass(2 * MINUTE_MS)
        merges = spy(monkeypatch, compaction, "merge_parts")
        for _ in range(5):
            clock.let_pass(HOUR_MS)
            store.maintain()
        assert read(store, "latency_bucket") == keyed(hourly(BUCKET, [5])) and len(merges) == 5
        write(store, hourly(OTHER, [11]))
        store.flush_head()
        clock.let_pass(HOUR_MS)
        store.maintain()
        scans = spy(monkeypatch, Policy, "series_cutoffs_ms")
        store.maintain()
        assert not read(store, "latency_bucket") and not scans


def test_a_long_delete_takes_turns_with_compaction_and_retention(tmp_path, monkeypatch):
    with open_store(tmp_path) as store:
        write(store, hourly(OTHER, range(4)) + hourly(ERRORS, range(4)))
        store.flush()
        store.delete_series(selectors("xid_errors"), MIN_TIME_MS, MAX_TIME_MS)
    order, registry = [], CollectorRegistry()
    spy(monkeypatch, compaction, "merge_parts", lambda *_: order.append("delete"))

    spy(monkeypatch, Retention, "enforce", order.append)
    with open_store(tmp_path, background=True, registry=registry) as store:
        wait_for(lambda: not metric_value(registry, "pending_tombstones"))
    own = store.components.retention  # Another test's store may still be running.
    order = [step for step in order if step in ("delete", own)]
    assert order[:3] == ["delete", own, "delete"]
    assert read_glob(tmp_path) == keyed(hourly(OTHER, range(4)))


def test_labels_leave_the_files_although_another_delete_comes_meanwhile(tmp_path, monkeypatch):
    def delete_more(*_):
        if len(merges) == 1:
            store.delete_series(selectors("up"), MIDNIGHT_MS + DAY_MS, MIDNIGHT_MS + 2 * DAY_MS)

    with open_store(tmp_path) as store:
        write(store, hourly(OTHER, [0, 24]) + hourly(ERRORS, [0]))
        store.flush()
        store.delete_series(selectors("xid_errors"), MIN_TIME_MS, MAX_TIME_MS)
        merges = spy(monkeypatch, compaction, "merge_parts", delete_more)
        store.clean_tombstones()
        store.clean_tombstones()
    assert published_metrics(tmp_path, "2026-03-02") == {"up"}


def test_expiry_between_two_tries_of_a_flush_doubles_no_series(tmp_path, clock, monkeypatch):
    clock.set(MIDNIGHT_MS + 5 * HOUR_MS)
    with open_store(tmp_path, retention="6h") as store:
        write(store, hourly(BUCKET, [0, 4]))
        store.flush()
        write(store, hourly(OTHER, [4]))
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", no_space)
            patch.setattr(Catalog, "replace_recent", no_space)
            with pytest.raises(RetryLaterError):
                write(store, hourly(ERRORS, [4]))
            with pytest.raises(RetryLaterError):
                store.flush_head()
        clock.let_pass(2 * HOUR_MS + MINUTE_MS)
        store.maintain()
        store.flush()
    assert read_glob(tmp_path) == keyed(hourly(BUCKET, [4]) + hourly(OTHER, [4]))


def test_a_file_that_cannot_be_removed_stops_nothing_else(tmp_path, monkeypatch):
    def refuse(path):
        if path == stuck:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    open_store(tmp_path).close()
    (stuck := tmp_path / "staging/.nfs0001").touch()
    spy(monkeypatch, durable, "remove", refuse)
    with open_store(tmp_path) as store:
        write(store, hourly(OTHER, [0]))
        store.flush()
        with pytest.raises(RetryLaterError, match="busy"):
            store.maintain()
    assert read_glob(tmp_path) == keyed(hourly(OTHER, [0]))
    assert list((tmp_path / "staging").iterdir()) == [stuck]


@pytest.mark.parametrize("moment", ["after the manifest is read", "after the folders are listed"])
def test_a_reader_beside_the_server_takes_no_rewrite_for_damage(tmp_path, monkeypatch, clock, moment):
    def look(observe):
        def rewrite(*_):
            if len(calls) == 1:
                store.flush()
                clock.let_pass(MINUTE_MS)
                store.maintain()

        stale = manifest.read_bytes()
        write(store, hourly(OTHER, [0]))
        store.flush_head()
        with monkeypatch.context() as patch:
            if moment == "after the manifest is read":
                calls = spy(patch, reconcile, "read_published", rewrite)
            else:
                manifest.write_bytes(stale)  # As it is just before the flush saves it.
                calls = spy(patch, Part, "of_file", rewrite)
            return observe()

    def query():
        with open_beside(tmp_path) as beside, beside.reader() as reader:
            return read_from(reader), reader.warnings

    manifest = tmp_path / "manifests/2026-03-02.json"
    with open_store(tmp_path) as store:
        write(store, hourly(OTHER, [0]))
        store.flush()
        assert look(query) == (keyed(hourly(OTHER, [0])), [])
        assert look(lambda: describe(tmp_path)).damaged_files == 0
        assert look(lambda: check(tmp_path)).problems == []


def test_a_restart_syncs_the_log_that_it_relies_on(tmp_path, monkeypatch):
    """A killed process leaves records that were never synced, and a retry does not log their series again."""
    with open_store(tmp_path) as store:
        write(store, hourly(OTHER, [0]))
    (path,) = (tmp_path / "log").iterdir()
    synced = []
    spy(monkeypatch, os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    with open_store(tmp_path):
        assert path.stat().st_ino in synced


def test_the_staging_folder_may_be_removed_to_make_room(tmp_path):
    with open_store(tmp_path) as store:
        write(store, hourly(OTHER, [0]))
        shutil.rmtree(tmp_path / "staging")
        store.flush()
    assert read_glob(tmp_path) == keyed(hourly(OTHER, [0]))


def test_a_clock_that_was_unset_at_the_first_start_does_not_hold_retention_back(tmp_path, clock):
    clock.set(0)
    with open_store(tmp_path, retention="1d") as store:
        clock.set(MIDNIGHT_MS)
        write(store, hourly(OTHER, [0]))
        store.flush()
        clock.let_pass(2 * DAY_MS)
        store.maintain()
        assert not read(store)


def test_someone_elses_log_is_left_alone(tmp_path):
    (tmp_path / "log").mkdir()
    (tmp_path / "log/20260302.log").write_text("mine")
    with open_store(tmp_path) as store:
        store.flush()
    assert (tmp_path / "log/20260302.log").read_text() == "mine"


def test_check_reports_a_file_that_the_system_cannot_read(tmp_path):
    with open_store(tmp_path) as store:
        write(store, hourly(OTHER, [0]))
        store.flush()
    (path,) = tmp_path.glob("samples/*/*/*")
    path.unlink()
    path.mkdir()
    (problem,) = check(tmp_path).problems
    assert path.name in problem and "cannot be read" in problem
