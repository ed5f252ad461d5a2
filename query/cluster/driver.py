"""The process that talks to Ray for the server:  python -m promlake.query.cluster.driver ADDRESS SOCKET

It is not the server's own, since a Ray driver takes over signals, and exits when it loses its cluster.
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
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from .messages import REPORT_SECONDS, Cancel, Capacity, Done, Failed, Farewell, Submit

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
    def __init__(self, server: Connection) -> None:
        self._server = server
        self._requests: queue.SimpleQueue[Submit | Cancel] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Done | Failed | Capacity | Farewell] = queue.SimpleQueue()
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
                self._replies.put(Capacity(int(ray.cluster_resources().get("CPU", 0))))
                time.sleep(REPORT_SECONDS)
        except Exception as error:
            self._leave(error)

    def _listen(self) -> NoReturn:
        """It ends the process with the server, whatever Ray is waiting for. Ray then stops the tasks."""
        with suppress(EOFError, OSError):
            while True:
                self._requests.put(self._server.recv())
        os._exit(0)

    def _reply(self) -> NoReturn:
        with suppress(OSError):
            while not isinstance(reply := self._replies.get(), Farewell):
                self._server.send(reply)
            self._server.send(reply)
        os._exit(1)

    def _serve(self) -> NoReturn:
        import ray

        try:
            function = _remote_function()
            while True:
                request = self._requests.get()
                if isinstance(request, Submit):
                    task = self._running[request.number] = function.remote(request.task)
                    task.future().add_done_callback(functools.partial(self._pass_on, request.number))
                elif (task := self._running.pop(request.number, None)) is not None:
                    ray.cancel(task)
                del request, task
        except Exception as error:
            self._leave(error)

    def _pass_on(self, number: int, future: Future[bytes]) -> None:
        if self._running.pop(number, None) is not None:
            error = future.exception()
            self._replies.put(
                Done(number, future.result()) if error is None else Failed(number, _told(error))
            )

    def _leave(self, error: Exception) -> NoReturn:
        self._replies.put(Farewell(_told(error)))
        while True:
            time.sleep(1)


def _told(error: BaseException) -> str:
    """In one line, without the traceback that Ray wraps around a task's own error."""
    error = getattr(error, "cause", None) or error
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[2]), False)
    _Driver(Connection(int(sys.argv[2]))).run(sys.argv[1])
