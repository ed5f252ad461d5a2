"""HA pairs: drops the samples whose twins are kept, series by series. model/ha_rule.py has the rule.

Live samples are judged by a little state for each series. That state only sums up what the store holds,
so it is rebuilt from there after a restart, and what it cannot judge is looked up there.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import MIN_TIME_MS, MINUTE_MS, milliseconds, now_ms
from promlake.model.batch import WriteResult
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.keys import table_size
from promlake.storage.head.changes import Changes
from promlake.storage.read.lookup import newest_ts_ms
from promlake.storage.write.screening import MOST_AHEAD_MS

from . import replica_kernels as kernels
from .metrics import IngestMetrics
from .request import WriteRequest
from .stored_twins import find_stored_twins
from .timeline import TIMED_TABLES, Timeline, discard_marked

if TYPE_CHECKING:
    from promlake.storage.store import Store

_LEAST_ROWS = 4096
_SAMPLES_READ_AT_ONCE = 1_000_000
_FORGETTABLE_AFTER_MS = 15 * MINUTE_MS


class Deduplicator:
    """For the storing thread. After `filter`, each request is either `confirm`ed or `undo`ne."""

    def __init__(self, store: "Store", metrics: IngestMetrics) -> None:
        self._store = store
        self._metrics = metrics
        self._states: _States | None = None
        # For each request that is not yet stored: its series' rows, and what they held before.
        self._journal: list[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32]]] = []

    def filter(self, request: WriteRequest, store_earlier: Callable[[], None]) -> WriteRequest:
        """What is left to store. The given request stays whole, in case it has to be judged again.

        `store_earlier` must store the requests that were filtered before this one, and confirm them.
        """
        if not request.settings.ha_replica_label:
            self._states, self._journal = None, []
        if request.gaps_ms is not None:
            store_earlier()
            self._fill_gaps(left := request.copy(), *request.gaps_ms)
            return left
        if request.replicas is not None and request.replicas.any():
            self._follow(left := request.copy(), request.replicas, store_earlier)
            return left
        return request

    def confirm(self, requests: list[WriteRequest], results: list[WriteResult]) -> None:
        self._journal = []
        if self._states is None:
            return
        for request, result in zip(requests, results, strict=True):
            for series in result.over_limit:
                self._states.forget(request.fingerprints[series])
            if request.gaps_ms is not None and not result.refusals:
                self._states.note_stored(request.fingerprints, Timeline.of_request(request))

    def undo(self) -> None:
        """What was not stored is nobody's twin."""
        while self._journal:
            self._undo_last()

    def _undo_last(self) -> None:
        assert self._states is not None
        rows, times, notes = self._journal.pop()
        self._states.times[rows], self._states.notes[rows] = times, notes

    def _fill_gaps(self, request: WriteRequest, start_ms: int, end_ms: int) -> None:
        timeline = Timeline.of_request(request)
        is_inside = (timeline.ts_ms >= start_ms) & (timeline.ts_ms <= end_ms)
        has_twin = find_stored_twins(self._store, request, timeline, is_inside, LONGEST_SPACING_MS)
        discard_marked(request, "ha_overlap", has_twin)
        request.keep_between(start_ms, end_ms)

    def _follow(
        self, request: WriteRequest, replicas: NDArray[np.int32], store_earlier: Callable[[], None]
    ) -> None:
        if self._states is None or not self._states.has_room(len(replicas)):
            store_earlier()  # Making room moves the rows that the journal refers to.
        states = self._states = self._states or self._load()
        if states.deletes != states.changes.deletes:
            store_earlier()
            states.forget_coverage()
        timeline = Timeline.of_request(request)
        spacing_ms = min(milliseconds(request.settings.ha_failover_timeout), LONGEST_SPACING_MS)
        verdicts, failovers = self._judge(states, request, replicas, timeline, spacing_ms)
        has_twin = verdicts == kernels.TWIN
        if (verdicts == kernels.ASK_THE_STORE).any():
            # The store must first hold the earlier requests, so this one is judged again after them.
            self._undo_last()
            store_earlier()
            verdicts, failovers = self._judge(states, request, replicas, timeline, spacing_ms)
            is_unsure = verdicts == kernels.ASK_THE_STORE
            has_twin = find_stored_twins(self._store, request, timeline, is_unsure, spacing_ms)
            has_twin |= verdicts == kernels.TWIN
        if failovers:
            self._metrics.failovers.inc(failovers)
        discard_marked(request, "ha_standby", has_twin)

    def _judge(
        self,
        states: "_States",
        request: WriteRequest,
        replicas: NDArray[np.int32],
        timeline: Timeline,
        assumed_spacing_ms: int,
    ) -> tuple[NDArray[np.int8], int]:
        rows = states.rows_of(request.fingerprints, replicas)
        touched = rows[rows >= 0]
        self._journal.append(
            (touched, states.times.take(touched, axis=0), states.notes.take(touched, axis=0))
        )
        return states.judge(rows, replicas, timeline, assumed_spacing_ms)

    def _load(self) -> "_States":
        with self._store.reader() as reader:
            start_ms = max(newest_ts_ms(reader.scanner, now_ms()) - LONGEST_SPACING_MS, MIN_TIME_MS)
            end_ms, states = now_ms() + MOST_AHEAD_MS, _States(start_ms, reader.changes)
            selection = reader.select([], start_ms, end_ms)
            fingerprints = selection.fingerprints
            for first, end in selection.split(start_ms, end_ms, _SAMPLES_READ_AT_ONCE):
                rows = {
                    table: selection.assembled(table, first, end, start_ms, end_ms) for table in TIMED_TABLES
                }
                states.note_stored(fingerprints[first:end], Timeline.of_stored(rows))
        return states


