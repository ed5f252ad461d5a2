"""A DuckDB connection with promlake's views and macros.

DuckDB binds a view again for each query. These views call back into Python at that moment for their SQL,
so a connection is always current, and a macro can have a column for each label.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import duckdb
import orjson
import pyarrow as pa
from duckdb.func import PythonUDFType

from promlake.common.errors import IncompleteAnswerError

from .counters import ONE_SERIES_FUNCTION, are_one_series, counter_macros
from .database import open_database
from .messages import IncompleteAnswerWarning, Summary
from .quoting import FIRST_TIME_US, LAST_TIME_US, literal
from .relations import Call, Scans
from .scans import Scan, add_sources

PLAN_FUNCTION = "promlake_plan"
VIEWS = ("samples", "series", "histograms", "exemplars", "rollups", "metadata")
RANGE_MACROS = ("samples_between", "histograms_between", "exemplars_between", "rollups_between")
METRIC_MACROS = ("metric_table", "metric_rollups", "counter_steps")
TABLE_MACROS = (*RANGE_MACROS, *METRIC_MACROS, "promql", "gpu_usage", "job_report")

_BUCKET_MACRO = """
    CREATE MACRO bucket(ts, width) AS time_bucket(width::INTERVAL, ts::TIMESTAMP) AT TIME ZONE 'UTC'"""


class Statements(Protocol):
    """Those that a connection's cursors are running."""

    def scans_of(self, cursor: int, query: str) -> Scans:
        """`query` changes with each of the cursor's queries. Empty: the one that is running."""

    def scan_numbered(self, number: int) -> Scan: ...


class OneStatement:
    def __init__(self, scans: Scans) -> None:
        self._scans = scans

    def scans_of(self, cursor: int, query: str) -> Scans:
        return self._scans

    def scan_numbered(self, number: int) -> Scan:
        return self._scans.by_number[number]


def connect(
    location: str | os.PathLike[str], *, allow_partial: bool = False, **settings: Any
) -> duckdb.DuckDBPyConnection:
    """Open a data directory, or a bucket by its URL, for SQL. It is only read, so servers may be running.

    Each query sees all that was acknowledged before it began. Times are in UTC. `settings` are the
    server's own about a bucket, such as `object_store_options` and `writer_token_file`.

    A query whose answer may be incomplete, as with a writer down, fails. With `allow_partial`, or with
    `unreachable_writers="warn"`, it gives a Python warning instead.
    """

    def on_gap(gap: str) -> None:
        if not allow_partial and settings.get("unreachable_writers") != "warn":
            raise IncompleteAnswerError(Summary(gaps=gap).refusal)
        warnings.warn(gap, IncompleteAnswerWarning, stacklevel=2)

    return open_location(location, settings, on_gap)


def open_location(
    location: str | os.PathLike[str], settings: dict[str, Any], on_gap: Callable[[str], None]
) -> duckdb.DuckDBPyConnection:
    """`on_gap` is told, on any thread, each reason why a query's answer may be incomplete. It may raise."""
    from .cursors import Cursors  # A server's worker does without storage and its kernels.

    cursors = Cursors(location, settings, on_gap)
    connection = open_database(temp_directory=f"{cursors.scratch}/spill")
    add_model(connection, cursors)
    return connection


def add_model(connection: duckdb.DuckDBPyConnection, statements: Statements) -> None:
    # Defining a view binds it, which must read nothing.
    current: Statements = OneStatement(Scans(lambda *question: []))

    def plan(cursor: int, query: str, call: str) -> str:
        return current.scans_of(cursor, query).sql_of(Call(*orjson.loads(call)))

    def is_one_series(cursors: pa.ChunkedArray, groups: pa.ChunkedArray) -> pa.Array:
        return are_one_series(current.scans_of(cursors[0].as_py(), "").ask, groups.combine_chunks())

    connection.create_function(
        ONE_SERIES_FUNCTION,
        is_one_series,
        ["UBIGINT", "BIGINT[][]"],
        "BOOLEAN",
        type=PythonUDFType.ARROW,
        side_effects=True,
    )
    connection.create_function(PLAN_FUNCTION, plan, ["UBIGINT", str, str], "VARCHAR", side_effects=True)
    add_sources(connection, statements.scan_numbered)
    connection.execute(_definitions())
    current = statements


def _definitions() -> str:
    always = f"{FIRST_TIME_US}, {LAST_TIME_US}"
    between = ", ".join(
        _required(f"epoch_us({name}::TIMESTAMPTZ)", f"{name} must be a finite time")
        for name in ("start_time", "end_time")
    )
    metric = _required("metric::VARCHAR", "metric must be a metric's name")
    metric_if_any = f"CASE WHEN relation IN {METRIC_MACROS} THEN {metric} END"
    query = _required("expression::VARCHAR", "expression must be a PromQL query")
    job = ", ".join(_required(f"{name}::VARCHAR", f"{name} must be a name") for name in ("team", "job"))
    seconds = "coalesce(TRY_CAST(step::VARCHAR AS DOUBLE), epoch(TRY_CAST(step::VARCHAR AS INTERVAL)))"
    step_ms = _required(f"round(1000 * {seconds})::BIGINT", "step must be a duration, such as '5m'")

    def source(*call: str) -> str:
        query_key = "concat(txid_current(), '/', current_query_id())"
        arguments = f"current_connection_id(), {query_key}, json_array({', '.join(call)})::VARCHAR"
        return f"FROM query({PLAN_FUNCTION}({arguments}))"

    statements = [f"CREATE VIEW {name} AS {source(literal(name), 'NULL', always)}" for name in VIEWS]
    statements += (
        f"CREATE MACRO {name}(start_time, end_time) AS TABLE"
        f" {source(literal(name.removesuffix('_between')), 'NULL', between)}"
        for name in RANGE_MACROS
    )
    statements += (
        f"CREATE MACRO {name}(metric) AS TABLE ({source(literal(name), metric, always)}),"
        f" (metric, start_time, end_time) AS TABLE {source(literal(name), metric, between)}"
        for name in METRIC_MACROS
    )
    statements += [
        "CREATE MACRO promql(expression, start_time, end_time, step) AS TABLE"
        f" {source(literal('promql'), query, between, step_ms)}",
        "CREATE MACRO gpu_usage(start_time, end_time) AS TABLE"
        f" {source(literal('gpu_usage'), 'NULL', between)}",
        "CREATE MACRO job_report(team, job, start_time, end_time) AS TABLE"
        f" {source(literal('job_report'), f'[{job}]', between)}",
        "CREATE MACRO promlake_scan(relation, metric, start_time, end_time, label_names,"
        " metric_like := NULL, hidden_columns := []) AS TABLE"
        f" {source('relation', metric_if_any, between, '0, label_names, metric_like, hidden_columns')}",
    ]
    return ";\n".join([*statements, counter_macros(), _BUCKET_MACRO])


def _required(expression: str, message: str) -> str:
    return f"coalesce({expression}, error({literal(message)}))"
