"""`promlake import` against `promtool tsdb dump`, on directories that Prometheus was killed in."""

import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow.parquet as pq

from promlake.common.units import HOUR_MS
from promlake.server.demo.fleet import PERIOD_MS, Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench, WrongAnswerError
from .contenders import Contender, Prometheus, Promlake
from .feeding import start_of_history
from .peers import find_peer
from .results import figure
from .usage import Usage, resident_bytes

SAMPLES = figure("Samples")
SPEED = figure("Samples a second, from a directory", "", (1, "Prometheus"), higher=True)
EFFICIENCY = figure("Samples per CPU-second, from a directory", "", (1, "Prometheus"), higher=True)
MEMORY = figure("The command's peak memory", "bytes")
MEMORY_GROWTH = figure("That, over a run with half the nodes and half the hours", "times", 1.2)


class _Source(NamedTuple):
    path: Path
    samples: int


class _Cost(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


def run(bench: Bench) -> None:
    nodes, hours = bench.sized("nodes", 2, 4, 6), bench.sized("hours", 2, 4, 8)

    def measure(server: Contender) -> None:
        if isinstance(server, Promlake):
            _run([server.python, "-m", "promlake.server", "compile"], server.directory)
            small_peak_bytes = _import(_started_empty(server), small)[0].peak_bytes
            cost, seconds = _import(_started_empty(server), large)
            growth = {MEMORY_GROWTH: cost.peak_bytes / small_peak_bytes}
        else:
            began = time.perf_counter()
            cost = _run([find_peer("promtool"), "tsdb", "dump", large.path], server.directory)
            seconds, growth = time.perf_counter() - began, {}
        rates = {SPEED: large.samples / seconds, EFFICIENCY: large.samples / cost.cpu_seconds}
        for one, value in ({SAMPLES: large.samples} | rates | {MEMORY: cost.peak_bytes} | growth).items():
            bench.record(one, value)

    bench.options.results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="data-", dir=bench.options.results.absolute()) as folder:
        small = _killed_prometheus(Path(folder, "small"), nodes // 2, hours // 2)
        large = _killed_prometheus(Path(folder, "large"), nodes, hours)
        bench.measure(measure, only=[Prometheus, Promlake])


def _killed_prometheus(folder: Path, nodes: int, hours: int) -> _Source:
    start_ms = start_of_history(hours * HOUR_MS)
    with Prometheus(folder) as prometheus:
        sender, fleet = Sender(prometheus.write_url), Fleet(nodes, start_ms)
        sender.send_history(fleet, start_ms + hours * HOUR_MS - PERIOD_MS)
        prometheus.finish_background_work()
        prometheus.stop()  # It writes out its full chunks now, as it otherwise does once a minute.
        prometheus.start()
        sender.send_history(fleet, start_ms + hours * HOUR_MS)
        prometheus.kill()
    return _Source(prometheus.data_directory, sender.totals.samples)


def _started_empty(server: Promlake) -> Promlake:
    server.kill()
    shutil.rmtree(server.data_directory, ignore_errors=True)
    server.start()
    server.finish_starting()
    return server


def _import(server: Promlake, source: _Source) -> tuple[_Cost, float]:
    """The time and the CPU include the server's, until it has sealed every hour."""
    command = [server.python, "-m", "promlake.server", "import", source.path, "--url", server.url]
    with Usage(server) as usage:
        cost = _run(command, server.directory)
        server.flush()
    stored = sum(
        pq.read_metadata(file).num_rows for file in server.data_directory.glob("samples/*/*/*.parquet")
    )
    if stored != source.samples:
        raise WrongAnswerError(f"{stored} samples are stored, of {source.samples}")
    return cost._replace(cpu_seconds=cost.cpu_seconds + usage.cpu_seconds), usage.wall_seconds


def _run(command: Sequence[str | Path], folder: Path) -> _Cost:
    before, peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, resident_bytes([process])[0])
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return _Cost(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak_bytes)
