"""Gets one query's shards evaluated: on Ray if it can, else here, and with the same results."""

import logging
import pickle
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import NamedTuple

from promlake.common.errors import RetryLaterError
from promlake.query.engine.context import Context
from promlake.query.meter import Meter
from promlake.storage.read.selection import Selection

from .cluster import RayCluster, TaskLostError
from .metrics import RayMetrics
from .settings import RaySettings
from .shards import SeriesRange, Shard, ShardContext, ShardResult, evaluate
from .tasks import MissingData, ShardTask, TaskResult

logger = logging.getLogger(__name__)

# One to run and one to follow it.
_TASKS_PER_CPU = 2
_MOST_PENDING_TASKS = 512
# A fingerprint and a group.
_SENT_SERIES_BYTES = 24
_WAIT_SECONDS = 0.02


class _PendingShard(NamedTuple):
    """`task` is None for a shard that was not sent."""

    shard: Shard
    size_bytes: int
    task: tuple[int, Future[bytes]] | None


class Dispatcher:
    """Only the query's own thread uses it."""

    def __init__(
        self, cluster: RayCluster, metrics: RayMetrics, settings: RaySettings, access: bytes, context: Context
    ) -> None:
        """`access` is a pickled `BucketAccess`."""
        self.task_samples = settings.ray_task_samples
        # For results on their way. A fold's state, or an operator's input, may take as much again.
        self.room_bytes = context.held_bytes
        self._cluster, self._metrics, self._access = cluster, metrics, access
        self._timeout_seconds = settings.ray_task_timeout.total_seconds()
        self._context, self._meter = context, context.meter
        self._query = uuid.uuid4().hex
        self._has_used_ray = self._has_fallen_back = self._has_given_up = False

    def results(
        self, selection: Selection, shards: Iterable[Shard]
    ) -> Generator[tuple[Shard, ShardResult], None, None]:
        """In the order given, so timing changes no answer. Closing it cancels the pending tasks."""
        queue: deque[_PendingShard] = deque()
        pending_bytes = 0

        def oldest_result() -> Iterator[tuple[Shard, ShardResult]]:
            nonlocal pending_bytes
            yield queue[0].shard, self._result_of(queue[0], selection)
            self._meter.release(queue[0].size_bytes)
            pending_bytes -= queue.popleft().size_bytes

        try:
            for shard in shards:
                # What is sent or received exists twice for a moment: as arrays, and pickled.
                size_bytes = 2 * (shard.result_bytes + _SENT_SERIES_BYTES * len(shard.targets))
                while queue and (
                    len(queue) >= self._most_pending or pending_bytes + size_bytes > self.room_bytes
                ):
                    yield from oldest_result()
                self._context.checkpoint()
                self._meter.reserve(size_bytes)
                pending_bytes += size_bytes
                queue.append(_PendingShard(shard, size_bytes, self._send(shard, selection)))
            while queue:
                yield from oldest_result()
        finally:
            for pending in queue:
                self._cancel(pending)
            self._meter.release(pending_bytes)

    @contextmanager
    def here(self, shard: Shard, selection: Selection, counts_samples: bool = True) -> Iterator[ShardContext]:
        """For evaluating a shard on this server's own reader and threads."""
        meter = _ShardMeter(self._meter, counts_samples)
        series = SeriesRange(selection, shard.first, shard.end)
        context = ShardContext(shard, series, meter, self._context.scheduler)
        context.notes = self._context.notes
        yield context
        meter.release(meter.memory_bytes)

    @property
    def _most_pending(self) -> int:
        return min(_TASKS_PER_CPU * self._cluster.cpus, _MOST_PENDING_TASKS)

    def _send(self, shard: Shard, selection: Selection) -> tuple[int, Future[bytes]] | None:
        if self._has_given_up or shard.wanted is None:
            return None
        if obstacle := self._cluster.obstacle():
            self._fall_back("unavailable", obstacle)
            return None
        task = ShardTask(
            self._access,
            self._query,
            shard,
            selection.fingerprints[shard.first : shard.end],
            self._meter.max_samples - self._meter.samples,
            self._meter.memory_limit_bytes,
            self._context.reader.within,
        )
        return self._cluster.submit(pickle.dumps(task, pickle.HIGHEST_PROTOCOL))

    def _result_of(self, pending: _PendingShard, selection: Selection) -> ShardResult:
        outcome = None if pending.task is None else self._wait_for(pending.task[1])
        if outcome is not None:
            if unseen := outcome.missing.beyond(MissingData.of(self._context.reader)):
                self._metrics.tasks.labels("failed").inc()
                self._fall_back("incomplete", f"a task could not read all of its data: {unseen}")
            else:
                return self._accept(outcome)
        self._cancel(pending)
        with self.here(pending.shard, selection) as context:
            return evaluate(pending.shard, context)

    def _wait_for(self, result: Future[bytes]) -> TaskResult | None:
        started = time.monotonic()
        while not self._has_given_up and not wait([result], _WAIT_SECONDS).done:
            self._context.checkpoint()
            if time.monotonic() > started + self._timeout_seconds:
                self._has_given_up = True
                self._cluster.note_stall(started, self._timeout_seconds)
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

    def _accept(self, outcome: TaskResult) -> ShardResult:
        self._metrics.tasks.labels("stopped" if outcome.partial is None else "done").inc()
        if not self._has_used_ray:
            self._has_used_ray = True
            self._metrics.queries.inc()
        self._meter.add_remote_task(outcome.seconds, outcome.peak_memory_bytes)
        # If a limit stopped the task, one of these two raises the guard's own refusal.
        self._meter.add_rows(outcome.rows)
        if outcome.peak_memory_bytes > self._meter.memory_limit_bytes:
            self._meter.reserve(outcome.peak_memory_bytes)
        if outcome.partial is None:
            raise outcome.error or RetryLaterError("The limits changed while the query ran. Try again.")
        self._context.notes.merge(outcome.notes)
        return outcome.partial

    def _cancel(self, pending: _PendingShard) -> None:
        if pending.task is not None and self._cluster.cancel(pending.task[0]):
            self._metrics.tasks.labels("cancelled").inc()

    def _fall_back(self, reason: str, explanation: str) -> None:
        if not self._has_fallen_back:
            self._has_fallen_back = True
            self._metrics.fallbacks.labels(reason).inc()
            logger.warning("A query for Ray runs here instead, wholly or in part, since %s", explanation)


class _ShardMeter(Meter):
    """Passes all on to the query's meter, and knows how much of its memory is this shard's."""

    def __init__(self, meter: Meter, counts_samples: bool) -> None:
        super().__init__()
        self._meter, self._counts_samples = meter, counts_samples
        self.memory_limit_bytes = meter.memory_limit_bytes

    def add_samples(self, count: int) -> None:
        if self._counts_samples:
            self._meter.add_samples(count)

    def add_rows(self, counts: Mapping[int, int]) -> None:
        if self._counts_samples:
            self._meter.add_rows(counts)

    def reserve(self, size_bytes: int) -> None:
        self._meter.reserve(size_bytes)
        super().reserve(size_bytes)

    def release(self, size_bytes: int) -> None:
        self._meter.release(size_bytes)
        super().release(size_bytes)
