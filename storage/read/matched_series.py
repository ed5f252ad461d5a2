"""The series that selectors matched in several segments, each listed once."""

import functools
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common.cache import Cache
from promlake.model.fingerprint import fingerprints_of
from promlake.model.keys import Keys, group_fingerprints, merge_distinct, unite
from promlake.model.labels import LabelRows, LabelTable
from promlake.model.strong_fingerprint import are_strong, strong_fingerprints_of, with_twins_joined
from promlake.storage.index.segment import Segment

from .known_matches import KnownMatches, United
from .shared_dictionaries import LEAST_ROWS, Match, SharedDictionary, shared_column

_NO_KEYS = Keys.none()


class MatchedSeries:
    """Distinct keys, collected from the segments of one day after another."""

    def __init__(self, dictionaries: Cache[SharedDictionary], *, one_id_a_day: bool = True) -> None:
        self._dictionaries = dictionaries
        self._one_id_a_day = one_id_a_day
        self.keys = _NO_KEYS
        self._sources: list[Match] = []
        # Each key's position among the rows of `_sources`, end to end.
        self._origins = np.empty(0, np.int64)
        self._united: United | None = None

    def add_all(self, matches: Sequence[Match], known: KnownMatches) -> None:
        """In place of `add`. The same rows are united only once."""
        if (united := known.united) is not None and united.is_of(matches):
            self._sources, self.keys, self._origins = [*matches], united.keys, united.origins
            self._united = united
            return
        self.add(matches)
        rows = [(weakref.ref(segment), own) for segment, own in matches]
        is_counted = all(segment in known.rows for segment, _ in rows)
        has_repeats = len(self.keys) < sum(len(own) for _, own in rows)
        if is_counted and not has_repeats and len(self.keys.metric_runs[0]) == 1:
            keys = Keys(self.keys.metrics.detached(), self.keys.ids)
            known.united = self._united = United(rows, keys, self._origins)

    def add(self, matches: Sequence[Match]) -> None:
        if len(matches) == 1 and not self._sources:
            self._sources, (segment, rows) = [*matches], matches[0]
            self.keys, self._origins = segment.keys(rows), np.arange(len(rows))
            return
        found = [segment.keys(rows) for segment, rows in matches]
        if not self._sources and (merged := merge_distinct(found)) is not None:
            self._sources, (self.keys, self._origins) = [*matches], merged
            return
        earlier = [self.keys] if len(self.keys) else []
        count = len(self.keys)
        self.keys, targets = unite([*earlier, *found])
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
        places = {segment.day if self._one_id_a_day else segment.name for segment, _ in self._sources}
        if len(places) <= 1 and not self._may_have_twins:
            return None
        groups, firsts = group_fingerprints(self.joined_fingerprints())
        return None if len(firsts) == len(groups) else (groups, firsts)

    def fingerprints(self) -> NDArray[np.uint64]:
        if self._united is not None and self._united.fingerprints is not None:
            return self._united.fingerprints
        found = [segment.fingerprints_of(rows) for segment, rows in self._sources]
        fingerprints = np.concatenate([*found, np.empty((0, 2), np.uint64)]).take(self._origins, axis=0)
        if self._united is not None:
            fingerprints.flags.writeable = False
            self._united.fingerprints = fingerprints
        return fingerprints

    def joined_fingerprints(self) -> NDArray[np.uint64]:
        """The same for all keys with the same labels."""
        fingerprints = self.fingerprints()
        if not self._may_have_twins:
            return fingerprints
        return with_twins_joined(fingerprints, lambda keys: self.labels(keys).to_rows())

    @property
    def _may_have_twins(self) -> bool:
        return any(segment.has_strong_fingerprints for segment, _ in self._sources)

    def labels(self, positions: NDArray[np.int64] | slice) -> LabelTable:
        origins = self._origins[positions]
        if len(self._sources) == 1 and len(origins) == len(self._sources[0][1]):
            return self._sources[0][0].labels(self._sources[0][1])
        tables = [segment.labels(rows) for segment, rows in self._sources]
        if len(origins) < LEAST_ROWS:
            return LabelTable.concatenate(tables).view(origins)
        shared = functools.partial(shared_column, self._dictionaries, tuple(self._sources))
        return LabelTable.concatenate(tables, shared).view(origins)


def ids_of_series(
    segments: Sequence[Segment], fingerprints: NDArray[np.uint64], labels: LabelRows
) -> NDArray[np.int64]:
    """A row of the series' ids in a day's segments, and one of their twins' ids. -1 is none."""
    ids, is_strong = np.full((2, len(fingerprints)), -1, np.int64), are_strong(fingerprints)
    for segment in segments:
        segment.look_up(fingerprints, ids[0])
    if is_strong.any():
        plain = fingerprints_of(labels)
        for segment in segments:
            rows = segment.rows_of(plain)
            if len(found := np.flatnonzero(is_strong & (rows >= 0))):
                stored = segment.record_of(rows[found])
                is_twin = strong_fingerprints_of(stored.labels)[:, 0] == fingerprints[found, 0]
                ids[1, found[is_twin]] = stored.ids[is_twin]
    elif mixed := [segment for segment in segments if segment.has_strong_fingerprints]:
        strong = strong_fingerprints_of(labels)
        for segment in mixed:
            segment.look_up(strong, ids[1])
    return ids
