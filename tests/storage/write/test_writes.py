"""What a write is promised, before a flush, after it, after sealing and after a restart."""

import math
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prometheus_client import CollectorRegistry

from promlake.common.errors import DataDirectoryError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS, now_ms
from promlake.model.batch import MetricMetadata, WriteBatch
from promlake.model.tables import PAYLOADS, SERIES_SCHEMA, Table, schema_of
from promlake.storage.directory_reader import read_directory
from tests.storage.helpers import (
    MIDNIGHT_MS,
    STALE,
    batch_of,
    keyed,
    metric_value,
    open_beside,
    open_store,
    read,
    read_glob,
    series,
    write,
)

UP = series("up", job="node")


def at_every_stage(directory, fill, **settings):
    with open_store(directory, **settings) as store:
        fill(store)
        yield store
    with open_store(directory, **settings) as store:
        yield store
        store.flush_head()
        yield store
        store.flush()
        yield store
    with open_store(directory, **settings) as store:
        yield store


def ids_in(directory):
    return [
        id
        for path in sorted(directory.glob("series/*/*"))
        for id in pq.read_table(path)["series_id"].to_pylist()
    ]


def test_values_come_back_bit_for_bit(tmp_path):
    odd_nan = struct.unpack("<d", struct.pack("<Q", 0xFFF8_0000_DEAD_BEEF))[0]
    values = [math.nan, odd_nan, STALE, -0.0, math.inf, 5e-324, 0.1]
    samples = [(UP, MIDNIGHT_MS + i, value) for i, value in enumerate(values)] + [(UP, -1, 1.0)]
    for store in at_every_stage(tmp_path, lambda store: write(store, samples)):
        assert read(store) == keyed(samples)
    assert read_glob(tmp_path) == keyed(samples)


def test_the_first_value_wins_and_repeats_are_counted(tmp_path):
    registry = CollectorRegistry()
    with open_store(tmp_path, registry=registry) as store:
        firsts = [(UP, MIDNIGHT_MS, 1.0), (UP, MIDNIGHT_MS + 1, 1.0)]
        write(store, firsts)
        write(store, [(UP, MIDNIGHT_MS, 2.0)])
        for value, step in enumerate([store.flush_head] * 7 + [store.maintain, store.flush] * 2):
            step()
            assert write(store, [(UP, MIDNIGHT_MS, 3.0 + value)]).written[Table.SAMPLES] == 1
            assert read(store) == keyed(firsts)
        store.flush()
    assert read_glob(tmp_path) == keyed(firsts)
    assert metric_value(registry, "storage_discarded_rows_total", table="samples", reason="repeat") == 12


def test_unusable_times_are_refused_alone(tmp_path):
    good = [(UP, now_ms(), 1.0), (UP, now_ms() + 9 * MINUTE_MS, 2.0), (UP, now_ms() - 29 * DAY_MS, 3.0)]
    ahead = [(series("ahead"), now_ms() + 365 * DAY_MS, 1.0), (UP, 2**63 - 1, 1.0)]
    old = [(series("old"), now_ms() - 31 * DAY_MS, 1.0), (UP, -(2**63), 1.0)]
    with open_store(tmp_path, retention="30d") as store:
        result = write(store, ahead + good + old)
        store.flush()
        store.maintain()
        assert read(store) == keyed(good)
    assert result.written[Table.SAMPLES] == 3
    assert [(refusal.reason, refusal.points) for refusal in result.refusals] == [
        ("too_far_ahead", 2),
        ("too_old", 2),
    ]
    assert '{__name__="ahead"}' in result.refusals[0].message and "retention" in result.refusals[1].message


