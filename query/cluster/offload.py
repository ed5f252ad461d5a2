"""What a server with `ray_address` keeps for all of its queries."""

from __future__ import annotations

import pickle
import time
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge

from promlake.query.engine.context import Context
from promlake.query.engine.planner import Planner
from promlake.query.engine.provisional import AmendedReader
from promlake.query.promql.nodes import Expr
from promlake.storage.bucket.settings import BucketSettings

from .cluster import Cluster
from .dispatch import Dispatcher
from .planner import RayPlanner
from .settings import RaySettings
from .tasks import BucketAccess, WorkerSettings

# In a query over the threshold, a selector goes to Ray if it has this share of the threshold.
_LEAST_SELECTOR_SHARE = 0.1


class RayMetrics:
    def __init__(self, cluster: Cluster, registry: CollectorRegistry | None) -> None:
        self.queries = Counter("promlake_ray_queries", "Queries for which Ray did work.", registry=registry)
        self.fallbacks = Counter(
            "promlake_ray_fallbacks",
            "Queries that did work here which was meant for Ray, by the first reason.",
            ["reason"],
            registry=registry,
        )
        self.tasks = Counter(
            "promlake_ray_tasks", "Ray tasks, by how they ended.", ["outcome"], registry=registry
        )
        for reason in ("unavailable", "failed", "timeout", "incomplete"):
            self.fallbacks.labels(reason)
        for outcome in ("done", "stopped", "cancelled", "failed"):
            self.tasks.labels(outcome)
        cpus = Gauge(
            "promlake_ray_cpus", "The Ray cluster's CPUs; 0 if it is out of reach.", registry=registry
        )
        cpus.set_function(lambda: cluster.cpus)
        running = Gauge(
            "promlake_ray_running_tasks", "Ray tasks that are queued or running.", registry=registry
        )
        running.set_function(lambda: cluster.running_tasks)


class Offload:
    """Thread-safe. It connects in the background, and queries run here until it has."""

    def __init__(
        self, settings: RaySettings, lake: BucketSettings, registry: CollectorRegistry | None = None
    ) -> None:
        assert settings.ray_address is not None
        self.settings = settings
        self.lake = pickle.dumps(_access_to(lake, settings.ray_worker_cache_size))
        self.cluster = Cluster(settings.ray_address)
        self.metrics = RayMetrics(self.cluster, registry)
        self._resume_at = 0.0

    def close(self) -> None:
        self.cluster.close()

    def new_planner(self, context: Context, root: Expr) -> Planner:
        """For `Engine`."""
        threshold, grid = self.settings.ray_min_samples, context.timing.grid
        if isinstance(context.reader, AmendedReader):
            return Planner(context)
        if sum(map(context.estimate_samples, context.timing.selector_ranges(root, grid))) < threshold:
            return Planner(context)
        return RayPlanner(context, Dispatcher(self, context), int(threshold * _LEAST_SELECTOR_SHARE))

    def obstacle(self) -> str | None:
        """Why no task should be sent now."""
        if not self.cluster.cpus:
            return "the cluster is out of reach, or has no CPUs"
        return "the cluster has lately been too busy" if time.monotonic() < self._resume_at else None

    def note_stall(self, since: float) -> None:
        """If no other query got a result either, the next ones are spared the same wait."""
        if self.cluster.last_result_at < since:
            self._resume_at = time.monotonic() + self.settings.ray_task_timeout.total_seconds()


def _access_to(lake: BucketSettings, cache_bytes: int) -> BucketAccess:
    given = {name: value for name, value in lake if name in WorkerSettings.model_fields}
    # A worker's current folder is not the server's.
    given |= {name: value.absolute() for name, value in given.items() if isinstance(value, Path)}
    given["object_cache_size"] = cache_bytes
    if lake.role == "query":
        return BucketAccess(WorkerSettings.model_construct(**given), None)
    given["retired_writers"] = ()
    return BucketAccess(WorkerSettings.model_construct(**given), lake.writer_id)
