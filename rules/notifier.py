"""Delivers alerts to every Alertmanager. Each has its own queue and thread, so none delays another."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge

from .settings import RuleSettings

if TYPE_CHECKING:
    from .alertmanager import AlertmanagerClient

BATCH_ALERTS = 256
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.25, 5.0
DRAIN_SECONDS = 3.0
_TOO_LARGE = 413
# Alertmanager's answers to alerts that it will never accept.
_LASTING_REFUSALS = (400, _TOO_LARGE, 422)

log = logging.getLogger(__name__)


class _Metrics:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        def counter(name: str, text: str) -> Counter:
            return Counter(f"promlake_notifications_{name}", text, ["alertmanager"], registry=registry)

        self.sent = counter("sent", "Alerts that an Alertmanager accepted.")
        self.errors = counter("errors", "Requests to an Alertmanager that failed.")
        self.dropped = counter("dropped", "Alerts lost to a full queue, or refused as invalid.")
        self.queued = Gauge(
            "promlake_notifications_queued", "Alerts waiting to be sent.", ["alertmanager"], registry=registry
        )


class Notifier:
    def __init__(self, settings: RuleSettings, registry: CollectorRegistry | None = None) -> None:
        self._metrics = _Metrics(registry)
        self._outboxes: dict[str, _Outbox] = {}
        self.reconfigure(settings)

    @property
    def endpoints(self) -> list[str]:
        """Without passwords."""
        return [outbox.endpoint for outbox in self._outboxes.values()]

    def reconfigure(self, settings: RuleSettings) -> None:
        old = self._outboxes
        self._outboxes = {
            url: old.get(url) or _Outbox(url, settings, self._metrics)
            for url in dict.fromkeys(settings.alertmanager_url)
        }
        for url, outbox in old.items():
            outbox.settings = settings
            if url not in self._outboxes:
                outbox.finish()

    def send(self, alerts: Mapping[Hashable, Any]) -> None:
        """Never blocks. An alert replaces an unsent one with the same key."""
        for outbox in self._outboxes.values():
            outbox.add(alerts)

    def is_stuck(self, key: Hashable) -> bool:
        """Whether this alert has reached no Alertmanager, because they are all failing."""
        outboxes = self._outboxes.values()
        return bool(outboxes) and all(outbox.is_stuck(key) for outbox in outboxes)

    def close(self) -> None:
        """Try once more, briefly, to deliver what is queued."""
        deadline = time.monotonic() + DRAIN_SECONDS
        for outbox in self._outboxes.values():
            outbox.finish()
        for outbox in self._outboxes.values():
            outbox.thread.join(max(deadline - time.monotonic(), 0))


class _Outbox:
    def __init__(self, url: str, settings: RuleSettings, metrics: _Metrics) -> None:
        parts = urlsplit(url)
        self.endpoint = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}/api/v2/alerts"
        self.settings = settings
        self._url = url
        self._sent, self._errors, self._dropped = (
            counter.labels(self.endpoint) for counter in (metrics.sent, metrics.errors, metrics.dropped)
        )
        self._changed = threading.Condition()  # Guards the queue.
        self._queue: OrderedDict[Hashable, Any] = OrderedDict()
        self._queued = metrics.queued.labels(self.endpoint)
        self._finishing = threading.Event()
        self._is_failing = False
        self.thread = threading.Thread(target=self._run, name="alertmanager", daemon=True)
        self.thread.start()

    def add(self, alerts: Mapping[Hashable, Any]) -> None:
        with self._changed:
            self._queue.update(alerts)
            for _ in range(len(self._queue) - self.settings.alert_queue_capacity):
                self._queue.popitem(last=False)
                self._dropped.inc()
            self._queued.set(len(self._queue))
            self._changed.notify()

    def is_stuck(self, key: Hashable) -> bool:
        return self._is_failing and key in self._queue

    def finish(self) -> None:
        with self._changed:
            self._finishing.set()
            self._changed.notify()

    def _run(self) -> None:
        from .alertmanager import AlertmanagerClient  # httpx is slow to import.

        retry_seconds = FIRST_RETRY_SECONDS
        with closing(AlertmanagerClient(self._url, self.endpoint)) as client:
            while batch := self._next_batch():
                problem = self._post(client, list(batch.values()))
                self._is_failing = problem is not None
                if problem is None:
                    self._remove(batch)
                    retry_seconds = FIRST_RETRY_SECONDS
                    continue
                self._errors.inc()
                if retry_seconds == FIRST_RETRY_SECONDS:
                    log.warning("Cannot send alerts to %s, and will keep trying: %s", self.endpoint, problem)
                if self._finishing.is_set():
                    break
                self._finishing.wait(retry_seconds)
                retry_seconds = min(retry_seconds * 2, LAST_RETRY_SECONDS)
        self._queued.set(0)

    def _next_batch(self) -> dict[Hashable, Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._finishing.is_set())
            return dict(itertools.islice(self._queue.items(), BATCH_ALERTS))

    def _remove(self, batch: Mapping[Hashable, Any]) -> None:
        with self._changed:
            for key, alert in batch.items():
                if self._queue.get(key) is alert:  # Otherwise it has changed since, and must go again.
                    del self._queue[key]
            self._queued.set(len(self._queue))

    def _post(self, client: AlertmanagerClient, alerts: list[Any]) -> str | None:
        """What went wrong, if it is worth trying again."""
        status, answer = client.post(alerts, self.settings)
        if status is not None and 200 <= status < 300:
            self._sent.inc(len(alerts))
        elif status == _TOO_LARGE and len(alerts) > 1:  # For a proxy in front of it.
            half = len(alerts) // 2
            return self._post(client, alerts[:half]) or self._post(client, alerts[half:])
        elif status in _LASTING_REFUSALS:
            log.warning("%s refused some of %d alerts: %s", self.endpoint, len(alerts), answer)
            self._errors.inc()
            self._dropped.inc(len(alerts))
        else:
            return answer
        return None
