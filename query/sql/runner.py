"""The server's side of SQL: starts workers, watches their time and memory, and kills them.

This module imports no DuckDB, which never runs in the server's own process.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge

from promlake.common.errors import (
    BadInputError,
    ExecutionError,
    IncompleteAnswerError,
    OverLimitError,
    PromlakeError,
    QueryTimeoutError,
    RetryLaterError,
)
from promlake.common.framing import Frame
from promlake.common.units import MIB, milliseconds
from promlake.query.meter import Meter

from .bucket.broker import Broker
from .bucket.leases import Leases
from .bucket.tier_listing import TierListing
from .files.listing import Listing
from .messages import Format, Reply, Summary, WorkerRequest
from .process import Watch, Worker
from .settings import SqlSettings

if TYPE_CHECKING:
    from promlake.storage.bucket.query_node.merged_store import MergedStore
    from promlake.storage.bucket.writer.tier import Tier

MAX_QUERY_BYTES = MIB
# What the guard sets aside for a query. The rest is counted as the process grows.
STARTING_MEMORY_BYTES = 64 * MIB

_ATTEMPTS = 4
# DuckDB can do next to nothing with less.
_LEAST_MEMORY_BYTES = 256 * MIB
_OUTCOMES: dict[type[PromlakeError], str] = {
    BadInputError: "bad_input",
    ExecutionError: "failed",
    IncompleteAnswerError: "failed",
    RetryLaterError: "failed",
    OverLimitError: "out_of_memory",
    QueryTimeoutError: "timeout",
}
_ERRORS_BY_NAME = {kind.__name__: kind for kind in _OUTCOMES}


class SqlRunner:
    """Thread-safe. The guard bounds how many queries run; one idle worker is kept for a while.

    A query node has a `lake`. A writer with a bucket has a `tier`, and `leases` for the query nodes.
    """

    def __init__(
        self,
        directory: Path,
        settings: SqlSettings,
        registry: CollectorRegistry,
        lake: MergedStore | None,
        tier: Tier | None,
    ) -> None:
        directory = directory.resolve()
        self._directory = directory if lake is None else None
        self._new_listing: Callable[[], Listing] | None = None
        self.leases: Leases | None = None
        if lake is not None:
            from .bucket.merged_listing import MergedListing

            self._new_listing = partial(MergedListing, lake)
        elif tier is not None:
            self._new_listing = partial(TierListing, directory, tier.writer_id, lambda: tier.objects)
            self.leases = Leases(directory, self._new_listing, registry)
        self._settings = settings
        self._lock = threading.Lock()  # Guards the next three.
        self._workers: set[Worker] = set()
        self._idle: tuple[Worker, threading.Timer] | None = None
        self._is_closed = False
        self._queries = Counter(
            "promlake_sql_queries", "SQL queries, by how they ended.", ["outcome"], registry=registry
        )
        for outcome in ("success", "truncated", "stopped", *_OUTCOMES.values()):
            self._queries.labels(outcome)
        workers = Gauge("promlake_sql_workers", "SQL workers, busy or idle.", registry=registry)
        workers.set_function(lambda: len(self._workers))

    def reconfigure(self, settings: SqlSettings) -> None:
        self._settings = settings

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            workers, idle = list(self._workers), self._idle
        for worker in workers:
            worker.kill()  # Whoever is reading from it then cleans up.
        if idle:
            self._retire(idle[0])
        if self.leases is not None:
            self.leases.close()

    def run(
        self,
        query: str,
        wanted: Format,
        limit: int,
        allow_partial: bool,
        meter: Meter,
        on_result: Callable[[Summary], None],
    ) -> Iterator[bytes]:
        """The reply's body. `on_result` is called before its first piece. A `limit` of 0 is none."""
        settings = self._settings
        request = WorkerRequest(
            query=query,
            format=wanted,
            max_rows=min(limit or settings.sql_max_rows, settings.sql_max_rows),
            max_memory_bytes=min(settings.sql_max_memory, max(meter.memory_limit_bytes, _LEAST_MEMORY_BYTES)),
            threads=settings.sql_threads,
            allow_partial=allow_partial,
        )
        watch = Watch(meter, milliseconds(settings.sql_timeout))
        outcome = "stopped"
        worker, is_reusable = self._take(), False
        try:
            for _ in range(_ATTEMPTS):  # A file may be replaced while the query runs.
                frame = self._attempt(worker, request, watch)
                if frame.kind != Reply.FAILED or frame.fields[0] != RetryLaterError.__name__:
                    break
            if frame.kind == Reply.RESULT:
                summary = Summary(**frame.fields)
                on_result(summary)
                watch.deadline = None  # Sending takes as long as the client does, which the guard bounds.
                while (frame := worker.receive(watch)).kind == Reply.DATA:
                    yield frame.body
                outcome = "truncated" if summary.truncation else "success"
            is_reusable = True
            if frame.kind == Reply.FAILED:
                name, message = frame.fields
                raise _ERRORS_BY_NAME[name](message)
        except PromlakeError as error:
            outcome = _OUTCOMES.get(type(error), "stopped")
            raise
        finally:
            self._queries.labels(outcome).inc()
            watch.release()
            self._give_back(worker, is_reusable)

    def _attempt(self, worker: Worker, request: WorkerRequest, watch: Watch) -> Frame:
        """The result is whole before its first frame, so no file is read after that."""
        with ExitStack() as stack:
            broker = None
            if self._new_listing is not None:
                broker = stack.enter_context(closing(Broker(self._new_listing(), worker.control)))
            worker.send(request)
            watch.pid = int(worker.receive(watch).fields)
            frame = worker.receive(watch)
            if broker is not None and broker.error is not None:
                raise broker.error
            return frame

    def _take(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise RetryLaterError("the server is stopping")
            idle, self._idle = self._idle, None
        if idle:
            idle[1].cancel()
            if idle[0].is_alive():
                return idle[0]
            self._give_back(idle[0], is_reusable=False)
        try:
            worker = Worker(self._directory, has_bucket=self._new_listing is not None)
        except OSError as error:
            raise RetryLaterError(
                f"cannot start a SQL worker, which needs a writable TMPDIR: {error}"
            ) from None
        with self._lock:
            self._workers.add(worker)
        return worker

    def _give_back(self, worker: Worker, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and self._idle is None and not self._is_closed:
                idle_seconds = self._settings.sql_worker_idle_time.total_seconds()
                timer = threading.Timer(min(idle_seconds, threading.TIMEOUT_MAX), self._retire, [worker])
                timer.daemon = True
                self._idle = (worker, timer)
                timer.start()
                return
            self._workers.discard(worker)
        worker.close()

    def _retire(self, worker: Worker) -> None:
        with self._lock:
            if self._idle is None or self._idle[0] is not worker:
                return
            self._idle[1].cancel()
            self._idle = None
        self._give_back(worker, is_reusable=False)
