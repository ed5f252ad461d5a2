"""What the write path exports about itself."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from promlake.common.errors import BadInputError, RetryLaterError, UnsupportedMediaError
from promlake.model.tables import Table

from .problems import REASONS

_OUTCOMES = ("stored", "partly_refused", "invalid", "unsupported", "retry_later", "failed")
_FAILURES = {UnsupportedMediaError: "unsupported", BadInputError: "invalid", RetryLaterError: "retry_later"}
_STORE_REASONS = (
    "too_old",
    "too_far_ahead",
    "being_deleted",
    "max_active_series",
    "max_active_series_per_job",
    "max_active_series_per_metric",
    "memory_limit",
)
_OTLP_REASONS = ("delta_temporality", "invalid_point")


class IngestMetrics:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"promlake_ingest_{name}", description, labels, registry=registry)

        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"promlake_ingest_{name}", description, registry=registry)

        requests = counter(
            "requests", f"Remote-write requests, by outcome: {', '.join(_OUTCOMES)}.", "outcome"
        )
        self.requests = {outcome: requests.labels(outcome) for outcome in _OUTCOMES}
        written = counter("written", "Samples, histograms and exemplars stored, repeats included.", "table")
        self.written = {table: written.labels(table.value) for table in Table}
        self.refused = counter(
            "refused",
            "Samples, histograms and exemplars that were refused. A limit on series is named as the reason.",
            "reason",
        )
        self.discarded = counter(
            "discarded",
            "Samples that were acknowledged but not stored: ha_standby had a twin from another replica, "
            "ha_overlap were imported and had a twin or were there, and relabel were dropped by a rule.",
            "reason",
        )
        self.failovers = counter("ha_failovers", "Times that another replica took over a series.")
        self.queue_bytes = gauge("queue_bytes", "Remote-write bodies that are waiting or being stored.")
        self.queue_limit_bytes = gauge("queue_limit_bytes", "The setting max_write_queue_size.")
        self.duration = Histogram(
            "promlake_ingest_request_duration_seconds",
            "From a body's arrival until it is durable.",
            buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 5, 30),
            registry=registry,
        )
        # A counter that starts at its first event hides that event from increase().
        for reason in (*REASONS, *_STORE_REASONS, *_OTLP_REASONS):
            self.refused.labels(reason)
        for reason in ("ha_standby", "ha_overlap", "relabel"):
            self.discarded.labels(reason)

    def count_failure(self, error: Exception) -> None:
        outcome = next((name for kind, name in _FAILURES.items() if isinstance(error, kind)), "failed")
        self.requests[outcome].inc()
