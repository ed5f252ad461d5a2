"""The metrics that queries have lately wanted in five-minute buckets, and from which day on."""

import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from promlake.common import durable
from promlake.common.units import DAY_MS, HOUR_MS, now_ms
from promlake.storage.catalog.damage import Quarantine
from promlake.storage.layout import Layout

MOST_METRICS = 64
LAPSE_MS = 35 * DAY_MS  # A monthly report keeps its rollups.
_MOST_METRICS_A_QUERY = 16  # A query of more is a survey, and would crowd out the dashboards.
_KIND, _VERSION = "rollup_demand", 1


class Wanted(NamedTuple):
    first_day: int
    asked_ms: int


class Demand:
    """Any thread may call it. `wanted` is replaced whole, and `changes` rises when it means other files."""

    def __init__(self, layout: Layout, damage: Quarantine) -> None:
        self._path = layout.rollup_demand
        self._lock = threading.Lock()
        stored = damage.read_state(self._path, lambda path: durable.read_document(path, _KIND, _VERSION))
        self.wanted: Mapping[str, Wanted] = {}
        self.changes = 0
        self.adopt(stored or {})
        self._saved: Mapping[str, Wanted] = self.wanted

    def note(self, metrics: Iterable[str], start_ms: int) -> None:
        """Touches no file. When there is no room, a metric takes that of one unused for a day."""
        if len(names := list(metrics)) > _MOST_METRICS_A_QUERY:
            return
        present_ms = now_ms()
        with self._lock:
            wanted = dict(self.wanted)
            for name in names:
                if name in wanted or _make_room(wanted, present_ms):
                    first_day, asked_ms = wanted.get(name, (start_ms // DAY_MS, present_ms))
                    asked_ms = asked_ms if abs(present_ms - asked_ms) < HOUR_MS else present_ms
                    wanted[name] = Wanted(min(first_day, start_ms // DAY_MS), asked_ms)
            self._become(wanted)

    def adopt(self, body: Mapping[str, list[int]]) -> None:
        """Add what was saved. Of a metric's two entries the later counts, and the metrics last asked for."""
        with self._lock:
            entries = [*self.wanted.items(), *((name, Wanted(*entry)) for name, entry in body.items())]
            entries.sort(key=lambda pair: (pair[1].asked_ms, -pair[1].first_day))
            latest = sorted(dict(entries).items(), key=lambda pair: pair[1].asked_ms)
            self._become(dict(latest[-MOST_METRICS:]))

    def to_body(self) -> dict[str, list[int]]:
        return {name: [*entry] for name, entry in self.wanted.items()}

    def metrics_of(self, day: int) -> list[str]:
        return [name for name, entry in self.wanted.items() if entry.first_day <= day]

    def lapse(self) -> None:
        oldest_ms = now_ms() - LAPSE_MS
        with self._lock:
            self._become({name: entry for name, entry in self.wanted.items() if entry.asked_ms > oldest_ms})

    def save(self) -> None:
        if (wanted := self.wanted) is not self._saved:
            durable.write_document(self._path, _KIND, _VERSION, self.to_body())
            self._saved = wanted

    def _become(self, wanted: dict[str, Wanted]) -> None:
        if wanted != self.wanted:
            before, self.wanted = self.wanted, wanted
            self.changes += _first_days(wanted) != _first_days(before)


def _make_room(wanted: dict[str, Wanted], present_ms: int) -> bool:
    if len(wanted) >= MOST_METRICS:
        idlest = min(wanted, key=lambda name: wanted[name].asked_ms)
        if wanted[idlest].asked_ms < present_ms - DAY_MS:
            del wanted[idlest]
    return len(wanted) < MOST_METRICS


def _first_days(wanted: Mapping[str, Wanted]) -> dict[str, int]:
    return {name: entry.first_day for name, entry in wanted.items()}
