"""Decides, from a day's manifest alone, which run of rollups to write next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from promlake.common.units import HOUR_MS, MIB
from promlake.model.tables import Table
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.catalog.rollup_listing import STALE, RollupRun, digest_of, hours_in, mask_of
from promlake.storage.parquet.parts import Part

# A run rests for about fifty times as long as it would take to write again, so late rows cost little.
ROLLUPS_A_SECOND_OF_REST, _SAMPLES_A_SECOND_OF_REST = 20_000, 2_000_000
# What an hour's five-minute rollups may take: this share of its samples' bytes, or more where that is little.
# Those of all that the shipped dashboards read would add 24%, and the hourly ones add 5 to 7%.
_FIVE_MINUTE_SHARE, LEAST_FIVE_MINUTE_BYTES = 0.07, 2 * MIB


@dataclass(frozen=True)
class Job:
    """One new run in place of others. It copies some hours of each, and summarises the parts of others.

    An hour is in both if some of its series have only rollups. Past `most_bytes`, the run gets no files.
    """

    day: int
    width_ms: int
    metric: str | None
    replaced: Sequence[tuple[RollupRun, int]]
    summarised: Mapping[int, Sequence[Part]]
    most_bytes: float = math.inf

    @property
    def runs(self) -> list[RollupRun]:
        return [run for run, _ in self.replaced]

    @property
    def sources(self) -> dict[int, str]:
        copied = {hour: run.sources[hour] for run, hours in self.replaced for hour in hours_in(hours)}
        return copied | {hour: digest_of(parts) for hour, parts in self.summarised.items()}

    def is_rested(self, present_ms: int) -> bool:
        """Only a run that is still of use is left to rest."""
        samples = sum(part.rows for parts in self.summarised.values() for part in parts)
        samples *= self.metric is None  # One metric's are few of them.
        seconds = sum(run.rows for run in self.runs) // ROLLUPS_A_SECOND_OF_REST
        seconds += samples // _SAMPLES_A_SECOND_OF_REST
        sound = (run for run in self.runs if set(run.sources.values()) != {STALE})
        return all(abs(present_ms - run.written_ms) >= seconds * 1000 for run in sound)

    def fits(self, manifest: Manifest) -> bool:
        """Whether all that it reads and replaces is as it was."""
        runs, hours = manifest.rollups.of(self.width_ms, self.metric), mask_of(self.sources)
        return (
            all(run in runs for run in self.runs)
            and all(run in self.runs or not run.hours & hours for run in runs)
            and all(sealed_samples(manifest, hour) == parts for hour, parts in self.summarised.items())
        )


def sealed_samples(manifest: Manifest, hour_of_day: int) -> list[Part]:
    parts = manifest.parts_of(Table.SAMPLES, manifest.day * 24 + hour_of_day)
    return [part for part in parts if part.location.is_sealed]


class DayPlan:
    """Rollups follow the sealed parts. Rows that are not yet sealed only make readers pass over them."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._sealed = {hour: parts for hour in range(24) if (parts := sealed_samples(manifest, hour))}
        self._digests = {hour: digest_of(parts) for hour, parts in self._sealed.items()}
        recent = (part.location for part in manifest.all_parts() if not part.location.is_sealed)
        self.unsealed_hours = mask_of(place.hour for place in recent if place.table is Table.SAMPLES)

    def lacking_hours(self, width_ms: int, metric: str | None) -> int:
        runs = self._manifest.rollups.of(width_ms, metric)
        return mask_of(self._sealed) & ~sum(map(self._current, runs))

    def packing(self, width_ms: int, metric: str | None) -> Job | None:
        """The whole day as one run, unless it is that already."""
        runs = self._manifest.rollups.of(width_ms, metric)
        is_packed = len(runs) <= 1 and not any(self.mending(width_ms, metric))
        return None if is_packed else self._job(width_ms, metric, runs, mask_of(self._sealed))

    def mending(self, width_ms: int, metric: str | None) -> Iterator[Job]:
        """A run for each hour that has none, and then a new one for each run with a stale hour."""
        runs = self._manifest.rollups.of(width_ms, metric)
        for hour in hours_in(mask_of(self._sealed) & ~sum(run.hours for run in runs)):
            yield self._job(width_ms, metric, [], 1 << hour)
        for run in runs:
            if run.hours != self._current(run):
                yield self._job(width_ms, metric, [run], run.hours)

    def purging(self, touched_hours: int, erased_hours: int) -> Iterator[Job]:
        """The runs that may hold what a delete took from `touched_hours`, without their stale hours.

        Those that have outlived samples in `erased_hours` come too. The builder does the summarising later.
        """
        rollups = self._manifest.rollups
        for run in rollups.runs:
            kept = rollups.irreplaceable_hours(run)
            if kept & erased_hours or run.hours & touched_hours & ~kept & ~self._current(run):
                yield replace(self._job(run.width_ms, run.metric, [run], 0), summarised={})

    def unused_runs(self) -> list[RollupRun]:
        """Those with no hour that is still stored."""
        rollups, stored = self._manifest.rollups, mask_of(self._sealed)
        return [run for run in rollups.runs if not (run.hours & stored or rollups.irreplaceable_hours(run))]

    def rolled_up_hours(self) -> int:
        """Those with no sample that the hourly rollups lack."""
        return ~(self.unsealed_hours | self.lacking_hours(HOUR_MS, None))

    def _current(self, run: RollupRun) -> int:
        return self._manifest.current_hours(run, self._digests)

    def _job(self, width_ms: int, metric: str | None, runs: Sequence[RollupRun], hours: int) -> Job:
        current = [self._current(run) if run.files else 0 for run in runs]
        kept = map(self._manifest.rollups.irreplaceable_hours, runs)
        replaced = [(run, own | old) for run, own, old in zip(runs, current, kept, strict=True)]
        summarised = {
            hour: parts for hour, parts in self._sealed.items() if (hours & ~sum(current)) >> hour & 1
        }
        job = Job(self._manifest.day, width_ms, metric, replaced, summarised)
        return replace(job, most_bytes=self._room_bytes(job)) if metric is not None and summarised else job

    def _room_bytes(self, job: Job) -> float:
        """What the other metrics leave. One that has room keeps it, and one without waits for the packing."""
        runs, hours = self._manifest.rollups.runs, mask_of(job.sources)
        if not job.replaced and any(run.metric == job.metric and not run.files for run in runs):
            return 0
        sample_bytes = sum(part.size_bytes for hour in job.sources for part in self._sealed.get(hour, ()))
        others = (run for run in runs if run.metric not in (None, job.metric) and run.hours & hours)
        taken = sum(run.size_bytes * (run.hours & hours).bit_count() / len(run.sources) for run in others)
        return max(
            LEAST_FIVE_MINUTE_BYTES * len(job.sources) - taken,
            (_FIVE_MINUTE_SHARE * sample_bytes - taken) / 2,  # A large metric leaves some to small ones.
            1.1 * sum(run.size_bytes for run in job.runs),
        )
