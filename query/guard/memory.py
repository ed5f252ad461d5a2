"""The memory that all reads share."""

import threading
from collections.abc import Callable

from promlake.common.container import container_memory_bytes

from .settings import GuardSettings

_DEFAULT_SHARE = 0.25
# Kept for cheap reads and alerts, so that large reads cannot shut them out.
_RESERVED_SHARE = 0.125
_POLL_SECONDS = 0.05


class MemoryPool:
    def __init__(self, settings: GuardSettings) -> None:
        self._lock = threading.RLock()
        self._freed = threading.Condition(self._lock)
        self._waiting_count = 0
        self.used_bytes = 0
        self.reconfigure(settings)

    def reconfigure(self, settings: GuardSettings) -> None:
        self.size_bytes = settings.read_memory or int(container_memory_bytes() * _DEFAULT_SHARE)
        self._unreserved_bytes = int(self.size_bytes * (1 - _RESERVED_SHARE))
        self.max_read_bytes = min(settings.max_query_memory or self.size_bytes // 2, self._unreserved_bytes)

    def try_take(self, size_bytes: int, may_use_reserve: bool) -> bool:
        limit_bytes = self.size_bytes if may_use_reserve else self._unreserved_bytes
        with self._lock:
            if self.used_bytes + size_bytes > limit_bytes:
                return False
            self.used_bytes += size_bytes
            return True

    def take(self, size_bytes: int, may_use_reserve: bool, checkpoint: Callable[[], None]) -> None:
        """Wait until it is free, or until `checkpoint` raises."""
        while not self.try_take(size_bytes, may_use_reserve):
            checkpoint()
            with self._lock:
                self._waiting_count += 1
                self._freed.wait(_POLL_SECONDS)
                self._waiting_count -= 1

    def overdraw(self, size_bytes: int) -> None:
        """For a small buffer whose work is already done: it holds up new reads instead of failing."""
        with self._lock:
            self.used_bytes += size_bytes

    def give_back(self, size_bytes: int) -> None:
        with self._lock:
            self.used_bytes -= size_bytes
            if self._waiting_count:
                self._freed.notify_all()
