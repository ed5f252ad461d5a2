"""What a writer publishes about itself and about each day, and what it remembers of that on its own disk."""

import base64
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from promlake.common import durable
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS, date_of, day_of
from promlake.storage.catalog.manifest import MANIFEST_KIND, MANIFEST_VERSION, Manifest
from promlake.storage.catalog.tombstones import Tombstone, tombstone_entries, tombstones_of
from promlake.storage.layout import Layout

from . import keys
from .gaps import Absence, Gap

# Readers pass over the keys of a writer's document that they do not know, so adding one needs no version.
_VERSION = 1
_ATTACHMENT_VERSION = 2
_UNLISTED_KEY = "loose"
_MOVING_FIELDS = ("horizon_ms", "newest_ts_ms", "next_id")
# Samples up to this late need no announcement.
IN_FLIGHT_MS = 2 * MINUTE_MS
# How long a writer leaves its document alone while only the times and `next_id` move on. A bucket with
# versioning keeps every rewrite.
REFRESH_MS = 5 * MINUTE_MS
# A new index is checked in pieces of this size, so that a query need only fetch those that it uses.
INDEX_CHUNK_BYTES = 8 * 1024


@dataclass(frozen=True)
class WriterDocument:
    """Rewriting it is the commit point of every change that a writer makes to the bucket.

    `session` is new at each start, and `place` stays the same while the data directory does.
    `unlisted` are objects that may exist although no manifest lists them. Rows that the bucket lacks are in
    `open_hours`, or from `horizon_ms` on, and on the disk `disk_id`.
    `commits` counts changes to `manifests`. `contender` is the session of a server that wants the name, and
    waits to see whether this one is alive to remove it.
    """

    writer_id: str
    slot: int
    group: str | None = None
    url: str = ""
    session: str = ""
    place: str = ""
    is_running: bool = True
    written_ms: int = 0
    next_id: int = 0
    newest_ts_ms: int = MIN_TIME_MS
    open_hours: tuple[int, ...] = ()
    manifests: Mapping[int, str] = field(default_factory=dict)
    tombstones: tuple[Tombstone, ...] = ()
    unlisted: tuple[str, ...] = ()
    horizon_ms: int = MIN_TIME_MS
    disk_id: str = ""
    first_write_ms: int = MAX_TIME_MS
    gaps: tuple[Gap, ...] = ()
    absences: tuple[Absence, ...] = ()
    commits: int = 0
    retention: Mapping[str, Any] | None = None
    contender: str = ""
    rollup_demand: Mapping[str, list[int]] = field(default_factory=dict)

    @property
    def has_had_writes(self) -> bool:
        return self.first_write_ms < MAX_TIME_MS or self.newest_ts_ms > MIN_TIME_MS

    def has_news_since(self, earlier: Self) -> bool:
        """Whether it differs in more than what moves on by itself, such as `horizon_ms`."""
        moving: dict[str, Any] = {name: getattr(earlier, name) for name in _MOVING_FIELDS}
        return replace(self, **moving) != earlier or self.horizon_ms < earlier.horizon_ms

    def to_body(self) -> dict[str, Any]:
        body = vars(self).copy()
        body[_UNLISTED_KEY] = body.pop("unlisted")
        return body | {
            "manifests": _by_date(self.manifests),
            "tombstones": tombstone_entries(self.tombstones),
            "gaps": [list(gap) for gap in self.gaps],
            "absences": [list(absence) for absence in self.absences],
        }

    @classmethod
    def from_body(cls, body: Mapping[str, Any]) -> Self:
        known = {name: body[name] for name in cls.__dataclass_fields__ if name in body}
        if "horizon_ms" not in body:  # Documents of format 1 lack it.
            newest_ms = body["newest_ts_ms"] if body["newest_ts_ms"] > MIN_TIME_MS else MAX_TIME_MS
            known["horizon_ms"] = min(newest_ms, body["written_ms"]) - IN_FLIGHT_MS
        known.update(
            open_hours=tuple(body["open_hours"]),
            manifests=_by_day(body["manifests"]),
            tombstones=tombstones_of(body["tombstones"]),
            unlisted=tuple(body[_UNLISTED_KEY]),
            gaps=tuple(Gap(*gap) for gap in body.get("gaps", ())),
            absences=tuple(Absence(*absence) for absence in body.get("absences", ())),
        )
        return cls(**known)

    def encode(self) -> bytes:
        return durable.encode_document("writer", _VERSION, self.to_body())

    @classmethod
    def decode(cls, content: bytes, origin: str) -> Self:
        return cls.from_body(durable.decode_document(content, origin, "writer", _VERSION))


