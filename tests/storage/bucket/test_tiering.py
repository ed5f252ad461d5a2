"""One writer and its bucket: uploads, eviction, outages, and disks that are lost or restored."""

import random
import shutil
from dataclasses import replace

import duckdb
import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from promlake.common.errors import DataDirectoryError, RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS
from promlake.model.batch import Points
from promlake.model.tables import Table
from promlake.storage.bucket.object_store.bucket import Bucket
from promlake.storage.bucket.query_node.merged_store import MergedStore
from promlake.storage.bucket.writer import publisher
from promlake.storage.maintenance.check import check
from tests.storage.bucket.support import files_in, hours_of, lake_settings, open_lake, open_writer
from tests.storage.helpers import (
    MIDNIGHT_MS,
    batch_of,
    keyed,
    listed,
    metric_value,
    open_beside,
    open_store,
    read,
    read_from,
    read_glob,
    selectors,
    series,
    write,
)
from tests.storage.stored_rollups import public_rollups, summary
from tests.storage.test_model import FIRST_MS, LAST_MS, Model, random_pair, random_range, random_samples


def ids_in(bucket):
    query = """
        SELECT series_id, count(DISTINCT fingerprint), count(*) - count(DISTINCT date)
        FROM read_parquet(?) GROUP BY 1
    """
    return duckdb.execute(query, [f"{bucket}/series/*/*.parquet"]).fetchall()


def assert_ids_are_sound(bucket):
    assert {(labels, repeats) for _, labels, repeats in ids_in(bucket)} == {(1, 0)}
    assert max(series_id for series_id, _, _ in ids_in(bucket)) < 2**53


def test_an_index_that_leaves_the_cache_between_pricing_and_reading_loses_no_series(tmp_path, bucket):
    samples = [
        (series("m", node=n // 10, uid=f"{n * 2654435761:040x}"), MIDNIGHT_MS, 1.0) for n in range(5000)
    ]
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, samples)
        store.flush()
    with open_lake(tmp_path / "query", bucket, "main") as lake, lake.reader() as reader:
        lake.indexes.budget.limit_bytes = 0
        assert reader.count_series(selectors('m{node="17"}'), MIN_TIME_MS, MAX_TIME_MS) == 10
        assert read_from(reader, 'm{node="17"}') == keyed(samples[170:180])


@pytest.mark.parametrize("seed", range(4))
def test_random_history(tmp_path, bucket, tiny_files, clock, seed):
    rng, model, data = random.Random(seed), Model(), tmp_path / "data"
    store = open_writer(data, bucket)
    write(store, first := [(series("now"), LAST_MS + 3 * DAY_MS, 1.0)])  # The other days are then old.
    model.write(first)
    for now_ms in range(FIRST_MS, LAST_MS, 5 * MINUTE_MS):
        samples = random_samples(rng, now_ms)
        assert sum(refusal.points for refusal in write(store, samples).refusals) == model.write(samples)
        action = rng.choices(["head", "maintain", "flush", "delete", "restart", "lose"], [4, 6, 3, 1, 2, 1])[
            0
        ]
        if action == "head":
            store.flush_head()
        elif action == "maintain":
            clock.let_pass(rng.choice([0, 2 * MINUTE_MS]))
            store.maintain()
            model.deletes.clear()
        elif action == "delete":
            (pair, selector), span_ms = random_pair(rng), random_range(rng)
            store.delete_series(selectors(selector), *span_ms)
            model.delete(pair, *span_ms)
        if action in ("flush", "lose"):
            store.flush()
            store.maintain()
            model.deletes.clear()
            assert not list(data.glob("samples/*/*/*.parquet"))
            assert read_glob(bucket) == model.samples
            with open_lake(tmp_path / "query", bucket) as lake:
                assert read(lake) == model.samples
                assert listed(lake) == {labels for labels, _ in model.samples}
        if action in ("restart", "lose"):
            store.close()
            if action == "lose":
                shutil.rmtree(data)
            store = open_writer(data, bucket)
        assert read(store) == model.samples
    store.flush()
    store.build_rollups()
    store.maintain()
    store.close()
    assert read_glob(bucket) == model.samples
    assert public_rollups(bucket) == summary(model.samples)
    assert_ids_are_sound(bucket)
    assert check(data).problems == check(data).quarantined == []
    with open_beside(data) as beside:
        assert read(beside) == model.samples


def test_a_failure_at_any_request_loses_and_doubles_nothing(tmp_path, bucket, requests):
    """Whether the disk then survives or not."""
    first, late = hours_of("up", [0]), hours_of("up", [0], nodes=[7])
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, first)
        store.flush()
        store.maintain()
        write(store, late)
    shutil.copytree(bucket, tmp_path / "saved-bucket")
    shutil.copytree(tmp_path / "data", tmp_path / "saved-data")
    for allowed in range(1000):
        for name in ("bucket", "data"):
            shutil.rmtree(tmp_path / name)
            shutil.copytree(tmp_path / f"saved-{name}", tmp_path / name)
        with open_writer(tmp_path / "data", bucket) as store:
            requests.fail_from = requests.count + allowed
            try:
                store.flush()
                break
            except RetryLaterError:
                assert read_glob(bucket, may_repeat=True).items() >= keyed(first).items()
        requests.fail_from = float("inf")
        with open_lake(tmp_path / "query", bucket) as lake:
            published = read(lake)
        assert published in (keyed(first), keyed(first + late))
        if allowed % 2:
            shutil.rmtree(tmp_path / "data")
        with open_writer(tmp_path / "data", bucket) as store:
            store.flush()
            assert read(store) == read_glob(bucket) == (published if allowed % 2 else keyed(first + late))
        assert_ids_are_sound(bucket)
    assert 20 < allowed < 999


