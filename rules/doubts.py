"""Which of a rule's results may be wrong, because samples that feed them are missing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows

from .influence import NO_LINK, NODE_LABELS, Link


class LinkedSeries:
    """Label sets, and for any link a hash of the labels that it keeps."""

    def __init__(self, labels: LabelRows) -> None:
        self.labels = labels
        self._hashes: dict[Link, NDArray[np.uint64]] = {}

    def hashes(self, link: Link) -> NDArray[np.uint64]:
        if link not in self._hashes:
            rows = self.labels
            is_kept = self._is_named(link.names) != link.is_all_but
            offsets = offsets_of(is_kept.astype(np.int64))[rows.offsets]
            kept = LabelRows(offsets, rows.pairs[is_kept], rows.names, rows.values)
            self._hashes[link] = fingerprints_of(kept)[:, 0]
        return self._hashes[link]

    def keep_their_node(self, link: Link) -> NDArray[np.bool_]:
        """Whether what the link keeps of each set is enough to say which machine it is from."""
        is_node = self._is_named(frozenset(filter(link.keeps, NODE_LABELS)))
        return np.diff(offsets_of(is_node.astype(np.int64))[self.labels.offsets]) > 0

    def _is_named(self, names: frozenset[str]) -> NDArray[np.bool_]:
        column = self.labels.names.dictionary_encode()
        is_named = np.array([name in names for name in column.dictionary.to_pylist()], np.bool_)
        return is_named[column.indices.to_numpy()][self.labels.pairs]


@dataclass(frozen=True, slots=True)
class Doubt:
    """It falls on the results that the first `count` of `series` feed, and on all if there are no `series`.

    While a writer is unreachable it is not known which series are missing. The doubt `is_blind`, `series`
    are those that are present, and it spares only the results of their nodes.

    Two doubts are equal as long as nothing that was missing has arrived.
    """

    cause: Hashable
    link: Link = NO_LINK
    is_blind: bool = False
    series: LinkedSeries | None = field(default=None, compare=False)
    count: int | None = field(default=None, compare=False)

    def through(self, link: Link) -> Doubt:
        return replace(self, link=self.link & link)

    def falls_on(self, results: LinkedSeries) -> NDArray[np.bool_]:
        if self.series is None or self.link == NO_LINK:
            return np.ones(len(results.labels), np.bool_)
        is_fed = np.isin(results.hashes(self.link), self.series.hashes(self.link)[: self.count])
        return ~(is_fed & results.keep_their_node(self.link)) if self.is_blind else is_fed


Doubts = frozenset[Doubt]
NO_DOUBTS: Doubts = frozenset()
PARTIAL = Doubt("the answer was partial")
UNREAD = Doubt("the interval has not run yet")
UNREACHABLE = Doubt("samples could not be read", is_blind=True)


def in_doubt(labels: LabelRows, doubts: Iterable[Doubt]) -> NDArray[np.bool_]:
    results, found = LinkedSeries(labels), np.zeros(len(labels), np.bool_)
    for doubt in doubts:
        if not found.all():
            found |= doubt.falls_on(results)
    return found


def any_blind(doubts: Doubts) -> bool:
    return any(doubt.is_blind for doubt in doubts)
