"""Settings of queries on Ray."""

import importlib.util
import re
from datetime import timedelta
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from promlake.common.units import GIB, ByteSize, Duration
from promlake.storage.bucket.settings import BucketSettings

# Given anything else, such as `local`, Ray might start a cluster of its own.
_ADDRESS = re.compile(r"auto|(?:ray://)?(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", re.ASCII)


def _check_address(address: str) -> str:
    found = _ADDRESS.fullmatch(address)
    if found is None or not 0 < int(found[1] or 1) < 65536:
        raise ValueError(
            f"{address[:100]!r} is not a Ray address, like ray-head:6379, ray://ray-head:10001 or auto"
        )
    for module in ("ray", "grpc") if address.startswith("ray://") else ("ray",):
        if importlib.util.find_spec(module) is None:
            raise ValueError("it needs an extra: in the checkout, run pip install '.[ray]'")
    return address


class RaySettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    ray_address: Annotated[str, AfterValidator(_check_address)] | None = Field(
        default=None,
        description="A Ray cluster for large queries: its head's `host:port`, `ray://host:port`, or `auto`. "
        "It needs `object_store` and the extra `promlake[ray]`.",
    )
    ray_min_samples: int = Field(
        default=50_000_000,
        ge=0,
        description="Queries priced at this many samples or more run on Ray.",
    )
    ray_task_samples: int = Field(
        default=10_000_000, ge=1, description="About how many samples each of its tasks reads."
    )
    ray_task_timeout: Duration = Field(
        default=timedelta(seconds=30),
        gt=timedelta(0),
        description="How long a query waits for a task before doing the rest itself.",
    )
    ray_worker_cache_size: ByteSize = Field(
        default=GIB,
        description="Disk that each Ray worker process may use in `TMPDIR`. Its caches in memory "
        "are as large as the server's.",
    )

    @model_validator(mode="after")
    def _check_tasks_can_read(self) -> Self:
        if self.ray_address and isinstance(self, BucketSettings) and self.object_store is None:
            raise ValueError("ray_address needs object_store, the bucket that Ray's workers read")
        return self
