"""Keeps each day's rollups in line with its sealed samples.

Any thread may build, and none holds a lock meanwhile: a run is listed only if what it was made from is
still listed. So a delete cannot be undone by a run that was begun before it.
"""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.errors import DamagedFileError
from promlake.common.units import DAY_MS, HOUR_MS, SECOND_MS, now_ms
from promlake.model.keys import Keys
from promlake.model.rollups import FIVE_MINUTES_MS, WIDTHS_MS
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.rollup_listing import RollupFile, mask_of
from promlake.storage.index.hours import hour_bits
from promlake.storage.layout import ROLLUP_FOLDERS, WIDTH_NAMES
from promlake.storage.metrics import StorageMetrics
from promlake.storage.parquet.parts import Footer
from promlake.storage.rollups.demand import Demand
from promlake.storage.rollups.plan import DayPlan, Job
from promlake.storage.rollups.run_writer import RunWriter, SupersededError

from .merge import Erasure
from .repair import take_out_damaged
from .scrub import verify_part

# A day that is over is packed once all of it is sealed, or else after this long.
_MOST_WAIT_TO_PACK_MS = 2 * HOUR_MS
# After a start, days that need no work are looked through for this long at a time.
_SURVEY_SECONDS = 0.05
# A day that has not changed can only have work for which the time has come.
_LOOK_AGAIN_SECONDS = 30.0


class _Seen(NamedTuple):
    """A day as of `version`. One that `is_done` needs no look until that changes."""

    version: tuple[int, int]
    is_done: bool
    lacking_hours: dict[int, int]
    widths_on_disk_ms: set[int]
    idle_until: float


