"""The process that runs clients' SQL: `python -m promlake.query.sql SCRATCH`.

It sets DuckDB up once, and forks for each query, before that arrives. The child gives up its rights, waits
for its query, answers and exits, so nothing of one query is left for the next. It reads no stored file: the
server sends it the rows that it asks for. The worker ends when its input closes.

Four layers hold a query in, each in case the one before fails:
1. `check_statement` allows one SELECT, with no files as tables and only a few table functions.
2. `lock_down` denies DuckDB files, extensions, the network and changes of settings.
3. Process limits stop it from writing a file larger than its spill and, on Linux, from passing its memory.
4. Landlock stops it from reading data, from writing outside its spill folder and, from Linux 6.7, TCP.
"""

import os
import select
import shutil
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa

from promlake.common import framing
from promlake.common.errors import IncompleteAnswerError, OverLimitError, PromlakeError
from promlake.common.framing import Frame
from promlake.common.units import MIB, format_bytes

from .channel import Channel
from .confinement import confine, limit_files, limit_memory
from .connection import OneStatement, add_model
from .database import error_type_of, message_of, open_database
from .formats import encode
from .messages import DATA_BYTES, Format, Reply, Summary, WorkerRequest
from .relations import Scans
from .running import Started, start_select
from .statement import check_statement

# Shares of a query's memory. The rest is for the scans, for what DuckDB does not count, and for encoding.
_DUCKDB_SHARE = 0.5
_RESULT_SHARE = 0.2
# A result up to this size is whole before its first byte, so that a failure can still be told.
_HELD_BEFORE_STREAMING_BYTES = 8 * MIB
# With less, a thread cannot spill.
_LEAST_THREAD_BYTES = 96 * MIB
# Address space that is taken without being used: each thread's stack, and the allocators' arenas.
_THREAD_STACK_BYTES, _LEAST_ADDRESS_BYTES = 8 * MIB, 256 * MIB
_IO_THREADS = 2
# DuckDB reads its limits when it starts, and imports some modules late.
_SYSTEM_PATHS = (
    "/proc/self/cgroup",
    "/proc/self/statm",
    "/sys/fs/cgroup",
    sysconfig.get_path("stdlib"),
    Path(pa.__file__).parents[1],
)
_MAX_MESSAGE_CHARACTERS = 4000
# A process's first query takes twice as long, in page faults. This one reads nothing.
_REHEARSAL = WorkerRequest(
    query="SELECT metric, sum(value) FROM samples WHERE false GROUP BY ALL UNION ALL SELECT '', 0",
    parameters=None,
    format=Format.JSON,
    max_rows=1,
    max_memory_bytes=_LEAST_ADDRESS_BYTES,
    max_spill_bytes=0,
    threads=1,
    allow_partial=False,
)


def main(scratch: str) -> None:
    # Only frames may reach the server, whatever a library prints.
    output = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    spill = Path(scratch, "spill")
    try:
        spill.mkdir()
        channel = Channel(sys.stdin.fileno(), output)
        connection = _set_up(spill, channel)
        while _run_in_child(connection, spill, channel):
            shutil.rmtree(spill)
            spill.mkdir()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _set_up(spill: Path, channel: Channel) -> duckdb.DuckDBPyConnection:
    """Without threads, which a fork would lose. A child starts its own once it is confined."""
    connection = open_database(
        threads=1,
        async_threads=0,
        temp_directory=str(spill),
        autoload_known_extensions=False,
        allow_community_extensions=False,
        allow_persistent_secrets=False,
        python_enable_replacements=False,
    )
    add_model(connection, OneStatement(Scans(channel.ask)))
    return connection


def _run_in_child(connection: duckdb.DuckDBPyConnection, spill: Path, channel: Channel) -> bool:
    """False if the child did not finish an answer."""
    child_gone, child_alive = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _serve(connection, spill, channel)
            os._exit(0)
        except ConnectionError:  # The server has left.
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(child_alive)
    ended = select.poll()
    ended.register(child_gone, select.POLLHUP)
    ended.register(sys.stdin, select.POLLHUP)
    if child_gone not in dict(ended.poll()):
        os.kill(child, signal.SIGKILL)
    os.close(child_gone)
    return os.waitpid(child, 0)[1] == 0


