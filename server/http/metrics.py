"""The HTTP server's own metrics. Only the event loop counts."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from promlake.common.tallies import Durations

_DURATION_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)


class HttpMetrics(Collector):
    """`handler` is a route's pattern, never a client's own text, or "none" if no route was reached."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests: dict[tuple[str, int], int] = defaultdict(int)
        self._durations: dict[str, Durations] = defaultdict(lambda: Durations(_DURATION_BUCKETS_SECONDS))
        registry.register(self)

    def observe(self, handler: str, status: int, seconds: float) -> None:
        self._requests[handler, status] += 1
        self._durations[handler].add(seconds)

    def observe_refusal(self, status: int) -> None:
        self._requests["none", status] += 1

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "promlake_http_requests", "HTTP requests, by route and status.", labels=["handler", "code"]
        )
        for (handler, status), count in self._requests.copy().items():
            requests.add_metric([handler, str(status)], count)
        durations = HistogramMetricFamily(
            "promlake_http_request_duration_seconds",
            "From a request's headers to the end of its reply.",
            labels=["handler"],
        )
        for handler, tally in self._durations.copy().items():
            tally.export(durations, [handler])
        yield from (requests, durations)