class PublishedIndex(NamedTuple):
    """What goes with a series file. `hours` is the whole of its `.hours` file."""

    series_bytes: int
    index_bytes: int
    chunk_checksums: list[int]
    hours: bytes
    chunk_bytes: int = 32 * 1024  # For a manifest that does not say.


@dataclass(frozen=True)
class PublishedDay:
    """A writer's sealed files of one day, exactly. Stored, it also reads as a plain manifest."""

    manifest: Manifest
    indexes: Mapping[str, PublishedIndex] = field(default_factory=dict)

    def object_keys(self, writer_id: str) -> set[str]:
        day = self.manifest.day
        return {
            *map(keys.part_key, self.manifest.all_files()),
            *(keys.series_key(day, name) for name in self.indexes),
            *(keys.index_key(writer_id, day, name) for name in self.indexes),
        }

    def encode(self) -> bytes:
        indexes = {
            name: index._asdict() | {"hours": base64.b64encode(index.hours).decode()}
            for name, index in self.indexes.items()
        }
        body = self.manifest.to_body() | {"indexes": indexes}
        return durable.encode_document(MANIFEST_KIND, MANIFEST_VERSION, body)

    @classmethod
    def decode(cls, content: bytes, origin: object, day: int) -> Self:
        body = durable.decode_document(content, origin, MANIFEST_KIND, MANIFEST_VERSION)
        indexes = {
            name: PublishedIndex(**entry | {"hours": base64.b64decode(entry["hours"])})
            for name, entry in body["indexes"].items()
        }
        return cls(Manifest.from_body(body, day), indexes)

    @classmethod
    def read(cls, layout: Layout, day: int) -> Self:
        """The data directory's copy, which is empty if the day was never published."""
        try:
            return cls.decode(layout.published(day).read_bytes(), layout.published(day), day)
        except FileNotFoundError:
            return cls(Manifest(day))


@dataclass(frozen=True)
class Attachment:
    """Ties a data directory to a bucket. `manifests` names those that `published/` has copies of.

    `options` say where the bucket is, and hold no secret. `joined_inode` is that of `state/` when the
    directory had last caught up with the bucket, so a copy of it has another.
    """

    url: str
    bucket_id: str
    writer_id: str
    slot: int
    disk_id: str
    manifests: Mapping[int, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    joined_inode: int | None = None
    commits: int = 0

    def write(self, layout: Layout) -> None:
        body = asdict(self) | {"manifests": _by_date(self.manifests)}
        durable.write_document(layout.attachment, "attachment", _ATTACHMENT_VERSION, body)

    @classmethod
    def read(cls, layout: Layout) -> Self | None:
        try:
            body = durable.read_document(layout.attachment, "attachment", _ATTACHMENT_VERSION)
        except FileNotFoundError:
            return None
        return cls(**body | {"manifests": _by_day(body["manifests"])})


def _by_date(names: Mapping[int, str]) -> dict[str, str]:
    return {date_of(day): name for day, name in sorted(names.items())}


def _by_day(names: Mapping[str, str]) -> dict[int, str]:
    return {day_of(date): name for date, name in names.items()}
