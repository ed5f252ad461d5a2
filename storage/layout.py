"""Where things are in a data directory, and who may open it."""

import fcntl
import os
import re
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from promlake.common import durable
from promlake.common.errors import DataDirectoryError
from promlake.common.units import HOUR_MS, MINUTE_MS, date_of, day_of
from promlake.model.tables import Table

from .receipts import RECEIPTS
from .spares import SPARE

FORMAT_VERSION = 2
SERIES = "series"
# By the width of their buckets. Only the hourly ones are public.
ROLLUP_FOLDERS = {HOUR_MS: "rollups", 5 * MINUTE_MS: "rollups-5m"}
WIDTH_NAMES = {HOUR_MS: "1h", 5 * MINUTE_MS: "5m"}
# A segment of the series index is three files with one name and these suffixes.
PARQUET, INDEX, HOURS = ".parquet", ".index", ".hours"

_LATE_PREFIX = "late-"
_RECENT_NAME = re.compile(rf"({'|'.join(Table)})-([01][0-9]|2[0-3])-([0-9]+)-([0-9]+)-[0-9a-f]+\.parquet")


class PartLocation(NamedTuple):
    """Where a Parquet file of rows belongs. For a repeated key, the lower `sequence` wins.

    Sealed files have sequence 0. `level` counts the merges behind a recent file. A sealed one has level 0,
    or 1 if it is *late*: it holds rows that the hour's main files lack, wherever their keys fall.
    """

    table: Table
    hour: int
    sequence: int = 0
    level: int = 0

    @property
    def is_sealed(self) -> bool:
        return self.sequence == 0

    @property
    def is_late(self) -> bool:
        return self.is_sealed and self.level > 0

    @classmethod
    def of_sealed(cls, table: Table, hour: int, name: str) -> "PartLocation":
        return cls(table, hour, level=int(name.startswith(_LATE_PREFIX)))

    @classmethod
    def of_recent(cls, day: int, name: str) -> "PartLocation | None":
        match = _RECENT_NAME.fullmatch(name)
        return cls(Table(match[1]), day * 24 + int(match[2]), int(match[3]), int(match[4])) if match else None

    def new_name(self) -> str:
        prefix = "" if self.is_sealed else f"{self.table}-{self.hour % 24:02d}-{self.sequence}-{self.level}-"
        return (_LATE_PREFIX if self.is_late else prefix) + durable.unique_name() + PARQUET


