"""What storage reports about itself."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from promlake.common.background import TaskMetrics
from promlake.model.tables import Table


class StorageMetrics:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        self._registry = registry
        self.log_seconds = Histogram(
            "promlake_log_append_seconds",
            "Time to write and fsync one group of requests.",
            buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5),
            registry=registry,
        )
        self.log_failures = self._counter(
            "log_failures", "Groups of requests refused because the disk failed."
        )
        self.torn_log_tails = self._counter(
            "log_torn_tails", "Unfinished writes cut from the log at start-up."
        )
        self.discarded = self._counter(
            "storage_discarded_rows",
            "Acknowledged rows not kept: a repeat, deleted, or past retention by age or by size.",
            "table",
            "reason",
        )
        self.collisions = self._counter(
            "storage_collisions", "Rows not kept because their series has another value then.", "table"
        )
        self.written_rows = self._counter("storage_written_rows", "Rows written to Parquet.", "stage")
        for stage in ("flush", "merge", "seal", "rollup"):
            self.written_rows.labels(stage)
        for table in Table:
            for reason in ("repeat", "deleted", "retention_age", "retention_size"):
                self.discarded.labels(table, reason)
        self.tasks = TaskMetrics(registry)
        self.disk_bytes = self.gauge(
            "storage_bytes", "Disk used by the log, the index and the Parquet files."
        )
        self.disk_limit_bytes = self.gauge(
            "storage_limit_bytes",
            "Size at which the oldest hours go: retention_size, less room to rewrite an hour. "
            "0 if there is none. From 90% of it, the log warns hourly.",
        )
        self.oldest_seconds = self.gauge(
            "storage_oldest_timestamp_seconds", "Start of the oldest stored hour."
        )
        self.recent_files = self.gauge(
            "storage_recent_files", "Parquet files waiting to be merged or sealed."
        )
        self.backlog_rows = self.gauge("compaction_backlog_rows", "Rows in merges and seals that are due.")
        self.rollup_cpu_seconds = self._counter("rollup_cpu_seconds", "CPU time spent on writing rollups.")
        self.rollup_backlog_seconds = self.gauge(
            "rollup_backlog_seconds", "Sealed time that may still lack its rollups.", "width"
        )

    def gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"promlake_{name}", description, labels, registry=self._registry)

    def watch(self, name: str, description: str, read: Callable[[], float]) -> None:
        self.gauge(name, description).set_function(read)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"promlake_{name}", description, labels, registry=self._registry)
