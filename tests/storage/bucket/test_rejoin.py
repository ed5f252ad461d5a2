"""An old disk that returns after its replacement has taken the same series."""

import shutil
import sys

import duckdb
import pyarrow as pa
import pytest

from promlake.common.errors import RetryLaterError
from promlake.common.units import HOUR_MS
from promlake.model.tables import PAYLOADS, Table
from promlake.query import connect
from promlake.storage.bucket.writer import rejoin, renumbering
from promlake.storage.maintenance.check import check
from tests.storage.bucket.support import hours_of, open_writer
from tests.storage.disk_recorder import DiskRecorder, lay_out
from tests.storage.helpers import MIDNIGHT_MS, batch_of, keyed, read, read_glob, read_sql, write

SEALED = hours_of("up", [0, 1], range(8)) + hours_of("down", [1], [0])
RECENT = hours_of("up", [2], range(10))
# In two files, of which the second has rows of a series that the first brought.
LOGGED = hours_of("up", [2, 24], range(9, 12)), hours_of("up", [3], [11])
# In another order, so that the ids sort differently.
REPLACEMENT = hours_of("up", [1, 2], [11, 9, 7, 3, 2, 20], value=100.0)
EVERYTHING = keyed(REPLACEMENT + SEALED + RECENT + LOGGED[0] + LOGGED[1])
CRASHES_TRIED = 4


def write_exemplars(store, samples):
    rows = [{"value": value, "labels": [("node", dict(labels)["node"])]} for labels, _, value in samples]
    payload = pa.RecordBatch.from_pylist(rows, PAYLOADS[Table.EXEMPLARS])
    store.append([batch_of(samples, Table.EXEMPLARS, payload)])


@pytest.fixture
def old(tmp_path, bucket, requests, tiny_files, monkeypatch):
    monkeypatch.setattr(renumbering, "RUN_ROWS", 40)
    with open_writer(tmp_path / "old", bucket) as store:
        write(store, SEALED)
        requests.fail_from = 0
        with pytest.raises(RetryLaterError):
            store.flush()
        write(store, RECENT)
        write_exemplars(store, RECENT)
        store.flush_head()
        write(store, LOGGED[0])
    with open_writer(tmp_path / "old", bucket) as store:
        write(store, LOGGED[1])
        write_exemplars(store, LOGGED[1])
    requests.fail_from = float("inf")
    with open_writer(tmp_path / "new", bucket) as store:
        for first in range(0, len(REPLACEMENT), 6):
            write(store, REPLACEMENT[first : first + 6])
        store.flush()
    return tmp_path / "old"


def assert_each_row_is_there_once(directory, bucket):
    with open_writer(directory, bucket) as store, connect(directory) as connection:
        assert read(store) == read_sql(connection) == EVERYTHING
        assert len(read(store, "up", MIDNIGHT_MS, MIDNIGHT_MS + HOUR_MS - 1)) == 8 * 6
        twice = "SELECT fingerprint FROM series GROUP BY date, fingerprint HAVING count(*) > 1"
        assert connection.execute(twice).fetchall() == []
        matches = "SELECT labels['node'] = exemplar_labels['node'], count(*) FROM exemplars GROUP BY ALL"
        assert connection.execute(matches).fetchall() == [(True, len(RECENT + LOGGED[1]))]
        store.flush()
    assert read_glob(bucket) == EVERYTHING


def test_its_rows_take_the_ids_in_the_bucket(old, bucket):
    assert_each_row_is_there_once(old, bucket)
    report = check(old)
    assert report.problems == report.quarantined == []


@pytest.mark.skipif(sys.platform != "linux", reason="the recorder reads /proc")
def test_a_crash_or_a_power_cut_meanwhile_loses_nothing(old, bucket, tmp_path, monkeypatch):
    real, images = rejoin.drop_repeated_series, {}

    def keep(image):
        # What is inside the staging folder makes no difference.
        images[frozenset(item for item in image.items() if item[0].parts[0] != "staging")] = image

    def recorded(*arguments):
        with DiskRecorder(old, monkeypatch, keep):
            real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(rejoin, "drop_repeated_series", recorded)
        open_writer(old, bucket).close()
    assert len(images) > CRASHES_TRIED
    for number, image in enumerate(list(images.values())[:: len(images) // CRASHES_TRIED]):
        crashed, own_bucket = tmp_path / f"crashed-{number}", tmp_path / f"bucket-{number}"
        lay_out(image, crashed)
        with open_writer(crashed, shutil.copytree(bucket, own_bucket)) as store:
            store.flush()
            assert read(store) == read_glob(own_bucket) == EVERYTHING
        assert not (crashed / "quarantine").exists()


def test_damage_in_a_log_that_is_rewritten_is_still_reported(old, bucket, tmp_path):
    with open_writer(tmp_path / "spare", tmp_path / "other") as store:
        write(store, hours_of("lost", [5]))
    damaged = bytearray(next((tmp_path / "spare/log").iterdir()).read_bytes())
    damaged[50] ^= 1
    damaged[-1] ^= 1
    (old / "log" / f"{9 * 10**15}.log").write_bytes(damaged)
    with pytest.raises(duckdb.Error, match="2 damaged record"):
        assert_each_row_is_there_once(old, bucket)
    for note in old.glob("quarantine/*.note.json"):
        note.unlink()
    assert_each_row_is_there_once(old, bucket)
    assert [path.read_bytes() for path in old.glob("quarantine/*.log")] == [damaged]
