"""What a Ray task is given, and what it returns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import ExecutionError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.model.matchers import Selector
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.read.reader import Reader
from promlake.storage.settings import StoreSettings

from .shards import Shard, ShardResult


class WorkerSettings(BucketSettings, StoreSettings):
    """No others leave the server."""


class BucketAccess(NamedTuple):
    """How a worker reads what the server does. A writer's queries see `only_writer`, its own name."""

    settings: WorkerSettings
    only_writer: str | None


class ShardTask(NamedTuple):
    """`access` is a pickled `BucketAccess`. Tasks with the same `query` may share a reader."""

    access: bytes
    query: str
    shard: Shard
    fingerprints: NDArray[np.uint64]
    max_samples: int
    max_memory_bytes: int
    within: Sequence[Selector] = ()


class MissingData(NamedTuple):
    """What a reader could not see. One absent writer of an HA pair causes no warning."""

    warnings: frozenset[str]
    absent_writers: frozenset[str]

    @classmethod
    def of(cls, reader: Reader) -> Self:
        """At any time, since the bucket may not know of late samples that an absent writer has."""
        return cls(frozenset(reader.warnings), reader.absent_writers(MIN_TIME_MS, MAX_TIME_MS))

    def beyond(self, known: Self) -> str | None:
        """One that `known` lacks, in words."""
        names = self.absent_writers - known.absent_writers
        absent = [f"it cannot reach the writer {name!r}" for name in names]
        return min(self.warnings - known.warnings or absent, default=None)


class TaskResult(NamedTuple):
    """Without a `partial`, either the query is at fault, or the cost shows which limit stopped the task.

    `rows` are for `Meter.add_rows`.
    """

    partial: ShardResult | None
    error: ExecutionError | None
    notes: dict[str, tuple[int, int]]
    missing: MissingData
    rows: Mapping[int, int]
    peak_memory_bytes: int
    seconds: float
