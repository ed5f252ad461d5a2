"""Faults at awkward moments: of the disk, of the bucket, and of two servers with one name."""

import errno
import queue
import shutil

import numpy as np
import pyarrow as pa
import pytest

from promlake.common import framing
from promlake.common.errors import BadInputError, DataDirectoryError, RetryLaterError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS
from promlake.storage.bucket.calls.answers import ReadCall
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.calls.writer_client import WriterClient, WriterError
from promlake.storage.bucket.object_store import bucket as bucket_module
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError, LostRaceError
from promlake.storage.bucket.object_store.documents import Attachment
from promlake.storage.bucket.query_node.merged_store import MergedStore
from promlake.storage.bucket.writer.tier import Tier
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.layout import Layout
from promlake.storage.maintenance.check import check
from tests.storage.bucket.support import hours_of, lake_settings, open_lake, open_writer
from tests.storage.helpers import keyed, open_store, read, read_glob, write


def fill_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def published(directory, bucket, samples):
    with open_writer(directory, bucket) as store:
        write(store, samples)
        store.flush()
        store.maintain()
    return samples


def test_a_disk_that_fills_after_a_commit_leaves_no_stray_object(tmp_path, bucket, monkeypatch):
    first, late = hours_of("up", [0]), hours_of("up", [0], nodes=[7])
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, first)
        with monkeypatch.context() as patch, pytest.raises(RetryLaterError, match="No space"):
            patch.setattr(Tier, "set_published", fill_disk)
            store.flush()
        write(store, late)
        store.flush()
    assert read_glob(bucket) == keyed(first + late)


def test_a_crash_while_catching_up_reports_no_loss(tmp_path, bucket, monkeypatch):
    first = published(tmp_path / "old", bucket, hours_of("up", [0]))
    late = published(tmp_path / "new", bucket, hours_of("up", [0], nodes=[7]))

    def crash(*_):
        shutil.copytree(tmp_path / "old", tmp_path / "crashed")
        fill_disk()

    with monkeypatch.context() as patch, pytest.raises(DataDirectoryError, match="No space"):
        patch.setattr(Catalog, "replace_manifest", crash)
        open_writer(tmp_path / "old", bucket)
    with open_writer(tmp_path / "crashed", bucket) as store:
        assert read(store) == keyed(first + late)
    assert check(tmp_path / "crashed").quarantined == []


def test_nothing_is_uploaded_beneath_a_mount_that_has_gone(tmp_path, bucket, monkeypatch):
    real, samples = Bucket.upload, hours_of("up", [0])

    def upload_while_unmounted(self, *arguments):
        bucket.rename(tmp_path / "away")
        bucket.mkdir()
        try:
            real(self, *arguments)
        finally:
            shutil.rmtree(bucket)
            (tmp_path / "away").rename(bucket)

    with open_writer(tmp_path / "data", bucket) as store:
        write(store, samples)
        with monkeypatch.context() as patch, pytest.raises(RetryLaterError, match="mounted"):
            patch.setattr(Bucket, "upload", upload_while_unmounted)
            store.flush()
        store.flush()
        store.maintain()
        assert read(store) == read_glob(bucket) == keyed(samples)


def test_a_writer_restarts_while_its_folder_is_away(tmp_path, bucket):
    old, new = published(tmp_path / "data", bucket, hours_of("up", [0])), hours_of("up", [1])
    bucket.rename(tmp_path / "away")
    with open_writer(tmp_path / "data", bucket) as store:
        assert not write(store, new).refusals
        with pytest.raises(RetryLaterError, match="mounted"):
            store.flush()
        (tmp_path / "away").rename(bucket)
        store.flush()
    assert read_glob(bucket) == keyed(old + new)


@pytest.mark.parametrize("kind", ["restored", "never joined", "lost a copy"])
def test_a_directory_that_may_be_behind_needs_its_bucket(tmp_path, bucket, requests, monkeypatch, kind):
    samples, data = published(tmp_path / "data", bucket, hours_of("up", [0])), tmp_path / "other"
    if kind == "restored":
        shutil.copytree(tmp_path / "data", data)
    elif kind == "never joined":
        with monkeypatch.context() as patch, pytest.raises(DataDirectoryError):
            patch.setattr(Tier, "set_published", fill_disk)
            open_writer(data, bucket)
    else:
        shutil.rmtree((data := tmp_path / "data") / "published")
    requests.fail_from = 0
    with pytest.raises(DataDirectoryError, match="cannot start without its bucket"):
        open_writer(data, bucket)
    requests.fail_from = float("inf")
    with open_writer(data, bucket) as store:
        assert read(store) == keyed(samples)


