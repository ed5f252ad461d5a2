"""Reads give way only where that helps senders who are behind."""

import time

import pytest

from promlake.common.units import DAY_MS, MINUTE_MS, now_ms
from promlake.storage.write import crowding, writer
from tests.storage.helpers import open_store, series, write


@pytest.mark.parametrize(
    ("age_ms", "waits_for", "is_behind"),
    [(MINUTE_MS, "core", True), (MINUTE_MS, "disk", False), (0, "core", False), (DAY_MS, "core", False)],
)
def test_senders_are_kept_behind_by_late_writes_that_wait(
    tmp_path, monkeypatch, age_ms, waits_for, is_behind
):
    owner, name = (writer, "screen") if waits_for == "core" else (writer.LogWriter, "append")
    step = getattr(owner, name)
    monkeypatch.setattr(crowding, "_PERIOD_SECONDS", 0.0)
    monkeypatch.setattr(crowding, "_MOST_WAITING_SHARE", 0.3)
    monkeypatch.setattr(crowding, "_LASTING_SECONDS", 60.0)
    with open_store(tmp_path) as store:
        write(store, [(series("up"), now_ms() - 2 * DAY_MS, 1)])
        monkeypatch.setattr(owner, name, lambda *arguments: time.sleep(0.3) or step(*arguments))
        write(store, [(series("up"), now_ms() - age_ms, 1)])
        assert store.keeps_senders_behind == is_behind


def test_a_writer_with_time_to_spare_keeps_nobody_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(crowding, "_PERIOD_SECONDS", 0.0)
    monkeypatch.setattr(crowding, "_MOST_WAITING_SHARE", 0.0)
    monkeypatch.setattr(crowding, "_LEAST_BUSY_SHARE", 0.9)
    screen = writer.screen
    with open_store(tmp_path) as store:
        write(store, [(series("up"), now_ms() - 2 * DAY_MS, 1)])
        monkeypatch.setattr(writer, "screen", lambda *arguments: time.sleep(0.05) or screen(*arguments))
        time.sleep(0.3)
        write(store, [(series("up"), now_ms() - MINUTE_MS, 1)])
        assert not store.keeps_senders_behind
