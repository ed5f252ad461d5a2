"""A server that is told to stop does not wait for a long upload."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from promlake.common.background import StoppingError
from promlake.common.errors import RetryLaterError
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.calls.writer_client import WriterClient
from promlake.storage.bucket.object_store.bucket import PIECE_BYTES, Bucket
from promlake.storage.bucket.query_node.merged_store import MergedStore
from tests.storage.bucket.support import files_in, hours_of, lake_settings, open_writer
from tests.storage.helpers import keyed, read_glob, write


def test_an_upload_stops_between_its_pieces_and_leaves_nothing(tmp_path, bucket):
    def checkpoint():
        if next(allowed, None) is None:
            raise StoppingError

    content, allowed, opened = bytes(3 * PIECE_BYTES), iter(range(2)), Bucket(lake_settings(bucket))
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(StoppingError):
        opened.upload("key", tmp_path / "file", zlib.crc32(content), checkpoint)
    assert opened.keys("") == [] and not opened.is_failing
    opened.upload("key", tmp_path / "file", zlib.crc32(content), lambda: None)
    assert opened.get("key") == content


def test_an_interrupted_flush_ends_early_and_the_next_start_finishes_it(tmp_path, bucket, monkeypatch):
    real, samples = Bucket.upload, hours_of("up", range(3))

    def upload_and_stop(self, key, *arguments):
        real(self, key, *arguments)
        if key.startswith("samples/"):
            store.interrupt()

    with open_writer(tmp_path / "data", bucket) as store, monkeypatch.context() as patch:
        write(store, samples)
        patch.setattr(Bucket, "upload", upload_and_stop)
        with pytest.raises(RetryLaterError, match="shutting down"):
            store.flush()
    assert len(files_in(bucket, "samples/*/*/*")) == 1
    with open_writer(tmp_path / "data", bucket) as store:
        store.flush()
    assert read_glob(bucket) == keyed(samples)


def test_a_query_node_does_not_wait_for_its_writers_flush(tmp_path, bucket, monkeypatch):
    is_flushing, is_over = threading.Event(), threading.Event()

    def call(self, operation, message, timeout):
        if operation == "status":
            return Message({"document": document, "count": 0, "earliest_changed_ms": 0})
        is_flushing.set()
        is_over.wait(60)

    with open_writer(tmp_path / "data", bucket) as store:
        document = store.bucket_link.current_document().to_body()
    monkeypatch.setattr(WriterClient, "call", call)
    with MergedStore(lake_settings(bucket), tmp_path / "query") as merged, ThreadPoolExecutor() as pool:
        flush = pool.submit(merged.flush)
        assert is_flushing.wait(60)
        merged.interrupt()
        with pytest.raises(RetryLaterError, match="shutting down"):
            flush.result()
        is_over.set()
