"""Hourly rollups go with their samples, or outlive them under `rollup_retention`."""

import shutil

import numpy as np
import pytest

from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS
from promlake.model.labels import LabelTable
from promlake.query.promql.parser import parse_selector
from promlake.storage.catalog.forecast import days_until_full
from promlake.storage.catalog.remembered_retention import RetentionRules
from promlake.storage.maintenance.check import check
from promlake.storage.maintenance.rollup_builder import RollupBuilder
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.helpers import MIDNIGHT_MS, keyed, listed, open_store, read_glob, selectors, series, write
from tests.storage.stored_rollups import expired_hours, public_rollups, summary

HOUR = MIDNIGHT_MS // HOUR_MS
HOURS = set(range(HOUR - 2, HOUR + 2))
SHORT, LONG = series("short", node=1), series("long", node=1)
SAMPLES = [
    (labels, MIDNIGHT_MS + minute * MINUTE_MS + 1, minute / 7)
    for labels in (SHORT, LONG)
    for minute in range(-120, 120, 10)
]
KEEPING = {"retention": "1d", "rollup_retention": "10d"}
BY_SELECTOR = {"retention": "5d", "retention_overrides": [{"selector": "short", "retention": "1d"}]}


def since(start_ms, samples=SAMPLES):
    return keyed(sample for sample in samples if sample[1] >= start_ms)


def of(labels):
    return [sample for sample in SAMPLES if sample[0] == labels]


@pytest.fixture
def later(tmp_path, clock):
    """Opens the samples' directory when it is so long after midnight, and does the work that is due."""
    clock.set(MIDNIGHT_MS + 3 * HOUR_MS)
    with open_store(tmp_path) as store:
        write(store, SAMPLES)
        store.flush()

    def open_later(age_ms, **settings):
        store = Store(tmp_path, StoreSettings(**settings), parse_selector=parse_selector, background=False)
        clock.let_pass(MIDNIGHT_MS + age_ms + MINUTE_MS - store.components.state.clocks.retention_now_ms())
        store.maintain()
        return store

    return open_later


def test_by_default_they_go_with_the_samples(tmp_path, later):
    later(DAY_MS + HOUR_MS, retention="1d").close()
    assert public_rollups(tmp_path) == summary(since(MIDNIGHT_MS + HOUR_MS))
    later(2 * DAY_MS).close()
    assert not [*tmp_path.glob("rollups/*"), *tmp_path.glob("series/*"), *tmp_path.glob("manifests/*")]


def test_by_default_they_go_with_the_samples_of_a_selector(tmp_path, later):
    later(2 * DAY_MS, **BY_SELECTOR).close()
    assert public_rollups(tmp_path) == summary(keyed(of(LONG))) and not expired_hours(tmp_path)


def test_they_outlive_the_samples_even_if_the_setting_is_forgotten(tmp_path, later):
    later(DAY_MS + HOUR_MS, **KEEPING).close()
    assert read_glob(tmp_path) == since(MIDNIGHT_MS + HOUR_MS)
    assert expired_hours(tmp_path) == HOURS - {HOUR + 1}
    with later(9 * DAY_MS) as store:
        assert listed(store, "", MIDNIGHT_MS - HOUR_MS, MIDNIGHT_MS - 1) == {SHORT, LONG}
    assert not read_glob(tmp_path) and public_rollups(tmp_path) == summary(keyed(SAMPLES))
    with later(10 * DAY_MS + HOUR_MS) as store:
        assert not listed(store, "", MIN_TIME_MS, MIDNIGHT_MS + HOUR_MS - 1)
    assert public_rollups(tmp_path) == summary(since(MIDNIGHT_MS + HOUR_MS))
    assert check(tmp_path).problems == check(tmp_path).quarantined == []
    later(11 * DAY_MS).close()
    assert not [*tmp_path.glob("rollups/*"), *tmp_path.glob("series/*"), *tmp_path.glob("manifests/*")]


