"""The door for remote writes: a bounded queue, a thread that decodes them, and one that stores them.

Any thread may submit; `_changed` guards the queue. A request that has to wait for a look-up in the store,
or for the bucket, does so on a thread of its own and then joins a later group, so it holds up no other.
"""

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry

from promlake.common.errors import (
    BadInputError,
    PromlakeError,
    RetryLaterError,
    TooLargeError,
    UnsupportedMediaError,
)
from promlake.common.units import format_bytes, now_ms
from promlake.model.batch import Refusal, WriteResult
from promlake.model.refusals import RefusalLog
from promlake.model.tables import Table
from promlake.storage.bucket.object_store.bucket import BucketError
from promlake.storage.store import Store

from .compression import ENCODINGS
from .decoder import Decoder
from .extra_labels import add_extra_labels, check_extra_labels
from .group import NextGroup
from .ha.deduplicator import Answer, Deduplicator, Question
from .ha.replica_label import take_replicas
from .metrics import IngestMetrics
from .relabel_cache import Relabeller
from .request import WriteRequest
from .settings import IngestSettings
from .teams.gate import Team, TeamGate

if TYPE_CHECKING:
    from promlake.storage.bucket.writer.admission import Admission

logger = logging.getLogger(__name__)

_IS_V2_BY_MESSAGE = {"prometheus.WriteRequest": False, "io.prometheus.write.v2.Request": True}
_MAX_QUEUED_REQUESTS = 4096


class WriteOutcome(NamedTuple):
    """`written` is for the sender, which takes a shortfall for a failure: it includes what settings discard.

    With an `error`, part of the request was refused for good and the rest is stored. `stored` counts only
    the points that went into the store, and `overlapping` those of an import that it had already.
    """

    written: dict[Table, int]
    error: str | None
    stored: int
    overlapping: int


@dataclass(slots=True)
class _Submission:
    body: bytes
    encoding: str
    is_v2: bool
    is_from_rule: bool
    gaps_ms: tuple[int, int] | None
    team: Team | None
    extra_labels: Mapping[str, str]
    arrived_at: float = field(default_factory=time.monotonic)
    future: Future[WriteOutcome] = field(default_factory=Future)
    answer: Answer | None = None