def test_of_two_updates_to_one_version_in_a_folder_the_second_loses(bucket):
    first, second = Bucket(lake_settings(bucket)), Bucket(lake_settings(bucket))
    first.create("writers/a/writer.json", b"nobody")
    _, version = first.get_versioned("writers/a/writer.json")
    first.update("writers/a/writer.json", b"first", version)
    with pytest.raises(LostRaceError):
        second.update("writers/a/writer.json", b"second", version)
    assert second.get("writers/a/writer.json") == b"first"


def test_a_bucket_that_hangs_is_left_alone_until_it_answers(bucket, monkeypatch):
    monkeypatch.setattr(bucket_module, "HANG_SECONDS", 0)
    monkeypatch.setattr(bucket_module, "AVOID_SECONDS", 3600)
    opened = Bucket(lake_settings(bucket))
    opened.put("key", b"content")
    with pytest.raises(BucketError), opened.request("get", "key"):
        raise TimeoutError
    with pytest.raises(BucketError, match="stopped answering"):
        opened.get_range("key", 0, 3)
    assert opened.get("key")[:3] == opened.get_range("key", 0, 3)


def test_a_retired_writer_fails_no_query_that_needs_no_object(tmp_path, bucket, requests):
    published(tmp_path / "data", bucket, hours_of("up", [0]))
    with open_lake(tmp_path / "query", bucket) as lake:
        [before] = lake.writers.poll()
        requests.fail_from = 0
        [after] = lake.writers.poll()
        assert after.days == before.days != frozenset()


def test_a_query_node_leaves_a_writer_that_cannot_know_it_was_replaced(tmp_path, bucket, clock, monkeypatch):
    stores, unreachable, notices = {}, set(), queue.Queue()

    def status(client, operation, message, *_):
        if client.url in unreachable:
            raise WriterError("It is not answering.")
        if operation == "replaced":
            return notices.put((client.url, message.header))
        document = stores[client.url].bucket_link.current_document().to_body()
        return Message({"document": document, "count": 0, "earliest_changed_ms": 0})

    def start(name):
        settings = lake_settings(bucket, advertise_url=f"http://{name}.invalid")
        stores[settings.advertise_url] = store = open_store(tmp_path / name, lake=settings)
        return store

    monkeypatch.setattr(WriterClient, "call", status)
    with start("old"), MergedStore(lake_settings(bucket), tmp_path / "query") as lake:
        assert lake.writers.poll()[0].client.url == "http://old.invalid"
        clock.let_pass(MINUTE_MS)
        with pytest.raises(DataDirectoryError, match=r"Another server, at http://old\.invalid"):
            start("new")  # The first is silent in the bucket, but answers.
        unreachable.add("http://old.invalid")
        with start("new"):
            unreachable.clear()
            assert lake.writers.poll()[0].client.url == "http://new.invalid"
            url, notice = notices.get(timeout=30)
            stores[url].bucket_link.claim.yield_to(**notice)
            with pytest.raises(RetryLaterError, match="takes no writes"):
                write(stores["http://old.invalid"], hours_of("up", [0]))
            assert not write(stores["http://new.invalid"], hours_of("up", [0])).refusals


def test_a_directory_remembers_where_its_bucket_is_but_no_secret(tmp_path, bucket):
    public = {"endpoint": "http://127.0.0.1:9", "region": "here"}
    secret = {"secret_access_key": "secret", "proxy_url": "http://user:secret@127.0.0.1:9"}
    open_store(tmp_path / "data", lake=lake_settings(bucket, object_store_options=public | secret)).close()
    assert Attachment.read(Layout(tmp_path / "data")).options == public


@pytest.mark.parametrize(
    ("operation", "header", "ids"),
    [
        ("members", {"selectors": [[["node", "=", 5]]]}, [1, 2]),
        ("count", {"selectors": [[[None, "=", "a"]]]}, [1, 2]),
        ("rows", {}, [2**63 - 1, -(2**63)]),
        ("rows", {"table": "series"}, [1, 2]),
    ],
)
def test_a_writer_refuses_a_malformed_call(operation, header, ids):
    arrays = {"metric_codes": np.zeros(2, np.int32), "metric_names": pa.array(["up"]), "ids": np.array(ids)}
    with pytest.raises(BadInputError):
        ReadCall(operation, Message({"span_ms": [MIN_TIME_MS, MAX_TIME_MS], **header}, arrays).encode())


def test_a_message_of_another_release_is_refused_with_the_remedy():
    sink = pa.BufferOutputStream()
    earlier = pa.RecordBatch.from_pydict({}, metadata={"promlake": '{"version":1}'})
    with pa.ipc.new_stream(sink, earlier.schema) as stream:
        stream.write_batch(earlier)
    later = framing.decode(Message({}).encode())._replace(kind="promlake-writer/999")
    for content in (sink.getvalue().to_pybytes(), framing.encode(later)):
        with pytest.raises(BadInputError, match="must run the same release"):
            Message.decode(content)
