"""One query at three sizes on a query node: on its own threads, and on Ray with one worker and with two."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.server.demo.fleet import Fleet

from .answers import Answer, answer_of, share_that_agrees
from .bench import Bench, WrongAnswerError
from .clients import Read, fetch, median_of, range_read, seconds_for
from .contenders import Contender, Promlake
from .feeding import preload, start_of_history
from .ray_cluster import ENVIRONMENT, RayCluster
from .results import figure
from .service import free_port

_QUERY = "sum by (mode) (rate(node_cpu_seconds_total[5m]))"
_CONNECT_SECONDS = 60


def run(bench: Bench) -> None:
    nodes, hours = bench.sized("nodes", 2, 20, 60), bench.sized("hours", 16, 16, 32)
    start_ms = start_of_history((hours + 1) * HOUR_MS)
    end_ms = start_ms + hours * HOUR_MS
    spans_ms = [hours * HOUR_MS // share for share in (16, 4, 1)]
    reads = [range_read(_QUERY, end_ms - span_ms + 5 * MINUTE_MS, end_ms, 60) for span_ms in spans_ms]

    def measure(writer: Contender) -> None:
        bucket = ["--object-store", (writer.directory / "bucket").as_uri()]
        (writer.directory / "bucket").mkdir()
        writer.flags += bucket
        writer.start()
        preload(bench, writer, Fleet(nodes, start_ms, shards=2, metrics="node_cpu_seconds_total"), end_ms)
        writer.flush()
        expected: list[tuple[int, Answer]] = []
        seconds: dict[tuple[int, str], float] = {}

        @contextmanager
        def query_node(*flags: str) -> Iterator[Promlake]:
            role = ["--role", "query", "--rate-limits-observe-only", *Promlake.without_result_cache]
            node = Promlake(writer.directory / "query", *bucket, *role, *flags)
            node.environment |= ENVIRONMENT
            with node:
                node.finish_starting()
                yield node

        def time_reads(node: Promlake, path: str) -> None:
            for size, read in enumerate(reads):
                samples, answer = _answer(node, read, start_ms)
                if size == len(expected):
                    expected.append((samples, answer))
                if not answer or share_that_agrees(answer, expected[size][1], node.tolerance) < 1:
                    raise WrongAnswerError(f"{path}: the answer is empty, or differs from the local one")
                seconds[size, path] = median_of(lambda read=read: seconds_for(node, [read]))  # type: ignore[misc]
                bench.say(f"{samples:,} samples, {path}: {seconds[size, path]:.3f} s")

        for path, threads in (("local, one thread", "1"), ("local, two threads", "2")):
            with query_node("--query-threads", threads) as node:
                time_reads(node, path)
        with (
            RayCluster(free_port(), 0) as cluster,
            query_node("--ray-address", cluster.address, "--ray-min-samples", "0") as node,
        ):
            for cpus, path in enumerate(("Ray, one worker", "Ray, two workers"), 1):
                cluster.add_workers(1)
                _wait_for_cpus(node, cpus)
                before = node.metric("promlake_ray_queries_total")
                time_reads(node, path)
                if (
                    node.metric("promlake_ray_fallbacks_total")
                    or node.metric("promlake_ray_queries_total") == before
                ):
                    raise RuntimeError(f"not all queries ran on Ray:\n{node.log[-1000:]}")
        for (size, path), value in sorted(seconds.items(), key=lambda item: item[0][0]):
            bench.record(figure(f"{expected[size][0] / 1e6:,.3g} million samples: {path}", "s"), value)

    bench.measure(measure, only=[Promlake])


def _answer(node: Promlake, read: Read, origin_ms: int) -> tuple[int, Answer]:
    """With the samples that it scanned. This first run also fills the caches."""
    data = fetch(node, read._replace(parameters={**read.parameters, "stats": "all"})).data
    return data["stats"]["samplesScanned"], answer_of(data, origin_ms)


def _wait_for_cpus(node: Promlake, cpus: int) -> None:
    deadline = time.monotonic() + _CONNECT_SECONDS
    while node.metric("promlake_ray_cpus") != cpus:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the query node does not see {cpus} CPUs:\n{node.log[-1000:]}")
        time.sleep(0.1)
