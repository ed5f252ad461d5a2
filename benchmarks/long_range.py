"""Two weeks of two GPU metrics, with each day's index as large as the whole fleet makes it."""

import statistics
from collections.abc import Callable

from promlake.common.units import DAY_MS, HOUR_MS
from promlake.server.demo.cluster import node_name
from promlake.server.demo.fleet import SCRAPE_INTERVAL_MS, Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .clients import Read, fetch, range_read, require_rollups
from .contenders import Contender, Promlake
from .feeding import start_of_history
from .gpu_history import ENERGY, UTILISATION, GpuHistory
from .results import figure

QUERIED = f"{UTILISATION}|{ENERGY}"
# Each with its step in seconds. The second window is Grafana's $__rate_interval.
_FLEET_WIDE = {
    "Mean by team, step 20m": (f"avg by (namespace) ({UTILISATION})", 1200),
    "`rate` by team, step 20m": (f"sum by (namespace) (rate({ENERGY}[20m15s]))", 1200),
    "`avg_over_time` by team, step 1h": (f"avg by (namespace) (avg_over_time({UTILISATION}[1h]))", 3600),
    "`increase` by team, step 1h": (f"sum by (namespace) (increase({ENERGY}[1h]))", 3600),
}
_PEER = "VictoriaMetrics"
MEAN = figure("Geometric mean of those four", "s", (0.2, _PEER))
ONE_NODE = figure("One node", "s", (3, _PEER))
ANOTHER_NODE = figure("Then another node", "s", (2, _PEER))
FIRST_EVER = figure("Mean by team, before it has 5-minute rollups", "s")

# Given the nodes and the start, it returns what sends the two metrics on, up to a time.
GpuSource = Callable[[int, int], Callable[[Sender, int], None]]


def run(bench: Bench) -> None:
    measure_long_ranges(bench, _steady_gpus)


def _steady_gpus(nodes: int, start_ms: int) -> Callable[[Sender, int], None]:
    return GpuHistory(nodes, [UTILISATION, ENERGY], start_ms, SCRAPE_INTERVAL_MS).send


def history_size(bench: Bench) -> tuple[int, int]:
    """Nodes and days."""
    return bench.sized("nodes", 2, 16, 100), bench.sized("days", 2, 7, 14)


def start_with_long_history(
    bench: Bench, server: Contender, nodes: int, days: int, source: GpuSource = _steady_gpus
) -> tuple[int, bool]:
    """As `Bench.start_with_history`. Scenarios with steady GPUs share what `long-range` keeps."""

    def send(start_ms: int) -> None:
        sender, send_gpus = Sender(server.write_url), source(nodes, start_ms)
        for day_ms in range(start_ms, start_ms + days * DAY_MS, DAY_MS):
            others = Fleet(nodes, day_ms, incidents_ms=start_ms, metrics=f"(?!(?:{QUERIED})$).*")
            sender.send_history(others, day_ms + others.interval_ms)
            send_gpus(sender, day_ms + DAY_MS)
            bench.say(f"{(day_ms - start_ms) // DAY_MS + 1} of {days} days sent")

    if isinstance(server, Promlake):
        server.flags.append(f"--retention={days + 2}d")
    kept_as = "long-range" if source is _steady_gpus else None
    return bench.start_with_history(server, start_of_history(days * DAY_MS), send, kept_as)


def measure_long_ranges(bench: Bench, source: GpuSource) -> None:
    nodes, days = history_size(bench)
    restarts = 1 if bench.options.size == "tiny" else 3

    def measure(server: Contender) -> None:
        def panel(query: str, step_seconds: int) -> Read:
            return range_read(query, start_ms + HOUR_MS, start_ms + days * DAY_MS, step_seconds)

        def checked_seconds(read: Read) -> float:
            outcome = fetch(server, read)
            bench.check(server, read.name, outcome.data, start_ms)
            return outcome.seconds

        def cold_seconds(*reads: Read) -> list[float]:
            """Of each, in turn after a restart."""
            runs = []
            for _ in range(1 if server.name == "Prometheus" else restarts):
                server.restart_cold()
                runs.append([checked_seconds(read) for read in reads])
            for read in reads if type(server) is Promlake else ():  # A baseline may lack them.
                require_rollups(server, read)
            return [statistics.median(seconds) for seconds in zip(*runs, strict=True)]

        server.flags += server.without_result_cache
        start_ms, was_kept = start_with_long_history(bench, server, nodes, days, source)
        fleet_wide = {name: panel(*arguments) for name, arguments in _FLEET_WIDE.items()}
        if type(server) is Promlake:
            server.wait_for_rollups()
            server.restart_cold()
            first_ever, *_ = map(checked_seconds, fleet_wide.values())
            if not was_kept:
                bench.record(FIRST_EVER, first_ever)
            server.wait_for_rollups()
        seconds = []
        for name, read in fleet_wide.items():
            seconds += cold_seconds(read)
            bench.record(figure(name, "s", (0.5, _PEER)), seconds[-1])
        bench.record(MEAN, statistics.geometric_mean(seconds))
        node_panels = (
            panel(f'max by (gpu) ({UTILISATION}{{Hostname="{node_name(n)}"}})', 1200) for n in (1, 0)
        )
        first, second = cold_seconds(*node_panels)
        bench.record(ONE_NODE, first)
        bench.record(ANOTHER_NODE, second)

    bench.measure(measure)
