"""One reader's view of the stored rows: the heads as they were when it opened, and the files."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.cache import Cache
from promlake.common.errors import DamagedFileError, RetryLaterError, open_files_remedy
from promlake.common.prefetch import read_ahead
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.keys import Keys
from promlake.model.rows import ROW_BYTES, Assembled, Piece, assemble, detach, few_rows, in_time_order
from promlake.model.tables import Table
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.head.generation import GenerationView
from promlake.storage.head.head import HeadView
from promlake.storage.hot.copies import HotCopy, is_hot
from promlake.storage.hot.reading import read_copies
from promlake.storage.parquet.parts import Footer, Part, PartFile, RowGroup
from promlake.storage.parquet.row_estimate import RowEstimate
from promlake.storage.rollups.reading import RollupGroup

from .caches import ReadCaches
from .found_rows import FoundRows, GroupsAtHand

VALUE_TABLES = (Table.SAMPLES, Table.HISTOGRAMS)

# Past this many, sparse pieces are copied, since each would keep its whole row group in memory.
_PIECES_KEPT_WHOLE = 32
_PLACES_SEARCHED = 64
_NO_GROUPS = GroupsAtHand((), ())
_NAME_OF, _HOUR_OF = operator.attrgetter("name"), operator.attrgetter("hour_ms")
_Result = TypeVar("_Result")
_Loaded = TypeVar("_Loaded", Footer, RowGroup, RollupGroup)
# A row group, and the first and end position of the keys that fall into it.
_Place = tuple[Part, Footer, int, int, int]


class ListedFiles(Protocol):
    """A data directory's catalog, or a writer's in a bucket. `fetchers` read ahead where reads are slow."""

    days: frozenset[int]
    fetchers: Executor | None

    def manifest(self, day: int) -> Manifest: ...

    def read_part(self, part: Part, read: Callable[[PartFile], _Result]) -> _Result: ...


@dataclass(eq=False)
class Scanner:
    """A manifest is read when first needed, so it may repeat rows of the heads, but never lacks any."""

    catalog: ListedFiles
    caches: ReadCaches
    generations: Sequence[GenerationView]
    checkpoint: Callable[[], None]

    def __post_init__(self) -> None:
        self._manifests: dict[int, Manifest] = {}
        self._parts: dict[tuple[Table, int, int], list[Part]] = {}
        self._kept_rows = 0

    def manifest(self, day: int) -> Manifest:
        return self._manifests.get(day) or self._manifests.setdefault(day, self.catalog.manifest(day))

    def days(self, start_ms: int, end_ms: int) -> Sequence[int]:
        first, last = start_ms // DAY_MS, end_ms // DAY_MS
        if last - first <= 1:
            return range(first, last + 1)
        known = self.catalog.days.union(self._manifests, *(view.new_series for view in self.generations))
        return sorted(day for day in known if first <= day <= last)

    def has_series(self, day: int) -> bool:
        return day in self.catalog.days or any(day in view.new_series for view in self.generations)

    def heads(self, table: Table, start_ms: int, end_ms: int) -> list[HeadView]:
        found = []
        for view in self.generations:
            if (head := view.heads.get(table)) is not None and head.might_contain(start_ms, end_ms):
                found.append(head)
        return found

    def parts(self, table: Table, start_ms: int, end_ms: int) -> list[Part]:
        """By hour, and within an hour in the order in which they win a repeated key."""
        parts = self._parts.get((table, start_ms, end_ms))
        if parts is None:
            first_hour, last_hour = start_ms // HOUR_MS, end_ms // HOUR_MS
            parts = []
            for day in self.days(start_ms, end_ms):
                listed = self.manifest(day).parts
                for hour in range(max(first_hour, 24 * day), min(last_hour + 1, 24 * day + 24)):
                    for part in listed.get((table, hour), ()):
                        if part.min_ts_ms <= end_ms and start_ms <= part.max_ts_ms:
                            parts.append(part)
            self._parts[table, start_ms, end_ms] = parts
        return parts

    def pieces(
        self,
        table: Table,
        keys: Keys,
        targets: NDArray[np.int64],
        start_ms: int,
        end_ms: int,
        are_few: bool = False,
    ) -> list[Piece]:
        """The rows of these keys, from the earliest written to the latest. `are_few` is for samples."""
        pieces: list[Piece] = []
        parts, copied = self.parts(table, start_ms, end_ms), list[Assembled]()
        if are_few and len(keys):
            parts, copied = _read_last_copied(parts, keys, (start_ms, end_ms))
        for (_, _, _, first, end), decoded in read_ahead(
            self._groups(parts, keys),
            lambda found: self.caches.row_groups.get((found[0].name, found[2])),
            lambda found: self._row_group(*found[:3]),
            self.catalog.fetchers,
            self.checkpoint,
        ):
            if decoded is not None:
                piece, count = decoded.pick(keys.ids[first:end], targets[first:end], start_ms, end_ms)
                if count:
                    is_sparse = len(pieces) >= _PIECES_KEPT_WHOLE and 2 * count < len(decoded.ts_ms)
                    pieces.append(detach(piece) if is_sparse else piece)
        pieces += [rows.piece(0, len(keys), targets) for rows in copied]
        for head in self.heads(table, start_ms, end_ms):
            self.checkpoint()
            pieces.append(head.read(keys.ids, targets, start_ms, end_ms))
        return pieces

    def find_rows(self, keys: Keys, start_ms: int, end_ms: int) -> Assembled | None:
        """The samples of a few keys, if finding them costs little more than estimating their number."""
        span_ms = start_ms, end_ms
        older, copies = _with_last_copied(self.parts(Table.SAMPLES, *span_ms), keys)
        if (at_hand := self._groups_at_hand(older, keys)) is None:
            lacking = (part for part in older if part.hot_copy is None and is_hot(part.location.hour))
            self.caches.parts_to_copy.extend(lacking)
            return None
        heads = self.heads(Table.SAMPLES, *span_ms)
        if len(heads) == 1 and not (at_hand.groups or copies):
            rows = heads[0].rows_of(keys.ids, *span_ms)
            return in_time_order(rows)[0] if len(rows.ts_ms) <= few_rows() else None
        latest = _piece_of_heads(heads, keys.ids, span_ms)
        if copies:
            copied = read_copies(copies, keys.span[0][0], keys.ids, span_ms, latest)
            if copied is None or not at_hand.groups:
                return copied
            latest = copied.piece(0, len(keys), np.arange(len(keys)))
        if (found := FoundRows(at_hand, keys.ids, span_ms, latest)).count > few_rows():
            return None
        with work.holding(ROW_BYTES * found.count):
            return found.copy()

    def samples_in_memory(self, keys: Keys, start_ms: int, end_ms: int) -> Assembled | None:
        """Of any number of keys. None if a file would have to be read."""
        self.checkpoint()
        span_ms = start_ms, end_ms
        if (
            at_hand := self._groups_at_hand(_holding(self.parts(Table.SAMPLES, *span_ms), keys), keys)
        ) is None:
            return None
        latest = _piece_of_heads(self.heads(Table.SAMPLES, *span_ms), keys.ids, span_ms)
        return FoundRows(at_hand, keys.ids, span_ms, latest).copy()

    def may_keep(self, rows: Assembled) -> bool:
        """Whether rows that were found for a price may wait for their read. If so, they are reserved."""
        if self._kept_rows + len(rows.ts_ms) > few_rows():
            return False
        self._kept_rows += len(rows.ts_ms)
        work.reserve(ROW_BYTES * len(rows.ts_ms))
        return True

    def _groups_at_hand(self, parts: Sequence[Part], keys: Keys) -> GroupsAtHand | None:
        """The row groups that hold the keys, if they are few and the cache has them all."""
        if not parts or len(parts) > _PLACES_SEARCHED:
            return None if parts else _NO_GROUPS
        names, shares = [], []
        for part, footer in zip(parts, self.caches.footers.get_all(map(_NAME_OF, parts)), strict=True):
            if footer is None:
                return None
            for group, first, end in footer.groups_holding(keys):
                names.append((part.name, group))
                shares.append((first, end))
        if len(names) > _PLACES_SEARCHED:
            return None
        groups = [group for group in self.caches.row_groups.get_all(names) if group is not None]
        return GroupsAtHand(groups, shares) if len(groups) == len(names) else None

    def has_any(self, table: Table, start_ms: int, end_ms: int) -> bool:
        """Of any series."""
        return bool(self.heads(table, start_ms, end_ms) or self.parts(table, start_ms, end_ms))

    def might_hold(self, table: Table, keys: Keys, start_ms: int, end_ms: int) -> bool:
        for head in self.heads(table, start_ms, end_ms):
            for day in {hour // 24 for hour in head.hours}:
                if head.activity(keys.ids, day, -1, first_only=True).any():
                    return True
        if not (parts := self.parts(table, start_ms, end_ms)):
            return False
        places = self._groups(parts, keys)
        if table is not Table.HISTOGRAMS:
            return any(places)
        # Or every metric whose name sorts between those of two histograms would have to do without rollups.
        found = self.rollup_groups(places, ())
        return any(group is None or group.holds(keys.ids[at[3] : at[4]]).any() for at, group in found)

    def estimate_rows(self, table: Table, keys: Keys, start_ms: int, end_ms: int) -> float:
        def decode(part: Part, footer: Footer, group: int) -> RowGroup | None:
            self.checkpoint()
            return self.caches.row_groups.get((part.name, group)) or self._row_group(part, footer, group)

        parts = self.parts(table, start_ms, end_ms)
        rows = RowEstimate(keys, start_ms, end_ms, self._groups, decode).rows_in(parts) if parts else 0.0
        for head in self.heads(table, start_ms, end_ms):
            rows += head.estimate_rows(keys.ids, start_ms, end_ms)
        return rows

    def footers(self, parts: Sequence[Part], keys: Keys) -> Iterator[tuple[Part, Footer | None]]:
        """Of the parts that may hold some of the keys. A damaged one has None."""
        return read_ahead(
            _holding(parts, keys),
            lambda part: self.caches.footers.get(part.name),
            self._footer,
            self.catalog.fetchers,
            self.checkpoint,
        )

    def rollup_groups(
        self, places: Iterable[_Place], names: tuple[str, ...]
    ) -> Iterator[tuple[_Place, RollupGroup | None]]:
        """With only the named columns, so without any it can read any part. A damaged one is None."""
        cache = self.caches.rollup_groups

        def load(place: _Place) -> RollupGroup | None:
            file, footer, group, _, _ = place
            key = (file.name, group, names)
            return self._load(
                cache, key, file, lambda path: RollupGroup.read(file, path, footer, group, names)
            )

        return read_ahead(
            places,
            lambda place: cache.get((place[0].name, place[2], names)),
            load,
            self.catalog.fetchers,
            self.checkpoint,
        )

    def _groups(self, parts: Sequence[Part], keys: Keys) -> Iterator[_Place]:
        for part, footer in self.footers(parts, keys) if parts else ():
            if footer is not None:
                for group, first, end in footer.groups_holding(keys):
                    yield part, footer, group, first, end

    def _footer(self, part: Part) -> Footer | None:
        return self._load(self.caches.footers, part.name, part, lambda path: Footer.read(part, path))

    def _row_group(self, part: Part, footer: Footer, group: int) -> RowGroup | None:
        key = (part.name, group)
        return self._load(
            self.caches.row_groups, key, part, lambda path: RowGroup.read(part, path, footer, group)
        )

    def _load(
        self, cache: Cache[_Loaded], key: Hashable, part: Part, read: Callable[[PartFile], _Loaded]
    ) -> _Loaded | None:
        with cache.loading(key) as shared:
            if shared is not None:
                return shared
            try:
                loaded = self.catalog.read_part(part, read)
            except DamagedFileError:
                return None  # It is now in the damage log, from which the reader takes its warnings.
            except OSError as error:
                remedy = open_files_remedy(error) or "Check the server's disk"
                raise RetryLaterError(f"Cannot read {part.name}: {error.strerror}. {remedy}.") from error
            cache.put(key, loaded, loaded.size_bytes)
            return loaded


def _piece_of_heads(
    heads: Sequence[HeadView], ids: NDArray[np.int64], span_ms: tuple[int, int]
) -> Piece | None:
    targets = np.arange(len(ids))
    pieces = [head.read(ids, targets, *span_ms) for head in heads]
    if len(pieces) > 1:
        return assemble(pieces, len(ids))[0].piece(0, len(ids), targets)
    return pieces[0] if pieces else None


def _holding(parts: Sequence[Part], keys: Keys) -> list[Part]:
    first_key, last_key = keys.span
    return [part for part in parts if part.first_key <= last_key and first_key <= part.last_key]


def _with_last_copied(parts: Sequence[Part], keys: Keys) -> tuple[list[Part], list[HotCopy]]:
    """The parts that may hold the keys, but for the last ones with hot copies, and then those copies."""
    (first_key, last_key), held, copies = keys.span, _holding(parts, keys), []
    while first_key[0] == last_key[0] and held and (copy := held[-1].hot_copy) and copy.file:
        copies.append(copy)
        held.pop()
    return held, copies[::-1]


def _read_last_copied(
    parts: Sequence[Part], keys: Keys, span_ms: tuple[int, int]
) -> tuple[list[Part], list[Assembled]]:
    """The parts that are left to decode, and the rows of the later ones. Copies give only so many at once."""
    (older, copies), found = _with_last_copied(parts, keys), list[Assembled]()
    for hour_ms, of_hour in itertools.groupby(reversed(copies), _HOUR_OF):
        work.checkpoint()
        if (rows := read_copies([*of_hour][::-1], keys[0][0], keys.ids, span_ms, None)) is None:
            return [part for part in parts if part.location.hour * HOUR_MS <= hour_ms], found
        found.insert(0, rows)
    return older, found
