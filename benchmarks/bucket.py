"""What a query node fetches from a real S3 server, for one node's panels and for the fleet's."""

from contextlib import ExitStack

import pyarrow.compute as pc
import pyarrow.parquet as pq

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.server.demo.cluster import node_ip, node_name
from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench, WrongAnswerError
from .clients import fetch, range_read
from .contenders import Contender, Promlake
from .feeding import preload, send_scrapes, start_before_now
from .minio import Minio
from .results import figure

_CPU, _GPU = "node_cpu_seconds_total", "DCGM_FI_DEV_GPU_UTIL"
_MOST_PERCENT = 5


def run(bench: Bench) -> None:
    nodes, minutes = bench.sized("nodes", 4, 100, 1000), bench.sized("minutes", 10, 30, 60)
    start_ms = start_before_now(2 * HOUR_MS, HOUR_MS)
    end_ms = start_ms + minutes * MINUTE_MS

    def cpu_panel(node: int) -> str:
        return f'sum by (mode) (rate({_CPU}{{instance="{node_ip(node)}:9100"}}[5m]))'

    def gpu_panel(node: int) -> str:
        return f'{_GPU}{{Hostname="{node_name(node)}"}}'

    def measure(writer: Contender) -> None:
        with Minio(writer.directory / "minio") as s3, ExitStack() as stack:
            writer.flags += ["--object-store", s3.bucket_url(), *writer.without_result_cache]
            writer.environment |= s3.client_environment
            writer.start()
            fleet = Fleet(nodes, start_ms)
            send_scrapes(bench, Sender(writer.write_url), fleet, 1)  # Ids as live senders' shards give them.
            preload(bench, writer, fleet, end_ms)
            writer.flush()
            node = Promlake(writer.directory / "query", "--role", "query", *writer.flags)
            node.environment |= s3.client_environment
            stack.callback(node.stop)

            def ask(name: str, query: str, metric_bytes: float | None = None) -> None:
                read, before = range_read(query, start_ms + 5 * MINUTE_MS, end_ms - 1, 15), _fetched(node)
                outcome = fetch(node, read)
                requests, size_bytes = (now - then for now, then in zip(_fetched(node), before, strict=True))
                if not outcome.data["result"] or outcome.data != fetch(writer, read).data:
                    raise WrongAnswerError(f"{query} differs from the writer's own answer, or is empty")
                bench.record(figure(f"{name}: time", "s"), outcome.seconds)
                bench.record(figure(f"{name}: requests"), requests)
                bench.record(figure(f"{name}: bytes", "bytes"), size_bytes)
                if metric_bytes is not None:
                    share = figure(f"{name}: percent of the metric's bytes", "", _MOST_PERCENT)
                    bench.record(share, 100 * size_bytes / metric_bytes)

            for name, metric, panel in [
                ("One node's CPUs", _CPU, cpu_panel),
                ("One node's GPUs", _GPU, gpu_panel),
            ]:
                metric_bytes = _bytes_of(writer, metric)
                bench.record(figure(f"`{metric}`, stored: bytes", "bytes"), metric_bytes)
                _restart(node)
                ask(f"{name}, cold", panel(nodes // 3), metric_bytes)
                ask(f"{name}, then another node's", panel(2 * nodes // 3), metric_bytes)
                ask(f"{name}, warm", panel(nodes // 3))
            _restart(node)
            for warmth in ("cold", "warm"):
                ask(f"The fleet's CPUs, {warmth}", f"sum by (mode) (rate({_CPU}[5m]))")

    bench.measure(measure, only=[Promlake])


def _restart(node: Contender) -> None:
    """Its caches then hold nothing."""
    node.stop()
    node.start()
    node.finish_starting()


def _fetched(node: Contender) -> tuple[float, ...]:
    lines = node.get("/metrics").text.splitlines()
    return tuple(
        sum(
            float(line.split()[1]) for line in lines if line.startswith(f"promlake_object_store_{name}_total")
        )
        for name in ("requests", "bytes")
    )


def _bytes_of(writer: Contender, metric: str) -> float:
    """A row group that it shares with other metrics counts by its share of the rows."""
    size_bytes = 0.0
    for path in writer.data_directory.glob("samples/*/*/*.parquet"):
        file = pq.ParquetFile(path)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if group.column(0).statistics.min <= metric <= group.column(0).statistics.max:
                rows = pc.sum(pc.equal(file.read_row_group(number, ["metric"])["metric"], metric)).as_py()
                stored_bytes = sum(group.column(i).total_compressed_size for i in range(group.num_columns))
                size_bytes += stored_bytes * rows / group.num_rows
    return size_bytes
