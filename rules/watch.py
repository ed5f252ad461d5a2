"""Looks for overdue series, with one read for selectors that differ only in label values.

A series is live once it has been seen to grow. It is then due again one scrape interval after its newest
sample, unless that is a stale marker. An import or a backfill appears all at once, and so is never live.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, MINUTE_MS, SECOND_MS
from promlake.model.labels import METRIC_NAME
from promlake.query.engine.operators.members import MOST_MERGED_SERIES, members_with
from promlake.query.meter import Meter
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection

from . import last_samples
from .alike import families_of, halves_of, merged_selector, selector_template
from .doubts import Doubt, LabelSets
from .lineage import ALL_LABELS
from .overdue import Late, WatchedSelector

# A series with longer gaps is sparse: nobody can say when it is due.
LONGEST_SPACING_MS = 5 * MINUTE_MS
# Three scrapes, even a minute apart. Only series with fewer in this time are read further back.
_RECENT_MS = 200 * SECOND_MS
# How often series that have ended are checked for samples that are too late to be recent.
_SWEEP_EVERY_MS = 5 * MINUTE_MS
# A series is awaited for at most this many times as long as it was live, so a short script holds up little.
_PATIENCE_PER_TIME_LIVE = 20
_SERIES_BYTES = 160
# So many cost about what a watch of its own does.
_MOST_STRAYS_A_MEMBER = 256

_KNOWN = np.dtype(
    [
        ("key", np.uint64),
        ("newest_ms", np.int64),
        ("since_ms", np.int64),
        ("is_live", np.bool_),
        ("member", np.int32),
    ]
)


class Downtime(NamedTuple):
    """A time in which senders could not deliver. It does not count against them."""

    start_ms: int
    end_ms: int


class Watch:
    """Thread-safe. No series is of two `members`. A stray, which is of none, is member -1 and has ended."""

    def __init__(self, members: Sequence[WatchedSelector], downtime: Downtime) -> None:
        self.members, self._is_shared = members, len(members) > 1
        self._selector, self._wanted = merged_selector([each.selector for each in members])
        self.horizon_ms = self.refreshed_ms = MIN_TIME_MS
        self.earliest_due_ms = min(member.overdue.earliest_due_ms for member in members)
        self.live_count = 0
        self.is_cut_off = False  # From a writer or a file.
        self._downtime = downtime
        self._lock = threading.Lock()
        self._known = np.empty(0, _KNOWN)  # Sorted by key.
        self._swept_ms = MIN_TIME_MS
        self._whole_ms: int | None = None  # The last refresh at which every writer answered.
        self._is_too_large = False

    def take_over(self, earlier: Sequence[Watch]) -> None:
        """Go on from what these know of its members. They are no longer refreshed."""
        numbers = {member: number for number, member in enumerate(self.members)}
        parts = []
        for watch in earlier:
            known = watch._known.copy()
            renumbered = np.array([*(numbers.get(member, -1) for member in watch.members), -1])
            known["member"] = renumbered[known["member"]]
            parts.append(known[known["member"] >= 0])
        known = np.concatenate(parts)
        self._known = known.take(np.argsort(known["key"]))
        self.refreshed_ms = min(watch.refreshed_ms for watch in earlier)
        self._downtime = max((watch._downtime for watch in earlier), key=lambda downtime: downtime.end_ms)
        wholes_ms = [watch._whole_ms for watch in earlier if watch._whole_ms is not None]
        if len(wholes_ms) == len(earlier) and all(member.horizon_ms > MIN_TIME_MS for member in self.members):
            self._whole_ms = min(wholes_ms)

    def refresh(self, reader: Reader, meter: Meter, now_ms: int, horizon_ms: int, hold_ms: int) -> bool:
        """False if its members have too many series to share it."""
        reader.finish_selecting()  # Another group may have the lock for long.
        with self._lock:
            if not self._is_too_large and not now_ms < self.refreshed_ms <= now_ms + MINUTE_MS:
                self._refresh(reader, meter, now_ms, max(horizon_ms, min(self.horizon_ms, now_ms)), hold_ms)
            return not self._is_too_large

    def _refresh(self, reader: Reader, meter: Meter, now_ms: int, horizon_ms: int, hold_ms: int) -> None:
        downtime = self._downtime
        silent_from_ms = min(downtime.start_ms, now_ms) if now_ms - downtime.end_ms < hold_ms else now_ms
        # A sender's clock may be ahead.
        span_ms = (silent_from_ms - hold_ms - 2 * LONGEST_SPACING_MS, now_ms + HOUR_MS)
        selection = reader.select(
            [self._selector], *span_ms, MOST_MERGED_SERIES + 1 if self._is_shared else None
        )
        if self._is_shared and len(selection) > MOST_MERGED_SERIES:
            self._is_too_large = True
            return
        reader.finish_selecting()
        with meter.holding(len(selection) * _SERIES_BYTES):
            keys = selection.fingerprints[:, 0]
            by_key = np.argsort(keys)
            before, was_known = self._recall(keys, by_key)
            members = self._members_of(selection, before, was_known)
            if np.count_nonzero(is_stray := members < 0) > _MOST_STRAYS_A_MEMBER * len(self.members):
                self._is_too_large = True
                return
            found = self._read(selection, meter, before, was_known, span_ms, now_ms)
            known = self._follow(keys, before, was_known, found, now_ms)
            known["member"] = members
            known["is_live"][is_stray], known["since_ms"][is_stray] = False, MAX_TIME_MS
            newest_ms, spacing_ms = found[:, last_samples.NEWEST_MS], found[:, last_samples.SPACING_MS]
            due_ms = newest_ms + spacing_ms
            is_live = known["is_live"] & (spacing_ms > 0) & (spacing_ms <= LONGEST_SPACING_MS)
            is_live &= ~self._is_own(selection)
            rows = by_key[(is_live & (due_ms <= horizon_ms))[by_key]]
            late = self._late(known, rows, due_ms, spacing_ms, now_ms, hold_ms) if len(rows) else {}
            unreadable, absent = {}, reader.absent_writers(*span_ms)
            if reader.warnings:
                # Series that have vanished or gone back in time are on a writer or in a file that is lost.
                has_receded = was_known & (newest_ms < before["newest_ms"])
                lost = self._known[~np.isin(self._known["key"], keys[~has_receded])]
                lost = lost[lost["since_ms"] != MAX_TIME_MS]
                is_present = ~has_receded & (due_ms >= horizon_ms - _RECENT_MS)
                for number in self._cut_off(lost, late, bool(absent), now_ms - hold_ms):
                    present = selection.labels.take(np.flatnonzero(is_present & (known["member"] == number)))
                    selector = self.members[number].selector
                    unreadable[number] = Doubt(selector, ALL_LABELS, True, LabelSets(present.to_rows()))
                if unreadable:
                    known = np.concatenate([known[~np.isin(keys, lost["key"])], lost])
                    by_key = np.argsort(known["key"])
            for number, member in enumerate(self.members):
                member.update(late.get(number), selection.labels, unreadable.get(number), absent, now_ms)
                member.horizon_ms = horizon_ms
        self.earliest_due_ms = min(
            (self.members[n].overdue.earliest_due_ms for n in late), default=MAX_TIME_MS
        )
        self.live_count, self.is_cut_off = int(is_live.sum()), bool(unreadable or absent)
        self.horizon_ms, self.refreshed_ms = horizon_ms, now_ms
        self._known = known.take(by_key)
        if unreadable:
            self._downtime = Downtime(downtime.start_ms if self._whole_ms is None else self._whole_ms, now_ms)
        elif not (absent and reader.warnings):
            self._whole_ms = now_ms

    def _members_of(
        self, selection: Selection, before: NDArray[np.void], was_known: NDArray[np.bool_]
    ) -> NDArray[np.int32]:
        if not self._is_shared or was_known.all():
            return before["member"]
        counts, found = members_with(selection.labels, self._wanted)
        members = np.full(len(counts), -1, np.int32)
        members[counts > 0] = found
        return members

    def _late(
        self,
        known: NDArray[np.void],
        rows: NDArray[np.int64],
        due_ms: NDArray[np.int64],
        spacing_ms: NDArray[np.int64],
        now_ms: int,
        hold_ms: int,
    ) -> dict[int, Late]:
        """These rows, which are in the order of their keys, for each member that has some."""
        rows = rows[np.lexsort((due_ms[rows], known["member"][rows]))]
        known, due_ms = known.take(rows), due_ms[rows]
        is_awaited = now_ms < self._give_up_ms(known, due_ms, hold_ms)
        late = Late(rows, known["key"], due_ms, spacing_ms[rows], is_awaited)
        bounds = known["member"].searchsorted(np.arange(len(self.members) + 1))
        return {
            number: Late._make(column[bounds[number] : bounds[number + 1]] for column in late)
            for number in np.flatnonzero(np.diff(bounds)).tolist()
        }

    def _cut_off(
        self, lost: NDArray[np.void], late: Mapping[int, Late], are_writers_absent: bool, held_since_ms: int
    ) -> set[int]:
        """The members that may lack series which nobody can name."""
        numbers = set(np.unique(lost["member"]).tolist())
        if not are_writers_absent:
            return numbers if self._whole_ms is not None and self._whole_ms > held_since_ms else set()
        # A writer that had none of their series changes nothing.
        numbers.update(number for number, each in late.items() if each.is_awaited.any())
        return numbers.union(
            number
            for number, member in enumerate(self.members)
            if self._whole_ms is None or member.overdue.unreadable
        )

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
        if not (own_metrics := self.members[0].own_metrics):
            return np.zeros(len(selection), np.bool_)
        column = selection.labels.peek(METRIC_NAME).compact()
        return np.array([name in own_metrics for name in column.values.to_pylist()])[column.codes]


class Watches:
    """Thread-safe. One watch for each of the selectors, which many may share."""

    def __init__(
        self, watched: Sequence[WatchedSelector], downtime: Downtime, earlier: Watches | None
    ) -> None:
        self.of: dict[WatchedSelector, Watch] = {}
        self.all: list[Watch] = []
        self._downtime = downtime
        self._lock = threading.Lock()
        before = earlier.of if earlier else {}
        for family in families_of({each: selector_template(each.selector) for each in watched}):
            self._add(family, before)
        for each in watched:
            if each not in self.of:
                self._add([each], before)

    def split(self, watch: Watch) -> list[Watch]:
        """Give each half of its members a watch of its own."""
        with self._lock:
            if watch in self.all:
                for half in halves_of(watch.members):
                    self._add(half, self.of)
                self.all = [each for each in self.all if each is not watch]
        return list(dict.fromkeys(self.of[member] for member in watch.members))

    def _add(self, members: Sequence[WatchedSelector], before: Mapping[WatchedSelector, Watch]) -> None:
        watch = Watch(members, self._downtime)
        if earlier := list({before[member] for member in members if member in before}):
            watch.take_over(earlier)
        self.all.append(watch)
        self.of.update(dict.fromkeys(members, watch))
