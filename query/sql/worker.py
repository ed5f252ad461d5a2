"""The process that runs clients' SQL: `python -m promlake.query.sql SCRATCH DIRECTORY SOCKET`.

It imports DuckDB once, and forks for each query. The child takes a snapshot, gives up its rights, answers
and exits, so nothing of one query is left for the next. The worker ends when its input closes.
Over the socket, the server hands each query the channels through which it reads files that are elsewhere.
The server serves only the files that it listed for that query, and keeps the credentials to itself.
DIRECTORY is empty on a query node, and SOCKET where there is no bucket.

Four layers hold a query in, each in case the one before fails:
1. `check_statement` allows one SELECT, with no files as tables and only a few table functions.
2. `lock_down` denies DuckDB unlisted files, extensions, the network and changes of settings.
3. Process limits stop it from writing a byte to any file and, on Linux, from passing its memory limit.
4. Landlock stops it from creating or removing files, from reading other folders and, from Linux 6.7, TCP.
"""

import os
import select
import shutil
import signal
import socket
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from promlake.common import framing
from promlake.common.errors import (
    ExecutionError,
    IncompleteAnswerError,
    OverLimitError,
    PromlakeError,
    RetryLaterError,
)
from promlake.common.framing import Frame
from promlake.common.units import format_bytes

from .bucket.channel import CHANNELS, Channels
from .bucket.merged_snapshot import MergedSnapshot
from .confinement import confine, limit_memory
from .connection import add_model
from .counters import bind_query
from .database import error_type_of, is_about_a_missing_file, message_of, open_database
from .files.directory_snapshot import DirectorySnapshot, copies_folder, folders_read
from .files.filesystem import add_listed_files
from .files.snapshot import REMOTE, Ask, Snapshot
from .formats import BATCH_ROWS, encode
from .messages import DATA_BYTES, Format, Reply, Summary, WorkerRequest
from .statement import check_statement

# Shares of a query's memory. The rest is for what DuckDB does not count, and for encoding.
_DUCKDB_SHARE = 0.6
_RESULT_SHARE = 0.2
# Address space that each thread's stack takes without using it.
_THREAD_STACK_BYTES = 8 * 2**20
_IO_THREADS = 2
# DuckDB reads its limits when it starts, and imports some modules late.
_SYSTEM_PATHS = (
    "/proc/self/cgroup",
    "/sys/fs/cgroup",
    sysconfig.get_path("stdlib"),
    Path(pa.__file__).parents[1],
)
_MAX_MESSAGE_CHARACTERS = 4000


class _Setup(NamedTuple):
    scratch: str
    directory: Path | None
    control: socket.socket | None


