"""Readers, as Grafana would be: single requests, and a dashboard of 30 panels for one node."""

import http.client
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlencode

import orjson

from promlake.server.demo.cluster import node_ip, node_name

from .bench import Bench
from .contenders import Contender

GRAFANA_TIMEOUT_SECONDS = 30
PANELS_AT_A_TIME = 6


class Read(NamedTuple):
    endpoint: str
    parameters: Mapping[str, Any]
    dashboard: str = ""

    @property
    def name(self) -> str:
        return str(self.parameters.get("query") or f"{self.endpoint} of {self.parameters.get('match[]')}")


class Outcome(NamedTuple):
    status: int  # 0 if there was no reply in time.
    seconds: float
    body: bytes

    @property
    def data(self) -> Any:
        if self.status != 200:
            raise RuntimeError(f"a read got status {self.status}: {self.body[:300].decode(errors='replace')}")
        return orjson.loads(self.body)["data"]


def range_read(query: str, start_ms: int, end_ms: int, step_seconds: int, dashboard: str = "") -> Read:
    times = {"start": start_ms // 1000, "end": end_ms // 1000, "step": step_seconds}
    return Read("query_range", {"query": query, **times}, dashboard)


def variable_read(label: str, selector: str, start_ms: int, end_ms: int) -> Read:
    times = {"start": start_ms // 1000, "end": end_ms // 1000}
    return Read(f"label/{label}/values", {"match[]": selector, **times, "limit": 40_000})


def fetch(server: Contender, read: Read, timeout_seconds: float = 300, keep_body: bool = True) -> Outcome:
    """The time is until the reply's last byte. The standard client leaves the cores to the server."""
    headers = {"X-Dashboard-Uid": read.dashboard} if read.dashboard else {}
    connection = http.client.HTTPConnection(server.address, timeout=timeout_seconds)
    started = time.perf_counter()
    try:
        connection.request("GET", f"/api/v1/{read.endpoint}?{urlencode(read.parameters)}", headers=headers)
        reply = connection.getresponse()
        body = reply.read() if keep_body else b""
        while not keep_body and reply.read(1 << 20):
            if time.perf_counter() > started + timeout_seconds:
                raise TimeoutError
        return Outcome(reply.status, time.perf_counter() - started, body)
    except (OSError, http.client.HTTPException) as error:
        return Outcome(0, time.perf_counter() - started, repr(error).encode())
    finally:
        connection.close()


def require_rollups(server: Contender, read: Read) -> None:
    """Or the figure would be of something else. The range's last instant may need a few samples."""
    outcome = fetch(server, read._replace(parameters={**read.parameters, "stats": "all"}))
    rows = outcome.data["stats"]["samplesByResolution"]
    if rows["raw"] >= rows["5m"] + rows["1h"]:
        raise RuntimeError(f"{read.name} was not answered from rollups: it read {rows}")


def load_dashboard(server: Contender, reads: Sequence[Read]) -> list[Outcome]:
    with ThreadPoolExecutor(PANELS_AT_A_TIME) as pool:
        return list(pool.map(lambda read: fetch(server, read, GRAFANA_TIMEOUT_SECONDS), reads))


def check_reads(
    bench: Bench, server: Contender, reads: Sequence[Read], origin_ms: int, variant: str = ""
) -> None:
    for read in reads:
        bench.check(server, f"{read.name} {variant}".strip(), fetch(server, read).data, origin_ms)


def seconds_for(server: Contender, reads: Sequence[Read]) -> float:
    """For all of them, a few at a time. Each must succeed."""
    started = time.perf_counter()
    outcomes = load_dashboard(server, reads) if len(reads) > 1 else [fetch(server, reads[0])]
    seconds = time.perf_counter() - started
    if failed := next((outcome for outcome in outcomes if outcome.status != 200), None):
        raise RuntimeError(f"a read got status {failed.status}: {failed.body[:300].decode(errors='replace')}")
    return seconds


def median_of(measure: Callable[[], float], at_most: int = 15, budget_seconds: float = 2) -> float:
    """Of three measurements, or of more if they are quick."""
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < at_most and sum(seconds) < budget_seconds):
        seconds.append(measure())
    return statistics.median(seconds)


def node_dashboard(
    node: int, start_ms: int, end_ms: int, step_seconds: int, window: str = "1m"
) -> list[Read]:
    """Two variables and 30 panels."""
    name = node_name(node)
    gpus, host, pods = f'Hostname="{name}"', f'instance="{node_ip(node)}:9100"', f'node="{name}"'
    fields = ["GPU_UTIL", "POWER_USAGE", "GPU_TEMP", "MEMORY_TEMP", "SM_CLOCK", "FB_USED", "MEM_COPY_UTIL"]
    queries = [f"max by (gpu) (DCGM_FI_DEV_{field}{{{gpus}}})" for field in [*fields, "FB_FREE"]]
    queries += [
        f"DCGM_FI_PROF_{field}{{{gpus}}}" for field in ["PIPE_TENSOR_ACTIVE", "DRAM_ACTIVE", "PCIE_TX_BYTES"]
    ]
    counters = ["disk_read_bytes", "disk_written_bytes", "disk_io_time_seconds", "context_switches"]
    counters += ["network_receive_bytes", "network_transmit_bytes", "pressure_cpu_waiting_seconds"]
    counters += ["infiniband_port_data_received_bytes", "infiniband_port_data_transmitted_bytes"]
    queries += [f"rate(node_{counter}_total{{{host}}}[{window}])" for counter in counters]
    queries += [
        f"node_{gauge}{{{host}}}" for gauge in ["load1", "hwmon_temp_celsius", "netstat_Tcp_CurrEstab"]
    ]
    relists = f"rate(kubelet_pleg_relist_duration_seconds_bucket{{{pods}}}[{window}])"
    queries += [
        f"sum by (mode) (rate(node_cpu_seconds_total{{{host}}}[{window}]))",
        f'1 - avg(rate(node_cpu_seconds_total{{{host},mode="idle"}}[{window}]))',
        f"node_memory_MemTotal_bytes{{{host}}} - node_memory_MemAvailable_bytes{{{host}}}",
        f"1 - node_filesystem_avail_bytes{{{host}}} / node_filesystem_size_bytes{{{host}}}",
        f"sum by (pod) (rate(container_cpu_usage_seconds_total{{{pods}}}[{window}]))",
        f"sum by (pod) (container_memory_working_set_bytes{{{pods}}})",
        f"histogram_quantile(0.9, sum by (le) ({relists}))",
    ]
    return [
        variable_read("nodename", "node_uname_info", start_ms, end_ms),
        variable_read("gpu", f"DCGM_FI_DEV_GPU_UTIL{{{gpus}}}", start_ms, end_ms),
        *(range_read(query, start_ms, end_ms, step_seconds, "node") for query in queries),
    ]


def node_dashboard_metrics() -> str:
    """A pattern for the names of those that its panels read."""
    panels = " ".join(read.name for read in node_dashboard(0, 0, 0, 1)[2:])
    return "|".join(sorted(set(re.findall(r"(\w+)\{", panels))))
