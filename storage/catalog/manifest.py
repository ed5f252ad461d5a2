"""A day's manifest: the files that hold its series, rows and rollups."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from promlake.common import durable
from promlake.common.lazy import lazy
from promlake.model.tables import Table
from promlake.storage import spares
from promlake.storage.layout import Layout, PartLocation
from promlake.storage.parquet.parts import Part

from .rollup_listing import Expiry, ExpiryRule, RollupFile, RollupListing, RollupRun, digest_of, mask_of
from .tombstones import selector_entries, selectors_of

MANIFEST_KIND, MANIFEST_VERSION = "manifest", 1


class SeriesFile(NamedTuple):
    """A segment's public file. One found on disk after a crash has no `checksum`."""

    name: str
    series: int
    checksum: int | None


@dataclass(frozen=True)
class Manifest:
    """`parts` maps a table and hour to its parts, in the order in which they win a repeated key."""

    day: int
    series: tuple[SeriesFile, ...] = ()
    parts: Mapping[tuple[Table, int], tuple[Part, ...]] = field(default_factory=dict)
    rollups: RollupListing = field(default_factory=RollupListing)

    @property
    def is_empty(self) -> bool:
        return not (self.series or self.has_rows or self.rollups.runs)

    @property
    def has_rows(self) -> bool:
        """Rows that need their series: in parts, or in rollups that have outlived those."""
        return bool(self.parts or self.rollups.expired_hours)

    @property
    def file_count(self) -> int:
        return len(self.series) + sum(map(len, self.parts.values())) + len(self.rollups.files())

    def all_parts(self) -> list[Part]:
        return [part for parts in self.parts.values() for part in parts]

    def all_files(self) -> list[Part]:
        """The parts, and the files of rollups."""
        return [*self.all_parts(), *self.rollups.files()]

    def parts_of(self, table: Table, hour: int) -> tuple[Part, ...]:
        return self.parts.get((table, hour), ())

    def valid_rollups(self, width_ms: int, metric: str | None = None) -> list[tuple[RollupRun, int]]:
        """Each run, with the hours in which it stands for all that the parts hold, or once held."""
        runs = (run for run in self.rollups.of(width_ms, metric) if run.files)
        return [(run, hours) for run in runs if (hours := self.current_hours(run, self._sample_digests))]

    def current_hours(self, run: RollupRun, digests: Mapping[int, str]) -> int:
        """`digests` are those of the parts of each hour that has any."""
        alike = mask_of(hour for hour, source in run.sources.items() if digests.get(hour) == source)
        return alike | self.rollups.irreplaceable_hours(run) & ~mask_of(digests)

    @lazy
    def _sample_digests(self) -> dict[int, str]:
        listed = self.parts.items()
        return {hour % 24: digest_of(parts) for (table, hour), parts in listed if table is Table.SAMPLES}

    def with_rollups(self, rollups: RollupListing) -> Manifest:
        return replace(self, rollups=rollups)

    def changed(self, added: Iterable[Part] = (), removed: Iterable[Part] = ()) -> Manifest:
        gone = {part.name for part in removed}
        kept = [part for part in self.all_parts() if part.name not in gone]
        parts: dict[tuple[Table, int], list[Part]] = {}
        for part in sorted([*kept, *added], key=lambda part: (part.location, part.first_key)):
            parts.setdefault((part.location.table, part.location.hour), []).append(part)
        return replace(self, parts={partition: tuple(listed) for partition, listed in parts.items()})

    def with_series(self, added: Sequence[SeriesFile], removed: Sequence[str]) -> Manifest:
        gone = {*removed, *(file.name for file in added)}
        return replace(self, series=(*(file for file in self.series if file.name not in gone), *added))

    def to_body(self) -> dict[str, Any]:
        return {
            "series": [file._asdict() for file in self.series],
            "parts": [_part_entry(part) for part in self.all_parts()],
            "rollups": [_run_entry(run) for run in self.rollups.runs],
            "expiries": [_expiry_entry(expiry) for expiry in self.rollups.expiries],
        }

    def write(self, path: Path) -> None:
        """With a spare, since a manifest rebuilt from the folders could not tell what they have lost."""
        spares.write_both(path, durable.encode_document(MANIFEST_KIND, MANIFEST_VERSION, self.to_body()))

    @classmethod
    def read(cls, path: Path, day: int) -> Manifest:
        return cls.from_body(durable.read_document(path, MANIFEST_KIND, MANIFEST_VERSION), day)

    @classmethod
    def from_body(cls, body: Mapping[str, Any], day: int) -> Manifest:
        series = tuple(SeriesFile(**entry) for entry in body["series"])
        runs = tuple(_entry_run(day, entry) for entry in body.get("rollups", ()))
        rollups = RollupListing(runs, tuple(map(_entry_expiry, body.get("expiries", ()))))
        return cls(day, series, {}, rollups).changed(_entry_part(day, entry) for entry in body["parts"])


def path_of(layout: Layout, part: Part) -> Path:
    return _path_of(layout, part.location, part.width_ms if isinstance(part, RollupFile) else 0, part.name)


@functools.lru_cache(maxsize=256)
def _path_of(layout: Layout, location: PartLocation, width_ms: int, name: str) -> Path:
    """It is asked for each row group, and pathlib is slow."""
    return (layout.rollups(location.hour // 24, width_ms) if width_ms else layout.folder_of(location)) / name


def _part_entry(part: Part) -> dict[str, Any]:
    table, hour, sequence, level = part.location
    return {
        "table": table,
        "hour": hour % 24,
        "sequence": sequence,
        "level": level,
        "name": part.name,
        "rows": part.rows,
        "bytes": part.size_bytes,
        "ts": [part.min_ts_ms, part.max_ts_ms],
        "keys": [part.first_key, part.last_key],
        "footer_crc32": part.footer_checksum,
        "crc32": part.checksum,
    }


def _entry_part(day: int, entry: dict[str, Any]) -> Part:
    first, last = entry["keys"]
    return Part(
        PartLocation(Table(entry["table"]), day * 24 + entry["hour"], entry["sequence"], entry["level"]),
        entry["name"],
        entry["rows"],
        entry["bytes"],
        entry["ts"][0],
        entry["ts"][1],
        tuple(first),
        tuple(last),
        entry["footer_crc32"],
        entry["crc32"],
    )


def _run_entry(run: RollupRun) -> dict[str, Any]:
    return {
        "width_ms": run.width_ms,
        "metric": run.metric,
        "sources": list(run.sources.items()),
        "files": [_part_entry(file) for file in run.files],
        "written_ms": run.written_ms,
    }


def _entry_run(day: int, entry: dict[str, Any]) -> RollupRun:
    files = tuple(RollupFile.of_part(_entry_part(day, file), entry["width_ms"]) for file in entry["files"])
    return RollupRun(entry["width_ms"], entry["metric"], dict(entry["sources"]), files, entry["written_ms"])


def _expiry_entry(expiry: Expiry) -> dict[str, Any]:
    return {
        "selectors": selector_entries([expiry.rule.selector, *expiry.rule.unless]),
        "kept_ms": expiry.rule.kept_ms,
        "hours": expiry.hours,
        "erased_hours": expiry.erased_hours,
    }


def _entry_expiry(entry: dict[str, Any]) -> Expiry:
    selector, *unless = selectors_of(entry["selectors"])
    rule = ExpiryRule(selector, tuple(unless), entry["kept_ms"])
    return Expiry(rule, entry["hours"], entry["erased_hours"])
