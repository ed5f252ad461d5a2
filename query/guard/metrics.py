"""A metric for each of the guard's decisions."""

import itertools
import threading
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from promlake.common.tallies import Durations
from promlake.common.units import now_ms
from promlake.query.meter import Cost

from .budgets import Budget
from .lanes import Lane, Lanes
from .ledger import Ledger
from .memory import MemoryPool
from .pacing import Pacer
from .read import Kind
from .refusals import OUTCOMES, REFUSALS, SERVED
from .request import ReadRequest

_DURATION_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
_TOP_CLIENTS = 10


class GuardMetrics(Collector):
    def __init__(
        self, registry: CollectorRegistry | None, lanes: Lanes, pacer: Pacer, pool: MemoryPool, ledger: Ledger
    ) -> None:
        self._lanes, self._pacer, self._pool, self._ledger = lanes, pacer, pool, ledger

        def counter(name: str, description: str, **labels: Iterable[str]) -> Counter:
            metric = Counter(f"promlake_{name}_total", description, labels, registry=registry)
            # `increase` cannot see the first rise of a series that was absent before it.
            for values in itertools.product(*labels.values()) if labels else ():
                metric.labels(*values)
            return metric

        self.shared = counter("reads_shared", "Requests that joined an identical one in flight.")
        self.restarts = counter(
            "read_restarts", "Slow or memory-starved reads that began again.", reason=("slow", "memory")
        )
        self.held = counter(
            "reads_held", "Replies held back, in a flood or a loop.", reason=("repeated", "refused")
        )
        self.over_budget = counter(
            "reads_over_budget", "Reads past a budget.", budget=Budget, action=("refused", "observed")
        )
        self.slow = counter("slow_reads", "Reads that took longer than slow_query_threshold.")
        # What every read counts is in plain numbers, under one lock.
        self._lock = threading.Lock()
        self._reads = dict.fromkeys(itertools.product(Kind, OUTCOMES), 0)
        self._by_lane: dict[str, int] = dict.fromkeys(Lane, 0)
        self._cost_seconds = dict.fromkeys(Kind, 0.0)
        self._durations = {kind: Durations(_DURATION_BUCKETS) for kind in Kind}
        self._series = self._samples = self._reply_bytes = self._tiny = 0
        if registry is not None:
            registry.register(self)

    def count_scanned(self, cost: Cost, is_tiny: bool = False) -> None:
        with self._lock:
            self._series += cost.series
            self._samples += cost.samples
            self._tiny += is_tiny

    def count_read(self, request: ReadRequest, outcome: str, seconds: float, elapsed_seconds: float) -> None:
        kind, lane = request.kind, request.lane
        with self._lock:
            self._reads[kind, outcome] += 1
            self._cost_seconds[kind] += seconds
            self._reply_bytes += request.reply_bytes
            if outcome == SERVED:
                self._by_lane[lane] += 1
            if outcome not in REFUSALS:
                self._durations[kind].add(elapsed_seconds)

    def _of_ended_reads(self) -> Iterator[Metric]:
        endings = f"Reads, by how they ended: {', '.join(OUTCOMES)}."
        reads = CounterMetricFamily("promlake_reads", endings, labels=["kind", "outcome"])
        for (kind, outcome), count in self._reads.items():
            reads.add_metric([kind.value, outcome], count)
        by_lane = CounterMetricFamily(
            "promlake_reads_by_lane", "Served reads, by the lane that ran them.", labels=["lane"]
        )
        for lane in Lane:
            by_lane.add_metric([lane.value], self._by_lane[lane])
        cost = CounterMetricFamily(
            "promlake_read_cost_seconds", "Seconds of work that reads cost.", labels=["kind"]
        )
        durations = HistogramMetricFamily(
            "promlake_read_duration_seconds",
            "From the arrival of a read that was not refused to its last byte.",
            labels=["kind"],
        )
        for kind in Kind:
            cost.add_metric([kind.value], self._cost_seconds[kind])
            self._durations[kind].export(durations, [kind.value])
        yield from (reads, by_lane, cost, durations)
        for name, description, total in (
            ("read_series", "Series that reads touched.", self._series),
            ("read_samples", "Samples that reads scanned.", self._samples),
            ("read_reply_bytes", "Bytes of replies, before compression.", self._reply_bytes),
            ("reads_at_once", "Tiny reads that were served without a thread or a queue.", self._tiny),
        ):
            yield CounterMetricFamily(f"promlake_{name}", description, total)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_ended_reads()
        labels = ["lane", "size"]
        running = GaugeMetricFamily("promlake_reads_running", "Reads on a thread now.", labels=labels)
        queued = GaugeMetricFamily("promlake_reads_queued", "Reads waiting for a thread.", labels=labels)
        for lane_and_size, queue in self._lanes.queues.items():
            running.add_metric(lane_and_size, queue.running)
            queued.add_metric(lane_and_size, queue.queued)
        yield from (running, queued)

        paused = CounterMetricFamily(
            "promlake_read_paused_seconds",
            "Time for which reads gave way to writes or to cheaper reads.",
            labels=["priority"],
        )
        for priority, seconds in self._pacer.paused_seconds.items():
            paused.add_metric([priority], seconds)
        yield paused

        pool = self._pool
        yield GaugeMetricFamily("promlake_read_memory_bytes", "Memory that reads hold.", pool.used_bytes)
        yield GaugeMetricFamily("promlake_read_memory_limit_bytes", "read_memory.", pool.size_bytes)

        for name, ranking, what in (
            ("cost_seconds", self._ledger.expensive, "Seconds of work spent by"),
            ("refusals", self._ledger.refused, "Refusals of"),
        ):
            top = GaugeMetricFamily(
                f"promlake_top_client_{name}",
                f"{what} the ten clients with the most, among those seen in the last day.",
                labels=["client", "user", "dashboard"],
            )
            for key, total in ranking.top_clients(_TOP_CLIENTS, now_ms()):
                top.add_metric(key, total)
            yield top
