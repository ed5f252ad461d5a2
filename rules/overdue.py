"""Which of the series that a selector reads are overdue, and whether that has changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.model.labels import LabelTable
from promlake.model.matchers import Selector

from .awaited import Awaited, LabelStock
from .doubts import Doubt, is_among
from .lineage import ALL_LABELS


class Overdue(NamedTuple):
    """What one refresh found, never changed. The series are in the order in which they fell due."""

    keys: NDArray[np.uint64] = np.empty(0, np.uint64)
    due_ms: NDArray[np.int64] = np.empty(0, np.int64)
    spacing_ms: NDArray[np.int64] = np.empty(0, np.int64)
    # Each changes when that series, or one before it, arrives or is added. Giving one up changes none,
    # or pods that end without stale markers would have every open interval run again and again.
    versions: NDArray[np.uint64] = np.empty(0, np.uint64)
    series: Awaited | None = None
    # When each node fell due. Worked out on demand, since most series come before anyone asks.
    nodes: Callable[[], dict[str, int]] = dict
    unreadable: Doubt | None = None
    absent: frozenset[str] = frozenset()  # The writers that did not answer.

    @property
    def earliest_due_ms(self) -> int:
        return int(self.due_ms[0]) if len(self.due_ms) else MAX_TIME_MS

    def count_at(self, time_ms: int) -> int:
        return int(self.due_ms.searchsorted(time_ms, "right")) if len(self.due_ms) else 0

    def doubt_at(self, time_ms: int) -> Doubt | None:
        if not (count := self.count_at(time_ms)):
            return None
        version, members = int(self.versions[count - 1]), int(self.keys[:count].sum())
        return Doubt(version, ALL_LABELS, False, self.series, count, members)


NONE_OVERDUE = Overdue()


class Late(NamedTuple):
    """Series whose next sample has not come, as they fell due. `rows` are those of their labels."""

    rows: NDArray[np.int64]
    keys: NDArray[np.uint64]
    due_ms: NDArray[np.int64]
    spacing_ms: NDArray[np.int64]
    is_awaited: NDArray[np.bool_]


class WatchedSelector:
    """Its watch updates it. `overdue` holds for reads up to `horizon_ms`, and is replaced only by another."""

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self.overdue, self.horizon_ms = NONE_OVERDUE, MIN_TIME_MS
        # Metrics that rules write here. Their rules say when they are late.
        self.own_metrics: Collection[str] = ()
        self._labels: LabelStock | None = None

    def update(
        self,
        late: Late | None,
        labels: LabelTable,
        unreadable: Doubt | None,
        absent: frozenset[str],
        now_ms: int,
    ) -> None:
        if late is not None and late.is_awaited.any():
            overdue = self._following(late, labels, now_ms)
        else:
            overdue, self._labels = NONE_OVERDUE, None
        if unreadable is not overdue.unreadable or absent != overdue.absent:
            overdue = overdue._replace(unreadable=unreadable, absent=absent)
        self.overdue = overdue

    def _following(self, late: Late, labels: LabelTable, now_ms: int) -> Overdue:
        old, is_awaited = self.overdue, late.is_awaited
        new = Overdue(late.keys[is_awaited], late.due_ms[is_awaited], late.spacing_ms[is_awaited])
        old_ids, new_ids = _sample_ids(old.keys, old.due_ms), _sample_ids(new.keys, new.due_ms)
        if np.array_equal(old_ids, new_ids):
            return old
        versions = new.keys + np.uint64(now_ms)
        arrived_ms = old.due_ms[~is_among(old_ids, _sample_ids(late.keys, late.due_ms))].min(
            initial=MAX_TIME_MS
        )
        if count := new.due_ms.searchsorted(arrived_ms):
            added_ms = new.due_ms[:count][~is_among(new_ids[:count], old_ids)].min(initial=arrived_ms)
            unchanged = new.due_ms.searchsorted(added_ms)
            versions[:unchanged] = old.versions[is_among(old_ids, new_ids[:unchanged])]
        self._labels = self._labels or LabelStock()
        series = self._labels.awaited(new.keys, labels, late.rows[is_awaited])
        nodes = functools.cache(functools.partial(_nodes_of, series, new.due_ms))
        return new._replace(versions=versions, series=series, nodes=nodes)


def _sample_ids(keys: NDArray[np.uint64], due_ms: NDArray[np.int64]) -> NDArray[np.uint64]:
    return keys + due_ms.astype(np.uint64)


def _nodes_of(series: Awaited, due_ms: NDArray[np.int64]) -> dict[str, int]:
    return dict(zip(series.nodes()[::-1].tolist(), due_ms[::-1].tolist(), strict=True))
