"""Series that go on past midnight enter the new day without their labels being read again."""

import random
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from promlake.common.packing import pack
from promlake.common.units import DAY_MS, HOUR_MS, date_of
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.storage.index.carried_segment import CarriedSegment
from promlake.storage.index.segment import Segment
from promlake.storage.maintenance.check import check
from promlake.storage.wal.records import SeriesRecord
from tests.storage.helpers import (
    MIDNIGHT_MS,
    STALE,
    batch_of,
    keyed,
    listed,
    open_beside,
    open_store,
    read,
    read_glob,
    series,
    write,
)

PODS = [series(f"m{pod % 3}", pod=pod, **{f"only{pod % 2}": "x"}) for pod in range(12)]
BEFORE = [(pod, MIDNIGHT_MS - 1000, 1.0) for pod in PODS]


def write_without_labels(store, samples):
    def labels_of(positions):
        raise AssertionError("labels were read")

    store.append([replace(batch_of(samples), labels_of=labels_of)])


def published(directory):
    rows = pq.read_table(directory / f"series/date={date_of(MIDNIGHT_MS // DAY_MS)}").to_pylist()
    return sorted((series(row["metric"], **dict(row["labels"])) for row in rows), key=sorted)


@pytest.mark.parametrize("going_on", [PODS, PODS[::2]], ids=["all", "some"])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_new_day_has_exactly_the_series_with_samples(tmp_path, going_on, restarts):
    after = [(pod, MIDNIGHT_MS, 2.0) for pod in going_on]
    late = [(PODS[0], MIDNIGHT_MS - 500, 3.0), (PODS[0], MIDNIGHT_MS + 500, 4.0)]

    def verify(store):
        assert read(store) == keyed(BEFORE + after + late)
        assert listed(store, "", MIDNIGHT_MS) == set(going_on)
        with store.reader() as reader:
            assert reader.cardinality(MIDNIGHT_MS, MIDNIGHT_MS).series == len(going_on)
            assert ("only1" in reader.label_names([], MIDNIGHT_MS, MIDNIGHT_MS)) == (going_on == PODS)

    store = open_store(tmp_path, max_active_series=len(PODS))
    write(store, BEFORE)
    store.flush_head()
    write_without_labels(store, after)
    assert store.components.writer.registrar.series.size == store.active_series == len(PODS)
    write(store, late)
    verify(store)
    with open_beside(tmp_path) as beside:
        verify(beside)
    if restarts:
        store.close()
        store = open_store(tmp_path)
    with store:
        store.flush()
        verify(store)
    assert published(tmp_path) == sorted(going_on, key=sorted)
    assert read_glob(tmp_path) == keyed(BEFORE + after + late) and not check(tmp_path).problems


def test_series_outlive_the_removal_of_the_day_that_had_their_labels(tmp_path, clock):
    after = [(pod, MIDNIGHT_MS + 2 * HOUR_MS, 2.0) for pod in PODS]
    clock.set(MIDNIGHT_MS)
    with open_store(tmp_path, retention="1h") as store:
        write(store, BEFORE)
        store.flush()
        clock.let_pass(2 * HOUR_MS)
        write_without_labels(store, after)
        store.maintain()
        assert not list(tmp_path.glob("series/*/*")) and list(tmp_path.glob("log/*"))
    with open_store(tmp_path, retention="1h") as store:
        assert read(store) == keyed(after)


def test_the_loss_of_the_day_that_had_their_labels_is_reported_for_both_days(tmp_path):
    with open_store(tmp_path) as store:
        write(store, BEFORE)
        store.flush()
        write_without_labels(store, [(pod, MIDNIGHT_MS, 2.0) for pod in PODS])
    for path in [*tmp_path.glob("series/*/*"), *tmp_path.glob("index/*/*")]:
        path.unlink()
    for opened in (open_beside, open_store):
        with opened(tmp_path) as store, store.reader() as reader:
            assert not len(reader.select([], MIDNIGHT_MS, MIDNIGHT_MS))
            assert "lost with those of the day before" in " ".join(reader.warnings)


@pytest.mark.parametrize("seed", range(8))
def test_a_carried_segment_has_the_bytes_of_one_built_from_its_labels(seed):
    rng = random.Random(seed)
    labels = LabelRows.from_dicts(
        {"__name__": f"m{rng.randrange(5)}", "n": str(n)}
        | {f"l{k}": str(rng.randrange(1 + 9 * k)) for k in range(6) if rng.random() < 1 / (1 + k * k)}
        for n in range(300)
    )
    carried = CarriedSegment(
        Segment.build([SeriesRecord(0, np.arange(300), fingerprints_of(labels), labels)])
    )
    rows = np.array(sorted(rng.sample(range(300), rng.choice([1, 5, 100, 299]))))
    carried.is_carried[rows] = True
    built = Segment.build([carried.record_of(rows)])
    assert b"".join(pack(carried.compacted().fields)) == b"".join(pack(built.fields))


@pytest.mark.parametrize("limit", ["max_active_series", "max_active_series_per_metric"])
@pytest.mark.parametrize("has_left_memory", [False, True])
@pytest.mark.parametrize("back_at_second", [3, 86_400])
def test_series_that_return_count_against_the_limits(tmp_path, limit, has_left_memory, back_at_second):
    def scrape(pods, second, value=1.0):
        return [(series("m", pod=pod), MIDNIGHT_MS + 1000 * second, value) for pod in pods]

    with open_store(tmp_path, **{limit: 3}) as store:
        write(store, scrape("abc", 0) + scrape("abc", 1, STALE))
        if has_left_memory:
            store.flush_head()
        write(store, scrape("de", 2))
        (refusal,) = write(store, scrape("abcde", back_at_second)).refusals
        assert (refusal.reason, refusal.points, store.active_series) == (limit, 2, 3)
        back_ms = MIDNIGHT_MS + 1000 * back_at_second
        assert len(read(store, "", back_ms, back_ms)) == 3


def test_a_reader_beside_never_takes_series_whose_labels_have_gone_for_absent(tmp_path):
    with open_store(tmp_path) as store:
        write(store, BEFORE)
        store.flush_head()
        write_without_labels(store, [(pod, MIDNIGHT_MS, 2.0) for pod in PODS])
        min(tmp_path.glob("series/*/*")).unlink()
        with open_beside(tmp_path) as beside:
            assert len(read(beside, "", MIDNIGHT_MS, MIDNIGHT_MS)) == len(PODS)