def test_writes_go_on_through_an_outage_and_a_restart(tmp_path, bucket, requests):
    old, new = hours_of("up", [0]), hours_of("up", [1, 2])
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, old)
        store.flush()
        store.maintain()
    requests.fail_from = 0
    with open_writer(tmp_path / "data", bucket) as store:
        assert not write(store, new).refusals
        with pytest.raises(RetryLaterError, match="object store"):
            store.flush()
        assert read(store, "", MIDNIGHT_MS + HOUR_MS) == keyed(new)
        with pytest.raises(RetryLaterError, match="object store"):
            read(store)
        requests.fail_from = float("inf")
        store.flush()
        assert read(store) == read_glob(bucket) == keyed(old + new)


def test_a_file_stays_until_its_upload_reads_back_whole(tmp_path, bucket, monkeypatch):
    real = Bucket.get_range

    def read_after_a_bit_flips(self, key, *arguments):
        if key.startswith("samples/") and not flipped:
            content = (bucket / key).read_bytes()
            flipped.append((bucket / key).write_bytes(content[:9] + bytes([content[9] ^ 1]) + content[10:]))
        return real(self, key, *arguments)

    flipped = []
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, hours_of("up", [0]))
        monkeypatch.setattr(Bucket, "get_range", read_after_a_bit_flips)
        with pytest.raises(RetryLaterError, match="differs from what was uploaded"):
            store.flush()
        store.bucket_link.evictor.evict()
        assert read_glob(tmp_path / "data") == keyed(hours_of("up", [0]))
        store.flush()
    assert read_glob(bucket) == keyed(hours_of("up", [0]))


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_bad_object_fails_its_queries_until_it_is_restored(tmp_path, bucket, fault):
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, hours_of("up", [0, 1]))
        store.flush()
        store.maintain()
        [path] = bucket.glob("samples/*/hour=00/*.parquet")
        content = path.read_bytes()
        path.unlink() if fault == "missing" else path.write_bytes(content[:-20] + bytes(20))
        with pytest.raises(RetryLaterError, match=f"{path.name} is {fault}"):
            read(store)
        assert read(store, "", MIDNIGHT_MS + HOUR_MS) == keyed(hours_of("up", [1]))
        path.write_bytes(content)
        assert read(store) == keyed(hours_of("up", [0, 1]))


def test_a_restored_disk_catches_up_and_issues_no_id_again(tmp_path, bucket, clock):
    data, shared, unsent = tmp_path / "data", hours_of("up", [0]), hours_of("unsent", [0, 1])
    later, after = hours_of("later", [0, 30]), hours_of("after", [0, 30])
    with open_writer(data, bucket) as store:
        write(store, shared + hours_of("secret", [0]))
        store.flush()
        write(store, unsent)
        shutil.copytree(data / "snapshots" / store.snapshot(), tmp_path / "backup")
        write(store, later)
        store.delete_series(selectors("secret"), MIN_TIME_MS, MAX_TIME_MS)
        store.flush()
    clock.jump(-30 * DAY_MS)  # So that only the bucket can know which ids are used.
    with open_writer(tmp_path / "backup", bucket) as store:
        assert read(store) == keyed(shared + unsent + later)
        write(store, after)
        store.flush()
        assert read(store) == read_glob(bucket) == keyed(shared + unsent + later + after)
    assert_ids_are_sound(bucket)


def test_a_restored_disk_keeps_what_only_it_has(tmp_path, bucket, requests):
    sealed, elsewhere = hours_of("up", [0, 1]), hours_of("up", [1, 2], nodes=range(2, 5))
    with open_writer(tmp_path / "first", bucket) as store:
        write(store, sealed)
        requests.fail_from = 0
        with pytest.raises(RetryLaterError):
            store.flush()
    requests.fail_from = float("inf")
    with open_writer(tmp_path / "second", bucket) as store:
        write(store, elsewhere)
        store.flush()
    with open_writer(tmp_path / "first", bucket) as store:
        assert read(store) == keyed(sealed + elsewhere)
        store.flush()
    with open_lake(tmp_path / "query", bucket) as lake:
        assert read(lake) == keyed(sealed + elsewhere)
    assert_ids_are_sound(bucket)