class Receiver:
    def __init__(
        self, store: Store, settings: IngestSettings | None = None, registry: CollectorRegistry | None = None
    ) -> None:
        self._store = store
        self._settings = settings or IngestSettings()
        self._metrics = IngestMetrics(registry)
        self._metrics.queue_bytes.set_function(lambda: self.queued_bytes)
        self._metrics.queue_limit_bytes.set_function(lambda: self._settings.max_write_queue_size)
        self._refusal_log = RefusalLog()
        self._decoder = Decoder()
        self._deduplicator = Deduplicator(store, self._metrics)
        self._relabeller = Relabeller(self._settings)
        self.teams = TeamGate(store)
        # Guards the queue, its size and the closed flag.
        self._changed = threading.Condition(threading.Lock())
        self._queue: deque[_Submission] = deque()
        self.queued_bytes = 0
        self._is_closed = False
        self._group: NextGroup[tuple[_Submission, WriteRequest]] = NextGroup()
        self._bucket_waits = ThreadPoolExecutor(1, "promlake-late-writes")
        self._lookups = ThreadPoolExecutor(1, "promlake-ha-lookups")
        self._threads = [
            threading.Thread(target=self._keep_decoding, name="promlake-decode", daemon=True),
            threading.Thread(target=self._keep_storing, name="promlake-store", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self,
        body: bytes,
        content_type: str,
        content_encoding: str,
        from_rule: bool = False,
        gaps_ms: tuple[int, int] | None = None,
        team: Team | None = None,
        extra_labels: Mapping[str, str] = {},
    ) -> Future[WriteOutcome]:
        """Never blocks. Errors are raised here or through the future.

        What is `from_rule` is stored as it is, like the results of this server's own rules. With `gaps_ms`,
        only the samples in that range which fill a gap are stored; the others show their spacing.
        """
        self.check_body_size(len(body))
        try:
            check_extra_labels(extra_labels, self._settings)
            encoding, is_v2 = _encoding_of(content_encoding), _is_v2(content_type)
            submission = _Submission(body, encoding, is_v2, from_rule, gaps_ms, team, extra_labels)
            self._enqueue(submission)
        except PromlakeError as error:
            self.note_failure(error)
            raise
        return submission.future

    def check_body_size(self, size_bytes: int) -> None:
        """A write never gets 413, which vmagent retries for ever, or 429, on which Prometheus drops it."""
        limit = self._settings.max_write_body_size
        if size_bytes > limit:
            error = TooLargeError(
                f"the body is larger than max_write_body_size ({format_bytes(limit)}). "
                "Send smaller batches or raise the setting"
            )
            self.note_failure(error)
            raise error

    def note_refusal(self, refusal: Refusal) -> None:
        """Counts and logs points that were refused before they came here."""
        self._metrics.refused.labels(refusal.reason).inc(refusal.points)
        self._refusal_log.note(refusal.reason, refusal.metric, refusal.message)

    def reconfigure(self, settings: IngestSettings) -> None:
        self._settings = settings

    def close(self) -> None:
        """Stores what is queued, and turns away what comes later."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        for thread in self._threads:
            thread.join()

    def _enqueue(self, submission: _Submission) -> None:
        limit = self._settings.max_write_queue_size
        with self._changed:
            if self._is_closed:
                raise RetryLaterError("the server is shutting down; send the request again")
            is_full = self.queued_bytes > 0 and self.queued_bytes + len(submission.body) > limit
            if is_full or len(self._queue) >= _MAX_QUEUED_REQUESTS:
                raise RetryLaterError(
                    f"writes arrive faster than they are stored: the queue is at max_write_queue_size "
                    f"({format_bytes(limit)}) or {_MAX_QUEUED_REQUESTS} requests. Send the request again"
                )
            self._queue.append(submission)
            self.queued_bytes += len(submission.body)
            self._changed.notify()

    def _keep_decoding(self) -> None:
        while self._decode_next():
            pass
        self._bucket_waits.shutdown()
        self._lookups.shutdown()
        self.teams.close()
        self._group.close()

    def _keep_storing(self) -> None:
        while group := self._group.take():
            self._store_or_fail(group)
            del group  # An idle thread must not keep its last requests alive.

    def _store_or_fail(self, group: list[tuple[_Submission, WriteRequest]]) -> None:
        try:
            self._store_group(group)
        except Exception as error:
            self._deduplicator.undo()
            left = [member for member in group if not member[0].future.done()]
            is_shared = isinstance(error, RetryLaterError) and not isinstance(error, BucketError)
            if len(group) == 1 or is_shared:
                self._fail([submission for submission, _ in left], error)
            else:  # The fault may be one request's. Storing a sample twice does no harm.
                for member in left:
                    self._store_or_fail([member])

    def _decode_next(self) -> bool:
        """False once the queue is closed and empty."""
        with self._changed:
            while not self._queue:
                if self._is_closed:
                    return False
                self._changed.wait()
            submission = self._queue.popleft()
        if not submission.future.set_running_or_notify_cancel():
            self._release(submission)
            return True
        try:
            request, link = self._decode(submission), self._store.bucket_link
            judging = self.teams.screen(submission.team, request) if submission.team else None
            waits = [judging] if judging else []
            if link is not None and (
                link.admission.must_wait_for(request.to_batch()) or _overlaps_bucket(request, link.admission)
            ):
                wait = functools.partial(self._wait_for_bucket, submission, request, link.admission)
                self._bucket_waits.submit(self._add_after, [*waits, wait], submission, request)
                return True
            if waits:
                self.teams.thread.submit(self._add_after, waits, submission, request)
                return True
        except Exception as error:
            self._fail([submission], error)
        else:
            self._group.add((submission, request), request.point_count, request.decompressed_bytes)
        return True

    def _wait_for_bucket(
        self, submission: _Submission, request: WriteRequest, admission: "Admission"
    ) -> None:
        admission.wait_for(request.to_batch(), submission.arrived_at)
        if _overlaps_bucket(request, admission):  # The storing thread then finds the rows in the caches.
            self._deduplicator.look_up(request, Question(np.ones(len(request.fingerprints), np.bool_)))

    def _add_after(
        self, waits: list[Callable[[], None]], submission: _Submission, request: WriteRequest
    ) -> None:
        try:
            # Waiting writes keep their room in the queue, so they give way when it fills.
            if self.queued_bytes - len(submission.body) > self._settings.max_write_queue_size // 2:
                raise RetryLaterError(
                    "too many late writes are waiting for the bucket or the disk. Send the request again"
                )
            for wait in waits:
                wait()
        except Exception as error:
            self._fail([submission], error)
        else:
            self._group.add((submission, request), request.point_count, request.decompressed_bytes)

    def _decode(self, submission: _Submission) -> WriteRequest:
        settings = self._settings
        request, labels = self._decoder.decode(
            submission.body, submission.encoding, submission.is_v2, settings
        )
        if submission.is_from_rule:
            return request
        if settings.ha_replica_label:
            request.replicas = take_replicas(request, labels)
        if submission.extra_labels:
            add_extra_labels(request, submission.extra_labels)
        request.gaps_ms = submission.gaps_ms
        if not self._relabeller.follows(settings):
            self._relabeller = Relabeller(settings)
        is_trusted = not (submission.team and submission.team.selectors)
        self._relabeller.apply(request, now_ms(), is_trusted)
        return request

    def _store_group(self, group: list[tuple[_Submission, WriteRequest]]) -> None:
        filtered: list[tuple[_Submission, WriteRequest]] = []
        questions = []

        def store_filtered() -> None:
            if filtered:
                self._append(filtered)
                filtered.clear()

        for submission, request in group:
            left = self._deduplicator.filter(request, submission.answer, store_filtered)
            if isinstance(left, Question):
                questions.append((submission, request, left))
            else:
                filtered.append((submission, left))
        store_filtered()
        for submission, request, question in questions:
            self._ask(submission, request, question)

    def _ask(self, submission: _Submission, request: WriteRequest, question: Question) -> None:
        def look_up() -> None:
            submission.answer = self._deduplicator.look_up(request, question)

        try:
            link = self._store.bucket_link
            is_in_bucket = link is not None and link.admission.has_evicted_neighbours(request.to_batch())
            with self._changed:
                if not self._is_closed:
                    thread = self._bucket_waits if is_in_bucket else self._lookups
                    thread.submit(self._add_after, [look_up], submission, request)
                    return
            look_up()
        except Exception as error:
            self._fail([submission], error)
        else:
            self._store_or_fail([(submission, request)])

    def _append(self, group: list[tuple[_Submission, WriteRequest]]) -> None:
        batches = [request.to_batch() for _, request in group]
        self._deduplicator.save_claims(batches)
        results = self._store.append(batches)
        self._deduplicator.confirm([request for _, request in group], results)
        for (submission, request), result in zip(group, results, strict=True):
            if request.metadata_digests is not None:
                self._decoder.known_metadata.remember(request.metadata_digests)
            outcome = self._account_for(submission, request, result)
            self._metrics.duration.observe(time.monotonic() - submission.arrived_at)
            self._release(submission)
            submission.future.set_result(outcome)

    def _account_for(
        self, submission: _Submission, request: WriteRequest, result: WriteResult
    ) -> WriteOutcome:
        written = dict.fromkeys(Table, 0) | result.written
        for table, count in written.items():
            if count:
                self._metrics.written[table].inc(count)
        for reason, count in request.discarded_by_reason.items():
            self._metrics.discarded.labels(reason).inc(count)
        for table, count in request.discarded_by_table.items():
            written[table] += count
        stale_histograms = min(request.stale_histograms, written[Table.SAMPLES])
        written[Table.SAMPLES] -= stale_histograms
        written[Table.HISTOGRAMS] += stale_histograms

        for refusal in request.refusals:  # The store logs its own.
            self._refusal_log.note(refusal.reason, refusal.metric, refusal.message)
        # As in Prometheus, a collision is logged but does not fail a rule.
        refusals = request.refusals + result.refusals + ([] if submission.is_from_rule else result.collisions)
        self._metrics.requests["partly_refused" if refusals else "stored"].inc()
        for refusal in refusals:
            self._metrics.refused.labels(refusal.reason).inc(refusal.points)
        if not submission.is_v2:  # Its sender would count all the samples as failed.
            refusals = [refusal for refusal in refusals if refusal.reason != "invalid_exemplar"]
        lines = [refusal.line for refusal in refusals]
        stored, overlapping = sum(result.written.values()), request.discarded_by_reason["ha_overlap"]
        return WriteOutcome(written, "\n".join(lines) or None, stored, overlapping)

    def _fail(self, submissions: list[_Submission], error: Exception) -> None:
        if not isinstance(error, PromlakeError):
            logger.error("A write failed", exc_info=error)
        for submission in submissions:
            self.note_failure(error)
            self._release(submission)
            submission.future.set_exception(error)

    def note_failure(self, error: Exception) -> None:
        self._metrics.count_failure(error)
        if isinstance(error, BadInputError | UnsupportedMediaError):
            self._refusal_log.note("whole_request", str(error), str(error))

    def _release(self, submission: _Submission) -> None:
        with self._changed:
            self.queued_bytes -= len(submission.body)


def _overlaps_bucket(request: WriteRequest, admission: "Admission") -> bool:
    """Whether it is an import that must be compared with rows which only the bucket has."""
    return request.gaps_ms is not None and admission.has_evicted_neighbours(request.to_batch())


def _encoding_of(content_encoding: str) -> str:
    """As in Prometheus, a missing header means Snappy."""
    encoding = content_encoding.strip().lower() or "snappy"
    if encoding not in ENCODINGS:
        raise UnsupportedMediaError(
            f"Content-Encoding {encoding[:100]!r} is not supported: use snappy or zstd"
        )
    return encoding


@functools.lru_cache(maxsize=16)
def _is_v2(content_type: str) -> bool:
    """As in Prometheus, a missing header means 1.0."""
    media_type, *parameters = content_type.split(";")
    message = "prometheus.WriteRequest"
    for parameter in parameters:
        name, _, value = parameter.partition("=")
        if name.strip().lower() == "proto":
            message = value.strip().strip('"')
    if media_type.strip().lower() not in ("", "application/x-protobuf") or message not in _IS_V2_BY_MESSAGE:
        raise UnsupportedMediaError(
            f"Content-Type {content_type[:100]!r} is not supported: use application/x-protobuf for remote "
            "write 1.0, or application/x-protobuf;proto=io.prometheus.write.v2.Request for 2.0"
        )
    return _IS_V2_BY_MESSAGE[message]
