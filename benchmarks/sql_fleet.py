"""SQL through a server with default limits: on two weeks, on ten times the GPUs, and with a full log."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import duckdb

from promlake.common.units import DAY_MS
from promlake.query.sql.quoting import literal
from promlake.server.demo.dcgm_metrics import GPUS_PER_NODE
from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS
from promlake.server.demo.sender import Sender

from . import gpu_reports
from .bench import Bench, WrongAnswerError
from .clients import Read, fetch
from .contenders import Contender, Promlake
from .feeding import start_of_history
from .gpu_history import ENERGY, UTILISATION, GpuHistory
from .long_range import history_size, start_with_long_history
from .results import figure
from .usage import Usage, cpu_seconds, wait_until_idle

MEAN = figure("Mean by team and day", "s")
AGAINST_RAW = figure("That, relative to a hand-written query on the raw files", "times", 1.5)
FILTERED_AGAINST_RAW = figure("The same where rollups cannot answer", "times")
GPU_HOURS = figure("GPU-hours by team and day", "s")
HOURS_AGAINST_RAW = figure("Those, relative to a hand-written query on the raw files", "times", 0.1)
SLOWEST_RECIPE = figure("The cookbook's slowest query", "s")
WIDER_TIME = figure("Ten times the GPUs: time", "times", 10)
WIDER_MEMORY = figure("Ten times the GPUs: peak memory, with the server's", "bytes")
FULL_LOG = figure("`SELECT 1`: CPU with a full log, relative to an empty one", "times", 2)
FIXED_COST = figure("`SELECT 1`", "s")

_ROUNDS, _SMALL_ROUNDS = 3, 21
_LOGGED_ROWS = {"tiny": 20_000, "quick": 2_000_000, "full": 15_000_000}
_MEAN = f"""SELECT labels['namespace'], date, avg(value) FROM samples
    WHERE metric = '{UTILISATION}' GROUP BY ALL ORDER BY ALL"""
# A test of the value keeps rollups from answering.
_FILTERED_MEAN = _MEAN.replace("GROUP BY", "AND value >= 0 GROUP BY")
_ENERGY = {
    "Energy by team, from `counter_steps`": f"""SELECT labels['namespace'], sum(increase)
        FROM counter_steps('{ENERGY}') GROUP BY ALL ORDER BY ALL""",
    "That, from `increase`": f"""SELECT namespace, sum(rise)
        FROM (SELECT namespace, increase(value, ts) AS rise
            FROM metric_table('{ENERGY}') GROUP BY namespace, UUID) GROUP BY ALL ORDER BY ALL""",
    "That, from rollups": f"""SELECT namespace, sum(increase)
        FROM metric_rollups('{ENERGY}') GROUP BY ALL ORDER BY ALL""",
}
# It sums each series' day before it joins the labels, which is the quickest way.
_RAW_MEAN = f"""SELECT labels['namespace'], date, sum(total) / sum(samples)
    FROM (SELECT date, series_id, sum(value) AS total, count(value) AS samples
        FROM read_parquet({{samples}}) WHERE metric = '{UTILISATION}' GROUP BY ALL)
    JOIN (FROM read_parquet({{series}}) WHERE metric = '{UTILISATION}') USING (date, series_id)
    GROUP BY ALL ORDER BY ALL"""

Rows = Sequence[Sequence[Any]]


def run(bench: Bench) -> None:
    nodes, days = history_size(bench)

    def measure(server: Contender) -> None:
        start_ms, _ = start_with_long_history(bench, server, nodes, days)
        _measure_reports(bench, server, start_ms, start_ms + days * DAY_MS)
        _measure_history(bench, server)
        server.stop()
        _measure_width(bench, server, nodes)
        _measure_log(bench, server, nodes)

    bench.measure(measure, only=[Promlake])


def _measure_reports(bench: Bench, server: Contender, start_ms: int, end_ms: int) -> None:
    def one_number_each(rows: Rows) -> Rows:
        return [(*row[:2], column, hours) for row in rows for column, hours in enumerate(row[2:])]

    assert isinstance(server, Promlake)
    server.wait_for_rollups()
    recipes = [_asking(server, query) for query in gpu_reports.cookbook(end_ms)]
    bench.record(SLOWEST_RECIPE, max(timeit.timeit(recipe, number=1) for recipe in recipes))
    raw = duckdb.connect(config={"threads": 2})
    by_hand = gpu_reports.raw_gpu_hours(server.data_directory, SCRAPE_INTERVAL_MS)
    ask = _asking(server, gpu_reports.gpu_hours(start_ms, end_ms))
    seconds, raw_seconds = _median_seconds(
        lambda: one_number_each(ask()), lambda: one_number_each(raw.execute(by_hand).fetchall())
    )
    bench.record(GPU_HOURS, seconds)
    bench.record(HOURS_AGAINST_RAW, seconds / raw_seconds)


def _measure_history(bench: Bench, server: Contender) -> None:
    samples, series = (
        literal(f"{server.data_directory}/{glob}.parquet") for glob in ("samples/*/*/*", "series/*/*")
    )
    raw = duckdb.connect(config={"threads": 2})  # As many as `sql_threads`.
    mean_seconds, filtered_seconds, raw_seconds = _median_seconds(
        _asking(server, _MEAN),
        _asking(server, _FILTERED_MEAN),
        lambda: raw.execute(_RAW_MEAN.format(samples=samples, series=series)).fetchall(),
    )
    bench.record(MEAN, mean_seconds)
    bench.record(AGAINST_RAW, mean_seconds / raw_seconds)
    bench.record(FILTERED_AGAINST_RAW, filtered_seconds / raw_seconds)
    energy_seconds = _median_seconds(*(_asking(server, query) for query in _ENERGY.values()))
    for name, seconds in zip(_ENERGY, energy_seconds, strict=True):
        bench.record(figure(name, "s"), seconds)


def _measure_width(bench: Bench, server: Contender, nodes: int) -> None:
    """The mean and the energy over one day."""
    seconds = []
    for size in (nodes, 10 * nodes):
        with type(server)(server.directory / f"{size}-nodes") as other:
            history = GpuHistory(size, [UTILISATION, ENERGY], start_of_history(DAY_MS), SCRAPE_INTERVAL_MS)
            history.send(Sender(other.write_url), history.now_ms + DAY_MS)
            other.flush()
            other.restart_cold()
            with Usage(other) as usage:
                seconds.append(
                    sum(
                        _median_seconds(_asking(other, query))[0]
                        for query in (_FILTERED_MEAN, *_ENERGY.values())
                    )
                )
    bench.record(WIDER_TIME, seconds[1] / seconds[0])
    bench.record(WIDER_MEMORY, usage.peak_unmapped_bytes)


def _measure_log(bench: Bench, server: Contender, nodes: int) -> None:
    rows = _LOGGED_ROWS[bench.options.size]

    def cpu_of_statements(other: Contender) -> float:
        _asking(other, "SELECT 1")()
        wait_until_idle(other)
        before, seconds = cpu_seconds(other), []
        for _ in range(_SMALL_ROUNDS):
            seconds.append(fetch(other, Read("sql", {"query": "SELECT 1"})).seconds)
            time.sleep(0.2)  # The worker prepares its next process.
        bench.record(FIXED_COST, statistics.median(seconds))
        return cpu_seconds(other) - before

    with type(server)(server.directory / "log", f"--head-samples={2 * rows + 100_000}") as other:
        empty_seconds = cpu_of_statements(other)
        span_ms = rows // (nodes * GPUS_PER_NODE) * SCRAPE_INTERVAL_MS
        history = GpuHistory(nodes, [UTILISATION], start_of_history(span_ms), SCRAPE_INTERVAL_MS)
        history.send(Sender(other.write_url), history.now_ms + span_ms)
        full_seconds = cpu_of_statements(other)
        if any(other.data_directory.rglob("*.parquet")):
            raise WrongAnswerError("the rows left the log before they were measured")
    bench.record(FULL_LOG, full_seconds / empty_seconds)


def _asking(server: Contender, query: str) -> Callable[[], Rows]:
    return lambda: fetch(server, Read("sql", {"query": query})).data["rows"]


def _median_seconds(*queries: Callable[[], Rows]) -> list[float]:
    """They take turns, so that noise falls on all alike. All must give one answer."""
    seconds: list[list[float]] = [[] for _ in queries]
    answers = []
    for _ in range(_ROUNDS):
        for times, query in zip(seconds, queries, strict=True):
            started = time.perf_counter()
            answers.append({tuple(map(str, row[:-1])): row[-1] for row in query()})
            times.append(time.perf_counter() - started)
    first = answers[0]
    for other in answers:
        if (
            not first
            or other.keys() != first.keys()
            or not all(math.isclose(other[k], first[k]) for k in first)
        ):
            raise WrongAnswerError(f"the answers are empty or differ: {first} and {other}")
    return [statistics.median(times) for times in seconds]
