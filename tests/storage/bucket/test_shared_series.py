"""Series that several writers received, as a query node counts and merges them."""

import random

import pyarrow as pa
import pytest

from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.tables import PAYLOADS, Table
from promlake.storage.bucket.calls.answers import ReadCall
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.calls.writer_client import WriterClient
from promlake.storage.bucket.query_node import merged_cardinality
from promlake.storage.bucket.query_node.merged_store import MergedStore
from tests.storage.bucket.support import Cluster, lake_settings, open_lake, open_writer
from tests.storage.helpers import MIDNIGHT_MS, batch_of, open_store, series, write

DAY = (MIDNIGHT_MS, MIDNIGHT_MS + HOUR_MS)


def counts_of(source, span_ms=DAY):
    with source.reader() as reader:
        found = reader.cardinality(*span_ms)
        return found.series, sorted(map(str, found.pairs.to_pylist())), reader.warnings


def counts_after(folder, sent):
    """Of the writers' query node, and of one store that gets everything."""
    with open_store(folder / "single") as single:
        for name, label_sets in sent.items():
            with open_writer(folder / name, folder / "bucket", name) as writer:
                for store in (writer, single):
                    write(store, [(labels, MIDNIGHT_MS, 1.0) for labels in label_sets])
                writer.flush()
        with open_lake(folder / "query", folder / "bucket", *sent) as merged:
            return counts_of(merged), counts_of(single)


@pytest.mark.parametrize("seed", range(3))
def test_a_series_that_several_writers_have_counts_once(tmp_path, seed):
    rng, values = random.Random(seed), ["", "a|b", "c.*", "(d)", "e\\", "f\n", "é"]
    everyone = {series(rng.choice("mn"), node=rng.choice(values), gpu=rng.choice(values)) for _ in range(60)}
    everyone = sorted({frozenset(pair for pair in labels if pair[1]) for labels in everyone}, key=sorted)
    merged, single = counts_after(tmp_path, {name: rng.sample(everyone, 15) for name in "abc"})
    assert merged == single and single[0] < 45


@pytest.mark.parametrize(("shared_nodes", "is_exact"), [(0, True), (1, True), (3, False)])
def test_only_too_many_shared_series_make_the_counts_upper_bounds(
    tmp_path, monkeypatch, shared_nodes, is_exact
):
    monkeypatch.setattr(merged_cardinality, "MOST_COMPARED_SERIES", 10)
    nodes = {"a": range(10), "b": range(10 - shared_nodes, 20)}
    sent = {name: [series(m, node=node) for m in "mno" for node in own] for name, own in nodes.items()}
    merged, single = counts_after(tmp_path, sent)
    if is_exact:
        assert merged == single
    else:
        assert merged[0] == 69 and "upper bounds: up to 18 " in merged[2][0]


def test_series_count_whether_their_hours_are_uploaded_or_open(tmp_path, monkeypatch):
    def call(client, operation, message, *_):
        if operation == "status":
            document = writer.bucket_link.current_document().to_body()
            return Message({"document": document, "count": 0, "earliest_changed_ms": 0})
        with writer.reader() as reader:
            answer = ReadCall(operation, message.encode()).answer(reader, lambda *charge: None)
            return Message.decode(answer.encode())

    monkeypatch.setattr(WriterClient, "call", call)
    bucket, span_ms = tmp_path / "bucket", (MIDNIGHT_MS, MIDNIGHT_MS + 3 * HOUR_MS)
    with open_writer(tmp_path / "data", bucket) as writer:
        write(writer, [(series("up", node=node), MIDNIGHT_MS, 1.0) for node in "abc"])
        writer.flush()
        write(writer, [(series("up", node=node), MIDNIGHT_MS + 2 * HOUR_MS, 1.0) for node in "cd"])
        with MergedStore(lake_settings(bucket), tmp_path / "query") as merged:
            assert counts_of(merged, span_ms) == counts_of(writer, span_ms)
            assert counts_of(merged, span_ms)[0] == 4


def test_over_several_days_all_writers_are_counted_on_the_same_day(tmp_path):
    for name, days in (("a", ("abc", "a")), ("b", ("a", "adef"))):
        with open_writer(tmp_path / name, tmp_path / "bucket", name) as writer:
            for day, nodes in enumerate(days):
                write(writer, [(series("up", node=node), MIDNIGHT_MS + day * DAY_MS, 1.0) for node in nodes])
            writer.flush()
    with open_lake(tmp_path / "query", tmp_path / "bucket", "a", "b") as merged:
        both_days = counts_of(merged, (MIDNIGHT_MS, MIDNIGHT_MS + 2 * DAY_MS))
        assert both_days == counts_of(merged, (MIDNIGHT_MS + DAY_MS, MIDNIGHT_MS + 2 * DAY_MS))
        assert both_days[0] == 4


def test_a_pair_keeps_the_exemplars_of_both_writers_once(tmp_path):
    cluster, labels = Cluster(tmp_path), series("latency")
    for name, traces in (("p", {0: "both", 15: "p"}), ("q", {0: "both", 4: "q", 15: "other"})):
        settings = lake_settings(cluster.bucket, writer_id=name, writer_group="g")
        with open_store(tmp_path / name, lake=settings) as writer:
            samples = [(labels, MIDNIGHT_MS + second * 1000, 1.0) for second in traces]
            rows = [{"value": 1.0, "labels": [("trace", trace)]} for trace in traces.values()]
            write(writer, samples)
            writer.append(
                [
                    batch_of(
                        samples, Table.EXEMPLARS, pa.RecordBatch.from_pylist(rows, PAYLOADS[Table.EXEMPLARS])
                    )
                ]
            )
            writer.flush()
    with cluster:
        node = cluster.query_node("--retired-writers", "p", "--retired-writers", "q")
        [found] = node.data(
            "/api/v1/query_exemplars", {"query": "latency", "start": DAY[0] / 1000, "end": DAY[1] / 1000}
        )
        in_sql = node.post(
            "/api/v1/sql", {"query": "SELECT exemplar_labels['trace'] FROM exemplars ORDER BY 1"}
        )
    assert sorted(each["labels"]["trace"] for each in found["exemplars"]) == ["both", "other", "p", "q"]
    assert in_sql.json()["data"]["rows"] == [["both"], ["other"], ["p"], ["q"]]
