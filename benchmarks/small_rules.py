"""Thousands of rules that each read one node, under live ingest."""

import itertools
import time
from typing import Any

import yaml

from promlake.common.units import MINUTE_MS, now_ms
from promlake.server.demo.fleet import Fleet

from .bench import Bench
from .clients import node_dashboard
from .contenders import Contender, Prometheus, Promlake
from .feeding import live_ingest, preload, start_before_now
from .results import figure
from .usage import cpu_seconds

CPU = figure("CPU to evaluate them all once", "s", (2, "Prometheus"))
FAILED = figure("Failed evaluations", "", 0)

_INTERVAL_SECONDS = 15


def rule_groups(count: int, nodes: int) -> list[dict[str, Any]]:
    """A group for each dashboard of a node. Every other panel is recorded, and the rest never fire."""
    groups = []
    for number, node in zip(range(count // 30), itertools.cycle(range(nodes))):
        queries = [read.name for read in node_dashboard(node, 0, 0, 1)[2:]]
        rules = [
            {"alert": f"Panel{panel}Of{number}", "expr": f"({query}) < -1", "for": "1m"}
            if panel % 2
            else {"record": f"panel{panel}:of{number}", "expr": query}
            for panel, query in enumerate(queries)
        ]
        groups.append({"name": f"group{number}", "interval": f"{_INTERVAL_SECONDS}s", "rules": rules})
    return groups


def run(bench: Bench) -> None:
    nodes, count = bench.sized("nodes", 4, 8, 25), bench.sized("rules", 30, 600, 3000)
    rounds = bench.sized("rounds", 1, 2, 4)

    def measure(server: Contender) -> None:
        def seconds_with(groups: list[dict[str, Any]], warming_rounds: int) -> tuple[float, float]:
            """CPU time, and evaluations."""
            path.write_text(yaml.safe_dump({"groups": groups}))
            server.post("/-/reload").raise_for_status()
            time.sleep(warming_rounds * _INTERVAL_SECONDS)
            before = evaluations() if groups else 0, cpu_seconds(server)
            time.sleep(rounds * _INTERVAL_SECONDS)
            return cpu_seconds(server) - before[1], evaluations() - before[0] if groups else 0

        def evaluations() -> float:
            return server.metric(f"{prefix}_rule_evaluations_total")

        path = server.directory / "rules.yaml"
        prefix = "promlake" if isinstance(server, Promlake) else "prometheus"
        path.write_text("groups: []")
        if isinstance(server, Prometheus):
            server.config = {"rule_files": [str(path)]}
        else:
            server.flags += ["--rules", str(path)]
        fleet = Fleet(nodes, start_before_now(5 * MINUTE_MS))
        server.start()
        preload(bench, server, fleet, now_ms())
        server.finish_starting()
        with live_ingest(server, fleet, now_ms):
            # The first evaluations also register the recorded series.
            seconds, evaluated = seconds_with(rule_groups(count, nodes), 2)
            bench.record(FAILED, server.metric(f"{prefix}_rule_evaluation_failures_total"))
            ingest_seconds, _ = seconds_with([], 1)
        bench.record(CPU, (seconds - ingest_seconds) * count / evaluated)

    bench.measure(measure, only=(Prometheus, Promlake))
