"""Rollups in a bucket: uploaded, evicted, gained late, lost, and kept after their samples."""

import functools
import shutil

import pytest

from promlake.common.errors import DamagedFileError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS
from promlake.model.rollups import FIVE_MINUTES_MS
from promlake.storage.bucket.writer.publisher import Publisher
from promlake.storage.maintenance.check import check
from promlake.storage.parquet.parts import Footer
from tests.storage.bucket.make_fixture import FIXTURES, UPLOADED
from tests.storage.bucket.support import files_in, hours_of, open_lake, open_writer
from tests.storage.helpers import MIDNIGHT_MS, keyed, listed, read_glob, selectors, series, write
from tests.storage.stored_rollups import public_rollups, summary

DAY = MIDNIGHT_MS // DAY_MS
UP, SECRET = hours_of("up", [0, 1]), hours_of("secret", [0, 1])
KEEPING = {"retention": "1d", "rollup_retention": "10d"}


@pytest.fixture
def store(tmp_path, bucket, clock):
    clock.set(MIDNIGHT_MS + 3 * HOUR_MS)
    with open_writer(tmp_path / "data", bucket, **KEEPING) as store:
        write(store, UP + SECRET)
        store.flush()
        store.maintain()
        yield store


@pytest.fixture
def expired(store, clock):
    clock.let_pass(2 * DAY_MS)
    for _ in range(2):  # The day is packed and uploaded, and then its samples may go.
        store.maintain()
    return store


def rows_on_a_query_node(tmp_path, bucket, width_ms=HOUR_MS, metric=None):
    with open_lake(tmp_path / "query", bucket) as lake:
        published = lake.writers.poll()[0].files
        files = [f for run, _ in published.manifest(DAY).valid_rollups(width_ms, metric) for f in run.files]
        return sum(sum(published.read_part(f, functools.partial(Footer.read, f)).row_counts) for f in files)


def test_they_are_uploaded_evicted_and_packed_from_the_bucket(tmp_path, bucket, store, clock):
    assert not files_in(tmp_path / "data", "rollups/*") and len(files_in(bucket, "rollups/*/*")) == 2
    assert store.bucket_link.current_document().open_hours == ()
    clock.let_pass(22 * HOUR_MS)
    store.build_rollups()
    assert len(files_in(bucket, "rollups/*/*")) == 1
    assert public_rollups(bucket) == summary(keyed(UP + SECRET))
    assert rows_on_a_query_node(tmp_path, bucket) == len(summary(keyed(UP + SECRET)))


def test_a_bucket_of_format_1_gains_them(tmp_path):
    shutil.copytree(FIXTURES / "format-1/bucket", bucket := tmp_path / "bucket")
    with open_writer(tmp_path / "b", bucket, "b") as store:
        store.maintain()
    assert public_rollups(bucket) == summary(keyed(UPLOADED["b"]))


def test_demand_outlives_the_disk(tmp_path, bucket, store):
    often = [(series("often"), MIDNIGHT_MS + minute * MINUTE_MS + 1, 1.0) for minute in range(60)]
    write(store, often)
    store.components.rollups.demand.note(["often"], MIDNIGHT_MS)
    store.flush()
    store.close()
    with open_writer(tmp_path / "empty", bucket) as replacement:
        replacement.maintain()
    assert rows_on_a_query_node(tmp_path, bucket, FIVE_MINUTES_MS, "often") == 12


def test_those_removed_from_the_bucket_come_back(tmp_path, bucket, store):
    shutil.rmtree(bucket / "rollups")
    with pytest.raises(DamagedFileError):  # A reader then takes the samples.
        rows_on_a_query_node(tmp_path, bucket)
    store.bucket_link.rollup_audit.step()
    store.maintain()
    assert public_rollups(bucket) == summary(keyed(UP + SECRET))


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"?" * 9999)])
def test_samples_expire_only_once_the_bucket_has_their_rollups(bucket, store, clock, monkeypatch, harm):
    harm(next(bucket.glob("rollups/*/*")))
    clock.let_pass(2 * DAY_MS)
    with monkeypatch.context() as patch:
        patch.setattr(Publisher, "publish", lambda *arguments, **options: None)
        store.maintain()
        assert store.components.catalog.manifest(DAY).parts
    store.maintain()
    store.maintain()
    assert not read_glob(bucket) and public_rollups(bucket) == summary(keyed(UP + SECRET))


