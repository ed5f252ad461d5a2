"""A metric for each of the guard's decisions."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from promlake.common.units import now_ms
from promlake.query.meter import Cost

from .budgets import Budget
from .lanes import Lane, Lanes
from .ledger import Ledger
from .memory import MemoryPool
from .pacing import Pacer
from .read import Kind
from .refusals import OUTCOMES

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

        endings = ", ".join(OUTCOMES)
        reads = counter("reads", f"Reads, by how they ended: {endings}.", kind=Kind, outcome=OUTCOMES)
        cost = counter("read_cost_seconds", "Seconds of work that reads cost.", kind=Kind)
        self._series = counter("read_series", "Series that reads touched.")
        self._samples = counter("read_samples", "Samples that reads scanned.")
        self.reply_bytes = counter("read_reply_bytes", "Bytes of replies, before compression.")
        by_lane = counter("reads_by_lane", "Served reads, by the lane that ran them.", lane=Lane)
        self._tiny = counter("reads_at_once", "Tiny reads that were served without a thread or a queue.")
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
        duration = Histogram(
            "promlake_read_duration_seconds",
            "From the arrival of a read that was not refused to its last byte.",
            ["kind"],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        for kind in Kind:
            duration.labels(kind)
        # Every read needs these, and `labels` checks its arguments anew each time.
        self.reads, self.cost, self.by_lane = (functools.cache(one.labels) for one in (reads, cost, by_lane))
        self.duration = functools.cache(duration.labels)
        if registry is not None:
            registry.register(self)

    def count_scanned(self, cost: Cost) -> None:
        self._series.inc(cost.series)
        self._samples.inc(cost.samples)

    def count_tiny(self, cost: Cost) -> None:
        self._tiny.inc()
        self.count_scanned(cost)

    def collect(self) -> Iterator[Metric]:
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
