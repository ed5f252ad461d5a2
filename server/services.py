"""The long-lived parts of a server: how they are wired together, reloaded and closed."""

from __future__ import annotations

import asyncio
import importlib.metadata
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, TypeVar

from prometheus_client import CollectorRegistry, Gauge, Info, ProcessCollector, disable_created_metrics

from promlake.common.errors import RetryLaterError
from promlake.common.units import format_bytes, now_ms
from promlake.common.yaml_source import ConfigError
from promlake.ingest.otlp.translator import Translator
from promlake.ingest.receiver import Receiver
from promlake.query.api.reads import Reads
from promlake.query.api.usage import MetricUsage
from promlake.query.engine.engine import Engine
from promlake.query.engine.planner import NewPlanner, local_planner
from promlake.query.promql.parser import parse_selector
from promlake.query.sql.runner import SqlRunner
from promlake.rules.files import load_rules
from promlake.rules.manager import RuleManager
from promlake.rules.output import Destination
from promlake.storage.catalog.remembered_retention import REMEMBERED_SETTINGS
from promlake.storage.layout import Layout
from promlake.storage.maintenance.metric_sizes import MetricSize, metric_sizes
from promlake.storage.store import Store
from promlake.storage.write.registrar import LimitUse

from .configuration import SettingsSource
from .http.access import Access
from .http.front import Front
from .http.listener import advertised_url
from .settings import FIXED_AT_START, Settings

if TYPE_CHECKING:
    from promlake.storage.bucket.object_store.documents import WriterDocument
    from promlake.storage.bucket.query_node.merged_store import MergedStore

logger = logging.getLogger(__name__)

VERSION = importlib.metadata.version("promlake")

_Result = TypeVar("_Result")


