"""A day's manifest: the files that hold its series and rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from promlake.common import durable
from promlake.model.tables import Table
from promlake.storage import spares
from promlake.storage.layout import PartLocation
from promlake.storage.parquet.parts import Part

from .manifest_outline import MANIFEST_KIND, MANIFEST_VERSION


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

    @property
    def is_empty(self) -> bool:
        return not self.series and not self.parts

    @property
    def file_count(self) -> int:
        return len(self.series) + sum(map(len, self.parts.values()))

    def all_parts(self) -> list[Part]:
        return [part for parts in self.parts.values() for part in parts]

    def parts_of(self, table: Table, hour: int) -> tuple[Part, ...]:
        return self.parts.get((table, hour), ())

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
        return cls(day, series).changed(_entry_part(day, entry) for entry in body["parts"])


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
