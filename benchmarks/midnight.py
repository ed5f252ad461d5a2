"""The first scrape after 00:00 UTC, when every series enters a new day's index, beside an ordinary one."""

import statistics

from promlake.common.units import DAY_MS, MINUTE_MS
from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .contenders import Contender, Promlake
from .feeding import send_scrapes, start_before_now
from .results import figure
from .usage import Usage

SERIES = figure("Active series")
ORDINARY = figure("CPU time of an ordinary scrape", "s")
RATIO = figure("The first after midnight, over that", "times", 2)
RATIO_FLUSHED = figure("The same, each with a flush", "times", 2)

_ORDINARY_SCRAPES = 3
# CPU time is counted in ticks, and a tiny fleet's scrape can take less than one.
_TICK_SECONDS = 0.01


def run(bench: Bench) -> None:
    # At full size some pods end before midnight, so the new day is no copy of the old one.
    nodes, scrapes_before = bench.sized("nodes", 8, 100, 500), bench.sized("scrapes", 5, 25, 25)
    start_ms = start_before_now(MINUTE_MS, DAY_MS) - scrapes_before * SCRAPE_INTERVAL_MS

    def measure(server: Contender) -> None:
        fleet, sender = Fleet(nodes, start_ms), Sender(server.write_url)

        def flush() -> None:
            server.show_writes()
            if isinstance(server, Promlake):  # Unlike admin/flush, this seals no hour.
                server.post("/api/v1/admin/tsdb/snapshot").raise_for_status()
            server.finish_background_work()

        def scrape_seconds() -> tuple[float, float]:
            """Alone, and with its flush."""
            with Usage(server) as scraping:
                send_scrapes(bench, sender, fleet, 1)
            with Usage(server) as flushing:
                flush()
            seconds = max(scraping.cpu_seconds, _TICK_SECONDS)
            return seconds, seconds + flushing.cpu_seconds

        server.start()
        server.finish_starting()
        send_scrapes(bench, sender, fleet, scrapes_before - _ORDINARY_SCRAPES)
        flush()
        ordinary = [scrape_seconds() for _ in range(_ORDINARY_SCRAPES)]
        alone, flushed = map(statistics.median, zip(*ordinary, strict=True))
        midnight_alone, midnight_flushed = scrape_seconds()
        bench.record(SERIES, fleet.active_series)
        bench.record(ORDINARY, alone)
        bench.record(RATIO, midnight_alone / alone)
        bench.record(RATIO_FLUSHED, midnight_flushed / flushed)
        query = "sum(count_over_time(node_load1[1h]))"
        bench.check(
            server, query, server.api("query", {"query": query, "time": fleet.now_ms / 1000}), start_ms
        )

    bench.measure(measure)
