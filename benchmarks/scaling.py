"""How CPU, memory and restart time grow with the fleet: three sizes, each ten times the last."""

import shutil

from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .contenders import Contender
from .feeding import send_scrapes, start_before_now
from .ingest import time_restart
from .results import figure
from .usage import Usage


def run(bench: Bench) -> None:
    largest, scrapes = bench.sized("nodes", 20, 750, 7500), bench.sized("scrapes", 2, 13, 13)
    start_ms = start_before_now(scrapes * SCRAPE_INTERVAL_MS)

    def measure(server: Contender) -> None:
        for nodes in filter(None, (largest // 100, largest // 10, largest)):
            fleet, sender = Fleet(nodes, start_ms), Sender(server.write_url)
            server.kill()
            shutil.rmtree(server.data_directory, ignore_errors=True)
            server.start()
            server.finish_starting()
            with Usage(server) as first:
                sender.send(fleet.scrape())
                server.finish_background_work()
            bench.record(figure(f"{nodes:,} nodes: CPU time of the first scrape", "s"), first.cpu_seconds)
            with Usage(server) as steady:
                send_scrapes(bench, sender, fleet, scrapes - 1)
                server.finish_background_work()
            # The kill comes before the flush, which would leave nothing to recover.
            seconds = time_restart(server, fleet.now_ms)
            with Usage(server) as flush:
                server.flush()
            cores = (steady.cpu_seconds + flush.cpu_seconds) / ((scrapes - 1) * SCRAPE_INTERVAL_MS / 1000)
            bench.record(figure(f"{nodes:,} nodes: cores to keep up with later scrapes"), cores)
            peak_bytes = max(usage.peak_bytes for usage in (first, steady, flush))
            bench.record(figure(f"{nodes:,} nodes: peak memory", "bytes"), peak_bytes)
            bench.record(figure(f"{nodes:,} nodes: from `kill -9` to a correct answer", "s"), seconds)

    bench.measure(measure)
