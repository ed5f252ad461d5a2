"""What selectors matched lately, since a dashboard's panels, its refreshes and rules all ask again.

A segment's labels never change, so its matching rows cannot go stale. Which of them have samples in a range
is worked out each time.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promlake.common.cache import Cache
from promlake.model.keys import Keys
from promlake.model.matchers import Selector
from promlake.storage.index.carried_segment import CarriedSegment
from promlake.storage.index.segment import Segment

from .shared_dictionaries import Match

RowsBySegment = Mapping[weakref.ref[Segment], NDArray[np.int64]]

_ENTRY_BYTES, _MATCHER_BYTES, _SEGMENT_BYTES = 2000, 200, 200
# A row as matched and as selected, its key, its origin and its fingerprint.
_ROW_BYTES = 8 + 8 + 12 + 8 + 16
# A few keys are also listed as Python objects.
_LISTED_KEYS, _LISTED_KEY_BYTES = 512, 100
_LARGEST_SHARE = 1 / 16
# Longer ranges are not asked for again as soon, and reading them takes far longer than matching.
_MOST_DAYS = 2


@dataclass(slots=True)
class United:
    """What `MatchedSeries` made of these `rows`. Their `fingerprints` are filled in when first needed."""

    rows: Sequence[tuple[weakref.ref[Segment], NDArray[np.int64]]]
    keys: Keys
    origins: NDArray[np.int64]
    fingerprints: NDArray[np.uint64] | None = None

    def is_of(self, matches: Sequence[Match]) -> bool:
        if len(matches) != len(self.rows):
            return False
        for (segment, rows), (own_segment, own) in zip(matches, self.rows, strict=True):
            if segment is not own_segment() or (rows is not own and rows.tobytes() != own.tobytes()):
                return False
        return True


@dataclass(slots=True)
class KnownMatches:
    """Any thread may replace `united`. It keeps no segment alive."""

    rows: RowsBySegment
    united: United | None = None


class Recall:
    """One reader's access to what is known of some selectors."""

    def __init__(
        self, cache: Cache[KnownMatches], selectors: Sequence[Selector], days: Sequence[int]
    ) -> None:
        self._cache, self._selectors = cache, selectors
        # Not the matchers themselves, which hold compiled patterns.
        self._texts = [(each.name, each.op, each.value, n) for n, one in enumerate(selectors) for each in one]
        self._key: Hashable = (len(selectors), *days, *self._texts) if len(days) <= _MOST_DAYS else None
        self.known = cache.get(self._key)
        self._new: dict[weakref.ref[Segment], NDArray[np.int64]] = {}

    def match(self, segment: Segment) -> NDArray[np.int64]:
        rows = self.known.rows.get(weakref.ref(segment)) if self.known else None
        if rows is None:
            rows = segment.match(self._selectors)
            if self._key is not None and not isinstance(segment, CarriedSegment):  # That one grows.
                self._new[weakref.ref(segment)] = rows
        return rows

    def keep(self) -> None:
        """Add what `match` has found."""
        if not self._new:
            return
        earlier = self.known or KnownMatches({})
        rows = {segment: own for segment, own in earlier.rows.items() if segment() is not None} | self._new
        count = sum(map(len, rows.values()))
        size_bytes = _ENTRY_BYTES + _SEGMENT_BYTES * len(rows) + _ROW_BYTES * count
        size_bytes += _LISTED_KEY_BYTES * min(count, _LISTED_KEYS)
        size_bytes += sum(_MATCHER_BYTES + 4 * (len(name) + len(value)) for name, _, value, _ in self._texts)
        self.known, self._new = None, {}
        if size_bytes <= _LARGEST_SHARE * self._cache.budget_bytes:
            is_within = earlier.united and all(segment in rows for segment, _ in earlier.united.rows)
            self.known = KnownMatches(rows, earlier.united if is_within else None)
            self._cache.put(self._key, self.known, size_bytes)