def _serve(connection: duckdb.DuckDBPyConnection, spill: Path, channel: Channel) -> None:
    confine(_SYSTEM_PATHS, spill)
    connection.execute(f"SET async_threads = {_IO_THREADS}")
    list(_result_frames(connection, _REHEARSAL, gaps=list))
    request = WorkerRequest(**framing.receive(sys.stdin.fileno()).fields)
    channel.send(Frame(Reply.STARTED, os.getpid()))
    try:
        _apply_limits(connection, request)
        for frame in _result_frames(connection, request, lambda: channel.ask("gaps")):
            channel.send(frame)
        channel.send_last(Frame(Reply.DONE))
    except (duckdb.Error, pa.ArrowException, PromlakeError, MemoryError, OSError) as error:
        kind, message = _explained(error, request)
        channel.send_last(Frame(Reply.FAILED, [kind.__name__, message[:_MAX_MESSAGE_CHARACTERS]]))


def _apply_limits(connection: duckdb.DuckDBPyConnection, request: WorkerRequest) -> None:
    threads = max(min(request.threads, request.max_memory_bytes // _LEAST_THREAD_BYTES), 1)
    limit_memory(
        max(request.max_memory_bytes, _LEAST_ADDRESS_BYTES) + (threads + _IO_THREADS) * _THREAD_STACK_BYTES
    )
    limit_files(request.max_spill_bytes)
    connection.execute(
        f"SET threads = {threads}; SET memory_limit = '{int(request.max_memory_bytes * _DUCKDB_SHARE)}B';"
        f" SET max_temp_directory_size = '{request.max_spill_bytes}B'"
    )
    lock_down(connection)


def lock_down(connection: duckdb.DuckDBPyConnection) -> None:
    """DuckDB keeps the right to its temporary folder."""
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")


def _result_frames(
    connection: duckdb.DuckDBPyConnection, request: WorkerRequest, gaps: Callable[[], Sequence[str]]
) -> Iterator[Frame]:
    check_statement(connection, request.query)
    started, truncation = _start(connection, request)
    summary = Summary(truncation, Summary.of_gaps(gaps()).gaps)
    if summary.warnings and request.format != Format.JSON and not request.allow_partial:
        raise (IncompleteAnswerError if summary.gaps else OverLimitError)(summary.refusal)
    yield Frame(Reply.RESULT, summary)
    rows = started.stream(gaps, summary)
    for piece in encode(connection, rows, Format(request.format), summary):
        for start in range(0, len(piece), DATA_BYTES):
            yield Frame(Reply.DATA, body=piece[start : start + DATA_BYTES])


def _start(connection: duckdb.DuckDBPyConnection, request: WorkerRequest) -> tuple[Started, str | None]:
    """The result, and why it was cut. One that may be cut is held whole, to say so before the first byte."""

    def start(most_rows: int, most_bytes: int) -> Started:
        # DuckDB binds a query twice. In one transaction `now()` stays the same, so PromQL runs only once.
        return start_select(
            lambda: connection.cursor().begin(), request.query, request.parameters, most_rows, most_bytes
        )

    held_bytes = int(request.max_memory_bytes * _RESULT_SHARE)
    if request.max_rows is None:
        return start(sys.maxsize, min(held_bytes, _HELD_BEFORE_STREAMING_BYTES)), None
    first, rest = start(request.max_rows, held_bytes)
    kept = first[: request.max_rows]
    cause = "by sql_max_rows or limit" if len(kept) < len(first) else "to fit sql_max_memory"
    remedy = "aggregate or narrow it" + (
        ", or ask for CSV, Arrow or Parquet" if request.format == Format.JSON else ""
    )
    return Started(
        kept, None
    ), None if rest is None else f"the result was cut at {len(kept):,} rows {cause}: {remedy}"


def _explained(error: Exception, request: WorkerRequest) -> tuple[type[PromlakeError], str]:
    # Errors that pass through Arrow or through the views' callback keep only their text.
    if isinstance(error, MemoryError | duckdb.OutOfMemoryException) or str(error).startswith("Out of Memory"):
        return OverLimitError, (
            f"the query needs more than {format_bytes(request.max_memory_bytes)} of memory, the lower of "
            f"sql_max_memory and max_query_memory, or more than {format_bytes(request.max_spill_bytes)} in "
            "TMPDIR (sql_max_spill). Narrow it with a metric and a time range, read rollups in place of "
            "samples, or raise those settings."
        )
    return error_type_of(error), message_of(error)
