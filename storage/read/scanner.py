"""One reader's view of the stored rows: the heads as they were when it opened, and the files."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from promlake.common.cache import Cache
from promlake.common.errors import DamagedFileError, RetryLaterError, open_files_remedy
from promlake.common.prefetch import read_ahead
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.keys import Keys
from promlake.model.rows import Piece, assemble, detach
from promlake.model.tables import Table
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.head.generation import GenerationView
from promlake.storage.head.head import HeadView
from promlake.storage.parquet.parts import Footer, Part, PartFile, RowGroup
from promlake.storage.parquet.row_estimate import RowEstimate

from .caches import ReadCaches

VALUE_TABLES = (Table.SAMPLES, Table.HISTOGRAMS)

_HEAD_SERIES_PRICED = 128
# Past this many, sparse pieces are copied, since each would keep its whole row group in memory.
_PIECES_KEPT_WHOLE = 32
# A day's rows are gathered and cached from at least so many parts, for at most so many series and rows.
_GATHERED_PARTS, _GATHERED_SERIES, _GATHERED_ROWS = 6, 2048, 256 * 1024
_Result = TypeVar("_Result")
_Loaded = TypeVar("_Loaded", Footer, RowGroup)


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
        self._failures = 0
        self._manifests: dict[int, Manifest] = {}
        self._parts: dict[tuple[Table, int, int], list[Part]] = {}
        self._runs_of_parts: dict[tuple[Table, int, int], list[list[Part]]] = {}

    def manifest(self, day: int) -> Manifest:
        return self._manifests.get(day) or self._manifests.setdefault(day, self.catalog.manifest(day))

    def days(self, start_ms: int, end_ms: int) -> list[int]:
        first, last = start_ms // DAY_MS, end_ms // DAY_MS
        if last - first <= 1:
            return list(range(first, last + 1))
        known = self.catalog.days.union(self._manifests, *(view.new_series for view in self.generations))
        return sorted(day for day in known if first <= day <= last)

    def has_series(self, day: int) -> bool:
        return day in self.catalog.days or any(day in view.new_series for view in self.generations)

    def heads(self, table: Table, start_ms: int, end_ms: int) -> list[HeadView]:
        heads = (view.heads.get(table) for view in self.generations)
        return [head for head in heads if head is not None and head.might_contain(start_ms, end_ms)]

    def parts(self, table: Table, start_ms: int, end_ms: int) -> list[Part]:
        """By hour, and within an hour in the order in which they win a repeated key."""
        parts = self._parts.get((table, start_ms, end_ms))
        if parts is None:
            first_hour, last_hour = start_ms // HOUR_MS, end_ms // HOUR_MS
            parts = self._parts[table, start_ms, end_ms] = [
                part
                for day in self.days(start_ms, end_ms)
                for (held, hour), of_hour in self.manifest(day).parts.items()
                if held is table and first_hour <= hour <= last_hour
                for part in of_hour
                if first_hour < hour < last_hour or part.might_contain(start_ms, end_ms)
            ]
        return parts

    def pieces(
        self, table: Table, keys: Keys, targets: NDArray[np.int64], start_ms: int, end_ms: int
    ) -> list[Piece]:
        """The rows of these keys, from the earliest written to the latest."""
        pieces: list[Piece] = []
        for parts in self._runs(table, start_ms, end_ms):
            is_long_history = len(parts) >= _GATHERED_PARTS and parts[0].location.is_sealed
            if is_long_history and len(keys) <= _GATHERED_SERIES:
                pieces.append(self._gathered(parts, keys)._replace(targets=targets).between(start_ms, end_ms))
            else:
                self._pick(parts, keys, targets, start_ms, end_ms, pieces)
        for head in self.heads(table, start_ms, end_ms):
            self.checkpoint()
            pieces.append(head.read(keys.ids, targets, start_ms, end_ms))
        return pieces

    def might_hold(self, table: Table, keys: Keys, start_ms: int, end_ms: int) -> bool:
        for head in self.heads(table, start_ms, end_ms):
            for day in {hour // 24 for hour in head.hours}:
                if head.activity(keys.ids, day, -1, first_only=True).any():
                    return True
        return any(self._groups(self.parts(table, start_ms, end_ms), keys))

    def estimate_rows(self, table: Table, keys: Keys, start_ms: int, end_ms: int) -> float:
        def decode(part: Part, footer: Footer, group: int) -> RowGroup | None:
            self.checkpoint()
            return self.caches.row_groups.get((part.name, group)) or self._row_group(part, footer, group)

        estimate = RowEstimate(keys, start_ms, end_ms, self._groups, decode)
        rows = estimate.rows_in(self.parts(table, start_ms, end_ms))
        ids = np.ascontiguousarray(keys.ids[:: len(keys) // _HEAD_SERIES_PRICED | 1])
        for head in self.heads(table, start_ms, end_ms):
            rows += len(head.read(ids, ids, start_ms, end_ms).ts_ms) * len(keys) / len(ids)
        return rows

    def _runs(self, table: Table, start_ms: int, end_ms: int) -> list[list[Part]]:
        """The parts, cut where the day changes or sealed ones meet recent ones."""
        key = (table, start_ms, end_ms)
        if key not in self._runs_of_parts:
            grouped = itertools.groupby(self.parts(*key), _sealed_day)
            self._runs_of_parts[key] = [list(parts) for _, parts in grouped]
        return self._runs_of_parts[key]

    def _pick(
        self,
        parts: Sequence[Part],
        keys: Keys,
        targets: NDArray[np.int64],
        start_ms: int,
        end_ms: int,
        pieces: list[Piece],
    ) -> None:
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

    def _gathered(self, parts: Sequence[Part], keys: Keys) -> Piece:
        """A few series' rows in many parts, cached as one.

        A month of one node would otherwise visit 720 row groups, and be mostly other nodes in the cache.
        """
        cache_key = (keys.ids.tobytes(), *(part.name for part in parts))
        piece = self.caches.series_days.get(cache_key)
        if piece is None:
            pieces: list[Piece] = []
            positions, failures = np.arange(len(keys)), self._failures
            self._pick(parts, keys, positions, MIN_TIME_MS, MAX_TIME_MS, pieces)
            rows = assemble(pieces, len(keys))[0]
            piece = rows.piece(0, len(keys), positions)
            is_small = len(rows.ts_ms) <= _GATHERED_ROWS and rows.payload is None
            if is_small and failures == self._failures:
                self.caches.series_days.put(cache_key, piece, 16 * len(rows.ts_ms) + 32 * len(keys) + 4096)
        return piece

    def _groups(self, parts: Sequence[Part], keys: Keys) -> Iterator[tuple[Part, Footer, int, int, int]]:
        if not parts:
            return
        first_key, last_key = keys.span
        for part, footer in read_ahead(
            (part for part in parts if part.first_key <= last_key and first_key <= part.last_key),
            lambda part: self.caches.footers.get(part.name),
            self._footer,
            self.catalog.fetchers,
            self.checkpoint,
        ):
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
                self._failures += 1
                return None  # It is now in the damage log, from which the reader takes its warnings.
            except OSError as error:
                remedy = open_files_remedy(error) or "Check the server's disk"
                raise RetryLaterError(f"Cannot read {part.name}: {error.strerror}. {remedy}.") from error
            cache.put(key, loaded, loaded.size_bytes)
            return loaded


def _sealed_day(part: Part) -> tuple[int, bool]:
    return part.location.hour // 24, part.location.is_sealed
