"""Which of a rule's results may be wrong, because samples that feed them are missing.

A `Doubt` is one reason for that. It starts at a selector, and passes through the expression and on to the
rules that read the result. Nothing here changes once it is made, so any thread may use it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, offsets_of
from promlake.common.lazy import lazy
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import METRIC_NAME, LabelRows

from .lineage import NO_LABELS, NODE_LABELS, SharedLabels


class Series(Protocol):
    def hashes(self, shared: SharedLabels) -> NDArray[np.uint64]: ...

    def lose_their_node(self, shared: SharedLabels) -> bool: ...


class LabelSets:
    """Label sets, which can be compared by only some of their labels."""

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
        """Whether the shared labels of each set are enough to say which machine it is from."""
        is_node = self._is_named(frozenset(filter(shared.keeps, NODE_LABELS)))
        return np.diff(offsets_of(is_node.astype(np.int64))[self.labels.offsets]) > 0

    def lose_their_node(self, shared: SharedLabels) -> bool:
        """Whether they name their machines, and the shared labels do not."""
        return bool(self._node_labels) and not any(map(shared.keeps, self._node_labels))

    @lazy
    def nodes(self) -> NDArray[np.object_]:
        """The label that says best where each set is from, as the log shows it."""
        nodes, is_unnamed = np.full(len(self.labels), "", object), np.ones(len(self.labels), np.bool_)
        for name in (*NODE_LABELS, "job", METRIC_NAME):
            if not is_unnamed.any():
                break
            column = self.labels.column(name)
            rows = np.flatnonzero(is_unnamed & (column.codes > 0))
            texts = np.array([f"{name}={value!r}" for value in column.values.to_pylist()], object)
            nodes[rows], is_unnamed[rows] = texts[column.codes[rows]], False
        return nodes

    @lazy
    def _node_labels(self) -> set[str]:
        return set(NODE_LABELS).intersection(self.labels.names.unique().to_pylist())

    def _is_named(self, names: frozenset[str]) -> NDArray[np.bool_]:
        column = self.labels.names.dictionary_encode()
        is_named = np.array([name in names for name in column.dictionary.to_pylist()], np.bool_)
        return is_named[column.indices.to_numpy()][self.labels.pairs]


@dataclass(frozen=True, slots=True)
class Doubt:
    """It affects the results that the first `count` of `series` feed, or all if there are no `series`.

    While a writer is unreachable, nobody knows which series are missing. The doubt then `is_unreadable`,
    `series` are those that are present, and it affects every result but those of their nodes.

    Two doubts are equal as long as nothing that was missing has arrived. `members` tells apart the sets of
    series that are awaited, however many of their samples have come.
    """

    cause: Hashable
    shared: SharedLabels = NO_LABELS
    is_unreadable: bool = False
    series: Series | None = field(default=None, compare=False)
    count: int | None = field(default=None, compare=False)
    members: int | None = field(default=None, compare=False)

    @property
    def subject(self) -> Hashable:
        """Doubts that have the same one affect the same results."""
        return self if self.members is None else (self.members, self.shared)

    def through(self, shared: SharedLabels) -> Doubt:
        return replace(self, shared=self.shared & shared)

    def widened(self) -> Doubt:
        """A late node may also bring new series, which can feed any result that spans several nodes."""
        spans_nodes = self.series is not None and self.series.lose_their_node(self.shared)
        return self.through(NO_LABELS) if spans_nodes else self

    def affects(self, results: LabelSets) -> NDArray[np.bool_]:
        if self.count == 0:
            return np.zeros(len(results.labels), np.bool_)
        if self.series is None or self.shared == NO_LABELS:
            return np.ones(len(results.labels), np.bool_)
        hashes, feeding = results.hashes(self.shared), self.series.hashes(self.shared)[: self.count]
        if len(hashes) < len(feeding):  # A table of the few is far quicker to build.
            feeding = feeding[is_among(feeding, hashes)]
        is_fed = is_among(hashes, feeding)
        return ~(is_fed & results.keep_their_node(self.shared)) if self.is_unreadable else is_fed


Doubts = frozenset[Doubt]
NO_DOUBTS: Doubts = frozenset()
PARTIAL = Doubt("the answer was partial")
NOT_RUN = Doubt("the interval has not run yet")
UNREACHABLE = Doubt("samples could not be read", is_unreadable=True)
# It affects no known result, but has the interval run again: a late node may bring a series that is new.
OVERDUE_ELSEWHERE = Doubt("series of other rules are overdue", count=0)
ONLY_ELSEWHERE: Doubts = frozenset({OVERDUE_ELSEWHERE})


def in_doubt(labels: LabelRows, doubts: Iterable[Doubt]) -> NDArray[np.bool_]:
    results, found = LabelSets(labels), np.zeros(len(labels), np.bool_)
    for doubt in doubts:
        if not found.all():
            found |= doubt.affects(results)
    return found


def is_among(keys: NDArray[np.uint64], others: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """`np.isin` sorts, which takes several times as long."""
    return np.asarray(pc.is_in(arrow_of(keys), value_set=arrow_of(others)))


def awaited_count(doubts: Doubts) -> int:
    return sum(doubt.count or 0 for doubt in doubts)


def subjects_of(doubts: Doubts) -> set[Hashable]:
    return {doubt.subject for doubt in doubts}


def any_unreadable(doubts: Doubts) -> bool:
    return any(doubt.is_unreadable for doubt in doubts)
