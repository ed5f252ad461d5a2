"""When a store's background work runs, and on which thread."""

import functools
import math

from promlake.common.background import Task, TaskThread

from .backup_snapshot import answer_backups
from .components import Components
from .scrub import Scrubber

_MOST_HEAD_AGE_SECONDS = 300.0
# Writes go first when the cores are short. Any lower, and it could be left waiting with the GIL in hand.
_COMPACTION_NICENESS = 12


def start_threads(store: Components) -> list[TaskThread]:
    """Flushes have a thread of their own, since writes wait for them and a seal can take minutes."""
    expire_every_seconds = min(store.settings.active_series_window.total_seconds() / 4, 60.0)
    flushing = [
        Task("flush", functools.partial(_flush_if_due, store), 0),
        Task("expire_series", store.writer.expire_series, expire_every_seconds),
        Task("tidy", store.tidy, 1),
        Task("measure_disk", store.space.measure, 2),
        Task("backup", lambda: answer_backups(store.catalog.layout, store.snapshot), 1),
    ]
    compacting = [
        Task("repair", store.repair, 1),
        Task("open_index", functools.partial(next, store.index.open_recent(), False), math.inf),
        Task("upgrade_index", store.index.upgrade_a_day, 1),
        Task("compact", store.compactor.step, 1),
        Task("delete", store.deleter.step_if_due, 2),
        Task("retention", store.retention.enforce, 5),
        Task("forecast", store.space.forecast, 30),
    ]
    if not store.catalog.files.has_bucket:  # With one, each file is verified as it is uploaded.
        compacting.append(Task("scrub", Scrubber(store.catalog, store.index).step, 0))
    rolling_up = [
        Task("rollup", store.rollups.step, 1),
        Task("tidy_rollups", store.rollups.tidy, 5),
        Task("hot_copy", store.copy_a_part, 1),
    ]
    stopping, metrics = store.stopping, store.metrics.tasks
    return [
        TaskThread("promlake-flush", flushing, stopping, metrics, wake=store.writer.flush_wanted),
        TaskThread("promlake-compact", compacting, stopping, metrics, niceness=_COMPACTION_NICENESS),
        TaskThread("promlake-rollup", rolling_up, stopping, metrics, niceness=_COMPACTION_NICENESS),
    ]


def run_due_work(store: Components) -> None:
    """All but flushes, on the caller's thread."""
    store.repair()
    for _ in range(len(store.index.to_upgrade)):
        store.index.upgrade_a_day()
    store.deleter.apply()
    while store.compactor.step():
        pass
    while store.retention.enforce():
        pass
    store.rollups.tidy()
    store.rollups.catch_up(store.catalog.days, is_patient=True)
    while store.retention.enforce():  # Samples may have waited for their rollups.
        store.rollups.catch_up(store.catalog.days, is_patient=True)
    while store.copy_a_part():
        pass
    store.writer.expire_series()
    store.tidy()
    store.space.measure()
    store.space.forecast()


def _flush_if_due(store: Components) -> bool:
    oldest, *others = store.writer.generations
    is_due = others or oldest.fullness >= 1 or oldest.age_seconds >= _MOST_HEAD_AGE_SECONDS
    return bool(is_due or store.space.wants_flush) and store.flusher.flush_next()
