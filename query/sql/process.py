"""A SQL worker as the server sees it: a process to talk to, watch and kill."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from promlake.common import framing
from promlake.common.errors import ExecutionError, QueryTimeoutError
from promlake.common.framing import BadFrameError, Frame
from promlake.common.units import MIB, format_duration
from promlake.query.meter import Meter

from .messages import MAX_FRAME_BYTES

# The server's environment may hold tokens, and a bucket's credentials.
_INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "HOME")
_WORKER_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # Arrow's own allocator reserves address space by the gibibyte, which the memory limit would count.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "TZ": "UTC",
}
# The most that Linux allows by default. Blocks of rows pass through it.
_PIPE_BYTES = MIB
_LOOK_SECONDS = 0.005


class Watch:
    """Stops a query when the guard or the deadline says so, and counts its memory in the shared budget."""

    def __init__(self, meter: Meter, timeout_ms: int) -> None:
        self._meter = meter
        self._timeout_ms = timeout_ms
        self._pid: int | None = None
        self._uncounted_bytes = self._reserved_bytes = 0
        self._next_look = 0.0
        self.restart_clock()

    def follow(self, pid: int, is_planned_for: bool) -> None:
        """The server's memory plan has room for one idle worker, of which only the growth counts."""
        self._pid = pid
        self._uncounted_bytes = self._private_bytes() if is_planned_for else 0

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._timeout_ms / 1000

    def check(self) -> None:
        self._meter.checkpoint()
        if (now := time.monotonic()) > self._deadline:
            raise QueryTimeoutError(
                f"the query ran for longer than sql_timeout, which is {format_duration(self._timeout_ms)}. "
                "Narrow it with a metric and a time range, or raise the setting."
            )
        if now >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            growth = self._private_bytes() - self._uncounted_bytes - self._reserved_bytes
            if growth > 0:
                self._meter.reserve(growth)
                self._reserved_bytes += growth

    def release(self) -> None:
        self._meter.release(self._reserved_bytes)

    def _private_bytes(self) -> int:
        with suppress(OSError):
            _, resident, from_files = Path(f"/proc/{self._pid}/statm").read_text().split()[:3]
            return (int(resident) - int(from_files)) * resource.getpagesize()
        return 0


class Worker:
    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="promlake-sql-")
        inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", str(__package__), self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pipesize=_PIPE_BYTES,
            env=inherited | _WORKER_VARIABLES,
            start_new_session=True,  # So that its child can be killed with it.
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        os.set_blocking(self._requests.fileno(), False)  # A worker that does not read cannot hold a thread.
        self._lock = threading.Lock()  # Once it is reaped, its id may be another process's.

    def is_alive(self) -> bool:
        with self._lock:
            return self._process.poll() is None

    def free_disk_bytes(self) -> int:
        return shutil.disk_usage(Path(self._scratch).parent).free

    def send(self, frame: Frame, watch: Watch) -> None:
        with suppress(BrokenPipeError):  # `receive` reports it.
            framing.send(self._requests.fileno(), frame, watch.check)

    def receive(self, watch: Watch) -> Frame:
        try:
            return framing.receive(self._replies.fileno(), MAX_FRAME_BYTES, watch.check)
        except BadFrameError as error:
            raise ExecutionError(f"the query's process gave an answer that cannot be read: {error}") from None
        except ConnectionError:
            raise ExecutionError(
                "the query's process died, most likely for lack of memory. "
                "Narrow the query, or raise sql_max_memory."
            ) from None

    def kill(self) -> None:
        with self._lock, suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with self._lock:
            self._process.wait()
        self._requests.close()
        self._replies.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
