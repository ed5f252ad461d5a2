"""OTLP beside remote write: the same samples both ways, and remote write while OTLP senders never pause."""

import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp

from promlake.common.units import GIB
from promlake.ingest.otlp.translation import Translation
from promlake.ingest.otlp.wire import Bodies
from promlake.server.http.access import OTLP_PATH

from .bench import Bench, WrongAnswerError
from .contenders import Contender, Promlake
from .feeding import start_before_now
from .results import figure
from .usage import Usage

OTLP_SPEED = figure("Samples per CPU-second, OTLP", higher=True)
WRITE_SPEED = figure("Samples per CPU-second, remote write", higher=True)
QUIET = figure("A remote write's median time, alone", "s")
CONTENDED = figure("That, beside OTLP senders that never pause", "s")

_INTERVAL_MS = 1000
_PROCESSES_PER_REQUEST, _GPUS, _GAUGES = 10, 8, 20
_BOUNDS = [0.01 * 2**power for power in range(12)]
_SENDERS = 4


def run(bench: Bench) -> None:
    requests = bench.sized("requests", 4, 100, 400)
    start_ms = start_before_now(requests * _INTERVAL_MS)

    def exports(job: str) -> list[otlp.MetricsData]:
        return [_export(job, start_ms + number * _INTERVAL_MS) for number in range(requests)]

    def measure(server: Contender) -> None:
        pushed = [export.SerializeToString() for export in exports("pushed")]
        written, samples = _as_remote_write(exports("written"))
        server.start()
        server.finish_starting()
        for speed, url, bodies in [
            (OTLP_SPEED, server.url + OTLP_PATH, pushed),
            (WRITE_SPEED, server.write_url, written),
        ]:
            _send(url, bodies[:1])
            with Usage(server) as usage:
                _send(url, bodies[1:])
                server.flush()
            bench.record(speed, samples * (1 - 1 / requests) / usage.cpu_seconds)
        for job in ("pushed", "written"):
            [row] = server.query(f'sum(count_over_time(train_gauge_0{{job="{job}"}}[1d]))', time.time())
            if float(row["value"][1]) != requests * _PROCESSES_PER_REQUEST * _GPUS:
                raise WrongAnswerError(f"{job} has {row['value'][1]} samples of one gauge")

        bench.record(QUIET, statistics.median(_send(server.write_url, written)))
        done = threading.Event()
        with ThreadPoolExecutor(_SENDERS) as threads:
            senders = [
                threads.submit(_send, server.url + OTLP_PATH, _until(done, pushed)) for _ in range(_SENDERS)
            ]
            try:
                bench.record(CONTENDED, statistics.median(_send(server.write_url, written)))
            finally:
                done.set()
        for sender in senders:
            sender.result()

    bench.measure(measure, only=[Promlake])


def _export(job: str, time_ms: int) -> otlp.MetricsData:
    """What a collector batches from training processes: gauges for each GPU, and a histogram."""
    export, time_ns = otlp.MetricsData(), time_ms * 1_000_000
    for process in range(_PROCESSES_PER_REQUEST):
        group = export.resource_metrics.add()
        for key, text in {"service.name": job, "service.instance.id": f"rank-{process}"}.items():
            group.resource.attributes.add(key=key).value.string_value = text
        metrics = group.scope_metrics.add().metrics
        for number in range(_GAUGES):
            points = metrics.add(name=f"train.gauge.{number}").gauge.data_points
            for gpu in range(_GPUS):
                point = points.add(time_unix_nano=time_ns, as_double=(time_ms + gpu) % 997 / 7)
                for key, text in {"gpu": str(gpu), "model": "llm-70b", "phase": "pretraining"}.items():
                    point.attributes.add(key=key).value.string_value = text
        steps = metrics.add(name="train.step", unit="s").histogram
        steps.aggregation_temporality = otlp.AGGREGATION_TEMPORALITY_CUMULATIVE
        counts = [time_ms // 1000 % 100_000] * (len(_BOUNDS) + 1)
        steps.data_points.add(
            time_unix_nano=time_ns, explicit_bounds=_BOUNDS, bucket_counts=counts, count=sum(counts)
        )
    return export


def _as_remote_write(exports: list[otlp.MetricsData]) -> tuple[list[bytes], int]:
    """A body for each, and the count of all samples."""
    written, samples = [], 0
    for export in exports:
        bodies = Bodies(max_samples=GIB, max_decompressed_bytes=GIB)
        for group in export.resource_metrics:
            translation = Translation(bodies, ())
            translation.add(group)
            translation.add_target_info()
        written += bodies.take()
        samples += bodies.samples
    return written, samples


def _until(done: threading.Event, bodies: list[bytes]) -> Iterator[bytes]:
    while not done.is_set():
        yield from (body for body in bodies if not done.is_set())


def _send(url: str, bodies: Iterable[bytes]) -> list[float]:
    """The seconds that each took."""
    headers = {"content-type": "application/x-protobuf"}
    with httpx.Client(headers=headers, timeout=120, trust_env=False) as client:
        return [client.post(url, content=body).raise_for_status().elapsed.total_seconds() for body in bodies]