@pytest.mark.parametrize(
    ("limit", "elsewhere_is_accepted"),
    [
        ("max_active_series", False),
        ("max_active_series_per_job", True),
        ("max_active_series_per_metric", True),
    ],
)
def test_limits_refuse_new_series_while_known_ones_flow(tmp_path, limit, elsewhere_is_accepted):
    def scrape(pods, value=1.0):
        return [(series("m", job="j", pod=pod), now_ms(), value) for pod in pods]

    def fill(store):
        assert write(store, scrape(range(5))).written[Table.SAMPLES] == 3

    for store in at_every_stage(tmp_path, fill, **{limit: 3}):
        (refusal,) = write(store, scrape([7])).refusals
        assert (refusal.reason, refusal.points) == (limit, 1) and f"{limit} (3)" in refusal.message
        assert write(store, scrape(range(5))).written[Table.SAMPLES] == 3
    registry = CollectorRegistry()
    with open_store(tmp_path, registry=registry, **{limit: 3}) as store:
        write(store, [(labels, ts_ms + 1000, STALE) for labels, ts_ms, _ in scrape([0, 1])])
        assert metric_value(registry, "active_series_limit_ratio", limit=limit) == pytest.approx(1 / 3)
        assert write(store, scrape([7, 8, 9])).written[Table.SAMPLES] == 2
        assert (
            bool(write(store, [(series("other", job="k"), now_ms(), 1.0)]).refusals) != elsewhere_is_accepted
        )


def test_midnight_neither_doubles_the_active_series_nor_changes_ids(tmp_path):
    pods = [series("m", pod=pod) for pod in range(3)]
    with open_store(tmp_path, max_active_series=3) as store:
        for ts_ms in (MIDNIGHT_MS - 1000, MIDNIGHT_MS, MIDNIGHT_MS - 500):
            assert not write(store, [(pod, ts_ms, 1.0) for pod in pods]).refusals
            assert store.active_series == 3
        store.flush()
    assert ids_in(tmp_path)[:3] == ids_in(tmp_path)[3:]


def test_memory_and_files_level_off_under_churn(tmp_path):
    registry, samples = CollectorRegistry(), []
    with open_store(tmp_path, registry=registry) as store:
        for hour in range(20):
            added = [
                (series(f"m{hour}", job=hour, pod=pod), MIDNIGHT_MS + hour * HOUR_MS, 1.0)
                for pod in range(50)
            ]
            write(store, added)
            store.flush_head()
            samples += added
            assert metric_value(registry, "memory_series") == store.active_series == 50
            assert len(list(tmp_path.glob("series/*/*"))) <= 6
        late = [(labels, ts_ms + 1, 2.0) for labels, ts_ms, _ in samples[::7]]
        write(store, late)
        store.flush()
        assert read(store) == read_glob(tmp_path) == keyed(samples + late)
    assert len(ids_in(tmp_path)) == len(samples)


def test_a_restored_backup_issues_none_of_the_ids_issued_since(tmp_path):
    with open_store(tmp_path / "data") as store:
        write(store, [(UP, MIDNIGHT_MS, 1.0)])
        shutil.copytree(tmp_path / "data/snapshots" / store.snapshot(), tmp_path / "restored")
        write(store, [(series("original", pod=pod), MIDNIGHT_MS, 1.0) for pod in range(50)])
        store.flush()
    with open_store(tmp_path / "restored") as store:
        write(store, [(series("restored", pod=pod), MIDNIGHT_MS, 1.0) for pod in range(50)])
        store.flush()
    ids = {*ids_in(tmp_path / "data"), *ids_in(tmp_path / "restored")}
    assert len(ids) == 101 and max(ids) < 2**53


