"""Drops the samples whose twins are stored, series by series.

It owns the table of series, and has no lock: only the storing thread may call it, except for `look_up`.
For each group of requests, that thread calls `filter` on each, then `save_claims`, appends them to the
store, and calls `confirm`, or `undo` if anything failed.

Steady streams are judged from the table alone. For the others, `filter` returns a `Question`, which
another thread answers with `look_up`, so that reading the store holds up no other sender.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import RetryLaterError, open_files_remedy
from promlake.common.jit import I64, Bools
from promlake.common.units import milliseconds, now_ms
from promlake.ingest.metrics import IngestMetrics
from promlake.ingest.request import WriteRequest
from promlake.model.batch import WriteBatch, WriteResult
from promlake.model.ha_rule import LONGEST_SPACING_MS, SHARE_OF_ESTIMATED_SPACING
from promlake.model.tables import STALE_BITS
from promlake.storage.layout import Layout
from promlake.storage.read.lookup import newest_ts_ms
from promlake.storage.store import Store
from promlake.storage.write.screening import MOST_AHEAD_MS

from . import judging
from .claims import AN_IMPORT, NOBODY
from .imports import keep_gaps_only
from .lookup import NOTHING_READ, Lookup, distinct_series, look_up
from .series_table import FORGET_AFTER_MS, SeriesTable
from .timeline import Timeline, by_table


class Question(NamedTuple):
    """Which of a request's series must be looked up in the store."""

    wanted: NDArray[np.bool_]


class Answer(NamedTuple):
    """The look-up misses what was kept after `clock_ms`, and is void after another delete."""

    lookup: Lookup
    clock_ms: int
    deletes: int


