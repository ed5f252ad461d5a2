"""The receiver over a real store."""

import threading

import pytest
from prometheus_client import CollectorRegistry

from promlake.common.errors import BadInputError, RetryLaterError, UnsupportedMediaError
from promlake.common.units import DAY_MS, MAX_TIME_MS, MIN_TIME_MS, now_ms
from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.model.tables import Table
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.support.remote_write import CONTENT_TYPES, STALE, Exemplar, Histogram, Metadata, Series, body


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path, StoreSettings(retention="0")) as store:
        yield store


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def receiver(store, registry):
    receiver = Receiver(store, IngestSettings(), registry)
    yield receiver
    receiver.close()


def submit(receiver, series, version=1, **options):
    return receiver.submit(body(series, version), CONTENT_TYPES[version], "snappy", **options)


def one(name, ts_ms=1000, **labels):
    return Series({"__name__": name, **labels}, [(ts_ms, 1.0)])


def stored(store):
    """Each series' label values, with its samples' times."""
    with store.reader() as reader:
        selection = reader.select([], MIN_TIME_MS, MAX_TIME_MS)
        offsets, ts_ms, _ = selection.read(0, len(selection), MIN_TIME_MS, MAX_TIME_MS)
        names = [" ".join(labels.values()) for labels in selection.labels.to_dicts()]
    return {name: ts_ms[offsets[i] : offsets[i + 1]].tolist() for i, name in enumerate(names)}


def stall(receiver, store):
    """Holds the storing thread inside a write until the returned event is set."""
    entered, released = threading.Event(), threading.Event()
    append = store.append

    def slow_append(batches):
        entered.set()
        released.wait(60)
        return append(batches)

    store.append = slow_append
    submit(receiver, [one("first")])
    assert entered.wait(200)
    return released


def test_both_versions_and_a_repeat_make_one_sample(receiver, store):
    reordered = Series([("b", "2"), ("empty", ""), ("__name__", "m"), ("a", "1")], [(1000, 1.0)])
    for series, version in [(one("m", a="1", b="2"), 1), (reordered, 2), (reordered, 1)]:
        assert submit(receiver, [series], version).result().written[Table.SAMPLES] == 1
    assert stored(store) == {"m 1 2": [1000]}


def test_counts_are_by_what_the_sender_sent(receiver, store):
    histograms = [(1, Histogram(1, 1.0, positive={0: 1})), (2, Histogram(sum=STALE))]
    series = Series(
        {"__name__": "h"}, histograms, [Exemplar(1, 1.0, {"a": "b"})], Metadata("histogram", "Help")
    )
    outcome = submit(receiver, [series, one("m")], 2).result()
    assert outcome == ({Table.SAMPLES: 1, Table.HISTOGRAMS: 2, Table.EXEMPLARS: 1}, None, 4, 0)
    with store.reader() as reader:
        assert reader.metadata()["h"] == ("histogram", "Help", "")


def test_refusals_of_the_decoder_and_the_store_are_both_told(receiver, store, registry):
    series = [one("broken", a=b"\xff"), one("early", now_ms() + 365 * DAY_MS), one("good")]
    outcome = submit(receiver, series).result()
    assert outcome.written[Table.SAMPLES] == 1
    assert "broken" in outcome.error
    assert "early" in outcome.error
    assert stored(store) == {"good": [1000]}
    assert registry.get_sample_value("promlake_ingest_refused_total", {"reason": "invalid_labels"}) == 1
    assert registry.get_sample_value("promlake_ingest_requests_total", {"outcome": "partly_refused"}) == 1


@pytest.mark.parametrize(
    ("content_type", "encoding"),
    [("application/json", "snappy"), ("application/x-protobuf;proto=other.Request", ""), ("", "gzip")],
)
def test_other_media_are_unsupported(receiver, content_type, encoding):
    with pytest.raises(UnsupportedMediaError):
        receiver.submit(b"", content_type, encoding)


def test_the_body_size_is_limited(receiver):
    receiver.reconfigure(IngestSettings(max_write_body_size=10))
    with pytest.raises(BadInputError, match="max_write_body_size"):
        submit(receiver, [one("m")])


def test_waiting_requests_share_an_append_and_a_bad_one_fails_alone(receiver, store, monkeypatch):
    released, sizes, append = stall(receiver, store), [], store.append
    monkeypatch.setattr(store, "append", lambda batches: sizes.append(len(batches)) or append(batches))
    good = [submit(receiver, [one("m", ts_ms)]) for ts_ms in range(5)]
    assert isinstance(receiver.submit(b"\x05junk", "", "").exception(), BadInputError)
    released.set()
    assert [future.result().error for future in good] == [None] * 5
    assert (sizes, stored(store)["m"], receiver.queued_bytes) == ([5], [0, 1, 2, 3, 4], 0)


def test_an_unforeseen_error_after_the_append_fails_its_request_and_no_later_one(
    receiver, store, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(store, "append", lambda batches: [None] * len(batches))
        assert isinstance(submit(receiver, [one("m", 1)]).exception(60), AttributeError)
    assert submit(receiver, [one("m", 2)]).result(60).error is None
    assert receiver.queued_bytes == 0


def test_decoding_waits_once_a_group_is_full_and_a_request_can_be_withdrawn_until_then(receiver, store):
    released = stall(receiver, store)
    filling = submit(receiver, [Series({"__name__": "large"}, [(ts_ms, 1.0) for ts_ms in range(200_000)])])
    withdrawn, kept = (submit(receiver, [one("m", ts_ms)]) for ts_ms in (1, 2))
    with pytest.raises(TimeoutError):
        receiver.submit(b"\x05junk", "", "").exception(0.2)
    assert withdrawn.cancel()
    released.set()
    assert (filling.result().error, kept.result().error, stored(store)["m"]) == (None, None, [2])


def test_a_full_queue_asks_for_a_retry_and_closing_drains_it(receiver, store):
    receiver.reconfigure(IngestSettings(max_write_queue_size=200))
    released, accepted = stall(receiver, store), []
    with pytest.raises(RetryLaterError, match="max_write_queue_size"):
        for ts_ms in range(100):
            accepted.append(submit(receiver, [one("m", ts_ms)]))
    released.set()
    receiver.close()
    assert len(stored(store)["m"]) == len(accepted) > 1
    with pytest.raises(RetryLaterError, match="shutting down"):
        submit(receiver, [one("m")])


def test_new_relabel_rules_apply_to_known_series_and_discards_count_as_written(receiver, store, registry):
    steps = [[], [{"action": "labeldrop", "regex": "pod"}], [{"action": "drop"}], []]
    for ts_ms, rules in enumerate(steps):
        receiver.reconfigure(IngestSettings(write_relabel_configs=rules))
        outcome = submit(receiver, [one("m", ts_ms, pod="p")], 2).result()
        assert (outcome.written[Table.SAMPLES], outcome.error) == (1, None)
    assert stored(store) == {"m p": [0, 3], "m": [1]}
    assert registry.get_sample_value("promlake_ingest_discarded_total", {"reason": "relabel"}) == 1
