"""The server's view of a Ray cluster: it keeps a driver process alive, and hands it tasks.

Query threads submit and cancel. One thread of its own reads the driver's frames and restarts it, and another
writes to it. The lock guards the tasks that wait for a result, and the queue to the current driver.
"""

import itertools
import logging
import queue
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from promlake.common import framing
from promlake.common.framing import Frame

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 60.0
# A driver whose cluster has gone just waits for it, so silence is the only sign.
_SILENCE_SECONDS = 10.0
_RETRY_SECONDS = (1.0, 2.0, 5.0, 15.0)
_POLL_MS = 100


class TaskLostError(Exception):
    """Ray gave no result for a task."""


class RayCluster:
    """Thread-safe, and nothing here blocks. `cpus` is 0 whenever tasks cannot run."""

    def __init__(self, address: str) -> None:
        self.cpus = 0
        self._last_result_at = self._resume_at = 0.0
        self._address = address
        self._numbers = itertools.count()
        self._lock = threading.Lock()  # Guards the next two.
        self._waiting: dict[int, Future[bytes]] = {}
        self._outbox: queue.SimpleQueue[Frame | None] | None = None
        self._failures = 0
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep_connected, name="promlake-ray", daemon=True)
        self._keeper.start()

    @property
    def running_tasks(self) -> int:
        return len(self._waiting)

    def obstacle(self) -> str | None:
        """Why no task should be sent now."""
        if not self.cpus:
            return "the cluster is out of reach, or has no CPUs"
        return "the cluster has lately been too busy" if time.monotonic() < self._resume_at else None

    def note_stall(self, since: float, pause_seconds: float) -> None:
        """If no other query got a result either, the next ones are spared the same wait."""
        if self._last_result_at < since:
            self._resume_at = time.monotonic() + pause_seconds

    def submit(self, task: bytes) -> tuple[int, Future[bytes]]:
        """A number for `cancel`, and the result, which may be a TaskLostError."""
        number = next(self._numbers)
        future: Future[bytes] = Future()
        with self._lock:
            if self._outbox is None:
                future.set_exception(TaskLostError("the cluster cannot be reached"))
            else:
                self._waiting[number] = future
                self._outbox.put(Frame("submit", number, task))
        return number, future

    def cancel(self, number: int) -> bool:
        """Whether it was still running."""
        with self._lock:
            if self._waiting.pop(number, None) is None or self._outbox is None:
                return False
            self._outbox.put(Frame("cancel", number))
            return True

    def close(self) -> None:
        self._closing.set()
        self._keeper.join()

    def _keep_connected(self) -> None:
        while not self._closing.is_set():
            try:
                reason = self._run_driver()
            except OSError as error:
                reason = f"its driver process did not start: {error}"
            if not self._closing.is_set():
                logger.log(
                    logging.DEBUG if self._failures else logging.WARNING,
                    "Ray at %s is out of reach, so large queries run here until it is back: %s",
                    self._address,
                    reason,
                )
            self._closing.wait(_RETRY_SECONDS[min(self._failures, len(_RETRY_SECONDS) - 1)])
            self._failures += 1

    def _run_driver(self) -> str:
        """Returns why it ended."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                module = f"{__package__}.driver"
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, self._address, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=None if logger.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            outbox: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
            sender = threading.Thread(target=_send_all, args=(outbox, ours), name="promlake-ray", daemon=True)
            sender.start()
            try:
                return self._receive(ours, outbox)
            except OSError:
                return "its driver process ended; log_level debug shows that process's output"
            finally:
                self._lose_tasks()
                process.kill()
                process.wait()
                outbox.put(None)
                sender.join()

    def _receive(self, driver: socket.socket, outbox: queue.SimpleQueue[Frame | None]) -> str:
        patience, heard_at = _CONNECT_SECONDS, time.monotonic()
        readable = select.poll()
        readable.register(driver, select.POLLIN)
        while not self._closing.is_set():
            if not readable.poll(_POLL_MS):
                if time.monotonic() > heard_at + patience:
                    return f"it did not answer for {patience:.0f} s"
                continue
            frame = framing.receive(driver.fileno())
            if frame.kind == "farewell":
                return str(frame.fields)
            if frame.kind == "capacity":
                patience, heard_at = _SILENCE_SECONDS, time.monotonic()
                self._note_capacity(frame.fields, outbox)
            else:
                self._deliver(frame)
            del frame  # A result may be large.
        return "the server is stopping"

    def _note_capacity(self, cpus: int, outbox: queue.SimpleQueue[Frame | None]) -> None:
        if self._outbox is None or cpus != self.cpus:
            level = logging.INFO if cpus else logging.WARNING
            logger.log(level, "Ray at %s has %d CPUs", self._address, cpus)
        with self._lock:
            self._outbox = outbox
        self.cpus, self._failures = cpus, 0

    def _deliver(self, frame: Frame) -> None:
        number, failure = (frame.fields, None) if frame.kind == "done" else frame.fields
        with self._lock:
            future = self._waiting.pop(number, None)
        if future is None:
            return
        if failure is None:
            self._last_result_at = time.monotonic()
            future.set_result(frame.body)
        else:
            future.set_exception(TaskLostError(failure))

    def _lose_tasks(self) -> None:
        self.cpus = 0
        with self._lock:
            waiting, self._waiting, self._outbox = self._waiting, {}, None
        for future in waiting.values():
            future.set_exception(TaskLostError("the cluster was lost"))


def _send_all(outbox: queue.SimpleQueue[Frame | None], driver: socket.socket) -> None:
    """On a thread of its own, so that a driver that hangs holds up no query."""
    with suppress(OSError):
        while (frame := outbox.get()) is not None:
            framing.send(driver.fileno(), frame)
            del frame