@dataclass(eq=False)
class RollupBuilder:
    catalog: Catalog
    metrics: StorageMetrics
    checkpoint: Callable[[], None]

    def __post_init__(self) -> None:
        self.demand = Demand(self.catalog.layout, self.catalog.damage)
        self._seen: dict[int, _Seen] = {}
        self._failed_at: dict[int, float] = {}
        for width_ms, label in WIDTH_NAMES.items():
            backlog = functools.partial(self._backlog_seconds, width_ms)
            self.metrics.rollup_backlog_seconds.labels(label).set_function(backlog)

    def step(self) -> bool:
        """Write the most pressing run, if one is due: the newest first, and last a day that keeps failing."""
        deadline = time.monotonic() + _SURVEY_SECONDS
        for day in sorted(self._open_days(), key=lambda day: (self._failed_at.get(day, 0.0), -day)):
            if self._is_idle(day) if day in self._seen else time.monotonic() > deadline:
                continue
            self._failed_at[day] = time.monotonic()
            if job := self._next_job(day, is_patient=True):
                self._run(RunWriter(self.catalog, job, self.checkpoint))
            del self._failed_at[day]
            if job:
                return True
        return False

    def catch_up(self, days: Iterable[int], *, is_patient: bool) -> None:
        """Unless it `is_patient`, this waits neither for unsealed rows nor for a run's rest."""
        for day in sorted(self._open_days().intersection(days), reverse=True):
            while job := self._next_job(day, is_patient):
                self._run(RunWriter(self.catalog, job, self.checkpoint))

    def tidy(self) -> None:
        """Save the demand, and notice folders that were removed."""
        self.demand.lapse()
        for width_ms, folder in ROLLUP_FOLDERS.items():
            present = self.catalog.layout.days_in(folder)
            for day, seen in self._seen.copy().items():
                if day not in self.catalog.days:
                    self._seen.pop(day, None)
                elif width_ms in seen.widths_on_disk_ms and day not in present:
                    self._seen[day] = seen._replace(is_done=False, idle_until=0.0)
        self.demand.save()

    def purge(
        self, day: int, touched_hours: int, erasures: Sequence[Erasure], checkpoint: Callable[[], None]
    ) -> None:
        """Take a delete out of the day's rollups, once it has left the parts."""
        erased = int(np.bitwise_or.reduce([0, *(hour_bits(day, e.start_ms, e.end_ms) for e in erasures)]))
        deleted_hours = functools.partial(_deleted_hours, day, erasures)
        written: set[RollupFile] = set()
        while True:
            jobs = DayPlan(self.catalog.manifest(day)).purging(touched_hours, erased)
            if (job := next((j for j in jobs if written.isdisjoint(j.runs[0].files)), None)) is None:
                return
            written.update(self._run(RunWriter(self.catalog, job, checkpoint, deleted_hours), erased))

    def uploaded_hours(self, day: int) -> int:
        """Those whose hourly rollups would outlast this disk; without a bucket, all."""
        files, runs = self.catalog.files, self.catalog.manifest(day).rollups.of(HOUR_MS)
        return ~sum(run.hours for run in runs if files.has_bucket and not all(map(files.holds, run.files)))

    def sound_hours(self, day: int, hours: int) -> int:
        """Those of them whose samples are all in hourly rollups that read back as they were written."""
        with self.catalog.retirement.reading():
            manifest = self.catalog.manifest(day)
            hours &= DayPlan(manifest).rolled_up_hours()
            files = [file for run in manifest.rollups.of(HOUR_MS) if run.hours & hours for file in run.files]
            try:
                for file in files:
                    if self.catalog.files.holds(file):  # Its upload was read back whole.
                        self.catalog.read_uploaded_part(file, functools.partial(Footer.read, file))
                    else:
                        self.catalog.read_local_part(file, functools.partial(verify_part, file))
            except DamagedFileError:
                take_out_damaged(self.catalog)
                return 0
        return hours

    def drop_unused(self, day: int) -> None:
        """Remove the runs that nothing needs. This takes no space."""
        with self.catalog.lock:
            manifest, wanted = self.catalog.manifest(day), {None, *self.demand.metrics_of(day)}
            lapsed = [run for run in manifest.rollups.runs if run.metric not in wanted]
            if unused := [*DayPlan(manifest).unused_runs(), *lapsed]:
                self.catalog.relist_rollups(day, lambda rollups: rollups.changed(removed=unused))

    def _version(self, day: int) -> tuple[int, int]:
        return self.catalog.change_counts[day], self.demand.changes

    def _open_days(self) -> set[int]:
        seen = ((day, self._seen.get(day)) for day in self.catalog.days)
        return {day for day, s in seen if s is None or not s.is_done or s.version != self._version(day)}

    def _is_idle(self, day: int) -> bool:
        seen = self._seen.get(day)
        return seen is not None and seen.version == self._version(day) and time.monotonic() < seen.idle_until

    def _backlog_seconds(self, width_ms: int) -> int:
        """A day that has not been looked at since the start, or since new demand, counts whole."""
        hours = 0
        for day in self.catalog.days:
            seen = self._seen.get(day)
            if seen is not None and (width_ms == HOUR_MS or seen.version[1] == self.demand.changes):
                hours += seen.lacking_hours[width_ms].bit_count()
            elif width_ms == HOUR_MS or self.demand.metrics_of(day):
                hours += 24
        return hours * HOUR_MS // SECOND_MS

    def _next_job(self, day: int, is_patient: bool) -> Job | None:
        self.checkpoint()
        self._forget_missing_files(day)
        self.drop_unused(day)
        version, manifest = self._version(day), self.catalog.manifest(day)
        plan = DayPlan(manifest)
        kinds = [(HOUR_MS, None), *((FIVE_MINUTES_MS, metric) for metric in self.demand.metrics_of(day))]
        lacking = dict.fromkeys(WIDTHS_MS, 0)
        for width_ms, metric in kinds:
            lacking[width_ms] |= plan.lacking_hours(width_ms, metric)
        is_done = not any(plan.packing(*kind) for kind in kinds)
        if self.catalog.is_short_of_space():  # Only what lets samples expire is then worth its room.
            job = next((job for job in plan.mending(HOUR_MS, None) if not job.replaced), None)
        else:
            job = next((job for kind in kinds for job in _due_jobs(day, plan, kind, is_patient)), None)
        on_disk = {file.width_ms for file in manifest.rollups.files() if not self.catalog.files.holds(file)}
        idle_until = 0.0 if job else time.monotonic() + _LOOK_AGAIN_SECONDS
        self._seen[day] = _Seen(version, is_done, lacking, on_disk, idle_until)
        return job

    def _forget_missing_files(self, day: int) -> None:
        catalog = self.catalog
        with catalog.retirement.reading():
            files = catalog.manifest(day).rollups.files()
            present = {name for w in WIDTHS_MS for name in durable.list_names(catalog.layout.rollups(day, w))}
            for file in files:
                if file.name not in present and not catalog.files.holds(file):
                    with suppress(DamagedFileError):  # That is recorded, and it is taken out below.
                        catalog.read_local_part(file, functools.partial(Footer.read, file))
        take_out_damaged(catalog)

    def _run(self, writer: RunWriter, erased_hours: int = 0) -> tuple[RollupFile, ...]:
        """Return the files listed. If its inputs changed or were lost, the next plan sees that."""
        catalog, job = self.catalog, writer.job
        started = time.thread_time()
        try:
            with catalog.staging_rollups(job.day, job.width_ms) as staged:
                # A series that lost a row to part of an hour may have samples left in it.
                run = writer.write(staged).made_stale(
                    erased_hours & catalog.manifest(job.day).rollups.expired_hours
                )
                with catalog.lock:
                    writer.require_fit()
                    is_listed = run.files or (run.sources and run.metric is not None)
                    catalog.replace_rollups(
                        job.day, job.width_ms, staged, [run] if is_listed else [], job.runs
                    )
        except SupersededError:
            return ()
        except DamagedFileError:
            take_out_damaged(catalog)
            if job.fits(catalog.manifest(job.day)):  # Or the same job would be tried for ever.
                raise
            return ()
        finally:
            self.metrics.rollup_cpu_seconds.inc(time.thread_time() - started)
        self.metrics.written_rows.labels("rollup").inc(run.rows)
        return run.files


def _due_jobs(day: int, plan: DayPlan, kind: tuple[int, str | None], is_patient: bool) -> Iterator[Job]:
    present_ms = now_ms()
    unsealed = plan.unsealed_hours if is_patient else 0
    is_over = present_ms >= (day + 1) * DAY_MS + (_MOST_WAIT_TO_PACK_MS if plan.unsealed_hours else 0)
    if is_over and (job := plan.packing(*kind)):
        is_first_pack = all(len(run.sources) == 1 for run in job.runs)
        if not is_patient or is_first_pack or job.is_rested(present_ms):
            yield job
    for job in plan.mending(*kind):
        if not mask_of(job.summarised) & unsealed and (not is_patient or job.is_rested(present_ms)):
            yield job


def _deleted_hours(day: int, erasures: Sequence[Erasure], keys: Keys) -> NDArray[np.int64]:
    hours = np.zeros(len(keys), np.int64)
    for erasure in erasures:
        hours[erasure.marks(keys)] |= hour_bits(day, erasure.start_ms, erasure.end_ms)
    return hours
