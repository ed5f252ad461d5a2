"""The memory that one scan holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from promlake.query.meter import Meter


class Holdings:
    """A `Work`. Labels stay reserved until a read ends, but a scan needs those of only one day at a time."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._held_bytes = 0
        self.checkpoint = meter.checkpoint
        self.memory_limit_bytes = meter.memory_limit_bytes

    def reserve(self, size_bytes: int) -> None:
        self._meter.reserve(size_bytes)
        self._held_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        self._meter.release(size_bytes)
        self._held_bytes -= size_bytes

    def release_all(self) -> None:
        self.release(self._held_bytes)

    @contextmanager
    def holding(self, size_bytes: int) -> Iterator[None]:
        self.reserve(size_bytes)
        yield
        self.release(size_bytes)