class _States:
    """A row for each series that has a stored value after `known_after_ms`."""

    def __init__(self, known_after_ms: int, changes: Changes) -> None:
        self.changes, self.deletes = changes, changes.deletes
        self._known_after_ms = known_after_ms
        self._size = 0
        self.times = np.zeros((0, kernels.TIME_FIELDS), np.int64)
        self.notes = np.zeros((0, kernels.NOTE_FIELDS), np.int32)
        self._make_room(0)

    def has_room(self, series: int) -> bool:
        return self._size + series <= len(self.times)

    def rows_of(self, fingerprints: NDArray[np.uint64], replicas: NDArray[np.int32]) -> NDArray[np.int64]:
        if not self.has_room(len(replicas)):
            self._make_room(len(replicas))
        rows = np.empty(len(replicas), np.int64)
        self._size = kernels.find_rows(
            self._table, self.times, self._size, fingerprints.view(np.int64), replicas, rows
        )
        return rows

    def judge(
        self,
        rows: NDArray[np.int64],
        replicas: NDArray[np.int32],
        timeline: Timeline,
        assumed_spacing_ms: int,
    ) -> tuple[NDArray[np.int8], int]:
        verdicts = np.empty(len(timeline.ts_ms), np.int8)
        limits_ms = (assumed_spacing_ms, self._known_after_ms, now_ms() + MOST_AHEAD_MS)
        return verdicts, kernels.judge(
            self.times, self.notes, rows, replicas, *timeline, *limits_ms, verdicts
        )

    def note_stored(self, fingerprints: NDArray[np.uint64], timeline: Timeline) -> None:
        timeline = timeline.take(timeline.ts_ms >= self._known_after_ms)
        replicas = np.full(len(fingerprints), kernels.NO_REPLICA, np.int32)
        replicas[timeline.series] = kernels.UNKNOWN_REPLICA
        self.judge(self.rows_of(fingerprints, replicas), replicas, timeline, LONGEST_SPACING_MS)

    def forget(self, fingerprints: NDArray[np.uint64]) -> None:
        rows = self.rows_of(fingerprints, np.full(len(fingerprints), kernels.UNKNOWN_REPLICA, np.int32))
        self.notes[rows] = 0

    def forget_coverage(self) -> None:
        """After a delete, only the store knows whether a late sample has a twin."""
        self.deletes = self.changes.deletes
        self.times[: self._size, kernels.COVERED_FROM] = self.times[: self._size, kernels.NEWEST] + 1

    def _make_room(self, series: int) -> None:
        """Also drops the series that have ended."""
        newest_ms = self.times[: self._size, kernels.NEWEST]
        is_kept = self.notes[: self._size, kernels.FOLLOWED] != kernels.NO_REPLICA
        if is_kept.any():
            ended_before_ms = min(int(newest_ms[is_kept].max()), now_ms()) - _FORGETTABLE_AFTER_MS
            if (has_ended := is_kept & (newest_ms < ended_before_ms)).any():
                self._known_after_ms = max(self._known_after_ms, int(newest_ms[has_ended].max()))
                is_kept &= ~has_ended
        kept = np.flatnonzero(is_kept)
        capacity = max(3 * (len(kept) + series) // 2, _LEAST_ROWS)
        times = np.zeros((capacity, kernels.TIME_FIELDS), np.int64)
        notes = np.zeros((capacity, kernels.NOTE_FIELDS), np.int32)
        self.times.take(kept, axis=0, out=times[: len(kept)], mode="clip")
        self.notes.take(kept, axis=0, out=notes[: len(kept)], mode="clip")
        self.times, self.notes, self._size = times, notes, 0
        self._table = np.zeros(table_size(capacity), np.int32)
        fingerprints = np.ascontiguousarray(times[: len(kept), : kernels.HIGH + 1]).view(np.uint64)
        self.rows_of(fingerprints, np.ascontiguousarray(notes[: len(kept), kernels.FOLLOWED]))
