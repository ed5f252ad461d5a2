"""Restart time and memory, with some history and with ten times as much."""

import shutil
import statistics

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .contenders import Contender, Promlake
from .feeding import preload, send_scrapes, start_before_now
from .ingest import time_restart
from .results import figure
from .usage import Usage

TIME_GROWTH = figure("Long over short: from `kill -9` to a correct answer", "times", 1.2)
MEMORY_GROWTH = figure("Long over short: peak memory of a restart", "times", 1.2)

_INTERVAL_MS = 3 * MINUTE_MS
_UNFLUSHED_SCRAPES = 10


def run(bench: Bench) -> None:
    nodes, hours = bench.sized("nodes", 2, 16, 30), bench.sized("hours", 1, 6, 12)
    restarts = bench.sized("restarts", 1, 3, 5)
    end_ms = start_before_now(_UNFLUSHED_SCRAPES * _INTERVAL_MS)

    def restart_with(server: Contender, history_hours: int) -> tuple[float, float]:
        server.kill()
        shutil.rmtree(server.data_directory, ignore_errors=True)
        server.start()
        fleet = Fleet(nodes, end_ms - history_hours * HOUR_MS, interval_ms=_INTERVAL_MS, shards=2)
        samples = preload(bench, server, fleet, end_ms)
        server.flush()
        send_scrapes(bench, Sender(server.write_url), fleet, _UNFLUSHED_SCRAPES)
        seconds = statistics.median(time_restart(server, fleet.now_ms) for _ in range(restarts))
        server.kill()
        with Usage(server) as usage:
            server.start()
            server.finish_starting()
        bench.record(figure(f"{history_hours} hours: samples"), samples)
        bench.record(figure(f"{history_hours} hours: from `kill -9` to a correct answer", "s"), seconds)
        bench.record(figure(f"{history_hours} hours: peak memory of a restart", "bytes"), usage.peak_bytes)
        return seconds, usage.peak_bytes

    def measure(server: Contender) -> None:
        short, long = restart_with(server, hours), restart_with(server, 10 * hours)
        bench.record(TIME_GROWTH, long[0] / short[0])
        bench.record(MEMORY_GROWTH, long[1] / short[1])

    bench.measure(measure, only=[Promlake])