class Deduplicator:
    def __init__(self, store: Store, metrics: IngestMetrics) -> None:
        self._store = store
        self._metrics = metrics
        self._table: SeriesTable | None = None
        with store.reader() as reader:
            self._changes = reader.changes
        self._deletes = 0
        # The server's clock, made to rise with each request, and its value at the last one that is stored.
        self._clock_ms = self._confirmed_ms = now_ms()
        self._unconfirmed_rows: list[NDArray[np.int64]] = []

    def filter(
        self, request: WriteRequest, answer: Answer | None, store_earlier: Callable[[], None]
    ) -> WriteRequest | Question:
        """What is left to store. The given request stays whole, in case it has to be judged again.

        Given an answer, it asks no more. `store_earlier` must store and confirm what was filtered before.
        """
        if not request.settings.ha_replica_label and self._table is not None:
            store_earlier()
            self._table = None
        if request.gaps_ms is not None:
            store_earlier()
            return self._fill_gaps(request.copy(), *request.gaps_ms)
        if request.replicas is None or not request.replicas.any():
            return request

        is_wanted, lookup = request.replicas != NOBODY, NOTHING_READ
        table, rows = self._rows_of(request, is_wanted, store_earlier)
        if answer is not None and answer.deletes == self._deletes:
            is_current = table.times[rows, judging.KEPT_AT] <= answer.clock_ms
            lookup = answer.lookup._replace(is_read=answer.lookup.is_read & is_current)
        while isinstance(judged := self._judge(table, rows, request, request.replicas, lookup), Question):
            if answer is None:
                return judged
            # These few series changed while the answer was on its way.
            store_earlier()
            table, rows = self._rows_of(request, is_wanted, store_earlier)
            lookup = look_up(self._store, request, judged.wanted, lookup)
        left = request.copy()
        for name, is_twin in by_table(request, judged == judging.TWIN).items():
            left.discard(name, "ha_standby", is_twin)
        return left

    def look_up(self, request: WriteRequest, question: Question) -> Answer:
        clock_ms, deletes = self._confirmed_ms, self._changes.deletes
        return Answer(look_up(self._store, request, question.wanted), clock_ms, deletes)

    def save_claims(self, batches: list[WriteBatch]) -> None:
        """Only if the store has room for these, or refused writes would use up what its flushes need."""
        if self._table is None or not self._table.has_unsaved_claims:
            return
        try:
            self._store.components.space.require_room(batches)
            self._table.save_claims()
        except OSError as error:
            remedy = open_files_remedy(error) or "Free some space or repair the disk"
            raise RetryLaterError(
                f"The write was not stored: {error.strerror or error}. {remedy}; "
                "writing then resumes by itself."
            ) from error

    def confirm(self, requests: list[WriteRequest], results: list[WriteResult]) -> None:
        if any(refusal.reason == "being_deleted" for result in results for refusal in result.refusals):
            self.undo()
        self._unconfirmed_rows.clear()
        self._confirmed_ms = self._clock_ms
        for request, result in zip(requests, results, strict=True):
            if self._table is not None:
                for series in result.over_limit:
                    self._table.forget(request.fingerprints[series])

    def undo(self) -> None:
        """What was not stored is nobody's twin."""
        if self._table is not None and self._unconfirmed_rows:
            self._table.doubt(np.concatenate(self._unconfirmed_rows))
        self._unconfirmed_rows.clear()

    def _fill_gaps(self, request: WriteRequest, start_ms: int, end_ms: int) -> WriteRequest:
        lookup = look_up(self._store, request, np.ones(len(request.fingerprints), np.bool_))
        keep_gaps_only(request, lookup, start_ms, end_ms)
        if request.replicas is not None and end_ms > self._newest_stored_ms() - FORGET_AFTER_MS:
            # Senders may still bring samples this recent, and must not interleave them with the import's.
            senders = np.where(request.replicas == NOBODY, AN_IMPORT, request.replicas).astype(np.int32)
            table, rows = self._rows_of(request, request.series_with_points(), lambda: None)
            self._judge(table, rows, request, senders, lookup)
        return request

    def _rows_of(
        self, request: WriteRequest, is_wanted: NDArray[np.bool_], store_earlier: Callable[[], None]
    ) -> tuple[SeriesTable, NDArray[np.int64]]:
        if self._table is None or not self._table.has_room(len(is_wanted)):
            store_earlier()  # Making room moves the unconfirmed rows.
        if self._table is None:
            self._table = SeriesTable(Layout(self._store.directory).ha_claims, self._newest_stored_ms())
        if self._deletes != (deletes := self._changes.deletes):
            self._deletes = deletes
            self._table.doubt()
        return self._table, self._table.rows_of(request.fingerprints, is_wanted)

    def _newest_stored_ms(self) -> int:
        with self._store.reader() as reader:
            return newest_ts_ms(reader.scanner, now_ms() + MOST_AHEAD_MS)

    def _judge(
        self,
        table: SeriesTable,
        rows: NDArray[np.int64],
        request: WriteRequest,
        senders: NDArray[np.int32],
        lookup: Lookup,
    ) -> NDArray[np.int8] | Question:
        """A verdict for each point of the request's timeline. A question leaves the table unchanged."""
        timeline = Timeline.of_request(request)
        touched = rows[rows >= 0]
        times, notes = table.times.take(touched, axis=0), table.notes.take(touched, axis=0)
        assumed_spacing_ms = min(milliseconds(request.settings.ha_failover_timeout), LONGEST_SPACING_MS)
        is_import = request.gaps_ms is not None  # Its points have been judged, and only need claims.
        self._clock_ms = max(self._clock_ms + 1, now_ms())
        verdicts, has_new_claim = np.empty(len(timeline.ts_ms), np.int8), np.zeros(len(rows), np.bool_)
        share = 0.0 if is_import else SHARE_OF_ESTIMATED_SPACING
        failovers = judging.judge(
            table.times, table.notes, rows, senders, timeline.series, timeline.ts_ms, timeline.cells,
            *_arranged(request, timeline, lookup),
            assumed_spacing_ms, share, now_ms() + MOST_AHEAD_MS, self._clock_ms, verdicts, has_new_claim,
        )  # fmt: skip
        if (is_unsure := verdicts == judging.ASK_THE_STORE).any():
            table.times[touched], table.notes[touched] = times, notes
            return Question(np.bincount(timeline.series[is_unsure], minlength=len(rows)) > 0)
        self._unconfirmed_rows.append(touched)
        if has_new_claim.any():
            table.note_new_claims(rows[has_new_claim])
        if failovers and not is_import:
            self._metrics.failovers.inc(failovers)
        return verdicts


def _arranged(request: WriteRequest, timeline: Timeline, lookup: Lookup) -> tuple[I64, Bools, I64, I64, I64]:
    """The arguments of `judge` from `order` to `stored_ms`."""
    if lookup is NOTHING_READ:
        none = lookup.stored.ts_ms
        return np.arange(len(timeline.ts_ms)), np.zeros(len(request.fingerprints), np.bool_), none, none, none
    distinct = distinct_series(request, timeline)
    values = lookup.stored.take(lookup.stored.cells != STALE_BITS)
    starts, ends = values.series.searchsorted(distinct), values.series.searchsorted(distinct, "right")
    order = timeline._replace(series=distinct[timeline.series]).order()
    return order, lookup.is_read, starts, ends, values.ts_ms
