"""What the hourly rollups of the whole fleet add to the disk and to the CPU time of ingest."""

from promlake.common.units import DAY_MS, HOUR_MS
from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .contenders import Contender, Promlake
from .feeding import send_scrapes, start_before_now
from .results import figure
from .usage import Usage

DISK = figure("Added to the disk", "%", 15)
CPU = figure("Added to the CPU time of ingest", "%", 10)
# A day that is over is packed again at each flush. So three hours are written twice on average, as live.
_HOURS = 3


def run(bench: Bench) -> None:
    nodes, scrapes = bench.sized("nodes", 2, 20, 200), HOUR_MS // SCRAPE_INTERVAL_MS
    start_ms = start_before_now(DAY_MS, DAY_MS)

    def measure(server: Contender) -> None:
        fleet, sender = Fleet(nodes, start_ms), Sender(server.write_url)
        server.start()
        server.finish_starting()
        with Usage(server) as usage:
            for _ in range(_HOURS):
                send_scrapes(bench, sender, fleet, scrapes)
                server.flush()
        rollup_seconds = server.metric("promlake_rollup_cpu_seconds_total")
        bench.record(CPU, 100 * rollup_seconds / (usage.cpu_seconds - rollup_seconds))
        # Against the samples alone, since three hours would bear a whole day's series and index.
        rollup_bytes, sample_bytes = (
            sum(path.stat().st_size for path in (server.data_directory / folder).rglob("*.parquet"))
            for folder in ("rollups", "samples")
        )
        bench.record(DISK, 100 * rollup_bytes / sample_bytes)

    bench.measure(measure, only=[Promlake])
