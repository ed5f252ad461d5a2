"""One node's dashboard within a large fleet, under live ingest."""

import itertools
import time

from promlake.common.units import MINUTE_MS
from promlake.server.demo.fleet import Fleet

from .bench import Bench
from .clients import check_reads, median_of, node_dashboard, seconds_for
from .contenders import Contender
from .feeding import live_ingest, preload, start_before_now
from .results import figure

FIRST = figure("A node not read before", "s", (1, "Prometheus"))
AGAIN = figure("The same node again", "s", (1, "Prometheus"))


def run(bench: Bench) -> None:
    nodes, minutes = bench.sized("nodes", 8, 100, 1000), bench.sized("minutes", 5, 15, 15)
    start_ms = start_before_now(minutes * MINUTE_MS)
    end_ms = start_ms + minutes * MINUTE_MS

    def measure(server: Contender) -> None:
        def load(node: int) -> float:
            time.sleep(0.2)  # Spreads the loads over a scrape's writes.
            return seconds_for(server, node_dashboard(node, start_ms + MINUTE_MS, end_ms, 15))

        fleet = Fleet(nodes, start_ms)
        server.flags += server.without_result_cache
        server.start()
        preload(bench, server, fleet, end_ms)
        check_reads(bench, server, node_dashboard(0, start_ms + MINUTE_MS, end_ms, 15), start_ms)
        server.finish_background_work()
        others = itertools.cycle(range(1, nodes, max(nodes // 16, 1)))
        with live_ingest(server, fleet):
            bench.record(FIRST, median_of(lambda: load(next(others)), min(nodes - 1, 15), budget_seconds=5))
            bench.record(AGAIN, median_of(lambda: load(0), budget_seconds=5))

    bench.measure(measure)
