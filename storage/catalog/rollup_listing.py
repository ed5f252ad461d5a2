"""A day's rollups as its manifest lists them, and the samples that they have outlived.

A set of hours is a mask, with a bit for each hour of the day.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.lazy import lazy
from promlake.common.units import HOUR_MS
from promlake.model.matchers import Selector, matching_rows
from promlake.model.tables import Table
from promlake.storage.layout import PartLocation
from promlake.storage.parquet.columns import reporting_damage
from promlake.storage.parquet.footers import parse_footer, read_footer
from promlake.storage.parquet.parts import Part

if TYPE_CHECKING:
    from promlake.model.labels import LabelTable

# In a file's footer: the `name`, `metric` and `hours` of its run.
RUN_KEY = "promlake.run"
# Stands for the sources of an hour whose rows may no longer be those of its samples.
STALE = ""


def mask_of(hours: Iterable[int]) -> int:
    return sum({1 << hour % 24 for hour in hours})


def hours_in(mask: int) -> list[int]:
    return [hour for hour in range(24) if mask >> hour & 1]


def digest_of(parts: Iterable[Part]) -> str:
    """Names are never reused, so this changes with any change to an hour's rows."""
    return hashlib.blake2b(" ".join(part.name for part in parts).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True, slots=True)
class RollupFile(Part):
    """It is listed, checked and read as a part is. Its `location` is the first hour of its day."""

    width_ms: int

    @classmethod
    def of_part(cls, part: Part, width_ms: int) -> RollupFile:
        return cls(**{field.name: getattr(part, field.name) for field in fields(Part)}, width_ms=width_ms)

    @classmethod
    def at(cls, path: Path, day: int, width_ms: int) -> RollupFile:
        location = PartLocation(Table.SAMPLES, day * 24)
        return cls.of_part(Part.of_file(location, path, durable.file_checksum(path)), width_ms)


@dataclass(frozen=True)
class RollupRun:
    """Files that were written together, in key order: of all metrics, or else of `metric`.

    `sources` has, for each of its hours, the digest of the parts that were summarised. A run without files
    says that the metric's samples are too few to be worth it, or that there was no room for it.
    """

    width_ms: int
    metric: str | None
    sources: Mapping[int, str]
    files: tuple[RollupFile, ...]
    written_ms: int = 0

    @lazy
    def hours(self) -> int:
        return mask_of(self.sources)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def made_stale(self, hours: int = -1) -> RollupRun:
        return replace(self, sources={**self.sources, **dict.fromkeys(hours_in(self.hours & hours), STALE)})


def read_run_entry(path: Path) -> tuple[str, str | None, int]:
    """The name, metric and hours of the run that a file belongs to."""
    with reporting_damage(path):
        entry = orjson.loads(parse_footer(read_footer(path)[0]).metadata[RUN_KEY.encode()])
        return entry["name"], entry["metric"], entry["hours"]


class ExpiryRule(NamedTuple):
    """One retention: that of the series which match `selector` and none of `unless`. The default is all."""

    selector: Selector = ()
    unless: tuple[Selector, ...] = ()
    kept_ms: int = 0

    def marks(self, labels: LabelTable) -> NDArray[np.bool_]:
        marks = matching_rows(labels, self.selector)
        for selector in self.unless:
            marks = marks & ~matching_rows(labels, selector)
        return marks


class Expiry(NamedTuple):
    """In `hours`, the hourly rollups are all that counts of the rule's series.

    That is saved before any sample goes. `erased_hours` are those that the samples have since left.
    """

    rule: ExpiryRule
    hours: int
    erased_hours: int = 0


@dataclass(frozen=True)
class RollupListing:
    """No two runs of one width and metric share an hour."""

    runs: tuple[RollupRun, ...] = ()
    expiries: tuple[Expiry, ...] = ()

    @lazy
    def expired_hours(self) -> int:
        """Those in which some series have only rollups."""
        return mask_of(hour for expiry in self.expiries for hour in hours_in(expiry.hours))

    def expired_hours_of(self, labels: LabelTable) -> NDArray[np.uint32]:
        hours = np.zeros(labels.size, np.uint32)
        for expiry in self.expiries:
            hours[expiry.rule.marks(labels)] |= np.uint32(expiry.hours)
        return hours

    def erased_hours(self, rule: ExpiryRule) -> int:
        return sum(expiry.erased_hours for expiry in self.expiries if expiry.rule == rule)

    def of(self, width_ms: int, metric: str | None = None) -> list[RollupRun]:
        return self._by_kind.get((width_ms, metric), [])

    @lazy
    def _by_kind(self) -> dict[tuple[int, str | None], list[RollupRun]]:
        runs: dict[tuple[int, str | None], list[RollupRun]] = {}
        for run in self.runs:
            runs.setdefault((run.width_ms, run.metric), []).append(run)
        return runs

    def files(self) -> list[RollupFile]:
        return [file for run in self.runs for file in run.files]

    def irreplaceable_hours(self, run: RollupRun) -> int:
        """Those of its hours that the samples could not rebuild."""
        return run.hours & self.expired_hours if run.width_ms == HOUR_MS else 0

    @lazy
    def replaceable_names(self) -> frozenset[str]:
        """Of the files that the samples could rebuild."""
        runs = (run for run in self.runs if not self.irreplaceable_hours(run))
        return frozenset(file.name for run in runs for file in run.files)

    def span_lost_with(self, file: Part) -> tuple[int, int] | None:
        """The times of which a listed file may hold the only copy."""
        masks = (self.irreplaceable_hours(run) for run in self.runs if file in run.files)
        if not (hours := hours_in(sum(masks))):
            return None
        return (file.location.hour + hours[0]) * HOUR_MS, (file.location.hour + hours[-1] + 1) * HOUR_MS - 1

    def changed(self, added: Iterable[RollupRun] = (), removed: Collection[RollupRun] = ()) -> RollupListing:
        runs = [*(run for run in self.runs if run not in removed), *added]
        runs.sort(key=lambda run: (run.width_ms, run.metric or "", min(run.sources)))
        return replace(self, runs=tuple(runs))

    def without_files(self, lost: Collection[Part]) -> RollupListing:
        """What is left of their runs is stale, and so is only read where the samples have expired."""
        names = {file.name for file in lost}
        broken = [run for run in self.runs if any(file.name in names for file in run.files)]
        rests = [replace(run, files=tuple(f for f in run.files if f.name not in names)) for run in broken]
        return self.changed([run.made_stale() for run in rests if run.files], broken)

    def with_expiry(self, rule: ExpiryRule, hours: int, erased_hours: int = 0) -> RollupListing:
        before = next((expiry for expiry in self.expiries if expiry.rule == rule), Expiry(rule, 0))
        after = Expiry(rule, before.hours | hours, before.erased_hours | erased_hours)
        return replace(self, expiries=(*(expiry for expiry in self.expiries if expiry != before), after))

    def without_expired(self, hours: int) -> RollupListing:
        """Give up what only the rollups have of these hours."""
        hours &= self.expired_hours
        left = (Expiry(rule, own & ~hours, erased & ~hours) for rule, own, erased in self.expiries)
        runs = tuple(run.made_stale(hours) for run in self.runs)
        return RollupListing(runs, tuple(expiry for expiry in left if expiry.hours))