class Services:
    """Routes read stored data through `reads` alone, so that none can bypass the guard."""

    def __init__(self, source: SettingsSource, settings: Settings, front: Front, url: str) -> None:
        self.settings = settings
        self.started_ms = self.configured_ms = now_ms()
        self.is_last_reload_successful = True
        self.registry = registry = self._new_registry()
        self._source = source
        self._front = front
        self._reload_lock = threading.Lock()
        groups = load_rules(settings)
        with ExitStack() as stack:

            def owned(part: _Result) -> _Result:
                return stack.enter_context(closing(part))  # type: ignore[type-var]

            # A writer has the first two, and a query node the third.
            self._writer: Store | None = None
            self._receiver: Receiver | None = None
            lake: MergedStore | None = None
            self._store: Store | MergedStore
            destination: Destination
            if settings.role == "query":
                from promlake.rules.forwarding import Forwarder
                from promlake.storage.bucket.query_node.merged_store import MergedStore
                from promlake.storage.bucket.query_node.query_directory import mark_query_directory

                stack.callback(os.close, Layout(settings.data_dir).claim())
                self._store = lake = owned(MergedStore(settings, settings.data_dir, registry))
                destination = Forwarder(lake)
                with suppress(OSError):  # The mark only improves a message.
                    mark_query_directory(settings.data_dir)
            else:
                bucket = settings.model_copy(update={"advertise_url": advertised_url(settings, url)})
                self._store = self._writer = destination = owned(
                    Store(settings.data_dir, settings, registry, parse_selector=parse_selector, lake=bucket)
                )
                self.settings = settings.model_copy(update=self._writer.retention_settings())
            self._maintenance = ThreadPoolExecutor(4, "promlake-admin")
            stack.callback(self._maintenance.shutdown, cancel_futures=True)
            stack.callback(self._store.interrupt)
            if self._writer:
                self._receiver = owned(Receiver(self._writer, settings, registry))
            self.translator = owned(Translator())
            self.usage = owned(MetricUsage(settings.data_dir))
            new_planner: NewPlanner = local_planner
            if settings.ray_address:
                from promlake.query.cluster.offload import Offload

                new_planner = owned(Offload(settings, settings, registry)).new_planner
            engine = owned(Engine(settings, registry, new_planner))
            self.sql = owned(SqlRunner(settings, registry))
            self.reads = owned(
                Reads(self._store, engine, settings, registry, self._is_ingest_behind, is_remote=bool(lake))
            )
            self.reads.observe(self.usage.record)
            self.rules = owned(
                RuleManager(destination, self.reads, settings, groups, registry, listen_url=url)
            )
            self.rules.start()
            self._parts = stack.pop_all()

    def limit_uses(self, count: int, only_client: str | None = None) -> list[LimitUse]:
        """A query node takes no writes, and so has no limits on them."""
        if self._writer is None:
            return []
        active = self.receiver.teams.active
        of_clients = [
            LimitUse("max_active_series", limit, "client", account.name, active.count(account.name, now_ms()))
            for account in self._front.access.accounts
            if (limit := account.max_active_series) and only_client in (None, account.name)
        ]
        return self._writer.limit_uses(count) + of_clients if only_client is None else of_clients

    def metric_sizes(self) -> list[MetricSize]:
        """A query node has no files of its own."""
        return metric_sizes(self._writer.components.catalog) if self._writer else []

    @property
    def receiver(self) -> Receiver:
        if self._receiver is None:
            # Not a 4xx, on which a sender would drop its samples.
            raise RetryLaterError(
                "this server has role query, and takes no writes: send them to a writer", 30
            )
        return self._receiver

    def writer_document(self) -> WriterDocument:
        assert self._writer is not None and self._writer.bucket_link is not None
        return self._writer.bucket_link.current_document()

    def close(self) -> None:
        with self._reload_lock:
            self._parts.close()

    async def maintain(self, task: Callable[[Store | MergedStore], _Result]) -> _Result:
        """For admin calls. Once started, a task runs on if its client leaves, until the server stops."""
        return await asyncio.wrap_future(self._maintenance.submit(task, self._store))

    def reload(self) -> list[str]:
        """Everything changes, or nothing does and ConfigError says why.

        Returns the settings that differ, but keep their values until the next start.
        """
        with self._reload_lock:
            try:
                loaded = self._source.load()
                fixed = {name: getattr(self.settings, name) for name in FIXED_AT_START}
                settings = loaded.model_copy(update=fixed).fitted_to_memory(self._active_series())
                access = Access(settings, self._front.access.is_loopback)
                groups = load_rules(settings)
                self._check_protection_stays(settings)
            except ConfigError as error:
                self.is_last_reload_successful = False
                logger.error("The reload failed, so nothing has changed: %s", error)
                raise
            self.settings, self._front.access = settings, access
            logging.getLogger("promlake").setLevel(settings.log_level.upper())
            if self._writer:
                self._writer.reconfigure(settings)
                self.receiver.reconfigure(settings)
            self.reads.reconfigure(settings)
            self.sql.reconfigure(settings)
            self.rules.apply(settings, groups)
            self.is_last_reload_successful, self.configured_ms = True, now_ms()
        kept = set(REMEMBERED_SETTINGS) - loaded.model_fields_set
        waiting = [
            name for name, value in fixed.items() if getattr(loaded, name) != value and name not in kept
        ]
        if waiting:
            logger.warning("These settings change only at the next restart: %s", ", ".join(waiting))
        logger.info("Reloaded the settings")
        return waiting

    def fit_reads_to_series(self) -> None:
        """Active series take their memory from reads, and give it back as they end."""
        active_series = self._active_series()
        with self._reload_lock:
            settings = self.settings.fitted_to_memory(active_series)
            if settings.read_memory != self.settings.read_memory:
                size = format_bytes(settings.read_memory)
                logger.info("With %s active series, read_memory is now %s", f"{active_series:,}", size)
                self.settings = settings
                self.reads.reconfigure(settings)

    def shed_memory(self) -> None:
        if self._writer:
            self._writer.shed_memory()

    def _active_series(self) -> int:
        return self._writer.active_series if self._writer else 0

    def _check_protection_stays(self, settings: Settings) -> None:
        """A file that is read while half written must not open the server to everyone."""
        if self.settings.auth_file and not settings.auth_file:
            raise ConfigError("auth_file is no longer set; turning authentication off takes a restart")
        if bool(self.settings.tls_cert_file) != bool(settings.tls_cert_file):
            raise ConfigError("tls_cert_file was added or removed; turning TLS on or off takes a restart")

    def _is_ingest_behind(self) -> bool:
        if self._writer is None or self._receiver is None:
            return False
        is_queue_long = self._receiver.queued_bytes > self.settings.max_write_queue_size // 4
        return is_queue_long or self._writer.keeps_senders_behind

    def _new_registry(self) -> CollectorRegistry:
        disable_created_metrics()
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Info("promlake_build", "The running version.", registry=registry).info({"version": VERSION})
        Gauge(
            "promlake_config_last_reload_successful",
            "Whether the last reload of settings and rules succeeded.",
            registry=registry,
        ).set_function(lambda: self.is_last_reload_successful)
        return registry
