"""The series that selectors matched in several segments, each listed once, and a cached form of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.cache import Cache
from promlake.model.keys import Keys, group_fingerprints, unite
from promlake.model.labels import FEW_NAMES, METRIC_NAME, LabelColumn, LabelTable
from promlake.storage.index.segment import Segment

# A key, and its rows in the cache's key, in the sources, in the origins and in the series.
_KEY_BYTES = 52
_ENTRY_BYTES, _SOURCE_BYTES = 2000, 400


Match = tuple[Segment, NDArray[np.int64]]


class MatchedSeries:
    """Distinct keys, collected from the segments of one day after another."""

    def __init__(self, *, one_id_a_day: bool = True) -> None:
        self._one_id_a_day = one_id_a_day
        self.keys = Keys.none()
        self._sources: list[Match] = []
        # Each key's position among the rows of `_sources`, end to end.
        self._origins = np.empty(0, np.int64)

    def add(self, matches: Sequence[Match]) -> None:
        earlier = [self.keys] if len(self.keys) else []
        count = len(self.keys)
        self.keys, targets = unite([*earlier, *(segment.keys(rows) for segment, rows in matches)])
        origins = np.full(len(self.keys), -1, np.int64)
        if earlier:
            origins[targets.pop(0)] = self._origins
        for (segment, rows), positions in zip(matches, targets, strict=True):
            if not (fresh := origins[positions] < 0).all():
                rows, positions = rows[fresh], positions[fresh]
            if len(rows):
                origins[positions] = np.arange(count, count + len(rows))
                count += len(rows)
                self._sources.append((segment, rows))
        self._origins = origins

    def series(self) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        """Each key's series and each series' first key; None if no series has had two ids."""
        if len({segment.day if self._one_id_a_day else segment.name for segment, _ in self._sources}) <= 1:
            return None
        groups, firsts = group_fingerprints(self.fingerprints())
        return None if len(firsts) == len(groups) else (groups, firsts)

    def fingerprints(self) -> NDArray[np.uint64]:
        found = [segment.fingerprints_of(rows) for segment, rows in self._sources]
        return np.concatenate([*found, np.empty((0, 2), np.uint64)])[self._origins]

    def labels(self, positions: NDArray[np.int64] | slice) -> LabelTable:
        origins = self._origins[positions]
        whole = LabelTable.concatenate([segment.labels(rows) for segment, rows in self._sources])
        return whole.view(origins)


@dataclass(slots=True)
class CachedMatch:
    """It refers to no segment, so that the index alone decides which stay in memory."""

    keys: Keys
    sources: list[tuple[str, NDArray[np.int64]]]
    origins: NDArray[np.int64]
    series: tuple[NDArray[np.int64], NDArray[np.int64]] | None
    names: Sequence[str]
    size_bytes: int
    # Replaced whole, since other requests may be reading it.
    columns: dict[str, LabelColumn] = field(default_factory=dict)


class CachedMatchedSeries(MatchedSeries):
    """Segments never change, so the same rows of the same segments need no other check."""

    def __init__(self, matches: Sequence[Match], cache: Cache[CachedMatch], *, one_id_a_day: bool) -> None:
        super().__init__(one_id_a_day=one_id_a_day)
        self._cache = cache
        self._key = (one_id_a_day, *((segment.name, rows.tobytes()) for segment, rows in matches))
        self._entry: CachedMatch = cache.get(self._key) or self._remember(matches)
        segments = {segment.name: segment for segment, _ in matches}
        self._sources = [(segments[name], rows) for name, rows in self._entry.sources]
        self.keys, self._origins = self._entry.keys, self._entry.origins

    def series(self) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        return self._entry.series

    def labels(self, positions: NDArray[np.int64] | slice) -> LabelTable:
        if len(self._entry.names) > FEW_NAMES:
            return super().labels(positions)
        size = len(self._origins[positions])
        return LabelTable(size, self._entry.names, lambda name: self._column(name).take(positions))

    def _remember(self, matches: Sequence[Match]) -> CachedMatch:
        self.add(matches)
        keys = Keys(self.keys.metrics.detached(), self.keys.ids)
        entry = CachedMatch(
            keys,
            [(segment.name, rows) for segment, rows in self._sources],
            self._origins,
            super().series(),
            sorted({name for segment, rows in self._sources for name in segment.names_used(rows)}),
            _ENTRY_BYTES + sum(_SOURCE_BYTES + _KEY_BYTES * len(rows) for _, rows in matches),
        )
        self._keep(entry, METRIC_NAME, keys.metrics)
        return entry

    def _column(self, name: str) -> LabelColumn:
        column = self._entry.columns.get(name)
        if column is None:
            parts = [segment.column(name, rows) for segment, rows in self._sources]
            with work.holding(3 * sum(part.used_bytes() for part in parts)):
                column = LabelColumn.concatenate(parts).take(self._origins).detached()
            self._keep(self._entry, name, column)
        return column

    def _keep(self, entry: CachedMatch, name: str, column: LabelColumn) -> None:
        column.codes.flags.writeable = False
        columns = entry.columns = {**entry.columns, name: column}
        self._cache.put(self._key, entry, entry.size_bytes + sum(c.size_bytes for c in columns.values()))