def test_retention_and_deletes_reach_the_bucket(tmp_path, bucket, clock, monkeypatch):
    clock.set(MIDNIGHT_MS + 30 * HOUR_MS)
    with open_writer(tmp_path / "data", bucket, retention="2d") as store:
        write(store, hours_of("up", [0, 1, 26]) + hours_of("secret", [26]))
        store.flush()
        store.maintain()
        store.delete_series(selectors("secret"), MIN_TIME_MS, MAX_TIME_MS)
        with open_lake(tmp_path / "query", bucket) as lake:
            assert read(lake, "secret") == {} and listed(lake, "secret") == set()
        clock.let_pass(43 * HOUR_MS)
        store.maintain()
        assert read(store) == read_glob(bucket) == keyed(hours_of("up", [26]))
        assert not list(bucket.glob("*/date=2026-03-02/**/*.parquet"))
        assert list(bucket.glob("writers/main/retired/*"))
        monkeypatch.setattr(publisher, "RETIRED_SECONDS", 0)
        store.bucket_link.publisher.purge_retired()
        assert not list(bucket.glob("writers/main/retired/*"))
    with open_writer(tmp_path / "empty", bucket, retention="2d") as store:
        assert read(store) == keyed(hours_of("up", [26]))


def test_retention_size_counts_what_is_in_the_bucket(tmp_path, bucket):
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, hours_of("up", range(10)))
        store.flush()
        store.maintain()
    size_bytes = sum(path.stat().st_size for path in bucket.glob("samples/*/*/*"))
    limit_bytes = size_bytes * 55 // 100 + sum(path.stat().st_size for path in bucket.glob("rollups/*/*"))
    with open_writer(tmp_path / "data", bucket, retention_size=limit_bytes) as store:
        store.maintain()
    assert read_glob(bucket) == keyed(hours_of("up", range(6, 10)))


def test_a_delete_reaches_the_uploads_of_a_retired_writer(tmp_path, bucket):
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, hours_of("up", [0, 30]) + hours_of("secret", [0, 30]))
        store.flush()
    with open_lake(tmp_path / "query", bucket) as lake:
        lake.delete_series(selectors("other"), MIN_TIME_MS, MAX_TIME_MS)
        lake.delete_series(selectors("secret"), MIN_TIME_MS, MAX_TIME_MS)
        assert read(lake) == read_glob(bucket) == keyed(hours_of("up", [0, 30]))
        assert listed(lake, "secret") == set()
    assert not list(bucket.glob("writers/main/retired/*"))


def test_a_query_outlives_the_rewrite_of_its_objects(tmp_path, bucket):
    with open_writer(tmp_path / "data", bucket) as store, open_lake(tmp_path / "query", bucket) as lake:
        write(store, hours_of("up", [0]))
        store.flush()
        with lake.reader() as reader:
            selection = reader.select([], MIN_TIME_MS, MAX_TIME_MS)
            write(store, hours_of("up", [0], nodes=[9]))
            store.flush()
            assert len(selection.read(0, 3, MIN_TIME_MS, MAX_TIME_MS).ts_ms) == 18


def test_one_series_is_read_by_range_and_then_from_a_bounded_cache(tmp_path, bucket):
    rng, registry = np.random.default_rng(1), CollectorRegistry()
    with open_writer(tmp_path / "data", bucket, head_samples=2_000_000) as store:
        batch = batch_of([(series(f"m{node % 40}", node=node), MIDNIGHT_MS, 0) for node in range(20_000)])
        points = batch.points[Table.SAMPLES]
        for step in range(40):
            later = Points(points.series, points.ts_ms + step * MINUTE_MS, rng.random(len(points)))
            store.append([replace(batch, points={Table.SAMPLES: later})])
        store.flush()
    stored_bytes = sum(path.stat().st_size for path in bucket.glob("samples/*/*/*"))
    settings = lake_settings(bucket, retired_writers=["main"], object_cache_size="2MiB")
    with MergedStore(settings, tmp_path / "query", registry) as lake:

        def fetched_bytes():
            return metric_value(registry, "object_store_bytes_total", operation="get_range")

        assert len(read(lake, 'm7{node="7"}')) == 40
        cold_bytes = fetched_bytes()
        assert cold_bytes < stored_bytes / 5
        lake.caches.budget.limit_bytes = 0
        lake.caches.footers.put("flush", None, 1)
        assert len(read(lake, 'm7{node="7"}')) == 40 and fetched_bytes() == cold_bytes
        with lake.reader() as reader:
            everything = reader.select([], MIN_TIME_MS, MAX_TIME_MS)
            assert len(everything.read(0, 20_000, MIN_TIME_MS, MAX_TIME_MS).ts_ms) == 800_000
        assert 0 < sum(path.stat().st_size for path in tmp_path.glob("query/cache/*/*")) <= 2 * 2**20


