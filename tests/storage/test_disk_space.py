"""Small real filesystems: nothing is deleted unasked, a filling one is forecast, and a full one recovers."""

import math
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from promlake.common.errors import RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS, MIB, MINUTE_MS
from promlake.model.batch import Points
from promlake.model.tables import Table
from promlake.server.commands import info as info_command
from promlake.storage.maintenance.check import check
from promlake.storage.maintenance.info import describe
from tests.storage.helpers import MIDNIGHT_MS, batch_of, metric_value, open_store, selectors, series, write
from tests.support.waiting import wait_for


def write_noise(store, start_ms, rows, metric="m", step_ms=1, pods=10):
    """Values that no encoding shrinks."""
    batch = batch_of([(series(metric, pod=pod), 0, 0.0) for pod in range(pods)])
    numbers = np.arange(rows)
    values = np.random.default_rng(start_ms).random(rows)
    points = Points((numbers % pods).astype(np.int32), start_ms + numbers // pods * step_ms, values)
    (result,) = store.append([replace(batch, points={Table.SAMPLES: points})])
    assert not result.refusals


def stored_rows(directory):
    info = describe(directory)
    return sum(day.samples for day in info.days) + info.log_rows


@pytest.mark.parametrize("settings", [{}, {"retention_size": "20MiB"}])
def test_a_long_log_costs_no_history(disk_of_size, settings):
    data = disk_of_size(32 * MIB)
    with open_store(data, head_samples=4_000_000, **settings) as store:
        write_noise(store, MIDNIGHT_MS, 240, step_ms=HOUR_MS)
        store.flush()
        for number in range(24):
            try:
                write_noise(store, MIDNIGHT_MS + DAY_MS + number * 5000, 50_000)
            except RetryLaterError:
                store.flush_head()
                write_noise(store, MIDNIGHT_MS + DAY_MS + number * 5000, 50_000)
            store.maintain()
    assert stored_rows(data) == 240 + 1_200_000


def test_the_size_limit_flushes_before_it_deletes(tmp_path):
    with open_store(tmp_path, retention_size="2MiB", head_samples=4_000_000) as store:
        write_noise(store, MIDNIGHT_MS, 240, step_ms=HOUR_MS)
        store.flush()
        write_noise(store, MIDNIGHT_MS + DAY_MS, 100_000)
        assert describe(tmp_path).log_bytes > 2 * MIB
        store.maintain()
    assert describe(tmp_path).log_bytes == 0 and stored_rows(tmp_path) == 100_240


@pytest.mark.parametrize("hours", [1, 12])
def test_a_disk_that_promlake_fills_has_room_to_flush_seal_and_expire(disk_of_size, clock, caplog, hours):
    data, registry, accepted = disk_of_size(12 * MIB), CollectorRegistry(), 0
    clock.set(MIDNIGHT_MS + DAY_MS - HOUR_MS)

    def is_full():
        nonlocal accepted
        with suppress(RetryLaterError):
            while True:
                write_noise(store, MIDNIGHT_MS + accepted % hours * HOUR_MS + accepted * 2000, 20_000)
                accepted += 1
        return "The disk is full" in caplog.text

    with open_store(
        data, retention="1d", head_samples=4_000_000, background=True, registry=registry
    ) as store:
        wait_for(is_full)
        store.flush()
        assert stored_rows(data) == accepted * 20_000 and shutil.disk_usage(data).used > 5 * MIB
        assert not list(data.glob("log/*")) and not list(data.glob("recent/*/*"))
        clock.let_pass(DAY_MS)
        store.maintain()
        wait_for(lambda: metric_value(registry, "storage_room_bytes") > 10 * MIB)
        write_noise(store, MIDNIGHT_MS + DAY_MS + HOUR_MS, 20_000)
    assert stored_rows(data) == 20_000 and not check(data).problems
    assert metric_value(registry, "log_failures_total") == 0 and "flush failed" not in caplog.text


XID_FOR_A_YEAR = [{"selector": "xid", "retention": "1y"}]


@pytest.mark.parametrize(
    ("settings", "fills"),
    [
        ({"retention": "0"}, True),
        ({"retention": "30d"}, True),
        ({"retention": "3d"}, False),
        ({"retention": "3d", "retention_overrides": XID_FOR_A_YEAR}, False),
        ({"retention": "30d", "retention_size": "5MiB"}, False),
    ],
)
def test_a_filling_disk_is_forecast_unless_retention_stops_it(
    disk_of_size, clock, caplog, capsys, settings, fills
):
    data, registry = disk_of_size(7 * MIB), CollectorRegistry()
    clock.set(MIDNIGHT_MS + 2 * DAY_MS)
    with open_store(data, registry=registry, **settings) as store:
        for day in range(2):
            write_noise(store, MIDNIGHT_MS + day * DAY_MS, 115_200, step_ms=MINUTE_MS // 8)
            store.flush()
        store.maintain()
        days = metric_value(registry, "storage_full_in_seconds") / 86400
    assert ("will be full in" in caplog.text) == fills
    if not fills:
        assert days == math.inf
        return
    info = describe(data)
    assert days == pytest.approx(info.room_bytes / info.days[0].size_bytes, rel=0.05) and 3 < days < 7
    info_command.command(data)
    assert f"will be full in {info.full_in_days:.1f} days" in capsys.readouterr().out
    assert info.full_in_days == pytest.approx(days, abs=0.1)


@pytest.mark.parametrize("label_bytes", [8, 600])
def test_a_backfill_over_many_days_leaves_room_to_flush_and_delete(disk_of_size, label_bytes):
    data, rng, accepted = disk_of_size(8 * MIB), np.random.default_rng(0), 0
    with open_store(data) as store:
        with pytest.raises(RetryLaterError, match="No space left on the disk"):
            while True:
                new = [
                    series("m", pod=rng.bytes(label_bytes // 2).hex())
                    for _ in range(6000 // (40 + label_bytes))
                ]
                write(store, rows := [(s, MIDNIGHT_MS + day * DAY_MS, 1.0) for s in new for day in range(25)])
                accepted += len(rows)
        store.flush()
        assert stored_rows(data) == accepted > 0
        store.delete_series(selectors("m"), MIDNIGHT_MS, MIDNIGHT_MS + DAY_MS)
