"""A week of the whole fleet, and a month of one node, over a small fleet."""

from promlake.server.demo.cluster import node_name
from promlake.server.demo.fleet import Fleet
from promlake.storage.units import DAY_MS, MINUTE_MS

from .bench import Bench
from .clients import range_read, seconds_for
from .contenders import Contender, Promlake
from .feeding import preload, start_of_history
from .queries import time_read
from .results import figure

_POINTS = 720


def run(bench: Bench) -> None:
    nodes, days = bench.sized("nodes", 2, 8, 16), bench.sized("days", 1, 8, 30)
    start_ms = start_of_history(days * DAY_MS)
    end_ms, fleet_days = start_ms + days * DAY_MS, min(days, 7)

    def panel(query: str, panel_days: int) -> tuple[str, int, int, int]:
        step_seconds = panel_days * DAY_MS // _POINTS // 1000
        first_ms = end_ms - panel_days * DAY_MS + step_seconds * 1000
        return query.replace("$step", f"{step_seconds}s"), first_ms, end_ms, step_seconds

    def node_panel(node: int) -> tuple[str, int, int, int]:
        selector = f'DCGM_FI_DEV_GPU_TEMP{{Hostname="{node_name(node)}"}}'
        return panel(f"max by (gpu) (max_over_time({selector}[$step]))", days)

    panels = {
        f"The fleet over {fleet_days} days": panel(
            "sum by (namespace) (avg_over_time(DCGM_FI_DEV_POWER_USAGE[$step]))", fleet_days
        ),
        f"One node over {days} days": node_panel(1),
    }
    another = figure(f"Another node over {days} days, after that", "s", (1, "VictoriaMetrics"))

    def measure(server: Contender) -> None:
        server.flags += server.without_result_cache
        if isinstance(server, Promlake):
            server.flags.append(f"--retention={days + 2}d")
        server.start()
        metrics = "DCGM_FI_DEV_(POWER_USAGE|GPU_TEMP|GPU_UTIL)"
        preload(
            bench, server, Fleet(nodes, start_ms, interval_ms=MINUTE_MS, shards=1, metrics=metrics), end_ms
        )
        server.flush()
        server.compact()
        server.restart_cold()
        for name, arguments in panels.items():
            time_read(
                bench, server, figure(name, "s", (1, "VictoriaMetrics")), range_read(*arguments), start_ms
            )
        bench.record(another, seconds_for(server, [range_read(*node_panel(0))]))

    bench.measure(measure)