def test_they_stay_if_the_remembered_retention_is_lost(tmp_path, later):
    later(2 * DAY_MS, **KEEPING).close()
    for path in tmp_path.glob("*/retention.json"):
        path.unlink()
    later(3 * DAY_MS, retention="1d").close()
    assert public_rollups(tmp_path) == summary(keyed(SAMPLES))


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda folder: next(folder.glob("*/*")).write_bytes(b"?")])
def test_samples_wait_for_sound_rollups(tmp_path, later, monkeypatch, harm):
    harm(tmp_path / "rollups")
    with monkeypatch.context() as patch:
        patch.setattr(RollupBuilder, "catch_up", lambda *arguments, **options: None)
        later(2 * DAY_MS, **KEEPING).close()
    assert {ts_ms // HOUR_MS for _, ts_ms in read_glob(tmp_path)} == HOURS - expired_hours(tmp_path) != set()
    later(2 * DAY_MS).close()
    assert not read_glob(tmp_path) and public_rollups(tmp_path) == summary(keyed(SAMPLES))


def test_a_selector_expires_samples_and_leaves_their_rollups(tmp_path, later):
    late = [(LONG, MIDNIGHT_MS + 2, 9.0)]
    with later(2 * DAY_MS, **BY_SELECTOR, rollup_retention="3d") as store:
        write(store, late)
        store.flush()
        labels = LabelTable.from_dicts([dict(SHORT), dict(LONG)])
        rollups = store.components.catalog.manifest(HOUR // 24).rollups
        assert np.array_equal(rollups.expired_hours_of(labels), [0b11, 0])
    assert read_glob(tmp_path) == keyed(of(LONG) + late)
    assert public_rollups(tmp_path) == summary(keyed(SAMPLES + late))
    with later(4 * DAY_MS) as store:
        assert listed(store) == {LONG}
    assert public_rollups(tmp_path) == summary(keyed(of(LONG) + late)) and not expired_hours(tmp_path)


@pytest.mark.parametrize("settings", [KEEPING, BY_SELECTOR | {"rollup_retention": "10d"}])
def test_a_delete_takes_the_whole_of_an_hour_that_has_only_rollups(tmp_path, later, settings):
    with later(2 * DAY_MS, **settings) as store:
        store.delete_series(selectors("short"), MIDNIGHT_MS + 5, MIDNIGHT_MS + 6)
        store.clean_tombstones()
        left = [sample for sample in SAMPLES if (sample[0], sample[1] // HOUR_MS) != (SHORT, HOUR)]
        assert public_rollups(tmp_path) == summary(keyed(left))
        store.delete_series(selectors("short"), MIN_TIME_MS, MAX_TIME_MS)
        store.clean_tombstones()
        assert public_rollups(tmp_path) == summary(keyed(of(LONG))) and listed(store) == {LONG}


def test_a_stray_sample_does_not_replace_an_hour_that_has_only_rollups(tmp_path, later):
    later(2 * DAY_MS, **KEEPING).close()
    with later(2 * DAY_MS, retention="5d") as store:
        write(store, [(SHORT, MIDNIGHT_MS + 2, 9.0)])
        store.flush()
    assert public_rollups(tmp_path) == summary(keyed(SAMPLES))


@pytest.mark.parametrize("is_running", [True, False])
def test_the_loss_of_the_only_copy_is_reported(tmp_path, later, is_running):
    later(2 * DAY_MS, **KEEPING).close()
    with later(2 * DAY_MS) as store:
        shutil.rmtree(min(tmp_path.glob("rollups/*")))
        assert len(check(tmp_path).problems) == 1
        if is_running:
            store.maintain()
    later(2 * DAY_MS).close()
    (finding,) = check(tmp_path).quarantined
    assert (finding.start_ms, finding.end_ms) == (MIDNIGHT_MS - 2 * HOUR_MS, MIDNIGHT_MS - 1)


def test_repair_finds_the_hours_of_series_that_have_only_rollups(tmp_path, later):
    later(2 * DAY_MS, **KEEPING).close()
    for path in tmp_path.glob("index/*/*.hours"):
        path.unlink()
    assert check(tmp_path, repair=True).problems == []
    with later(2 * DAY_MS) as store:
        assert listed(store, "", MIDNIGHT_MS, MIDNIGHT_MS) == {SHORT, LONG}
        assert not listed(store, "", MIDNIGHT_MS + 2 * HOUR_MS, MAX_TIME_MS)


def test_retention_size_takes_samples_first_and_then_the_oldest_rollups(tmp_path):
    noise = np.random.default_rng(0)
    days = [
        [(LONG, MIDNIGHT_MS + day * DAY_MS + ms + 1, noise.random()) for ms in range(9000)]
        for day in range(4)
    ]
    with open_store(tmp_path) as store:
        write(store, [sample for day in days for sample in day])
        store.flush()
        newest_bytes = store.components.catalog.day_bytes(max(store.components.catalog.days))
    for size_bytes, first_day in ((2 * newest_bytes, 0), (newest_bytes, 3)):
        with open_store(tmp_path, rollup_retention="0", retention_size=size_bytes) as store:
            store.maintain()
        assert read_glob(tmp_path) == keyed(days[3])
        assert public_rollups(tmp_path) == summary(keyed(s for day in days[first_day:] for s in day))
    assert check(tmp_path).problems == check(tmp_path).quarantined == []


@pytest.mark.parametrize(("rollup_days", "fills"), [(None, False), (3, False), (400, True), (0, True)])
def test_the_forecast_counts_rollups_that_stay(tmp_path, later, rollup_days, fills):
    with later(3 * HOUR_MS) as store:
        catalog = store.components.catalog
        rules = RetentionRules(DAY_MS, rollups_kept_ms=rollup_days and rollup_days * DAY_MS)
        room_bytes = 20 * catalog.day_bytes(HOUR // 24)
        assert (days_until_full(catalog, rules, room_bytes, np.inf) < np.inf) == fills
