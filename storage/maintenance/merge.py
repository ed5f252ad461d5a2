"""Merges parts of one hour into new ones, a row group at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.model.keys import Key, Keys, unite
from promlake.model.rows import Assembled, Repeats, assemble, erase
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.layout import PartLocation
from promlake.storage.parquet.part_writer import PartWriter
from promlake.storage.parquet.parts import Footer, Part, read_keyed, runs_of
from promlake.storage.write.collisions import CollisionReporter

from .late_rows import might_hold, without_stored


class Erasure(NamedTuple):
    """The rows of these series in a time range."""

    keys: Keys
    start_ms: int
    end_ms: int

    def might_touch(self, part: Part) -> bool:
        return might_hold(part, self.keys) and part.might_contain(self.start_ms, self.end_ms)

    def marks(self, keys: Keys) -> NDArray[np.bool_]:
        near = self.keys.ids[self.keys.count_before(keys[0]) : self.keys.count_through(keys[-1])]
        return np.isin(keys.ids, near)


class MergeResult(NamedTuple):
    parts: list[Part]
    repeats: int
    erased: int


def merge_parts(
    catalog: Catalog,
    parts: Sequence[Part],
    location: PartLocation,
    staged: Path,
    erasures: Sequence[Erasure],
    checkpoint: Callable[[], None],
    collisions: CollisionReporter,
    beside: Sequence[Part] = (),
) -> MergeResult:
    """For a repeated key, the earlier of `parts` wins. Rows that the parts `beside` have are left out."""
    writer = PartWriter(location, staged, catalog.hot_copies)
    repeats = erased = 0
    try:
        for keys, rows, block_repeats in merged_blocks(catalog, parts, checkpoint):
            collisions.in_merge(location.table, keys, block_repeats)
            kept = _without_erased(keys, rows, erasures)
            new = without_stored(catalog, beside, keys, kept, checkpoint, collisions)
            erased += len(rows.ts_ms) - len(kept.ts_ms)
            repeats += block_repeats.rows + len(kept.ts_ms) - len(new.ts_ms)
            writer.add(keys, new)
        return MergeResult(writer.finish(), repeats, erased)
    finally:
        writer.abandon()


def merged_blocks(
    catalog: Catalog, parts: Sequence[Part], checkpoint: Callable[[], None]
) -> Iterator[tuple[Keys, Assembled, Repeats]]:
    """The rows of an hour's parts in key order, a few whole series at a time."""
    cursors = [_Cursor(catalog, run) for run in runs_of(parts)]
    while cursors := [cursor for cursor in cursors if cursor.fill()]:
        checkpoint()
        # No series spans row groups, so every row up to this key is now in memory.
        frontier = min(cursor.last_key for cursor in cursors)
        taken = [block for cursor in cursors if (block := cursor.take_through(frontier)) is not None]
        keys, targets = unite([block_keys for block_keys, _, _ in taken])
        pieces = [
            rows.piece(first, first + len(block_keys), block_targets)
            for (block_keys, rows, first), block_targets in zip(taken, targets, strict=True)
        ]
        yield keys, *assemble(pieces, len(keys))


def _without_erased(keys: Keys, rows: Assembled, erasures: Sequence[Erasure]) -> Assembled:
    for erasure in erasures:
        if (marks := erasure.marks(keys)).any():
            rows = erase(rows, marks, erasure.start_ms, erasure.end_ms)
    return rows


class _Cursor:
    """Holds one row group of a run."""

    def __init__(self, catalog: Catalog, run: Sequence[Part]) -> None:
        self._groups = _row_groups(catalog, run)
        self._keys = Keys.none()
        self._position = 0

    def fill(self) -> bool:
        if self._position == len(self._keys):
            if (group := next(self._groups, None)) is None:
                return False
            (self._keys, self._rows), self.last_key = group
            self._position = 0
        return True

    def take_through(self, key: Key) -> tuple[Keys, Assembled, int] | None:
        first = self._position
        end = self._position = len(self._keys) if key == self.last_key else self._keys.count_through(key)
        return (self._keys.take(slice(first, end)), self._rows, first) if first < end else None


def _row_groups(catalog: Catalog, run: Sequence[Part]) -> Iterator[tuple[tuple[Keys, Assembled], Key]]:
    """The keys and rows of each, and its last key."""
    for part in run:
        footer = catalog.read_part(part, functools.partial(Footer.read, part))
        for group in range(len(footer.row_counts)):
            read = functools.partial(read_keyed, part, footer=footer, group=group)
            yield catalog.read_part(part, read), footer.last_keys[group]
