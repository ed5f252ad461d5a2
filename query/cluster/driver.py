"""The process that talks to Ray for the server:  python -m promlake.query.cluster.driver ADDRESS SOCKET

It is not the server's own, since a Ray driver takes over signals, and exits when it loses its cluster.

The server sends the frames `submit` and `cancel`, each with a task's number. The driver sends `done` or
`failed` for each task, `capacity` with the cluster's CPUs, and `farewell` with the reason why it ends.
Tasks and their results pass through as bodies, which it does not look into.
"""

import functools
import importlib.metadata
import logging
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn

from promlake.common import framing
from promlake.common.framing import Frame

# How often it sends `capacity`, which also shows that it can still reach the cluster.
_REPORT_SECONDS = 0.5
# How often Ray starts a task again whose worker or node has died.
_RETRIES = 3


def _remote_function() -> Any:
    import ray

    wanted = importlib.metadata.version("promlake")

    # Nested, so that Ray sends its code along: a worker with another release may have other modules.
    def promlake_task(task: bytes) -> bytes:
        # Ray cancels by simulating SIGINT, which a node that a shell started in the background ignores.
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if "promlake.query.cluster.worker" not in sys.modules:
            # Arrow reads it once, when it is first used.
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
            found = importlib.metadata.version("promlake")
            if found != wanted:
                raise ImportError(f"this Ray worker has promlake {found}, but the server has {wanted}")
        return importlib.import_module("promlake.query.cluster.worker").run(task)

    # Without SPREAD, tasks would crowd the node that the server shares.
    return ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(promlake_task)


class _Driver:
    def __init__(self, server: int) -> None:
        self._server = server
        self._requests: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self._running: dict[int, Any] = {}

    def run(self, address: str) -> NoReturn:
        for work in (self._listen, self._reply):
            threading.Thread(target=work, daemon=True).start()
        # Under `uv run`, Ray would otherwise send the working directory, data and all, to every worker.
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
        try:
            import ray

            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            threading.Thread(target=self._serve, daemon=True).start()
            while True:
                self._replies.put(Frame("capacity", int(ray.cluster_resources().get("CPU", 0))))
                time.sleep(_REPORT_SECONDS)
        except Exception as error:
            self._leave(error)

    def _listen(self) -> NoReturn:
        """It ends the process with the server, whatever Ray is waiting for. Ray then stops the tasks."""
        with suppress(OSError):
            while True:
                self._requests.put(framing.receive(self._server))
        os._exit(0)

    def _reply(self) -> NoReturn:
        with suppress(OSError):
            while (reply := self._replies.get()).kind != "farewell":
                framing.send(self._server, reply)
            framing.send(self._server, reply)
        os._exit(1)

    def _serve(self) -> NoReturn:
        import ray

        try:
            function = _remote_function()
            while True:
                kind, number, body = self._requests.get()
                if kind == "submit":
                    task = self._running[number] = function.remote(body)
                    task.future().add_done_callback(functools.partial(self._pass_on, number))
                elif (task := self._running.pop(number, None)) is not None:
                    ray.cancel(task)
                del body, task
        except Exception as error:
            self._leave(error)

    def _pass_on(self, number: int, future: Future[bytes]) -> None:
        if self._running.pop(number, None) is not None:
            if (error := future.exception()) is None:
                self._replies.put(Frame("done", number, future.result()))
            else:
                self._replies.put(Frame("failed", [number, _in_one_line(error)]))

    def _leave(self, error: Exception) -> NoReturn:
        """`_reply` ends the process once it has sent this."""
        self._replies.put(Frame("farewell", _in_one_line(error)))
        while True:
            time.sleep(1)


def _in_one_line(error: BaseException) -> str:
    """Without the traceback that Ray wraps around a task's own error."""
    error = getattr(error, "cause", None) or error
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[2]), False)
    _Driver(int(sys.argv[2])).run(sys.argv[1])
