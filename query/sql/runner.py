"""The server's side of SQL: starts workers, watches their time and memory, and kills them.

This module imports no DuckDB, which never runs in the server's own process.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa
from prometheus_client import CollectorRegistry, Counter, Gauge

from promlake.common.errors import (
    BadInputError,
    ExecutionError,
    IncompleteAnswerError,
    OverLimitError,
    PromlakeError,
    QueryCancelledError,
    QueryTimeoutError,
    RetryLaterError,
    SamplesExpiredError,
)
from promlake.common.framing import Frame
from promlake.common.units import MIB, milliseconds
from promlake.query.meter import Meter

from .messages import Answer, Format, Parameters, Reply, Summary, WorkerRequest
from .process import Watch, Worker
from .settings import SqlSettings
from .source.reader_source import ReaderSource

logger = logging.getLogger(__name__)

MAX_QUERY_BYTES = MIB
# What the guard sets aside for a query. The rest is counted as the process grows.
STARTING_MEMORY_BYTES = 32 * MIB

_MAX_JSON_ROWS = 1_000_000
_OUTCOMES: dict[type[PromlakeError], str] = {
    BadInputError: "bad_input",
    ExecutionError: "failed",
    SamplesExpiredError: "failed",
    IncompleteAnswerError: "failed",
    RetryLaterError: "failed",
    OverLimitError: "out_of_memory",
    QueryTimeoutError: "timeout",
}
_ERRORS_BY_NAME = {kind.__name__: kind for kind in _OUTCOMES}


class SqlQuery(NamedTuple):
    """What a client sent. A `limit` of 0 is none."""

    text: str
    parameters: Parameters
    format: Format
    limit: int
    allow_partial: bool


class SqlRunner:
    """Thread-safe. The guard bounds how many queries run; one idle worker is kept for a while."""

    def __init__(self, settings: SqlSettings, registry: CollectorRegistry) -> None:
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

    def max_rows_of(self, query: SqlQuery) -> int | None:
        """None if its result streams, whatever its size."""
        most = self._settings.sql_max_rows or (_MAX_JSON_ROWS if query.format is Format.JSON else 0)
        return min(filter(None, (query.limit, most)), default=None)

    def run(
        self, query: SqlQuery, source: ReaderSource, meter: Meter, on_result: Callable[[Summary], None]
    ) -> Iterator[bytes]:
        """The reply's body. `on_result` is called before its first piece."""
        settings, outcome, summary = self._settings, "stopped", None
        watch = Watch(meter, milliseconds(settings.sql_timeout))
        exchange = _Exchange(self._take(), source, watch)
        try:
            request = WorkerRequest(
                query=query.text,
                parameters=query.parameters,
                format=query.format,
                max_rows=self.max_rows_of(query),
                max_memory_bytes=min(settings.sql_max_memory, meter.memory_limit_bytes),
                max_spill_bytes=min(settings.sql_max_spill, exchange.worker.free_disk_bytes() // 2),
                threads=settings.sql_threads,
                allow_partial=query.allow_partial,
            )
            exchange.worker.send(Frame("query", request), watch)
            watch.follow(int(exchange.receive().fields), is_planned_for=len(self._workers) == 1)
            on_result(summary := Summary(**exchange.receive().fields))
            while (frame := exchange.receive()).kind == Reply.DATA:
                yield frame.body
                watch.restart_clock()  # Sending takes as long as the client does, which the guard bounds.
            outcome = "truncated" if summary.truncation else "success"
        except PromlakeError as error:
            outcome = _OUTCOMES.get(type(error), "stopped")
            if summary is not None and outcome != "stopped":
                logger.warning("A SQL result was broken off, which its client cannot be told: %r", str(error))
            raise
        finally:
            self._queries.labels(outcome).inc()
            watch.release()
            self._give_back(exchange.worker, exchange.has_ended)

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
            worker = Worker()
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


class _Exchange:
    """With a worker, about one query. The read's own thread answers it, so the guard meters that."""

    def __init__(self, worker: Worker, source: ReaderSource, watch: Watch) -> None:
        self.worker, self._source, self._watch = worker, source, watch
        self.has_ended = False
        # DuckDB keeps only the text of an error, so this has the first as it was raised.
        self._error: PromlakeError | None = None

    def receive(self) -> Frame:
        """The next frame that is neither a question nor a failure."""
        while (frame := self.worker.receive(self._watch)).kind == Reply.QUESTION:
            answer = self._answer(frame.fields)
            self.worker.send(answer, self._watch)
            if answer.kind == Answer.BLOCK:
                self._source.read_ahead(frame.fields[1])  # While DuckDB works on that one.
        self.has_ended = frame.kind in (Reply.DONE, Reply.FAILED)
        if self._error is not None:
            raise self._error
        if frame.kind == Reply.FAILED:
            name, message = frame.fields
            raise _ERRORS_BY_NAME[name](message)
        return frame

    def _answer(self, question: list) -> Frame:
        try:
            answer = self._source.ask(*question)
        except (QueryCancelledError, QueryTimeoutError):
            raise
        except PromlakeError as error:
            self._error = self._error or error
            return Frame(Answer.FAILED)
        if not isinstance(answer, pa.RecordBatch):
            return Frame(Answer.VALUE, answer)
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), answer.schema) as stream:
            stream.write_batch(answer)
        return Frame(Answer.BLOCK, body=sink.getvalue())
