"""Memory over three simulated days in which a tenth of the series is replaced every hour."""

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.server.demo.fleet import Fleet

from .bench import Bench
from .contenders import Contender, Promlake
from .feeding import preload, start_before_now
from .results import figure
from .usage import Usage

SERIES = figure("Active series")
REPLACED = figure("Series replaced each hour", "%")
GROWTH = figure("Last third over middle third", "times", 1.1)

# Pods are then replaced on the hour.
_INTERVAL_MS = 3 * MINUTE_MS
# A quarter of a node's series name its pod, and the 16 nodes kept for incidents hardly change theirs.
_JOB_MINUTES = 120


def run(bench: Bench) -> None:
    nodes, hours = bench.sized("nodes", 20, 40, 70), bench.sized("hours", 3, 24, 72)
    start_ms = start_before_now(hours * HOUR_MS)

    def measure(server: Contender) -> None:
        fleet = Fleet(nodes, start_ms, interval_ms=_INTERVAL_MS, shards=2, job_minutes=_JOB_MINUTES)
        server.start()
        peaks = []
        for third, name in enumerate(["first", "middle", "last"], 1):
            with Usage(server) as usage:
                preload(bench, server, fleet, start_ms + hours * HOUR_MS * third // 3)
                server.finish_background_work()
            peaks.append(usage.peak_bytes)
            bench.record(figure(f"Peak memory, {name} third", "bytes"), usage.peak_bytes)
        bench.record(GROWTH, peaks[2] / peaks[1])
        bench.record(SERIES, fleet.active_series)
        bench.record(REPLACED, 100 * fleet.series_ended / fleet.active_series / max(hours - 1, 1))

    bench.measure(measure, only=[Promlake])
