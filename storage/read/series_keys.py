"""The keys of numbered series. A series that was away over a midnight has several."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges
from promlake.common.lazy import lazy
from promlake.model.keys import Keys


@dataclass(eq=False)
class SeriesKeys:
    """`series` has each key's number, or -1 if it is not selected. With None, key `i` is series `i`."""

    keys: Keys
    series: NDArray[np.int64] | None

    def of(self, rows: NDArray[np.int64]) -> tuple[Keys, NDArray[np.int64]]:
        """The keys of some rising series, and the position in `rows` of each one's."""
        if self.series is None:
            return self.keys if len(rows) == len(self.keys) else self.keys.take(rows), np.arange(len(rows))
        order, in_order = self._by_series
        firsts = in_order.searchsorted(rows)
        positions = np.sort(order[expand_ranges(firsts, in_order.searchsorted(rows, "right") - firsts)])
        return self.keys.take(positions), rows.searchsorted(self.series[positions])

    def lowest_ids(self, count: int) -> NDArray[np.int64]:
        """Of each of so many series. One that has no key here gets a number above every id."""
        if self.series is None:
            return self.keys.ids
        ids = np.full(count + 1, np.iinfo(np.int64).max)
        np.minimum.at(ids, self.series, self.keys.ids)
        return ids[:count]

    @lazy
    def has_repeats(self) -> bool:
        return self.series is not None and bool((np.bincount(self.series + 1)[1:] > 1).any())

    @lazy
    def _by_series(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        assert self.series is not None
        order = np.argsort(self.series, kind="stable")
        return order, self.series[order]
