"""Small requests: one node's dashboard within a small fleet and a large one, under live ingest."""

import functools
import http.client
import itertools
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any
from urllib.parse import urlencode

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.server.demo.cluster import node_name
from promlake.server.demo.fleet import Fleet

from .bench import Bench
from .clients import (
    PANELS_AT_A_TIME,
    Read,
    check_reads,
    fetch,
    median_of,
    node_dashboard,
    node_dashboard_metrics,
)
from .contenders import Contender
from .dashboards import Dashboard
from .feeding import live_ingest, preload, start_before_now
from .results import figure
from .usage import cpu_seconds

_TWICE_PROMETHEUS = (2, "Prometheus")


class Grafana:
    """It keeps its connections open, and posts its queries."""

    def __init__(self, server: Contender) -> None:
        self._connections = [http.client.HTTPConnection(server.address) for _ in range(PANELS_AT_A_TIME)]
        self._server = server
        self._threads = ThreadPoolExecutor(PANELS_AT_A_TIME)

    def close(self) -> None:
        self._threads.shutdown()
        for connection in self._connections:
            connection.close()

    def seconds_for(self, reads: Sequence[Read], connections: int, encoding: str = "identity") -> float:
        ask, started = functools.partial(_ask, iter(reads), encoding), time.perf_counter()
        list(self._threads.map(ask, self._connections[:connections]))
        return time.perf_counter() - started

    def median_seconds(
        self,
        loads: Sequence[Sequence[Read]],
        connections: int,
        encoding: str = "identity",
        is_cold: bool = False,
    ) -> float:
        left = itertools.cycle(loads)
        if not is_cold:
            self._server.warm_files()

        def load() -> float:
            if is_cold:
                self._server.cool_files()
            time.sleep(0.2)  # Spreads the loads over a scrape's writes.
            return self.seconds_for(next(left), connections, encoding)

        return median_of(load, len(loads), budget_seconds=5)


def _ask(reads: Iterator[Read], encoding: str, connection: http.client.HTTPConnection) -> None:
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept-Encoding": encoding}
    for read in reads:
        path, form = f"/api/v1/{read.endpoint}", urlencode(read.parameters)
        if read.endpoint.startswith("query"):
            connection.request("POST", path, form.encode(), headers)
        else:
            connection.request("GET", f"{path}?{form}", headers=headers)
        reply = connection.getresponse()
        body = reply.read()
        if reply.status != 200:
            raise RuntimeError(f"{read.name} got status {reply.status}: {body[:300]!r}")


def run(bench: Bench) -> None:
    sizes = [
        (bench.sized("nodes", 8, 48, 48), bench.sized("minutes", 5, 60, 60)),
        (bench.sized("large_nodes", 0, 0, 1000), bench.sized("large_minutes", 5, 60, 60)),
    ]
    long_nodes, long_hours = bench.sized("long_nodes", 0, 0, 240), bench.sized("long_hours", 6, 6, 6)
    end_ms = start_before_now(0)

    def measure(server: Contender) -> None:
        for nodes, minutes in (size for size in sizes if size[0]):
            server.start()
            _measure(bench, server, Fleet(nodes, end_ms - minutes * MINUTE_MS), nodes, end_ms)
            server.kill()
            shutil.rmtree(server.data_directory)
        if long_nodes:
            server.start()
            _measure_long(bench, server, long_nodes, long_hours, end_ms)

    bench.measure(measure)


