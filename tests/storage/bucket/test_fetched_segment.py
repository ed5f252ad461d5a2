"""An index read from a bucket in pieces answers as the whole file does."""

import zlib

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows, LabelTable
from promlake.storage.bucket.object_store import fetched_segment, keys
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError
from promlake.storage.bucket.object_store.documents import PublishedIndex
from promlake.storage.bucket.object_store.fetched_segment import FetchedSegment
from promlake.storage.bucket.object_store.object_cache import ObjectCache
from promlake.storage.index import series_files
from promlake.storage.index.segment import Segment
from promlake.storage.wal.records import SeriesRecord
from tests.storage.bucket.support import lake_settings
from tests.storage.helpers import metric_value, selectors

CHUNK_BYTES = 512
ONE_NODE = 'm3{node="n17"}'


@pytest.fixture(scope="module")
def whole():
    labels = LabelRows.from_dicts(
        {
            "__name__": f"m{n % 7}",
            "node": f"n{n // 50}",
            "uid": f"{n * 2654435761:040x}",
            "sometimes": f"é{n % 300}" if n % 3 else "",
            f"only_{n % 7}": "same",
        }
        for n in range(10_000)
    )
    return Segment.build([SeriesRecord(0, np.arange(len(labels)) + 1, fingerprints_of(labels), labels)])


class Published:
    def __init__(self, bucket, segment):
        self._registry = CollectorRegistry()
        self.objects = ObjectCache(Bucket(lake_settings(bucket), self._registry), bucket / "cache", 0)
        self.path = bucket / keys.index_key("main", 0, "name")
        self.path.parent.mkdir(parents=True)
        series_files.write_index(self.path, segment)
        self.content = content = self.path.read_bytes()
        checksums = [zlib.crc32(content[at : at + CHUNK_BYTES]) for at in range(0, len(content), CHUNK_BYTES)]
        hours = series_files.encode_hours(segment.hours)
        self._index = PublishedIndex(0, len(content), checksums, hours, CHUNK_BYTES)

    def open(self):
        return FetchedSegment(self.objects, "main", 0, "name", self._index)

    def fetched(self, unit):
        return metric_value(self._registry, f"object_store_{unit}_total", operation="get_range")


@pytest.fixture
def published(bucket, whole, monkeypatch):
    """Chunks so small that a piece left out is missed."""
    monkeypatch.setattr(fetched_segment, "WHOLE_BYTES", 0)
    published = Published(bucket, whole)
    yield published
    published.objects.close()


def answer(segment, selector):
    rows = segment.match(selectors(selector))
    columns = [segment.column(name, rows) for name in ("sometimes", "absent")]
    return (
        segment.ids[rows].tolist(),
        segment.fingerprints[rows].tolist(),
        [(column.to_strings().to_pylist(), column.compact().values.to_pylist()) for column in columns],
        segment.labels(rows).to_dicts(),
    )


@pytest.mark.parametrize(
    "selector",
    [
        ONE_NODE,
        "",
        "m6",
        '{node="n199"}',
        '{uid=~".*00"}',
        'm0{sometimes="",node=~"n1."}',
        '{only_2="same",sometimes="é5"}',
        'm1{node="none"}',
    ],
)
def test_it_answers_as_the_whole_file_and_then_fetches_nothing(published, whole, selector):
    segment = published.open()
    assert answer(segment, selector) == answer(whole, selector)
    requests = published.fetched("requests")
    assert answer(segment, selector) == answer(whole, selector)
    assert published.fetched("requests") == requests
    assert (
        LabelTable.from_rows(segment.label_rows()).to_dicts()
        == LabelTable.from_rows(whole.label_rows()).to_dicts()
    )


def test_a_few_series_fetch_only_their_own_values(published):
    assert len(answer(published.open(), ONE_NODE)[0]) == 8
    assert published.fetched("bytes") < len(published.content) / 30


def test_scattered_rows_take_few_requests(published):
    segment = published.open()
    segment.values("node")
    before = published.fetched("requests")
    assert len(segment.match(selectors('{node=~"n.*0"}'))) == 1000
    assert published.fetched("requests") - before < 2 * 16


def test_it_can_be_read_from_every_thread_of_the_pool_at_once(published, whole):
    reads = [published.objects.pool.submit(lambda: answer(published.open(), ONE_NODE)) for _ in range(32)]
    assert [read.result(30) for read in reads] == [answer(whole, ONE_NODE)] * 32


@pytest.mark.parametrize("field", ["value", "fingerprint"])
def test_a_damaged_piece_fails_until_it_is_restored(published, whole, field):
    segment, rows = published.open(), whole.match(selectors(ONE_NODE))
    piece = (
        whole.labels(rows).to_dicts()[0]["uid"].encode() if field == "value" else whole.fingerprints[rows[0]]
    )
    published.path.write_bytes(published.content.replace(bytes(piece), bytes(len(bytes(piece)))))
    with pytest.raises(BucketError, match="is damaged"):
        answer(segment, ONE_NODE)
    published.path.write_bytes(published.content)
    assert answer(segment, ONE_NODE) == answer(whole, ONE_NODE)
