"""Start-up and shutdown. The port is opened first, and all that is slow happens behind it.

The event loop serves HTTP and takes the signals. Starting, reloading and closing run in threads of their own,
so that the probes are answered meanwhile.
"""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import uvloop

from promlake.common.allocator import Trimmer, drop_compiler_pages, return_free_memory
from promlake.common.yaml_source import ConfigError

from . import runtime
from .configuration import SettingsSource
from .http.access import OTLP_PATH, WRITE_PATH, Access
from .http.exchange import Handler
from .http.front import Front
from .http.listener import exposure_warning, is_loopback, listen, url_of
from .http.server import HttpServer
from .settings import Settings

if TYPE_CHECKING:
    from .services import Services

logger = logging.getLogger(__name__)

OnReady = Callable[[str, threading.Event], None]

# The first requests after a restart load the kernels that they need, and should not queue behind the rest.
_PRELOAD_DELAY_SECONDS = 3.0
_MEMORY_INTERVAL_SECONDS = 2.0
_PEAK_INTERVAL_SECONDS = 0.1


def serve(source: SettingsSource, on_ready: OnReady | None = None) -> None:
    """Runs until SIGTERM or SIGINT.

    `on_ready` runs in its own thread, with the server's URL and an event that is set when it must return.
    If it raises, the server stops and this raises the same.
    """
    runtime.prepare_process()
    settings = source.load()
    runtime.start_logging(settings.log_level)
    for warning in source.warnings():
        logger.warning("%s", warning)
    with listen(settings.listen) as listener:
        uvloop.run(_Process(source, settings, listener, on_ready).run())


class _Process:
    _http: HttpServer

    def __init__(
        self, source: SettingsSource, settings: Settings, listener: socket.socket, on_ready: OnReady | None
    ) -> None:
        self._source = source
        self._settings = settings
        self._front = Front(Access(settings, is_loopback(listener)))
        self._listener = listener
        self._on_ready = on_ready
        self._url = url_of(listener, settings)
        self._services: Services | None = None
        self._stopping = threading.Event()
        self._has_started = threading.Event()
        self._threads: list[threading.Thread] = []
        self._failure: BaseException | None = None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._http = HttpServer(self._front, self._listener)
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._spawn, self._reload)
        logger.info("Listening on %s", self._url)
        logger.info("%s", self._settings.memory_plan.describe())
        if warning := exposure_warning(self._listener, self._settings):
            logger.warning("%s", warning)
        self._spawn(self._start)
        try:
            await self._http.serve()
        finally:
            await asyncio.to_thread(self._finish)
        if self._failure is not None:
            raise self._failure
        logger.info("Stopped")

    def _spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._failure = self._failure or error
                self._stopping.set()
                self._http.stop()

        thread = threading.Thread(target=run, name=f"promlake-{work.__name__.strip('_')}", daemon=True)
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        thread.start()

    def _start(self) -> None:
        started = time.monotonic()
        try:
            self._open()
        finally:
            self._has_started.set()
        if self._stopping.is_set():
            return
        logger.info(
            "Ready after %.1f s, with data in %s", time.monotonic() - started, self._settings.data_dir
        )
        self._spawn(self._load_kernels)
        self._spawn(self._look_after_memory)
        if self._on_ready is not None:
            self._on_ready(self._url, self._stopping)

    def _open(self) -> None:
        from promlake.rules.files import load_rules
        from promlake.storage.layout import Layout

        from .api import Api
        from .http.metrics import HttpMetrics
        from .kernels import compile_kernels, missing_kernels
        from .routes.otlp import OtlpRoute
        from .routes.write import WriteRoute
        from .services import Services

        if missing := missing_kernels(only_for_serving=True):
            # These raise now what `Services` would raise only after the wait.
            load_rules(self._settings)
            os.close(Layout(self._settings.data_dir).claim())
            self._front.phase = "compiling its kernels, which only the first start does"
            logger.info("Compiling %d kernels. This happens once: later starts use the cache.", len(missing))
            compile_kernels(missing, self._stopping, self._settings.memory_limit)
        if self._stopping.is_set():
            return
        self._front.phase = "opening its data directory"
        self._services = Services(self._source, self._settings, self._front, self._url)
        metrics = HttpMetrics(self._services.registry)
        self._front.on_refusal = metrics.observe_refusal
        writes: dict[str, Handler] = {
            WRITE_PATH: WriteRoute(self._services, metrics).handle,
            OTLP_PATH: OtlpRoute(self._services, metrics).handle,
        }
        handlers = writes, Api(self._services, metrics).handle
        runtime.settle_process()
        self._front.handlers = handlers

    def _load_kernels(self) -> None:
        from .kernels import load_kernels

        if not self._stopping.wait(_PRELOAD_DELAY_SECONDS):
            load_kernels(self._stopping)
            drop_compiler_pages()

    def _look_after_memory(self) -> None:
        trimmer, due = Trimmer(), time.monotonic() + _MEMORY_INTERVAL_SECONDS
        while self._services is not None and not self._stopping.wait(_PEAK_INTERVAL_SECONDS):
            trimmer.trim_if_past_peak()
            if time.monotonic() >= due:
                self._services.fit_reads_to_series()
                self._services.shed_memory()
                return_free_memory()
                due = time.monotonic() + _MEMORY_INTERVAL_SECONDS

    def _reload(self) -> None:
        self._has_started.wait()
        if self._services is not None and not self._stopping.is_set():
            with suppress(ConfigError):  # It is logged.
                self._services.reload()

    def _stop(self) -> None:
        if self._stopping.is_set():
            self._http.drop_connections()
            return
        logger.info("Stopping: finishing the requests in hand")
        self._stopping.set()
        self._front.is_closed = True
        self._http.stop()
        timeout = (self._services.settings if self._services else self._settings).shutdown_timeout
        asyncio.get_running_loop().call_later(timeout.total_seconds(), self._http.drop_connections)

    def _finish(self) -> None:
        self._stopping.set()
        self._has_started.wait()
        for thread in self._threads:
            thread.join(self._settings.shutdown_timeout.total_seconds())
        if self._services is not None:
            self._services.close()
