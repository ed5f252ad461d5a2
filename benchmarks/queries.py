"""Fleet-wide queries over two hours, a large reply, a variable, and a dashboard that refreshes."""

import statistics

from promlake.common.units import MINUTE_MS
from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .clients import Read, check_reads, fetch, median_of, range_read, seconds_for, variable_read
from .contenders import Contender
from .feeding import preload, send_scrapes, start_of_history
from .results import BETTER_PEER, Figure, figure

# No two rows read the same samples, so that each is cold after a single restart.
FLEET_WIDE = {
    "`sum by (rate())`": "sum by (mode) (rate(node_cpu_seconds_total[5m]))",
    "`histogram_quantile`": "histogram_quantile(0.99, sum by (le, operation_type) "
    "(rate(kubelet_runtime_operations_duration_seconds_bucket[5m])))",
    "`topk`": "topk(10, DCGM_FI_PROF_PCIE_RX_BYTES)",
    "`group_left` join": "sum by (owner_name) "
    "(DCGM_FI_DEV_POWER_USAGE * on (namespace, pod) group_left (owner_name) kube_pod_owner)",
}
_LARGE_REPLY = "DCGM_FI_PROF_DRAM_ACTIVE"
_VARIABLE = ("Hostname", "DCGM_FI_DEV_GPU_UTIL")

MEAN = figure("Geometric mean of those four, warm", "s", (0.7, "VictoriaMetrics"))
FIRST_LOAD = figure("Those four together, first load", "s")
REFRESH = figure("Its refresh 30 s later", "s")
SAVING = figure("First load over refresh", "times", 5, higher=True)


def run(bench: Bench) -> None:
    nodes, minutes = bench.sized("nodes", 4, 25, 105), bench.sized("minutes", 10, 120, 120)
    start_ms = start_of_history((minutes + 5) * MINUTE_MS)
    end_ms = start_ms + minutes * MINUTE_MS

    def fleet_wide(shift_ms: int = 0) -> list[Read]:
        """From the first moment with a full window, at the scrape interval."""
        first_ms = start_ms + 5 * MINUTE_MS + shift_ms
        return [range_read(query, first_ms, end_ms + shift_ms, 15) for query in FLEET_WIDE.values()]

    def measure(server: Contender) -> None:
        fleet = Fleet(nodes, start_ms, forms=["honor-labels"])  # The join is on `pod`.
        server.flags = list(server.without_result_cache)
        server.start()
        preload(bench, server, fleet, end_ms)
        server.flush()
        server.compact()
        server.restart_cold()
        warm = [
            time_read(bench, server, figure(name, "s", (1, "VictoriaMetrics")), read, start_ms)
            for name, read in zip(FLEET_WIDE, fleet_wide(), strict=True)
        ]
        bench.record(MEAN, statistics.geometric_mean(warm))
        large = figure(f"A reply of {nodes * 8 * minutes * 4:,} points", "s", (1, BETTER_PEER))
        time_read(bench, server, large, range_read(_LARGE_REPLY, start_ms + 15_000, end_ms, 15), start_ms)
        variable = figure("Label values for a variable", "s", (1, BETTER_PEER))
        time_read(bench, server, variable, variable_read(*_VARIABLE, start_ms, end_ms), start_ms)

        if server.flags:
            server.flags = []
            server.restart_cold()
            # Other steps, to warm everything except the result cache.
            seconds_for(server, [range_read(query, start_ms, end_ms, 240) for query in FLEET_WIDE.values()])
        server.finish_background_work()  # Such as making the hot copies that the restart lost.
        first_seconds = seconds_for(server, fleet_wide())

        def refresh() -> float:
            send_scrapes(bench, Sender(server.write_url), fleet, 2)
            server.show_writes()
            return seconds_for(server, fleet_wide(fleet.now_ms - end_ms))

        refresh_seconds = median_of(refresh, at_most=3)
        check_reads(bench, server, fleet_wide(fleet.now_ms - end_ms), start_ms, "refreshed")
        bench.record(FIRST_LOAD, first_seconds)
        bench.record(REFRESH, refresh_seconds)
        bench.record(SAVING, first_seconds / refresh_seconds)

    bench.measure(measure)


def time_read(bench: Bench, server: Contender, row: Figure, read: Read, origin_ms: int) -> float:
    """Record its first time as cold and later ones as warm, if its answer is right. Returns the warm time."""
    cold = fetch(server, read)
    bench.check(server, read.name, cold.data, origin_ms)
    warm_seconds = median_of(lambda: seconds_for(server, [read]))
    bench.record(row.model_copy(update={"name": f"{row.name}, warm"}), warm_seconds)
    bench.record(row.model_copy(update={"name": f"{row.name}, cold"}), cold.seconds)
    return warm_seconds
