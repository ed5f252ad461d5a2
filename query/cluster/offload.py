"""What a server with `ray_address` keeps for all of its queries."""

import pickle
from pathlib import Path

from prometheus_client import CollectorRegistry

from promlake.common import work
from promlake.query.engine.context import Context
from promlake.query.engine.planner import Planner
from promlake.query.engine.provisional import AmendedReader
from promlake.query.promql.nodes import Expr
from promlake.storage.bucket.settings import BucketSettings

from .cluster import RayCluster
from .dispatch import Dispatcher
from .metrics import RayMetrics
from .planner import RayPlanner
from .settings import RaySettings
from .tasks import BucketAccess, WorkerSettings

# In a query over the threshold, a selector goes to Ray if it has this share of the threshold.
_LEAST_SELECTOR_SHARE = 0.1


class Offload:
    """Thread-safe. It connects in the background, and queries run here until it has."""

    def __init__(
        self, settings: RaySettings, bucket: BucketSettings, registry: CollectorRegistry | None = None
    ) -> None:
        assert settings.ray_address is not None
        self._settings = settings
        self._access = pickle.dumps(_access_to(bucket, settings.ray_worker_cache_size))
        self._cluster = RayCluster(settings.ray_address)
        self._metrics = RayMetrics(self._cluster, registry)

    def close(self) -> None:
        self._cluster.close()

    def new_planner(self, context: Context, root: Expr) -> Planner:
        """For `Engine`."""
        threshold, grid = self._settings.ray_min_samples, context.timing.grid
        if isinstance(context.reader, AmendedReader):
            return Planner(context)
        if sum(map(context.estimate_samples, context.timing.selector_ranges(root, grid))) < threshold:
            return Planner(context)
        work.before_waiting()
        dispatcher = Dispatcher(self._cluster, self._metrics, self._settings, self._access, context)
        return RayPlanner(context, dispatcher, int(threshold * _LEAST_SELECTOR_SHARE))


def _access_to(bucket: BucketSettings, cache_bytes: int) -> BucketAccess:
    given = {name: value for name, value in bucket if name in WorkerSettings.model_fields}
    # A worker's current folder is not the server's.
    given |= {name: value.absolute() for name, value in given.items() if isinstance(value, Path)}
    given["object_cache_size"] = cache_bytes
    if bucket.role == "query":
        return BucketAccess(WorkerSettings.model_construct(**given), None)
    given["retired_writers"] = ()
    return BucketAccess(WorkerSettings.model_construct(**given), bucket.writer_id)
