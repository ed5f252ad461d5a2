"""Retention and deletes."""

import logging
import random

import pyarrow.parquet as pq
import pytest
from prometheus_client import CollectorRegistry

from promlake.common import durable
from promlake.common.errors import BadInputError
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS, now_ms
from tests.storage.helpers import (
    MIDNIGHT_MS,
    keyed,
    listed,
    metric_value,
    open_store,
    read,
    read_glob,
    selectors,
    series,
    write,
)

ERRORS, BUCKET, OTHER = series("xid_errors"), series("latency_bucket", le=1), series("up")


def hourly(labels, hours):
    return [(labels, MIDNIGHT_MS + hour * HOUR_MS, 1.0) for hour in hours]


def published_metrics(directory, date):
    return {
        m
        for path in directory.glob(f"series/date={date}/*")
        for m in pq.read_table(path)["metric"].to_pylist()
    }


def test_age_removes_whole_hours_and_then_the_day(tmp_path, clock):
    clock.set(MIDNIGHT_MS + 30 * HOUR_MS + MINUTE_MS)
    with open_store(tmp_path, retention="2d") as store:
        write(store, hourly(OTHER, range(30)) + hourly(ERRORS, [0]))
        store.flush()
        clock.let_pass(20 * HOUR_MS)
        store.maintain()
        assert read(store) == read_glob(tmp_path) == keyed(hourly(OTHER, range(2, 30)))
        assert listed(store) == {OTHER}
        clock.let_pass(22 * HOUR_MS)
        store.maintain()
        assert read(store) == read_glob(tmp_path) == keyed(hourly(OTHER, range(24, 30)))
    assert not list(tmp_path.rglob("*2026-03-02*"))


def test_overrides_keep_some_series_longer_and_some_shorter(tmp_path, clock):
    overrides = [
        {"selector": "xid_errors", "retention": "1y"},
        {"selector": '{__name__=~".*_(bucket|errors)"}', "retention": "12h"},
    ]
    clock.set(MIDNIGHT_MS + 10 * HOUR_MS + MINUTE_MS)
    with open_store(tmp_path, retention="2d", retention_overrides=overrides) as store:
        write(store, [sample for labels in (ERRORS, BUCKET, OTHER) for sample in hourly(labels, range(10))])
        store.flush()
        clock.let_pass(6 * HOUR_MS)
        store.maintain()
        kept = hourly(ERRORS, range(10)) + hourly(OTHER, range(10)) + hourly(BUCKET, range(4, 10))
        assert read(store) == read_glob(tmp_path) == keyed(kept)
        assert listed(store, "", MIDNIGHT_MS, MIDNIGHT_MS + HOUR_MS) == {ERRORS, OTHER}
        clock.let_pass(5 * DAY_MS)
        result = write(store, hourly(ERRORS, [11]) + hourly(OTHER, [11]))
        assert [(refusal.reason, refusal.points) for refusal in result.refusals] == [("too_old", 1)]
        store.flush()
        store.maintain()
        assert read(store) == read_glob(tmp_path) == keyed(hourly(ERRORS, [*range(10), 11]))
    assert published_metrics(tmp_path, "2026-03-02") == {"xid_errors"}


def test_a_wrong_override_is_refused_at_start(tmp_path):
    with pytest.raises(BadInputError, match=r"retention_overrides: 'rate\('"):
        open_store(tmp_path, retention_overrides=[{"selector": "rate(", "retention": "1d"}])
    open_store(tmp_path).close()


@pytest.mark.parametrize("across_restart", [False, True])
def test_a_jump_of_the_clock_deletes_nothing(tmp_path, clock, across_restart):
    clock.set(MIDNIGHT_MS + 10 * HOUR_MS)
    samples = hourly(OTHER, range(10))
    store = open_store(tmp_path, retention="1d")
    write(store, samples)
    store.flush()
    if across_restart:
        store.close()
    clock.jump(365 * DAY_MS)
    if across_restart:
        store = open_store(tmp_path, retention="1d")
    # One sender shares the wrong clock, and another has the right one.
    later = [(OTHER, now_ms(), 1.0), *hourly(OTHER, [10])]
    assert not write(store, later).refusals
    for jump_ms in (0, -730 * DAY_MS, 365 * DAY_MS):
        clock.jump(jump_ms)
        clock.let_pass(HOUR_MS)
        store.maintain()
        assert read(store) == keyed(samples + later)
    clock.let_pass(2 * DAY_MS)
    store.flush()
    store.maintain()
    assert read(store) == keyed(later[:1])
    store.close()