def _measure_long(bench: Bench, server: Contender, nodes: int, hours: int, end_ms: int) -> None:
    """Grafana's default range, and its step for that. Only the dashboard's metrics are sent."""
    fleet = Fleet(nodes, end_ms - hours * HOUR_MS, metrics=node_dashboard_metrics())
    first, *unread = (
        node_dashboard(node, fleet.start_ms + 2 * MINUTE_MS, end_ms, 20, "1m15s")[2:]
        for node in range(0, nodes, max(nodes // 16, 1))
    )
    preload(bench, server, fleet, end_ms)
    server.finish_starting()
    check_reads(bench, server, first, fleet.start_ms, f"over {hours} hours")
    server.finish_background_work()
    with closing(Grafana(server)) as grafana, live_ingest(server, fleet):
        seconds = grafana.median_seconds(unread, PANELS_AT_A_TIME)
    bench.record(figure(f"{nodes:,} nodes, 30 panels over {hours} hours", "s", _TWICE_PROMETHEUS), seconds)


def _measure(bench: Bench, server: Contender, fleet: Fleet, nodes: int, end_ms: int) -> None:
    def dashboard(node: int) -> list[Read]:
        return node_dashboard(node, fleet.start_ms + MINUTE_MS, end_ms, 15)

    def record(name: str, value: float, unit: str, *targets: float | tuple[float, str]) -> None:
        bench.record(figure(f"{nodes:,} nodes, {name}", unit, *targets), value)

    def shipped_dashboard(node: int) -> list[Read]:
        shipped = Dashboard("node", fleet.start_ms + MINUTE_MS, end_ms)
        shipped.load_variables(lambda read: fetch(server, read).data, {"node": node_name(node)})
        return [read for _, read in shipped.reads()]

    preload(bench, server, fleet, end_ms)
    server.finish_starting()
    check_reads(bench, server, dashboard(0) + shipped_dashboard(0), fleet.start_ms, f"of {nodes}")
    server.finish_background_work()
    # Each node is read once, so that no result is cached. The steps spread each kind of load over the fleet.
    loads = (min(nodes, 48) - 1) // 5
    unread = [dashboard(1 + step * (nodes - 1) // (5 * loads)) for step in range(5 * loads)]
    for_cpu, for_six, for_one, for_gzip, for_cold = (unread[kind::5] for kind in range(5))

    # Its queries are new too, but its nodes are those of `for_cpu`.
    for_shipped = [shipped_dashboard(1 + step * (nodes - 1) // loads) for step in range(loads)]

    with closing(Grafana(server)) as grafana:

        def median_seconds(dashboards: list[list[Read]], part: slice, *how: Any) -> float:
            return grafana.median_seconds([reads[part] for reads in dashboards], *how)

        def cpu_seconds_of_one(reads: Sequence[Read]) -> float:
            before = cpu_seconds(server)
            grafana.seconds_for(reads, PANELS_AT_A_TIME)
            return (cpu_seconds(server) - before) / len(reads)

        panels = [read for reads in for_cpu for read in reads[2:]]
        constants = [
            read._replace(parameters={**read.parameters, "query": f"vector({number})"})
            for number, read in enumerate(panels)
        ]
        server.warm_files()
        record("CPU for a panel", cpu_seconds_of_one(panels), "s")
        record("CPU for `vector(n)`", cpu_seconds_of_one(constants), "s")
        with live_ingest(server, fleet):
            six = median_seconds(for_six, slice(2, None), PANELS_AT_A_TIME)
            one = median_seconds(for_one, slice(2, None), 1)
            gzipped = median_seconds(for_gzip, slice(2, None), PANELS_AT_A_TIME, "gzip")
            shipped = grafana.median_seconds(for_shipped, PANELS_AT_A_TIME)
            cold = median_seconds(for_cold, slice(2, None), PANELS_AT_A_TIME, "identity", True)
            variables = median_seconds(for_six, slice(2), 1)
    record("30 panels on six connections", six, "s", _TWICE_PROMETHEUS)
    record("30 panels on six, cold", cold, "s", _TWICE_PROMETHEUS)
    record("30 panels on one", one, "s")
    record("six over one", six / one, "times", 1)
    record("30 panels on six, with gzip as Grafana asks", gzipped, "s", _TWICE_PROMETHEUS)
    record("the shipped Node dashboard", shipped, "s")
    record("label values for two variables", variables, "s", _TWICE_PROMETHEUS)
