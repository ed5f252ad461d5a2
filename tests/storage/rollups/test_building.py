"""Rollups follow the sealed samples through late rows, deletes, damage and removal."""

import shutil
import threading

import pytest
from prometheus_client import CollectorRegistry

from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS
from promlake.model.rollups import FIVE_MINUTES_MS
from promlake.storage.maintenance.check import check
from promlake.storage.rollups import demand, files, plan, run_writer
from tests.storage.helpers import (
    MIDNIGHT_MS,
    STALE,
    keyed,
    metric_value,
    open_store,
    selectors,
    series,
    write,
)
from tests.storage.stored_rollups import assert_valid_rollups_agree, public_rollups, summary, valid_rollups

HOUR = MIDNIGHT_MS // HOUR_MS
HOURS = set(range(HOUR - 2, HOUR + 2))
SAMPLES = [
    (
        series(f"m{node % 3}", node=node),
        MIDNIGHT_MS + minute * MINUTE_MS,
        STALE if minute == node else minute / 7,
    )
    for node in range(7)
    for minute in range(-120, 120, 20 if node % 3 == 2 else 2)
]
LATE = [(series("m0", node=0), MIDNIGHT_MS + 1, 5.0), (series("late"), MIDNIGHT_MS + HOUR_MS + 1, 6.0)]


def rollup_files(directory, folder="rollups"):
    return sorted(directory.glob(f"{folder}/*/*"))


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        write(store, SAMPLES)
        store.flush()
        yield store


def test_a_day_has_a_file_an_hour_until_it_is_over(tmp_path, clock):
    clock.set(MIDNIGHT_MS + 3 * HOUR_MS)
    with open_store(tmp_path) as store:
        write(store, SAMPLES)
        store.flush()
        assert len(rollup_files(tmp_path)) == 1 + 2
        assert public_rollups(tmp_path) == summary(keyed(SAMPLES))
        clock.let_pass(DAY_MS)
        store.maintain()
        assert len(rollup_files(tmp_path)) == 1 + 1
        assert public_rollups(tmp_path) == summary(keyed(SAMPLES))


def test_a_day_of_many_files_takes_in_late_rows(tmp_path, tiny_files, store, monkeypatch):
    monkeypatch.setattr(files, "GROUP_ROWS", 8)
    write(store, LATE)
    store.flush_head()
    assert assert_valid_rollups_agree(tmp_path, keyed(SAMPLES)) == {HOUR - 2, HOUR - 1}
    store.flush()
    assert assert_valid_rollups_agree(tmp_path, keyed(SAMPLES + LATE)) == HOURS
    assert public_rollups(tmp_path) == summary(keyed(SAMPLES + LATE))
    assert len(rollup_files(tmp_path)) > 2


def test_a_large_day_is_not_packed_again_for_each_late_row(tmp_path, store, clock, monkeypatch):
    monkeypatch.setattr(plan, "ROLLUPS_A_SECOND_OF_REST", 0.01)
    packed = rollup_files(tmp_path)
    write(store, LATE[:1])
    store.flush_head()
    store.components.compactor.seal_all()
    store.maintain()
    assert rollup_files(tmp_path) == packed
    assert assert_valid_rollups_agree(tmp_path, keyed(SAMPLES)) == HOURS - {HOUR}
    clock.let_pass(2 * HOUR_MS)
    store.maintain()
    assert assert_valid_rollups_agree(tmp_path, keyed(SAMPLES + LATE[:1])) == HOURS


@pytest.mark.parametrize(
    "span_ms", [(MIN_TIME_MS, MAX_TIME_MS), (MIDNIGHT_MS + 1, MIDNIGHT_MS + 9 * MINUTE_MS)]
)
def test_a_delete_is_applied_only_once_it_has_left_the_rollups(tmp_path, store, span_ms):
    store.components.rollups.demand.note(["m0"], MIN_TIME_MS)
    store.build_rollups()
    store.delete_series(selectors("m0"), *span_ms)
    store.components.deleter.apply()
    left = keyed(s for s in SAMPLES if ("__name__", "m0") not in s[0] or not span_ms[0] <= s[1] <= span_ms[1])
    assert public_rollups(tmp_path).items() <= summary(left).items()
    assert len(rollup_files(tmp_path, "rollups-5m")) == (0 if span_ms[0] == MIN_TIME_MS else 2)
    assert_valid_rollups_agree(tmp_path, left, FIVE_MINUTES_MS, "m0")
    store.maintain()
    assert public_rollups(tmp_path) == summary(left)


