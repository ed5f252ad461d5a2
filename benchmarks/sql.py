"""One metric's hour through `samples_between`: against ten times the history, and against the raw files."""

import math
import shutil
import statistics
import time

import duckdb

from promlake.common.units import HOUR_MS, format_time
from promlake.model.tables import Table
from promlake.query import connect
from promlake.query.sql.quoting import literal
from promlake.server.demo.fleet import Fleet
from promlake.storage.layout import Layout

from .bench import Bench, WrongAnswerError
from .contenders import Contender, Promlake
from .feeding import preload, start_of_history
from .results import figure

ONE_HOUR = figure("SQL: one metric, one hour", "s")
WITH_HISTORY = figure("SQL: with ten times the history, relative", "", 1.5)
AGAINST_RAW = figure("SQL: relative to a hand-written query on the raw files", "", 2)

_ROUNDS = 51
_AGGREGATE = "SELECT count(value), avg(value) FROM {} WHERE metric = 'DCGM_FI_DEV_POWER_USAGE'"


def run(bench: Bench) -> None:
    nodes, hours = bench.sized("nodes", 2, 50, 200), bench.sized("hours", 1, 1, 3)
    start_ms = start_of_history(10 * hours * HOUR_MS)
    between = f"samples_between('{format_time(start_ms)}', '{format_time(start_ms + HOUR_MS)}')"

    def measure(server: Contender) -> None:
        fleet = Fleet(nodes, start_ms, metrics="DCGM_.*")
        short, long = server.data_directory.with_name("short"), server.data_directory
        for history_hours in (hours, 10 * hours):
            server.start()
            preload(bench, server, fleet, start_ms + history_hours * HOUR_MS)
            server.flush()
            server.stop()
            if not short.exists():
                shutil.copytree(long, short)

        files = literal(f"{Layout(long).sealed(Table.SAMPLES, start_ms // HOUR_MS)}/*.parquet")
        short_seconds, long_seconds, raw_seconds = _median_seconds(
            (connect(short), _AGGREGATE.format(between)),
            (connect(long), _AGGREGATE.format(between)),
            (duckdb.connect(), _AGGREGATE.format(f"read_parquet({files}, hive_partitioning = false)")),
        )
        bench.record(ONE_HOUR, long_seconds)
        bench.record(WITH_HISTORY, long_seconds / short_seconds)
        bench.record(AGAINST_RAW, long_seconds / raw_seconds)

    bench.measure(measure, only=[Promlake])


def _median_seconds(*queries: tuple[duckdb.DuckDBPyConnection, str]) -> list[float]:
    """They take turns, so that noise falls on all alike. All must give one answer."""
    seconds: list[list[float]] = [[] for _ in queries]
    answers = []
    for _ in range(_ROUNDS):
        for times, (connection, query) in zip(seconds, queries, strict=True):
            started = time.perf_counter()
            answers += connection.execute(query).fetchall()
            times.append(time.perf_counter() - started)
    rows, mean = answers[0]
    if not rows or any(other[0] != rows or not math.isclose(other[1], mean) for other in answers):
        raise WrongAnswerError(f"the answers are empty or differ: {answers[: len(queries)]}")
    return [statistics.median(times) for times in seconds]
