"""The HTTP server's own metrics."""

import functools

from prometheus_client import CollectorRegistry, Counter, Histogram

_DURATION_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)


class HttpMetrics:
    """`handler` is a route's pattern, never a client's own text, or "none" if no route was reached."""

    def __init__(self, registry: CollectorRegistry) -> None:
        requests = Counter(
            "promlake_http_requests",
            "HTTP requests, by route and status.",
            ["handler", "code"],
            registry=registry,
        )
        durations = Histogram(
            "promlake_http_request_duration_seconds",
            "From a request's headers to the end of its reply.",
            ["handler"],
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=registry,
        )
        # `labels` checks its arguments anew each time.
        self._requests, self._durations = functools.cache(requests.labels), functools.cache(durations.labels)

    def observe(self, handler: str, status: int, seconds: float) -> None:
        self._requests(handler, status).inc()
        self._durations(handler).observe(seconds)

    def observe_refusal(self, status: int) -> None:
        self._requests("none", status).inc()
