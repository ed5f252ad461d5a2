"""Works out which of the series that a selector reads are overdue.

A series is live once it has been seen to grow. It is then due again one scrape interval after its newest
sample, unless that is a stale marker. An import or a backfill appears all at once, and so is never live.
Each watch has a lock of its own, since groups that share a selector share its watch.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS, SECOND_MS
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Selector
from promlake.query.meter import Meter
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection

from . import last_samples
from .awaited import Awaited, LabelStock
from .doubts import Doubt, LabelSets, is_among
from .lineage import ALL_LABELS

# A series with longer gaps is sparse: nobody can say when it is due.
LONGEST_SPACING_MS = 5 * MINUTE_MS
# Three scrapes, even a minute apart. Only series with fewer in this time are read further back.
_RECENT_MS = 200 * SECOND_MS
# How often series that have ended are checked for samples that are too late to be recent.
_SWEEP_EVERY_MS = 5 * MINUTE_MS
# A series is awaited for at most this many times as long as it was live, so a short script holds up little.
_PATIENCE_PER_TIME_LIVE = 20
_SERIES_BYTES = 160

_KNOWN = np.dtype(
    [("key", np.uint64), ("newest_ms", np.int64), ("since_ms", np.int64), ("is_live", np.bool_)]
)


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
    live_count: int = 0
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


class Downtime(NamedTuple):
    """A time in which senders could not deliver. It does not count against them."""

    start_ms: int
    end_ms: int


class SelectorWatch:
    """Thread-safe. `overdue` holds for reads up to `horizon_ms`."""

    def __init__(self, selector: Selector, downtime: Downtime) -> None:
        self.selector = selector
        self.overdue = Overdue()
        self.horizon_ms = self.refreshed_ms = MIN_TIME_MS
        # Metrics that rules write here. Their rules say when they are late.
        self.own_metrics: Collection[str] = ()
        self._downtime = downtime
        self._lock = threading.Lock()
        self._known = np.empty(0, _KNOWN)  # Sorted by key.
        self._labels = LabelStock()
        self._swept_ms = MIN_TIME_MS
        self._whole_ms: int | None = None  # The last refresh at which every writer answered.

    def refresh(self, reader: Reader, meter: Meter, now_ms: int, horizon_ms: int, hold_ms: int) -> None:
        with self._lock:
            if now_ms >= self.refreshed_ms or now_ms < self.refreshed_ms - MINUTE_MS:
                self._refresh(reader, meter, now_ms, max(horizon_ms, min(self.horizon_ms, now_ms)), hold_ms)

    def _refresh(self, reader: Reader, meter: Meter, now_ms: int, horizon_ms: int, hold_ms: int) -> None:
        downtime = self._downtime
        silent_from_ms = min(downtime.start_ms, now_ms) if now_ms - downtime.end_ms < hold_ms else now_ms
        # A sender's clock may be ahead.
        span_ms = (silent_from_ms - hold_ms - 2 * LONGEST_SPACING_MS, now_ms + HOUR_MS)
        selection = reader.select([self.selector], *span_ms)
        with meter.holding(len(selection) * _SERIES_BYTES):
            keys = selection.fingerprints[:, 0]
            by_key = np.argsort(keys)
            before, was_known = self._recall(keys, by_key)
            found = self._read(selection, meter, before, was_known, span_ms, now_ms)
            known = self._follow(keys, before, was_known, found, now_ms)
            newest_ms, spacing_ms = found[:, last_samples.NEWEST_MS], found[:, last_samples.SPACING_MS]
            due_ms = newest_ms + spacing_ms
            is_live = known["is_live"] & (spacing_ms > 0) & (spacing_ms <= LONGEST_SPACING_MS)
            is_live &= ~self._is_own(selection)
            overdue = Overdue()
            if len(rows := by_key[(is_live & (due_ms <= horizon_ms))[by_key]]):
                unarrived = _sample_ids(keys[rows], due_ms[rows])
                rows = rows[now_ms < self._give_up_ms(known.take(rows), due_ms[rows], hold_ms)]
                rows = rows[np.argsort(due_ms[rows], kind="stable")]
            if len(rows):
                overdue = Overdue(keys[rows], due_ms[rows], spacing_ms[rows])
                overdue = self._following(overdue, unarrived, selection, rows, now_ms)
            else:
                self._labels = LabelStock()
            unreadable, is_whole, absent = None, True, reader.absent_writers(*span_ms)
            if reader.warnings:
                # Series that have vanished or gone back in time are on a writer or in a file that is lost.
                has_receded = was_known & (newest_ms < before["newest_ms"])
                lost = self._known[~np.isin(self._known["key"], keys[~has_receded])]
                lost = lost[lost["since_ms"] != MAX_TIME_MS]
                if absent:
                    # A writer that had none of these series changes nothing.
                    is_unreadable = (
                        self._whole_ms is None or len(lost) or len(rows) or self.overdue.unreadable
                    )
                    is_whole = False
                else:
                    is_unreadable = (
                        self._whole_ms is not None and len(lost) and now_ms - self._whole_ms < hold_ms
                    )
                    is_whole = not is_unreadable
                if is_unreadable:
                    unreadable = self._unreadable_doubt(
                        selection, ~has_receded & (due_ms >= horizon_ms - _RECENT_MS)
                    )
                    known = np.concatenate([known[~np.isin(keys, lost["key"])], lost])
                    by_key = np.argsort(known["key"])
        self.overdue = overdue._replace(live_count=int(is_live.sum()), unreadable=unreadable, absent=absent)
        self.horizon_ms, self.refreshed_ms = horizon_ms, now_ms
        self._known = known.take(by_key)
        if is_whole:
            self._whole_ms = now_ms
        elif unreadable is not None:
            self._downtime = Downtime(downtime.start_ms if self._whole_ms is None else self._whole_ms, now_ms)

    def _following(
        self,
        new: Overdue,
        unarrived: NDArray[np.uint64],
        selection: Selection,
        rows: NDArray[np.int64],
        now_ms: int,
    ) -> Overdue:
        """Complete `new`, whose series are these `rows`. `unarrived` also has those that are given up."""
        old = self.overdue
        old_ids, new_ids = _sample_ids(old.keys, old.due_ms), _sample_ids(new.keys, new.due_ms)
        if np.array_equal(old_ids, new_ids):
            return old
        versions = new.keys + np.uint64(now_ms)
        arrived_ms = old.due_ms[~is_among(old_ids, unarrived)].min(initial=MAX_TIME_MS)
        if count := new.due_ms.searchsorted(arrived_ms):
            added_ms = new.due_ms[:count][~is_among(new_ids[:count], old_ids)].min(initial=arrived_ms)
            unchanged = new.due_ms.searchsorted(added_ms)
            versions[:unchanged] = old.versions[is_among(old_ids, new_ids[:unchanged])]
        series = self._labels.awaited(new.keys, selection.labels, rows)
        nodes = functools.cache(functools.partial(_nodes_of, series, new.due_ms))
        return new._replace(versions=versions, series=series, nodes=nodes)

    def _give_up_ms(
        self, known: NDArray[np.void], due_ms: NDArray[np.int64], hold_ms: int
    ) -> NDArray[np.int64]:
        live_ms, downtime = known["newest_ms"] - known["since_ms"], self._downtime
        excused_ms = np.maximum(downtime.end_ms - np.maximum(due_ms, downtime.start_ms), 0)
        return np.asarray(due_ms + np.minimum(live_ms * _PATIENCE_PER_TIME_LIVE, hold_ms) + excused_ms)

    def _recall(
        self, keys: NDArray[np.uint64], by_key: NDArray[np.int64]
    ) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
        """What the last refresh knew of each series, and whether it knew of it at all."""
        if not len(self._known):
            return np.zeros(len(keys), _KNOWN), np.zeros(len(keys), np.bool_)
        positions = np.empty(len(keys), np.int64)
        positions[by_key] = self._known["key"].searchsorted(keys[by_key])
        before = self._known.take(positions, mode="clip")
        was_known = before["key"] == keys
        before["is_live"] &= was_known
        return before, was_known

    def _read(
        self,
        selection: Selection,
        meter: Meter,
        before: NDArray[np.void],
        was_known: NDArray[np.bool_],
        span_ms: tuple[int, int],
        now_ms: int,
    ) -> NDArray[np.int64]:
        """The last samples of each series. Only those with few recent ones are read further back."""
        found = last_samples.no_samples(len(selection))
        everyone = last_samples.blocks_of(0, len(selection))
        last_samples.read_newest(selection, everyone, (now_ms - _RECENT_MS, span_ms[1]), meter, found)
        is_quiet = (found[:, last_samples.SAMPLE_COUNT] < 3) & ~last_samples.is_ended(found)
        if now_ms - self._swept_ms < _SWEEP_EVERY_MS:
            may_go_on = (before["since_ms"] != MAX_TIME_MS) & (before["newest_ms"] >= span_ms[0])
            is_quiet &= may_go_on | ~was_known
        else:
            self._swept_ms = now_ms
        if is_quiet.any():
            last_samples.read_newest(
                selection, last_samples.runs_of(np.flatnonzero(is_quiet)), span_ms, meter, found
            )
        return found

    def _follow(
        self,
        keys: NDArray[np.uint64],
        before: NDArray[np.void],
        was_known: NDArray[np.bool_],
        found: NDArray[np.int64],
        now_ms: int,
    ) -> NDArray[np.void]:
        """`since_ms` is when a series was first seen to be current, and the end of time if it has ended."""
        first_ms, newest_ms = found[:, last_samples.FIRST_MS], found[:, last_samples.NEWEST_MS]
        has_samples = found[:, last_samples.SAMPLE_COUNT] > 0
        is_running = has_samples & ~last_samples.is_ended(found)
        was_running = was_known & (before["since_ms"] != MAX_TIME_MS)
        # At the first refresh, as after a start, what is stored is all there is to go by.
        is_first_refresh = self._whole_ms is None
        has_begun = ~was_running & (is_first_refresh | (first_ms >= self.refreshed_ms - MINUTE_MS))
        has_begun &= newest_ms <= now_ms + SECOND_MS
        has_grown = was_running & (newest_ms > before["newest_ms"])
        known = np.empty(len(keys), _KNOWN)
        known["key"] = keys
        known["newest_ms"] = np.where(was_known, np.maximum(before["newest_ms"], newest_ms), newest_ms)
        since_ms = np.where(was_running, before["since_ms"], np.where(has_begun, first_ms, newest_ms))
        known["since_ms"] = np.where(is_running, since_ms, MAX_TIME_MS)
        is_regular = found[:, last_samples.LONGEST_GAP_MS] <= LONGEST_SPACING_MS
        was_live = before["is_live"]
        known["is_live"] = is_running & (was_live | ((has_grown | has_begun) & is_regular))
        return known

    def _is_own(self, selection: Selection) -> NDArray[np.bool_]:
        if not self.own_metrics:
            return np.zeros(len(selection), np.bool_)
        column = selection.labels.peek(METRIC_NAME).compact()
        return np.array([name in self.own_metrics for name in column.values.to_pylist()])[column.codes]

    def _unreadable_doubt(self, selection: Selection, is_present: NDArray[np.bool_]) -> Doubt:
        present = selection.labels.take(np.flatnonzero(is_present)).to_rows()
        return Doubt(self.selector, ALL_LABELS, True, LabelSets(present))


def _sample_ids(keys: NDArray[np.uint64], due_ms: NDArray[np.int64]) -> NDArray[np.uint64]:
    return keys + due_ms.astype(np.uint64)


def _nodes_of(series: Awaited, due_ms: NDArray[np.int64]) -> dict[str, int]:
    return dict(zip(series.nodes()[::-1].tolist(), due_ms[::-1].tolist(), strict=True))
