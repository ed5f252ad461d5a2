"""A month of one metric of the whole fleet's GPUs, in one panel."""

import statistics

from promlake.common.units import DAY_MS, GIB, HOUR_MS, MINUTE_MS
from promlake.server.demo.sender import Sender

from .bench import Bench
from .clients import fetch, range_read, require_rollups
from .contenders import Contender, Promlake, VictoriaMetrics
from .feeding import start_of_history
from .gpu_history import UTILISATION, GpuHistory
from .results import figure
from .usage import Usage

TIME = figure("Hourly means by team", "s", (0.5, "VictoriaMetrics"))
MEMORY = figure("Peak memory", "bytes", GIB)

_QUERY = f"avg by (namespace) (avg_over_time({UTILISATION}[1h]))"
_INTERVAL_MS = 5 * MINUTE_MS
_RESTARTS = 3


def run(bench: Bench) -> None:
    nodes, days = bench.sized("nodes", 2, 750, 7500), bench.sized("days", 2, 7, 30)

    def measure(server: Contender) -> None:
        def send(start_ms: int) -> None:
            sender, gpus = Sender(server.write_url), GpuHistory(nodes, [UTILISATION], start_ms, _INTERVAL_MS)
            for day in range(1, days + 1):
                gpus.send(sender, start_ms + day * DAY_MS)
                bench.say(f"{day} of {days} days sent")

        server.flags += server.without_result_cache
        if isinstance(server, Promlake):
            server.flags.append(f"--retention={days + 2}d")
        start_ms, _ = bench.start_with_history(server, start_of_history(days * DAY_MS), send)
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

    bench.measure(measure, only=[VictoriaMetrics, Promlake])