def test_a_directory_with_data_moves_into_a_bucket_once(tmp_path, bucket):
    for name in ("first", "second"):
        with open_store(tmp_path / name) as store:
            write(store, hours_of(name, [0]))
            store.flush()
    with open_writer(tmp_path / "first", bucket, "first") as store:
        store.maintain()
    assert read_glob(bucket) == keyed(hours_of("first", [0]))
    with pytest.raises(DataDirectoryError, match="promlake import"):
        open_writer(tmp_path / "second", bucket, "second")
    with pytest.raises(DataDirectoryError, match="has data of its own"):
        open_writer(tmp_path / "second", bucket, "first")
    with open_store(tmp_path / "second") as store:
        assert read(store) == keyed(hours_of("second", [0]))


def test_a_directory_keeps_to_its_bucket_and_name(tmp_path, bucket):
    open_writer(tmp_path / "data", bucket).close()
    with pytest.raises(DataDirectoryError, match=f"--object-store file://{bucket} --writer-id main"):
        open_store(tmp_path / "data")
    with pytest.raises(DataDirectoryError, match="belongs to the writer 'main'"):
        open_writer(tmp_path / "data", bucket, "other")
    open_writer(tmp_path / "other", tmp_path / "elsewhere").close()
    with pytest.raises(DataDirectoryError, match="is not that bucket"):
        open_writer(tmp_path / "data", tmp_path / "elsewhere")
    bucket.rename(tmp_path / "moved")
    open_writer(tmp_path / "data", tmp_path / "moved").close()
    (tmp_path / "moved/promlake.json").write_text('{"format": 99, "id": "x"}')
    with pytest.raises(DataDirectoryError, match="upgrade promlake"):
        open_writer(tmp_path / "new", tmp_path / "moved")


def test_a_writer_that_was_taken_for_dead_stops(tmp_path, bucket):
    with open_writer(tmp_path / "paused", bucket) as paused, open_writer(tmp_path / "new", bucket) as new:
        write(paused, hours_of("paused", [0]))
        with pytest.raises(RetryLaterError, match="Another server"):
            paused.flush()
        with pytest.raises(RetryLaterError, match="takes no writes"):
            write(paused, hours_of("paused", [1]))
        write(new, hours_of("new", [0]))
        new.flush()
    assert read_glob(bucket) == keyed(hours_of("new", [0]))


@pytest.mark.parametrize("is_running", [True, False])
def test_a_bucket_that_was_rolled_back_is_refused(tmp_path, bucket, is_running):
    def roll_back():
        shutil.rmtree(bucket)
        shutil.copytree(tmp_path / "backup", bucket)

    with open_writer(tmp_path / "data", bucket) as store:
        write(store, hours_of("up", [0]))
        store.flush()
        shutil.copytree(bucket, tmp_path / "backup")
        write(store, hours_of("up", [1]))
        store.flush()
        if is_running:
            roll_back()
            with pytest.raises(RetryLaterError, match="rolled back"):
                store.flush()
    roll_back()
    with pytest.raises(DataDirectoryError, match="rolled back"):
        open_writer(tmp_path / "data", bucket)
    assert read_glob(tmp_path / "data") == keyed(hours_of("up", [0, 1]))


@pytest.mark.parametrize(("late_nodes", "late_files"), [(1, 1), (9, 0)])
def test_a_late_file_that_left_the_disk_is_replaced_despite_a_crash(
    tmp_path, bucket, tiny_files, late_nodes, late_files
):
    data, first = tmp_path / "data", hours_of("up", [0], range(30))
    late, later = hours_of("up", [0], [30]), hours_of("up", [0], range(31, 31 + late_nodes))
    with open_writer(data, bucket) as store:
        for samples in (first, late):
            write(store, samples)
            store.flush()
            store.maintain()
        assert files_in(bucket, "samples/*/*/late-*") and not files_in(data, "samples/*/*/*")
        write(store, later)
        store.flush_head()
        manifests = {path: path.read_bytes() for path in data.glob("**/*2026-03-02.json")}
        store.components.compactor.seal_all()
    for path, content in manifests.items():  # As if it had died between the exchange and the manifest.
        path.write_bytes(content)
    (data / "staging/2026-03-02_samples_00_0").mkdir()
    with open_writer(data, bucket) as store:
        store.flush()
        assert read(store) == read_glob(bucket) == keyed(first + late + later)
    assert len(files_in(bucket, "samples/*/*/late-*")) == late_files
