"""The keys and labels of series from several segments, kept for the next request that matches the same."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.cache import Cache
from promlake.model.keys import Keys
from promlake.model.labels import FEW_NAMES, METRIC_NAME, LabelColumn, LabelTable

from .selection import Match, MatchedSeries

# A key, and its rows in the cache's key, in the sources, in the origins and in the series.
_KEY_BYTES = 52
_ENTRY_BYTES, _SOURCE_BYTES = 2000, 400


@dataclass(slots=True)
class _Entry:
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

    def __init__(self, matches: Sequence[Match], cache: Cache[Any], *, one_id_a_day: bool) -> None:
        super().__init__(one_id_a_day=one_id_a_day)
        self._cache = cache
        self._key = (one_id_a_day, *((segment.name, rows.tobytes()) for segment, rows in matches))
        self._entry: _Entry = cache.get(self._key) or self._remember(matches)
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

    def _remember(self, matches: Sequence[Match]) -> _Entry:
        self.add(matches)
        keys = Keys(self.keys.metrics.detached(), self.keys.ids)
        entry = _Entry(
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

    def _keep(self, entry: _Entry, name: str, column: LabelColumn) -> None:
        column.codes.flags.writeable = False
        columns = entry.columns = {**entry.columns, name: column}
        self._cache.put(self._key, entry, entry.size_bytes + sum(c.size_bytes for c in columns.values()))
