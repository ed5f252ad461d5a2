"""Which of a rule's results may be wrong, because samples that feed them are missing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows

from .lineage import NO_LABELS, NODE_LABELS, SharedLabels


class LabelSets:
    """Label sets, and for any shared a hash of the labels that it keeps."""

    def __init__(self, labels: LabelRows) -> None:
        self.labels = labels
        self._hashes: dict[SharedLabels, NDArray[np.uint64]] = {}

    def hashes(self, shared: SharedLabels) -> NDArray[np.uint64]:
        if shared not in self._hashes:
            rows = self.labels
            is_kept = self._is_named(shared.names) != shared.is_all_but
            offsets = offsets_of(is_kept.astype(np.int64))[rows.offsets]
            kept = LabelRows(offsets, rows.pairs[is_kept], rows.names, rows.values)
            self._hashes[shared] = fingerprints_of(kept)[:, 0]
        return self._hashes[shared]

    def keep_their_node(self, shared: SharedLabels) -> NDArray[np.bool_]:
        """Whether what the shared keeps of each set is enough to say which machine it is from."""
        is_node = self._is_named(frozenset(filter(shared.keeps, NODE_LABELS)))
        return np.diff(offsets_of(is_node.astype(np.int64))[self.labels.offsets]) > 0

    def _is_named(self, names: frozenset[str]) -> NDArray[np.bool_]:
        column = self.labels.names.dictionary_encode()
        is_named = np.array([name in names for name in column.dictionary.to_pylist()], np.bool_)
        return is_named[column.indices.to_numpy()][self.labels.pairs]


@dataclass(frozen=True, slots=True)
class Doubt:
    """It falls on the results that the first `count` of `series` feed, and on all if there are no `series`.

    While a writer is unreachable it is not known which series are missing. The doubt `is_unreadable`,
    `series` are those that are present, and it spares only the results of their nodes.

    Two doubts are equal as long as nothing that was missing has arrived.
    """

    cause: Hashable
    shared: SharedLabels = NO_LABELS
    is_unreadable: bool = False
    series: LabelSets | None = field(default=None, compare=False)
    count: int | None = field(default=None, compare=False)

    def through(self, shared: SharedLabels) -> Doubt:
        return replace(self, shared=self.shared & shared)

    def affects(self, results: LabelSets) -> NDArray[np.bool_]:
        if self.series is None or self.shared == NO_LABELS:
            return np.ones(len(results.labels), np.bool_)
        is_fed = np.isin(results.hashes(self.shared), self.series.hashes(self.shared)[: self.count])
        return ~(is_fed & results.keep_their_node(self.shared)) if self.is_unreadable else is_fed


Doubts = frozenset[Doubt]
NO_DOUBTS: Doubts = frozenset()
PARTIAL = Doubt("the answer was partial")
NOT_RUN = Doubt("the interval has not run yet")
UNREACHABLE = Doubt("samples could not be read", is_unreadable=True)


def in_doubt(labels: LabelRows, doubts: Iterable[Doubt]) -> NDArray[np.bool_]:
    results, found = LabelSets(labels), np.zeros(len(labels), np.bool_)
    for doubt in doubts:
        if not found.all():
            found |= doubt.affects(results)
    return found


def any_unreadable(doubts: Doubts) -> bool:
    return any(doubt.is_unreadable for doubt in doubts)
