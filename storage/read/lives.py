"""When each selected series has rows. Where pods come and go, most live for a small part of a long range."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import I64, U32, Int, MutI64, kernel
from promlake.common.lazy import lazy
from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.rows import first_at_least
from promlake.storage.head.head import HeadView
from promlake.storage.index.hours import ALL_HOURS

from .matched_series import Match


@dataclass(frozen=True)
class Lives:
    """Within the selected range, no series has rows before its first hour or after its last."""

    first_hours: NDArray[np.int64]
    last_hours: NDArray[np.int64]

    @classmethod
    def within(cls, count: int, start_ms: int = MIN_TIME_MS, end_ms: int = MAX_TIME_MS) -> Lives:
        return cls(np.full(count, start_ms // HOUR_MS), np.full(count, end_ms // HOUR_MS))

    @classmethod
    def of_keys(cls, ids: NDArray[np.int64], matches: Iterable[Match], heads: Sequence[HeadView]) -> Lives:
        """Any series of a day may have rows in the hours of it that a head holds."""
        lives, order = cls.within(len(ids), MAX_TIME_MS, MIN_TIME_MS), np.argsort(ids, kind="stable")
        ids = ids[order]
        for segment, rows in matches:
            hours = segment.hours_of(rows)
            for head in heads:
                hours = hours | np.uint32(head.hours_in(segment.day))
            found_ids = segment.ids_of(rows)
            _extend(found_ids, hours, segment.day * 24, ids, order, lives.first_hours, lives.last_hours)
        return lives

    @classmethod
    def of_series(cls, count: int, shares: Iterable[tuple[Lives, NDArray[np.int64]]]) -> Lives:
        """From the lives of keys, each with the number of its series, or -1."""
        lives = cls.within(count + 1, MAX_TIME_MS, MIN_TIME_MS)
        for share, series in shares:
            np.minimum.at(lives.first_hours, series, share.first_hours)
            np.maximum.at(lives.last_hours, series, share.last_hours)
        return lives.take(slice(count))

    def take(self, rows: slice) -> Lives:
        return Lives(self.first_hours[rows], self.last_hours[rows])

    def rows_between(self, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        return np.flatnonzero(
            (self.first_hours <= end_ms // HOUR_MS) & (self.last_hours >= start_ms // HOUR_MS)
        )

    def series_hours(self, start_ms: int, end_ms: int) -> int:
        """How many series are alive, summed over the hours that the range touches."""
        total = 0
        for sign, (hours, sums) in zip((1, -1), self._births_and_deaths, strict=True):
            for side, hour in ((1, end_ms // HOUR_MS + 1), (-1, start_ms // HOUR_MS)):
                earlier = int(hours.searchsorted(hour))
                total += sign * side * (earlier * hour - int(sums[earlier]))
        return total

    def mean_alive(self, start_ms: int, end_ms: int) -> float:
        """How many series there are at once, between the first birth and the last death."""
        first = max(int(self.first_hours.min()), start_ms // HOUR_MS)
        last = min(int(self.last_hours.max()), end_ms // HOUR_MS)
        return self.series_hours(start_ms, end_ms) / max(last - first + 1, 1)

    @lazy
    def _births_and_deaths(self) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Each sorted, with its running sums."""
        has_rows = self.first_hours <= self.last_hours
        both = np.sort(self.first_hours[has_rows]), np.sort(self.last_hours[has_rows] + 1)
        return [(hours, np.append(0, hours.cumsum())) for hours in both]


@kernel
def _extend(
    found_ids: I64, hours: U32, day_hour: int, ids: I64, series: I64, firsts: MutI64, lasts: MutI64
) -> None:
    """`ids` rise, and `found_ids` mostly do."""
    at: Int = 0
    for i in range(len(found_ids)):
        if at == len(ids) or ids[at] != found_ids[i]:
            at = first_at_least(ids, np.int64(0), len(ids), found_ids[i])
        if at < len(ids) and ids[at] == found_ids[i]:
            if hours[i] & ALL_HOURS:
                first, last = 0, 23
                while not hours[i] >> first & 1:
                    first += 1
                while not hours[i] >> last & 1:
                    last -= 1
                firsts[series[at]] = min(firsts[series[at]], day_hour + first)
                lasts[series[at]] = max(lasts[series[at]], day_hour + last)
            at += 1