@pytest.mark.parametrize("table", [Table.HISTOGRAMS, Table.EXEMPLARS])
def test_histograms_and_exemplars_keep_their_rows(tmp_path, tiny_files, table):
    def row(number):
        if table == Table.EXEMPLARS:
            return {"value": float(number), "labels": [("trace_id", str(number % 10))]}
        lists = {
            name: [number] * (number % 3) for name in PAYLOADS[table].names if name.endswith(("es", "ts"))
        }
        return dict.fromkeys(PAYLOADS[table].names, number % 4) | lists

    keys = [
        (series("h", pod=number % 7), MIDNIGHT_MS + (number * 37 % 90) * MINUTE_MS) for number in range(90)
    ]

    def fill(store):
        for first in range(0, 90, 10):
            numbers = [*range(first, first + 10), 0]
            payload = pa.RecordBatch.from_pylist([row(n or first) for n in numbers], PAYLOADS[table])
            store.append([batch_of([(*keys[n], 0.0) for n in numbers], table, payload)])
            {20: store.flush, 50: store.flush_head}.get(first, lambda: None)()

    for store in at_every_stage(tmp_path, fill):
        with store.reader() as reader:
            selection = reader.select([], MIN_TIME_MS, MAX_TIME_MS)
            assert selection.has_rows(table) and not selection.has_rows(Table.SAMPLES)
            offsets, ts_ms, payload = selection.read_rows(table, 0, 7, MIN_TIME_MS, MAX_TIME_MS)
            found = {
                (frozenset(labels.items()), ts_ms[at]): payload.to_pylist()[at]
                for i, labels in enumerate(selection.labels.to_dicts())
                for at in range(offsets[i], offsets[i + 1])
            }
        assert found == {key: row(number) for number, key in enumerate(keys)}


def test_metadata_is_durable_and_the_latest_wins(tmp_path):
    def fill(store):
        for text in ("first", "second"):
            empty = batch_of([])
            store.append(
                [
                    WriteBatch(
                        empty.fingerprints, empty.labels_of, {}, {"up": MetricMetadata("gauge", text, "")}
                    )
                ]
            )

    for store in at_every_stage(tmp_path, fill):
        with store.reader() as reader, read_directory(tmp_path) as beside:
            assert reader.metadata() == beside.metadata() == {"up": ("gauge", "second", "")}


def test_public_files_have_the_documented_columns_and_order(tmp_path, tiny_files):
    with open_store(tmp_path) as store:
        write(store, [(series(f"m{9 - i % 10}", pod=i % 30), MIDNIGHT_MS + 999 - i, 1.0) for i in range(300)])
        store.flush()
    paths = list(tmp_path.glob("samples/date=2026-03-02/hour=00/*.parquet"))
    assert len(paths) > 1
    for table in (pq.ParquetFile(path).read() for path in paths):
        assert table.schema == schema_of(Table.SAMPLES)
        assert table == table.sort_by([(name, "ascending") for name in ("metric", "series_id", "ts")])
    (path,) = tmp_path.glob("series/date=2026-03-02/*.parquet")
    assert pq.ParquetFile(path).schema_arrow == SERIES_SCHEMA


def test_one_process_owns_a_directory(tmp_path):
    with open_store(tmp_path) as store:
        write(store, [(UP, MIDNIGHT_MS, 1.0)])
        with pytest.raises(DataDirectoryError, match=r"in use by another promlake process \(pid \d+\)"):
            open_store(tmp_path)
        with open_beside(tmp_path) as beside:
            assert read(beside) == read(store)


def test_readers_see_all_that_was_acknowledged_while_everything_runs(tmp_path, tiny_files):
    acknowledged, failures = [], []

    def keep_writing(store, sender):
        for scrape in range(60):
            samples = [
                (series("m", sender=sender, pod=scrape // 10 + pod), MIDNIGHT_MS + scrape * 90_000, 1.0)
                for pod in range(4)
            ]
            write(store, samples)
            acknowledged.extend(samples)
            if scrape % 20 == 10 + sender:
                store.flush()
            failures.extend(keyed(acknowledged[:]).keys() - read(store, block_samples=500).keys())
            assert sum(path.is_file() for path in tmp_path.glob("log/*")) <= 2

    with open_store(tmp_path, background=True, head_samples=20) as store, ThreadPoolExecutor(3) as pool:
        for done in [pool.submit(keep_writing, store, sender) for sender in range(3)]:
            done.result()
        store.flush()
    assert not failures and read_glob(tmp_path) == keyed(acknowledged)
