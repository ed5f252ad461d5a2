"""Bytes a sample, on the simulated fleet."""

from promlake.common.units import MINUTE_MS
from promlake.server.demo.fleet import Fleet

from .bench import Bench
from .clients import check_reads, range_read
from .contenders import Contender
from .feeding import preload, start_of_history
from .results import figure

SAMPLES = figure("Samples")
BYTES_A_SAMPLE = figure("Bytes a sample, simulated fleet", "", (0.6, "Prometheus"), (0.55, "Prometheus"))


def run(bench: Bench) -> None:
    nodes, minutes = bench.sized("nodes", 4, 25, 50), bench.sized("minutes", 10, 120, 240)
    start_ms = start_of_history(minutes * MINUTE_MS)
    end_ms = start_ms + minutes * MINUTE_MS

    def measure(server: Contender) -> None:
        server.start()
        samples = preload(bench, server, Fleet(nodes, start_ms, incidents_ms=end_ms), end_ms)
        server.flush()
        server.compact()
        metrics = ("DCGM_FI_DEV_POWER_USAGE", "node_cpu_seconds_total", "container_memory_rss")
        reads = [range_read(f"sum(sum_over_time({metric}[5m]))", start_ms, end_ms, 300) for metric in metrics]
        check_reads(bench, server, reads, start_ms)
        bench.record(SAMPLES, samples)
        bench.record(BYTES_A_SAMPLE, server.stored_bytes() / samples)

    bench.measure(measure)
