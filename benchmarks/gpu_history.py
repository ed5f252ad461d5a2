"""Weeks of a few GPU metrics, made quickly. Each node stays with one team, and nothing else is sent."""

import uuid
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS
from promlake.server.demo.cluster import node_ip, node_name
from promlake.server.demo.dcgm_metrics import GPUS_PER_NODE
from promlake.server.demo.fleet import SERIES_PER_REQUEST, EncodedRequest
from promlake.server.demo.sender import Sender
from promlake.server.demo.wire import LabelTemplates

UTILISATION, ENERGY = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"

_TEAMS = 12
_SHARDS = 2
_SCRAPES_PER_ROUND = 60
_MOST_JITTER_MS = 20
_IDLE_SHARE = 0.1
_MEAN_UPTIME_MS = 5 * DAY_MS


class GpuHistory:
    """Every scrape has jitter, and a node's energy counters restart every few days. It is seeded."""

    def __init__(self, nodes: int, metrics: Sequence[str], start_ms: int, interval_ms: int) -> None:
        self.now_ms = start_ms
        self._metrics, self._interval_ms = metrics, interval_ms
        self._random = np.random.default_rng(0)
        self._offsets_ms = self._random.integers(0, interval_ms - _MOST_JITTER_MS, (nodes, 1))
        self._energy_mj = np.zeros((nodes, GPUS_PER_NODE, 1))
        templates = LabelTemplates([_labels(m, gpu) for m in metrics for gpu in range(GPUS_PER_NODE)], nodes)
        for node in range(nodes):
            templates.fill(node, _variables(node))
        self._labels = templates.encoded()

    def send(self, sender: Sender, end_ms: int) -> None:
        while scrapes := min((end_ms - self.now_ms) // self._interval_ms, _SCRAPES_PER_ROUND):
            ts_ms, values = self._draw(scrapes)
            self.now_ms += scrapes * self._interval_ms
            shards = np.array_split(np.arange(len(values), dtype=np.int32), _SHARDS)
            sender.send([self._requests(series, ts_ms, values) for series in shards])

    def _draw(self, scrapes: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """A row of times for each node, and a row of values for each series."""
        random, nodes = self._random, len(self._offsets_ms)
        ts_ms = self.now_ms + self._offsets_ms + self._interval_ms * np.arange(scrapes)
        ts_ms += random.integers(0, _MOST_JITTER_MS, ts_ms.shape)
        is_busy = random.random((nodes, 1, 1)) > _IDLE_SHARE
        percent = is_busy * random.integers(70, 101, (nodes, GPUS_PER_NODE, scrapes), np.int8).astype(float)
        columns = {UTILISATION: percent}
        if ENERGY in self._metrics:
            watts = 70 + 6 * percent + random.random(percent.shape)
            energy_mj = self._energy_mj + np.cumsum(np.rint(watts * self._interval_ms), axis=2)
            restarts = random.random((nodes, 1, scrapes)) < self._interval_ms / _MEAN_UPTIME_MS
            columns[ENERGY] = energy_mj - np.maximum.accumulate(energy_mj * restarts, axis=2)
            self._energy_mj = columns[ENERGY][:, :, -1:]
        return ts_ms, np.concatenate([columns[m] for m in self._metrics], axis=1).reshape(-1, scrapes)

    def _requests(
        self, series: NDArray[np.int32], ts_ms: NDArray[np.int64], values: NDArray[np.float64]
    ) -> Iterator[EncodedRequest]:
        for at in range(0, len(series), SERIES_PER_REQUEST):
            part = series[at : at + SERIES_PER_REQUEST]
            nodes, rows = np.divmod(part, np.int32(len(self._metrics) * GPUS_PER_NODE))
            body = self._labels.body(nodes, rows, ts_ms[nodes], values[part])
            yield EncodedRequest(body, len(part) * ts_ms.shape[1])


def _labels(metric: str, gpu: int) -> dict[str, str]:
    """As the DCGM exporter's, scraped with `honor_labels`."""
    card = {"gpu": str(gpu), "device": f"nvidia{gpu}", "UUID": f"$uuid{gpu}", "modelName": "NVIDIA H100"}
    holder = {"namespace": "$team", "pod": "$pod", "container": "main"}
    return {"__name__": metric, "job": "dcgm", "instance": "$address", "Hostname": "$node", **card, **holder}


def _variables(node: int) -> dict[str, str]:
    uuids = {f"uuid{n}": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{node}/{n}')}" for n in range(GPUS_PER_NODE)}
    holder = {"team": f"team-{node % _TEAMS}", "pod": f"train-{node % _TEAMS}-worker-{node // _TEAMS}"}
    return {"node": node_name(node), "address": f"{node_ip(node)}:9400", **holder, **uuids}
