"""Thousands of rules that each read one node, under live ingest."""

import time
from typing import Any

import yaml

from promlake.common.units import MINUTE_MS, now_ms
from promlake.server.demo.fleet import Fleet

from .bench import Bench
from .clients import node_dashboard, node_dashboard_metrics
from .contenders import Contender, Prometheus, Promlake
from .feeding import live_ingest, preload, start_before_now
from .results import figure
from .usage import cpu_seconds

CPU = figure("CPU to evaluate all once, each with its own node and number", "s", (2, "Prometheus"))
SMALL_GROUPS_CPU = figure("The same, in groups of three", "s", (2, "Prometheus"))
UNLIKE_CPU = figure("In groups of 30, if no two can run as one", "s", (2, "Prometheus"))
FAILED = figure("Failed evaluations", "", 0)

_INTERVAL_SECONDS = 15


def rule_groups(nodes: int, are_alike: bool, size: int = 30) -> list[dict[str, Any]]:
    """Each node's dashboard, in groups of `size`. Every other panel is recorded, and the rest never fire."""
    groups = []
    for node in range(nodes):
        # Rules whose functions take different numbers run apart.
        form = f"({{}}) + {node}" if are_alike else f"round({{}}, {1 / (node + 1)})"
        queries = [form.format(read.name) for read in node_dashboard(node, 0, 0, 1)[2:]]
        rules = [
            {"alert": f"Panel{panel}Of{node}", "expr": f"({query}) < -1", "for": "1m"}
            if panel % 2
            else {"record": f"panel{panel}:of{node}", "expr": query}
            for panel, query in enumerate(queries)
        ]
        for first in range(0, len(rules), size):
            name, interval = f"group{node}-{first}", f"{_INTERVAL_SECONDS}s"
            groups.append({"name": name, "interval": interval, "rules": rules[first : first + size]})
    return groups


def run(bench: Bench) -> None:
    count, rounds = bench.sized("rules", 120, 600, 3000), bench.sized("rounds", 1, 2, 8)
    other_rounds, nodes = bench.sized("other_rounds", 1, 1, 2), count // 30
    alike, unlike = rule_groups(nodes, True), rule_groups(nodes, False)

    def measure(server: Contender) -> None:
        def round_with(groups: list[dict[str, Any]], warming_rounds: int, rounds: int) -> tuple[float, float]:
            """CPU time, and evaluations, in one interval."""
            path.write_text(yaml.safe_dump({"groups": groups}))
            server.post("/-/reload").raise_for_status()
            time.sleep(warming_rounds * _INTERVAL_SECONDS)
            evaluated, seconds = evaluations() if groups else 0, cpu_seconds(server)
            time.sleep(rounds * _INTERVAL_SECONDS)
            return (cpu_seconds(server) - seconds) / rounds, (
                evaluations() - evaluated
            ) / rounds if groups else 0

        def evaluations() -> float:
            return server.metric(f"{prefix}_rule_evaluations_total")

        path = server.directory / "rules.yaml"
        prefix = "promlake" if isinstance(server, Promlake) else "prometheus"
        path.write_text("groups: []")
        if isinstance(server, Prometheus):
            server.config = {"rule_files": [str(path)]}
        else:
            server.flags += ["--rules", str(path)]
        # The CPU of ingest is subtracted, so the less there is, the less its noise counts.
        fleet = Fleet(nodes, start_before_now(5 * MINUTE_MS), metrics=node_dashboard_metrics())
        server.start()
        preload(bench, server, fleet, now_ms())
        server.finish_starting()
        with live_ingest(server, fleet, now_ms):
            # The first evaluations also register the recorded series.
            measured = [(CPU, round_with(alike, 2, rounds))]
            if other_rounds:
                measured.append((SMALL_GROUPS_CPU, round_with(rule_groups(nodes, True, 3), 2, other_rounds)))
                measured.append((UNLIKE_CPU, round_with(unlike, 2, other_rounds)))
            bench.record(FAILED, server.metric(f"{prefix}_rule_evaluation_failures_total"))
            ingest_seconds, _ = round_with([], 1, rounds)
        for each, (seconds, evaluated) in measured:
            bench.record(each, (seconds - ingest_seconds) * count / evaluated)

    bench.measure(measure, only=(Prometheus, Promlake))
