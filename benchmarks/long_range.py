"""Two weeks of two GPU metrics, with each day's index as large as the whole fleet makes it."""

import statistics

from promlake.common.units import DAY_MS, HOUR_MS
from promlake.server.demo.cluster import node_name
from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .clients import Read, fetch, median_of, range_read, seconds_for
from .contenders import Contender, Promlake
from .feeding import start_of_history
from .results import figure

_UTILISATION, _ENERGY = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
# Each with its step in seconds. The second window is Grafana's $__rate_interval.
_FLEET_WIDE = {
    "Mean by team, step 20m": (f"avg by (namespace) ({_UTILISATION})", 1200),
    "`rate` by team, step 20m": (f"sum by (namespace) (rate({_ENERGY}[20m15s]))", 1200),
    "`avg_over_time` by team, step 1h": (f"avg by (namespace) (avg_over_time({_UTILISATION}[1h]))", 3600),
    "`increase` by team, step 1h": (f"sum by (namespace) (increase({_ENERGY}[1h]))", 3600),
}
_PEER = (1, "VictoriaMetrics")
COLD = figure("Geometric mean of those four, cold", "s", _PEER)
WARM = figure("The same, warm", "s", _PEER)
ONE_NODE = figure("One node, cold", "s", _PEER)
ANOTHER_NODE = figure("Then another node", "s", _PEER)


def run(bench: Bench) -> None:
    nodes, days = bench.sized("nodes", 2, 16, 100), bench.sized("days", 1, 7, 14)
    start_ms = start_of_history(days * DAY_MS)
    end_ms = start_ms + days * DAY_MS

    def panel(query: str, step_seconds: int) -> Read:
        return range_read(query, start_ms + HOUR_MS, end_ms, step_seconds)

    def node_panel(node: int) -> Read:
        return panel(f'max by (gpu) ({_UTILISATION}{{Hostname="{node_name(node)}"}})', 1200)

    def measure(server: Contender) -> None:
        def checked_seconds(read: Read) -> float:
            outcome = fetch(server, read)
            bench.check(server, read.name, outcome.data, start_ms)
            return outcome.seconds

        def warm_seconds(read: Read) -> float:
            return median_of(lambda: seconds_for(server, [read]))

        server.flags += server.without_result_cache
        if isinstance(server, Promlake):
            server.flags.append(f"--retention={days + 2}d")
        server.start()
        _preload(bench, server, nodes, start_ms, days)
        server.flush()
        server.compact()
        cold, warm = [], []
        for name, arguments in _FLEET_WIDE.items():
            server.restart_cold()
            cold.append(checked_seconds(panel(*arguments)))
            bench.record(figure(f"{name}, cold", "s"), cold[-1])
            warm.append(warm_seconds(panel(*arguments)))
        bench.record(COLD, statistics.geometric_mean(cold))
        bench.record(WARM, statistics.geometric_mean(warm))
        server.restart_cold()
        bench.record(ONE_NODE, checked_seconds(node_panel(1)))
        bench.record(ANOTHER_NODE, checked_seconds(node_panel(0)))

    bench.measure(measure)


def _preload(bench: Bench, server: Contender, nodes: int, start_ms: int, days: int) -> None:
    """The two metrics at every scrape, and all other series once a day."""
    sender, queried = Sender(server.write_url), f"{_UTILISATION}|{_ENERGY}"
    gpus = Fleet(nodes, start_ms, shards=1, metrics=queried)
    for day in range(days):
        others = Fleet(nodes, gpus.now_ms, incidents_ms=start_ms, metrics=f"(?!(?:{queried})$).*")
        sender.send_history(others, others.now_ms + others.interval_ms)
        sender.send_history(gpus, start_ms + (day + 1) * DAY_MS)
        bench.say(f"{day + 1} of {days} days sent")
    server.show_writes()