def test_they_outlive_samples_and_disks_until_their_own_retention(tmp_path, bucket, expired, clock):
    shutil.copytree(tmp_path / "data", tmp_path / "old")
    expired.delete_series(selectors("secret"), MIN_TIME_MS, MAX_TIME_MS)
    expired.clean_tombstones()
    expired.close()
    for name in ("old", "empty"):
        with open_writer(tmp_path / name, bucket) as store:
            store.maintain()
            assert listed(store) == {labels for labels, _, _ in UP}
        assert not read_glob(bucket) and public_rollups(bucket) == summary(keyed(UP))
        assert check(tmp_path / name).problems == []
    assert rows_on_a_query_node(tmp_path, bucket) == len(summary(keyed(UP)))
    with open_writer(tmp_path / "empty", bucket) as store:
        clock.let_pass(10 * DAY_MS)
        store.maintain()
    assert not [*bucket.glob("*/date=*/**/*.parquet"), *bucket.glob("writers/main/index/*/*")]


def test_a_delete_of_expired_hours_outlives_a_disk_that_had_yet_to_upload_it(tmp_path, bucket, expired):
    expired.delete_series(selectors("secret"), MIDNIGHT_MS, MIDNIGHT_MS + DAY_MS // 2)
    expired.components.deleter.apply()
    expired.bucket_link.publisher.heartbeat()
    shutil.copytree(bucket, left := tmp_path / "left")
    with open_writer(tmp_path / "empty", left) as store:
        store.maintain()
        assert listed(store) == {labels for labels, _, _ in UP}
    assert public_rollups(left) == summary(keyed(UP))


def test_a_delete_reaches_the_rollups_of_a_retired_writer(tmp_path, bucket, expired):
    expired.close()
    with open_lake(tmp_path / "query", bucket) as lake:
        lake.delete_series(selectors("secret"), MIN_TIME_MS, MAX_TIME_MS)
        assert listed(lake) == {labels for labels, _, _ in UP}
    assert public_rollups(bucket) == summary(keyed(UP))


def test_the_only_copy_stays_listed_until_it_is_restored(tmp_path, bucket, expired):
    (bucket / "rollups").rename(tmp_path / "away")
    expired.bucket_link.rollup_audit.step()
    expired.maintain()
    with pytest.raises(RetryLaterError, match="is missing"):
        rows_on_a_query_node(tmp_path, bucket)
    (tmp_path / "away").rename(bucket / "rollups")
    assert rows_on_a_query_node(tmp_path, bucket) == len(summary(keyed(UP + SECRET)))


def test_retention_size_leaves_them_in_the_bucket(tmp_path, bucket, store):
    store.close()
    size_bytes = sum(path.stat().st_size for path in bucket.glob("[rs][oa]*/**/*.parquet"))
    with open_writer(tmp_path / "data", bucket, retention_size=size_bytes) as store:
        store.maintain()
    assert read_glob(bucket) == keyed(hours_of("up", [1]) + hours_of("secret", [1]))
    assert public_rollups(bucket) == summary(keyed(UP + SECRET))


def test_a_returning_disk_gives_up_its_own(tmp_path, bucket, requests):
    with open_writer(tmp_path / "first", bucket) as store:
        write(store, UP)
        requests.fail_from = 0
        with pytest.raises(RetryLaterError):
            store.flush()
    requests.fail_from = float("inf")
    for name, samples in (("second", SECRET), ("first", [])):
        with open_writer(tmp_path / name, bucket) as store:
            write(store, samples)
            store.flush()
    assert public_rollups(bucket) == summary(keyed(UP + SECRET))
    assert check(tmp_path / "first").problems == check(tmp_path / "first").quarantined == []
