"""What was acknowledged, a write or a delete, holds. Where a fault undoes it, every reader is told."""

import os
import shutil

import duckdb
import pytest

from promlake.common.errors import RetryLaterError
from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.query import connect
from promlake.storage.head import head
from promlake.storage.maintenance.check import check
from promlake.storage.write import flush
from tests.storage.bucket.support import hours_of, open_writer
from tests.storage.helpers import (
    MIDNIGHT_MS,
    keyed,
    listed,
    open_beside,
    open_store,
    read,
    read_glob,
    read_sql,
    selectors,
    write,
)
from tests.storage.test_faults import contents, flip_bit, read_with_warnings, scrape
from tests.support.waiting import wait_for

FAULTS = {
    "flipped": lambda path: flip_bit(path, 60),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": os.unlink,
}


@pytest.fixture
def deleted(tmp_path):
    """A delete that is not yet in the files, and what it left."""
    with open_store(tmp_path) as store:
        write(store, scrape(0))
        store.flush()
        store.delete_series(selectors('{pod="3"}'), MIN_TIME_MS, MAX_TIME_MS)
    return keyed(scrape(0, range(3)))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_delete_outlasts_damage_to_its_file(tmp_path, deleted, fault):
    for folder in ("state", "spare", "state"):
        FAULTS[fault](tmp_path / folder / "tombstones.json")
        assert folder == "spare" or "state/tombstones.json" in check(tmp_path).problems[0]
        with connect(tmp_path) as sql:
            assert read_sql(sql) == deleted
        for opened in (open_beside, open_store):
            with opened(tmp_path) as store:
                assert read_with_warnings(store) == (deleted, [])
        assert not check(tmp_path).problems


@pytest.mark.parametrize("spare_fault", FAULTS)
def test_a_delete_that_is_lost_is_plain_to_every_reader(tmp_path, deleted, spare_fault):
    flip_bit(tmp_path / "state/tombstones.json", 60)
    FAULTS[spare_fault](tmp_path / "spare/tombstones.json")
    with pytest.raises(duckdb.Error, match=r"tombstones\.json"):
        connect(tmp_path).execute("FROM samples")
    for opened in (open_beside, open_store, open_store, open_beside):
        with opened(tmp_path) as store:
            (warning,) = read_with_warnings(store)[1]
            assert "Deleted samples may be back" in warning


@pytest.mark.parametrize("fault", ["emptied", "removed", "folder removed", "cut", "cut between", "zeroed"])
def test_a_log_that_lost_acknowledged_writes_is_reported(tmp_path, caplog, fault):
    with open_store(tmp_path) as store:
        write(store, scrape(0))
        (path,) = tmp_path.glob("log/*")
        first = path.read_bytes()
        write(store, scrape(1))
    size = path.stat().st_size
    {
        **FAULTS,
        "folder removed": lambda path: shutil.rmtree(path.parent),
        "cut": lambda path: os.truncate(path, size - 1),
        "cut between": lambda path: os.truncate(path, len(first)),
        "zeroed": lambda path: path.write_bytes(first.ljust(size, b"\0")),
    }[fault](path)
    left = keyed(scrape(0)) if fault in ("cut", "cut between", "zeroed") else {}
    (problem,) = check(tmp_path).problems
    assert path.name in problem and "acknowledged writes" in problem
    for opened in (open_beside, open_store, open_store):
        with opened(tmp_path) as store:
            found, (warning,) = read_with_warnings(store)
            assert found == left and path.name in warning
            assert read_with_warnings(store, MIDNIGHT_MS + 2 * HOUR_MS) == ({}, [])
            if opened is open_store:
                store.flush()
    assert "bytes of acknowledged writes" in caplog.text and "never acknowledged" not in caplog.text


def test_damage_is_found_in_a_file_that_nobody_reads(tmp_path, clock, caplog):
    with open_store(tmp_path, background=True) as store:
        write(store, scrape(0) + scrape(1))
        store.flush()
        (path,) = tmp_path.glob("samples/*/hour=01/*")
        flip_bit(path, 200)
        clock.let_pass(HOUR_MS)
        wait_for(lambda: f"{path.name} is damaged" in caplog.text)
    assert read_glob(tmp_path) == keyed(scrape(0))


def test_a_write_takes_one_sync(tmp_path, monkeypatch):
    with open_store(tmp_path) as store:
        write(store, scrape(0))
        synced = []
        for name in ("fsync", "fdatasync"):
            monkeypatch.setattr(os, name, synced.append, raising=False)
        write(store, scrape(1, range(9)))
        assert len(synced) == 1