def test_size_limit_warns_then_drops_the_oldest_hours(tmp_path, caplog):
    rng, registry, limit_bytes = random.Random(1), CollectorRegistry(), 200_000
    (tmp_path / "someone-elses.bin").write_bytes(bytes(2 * limit_bytes))
    with (
        open_store(tmp_path, retention_size=limit_bytes, registry=registry) as store,
        caplog.at_level(logging.WARNING),
    ):
        for hour in range(30):
            write(store, [(OTHER, MIDNIGHT_MS + hour * HOUR_MS + i, rng.random()) for i in range(1000)])
            store.flush()
            store.maintain()
            if "Deleting" not in caplog.text:
                was_warned = "oldest hours are deleted" in caplog.text
            assert (
                sum(durable.folder_bytes(tmp_path / name) for name in ("samples", "series", "index"))
                < limit_bytes
            )
        hours = sorted({(ts_ms - MIDNIGHT_MS) // HOUR_MS for _, ts_ms in read(store, block_samples=10**6)})
    assert was_warned and 10 < len(hours) < 30 and hours == list(range(30 - len(hours), 30))
    discarded = metric_value(
        registry, "storage_discarded_rows_total", table="samples", reason="retention_size"
    )
    assert discarded == 1000 * (30 - len(hours))


def test_a_day_that_the_size_limit_removed_can_be_written_again(tmp_path):
    with open_store(tmp_path, retention_size=1) as store:
        write(store, hourly(OTHER, [23]) + hourly(ERRORS, [24]))
        store.flush()
        store.maintain()
        assert listed(store) == {ERRORS}
        write(store, hourly(OTHER, [23]))
        store.flush()
        assert read_glob(tmp_path) == keyed(hourly(OTHER, [23]) + hourly(ERRORS, [24]))


def test_a_delete_holds_across_restarts_but_not_the_future(tmp_path, clock):
    clock.set(MIDNIGHT_MS + 3 * HOUR_MS)
    doomed, kept = [*hourly(ERRORS, range(3)), (ERRORS, now_ms() + MINUTE_MS, 1.0)], hourly(OTHER, range(3))
    registry = CollectorRegistry()
    with open_store(tmp_path) as store:
        for sample, step in zip(
            doomed, (store.flush, store.flush_head, lambda: None, lambda: None), strict=True
        ):
            write(store, [sample, *kept])
            step()
        store.delete_series(selectors("xid_errors"), MIN_TIME_MS, MAX_TIME_MS)
        assert read(store) == keyed(kept) and listed(store) == {OTHER}
    with open_store(tmp_path, registry=registry) as store:
        result = write(store, doomed + kept)
        assert [(refusal.reason, refusal.points) for refusal in result.refusals] == [("being_deleted", 4)]
        assert sum(result.written.values()) == len(kept)
        assert read(store) == keyed(kept) and listed(store) == {OTHER}
        store.flush()
        assert read_glob(tmp_path) == keyed(kept) and published_metrics(tmp_path, "2026-03-02") == {"up"}
        returned = [(ERRORS, now_ms() + 2 * MINUTE_MS, 1.0)]
        write(store, returned)
        store.flush()
        assert read(store) == read_glob(tmp_path) == keyed(kept + returned)
    assert metric_value(registry, "storage_discarded_rows_total", table="samples", reason="deleted") == 4


def test_corrected_samples_are_stored_once_a_delete_is_in_the_files(tmp_path):
    with open_store(tmp_path) as store:
        write(store, hourly(ERRORS, range(3)))
        for value in (2.0, 3.0):
            store.delete_series(selectors("xid_errors"), MIDNIGHT_MS + 1, MAX_TIME_MS)
            store.clean_tombstones()
            corrected = [(ERRORS, MIDNIGHT_MS + 2 * HOUR_MS, value)]
            assert not write(store, corrected).refusals
            assert read(store) == keyed(corrected + hourly(ERRORS, [0]))
    with open_store(tmp_path) as store:
        store.flush()
        assert read(store) == read_glob(tmp_path) == keyed(corrected + hourly(ERRORS, [0]))
        assert listed(store, "", MIDNIGHT_MS + HOUR_MS) == {ERRORS}
