"""A SQL worker as the server sees it: a process to talk to, watch and kill."""

import os
import resource
import shutil
import signal
import socket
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
from promlake.common.units import format_duration
from promlake.query.meter import Meter

from .messages import MAX_FRAME_BYTES, WorkerRequest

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


class Watch:
    """Stops a query when the guard or the deadline says so, and counts its memory in the shared budget."""

    def __init__(self, meter: Meter, timeout_ms: int) -> None:
        self._meter = meter
        self._timeout_ms = timeout_ms
        self._reserved_bytes = 0
        self.deadline: float | None = time.monotonic() + timeout_ms / 1000
        self.pid: int | None = None

    def check(self) -> None:
        self._meter.checkpoint()
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise QueryTimeoutError(
                f"the query ran for longer than sql_timeout, which is {format_duration(self._timeout_ms)}. "
                "Narrow it with samples_between and a metric, or raise the setting."
            )
        with suppress(OSError):
            _, resident, from_files = Path(f"/proc/{self.pid}/statm").read_text().split()[:3]
            growth = (int(resident) - int(from_files)) * resource.getpagesize() - self._reserved_bytes
            if growth > 0:
                self._meter.reserve(growth)
                self._reserved_bytes += growth

    def release(self) -> None:
        self._meter.release(self._reserved_bytes)


class Worker:
    """A query node's has no `directory`."""

    def __init__(self, directory: Path | None, has_bucket: bool) -> None:
        self._scratch = tempfile.mkdtemp(prefix="promlake-sql-")
        inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        self.control, theirs = socket.socketpair()
        arguments = [self._scratch, str(directory or ""), str(theirs.fileno()) if has_bucket else ""]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()] if has_bucket else [],
                bufsize=0,
                env=inherited | _WORKER_VARIABLES,
                start_new_session=True,  # So that its child can be killed with it.
            )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._lock = threading.Lock()  # Once it is reaped, its id may be another process's.

    def is_alive(self) -> bool:
        with self._lock:
            return self._process.poll() is None

    def send(self, request: WorkerRequest) -> None:
        with suppress(BrokenPipeError):  # `receive` reports it.
            framing.send(self._requests.fileno(), Frame("query", request))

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
        self.control.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
