"""A bucket that fails or hangs costs only the requests that need it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from promlake.common.errors import DataDirectoryError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS, now_ms
from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.model.tables import Table
from promlake.storage.bucket.object_store.bucket import Bucket
from promlake.storage.bucket.writer import admission
from tests.storage.bucket.support import files_in, hours_of, open_writer
from tests.storage.helpers import MIDNIGHT_MS, keyed, listed, read, selectors, series, write
from tests.support import remote_write

OLD = hours_of("up", [0, 24, 48]) + hours_of("secret", [24])
PATIENCE_SECONDS = 30


@pytest.fixture
def store(tmp_path, bucket):
    """Its three old days have left the disk."""
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, [*OLD, (series("live"), now_ms(), 1.0)])
        store.flush()
        store.maintain()
        assert not files_in(store.directory, "series/date=2026-03-0*/*")
        yield store


@pytest.fixture
def hang(monkeypatch):
    """`hang(text)` makes requests for such keys hang until `hang.over` is set."""
    real = Bucket.request

    def start(text=""):
        def request(self, operation, key):
            if text in key:
                start.is_waited_for.set()
                start.over.wait(2 * PATIENCE_SECONDS)
            return real(self, operation, key)

        monkeypatch.setattr(Bucket, "request", request)

    start.is_waited_for, start.over = threading.Event(), threading.Event()
    yield start
    start.over.set()


def submit(receiver, metric, time_ms, **labels):
    body = remote_write.body([remote_write.Series({"__name__": metric, **labels}, [(time_ms, 1.0)])])
    return receiver.submit(body, "", "snappy")


def assert_stored(outcomes):
    assert all(outcome.result(PATIENCE_SECONDS).written[Table.SAMPLES] == 1 for outcome in outcomes)


def test_while_it_fails_only_the_backfill_fails(store, requests):
    requests.fail_from = 0
    with closing(Receiver(store)) as receiver:
        pairs = [
            (submit(receiver, "late", MIDNIGHT_MS + n), submit(receiver, f"live{n}", now_ms()))
            for n in range(20)
        ]
        assert_stored(live for _, live in pairs)
        assert all(isinstance(late.exception(PATIENCE_SECONDS), RetryLaterError) for late, _ in pairs)


def test_while_it_hangs_only_the_backfill_waits(store, hang, monkeypatch):
    monkeypatch.setattr(admission, "WRITE_WAITS_SECONDS", 2 * PATIENCE_SECONDS)
    with closing(Receiver(store)) as receiver:
        assert_stored([submit(receiver, "live", now_ms())])
        hang()
        late = submit(receiver, "late", MIDNIGHT_MS)
        assert_stored([submit(receiver, f"live{n}", now_ms()) for n in range(20)])
        store.flush_head()
        assert not late.done()
        hang.over.set()
        assert_stored([late])


def test_only_a_late_replica_waits_for_its_twins_in_the_bucket(store, hang):
    with closing(Receiver(store, IngestSettings(ha_replica_label="replica"))) as receiver:
        assert_stored([submit(receiver, "live", now_ms(), replica="a")])
        hang("samples/")
        late = submit(receiver, "up", MIDNIGHT_MS + 1000, node="0", replica="b")
        assert hang.is_waited_for.wait(PATIENCE_SECONDS)
        assert_stored([submit(receiver, f"live{n}", now_ms(), replica="a") for n in range(20)])
        hang.over.set()
        assert_stored([late])


def test_one_request_that_cannot_be_stored_fails_no_other_of_its_group(store, monkeypatch):
    real, all_sent = store.append, threading.Event()

    def append(batches):
        all_sent.wait(PATIENCE_SECONDS)
        if any(batch.points[Table.SAMPLES].ts_ms[0] == cursed_ms for batch in batches):
            raise DataDirectoryError("That day cannot be read.")
        return real(batches)

    cursed_ms = now_ms() + MINUTE_MS
    monkeypatch.setattr(store, "append", append)
    with closing(Receiver(store)) as receiver:
        outcomes = [submit(receiver, "live", cursed_ms + n - 10) for n in range(20)]
        all_sent.set()
        assert isinstance(outcomes.pop(10).exception(PATIENCE_SECONDS), DataDirectoryError)
        assert_stored(outcomes)


@pytest.mark.parametrize("hanging", ["/index/", "series/", "samples/"])
def test_a_flush_does_not_wait_for_a_delete(store, hang, hanging):
    hang(hanging)
    start_ms = MIDNIGHT_MS + DAY_MS + 25 * MINUTE_MS
    with ThreadPoolExecutor(2) as pool:
        deleting = pool.submit(store.delete_series, selectors("secret"), start_ms, MAX_TIME_MS)
        assert hang.is_waited_for.wait(PATIENCE_SECONDS)
        write(store, [(series("live"), now_ms(), 2.0)])
        pool.submit(store.flush_head).result(PATIENCE_SECONDS)
        assert not deleting.done()
        hang.over.set()
        deleting.result()
    assert read(store, "secret") == keyed([sample for sample in OLD[-18:] if sample[1] < start_ms])


def test_a_delete_fetches_only_the_days_that_have_its_series(store):
    store.delete_series(selectors("secret"), MIN_TIME_MS, MAX_TIME_MS)
    store.clean_tombstones()
    assert files_in(store.directory, "series/date=2026-03-0*") == ["series/date=2026-03-03"]
    assert listed(store, "secret") == set()
    assert read(store, "up") == keyed(hours_of("up", [0, 24, 48]))


def test_a_flush_does_not_wait_for_retention(tmp_path, bucket, store, hang):
    store.close()
    retention = f"{(now_ms() - MIDNIGHT_MS) // HOUR_MS - 30}h"
    with open_writer(tmp_path / "data", bucket, retention=retention) as store, ThreadPoolExecutor(2) as pool:
        hang("/index/")
        expiring = pool.submit(store.maintain)
        assert hang.is_waited_for.wait(PATIENCE_SECONDS)
        write(store, [(series("live"), now_ms(), 2.0)])
        pool.submit(store.flush_head).result(PATIENCE_SECONDS)
        hang.over.set()
        expiring.result()
        assert read(store, "up") == keyed(hours_of("up", [48]))
