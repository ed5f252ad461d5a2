"""What the views need to know of the files behind them, wherever those are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from promlake.common.units import date_of
from promlake.model.tables import Table
from promlake.storage.catalog.tombstones import Tombstone

# How the path of a file starts for DuckDB. A writer's name and the file's key follow.
REMOTE = "promlake://"

# Calls a method of a `Listing` by name, in this process or in the server.
Ask = Callable[..., Any]


@dataclass(slots=True)
class Partition:
    """The files of an hour, or of a day's series. No file repeats a row of its own.

    The `sealed` files share no row. For a row that the others repeat, they win, and then `unsealed` in order.
    """

    sealed: list[str]
    unsealed: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return self.sealed + self.unsealed

    @classmethod
    def of(cls, stored: list[str], may_repeat: bool, unsealed: list[str]) -> Partition:
        """Stored files that may repeat each other's rows are merged as unsealed ones are."""
        return cls([], stored + unsealed) if may_repeat and len(stored) > 1 else cls(stored, unsealed)


class WriterFiles(Protocol):
    """One writer's files. Days and hours count from 1970. Writers with one `group` are an HA pair."""

    group: str | None
    tombstones: Sequence[Tombstone]

    def hours(self, table: Table, wanted: range) -> dict[int, Partition]:
        """The partitions with files, in order."""

    def series(self, days: Iterable[int]) -> list[Partition]:
        """Call this after `hours`: a series is published before its samples."""

    def series_days(self, wanted: range) -> set[int]: ...

    @property
    def ask(self) -> Ask:
        """For the `size` of one of its files, whether it `opens`, and to `read` a range of it."""


class Snapshot(Protocol):
    """Everything acknowledged before it was made, for one query. Not thread-safe."""

    def writers(self) -> Sequence[WriterFiles]:
        """In the order in which they win a repeated sample."""

    def metadata(self) -> list[tuple[str, ...]]: ...

    def warnings(self) -> list[str]:
        """Why what was asked for so far may be incomplete."""

    def renew(self) -> bool:
        """Whether it is still current, and so can serve another query."""

    def close(self) -> None: ...


def date_folder(day: int) -> str:
    return f"date={date_of(day)}"


def hour_folder(hour: int) -> str:
    return f"{date_folder(hour // 24)}/hour={hour % 24:02d}"


def days_of(hours: range) -> range:
    return range(hours[0] // 24, hours[-1] // 24 + 1) if hours else range(0)
