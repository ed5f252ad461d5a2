"""The incident: 50 clients send ever different wide lookups beside a dashboard and live ingest."""

import contextlib
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from promlake.common.units import MIB, MINUTE_MS
from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet

from .bench import Bench
from .clients import (
    GRAFANA_TIMEOUT_SECONDS,
    Outcome,
    Read,
    check_reads,
    fetch,
    load_dashboard,
    node_dashboard,
)
from .contenders import Contender
from .feeding import live_ingest, lost_samples, preload, start_before_now
from .results import figure
from .usage import Usage

ONE_REQUEST = figure('One `{le!=""}`, answered or refused', "s", (0.05, "Prometheus"))
QUIET_LATENCY = figure("Dashboard's p95, quiet", "s")
STORM_LATENCY = figure("Dashboard's p95, in the storm", "s")
SLOWDOWN = figure("Storm over quiet", "times", 3)
FAILED_READS = figure("Failed dashboard requests", "", 0)
QUIET_MEMORY = figure("Peak memory, quiet", "bytes")
EXTRA_MEMORY = figure("Peak memory in the storm, above that", "bytes", 256 * MIB)
REFUSED_WRITES = figure("Writes refused", "", 0)
LOST_SAMPLES = figure("Samples lost, of one metric", "", 0)
WRITE_LAG = figure("Longest delay of a write", "s")

_INCIDENT = '{le!=""}'
_COMMON_LABELS = ("le", "__name__", "job", "instance", "cpu", "mode", "node", "namespace", "device")
_ANY_VALUE = ('!=""', '=~".+"', '=~"..*"', '!~""', '=~"[^ ]+"')
_HANG_UP_SECONDS = 0.1
_HISTORY_MS = 2 * MINUTE_MS


def run(bench: Bench) -> None:
    nodes, clients = bench.sized("nodes", 16, 200, 1000), bench.sized("clients", 6, 50, 50)
    seconds = bench.sized("seconds", 2, 15, 30)
    start_ms = start_before_now(_HISTORY_MS)

    def measure(server: Contender) -> None:
        fleet = Fleet(nodes, start_ms)
        server.flags += server.without_result_cache
        server.start()
        preload(bench, server, fleet, start_ms + _HISTORY_MS)
        dashboard = node_dashboard(1, start_ms + MINUTE_MS, fleet.now_ms, SCRAPE_INTERVAL_MS // 1000)
        check_reads(bench, server, dashboard, start_ms)
        server.finish_background_work()

        with live_ingest(server, fleet) as sender:
            with Usage(server) as quiet:
                quiet_latency = _p95(_browse(server, dashboard, seconds))
            bench.record(QUIET_LATENCY, quiet_latency)
            bench.record(QUIET_MEMORY, quiet.peak_bytes)
            single = fetch(server, Read("series", {"match[]": _INCIDENT}), keep_body=False)
            bench.record(ONE_REQUEST, single.seconds)
            bench.note(f"one `{_INCIDENT}` got status {single.status}")

            with Usage(server) as stormy, series_storm(bench, server, clients):
                outcomes = _browse(server, dashboard, seconds)
            bench.record(EXTRA_MEMORY, stormy.peak_bytes - quiet.peak_bytes)
            bench.record(FAILED_READS, sum(outcome.status != 200 for outcome in outcomes))
            if not server.running:
                raise RuntimeError("the server died in the storm")
            bench.record(STORM_LATENCY, _p95(outcomes))
            bench.record(SLOWDOWN, _p95(outcomes) / quiet_latency)
        bench.record(REFUSED_WRITES, sender.totals.retries)
        bench.record(WRITE_LAG, sender.totals.max_lag_ms / 1000)
        bench.record(LOST_SAMPLES, lost_samples(server, fleet, nodes))

    bench.measure(measure)


@contextlib.contextmanager
def series_storm(bench: Bench, server: Contender, clients: int) -> Iterator[None]:
    """A third ask without a limit, a third with Grafana's, and a third hang up early. None ever pauses."""
    stopped = threading.Event()

    def ask_repeatedly(client: int) -> list[int]:
        limit = {"limit": 40_000} if client % 3 == 1 else {}
        timeout_seconds = _HANG_UP_SECONDS if client % 3 == 2 else GRAFANA_TIMEOUT_SECONDS
        selectors = wide_selectors(client)
        statuses = []
        while not stopped.is_set() and server.running:
            read = Read("series", {"match[]": next(selectors), **limit})
            statuses.append(fetch(server, read, timeout_seconds, keep_body=False).status)
        return statuses

    bench.say(f"a storm of {clients} clients begins")
    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask_repeatedly, client) for client in range(clients)]
        try:
            yield
        finally:
            stopped.set()
    counts = sorted(Counter(status for client in asking for status in client.result()).items())
    if replies := ", ".join(f"{count:,} x {status or 'none'}" for status, count in counts):
        bench.note(f"storm replies: {replies}")


def wide_selectors(seed: int) -> Iterator[str]:
    """No two are alike, so that a server gains nothing from remembering its answers or its refusals."""
    draw = random.Random(seed)
    while True:
        wanted, excluded = draw.choice(_COMMON_LABELS), draw.choice(_COMMON_LABELS)
        exclusion = f'{excluded}{draw.choice(("!=", "!~"))}"{draw.getrandbits(64):x}"'
        yield f"{{{wanted}{draw.choice(_ANY_VALUE)},{exclusion}}}"


def _browse(server: Contender, dashboard: Sequence[Read], seconds: float) -> list[Outcome]:
    """Load it once a second."""
    outcomes, end = [], time.monotonic() + seconds
    while (started := time.monotonic()) < end and server.running:
        outcomes += [outcome._replace(body=b"") for outcome in load_dashboard(server, dashboard)]
        time.sleep(max(started + 1 - time.monotonic(), 0))
    return outcomes


def _p95(outcomes: Sequence[Outcome]) -> float:
    return statistics.quantiles([outcome.seconds for outcome in outcomes], n=20)[-1]
