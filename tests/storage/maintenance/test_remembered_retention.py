"""A data directory, its snapshots and its bucket remember the retention. Only a setting changes it."""

import shutil
from datetime import timedelta

import pytest

from promlake.common.units import DAY_MS, now_ms
from promlake.query.promql.parser import parse_selector
from promlake.storage.maintenance.check import check
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.bucket.support import lake_settings
from tests.storage.helpers import keyed, open_beside, read, series, write
from tests.storage.make_fixture import FIXTURES
from tests.support.server import Server

LONG = {"retention": "1y", "retention_overrides": [{"selector": "xid", "retention": "2y"}]}
NOW_MS = now_ms()
NEW, OLD, OLDEST = (
    (series(metric), NOW_MS - days * DAY_MS, 1.0) for metric, days in [("up", 1), ("up", 60), ("xid", 500)]
)


def start(directory, bucket=None, **settings):
    lake = bucket and lake_settings(bucket)
    given = StoreSettings(**settings)
    return Store(directory, given, parse_selector=parse_selector, lake=lake, background=False)


def kept_after_start(directory, bucket=None, **settings):
    with start(directory, bucket, **settings) as store:
        store.flush()
        store.maintain()
        return read(store)


def fill(directory, bucket=None):
    with start(directory, bucket, **LONG) as store:
        assert not write(store, [NEW, OLD, OLDEST]).refusals
        store.flush()
        return directory / "snapshots" / store.snapshot()


def test_only_a_setting_shortens_it_and_the_log_says_what_goes(tmp_path, caplog):
    snapshot = fill(tmp_path)
    with open_beside(tmp_path) as beside:
        assert len(read(beside)) == 3
    assert not check(tmp_path, repair=True).problems
    assert kept_after_start(tmp_path) == kept_after_start(snapshot) == keyed([NEW, OLD, OLDEST])
    assert "will now delete" not in caplog.text
    assert kept_after_start(tmp_path, retention="30d") == keyed([NEW, OLDEST])
    assert "was 2y for xid, 1y for the rest, and is now 2y for xid, 30d for the rest" in caplog.text
    assert "will now delete the samples of the other series from" in caplog.text
    assert kept_after_start(tmp_path) == keyed([NEW, OLDEST])
    assert kept_after_start(tmp_path, retention_overrides=[]) == keyed([NEW])


@pytest.mark.parametrize("spoiled", [["state"], ["spare"], ["state", "spare"]])
@pytest.mark.parametrize("content", [b"", None])
def test_damage_to_what_is_remembered_deletes_nothing(tmp_path, spoiled, content):
    fill(tmp_path)
    for path in (tmp_path / folder / "retention.json" for folder in spoiled):
        path.unlink() if content is None else path.write_bytes(content)
    for _ in range(2):
        assert kept_after_start(tmp_path) == keyed([NEW, OLD, OLDEST])


def test_a_first_format_directory_with_old_data_keeps_it(tmp_path, caplog):
    directory = shutil.copytree(FIXTURES / "format-1", tmp_path / "data")
    with open_beside(directory) as store:
        everything = read(store)
    for _ in range(2):
        assert kept_after_start(directory) == everything != {}
    assert "All of it is kept until you set retention" in caplog.text


@pytest.mark.parametrize(("samples", "days"), [([], 30), ([NEW], 30), ([NEW, OLD], 0)])
def test_without_a_memory_the_default_applies_unless_it_would_delete(tmp_path, samples, days):
    with start(tmp_path, retention="1y") as store:
        write(store, samples) if samples else None
    for path in tmp_path.glob("*/retention.json"):
        path.unlink()
    with start(tmp_path) as store:
        assert store.retention_settings()["retention"] == timedelta(days=days)


def test_an_empty_or_older_disk_takes_it_from_the_bucket(tmp_path):
    bucket = tmp_path / "bucket"
    with start(tmp_path / "first", bucket, retention="7d") as store:
        older = shutil.copytree(tmp_path / "first/snapshots" / store.snapshot(), tmp_path / "older")
    fill(tmp_path / "first", bucket)
    for disk in (tmp_path / "empty", older):
        with start(disk, bucket) as store:
            store.maintain()
            assert read(store) == keyed([NEW, OLD, OLDEST])
            assert store.retention_settings()["retention"] == timedelta(days=365)


def test_a_server_shows_the_retention_in_force(tmp_path):
    fill(tmp_path)
    with Server(tmp_path, "--retention-overrides", "[]") as server:
        assert server.post("/-/reload").text.strip() == ""
        flags = server.data("/api/v1/status/flags")
        assert (flags["retention"], flags["retention-overrides"]) == ("1y", "")
        assert server.data("/api/v1/status/runtimeinfo")["storageRetention"] == "1y"
        assert server.query("up", OLD[1] / 1000)["result"]


@pytest.mark.parametrize("is_repaired", [False, True])
def test_lost_overrides_keep_everything_until_they_are_set_again(tmp_path, caplog, is_repaired):
    fill(tmp_path)
    for path in tmp_path.glob("*/retention.json"):
        path.write_bytes(b"")
    check(tmp_path, repair=is_repaired)
    for _ in range(2):
        assert kept_after_start(tmp_path, retention="30d") == keyed([NEW, OLD, OLDEST])
    assert "until you set both retention and retention_overrides" in caplog.text
    assert kept_after_start(tmp_path, **LONG | {"retention": "30d"}) == keyed([NEW, OLDEST])