class Layout:
    """Days and hours are counted from 1970-01-01 UTC."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.marker = root / "promlake.json"
        self.lock = root / "lock"
        self.backup_id = root / "backup_id"
        self.log = root / "log"
        self.staging = root / "staging"
        self.quarantine = root / "quarantine"
        self.snapshots = root / "snapshots"
        self.cache = root / "cache"
        self.hot = root / "hot"
        self.state = root / "state"
        self.counters = self.state / "store.json"
        self.metadata = self.state / "metadata.json"
        self.retention = self.state / "retention.json"
        self.tombstones = self.state / "tombstones.json"
        self.kept_twice = (self.counters, self.metadata, self.retention, self.tombstones)
        self.rollup_demand = self.state / "rollup_demand.json"
        self.ha_claims = self.state / "ha_claims"
        # Exists if the directory keeps its history in a bucket, and says in which.
        self.attachment = self.state / "lake.json"

    def published(self, day: int) -> Path:
        return self.root / "published" / f"{date_of(day)}.json"

    def manifest(self, day: int) -> Path:
        return self.root / "manifests" / f"{date_of(day)}.json"

    def index(self, day: int) -> Path:
        return self.root / "index" / date_of(day)

    def recent(self, day: int) -> Path:
        return self.root / "recent" / date_of(day)

    def public_day(self, table: str, day: int) -> Path:
        return self.root / table / f"date={date_of(day)}"

    def series(self, day: int) -> Path:
        return self.public_day(SERIES, day)

    def segment_file(self, day: int, name: str, suffix: str) -> Path:
        return (self.series(day) if suffix == PARQUET else self.index(day)) / (name + suffix)

    def sealed(self, table: Table, hour: int) -> Path:
        return self.public_day(table, hour // 24) / f"hour={hour % 24:02d}"

    def rollups(self, day: int, width_ms: int) -> Path:
        return self.public_day(ROLLUP_FOLDERS[width_ms], day)

    def folder_of(self, location: PartLocation) -> Path:
        table, hour = location.table, location.hour
        return self.sealed(table, hour) if location.is_sealed else self.recent(hour // 24)

    def day_folders(self, day: int) -> list[Path]:
        """Series come last, as they must when these are removed in order."""
        tables = [self.public_day(table, day) for table in (*Table, *ROLLUP_FOLDERS.values())]
        return [self.recent(day), *tables, self.index(day), self.series(day)]

    def days_in(self, *folders: str) -> set[int]:
        names = (name for folder in folders for name in durable.list_names(self.root / folder))
        return {day for name in names if (day := day_named(name)) is not None}

    def stored_days(self) -> set[int]:
        return self.days_in("manifests", "published", "recent", SERIES, *Table)

    def stored_format(self) -> int:
        try:
            return int(orjson.loads(self.marker.read_bytes())["format"])
        except FileNotFoundError:
            return FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise DataDirectoryError(
                f"{self.marker} is damaged, so the data's format is unknown. Restore it from a backup; "
                f'for data written by this release it holds {{"format": {FORMAT_VERSION}}}.'
            ) from None

    def mark_format(self) -> None:
        """From here on older releases refuse the directory. Its files need no change."""
        if not self.marker.exists() or self.stored_format() < FORMAT_VERSION:
            durable.write_file(self.marker, [b'{"format": %d}\n' % FORMAT_VERSION])

    def mark_restoring(self, backup: str) -> None:
        durable.write_file(self.marker, [orjson.dumps({"restoring": backup})])

    def unfinished_restore(self) -> str | None:
        """The name of its backup."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return str(orjson.loads(self.marker.read_bytes())["restoring"])
        return None

    def require_readable(self) -> None:
        if backup := self.unfinished_restore():
            raise DataDirectoryError(
                f"{self.root} holds only a part of the backup {backup}. Run `promlake restore` again."
            )
        if self.marker.exists():
            durable.require_known_version(f"The data in {self.root}", self.stored_format(), FORMAT_VERSION)
        elif not self.root.is_dir():
            raise DataDirectoryError(f"There is no data directory at {self.root}. Check --data-dir.")
        elif not self.stored_days() and self._foreign_names():
            raise DataDirectoryError(f"{self.root} is not a promlake data directory. Check --data-dir.")

    def claim(self) -> int:
        """Create the directory if need be, and lock it until the returned descriptor is closed."""
        try:
            durable.make_folder(self.root)
            if self.marker.exists():
                self.require_readable()
            elif durable.list_names(self.staging) and not self.stored_days():
                # Recovery empties that folder, which here would destroy someone else's files.
                raise DataDirectoryError(
                    f"{self.root} is not a promlake data directory, and already has a folder named "
                    f"{self.staging.name}. Give --data-dir an empty folder."
                )
            descriptor = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise DataDirectoryError(
                f"Cannot use {self.root} as the data directory: {error.strerror}. "
                "Give --data-dir a folder that this user can write to."
            ) from error
        try:
            self._lock(descriptor)
            # A full disk must not stop a start. The catalog tries again before it stages any file.
            with suppress(OSError) if self.marker.exists() else nullcontext():
                self.mark_format()
            durable.make_folder(self.staging)
            durable.make_folder(self.log)
            durable.make_folder(self.root / RECEIPTS)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = os.pread(descriptor, 20, 0).decode(errors="replace").strip() or "unknown"
            raise DataDirectoryError(
                f"The data directory {self.root} is in use by another promlake process (pid {owner}). "
                "Stop that one, or give this one its own --data-dir."
            ) from None
        with suppress(OSError):  # The pid is a courtesy, and a full disk must not stop a start.
            os.pwrite(descriptor, b"%-19d\n" % os.getpid(), 0)

    def _foreign_names(self) -> set[str]:
        names = {name for name in durable.list_names(self.root) if not name.startswith(".")}
        return names - {"lock", "lost+found", "promlake.json.tmp", "log", "staging", "state", RECEIPTS, SPARE}


def day_named(name: str) -> int | None:
    """The day in a name that starts with a date, or with `date=` and a date."""
    try:
        return day_of(name.removeprefix("date=")[:10])
    except ValueError:
        return None
