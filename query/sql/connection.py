"""A DuckDB connection with promlake's views and macros.

DuckDB binds a view again for each query. These views call back into Python at that moment for their SQL,
so a connection is always current, and lists only the partitions that a query asks for.
"""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.func import PythonUDFType

from promlake.common.errors import IncompleteAnswerError

from .counters import ONE_SERIES_FUNCTION, are_one_series, counter_macros
from .cursors import CursorSnapshots
from .database import open_database
from .files.filesystem import add_listed_files
from .files.snapshot import Snapshot
from .messages import IncompleteAnswerWarning, Summary
from .quoting import FIRST_TIME_US, LAST_TIME_US, literal
from .relations import Scope, relation_sql

PLAN_FUNCTION = "promlake_plan"
VIEWS = ("samples", "series", "histograms", "exemplars", "metadata")
TABLE_MACROS = ("samples_between", "histograms_between", "exemplars_between", "metric_table", "counter_steps")

_BUCKET_MACRO = """
    CREATE MACRO bucket(ts, width) AS time_bucket(width::INTERVAL, ts::TIMESTAMP) AT TIME ZONE 'UTC'"""

# Called with a cursor's id and a value that changes with each of its queries. Empty: the one that is running.
SnapshotGetter = Callable[[int, str], Snapshot]


def connect(
    location: str | os.PathLike[str], *, allow_partial: bool = False, **settings: Any
) -> duckdb.DuckDBPyConnection:
    """Open a data directory, or a bucket by its URL, for SQL. It is only read, so servers may be running.

    Each query sees all that was acknowledged before it began. Times are in UTC. `settings` are the
    server's own about a bucket, such as `object_store_options` and `writer_token_file`.

    A query whose answer may be incomplete, as with a writer down, fails. With `allow_partial`, or with
    `unreachable_writers="warn"`, it gives a Python warning instead.
    """
    snapshots = CursorSnapshots(location, settings)
    connection = open_database(temp_directory=f"{snapshots.scratch}/spill")
    add_listed_files(connection, snapshots.ask_about)
    add_model(connection, snapshots.current, allow_partial or settings.get("unreachable_writers") == "warn")
    return connection


def add_model(
    connection: duckdb.DuckDBPyConnection, snapshot_for: SnapshotGetter, allow_partial: bool
) -> None:
    lock = threading.Lock()
    is_defined = False

    def plan(cursor: int, query: str, name: str, metric: str, start_us: int, end_us: int) -> str:
        scope = Scope(metric, max(start_us, FIRST_TIME_US), min(end_us, LAST_TIME_US))
        with lock:
            # Defining a view binds it, which must not list the history.
            snapshot = snapshot_for(cursor, query) if is_defined else None
            sql = relation_sql(snapshot, name, scope)
            gaps = snapshot.warnings() if snapshot else []
        if gaps and not allow_partial:
            raise IncompleteAnswerError(Summary(gaps="; ".join(gaps)).refusal)
        for warning in gaps:
            warnings.warn(warning, IncompleteAnswerWarning, stacklevel=2)
        return sql

    def is_one_series(cursors: pa.ChunkedArray, groups: pa.ChunkedArray) -> pa.Array:
        with lock:
            return are_one_series(snapshot_for(cursors[0].as_py(), "").writers(), groups.combine_chunks())

    connection.create_function(
        ONE_SERIES_FUNCTION,
        is_one_series,
        ["UBIGINT", "BIGINT[][]"],
        "BOOLEAN",
        type=PythonUDFType.ARROW,
        side_effects=True,
    )
    connection.create_function(
        PLAN_FUNCTION, plan, ["UBIGINT", str, str, str, int, int], "VARCHAR", side_effects=True
    )
    connection.execute(_definitions())
    is_defined = True


def _definitions() -> str:
    always = f"{FIRST_TIME_US}, {LAST_TIME_US}"
    between = ", ".join(
        _required(f"epoch_us({name}::TIMESTAMPTZ)", f"{name} must be a finite time")
        for name in ("start_time", "end_time")
    )
    metric = _required("metric::VARCHAR", "metric must be a metric's name")

    def source(name: str, arguments: str) -> str:
        query_key = "concat(txid_current(), '/', current_query_id())"
        return f"FROM query({PLAN_FUNCTION}(current_connection_id(), {query_key}, '{name}', {arguments}))"

    no_metric = literal("")
    statements = [f"CREATE VIEW {name} AS {source(name, f'{no_metric}, {always}')}" for name in VIEWS]
    for name in TABLE_MACROS:
        if name.endswith("_between"):
            body = source(name.removesuffix("_between"), f"{no_metric}, {between}")
            statements.append(f"CREATE MACRO {name}(start_time, end_time) AS TABLE {body}")
        else:
            statements.append(
                f"CREATE MACRO {name}(metric) AS TABLE ({source(name, f'{metric}, {always}')}),"
                f" (metric, start_time, end_time) AS TABLE {source(name, f'{metric}, {between}')}"
            )
    return ";\n".join([*statements, counter_macros(), _BUCKET_MACRO])


def _required(expression: str, message: str) -> str:
    return f"coalesce({expression}, error({literal(message)}))"