def main(scratch: str, directory: str, descriptor: str) -> None:
    control = socket.socket(fileno=int(descriptor)) if descriptor else None
    setup = _Setup(scratch, Path(directory) if directory else None, control)
    # Only frames may reach the server, whatever a library prints.
    output = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")  # Those about gaps go into the reply.
    try:
        with suppress(ConnectionError):  # The server has closed our input.
            while _run_in_child(setup, WorkerRequest(**framing.receive(sys.stdin.fileno()).fields), output):
                shutil.rmtree(copies_folder(scratch), ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _run_in_child(setup: _Setup, request: WorkerRequest, output: int) -> bool:
    """False if the child did not finish its answer."""
    child_gone, child_alive = os.pipe()
    if (child := os.fork()) == 0:
        try:
            for frame in _frames(setup, request):
                framing.send(output, frame)
            os._exit(0)
        except BrokenPipeError:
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


def _frames(setup: _Setup, request: WorkerRequest) -> Iterator[Frame]:
    yield Frame(Reply.STARTED, os.getpid())
    try:
        snapshot, connection = _open(setup, request)
        check_statement(connection, request.query)
        rows, truncation = _fetch(connection, request)
        summary = Summary(truncation, "; ".join(snapshot.warnings()) or None)
        if summary.warnings and request.format != Format.JSON and not request.allow_partial:
            raise (IncompleteAnswerError if summary.gaps else OverLimitError)(summary.refusal)
        yield Frame(Reply.RESULT, summary)
        for piece in encode(connection, rows.to_reader(), Format(request.format), summary):
            for start in range(0, len(piece), DATA_BYTES):
                yield Frame(Reply.DATA, body=piece[start : start + DATA_BYTES])
        yield Frame(Reply.DONE)
    except (duckdb.Error, pa.ArrowException, PromlakeError, MemoryError, OSError) as error:
        kind, message = _explained(error, request)
        message = message.replace(f"{setup.directory}/", "") if setup.directory else message
        yield Frame(Reply.FAILED, [kind.__name__, message[:_MAX_MESSAGE_CHARACTERS]])


def _open(setup: _Setup, request: WorkerRequest) -> tuple[Snapshot, duckdb.DuckDBPyConnection]:
    """Takes the snapshot, and then confines this process and DuckDB to it."""
    ask: Ask | None = Channels(setup.control).ask if setup.control else None
    io_threads = CHANNELS if ask else _IO_THREADS
    snapshot: Snapshot
    if setup.directory:
        snapshot = local = DirectorySnapshot(setup.directory, setup.scratch, files_to_hold=0, tier=ask)
        local.prepare_all()  # The log's own bound covers this.
        ask, folders = local.ask, [*folders_read(setup.directory), Path(copies_folder(setup.scratch))]
    else:
        assert ask is not None
        snapshot, folders = MergedSnapshot(ask), []
    limit_memory(request.max_memory_bytes + (request.threads + io_threads) * _THREAD_STACK_BYTES)
    confine([*folders, *_SYSTEM_PATHS])

    connection = open_database(
        threads=request.threads,
        async_threads=io_threads,
        memory_limit=f"{int(request.max_memory_bytes * _DUCKDB_SHARE)}B",
        temp_directory="",
        autoload_known_extensions=False,
        allow_community_extensions=False,
        allow_persistent_secrets=False,
        python_enable_replacements=False,
    )
    add_model(connection, lambda cursor, query: snapshot, allow_partial=True)
    add_listed_files(connection, ask)
    lock_down(connection, [REMOTE])
    return snapshot, connection


def lock_down(connection: duckdb.DuckDBPyConnection, folders: list[str]) -> None:
    """DuckDB would still write to what it may read. The statement check and the OS prevent that."""
    connection.execute("SET allowed_directories = ?::VARCHAR[]", [folders])
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")


def _fetch(connection: duckdb.DuckDBPyConnection, request: WorkerRequest) -> tuple[pa.Table, str | None]:
    """The result, and why it was cut. It is whole, so that a failure or a cut comes before the first byte."""
    reader = bind_query(connection, request.query).to_arrow_reader(min(BATCH_ROWS, request.max_rows + 1))
    batches, rows, size_bytes, truncation = [], 0, 0, None
    for batch in reader:
        if size_bytes > request.max_memory_bytes * _RESULT_SHARE:
            truncation = f"the result was cut at {rows:,} rows to fit sql_max_memory: aggregate or narrow it"
            break
        batches.append(batch[: request.max_rows - rows])
        rows, size_bytes = rows + batches[-1].num_rows, size_bytes + batch.nbytes
        if batches[-1].num_rows < batch.num_rows:
            truncation = (
                f"the result was cut at {rows:,} rows by sql_max_rows or limit: aggregate or narrow it"
            )
            break
    return pa.Table.from_batches(batches, reader.schema), truncation


def _explained(error: Exception, request: WorkerRequest) -> tuple[type[PromlakeError], str]:
    # Errors that pass through Arrow or through the views' callback keep only their text.
    if isinstance(error, MemoryError | duckdb.OutOfMemoryException) or str(error).startswith("Out of Memory"):
        return OverLimitError, (
            f"the query needs more than {format_bytes(request.max_memory_bytes)} of memory, the lower of "
            "sql_max_memory and max_query_memory. Narrow it with samples_between and a metric, group by "
            "series_id before using labels, or raise those settings."
        )
    kind, message = error_type_of(error), message_of(error)
    if kind is ExecutionError and is_about_a_missing_file(error):
        return RetryLaterError, f"a file that the query needs is gone, or keeps being replaced. {message}"
    return kind, message
