"""Gets one query's pieces evaluated: on Ray if it can, else here, and with the same results."""

from __future__ import annotations

import logging
import pickle
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from promlake.common.errors import RetryLaterError
from promlake.query.engine.context import Context
from promlake.query.meter import Meter

from .cluster import TaskLostError
from .pieces import Partial, Piece, PieceContext, SeriesRange, evaluate
from .tasks import Gaps, Outcome, Task

if TYPE_CHECKING:
    from promlake.storage.read.selection import Selection

    from .offload import Offload

logger = logging.getLogger(__name__)

# One to run and one to follow it.
_TASKS_PER_CPU = 2
_MOST_TASKS_IN_FLIGHT = 512
# A fingerprint and a group.
_SENT_SERIES_BYTES = 24
_WAIT_SECONDS = 0.02


class _Flight(NamedTuple):
    """`task` is None for a piece that was not sent."""

    piece: Piece
    size_bytes: int
    task: tuple[int, Future[bytes]] | None


class Dispatcher:
    """Only the query's own thread uses it."""

    def __init__(self, offload: Offload, context: Context) -> None:
        self.task_samples = offload.settings.ray_task_samples
        # For results on their way. A fold's state, or an operator's input, may take as much again.
        self.room_bytes = context.held_bytes
        self._offload, self._cluster, self._metrics = offload, offload.cluster, offload.metrics
        self._context, self._meter = context, context.meter
        self._query = uuid.uuid4().hex
        self._has_used_ray = self._has_fallen_back = self._has_given_up = False

    def results(
        self, selection: Selection, pieces: Iterable[Piece]
    ) -> Generator[tuple[Piece, Partial], None, None]:
        """In the order given, so timing changes no answer. Closing it cancels the tasks in flight."""
        flights: deque[_Flight] = deque()
        flying_bytes = 0

        def land() -> Iterator[tuple[Piece, Partial]]:
            nonlocal flying_bytes
            yield flights[0].piece, self._result_of(flights[0], selection)
            self._meter.release(flights[0].size_bytes)
            flying_bytes -= flights.popleft().size_bytes

        try:
            for piece in pieces:
                # What is sent or received exists twice for a moment: as arrays, and pickled.
                size_bytes = 2 * (piece.result_bytes + _SENT_SERIES_BYTES * len(piece.targets))
                while flights and (
                    len(flights) >= self._depth or flying_bytes + size_bytes > self.room_bytes
                ):
                    yield from land()
                self._context.checkpoint()
                self._meter.reserve(size_bytes)
                flying_bytes += size_bytes
                flights.append(_Flight(piece, size_bytes, self._send(piece, selection)))
            while flights:
                yield from land()
        finally:
            for flight in flights:
                self._cancel(flight)
            self._meter.release(flying_bytes)

    @contextmanager
    def here(self, piece: Piece, selection: Selection, counts_samples: bool = True) -> Iterator[PieceContext]:
        """For evaluating a piece on this server's own reader and threads."""
        meter = _Borrowed(self._meter, counts_samples)
        context = PieceContext(
            piece, SeriesRange(selection, piece.first, piece.end), meter, self._context.scheduler
        )
        context.notes = self._context.notes
        yield context
        meter.release(meter.memory_bytes)

    @property
    def _depth(self) -> int:
        return min(_TASKS_PER_CPU * self._cluster.cpus, _MOST_TASKS_IN_FLIGHT)

    def _send(self, piece: Piece, selection: Selection) -> tuple[int, Future[bytes]] | None:
        if self._has_given_up or piece.wanted is None:
            return None
        if obstacle := self._offload.obstacle():
            self._fall_back("unavailable", obstacle)
            return None
        task = Task(
            self._offload.lake,
            self._query,
            piece,
            selection.fingerprints[piece.first : piece.end],
            self._meter.max_samples - self._meter.samples,
            self._meter.memory_limit_bytes,
        )
        return self._cluster.submit(pickle.dumps(task, pickle.HIGHEST_PROTOCOL))

    def _result_of(self, flight: _Flight, selection: Selection) -> Partial:
        outcome = None if flight.task is None else self._wait_for(flight.task[1])
        if outcome is not None:
            if unseen := outcome.gaps.beyond(Gaps.of(self._context.reader, flight.piece)):
                self._metrics.tasks.labels("failed").inc()
                self._fall_back("incomplete", f"a task could not read all of its data: {unseen}")
            else:
                return self._accept(outcome)
        self._cancel(flight)
        with self.here(flight.piece, selection) as context:
            return evaluate(flight.piece, context)

    def _wait_for(self, result: Future[bytes]) -> Outcome | None:
        timeout_seconds = self._offload.settings.ray_task_timeout.total_seconds()
        started = time.monotonic()
        while not self._has_given_up and not wait([result], _WAIT_SECONDS).done:
            self._context.checkpoint()
            if time.monotonic() > started + timeout_seconds:
                self._has_given_up = True
                self._offload.note_stall(started)
                self._fall_back("timeout", "a task did not end within ray_task_timeout")
        self._context.checkpoint()
        if not result.done():
            return None
        try:
            return pickle.loads(result.result())
        except TaskLostError as error:
            # Ray has already tried again, if that could help.
            self._has_given_up = True
            self._metrics.tasks.labels("failed").inc()
            self._fall_back("failed", f"a task failed: {error}")
            return None

    def _accept(self, outcome: Outcome) -> Partial:
        self._metrics.tasks.labels("stopped" if outcome.partial is None else "done").inc()
        if not self._has_used_ray:
            self._has_used_ray = True
            self._metrics.queries.inc()
        self._meter.add_remote_task(outcome.seconds, outcome.peak_memory_bytes)
        # If a limit stopped the task, one of these two raises the guard's own refusal.
        self._meter.add_samples(outcome.samples)
        if outcome.peak_memory_bytes > self._meter.memory_limit_bytes:
            self._meter.reserve(outcome.peak_memory_bytes)
        if outcome.partial is None:
            raise outcome.error or RetryLaterError("The limits changed while the query ran. Try again.")
        self._context.notes.merge(outcome.notes)
        return outcome.partial

    def _cancel(self, flight: _Flight) -> None:
        if flight.task is not None and self._cluster.cancel(flight.task[0]):
            self._metrics.tasks.labels("cancelled").inc()

    def _fall_back(self, reason: str, explanation: str) -> None:
        if not self._has_fallen_back:
            self._has_fallen_back = True
            self._metrics.fallbacks.labels(reason).inc()
            logger.warning("A query for Ray runs here instead, wholly or in part, since %s", explanation)


class _Borrowed(Meter):
    """Passes all on to the query's meter, and knows how much of its memory is this piece's."""

    def __init__(self, meter: Meter, counts_samples: bool) -> None:
        super().__init__()
        self._meter, self._counts_samples = meter, counts_samples

    @property
    def memory_limit_bytes(self) -> int:
        return self._meter.memory_limit_bytes

    def add_samples(self, count: int) -> None:
        if self._counts_samples:
            self._meter.add_samples(count)

    def reserve(self, size_bytes: int) -> None:
        self._meter.reserve(size_bytes)
        super().reserve(size_bytes)

    def release(self, size_bytes: int) -> None:
        self._meter.release(size_bytes)
        super().release(size_bytes)