def test_a_flush_that_drops_rows_keeps_the_log(tmp_path, monkeypatch):
    assemble = flush.assemble
    with open_store(tmp_path) as store:
        write(store, samples := scrape(0) + scrape(1))
        with monkeypatch.context() as patch:
            without_hour_1 = lambda pieces, size: assemble(  # noqa: E731
                [assemble(pieces, size)[0].between(MIDNIGHT_MS, MIDNIGHT_MS)], size
            )
            patch.setattr(flush, "assemble", without_hour_1)
            with pytest.raises(RetryLaterError, match="4 rows of samples in place of 8"):
                store.flush()
        assert list(tmp_path.glob("log/*"))
        store.flush()
        assert read_with_warnings(store) == (keyed(samples), [])


def test_rows_that_a_flush_cannot_place_stay_in_the_quarantine(tmp_path, monkeypatch):
    activity = head.HeadView.activity

    def without_the_first(*arguments, **options):
        found = activity(*arguments, **options)
        found[0] = 0
        return found

    with open_store(tmp_path) as store:
        write(store, scrape(0))
        (logged,) = contents(tmp_path / "log").values()
        with monkeypatch.context() as patch:
            patch.setattr(head.HeadView, "activity", without_the_first)
            store.flush()
        found, (warning,) = read_with_warnings(store)
    assert len(found) == 3 and "without 1 row" in warning
    assert logged in contents(tmp_path / "quarantine").values()


@pytest.mark.parametrize("is_backup_later", [False, True])
def test_a_restored_disk_undoes_neither_a_delete_nor_its_correction(tmp_path, is_backup_later):
    data, backup, bucket = tmp_path / "data", tmp_path / "backup", tmp_path / "bucket"
    corrected = hours_of("m", [0], nodes=[0], value=7.0)
    with open_writer(data, bucket) as store:
        write(store, hours_of("m", [0]) + hours_of("up", [0]))
        store.flush()
        write(store, hours_of("m", [1]) + hours_of("up", [1]))
        snapshot = store.snapshot()
        store.delete_series(selectors("m"), MIN_TIME_MS, MAX_TIME_MS)
        store.clean_tombstones()
        shutil.copytree(data / "snapshots" / (store.snapshot() if is_backup_later else snapshot), backup)
        assert not write(store, corrected).refusals
        store.flush()
    expected = keyed(corrected + hours_of("up", [0, 1]))
    with open_writer(backup, bucket) as store:
        assert read(store) == expected and listed(store) == {labels for labels, _ in expected}
        store.flush()
        assert read(store) == read_glob(bucket) == expected


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("lost", [["samples/*/hour=01/*"], ["recent/*/*"], ["series/*/*", "index/*/*"]])
def test_a_file_that_is_lost_with_its_manifest_is_reported(tmp_path, fault, lost):
    with open_store(tmp_path) as store:
        write(store, scrape(0) + scrape(1))
        store.flush()
        write(store, scrape(2))
        store.flush_head()
    FAULTS[fault](tmp_path / "manifests/2026-03-02.json")
    paths = [path for pattern in lost for path in tmp_path.glob(pattern)]
    for path in paths:
        path.unlink()
    for opened in (open_beside, open_store, open_store, open_beside):
        with opened(tmp_path) as store:
            (warning,) = read_with_warnings(store)[1]
            assert paths[0].name in warning


def test_a_damaged_manifest_without_a_spare_puts_its_day_in_doubt(tmp_path):
    with open_store(tmp_path) as store:
        write(store, scrape(0))
        store.flush()
    flip_bit(tmp_path / "manifests/2026-03-02.json", 60)
    (tmp_path / "spare/2026-03-02.json").unlink()
    for opened in (open_beside, open_store, open_store):
        with opened(tmp_path) as store:
            found, (warning,) = read_with_warnings(store)
            assert found == keyed(scrape(0)) and "manifests/2026-03-02.json is damaged" in warning


def test_a_delete_that_cannot_reach_the_bucket_says_that_it_holds(tmp_path):
    data, bucket = tmp_path / "data", tmp_path / "bucket"
    with open_writer(data, bucket) as store:
        write(store, hours_of("m", [0]) + hours_of("up", [0]))
        store.flush()
        store.maintain()
        away = bucket.rename(tmp_path / "away")
        bucket.touch()
        with pytest.raises(RetryLaterError, match="The samples are deleted"):
            store.delete_series(selectors("m"), MIDNIGHT_MS, MIDNIGHT_MS + HOUR_MS - 1)
        bucket.unlink()
        away.rename(bucket)
    with open_writer(data, bucket) as store:
        assert read(store) == keyed(hours_of("up", [0]))
