"""The series that selectors matched in several segments, each listed once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.model.keys import Keys, group_fingerprints, unite
from promlake.model.labels import LabelTable
from promlake.storage.index.segment import Segment

Match = tuple[Segment, NDArray[np.int64]]
_NO_KEYS = Keys.none()


class MatchedSeries:
    """Distinct keys, collected from the segments of one day after another."""

    def __init__(self, *, one_id_a_day: bool = True) -> None:
        self._one_id_a_day = one_id_a_day
        self.keys = _NO_KEYS
        self._sources: list[Match] = []
        # Each key's position among the rows of `_sources`, end to end.
        self._origins = np.empty(0, np.int64)

    def add(self, matches: Sequence[Match]) -> None:
        if len(matches) == 1 and not self._sources:
            self._sources, (segment, rows) = [*matches], matches[0]
            self.keys, self._origins = segment.keys(rows), np.arange(len(rows))
            return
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
        if len(self._sources) == 1 and len(origins) == len(self._sources[0][1]):
            return self._sources[0][0].labels(self._sources[0][1])
        whole = LabelTable.concatenate([segment.labels(rows) for segment, rows in self._sources])
        return whole.view(origins)
