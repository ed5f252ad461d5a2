"""Who did it: the reads that are running, and totals for the costliest and the most refused."""

import heapq
import threading
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from promlake.common.units import DAY_MS, format_time

from .read import Kind
from .request import ReadRequest
from .requester import ClientKey, Requester

MAX_ENTRIES = 1000
_KEPT_MS = DAY_MS


@dataclass(slots=True)
class _Entry:
    client: Requester
    kind: Kind
    text: str
    weight: float = 0
    count: int = 0
    last_ms: int = 0
    max_cost_seconds: float = 0
    outcome: str = ""
    error: str = ""


class Ranking:
    """Totals by client, panel and text. When it is full, the lighter half and day-old entries go."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def add(self, request: ReadRequest, weight: float, outcome: str, error: str) -> None:
        client = request.client
        key = (client.key, client.panel, client.rule, request.kind, request.text)
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                if len(self._entries) >= MAX_ENTRIES:
                    self._entries = dict(self._heaviest(MAX_ENTRIES // 2, request.started_ms))
                # A view holds compiled patterns.
                client = replace(client, view=None) if client.view else client
                entry = self._entries[key] = _Entry(client, request.kind, request.text)
            entry.weight += weight
            entry.count += 1
            entry.last_ms = request.started_ms
            entry.max_cost_seconds = max(entry.max_cost_seconds, request.seconds)
            entry.outcome, entry.error = outcome, error

    def top(self, count: int, now_ms: int) -> list[_Entry]:
        with self._lock:
            return [entry for _, entry in self._heaviest(count, now_ms)]

    def top_clients(self, count: int, now_ms: int) -> list[tuple[ClientKey, float]]:
        totals: defaultdict[ClientKey, float] = defaultdict(float)
        for entry in self.top(MAX_ENTRIES, now_ms):
            totals[entry.client.key] += entry.weight
        return heapq.nlargest(count, totals.items(), key=lambda item: item[1])

    def _heaviest(self, count: int, now_ms: int) -> list[tuple[Hashable, _Entry]]:
        recent = (item for item in self._entries.items() if item[1].last_ms > now_ms - _KEPT_MS)
        return heapq.nlargest(count, recent, key=lambda item: item[1].weight)


class Ledger:
    def __init__(self) -> None:
        # Rules add and remove theirs from other threads; each operation on it is atomic.
        self.running: dict[int, ReadRequest] = {}
        # Requests that have ended while their work is on its way to a checkpoint. Replaced whole.
        self._stopping: list[ReadRequest] = []
        self.expensive = Ranking()
        self.refused = Ranking()

    def list_running(self) -> list[dict[str, Any]]:
        stopping = (request for request in self._stopping if request.is_being_worked_on)
        return [request.describe() for request in (*stopping, *list(self.running.values()))]

    def keep_listed(self, request: ReadRequest) -> None:
        """Call it on the event loop."""
        self._stopping = [each for each in (*self._stopping, request) if each.is_being_worked_on]

    def list_expensive(self, count: int, now_ms: int) -> list[dict[str, Any]]:
        return [
            _describe(entry)
            | {"costSeconds": round(entry.weight, 6), "maxCostSeconds": round(entry.max_cost_seconds, 6)}
            for entry in self.expensive.top(count, now_ms)
        ]

    def list_refused(self, count: int, now_ms: int) -> list[dict[str, Any]]:
        return [_describe(entry) for entry in self.refused.top(count, now_ms)]

    def cancel(self, request_id: int) -> bool:
        """Also cancels the requests that share its work, or the work would go on."""
        target = self.running.get(request_id)
        if target is None:
            return False
        for request in list(self.running.values()):
            if request is target or (request.run is not None and request.run is target.run):
                request.cancel()
        return True


def _describe(entry: _Entry) -> dict[str, Any]:
    return {
        "kind": entry.kind.value,
        "query": entry.text,
        "client": entry.client.describe(),
        "count": entry.count,
        "lastSeen": format_time(entry.last_ms),
        "lastOutcome": entry.outcome,
        "lastError": entry.error,
    }
