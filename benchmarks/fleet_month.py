"""A month of one metric of the whole fleet's GPUs, in one panel and in one SQL report."""

import math
import statistics
from functools import partial

from promlake.common.units import DAY_MS, GIB, HOUR_MS, MINUTE_MS
from promlake.server.demo.dcgm_metrics import GPUS_PER_NODE
from promlake.server.demo.sender import Sender

from .bench import Bench, WrongAnswerError
from .clients import Read, fetch, range_read, require_rollups
from .contenders import Contender, Promlake, VictoriaMetrics
from .feeding import start_of_history
from .gpu_history import UTILISATION, GpuHistory
from .gpu_reports import gpu_hours
from .results import figure
from .usage import Usage

TIME = figure("Hourly means by team", "s", (0.5, "VictoriaMetrics"))
MEMORY = figure("Peak memory", "bytes", GIB)
GPU_HOURS = figure("SQL: GPU-hours by team and day", "s")
SQL_MEMORY = figure("SQL: peak memory, with the server's", "bytes")
GROWTH = figure("SQL: relative to a tenth of the GPUs", "times", 10)

_QUERY = f"avg by (namespace) (avg_over_time({UTILISATION}[1h]))"
_INTERVAL_MS = 5 * MINUTE_MS
_RESTARTS = 3


def run(bench: Bench) -> None:
    nodes, days = bench.sized("nodes", 2, 750, 7500), bench.sized("days", 2, 7, 30)

    def send(server: Contender, size: int, start_ms: int) -> None:
        sender, gpus = Sender(server.write_url), GpuHistory(size, [UTILISATION], start_ms, _INTERVAL_MS)
        for day in range(1, days + 1):
            gpus.send(sender, start_ms + day * DAY_MS)
            bench.say(f"{day} of {days} days of {size} nodes sent")

    def sql_seconds(server: Contender, size: int, start_ms: int) -> float:
        read = Read("sql", {"query": gpu_hours(start_ms, start_ms + days * DAY_MS)})
        runs = [fetch(server, read) for _ in range(_RESTARTS)]
        held_hours = sum(row[2] for row in runs[0].data["rows"])
        if not math.isclose(held_hours, size * GPUS_PER_NODE * days * 24):
            raise WrongAnswerError(f"gpu_usage gave {held_hours} GPU-hours for {size} nodes")
        return statistics.median(run.seconds for run in runs)

    def measure_sql(server: Promlake, start_ms: int) -> None:
        with Usage(server) as usage:
            seconds = sql_seconds(server, nodes, start_ms)
        bench.record(GPU_HOURS, seconds)
        bench.record(SQL_MEMORY, usage.peak_unmapped_bytes)
        server.stop()
        tenth = max(nodes // 10, 1)
        with Promlake(server.directory / "tenth", *server.flags) as other:
            send(other, tenth, start_ms)
            other.flush()
            other.wait_for_rollups()
            bench.record(GROWTH, seconds / sql_seconds(other, tenth, start_ms))

    def measure(server: Contender) -> None:
        server.flags += server.without_result_cache
        if isinstance(server, Promlake):
            server.flags.append(f"--retention={days + 2}d")
        start_ms, _ = bench.start_with_history(
            server, start_of_history(days * DAY_MS), partial(send, server, nodes)
        )
        read = range_read(_QUERY, start_ms + HOUR_MS, start_ms + days * DAY_MS, 3600)
        if type(server) is Promlake:  # A baseline may lack them.
            server.wait_for_rollups()
            require_rollups(server, read)
        seconds, peak_bytes = [], 0
        for _ in range(_RESTARTS):
            server.restart_cold()
            with Usage(server) as usage:
                outcome = fetch(server, read)
            # Prometheus would take too long to load. VictoriaMetrics's means of whole numbers are exact.
            bench.check(server, read.name, outcome.data, start_ms, judge=VictoriaMetrics)
            seconds.append(outcome.seconds)
            peak_bytes = max(peak_bytes, usage.peak_bytes)
        bench.record(TIME, statistics.median(seconds))
        bench.record(MEMORY, peak_bytes)
        if type(server) is Promlake:
            measure_sql(server, start_ms)

    bench.measure(measure, only=[VictoriaMetrics, Promlake])
