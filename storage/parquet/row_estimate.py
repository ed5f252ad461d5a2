"""How many rows some series have in some parts, for a small share of what reading them costs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from promlake.common.units import HOUR_MS
from promlake.model.keys import Keys

from .parts import Footer, Part, RowGroup

T = TypeVar("T")

_HOURS_PRICED = 6
# Series that live for part of the range would be missed by a few hours, or taken to fill it.
_UNEVEN_HOURS_PRICED = 1024
_UNEVEN_RATIO = 2
# Fewer series are cheap to read at worst, and cheaper than pricing every hour at best.
_UNEVEN_SERIES = 256
_GROUPS_COUNTED = 4


class _GroupShare(NamedTuple):
    """The keys from `first` to `end` fall into this row group."""

    part: Part
    footer: Footer
    group: int
    first: int
    end: int

    @property
    def mixes_metrics(self) -> bool:
        """Then its other series may have any number of rows, and the average says little."""
        footer, group = self.footer, self.group
        has_others = self.end - self.first < footer.series_counts[group]
        return has_others and footer.first_keys[group][0] != footer.last_keys[group][0]


class RowEstimate(NamedTuple):
    """`groups` gives the row groups that may hold the keys, and `decode` None for a damaged one."""

    keys: Keys
    start_ms: int
    end_ms: int
    groups: Callable[[Sequence[Part], Keys], Iterable[tuple[Part, Footer, int, int, int]]]
    decode: Callable[[Part, Footer, int], RowGroup | None]

    def rows_in(self, parts: Sequence[Part]) -> float:
        """From the footers of a few hours, corrected by a count in a few row groups."""
        by_hour: dict[int, list[Part]] = {}
        for part in parts:
            by_hour.setdefault(part.location.hour, []).append(part)
        shares = {hour: self._shares(by_hour[hour]) for hour in _spread(list(by_hour), _HOURS_PRICED)}
        if len(shares) == len(by_hour):
            return self._corrected(shares.values())

        end_ms = min(self.end_ms, max(part.max_ts_ms for part in by_hour[max(by_hour)]))

        def length_ms(hour: int) -> int:
            return min(end_ms + 1, (hour + 1) * HOUR_MS) - max(self.start_ms, hour * HOUR_MS)

        if len(self.keys) > _UNEVEN_SERIES:
            rates = [sum(map(self._guess, shares[hour])) / length_ms(hour) for hour in shares]
            if max(rates) >= _UNEVEN_RATIO * min(rates):
                hours = _spread(list(by_hour), _UNEVEN_HOURS_PRICED)
                shares = {hour: self._shares(by_hour[hour]) for hour in hours}
        return self._corrected(shares.values()) * sum(map(length_ms, by_hour)) / sum(map(length_ms, shares))

    def _shares(self, parts: Sequence[Part]) -> list[_GroupShare]:
        return [_GroupShare(*found) for found in self.groups(parts, self.keys)]

    def _corrected(self, hours: Iterable[Sequence[_GroupShare]]) -> float:
        shares = [share for hour in hours for share in hour]
        if len(shares) <= _GROUPS_COUNTED:
            return sum(map(self._count, shares))
        rows = sum(self._guess(share) for share in shares if not share.mixes_metrics)
        if mixed := [share for share in shares if share.mixes_metrics]:
            counted = _spread(mixed, _GROUPS_COUNTED)
            correction = sum(map(self._count, counted)) / sum(map(self._guess, counted))
            most = sum(share.footer.row_counts[share.group] for share in mixed)
            rows += min(correction * sum(map(self._guess, mixed)), most)
        return rows

    def _guess(self, share: _GroupShare) -> float:
        """As if rows were spread evenly over the group's series and the part's time."""
        part, footer, group, first, end = share
        of_series = min((end - first) / footer.series_counts[group], 1.0)
        return of_series * footer.row_counts[group] * self._overlap(part)

    def _count(self, share: _GroupShare) -> int:
        """The read needs this group too, and finds it in the cache."""
        decoded, ids = self.decode(*share[:3]), self.keys.ids[share.first : share.end]
        return 0 if decoded is None else decoded.pick(ids, ids, self.start_ms, self.end_ms)[1]

    def _overlap(self, part: Part) -> float:
        inside_ms = min(part.max_ts_ms, self.end_ms) - max(part.min_ts_ms, self.start_ms) + 1
        return inside_ms / (part.max_ts_ms - part.min_ts_ms + 1)


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most) or 1]
