"""Deletes. A tombstone hides rows until the files are rewritten, and until then refuses new ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promlake.common import durable
from promlake.storage import spares

if TYPE_CHECKING:
    from promlake.model.matchers import Selector

_KIND, _VERSION = "tombstones", 1


@dataclass(frozen=True)
class Tombstone:
    """Once `applied`, no file holds its rows. `name` tells apart two deletes that are alike.

    One that `is_unswept` was applied in the bucket, but not yet to the rows that only this disk has.
    """

    selectors: Sequence[Selector]
    start_ms: int
    end_ms: int
    applied: bool = False
    name: str = ""
    is_unswept: bool = False

    def as_issued(self) -> Tombstone:
        return Tombstone(tuple(self.selectors), self.start_ms, self.end_ms, name=self.name)

    def overlaps(self, start_ms: int, end_ms: int) -> bool:
        return self.start_ms <= end_ms and start_ms <= self.end_ms


def read_tombstones(path: Path, *, pending_only: bool = False) -> tuple[Tombstone, ...]:
    entries = spares.read_either(path, _KIND, _VERSION)
    return tombstones_of([entry for entry in entries if not (pending_only and entry["applied"])])


def write_tombstones(path: Path, tombstones: Sequence[Tombstone]) -> None:
    spares.write_both(path, durable.encode_document(_KIND, _VERSION, tombstone_entries(tombstones)))


def tombstones_of(entries: Sequence[dict[str, Any]]) -> tuple[Tombstone, ...]:
    fields: list[dict[str, Any]] = [e | {"selectors": tuple(selectors_of(e["selectors"]))} for e in entries]
    return tuple(Tombstone(**entry) for entry in fields)


def tombstone_entries(tombstones: Sequence[Tombstone]) -> list[dict[str, Any]]:
    return [
        vars(tombstone) | {"selectors": selector_entries(tombstone.selectors)} for tombstone in tombstones
    ]


def selectors_of(entries: Sequence[Sequence[Sequence[str]]]) -> list[Selector]:
    from promlake.model.matchers import Matcher, MatchOp  # Slow to import, and SQL seldom needs it.

    return [tuple(Matcher(name, MatchOp(op), value) for name, op, value in selector) for selector in entries]


def selector_entries(selectors: Sequence[Selector]) -> list[list[tuple[str, str, str]]]:
    return [[(matcher.name, matcher.op, matcher.value) for matcher in selector] for selector in selectors]
