"""Ingest: registering series, the steady state, memory, and the time from `kill -9` to a correct answer."""

import time

from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench, WrongAnswerError
from .contenders import Contender, Promlake
from .feeding import send_scrapes, start_before_now
from .results import BETTER_PEER, figure
from .usage import Usage

SERIES = figure("Active series")
FIRST_SCRAPE = figure("First scrape, all series new", "s", (1, BETTER_PEER))
FIRST_SCRAPE_CPU = figure("Its CPU time", "s")
SPEED = figure("Samples per CPU-second after it", "", (2, "VictoriaMetrics"), higher=True)
MEMORY = figure("Peak memory", "bytes", (0.6, "Prometheus"), (1, "VictoriaMetrics"))
MEMORY_UNMAPPED = figure("That, without mapped files", "bytes")
RESTART = figure("From `kill -9` to a correct answer", "s", (0.25, "Prometheus"))

_PROBE = "max by (gpu) (DCGM_FI_DEV_POWER_USAGE)"


def run(bench: Bench) -> None:
    nodes, scrapes = bench.sized("nodes", 8, 100, 1000), bench.sized("scrapes", 4, 40, 40)
    start_ms = start_before_now(scrapes * SCRAPE_INTERVAL_MS)

    def measure(server: Contender) -> None:
        fleet, sender = Fleet(nodes, start_ms), Sender(server.write_url)
        bench.record(SERIES, fleet.active_series)
        server.start()
        server.finish_starting()
        with Usage(server) as registering:
            # Encoded beforehand, so that the server is all that the clock waits for.
            first = [iter(list(shard)) for shard in fleet.scrape()]
            started = time.perf_counter()
            sender.send(first)
            server.show_writes()
            bench.record(FIRST_SCRAPE, time.perf_counter() - started)
            server.finish_background_work()
        bench.record(FIRST_SCRAPE_CPU, registering.cpu_seconds)

        sender = Sender(server.write_url)
        with Usage(server) as steady:
            send_scrapes(bench, sender, fleet, scrapes - 1)
            server.finish_background_work()

        # The kill comes before the flush, which would leave nothing to recover.
        restart_seconds = time_restart(server, fleet.now_ms)
        for metric in (
            "DCGM_FI_DEV_POWER_USAGE",
            "node_load1",
            "kubelet_pleg_relist_duration_seconds_bucket",
        ):
            query = f"sum(sum_over_time({metric}[1d]))"
            bench.check(
                server, query, server.api("query", {"query": query, "time": fleet.now_ms / 1000}), start_ms
            )
        bench.record(RESTART, restart_seconds)

        with Usage(server) as flush:
            server.flush()
        bench.record(SPEED, sender.totals.samples / (steady.cpu_seconds + flush.cpu_seconds))
        phases = (registering, steady, flush)
        bench.record(MEMORY, max(phase.peak_bytes for phase in phases))
        bench.record(MEMORY_UNMAPPED, max(phase.peak_unmapped_bytes for phase in phases))

    bench.measure(measure)


def time_restart(server: Contender, time_ms: int) -> float:
    """Seconds from `kill -9` until a query over every node has the answer that it had before."""

    def probe() -> list[str]:
        return sorted(map(str, server.query(_PROBE, time_ms / 1000)))

    expected = probe()
    started = time.perf_counter()
    server.kill()
    server.start(timeout_seconds=900)
    answer = probe()
    seconds = time.perf_counter() - started
    if not answer or answer != expected:
        # A peer's other figures stand: VictoriaMetrics does not promise to keep its last seconds.
        error = WrongAnswerError if isinstance(server, Promlake) else RuntimeError
        raise error(f"after a restart, {_PROBE} gave {answer[:2]} instead of {expected[:2]}")
    return seconds