def test_a_run_that_was_begun_before_a_delete_is_not_listed(tmp_path, store, monkeypatch):
    shutil.rmtree(tmp_path / "rollups")
    finish_run, hold = run_writer.RollupWriter.finish_run, threading.Semaphore()

    def delete_meanwhile(writer):
        if hold.acquire(blocking=False):
            store.delete_series(selectors("m0"), MIN_TIME_MS, MAX_TIME_MS)
            store.components.deleter.apply()
        return finish_run(writer)

    monkeypatch.setattr(run_writer.RollupWriter, "finish_run", delete_meanwhile)
    store.components.rollups.tidy()
    assert store.components.rollups.step()
    assert not rollup_files(tmp_path)


@pytest.mark.parametrize("is_running", [True, False])
def test_removed_folders_come_back(tmp_path, store, is_running):
    if not is_running:
        store.close()
    shutil.rmtree(tmp_path / "rollups")
    assert check(tmp_path).problems == []
    with store if is_running else open_store(tmp_path) as again:
        again.maintain()
    assert public_rollups(tmp_path) == summary(keyed(SAMPLES))
    assert check(tmp_path).problems == check(tmp_path).quarantined == []


def test_damage_is_found_and_loses_nothing(tmp_path, store):
    store.close()
    path = rollup_files(tmp_path)[0]
    path.write_bytes(path.read_bytes()[:40] + b"?" + path.read_bytes()[41:])
    assert check(tmp_path).problems == [f"{path.relative_to(tmp_path)} fails its checksum"]
    report = check(tmp_path, repair=True)
    assert report.problems == [] and [finding.loses_data for finding in report.quarantined] == [False]
    with open_store(tmp_path) as again:
        again.maintain()
    assert public_rollups(tmp_path) == summary(keyed(SAMPLES))


def test_a_snapshot_has_them(tmp_path, store):
    assert assert_valid_rollups_agree(tmp_path / "snapshots" / store.snapshot(), keyed(SAMPLES)) == HOURS


def test_the_backlog_counts_down(tmp_path, store):
    store.close()
    shutil.rmtree(tmp_path / "rollups")
    with open_store(tmp_path, registry=(registry := CollectorRegistry())) as again:
        backlog = [metric_value(registry, "rollup_backlog_seconds", width="1h")]
        while again.components.rollups.step():
            backlog.append(metric_value(registry, "rollup_backlog_seconds", width="1h"))
        assert backlog == sorted(backlog, reverse=True) and backlog[-1] > 0
        assert metric_value(registry, "rollup_backlog_seconds", width="1h") == 0


def test_five_minute_rollups_follow_demand(tmp_path, store, clock):
    store.components.rollups.demand.note(["m0", "m2", "absent"], MIDNIGHT_MS)
    store.close()
    with open_store(tmp_path) as again:
        again.maintain()
        assert assert_valid_rollups_agree(tmp_path, keyed(SAMPLES), FIVE_MINUTES_MS, "m0") == {HOUR, HOUR + 1}
        # One was never asked for, and one has a sample every twenty minutes.
        assert (
            not valid_rollups(tmp_path, FIVE_MINUTES_MS, "m1")[0]
            | valid_rollups(tmp_path, FIVE_MINUTES_MS, "m2")[0]
        )
        assert len(rollup_files(tmp_path, "rollups-5m")) == 1
        clock.let_pass(demand.LAPSE_MS + DAY_MS)
        again.maintain()
        assert not rollup_files(tmp_path, "rollups-5m")


def test_five_minute_rollups_stay_within_their_room(tmp_path, store, monkeypatch):
    store.components.rollups.demand.note(["m0"], MIDNIGHT_MS)
    store.build_rollups()
    (first,) = rollup_files(tmp_path, "rollups-5m")
    monkeypatch.setattr(plan, "LEAST_FIVE_MINUTE_BYTES", first.stat().st_size * 3 // 4)  # Of two hours.
    store.components.rollups.demand.note(["m1"], MIDNIGHT_MS)
    store.build_rollups()
    assert rollup_files(tmp_path, "rollups-5m") == [first] and not store.components.rollups.step()
    monkeypatch.setattr(plan, "LEAST_FIVE_MINUTE_BYTES", 0)
    write(store, LATE[:1])
    store.flush()
    assert assert_valid_rollups_agree(tmp_path, keyed(SAMPLES + LATE[:1]), FIVE_MINUTES_MS, "m0") == {
        HOUR,
        HOUR + 1,
    }


def test_demand_is_bounded(store, clock):
    noted = store.components.rollups.demand
    noted.note([f"survey{number}" for number in range(100)], 0)
    assert not noted.wanted
    for number in range(100):
        noted.note([f"m{number}"], 0)
    assert list(noted.wanted) == [f"m{number}" for number in range(demand.MOST_METRICS)]
    clock.let_pass(2 * DAY_MS)
    noted.note(["m0", "new"], 0)
    assert len(noted.wanted) == demand.MOST_METRICS and {"m0", "new"} <= noted.wanted.keys()
