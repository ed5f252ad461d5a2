"""A simulated fleet, as the remote-write requests that a Prometheus scraping it would send."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import SECOND_MS
from promlake.model.tables import STALE_BITS

from .cluster import SimulatedCluster
from .dcgm_metrics import dcgm_exporter
from .exporter import Exporter
from .kubernetes_metrics import api_server, cadvisor, etcd, kubelet, node_state, pod_state, scheduler
from .label_forms import LABEL_FORMS
from .node_metrics import node_exporter
from .truth import Gpu, gpus_at
from .values import MAX_DELAY_MS, draw, shape_table
from .wire import EncodedLabels, LabelTemplates, metadata_body

SCRAPE_INTERVAL_MS = 15 * SECOND_MS
SERIES_PER_REQUEST = 2000
# Jobs and incidents begin and end only between periods, so a period can be sent in one piece.
SCRAPES_PER_PERIOD = 20
PERIOD_MS = SCRAPES_PER_PERIOD * SCRAPE_INTERVAL_MS


class EncodedRequest(NamedTuple):
    body: bytes
    samples: int
    due_ms: int = 0  # When a live sender would have it ready.


# The requests of each shard. A shard's go one after another, and shards go side by side.
Round = list[Iterator[EncodedRequest]]


@dataclass
class _Shard:
    """Its series in the order in which they are scraped, and positions among them."""

    machines: NDArray[np.int32]
    rows: NDArray[np.int32]
    states: NDArray[np.float64]
    active: NDArray[np.int32]
    ended: NDArray[np.int32]


class Fleet:
    """About 1,000 series a node. Fleets built with the same arguments give the same bytes.

    Incidents lead up to `incidents_ms`; by default they are all under way at the start. `metrics` is
    a regular expression for the names to keep, and `job_minutes` replaces the jobs' usual lifetimes.
    The nodes take the `forms` of LABEL_FORMS in turn, and at `forms_change_ms` each goes on to the next.
    With `exact`, the GPUs' samples are those of `truth`, without noise.
    """

    def __init__(
        self,
        nodes: int,
        start_ms: int,
        *,
        incidents_ms: int | None = None,
        interval_ms: int = SCRAPE_INTERVAL_MS,
        shards: int = 8,
        metrics: str = ".*",
        job_minutes: float | None = None,
        forms: Sequence[str] = ("stock",),
        forms_change_ms: float = np.inf,
        cluster_name: str = "demo",
        exact: bool = False,
    ) -> None:
        self.start_ms = start_ms
        self.interval_ms = interval_ms
        self.series_ended = 0
        self._scrapes = 0
        self._cluster = cluster = SimulatedCluster(
            nodes,
            start_ms if incidents_ms is None else incidents_ms,
            job_minutes,
            [LABEL_FORMS[name] for name in forms],
            forms_change_ms,
        )
        placed = _place_exporters(cluster)
        self._exporters = [exporter for exporter, _ in placed]
        for exporter in self._exporters:
            exporter.series = [
                one for one in exporter.series if re.fullmatch(metrics, one.labels["__name__"])
            ]
        series = [one for exporter in self._exporters for one in exporter.series]
        self._signal_names = sorted({name for one in series for name in (one.shape.signal, one.when)})
        self._shapes = shape_table(self._exporters, self._signal_names, exact)
        self._when = np.array([self._signal_names.index(one.when) for one in series])
        self._lives_with_pod = np.array([one.when == "has_pod" for one in series])
        self._templates = LabelTemplates(
            [one.labels | {"cluster": cluster_name} for one in series], cluster.machines
        )
        self._offsets_ms = _target_offsets_ms(self._exporters, cluster.machines, interval_ms)
        self._shards = _spread_over_shards(placed, self._offsets_ms, shards)
        self._present = np.zeros((cluster.machines, len(series)), bool)
        self._labels = self._templates.encoded()
        self._begin_period()

    @property
    def now_ms(self) -> int:
        """Every sample so far is earlier than this, and none to come is."""
        return self.start_ms + self._scrapes * self.interval_ms

    @property
    def active_series(self) -> int:
        return sum(len(shard.active) for shard in self._shards)

    def truth(self, time_ms: int) -> list[Gpu]:
        """Every GPU as it was in the period that holds this time, which may be past or still to come."""
        into_period_ms = (time_ms - self.start_ms) % (SCRAPES_PER_PERIOD * self.interval_ms)
        return gpus_at(self._cluster, time_ms - into_period_ms)

    def metadata(self) -> EncodedRequest:
        types = {name: kind for exporter in self._exporters for name, kind in exporter.types.items()}
        return EncodedRequest(metadata_body({name: (kind, "Simulated.") for name, kind in types.items()}), 0)

    def scrape(self, at_most: int = 1) -> Round:
        """The next scrape of every target, or several, up to the period's end, in one entry a series.

        Use up a round before asking for the next one.
        """
        first, into_period = self._scrapes, self._scrapes % SCRAPES_PER_PERIOD
        former_labels = None
        if first and not into_period:
            former_labels = self._labels
            self._begin_period()
        count = min(at_most, SCRAPES_PER_PERIOD - into_period)
        self._scrapes += count
        return [self._requests(shard, first, count, former_labels) for shard in self._shards]

    def _begin_period(self) -> None:
        state = self._cluster.state_at(self.now_ms)
        self._signals = np.stack([state.signals[name] for name in self._signal_names], axis=1)
        self._uptimes_seconds = np.maximum(self.now_ms / 1000 - state.signals["created_seconds"], 0)
        present = (self._signals != 0)[:, self._when]
        ended = self._present & ~present
        for machine, variables in state.variables.items():
            ended[machine] |= self._templates.fill(machine, variables) & self._present[machine]
        self._present, self._labels = present, self._templates.encoded()
        for shard in self._shards:
            cells = shard.machines * np.intp(present.shape[1]) + shard.rows
            shard.active = np.flatnonzero(present.take(cells)).astype(np.int32)
            shard.ended = np.flatnonzero(ended.take(cells)).astype(np.int32)
            # A GPU's counters run on under the next pod's labels; a container's start again.
            shard.states[shard.ended[self._lives_with_pod[shard.rows[shard.ended]]]] = np.nan
            self.series_ended += len(shard.ended)

    def _requests(
        self, shard: _Shard, first_scrape: int, scrapes: int, former_labels: EncodedLabels | None
    ) -> Iterator[EncodedRequest]:
        if former_labels is not None:
            for part in _parts(shard.ended):
                machines, rows = shard.machines[part], shard.rows[part]
                ts_ms, values = self._draw(machines, rows, shard.states[part], first_scrape, 1)
                values.view(np.int64)[:] = STALE_BITS
                yield EncodedRequest(former_labels.body(machines, rows, ts_ms, values), len(part))
        for part in _parts(shard.active):
            machines, rows, states = shard.machines.take(part), shard.rows.take(part), shard.states.take(part)
            ts_ms, values = self._draw(machines, rows, states, first_scrape, scrapes)
            shard.states.put(part, states)
            yield EncodedRequest(
                self._labels.body(machines, rows, ts_ms, values), ts_ms.size, int(ts_ms[-1, -1])
            )

    def _draw(
        self,
        machines: NDArray[np.int32],
        rows: NDArray[np.int32],
        states: NDArray[np.float64],
        first_scrape: int,
        scrapes: int,
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        ts_ms, values = np.empty((len(rows), scrapes), np.int64), np.empty((len(rows), scrapes))
        model = (self._shapes, self._signals, self._uptimes_seconds, self._offsets_ms)
        first_ms = self.start_ms + first_scrape * self.interval_ms
        draw(machines, rows, states, *model, first_scrape, first_ms, self.interval_ms, ts_ms, values)
        return ts_ms, values


def _place_exporters(cluster: SimulatedCluster) -> list[tuple[Exporter, Sequence[int]]]:
    """Each with the machines that run it."""
    without_mig = [node for node in cluster.nodes if node not in cluster.mig_nodes]
    on_nodes = [node_exporter(), kubelet(), cadvisor(), node_state()]
    on_control_plane = [api_server(len(cluster.nodes)), etcd(), scheduler()]
    return [
        (dcgm_exporter(), without_mig),
        *((exporter, cluster.nodes) for exporter in on_nodes),
        *((exporter, cluster.control_plane) for exporter in on_control_plane),
        (pod_state(scheduled=False), cluster.pending_pods),
        (pod_state(scheduled=True), cluster.slice_pods),
        (dcgm_exporter(mig=True), cluster.mig_nodes),
    ]


def _parts(positions: NDArray[np.int32]) -> Iterator[NDArray[np.int32]]:
    return (positions[at : at + SERIES_PER_REQUEST] for at in range(0, len(positions), SERIES_PER_REQUEST))


def _target_offsets_ms(exporters: list[Exporter], machines: int, interval_ms: int) -> NDArray[np.int32]:
    """Where in the interval each machine's exporters are scraped."""
    random = np.random.default_rng(0)
    offsets_ms = random.integers(1, interval_ms - MAX_DELAY_MS, (machines, len(exporters)), np.int32)
    offsets_ms[:, [exporter.one_for_all_machines for exporter in exporters]] = interval_ms // 3
    return offsets_ms


def _spread_over_shards(
    placed: list[tuple[Exporter, Sequence[int]]], offsets_ms: NDArray[np.int32], shards: int
) -> list[_Shard]:
    """Prometheus numbers series as it first sees them, and a series' shard is its number's remainder."""
    row_counts = np.array([len(exporter.series) for exporter, _ in placed], np.int32)
    first_rows = np.cumsum(row_counts, dtype=np.int32) - row_counts
    targets = np.array(
        [(machine, n) for n, (_, machines) in enumerate(placed) for machine in machines], np.int32
    )
    machines, exporters = targets[np.argsort(offsets_ms[tuple(targets.T)], kind="stable")].T
    counts = row_counts[exporters]
    rows = np.repeat(first_rows[exporters] - (np.cumsum(counts, dtype=np.int32) - counts), counts)
    rows += np.arange(len(rows), dtype=np.int32)
    machines = np.repeat(machines, counts)
    none = np.empty(0, np.int32)
    return [
        _Shard(
            machines[n::shards].copy(), own := rows[n::shards].copy(), np.full(len(own), np.nan), none, none
        )
        for n in range(shards)
    ]
