"""A few late rows are published beside an hour's main files, which stay as they are."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prometheus_client import CollectorRegistry

from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.model.tables import PAYLOADS, Table
from promlake.query import connect
from promlake.storage.maintenance.check import check
from tests.storage.helpers import (
    MIDNIGHT_MS,
    batch_of,
    keyed,
    metric_value,
    open_store,
    read,
    read_glob,
    read_sql,
    selectors,
    series,
    write,
)

pytestmark = pytest.mark.usefixtures("tiny_files")


def scrapes(seconds, nodes=range(8), value=1.0):
    return [
        (series(f"m{metric}", node=node), MIDNIGHT_MS + second * 1000, value + node)
        for second in seconds
        for node in nodes
        for metric in range(4)
    ]


ON_TIME = scrapes(range(0, 80, 10))


def publish(store, samples):
    write(store, samples)
    store.flush()


def files(directory, pattern="*"):
    return set(directory.glob(f"samples/*/*/{pattern}"))


def test_one_nodes_late_scrapes_rewrite_no_main_file_until_they_are_a_tenth_of_the_hour(tmp_path):
    samples = list(ON_TIME)
    with open_store(tmp_path) as store:
        publish(store, samples)
        main = files(tmp_path)
        for second in range(1, 7):
            samples += scrapes([second], [3])
            publish(store, samples[-4:])
            (late,) = files(tmp_path) - main
            assert main < files(tmp_path) and pq.read_metadata(late).num_rows == 4 * second
        assert len(main) > 3 and read(store) == read_glob(tmp_path) == keyed(samples)
        assert read_sql(connect(tmp_path)) == keyed(samples)
        samples += scrapes([7], [3])
        publish(store, samples[-4:])
    assert not files(tmp_path, "late-*") and read_glob(tmp_path) == keyed(samples)


def test_the_first_value_wins_against_main_and_late_files(tmp_path):
    late, registry = scrapes([5], [3]), CollectorRegistry()
    with open_store(tmp_path, registry=registry) as store:
        publish(store, ON_TIME)
        main = files(tmp_path)
        publish(store, late)
        again = scrapes([5, 10, 15], [3], value=2.0) + scrapes([20], [4])
        publish(store, again)
        assert read(store) == read_glob(tmp_path) == keyed(ON_TIME + late + again)
    assert main < files(tmp_path)
    assert metric_value(registry, "storage_discarded_rows_total", table="samples", reason="repeat") == 12
    assert metric_value(registry, "storage_collisions_total", table="samples") == 8


def test_a_late_exemplar_is_a_repeat_only_with_the_same_labels(tmp_path):
    def publish_exemplars(samples, traces):
        rows = [{"value": 1.0, "labels": [("trace", trace)]} for trace in traces]
        payload = pa.RecordBatch.from_pylist(rows, PAYLOADS[Table.EXEMPLARS])
        store.append([batch_of(samples, Table.EXEMPLARS, payload)])
        store.flush()

    with open_store(tmp_path) as store:
        publish_exemplars(ON_TIME, "a" * len(ON_TIME))
        publish_exemplars(scrapes([10], [3]), "abac")
    (late,) = tmp_path.glob("exemplars/*/*/late-*")
    rows = pq.ParquetFile(late).read(["metric", "labels"]).to_pylist()
    assert [(row["metric"], row["labels"]) for row in rows] == [
        ("m1", [("trace", "b")]),
        ("m3", [("trace", "c")]),
    ]


def test_a_delete_reaches_both_kinds_of_file_and_leaves_the_other_main_ones(tmp_path):
    late = scrapes([5], [3])
    with open_store(tmp_path) as store:
        publish(store, ON_TIME)
        main = files(tmp_path)
        publish(store, late)
        store.delete_series(selectors('m1{node="3"}'), MIN_TIME_MS, MAX_TIME_MS)
        store.clean_tombstones()
    assert len(main - files(tmp_path)) == 1
    assert read_glob(tmp_path) == keyed(s for s in ON_TIME + late if s[0] != series("m1", node=3))
    assert check(tmp_path).problems == []


def test_a_late_file_that_is_put_back_by_hand_doubles_no_row_in_sql(tmp_path):
    data, samples = tmp_path / "data", ON_TIME + scrapes([5])
    with open_store(data) as store:
        publish(store, ON_TIME)
        publish(store, scrapes([5], [3]))
        (late,) = files(data, "late-*")
        shutil.copy(late, tmp_path)
        publish(store, scrapes([5]))
    assert not late.exists()
    shutil.copy(tmp_path / late.name, late)
    with open_store(data) as store:
        assert read(store) == keyed(samples)
        store.maintain()
        assert read_sql(connect(data)) == keyed(samples)
