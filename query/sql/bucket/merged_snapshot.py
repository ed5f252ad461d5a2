"""A query's view of a bucket and all its writers, as a `MergedListing` describes them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from promlake.model.tables import Table
from promlake.query.sql.files.snapshot import Ask, Partition, WriterFiles
from promlake.storage.catalog.tombstones import Tombstone


class MergedSnapshot:
    """A query that names no view asks nothing of the bucket."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def writers(self) -> Sequence[WriterFiles]:
        return [_RemoteWriterFiles(self._ask, *described) for described in self._ask("writers")]

    def metadata(self) -> list[tuple[str, ...]]:
        return self._ask("metadata")

    def warnings(self) -> list[str]:
        return self._ask("warnings")

    def renew(self) -> bool:
        return False

    def close(self) -> None:
        """Whoever made the listing closes it."""


class _Matcher(NamedTuple):
    """All that SQL needs of one. A confined process cannot import the real one."""

    name: str
    op: str
    value: str


def _tombstone_of(entry: dict[str, Any]) -> Tombstone:
    selectors: Any = [[_Matcher(*matcher) for matcher in selector] for selector in entry["selectors"]]
    return Tombstone(selectors, entry["start_ms"], entry["end_ms"])


class _RemoteWriterFiles:
    def __init__(self, ask: Ask, name: str, group: str | None, tombstones: list) -> None:
        self.ask = ask
        self._name = name
        self.group = group
        self.tombstones: Sequence[Tombstone] = list(map(_tombstone_of, tombstones))

    def hours(self, table: Table, wanted: range) -> dict[int, Partition]:
        found = self.ask("hours", self._name, table, wanted.start, wanted.stop) if wanted else []
        return {hour: Partition(sealed, unsealed) for hour, sealed, unsealed in found}

    def series(self, days: Iterable[int]) -> list[Partition]:
        return [Partition(*self.ask("series", self._name, day)) for day in sorted(set(days), reverse=True)]

    def series_days(self, wanted: range) -> set[int]:
        return set(self.ask("series_days", self._name, wanted.start, wanted.stop))
