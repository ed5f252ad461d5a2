"""A writer's side of a query node's SQL: snapshots of its directory, each kept while a query reads it."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Gauge

from promlake.common.durable import folder_bytes
from promlake.common.errors import RetryLaterError
from promlake.model.tables import Table
from promlake.query.sql.files.directory_snapshot import DirectorySnapshot
from promlake.query.sql.files.listing import ListedFile, Listing, missing_file
from promlake.query.sql.files.snapshot import REMOTE, Partition
from promlake.storage.layout import Layout

MAX_LEASES = 16
IDLE_SECONDS = 120.0
# The newest sealed files are those that a writer replaces.
_FILES_TO_HOLD = 64


class Leases:
    """Thread-safe. One whose query node has gone silent ends by itself."""

    def __init__(self, directory: Path, new_tier: Callable[[], Listing], registry: CollectorRegistry) -> None:
        self._directory = directory
        self._new_tier = new_tier
        self._lock = threading.Lock()
        self._leases: dict[str, Lease] = {}
        self._closing = threading.Event()
        threading.Thread(target=self._end_idle_ones, name="promlake-sql-leases", daemon=True).start()
        held = Gauge("promlake_sql_leases", "Snapshots kept for query nodes' SQL.", registry=registry)
        held.set_function(lambda: len(self._leases))

    def log_bytes(self) -> int:
        return folder_bytes(Layout(self._directory).log)

    def open(self, name: str) -> None:
        """The query node chooses the name, so that it can end a lease whose reply it never got."""
        lease = Lease(self._directory, self._new_tier())
        with self._lock:
            if name in self._leases:
                return
            if len(self._leases) >= MAX_LEASES or self._closing.is_set():
                raise RetryLaterError(f"{MAX_LEASES} SQL queries are reading from this writer; wait for one")
            self._leases[name] = lease
        try:
            lease.open()
        except BaseException:
            self.end(name)
            raise

    def ask(self, name: str, method: str, *arguments: Any) -> Any:
        if (lease := self._leases.get(name)) is None:
            raise missing_file(f"lease {name[:100]}")
        lease.used_at = time.monotonic()
        return lease.ask(method, *arguments)

    def end(self, name: str) -> None:
        with self._lock:
            lease = self._leases.pop(name, None)
        if lease:
            lease.close()

    def close(self) -> None:
        self._closing.set()
        for name in list(self._leases):
            self.end(name)

    def _end_idle_ones(self) -> None:
        while not self._closing.wait(IDLE_SECONDS / 8):
            for name, lease in list(self._leases.items()):
                if time.monotonic() - lease.used_at > IDLE_SECONDS:
                    self.end(name)


class Lease(Listing):
    """It gives each file's size, and a key that has its `date=` and `hour=` folders."""

    QUESTIONS = ("hours", "series")

    def __init__(self, directory: Path, tier: Listing) -> None:
        super().__init__()
        self._directory = directory
        self._tier = tier
        self._resources = ExitStack()
        self.used_at = time.monotonic()

    def open(self) -> None:
        with self._lock:
            self._checkpoint()  # If it has been closed already, nothing would free what this takes.
            try:
                self._scratch = tempfile.mkdtemp(prefix="promlake-sql-")
                self._resources.callback(shutil.rmtree, self._scratch, ignore_errors=True)
                self._snapshot = DirectorySnapshot(
                    self._directory, self._scratch, _FILES_TO_HOLD, self._tier.ask
                )
                self._resources.callback(self._snapshot.close)
                self._snapshot.prepare_all()  # Now, so that the log does not stay in memory.
            except OSError as error:
                raise RetryLaterError(
                    f"cannot take a snapshot for SQL, which needs a writable TMPDIR: {error}"
                ) from None

    def close(self) -> None:
        self.cancel()
        with self._lock:
            self._files.clear()
            self._resources.close()

    def warnings(self) -> list[str]:
        return self._snapshot.warnings()

    def hours(self, table: str, wanted: list[int]) -> list[tuple[int, list, list]]:
        return [
            (hour, *self._described(partition))
            for first in wanted
            for hour, partition in self._snapshot.hours(Table(table), range(first, first + 1)).items()
        ]

    def series(self, day: int) -> tuple[list, list]:
        return self._described(self._snapshot.series([day])[0])

    def _described(self, partition: Partition) -> tuple[list, list]:
        return list(map(self._offer, partition.sealed)), list(map(self._offer, partition.unsealed))

    def _offer(self, path: str) -> tuple[str, int]:
        key, ask = path.removeprefix(REMOTE), self._snapshot.ask
        self._files[key] = ListedFile(ask("size", path), partial(ask, "read", path))
        return key, self._files[key].size_bytes
