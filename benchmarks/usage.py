"""The CPU time and memory of a server's processes."""

import contextlib
import re
import threading
import time
from pathlib import Path
from typing import Self

import psutil

from .service import Service

_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_SEARCH_FOR_CHILDREN = 40


def processes_of(server: Service) -> list[psutil.Process]:
    if server.process is not None and server.running:
        with contextlib.suppress(psutil.Error):
            main = psutil.Process(server.process.pid)
            return [main, *main.children(recursive=True)]
    return []


def cpu_seconds(server: Service) -> float:
    """User and system time since its start, with that of children, running or ended."""
    total = 0.0
    for process in processes_of(server):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def resident_bytes(processes: list[psutil.Process]) -> tuple[int, int]:
    """All of them, and those that are not mapped files."""
    total = mapped = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total, mapped = total + memory.rss, mapped + memory.shared
    return total, total - mapped


def wait_until_idle(server: Service, timeout_seconds: float = 600) -> None:
    """Until it uses under a twentieth of a core for a second, so that background work is done."""
    deadline = time.monotonic() + timeout_seconds
    readings = [cpu_seconds(server)]
    while len(readings) < 5 or readings[-1] - readings[-5] > 0.05:
        if time.monotonic() > deadline:
            raise TimeoutError(f"still busy {timeout_seconds:.0f} s after the last request")
        time.sleep(0.25)
        readings.append(cpu_seconds(server))


class Usage:
    """What a server uses within a `with` block.

    As in a container, it is killed once its memory without mapped files passes `memory_cap_bytes`.
    """

    def __init__(self, server: Service, memory_cap_bytes: float = float("inf")) -> None:
        self.cpu_seconds = self.wall_seconds = 0.0
        self.peak_bytes = self.peak_unmapped_bytes = 0
        self.killed = False
        self._server = server
        self._memory_cap_bytes = memory_cap_bytes
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._before = (time.perf_counter(), cpu_seconds(self._server), self._high_water_bytes())
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.wall_seconds = time.perf_counter() - self._before[0]
        self.cpu_seconds = max(cpu_seconds(self._server) - self._before[1], 0)
        self._done.set()
        self._sampler.join()
        if (high_water_bytes := self._high_water_bytes()) > self._before[2]:
            self.peak_bytes = max(self.peak_bytes, high_water_bytes)

    def _sample(self) -> None:
        while not self._done.is_set():
            processes = processes_of(self._server)
            for _ in range(_SAMPLES_PER_SEARCH_FOR_CHILDREN if processes else 1):
                all_bytes, unmapped_bytes = resident_bytes(processes)
                self.peak_bytes = max(self.peak_bytes, all_bytes)
                self.peak_unmapped_bytes = max(self.peak_unmapped_bytes, unmapped_bytes)
                if unmapped_bytes > self._memory_cap_bytes:
                    self.killed = True
                    self._server.kill()
                    return
                if self._done.wait(_SAMPLE_SECONDS):
                    return

    def _high_water_bytes(self) -> int:
        """Linux's own record of the main process's peak, which catches what sampling misses."""
        for process in processes_of(self._server)[:1]:
            with contextlib.suppress(OSError):
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    return int(found[1]) * 1024
        return 0
