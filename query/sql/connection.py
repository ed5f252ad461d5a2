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
from promlake.common.units import DAY_MS

from .cursors import CursorSnapshots
from .database import open_database
from .files.filesystem import add_listed_files
from .files.snapshot import Snapshot
from .identity import are_one_series
from .messages import IncompleteAnswerWarning, Summary
from .quoting import FIRST_TIME_US, LAST_TIME_US, literal
from .relations import Scope, relation_sql

PLAN_FUNCTION = "promlake_plan"
_ONE_SERIES_FUNCTION = "promlake_is_one_series"
VIEWS = ("samples", "series", "histograms", "exemplars", "metadata")
TABLE_MACROS = ("samples_between", "histograms_between", "exemplars_between", "metric_table", "counter_steps")

# One series' increase over a list of its values in time order. After a reset, it counts from zero.
_INCREASE = """list_sum(list_transform(list_zip(readings[:-2], readings[2:]),
    lambda pair: CASE WHEN pair[2] < pair[1] THEN pair[2] ELSE pair[2] - pair[1] END))"""
_MIXED_SERIES = (
    "increase() and rate() need one series in each group, and each of its samples once: "
    "group by metric and labels, or sum the increase column of counter_steps()"
)
_PRESENT = "FILTER (value IS NOT NULL)"
# A series may have another id on another date. Only such groups are looked up.
_HAS_SEVERAL_IDS = f"""CASE WHEN min(series_id) {_PRESENT} < max(series_id) {_PRESENT}
    THEN NOT {_ONE_SERIES_FUNCTION}(current_connection_id(), list_distinct(
        list([floor(epoch_ms(ts) / {DAY_MS})::BIGINT, series_id]) {_PRESENT})) END"""
_SECONDS = f"(nullif(epoch_ms(max(ts) {_PRESENT}) - epoch_ms(min(ts) {_PRESENT}), 0) / 1000)"


def _increase_unless(is_mixed: str) -> str:
    return f"""CASE WHEN list_unique(list(ts) {_PRESENT}) < count(ts) {_PRESENT} OR {is_mixed}
        THEN error({literal(_MIXED_SERIES)})
        ELSE list_transform([list(value::DOUBLE ORDER BY ts) {_PRESENT}],
            lambda readings: {_INCREASE})[1] END"""


_MACROS = f"""
CREATE MACRO increase(value, ts) AS {_increase_unless(_HAS_SEVERAL_IDS)},
    (value, ts, series) AS {_increase_unless(f"min(hash(series)) {_PRESENT} < max(hash(series)) {_PRESENT}")};
CREATE MACRO rate(value, ts) AS increase(value, ts) / {_SECONDS},
    (value, ts, series) AS increase(value, ts, series) / {_SECONDS};
CREATE MACRO bucket(ts, width) AS time_bucket(width::INTERVAL, ts::TIMESTAMP) AT TIME ZONE 'UTC';
"""

# Called with a cursor's id and a value that changes with each of its queries. Empty: the one that is running.
SnapshotSource = Callable[[int, str], Snapshot]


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
    connection: duckdb.DuckDBPyConnection, snapshot_for: SnapshotSource, allow_partial: bool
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
            return are_one_series(snapshot_for(cursors[0].as_py(), "").sources(), groups.combine_chunks())

    connection.create_function(
        _ONE_SERIES_FUNCTION,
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
    return ";\n".join([*statements, _MACROS])


def _required(expression: str, message: str) -> str:
    return f"coalesce({expression}, error({literal(message)}))"
