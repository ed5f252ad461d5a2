"""Live ingest, the storm, queries that want too much memory, and SQL, all at once under a `memory_limit`."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from promlake.common.units import GIB, MINUTE_MS
from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet

from .bench import Bench
from .clients import GRAFANA_TIMEOUT_SECONDS, Read, fetch, load_dashboard, node_dashboard, range_read
from .contenders import Contender, Promlake
from .feeding import live_ingest, lost_samples, preload, start_before_now
from .results import figure
from .storm import series_storm
from .usage import processes_of

_HISTORY_MS = MINUTE_MS
_SAMPLE_SECONDS = 0.05
_CLIENTS_OF_EACH_KIND = 4
# The first of each is ordinary. The others are meant to reach or pass what one read may hold.
_QUERIES = (
    "sum by (mode) (rate(node_cpu_seconds_total[1m]))",
    "node_cpu_seconds_total * on (instance, cpu, mode) node_cpu_seconds_total",
    'count_values("value", node_cpu_seconds_total)',
    "node_cpu_seconds_total",
    'topk by (__name__) (1000, {__name__=~"DCGM_.*"})',
    'label_replace({__name__=~"(node|container|DCGM)_.*"}, "host", "$1", "instance", "(.*):.*")',
)
_STATEMENTS = (
    "SELECT count(*), avg(value) FROM samples WHERE metric = 'DCGM_FI_DEV_GPU_UTIL'",
    "SELECT labels['Hostname'], avg(value) FROM samples WHERE metric = 'DCGM_FI_DEV_GPU_UTIL' GROUP BY 1",
    "SELECT series_id, list(value ORDER BY ts) FROM samples GROUP BY 1 ORDER BY 2 LIMIT 10",
    "SELECT * FROM samples ORDER BY value",
    "SELECT count(DISTINCT repeat(i::VARCHAR, 50)) FROM range(100000000) AS numbers(i)",
)


def run(bench: Bench) -> None:
    fleets = {1: bench.sized("nodes_at_1_gib", 8, 500, 1000), 4: bench.sized("nodes_at_4_gib", 0, 2000, 7500)}
    seconds, clients = bench.sized("seconds", 3, 30, 70), bench.sized("clients", 6, 50, 50)

    def measure(server: Contender) -> None:
        for limit_gib, nodes in fleets.items():
            if nodes:
                flags = ("--memory-limit", f"{limit_gib}GiB")
                with type(server)(server.directory / str(limit_gib), *flags) as limited:
                    _measure_at(bench, limited, limit_gib, nodes, seconds, clients)

    bench.measure(measure, only=[Promlake])


def _measure_at(bench: Bench, server: Contender, gib: int, nodes: int, seconds: int, clients: int) -> None:
    def record(name: str, value: float, unit: str = "", *targets: float, higher: bool = False) -> None:
        bench.record(figure(f"{gib} GiB: {name}", unit, *targets, higher=higher), value)

    def flushed_rows() -> float:
        return server.metric(r'promlake_\w*written_rows_total\{\w+="flush"\}')

    start_ms = start_before_now(_HISTORY_MS)
    fleet = Fleet(nodes, start_ms)
    statements = [Read("sql", {"query": statement}) for statement in _STATEMENTS]
    queries = [range_read(query, start_ms, start_ms + 5 * MINUTE_MS, 5) for query in _QUERIES]
    failures = 0
    with _memory_readings(server) as readings:
        preload(bench, server, fleet, start_ms + _HISTORY_MS)
        dashboard = node_dashboard(1, start_ms, fleet.now_ms, SCRAPE_INTERVAL_MS // 1000)
        flushed_before = flushed_rows()
        with (
            live_ingest(server, fleet) as sender,
            _asking(bench, server, f"{gib} GiB, the large queries", queries),
            _asking(bench, server, f"{gib} GiB, SQL", statements),
            series_storm(bench, server, clients),
        ):
            end = time.monotonic() + seconds
            while (started := time.monotonic()) < end and server.running:
                failures += sum(outcome.status != 200 for outcome in load_dashboard(server, dashboard))
                time.sleep(max(started + 1 - time.monotonic(), 0))
    record("active series", fleet.active_series)
    record("peak memory", max(total for total, _ in readings), "bytes", gib * GIB)
    record("that, without mapped files", max(unmapped for _, unmapped in readings), "bytes")
    record("rows flushed", flushed_rows() - flushed_before)
    record("failed dashboard requests", failures, "", 0)
    record("writes refused", sender.totals.retries, "", 0)
    record("samples lost, of one metric", lost_samples(server, fleet, nodes), "", 0)


@contextlib.contextmanager
def _asking(bench: Bench, server: Contender, name: str, reads: Sequence[Read]) -> Iterator[None]:
    """Several clients, each with a budget of its own, send these reads over and over."""
    statuses: list[int] = []

    def ask(client: int, stopped: threading.Event) -> None:
        for read in itertools.islice(itertools.cycle(reads), client, None):
            own = read._replace(dashboard=f"heavy-{client}")
            statuses.append(fetch(server, own, GRAFANA_TIMEOUT_SECONDS, keep_body=False).status)
            if stopped.wait(0.2):
                return

    with _in_threads(ask, _CLIENTS_OF_EACH_KIND):
        yield
    counts = sorted(Counter(statuses).items())
    bench.note(f"{name}: {', '.join(f'{count:,} x ' + str(status or 'none') for status, count in counts)}")


@contextlib.contextmanager
def _memory_readings(server: Contender) -> Iterator[list[tuple[int, int]]]:
    """All of the main process's resident pages, and each child's share of its own; then less mapped files."""
    readings: list[tuple[int, int]] = []

    def sample(_: int, stopped: threading.Event) -> None:
        while not stopped.wait(_SAMPLE_SECONDS) and (processes := processes_of(server)):
            main = processes[0].memory_info()
            total, unmapped = main.rss, main.rss - main.shared
            for child in processes[1:]:
                with contextlib.suppress(psutil.Error):
                    memory = child.memory_full_info()
                    total += memory.pss
                    unmapped += min(memory.pss, memory.rss - memory.shared)
            readings.append((total, unmapped))

    with _in_threads(sample, 1):
        yield readings


@contextlib.contextmanager
def _in_threads(work: Callable[[int, threading.Event], None], count: int) -> Iterator[None]:
    stopped = threading.Event()
    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(work, number, stopped) for number in range(count)]
        try:
            yield
        finally:
            stopped.set()
    for thread in running:
        thread.result()
