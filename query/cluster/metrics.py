"""The server's metrics about its use of Ray."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from .cluster import RayCluster


class RayMetrics:
    def __init__(self, cluster: RayCluster, registry: CollectorRegistry | None) -> None:
        self.queries = Counter("promlake_ray_queries", "Queries for which Ray did work.", registry=registry)
        self.fallbacks = Counter(
            "promlake_ray_fallbacks",
            "Queries that did work here which was meant for Ray, by the first reason: the cluster was "
            "unavailable, ray_task_timeout passed, a task failed, or a task could not reach a writer "
            "(incomplete).",
            ["reason"],
            registry=registry,
        )
        self.tasks = Counter(
            "promlake_ray_tasks",
            "Ray tasks, by how they ended. One is stopped by a limit or by the query's own error.",
            ["outcome"],
            registry=registry,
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
