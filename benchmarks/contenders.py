"""The three servers under measurement, behind one interface."""

import importlib.metadata
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from promlake.common.units import MIB

from . import peers
from .results import BASELINE
from .service import Service
from .usage import wait_until_idle


class Contender(Service):
    name: str
    # How far an answer may lie from Prometheus's, relative to its size.
    tolerance = 1e-9
    without_result_cache: tuple[str, ...] = ()
    _log_folders: tuple[str, ...] = ()

    def version(self) -> str:
        raise NotImplementedError

    def tell_memory_cap(self, cap_bytes: int) -> None:
        """Give it the settings that it would derive from a container's limit."""

    def finish_starting(self) -> None:
        """Wait for what the server goes on doing once it is ready."""
        wait_until_idle(self)

    def show_writes(self) -> None:
        """Make every acknowledged sample visible to queries."""

    def finish_background_work(self) -> None:
        """Wait for what the server does of its own accord after writes."""
        wait_until_idle(self)

    def flush(self) -> None:
        """Put every sample into the server's long-term files, and wait for the work that follows."""
        self.finish_background_work()

    def compact(self) -> None:
        """After `flush`, bring the files to the size that they will keep."""

    def stored_bytes(self) -> int:
        """After `compact`: every file but the write-ahead log."""
        return sum(
            path.stat().st_size
            for path in self.data_directory.rglob("*")
            if path.is_file() and path.relative_to(self.data_directory).parts[0] not in self._log_folders
        )

    def restart_cold(self) -> None:
        """Restart with none of the data in the operating system's cache."""
        self.stop()
        self.cool_files()
        self.start()
        self.finish_starting()

    def cool_files(self) -> None:
        """Drop them from the operating system's cache, but for pages that the server has mapped."""
        for file in self._files():
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def warm_files(self) -> None:
        """Some virtual machines empty that cache within seconds, however much memory is free."""
        for file in self._files():
            while file.read(MIB):
                pass

    def _files(self) -> Iterator[BinaryIO]:
        for folder, _, names in os.walk(self.data_directory):
            for name in names:
                with suppress(FileNotFoundError), Path(folder, name).open("rb") as file:
                    yield file

    def metric(self, pattern: str, combine: Callable[[Iterable[float]], float] = sum) -> float:
        """The server's own metrics whose line starts with `pattern`, combined."""
        values = re.findall(rf"^{pattern}(?:\{{.*\}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)
        if not values:
            raise RuntimeError(f"{self.name} has no metric {pattern}")
        return combine(map(float, values))

    def _wait_for_zero(self, pattern: str) -> None:
        deadline = time.monotonic() + 1800
        while self.metric(pattern):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{pattern} did not fall to zero")
            time.sleep(0.5)

    def _admin(self, path: str) -> None:
        self.post(path, timeout=1800).raise_for_status()


class Promlake(Contender):
    name = "promlake"
    python: str | Path = sys.executable
    without_result_cache = ("--result-cache-size", "0")
    _log_folders = ("log", "hot")

    def command(self) -> list[str | Path]:
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        serve = [self.python, "-m", "promlake.server", "serve", "--enable-admin-api"]
        return [*serve, "--data-dir", self.data_directory, "--listen", self.address]

    def version(self) -> str:
        return importlib.metadata.version("promlake")

    def finish_starting(self) -> None:
        time.sleep(3)  # It then loads the kernels that no request has needed yet.
        super().finish_starting()

    def wait_for_rollups(self) -> None:
        self._wait_for_zero("promlake_rollup_backlog_seconds")
        self.finish_background_work()

    def flush(self) -> None:
        self._admin("/api/v1/admin/flush")
        super().flush()


def baseline(python: Path) -> type[Promlake]:
    """The promlake that is installed for another interpreter, to measure a change against."""
    return type("Baseline", (Promlake,), {"name": BASELINE, "python": python.absolute()})


class Prometheus(Contender, peers.Prometheus):
    name = "Prometheus"

    def version(self) -> str:
        return peers.version_of(self.locate("prometheus")).split()[2]

    def tell_memory_cap(self, cap_bytes: int) -> None:
        self.environment["GOMEMLIMIT"] = str(int(0.9 * cap_bytes))

    def flush(self) -> None:
        """It writes its head as a block only every two hours, or for a snapshot."""
        self.finish_background_work()
        shutil.rmtree(self.data_directory / "snapshots", ignore_errors=True)
        self._admin("/api/v1/admin/tsdb/snapshot")

    def stored_bytes(self) -> int:
        """The snapshot holds all samples as blocks."""
        return sum(
            path.stat().st_size for path in self.data_directory.glob("snapshots/**/*") if path.is_file()
        )


class VictoriaMetrics(Contender, peers.VictoriaMetrics):
    name = "VictoriaMetrics"
    # By design its rate() does not extrapolate, and it rounds values to decimals.
    tolerance = 0.05
    without_result_cache = ("-search.disableCache",)
    _log_folders = ("cache", "tmp")
    _memory_flags: tuple[str, ...] = ()

    def version(self) -> str:
        return peers.version_of(self.locate("victoria-metrics")) or "(a build that reports no version)"

    def tell_memory_cap(self, cap_bytes: int) -> None:
        self._memory_flags = (f"-memory.allowedBytes={int(0.6 * cap_bytes)}",)

    def command(self) -> list[str | Path]:
        return [*super().command(), *self._memory_flags]

    def show_writes(self) -> None:
        self._admin("/internal/force_flush")

    def finish_background_work(self) -> None:
        """It has no log, and writes what it holds in memory to disk within some seconds."""
        self.show_writes()
        wait_until_idle(self)  # This also outlasts the second for which it caches its metrics.
        self._wait_for_zero(r'vm_parts\{type="\w+/inmemory"\}')
        self._wait_for_zero("vm_active_merges")

    def compact(self) -> None:
        self._admin("/internal/force_merge")
        wait_until_idle(self)
        self._wait_for_zero("vm_active_force_merges")


# Prometheus goes first, since the others' answers are compared with its own.
CONTENDERS: tuple[type[Contender], ...] = (Prometheus, VictoriaMetrics, Promlake)
