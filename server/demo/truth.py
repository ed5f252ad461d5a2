"""What the simulation did, free of labels and of the samples' noise, to check answers against."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from .cluster import Pod, SimulatedCluster, node_name
from .dcgm_metrics import CARD, GPUS_PER_NODE, SLICE_OF_MEMORY, SLICES, USABLE_MEMORY_MIB, device_fields


class Holder(NamedTuple):
    team: str
    job: str
    pod: str
    is_placeholder: bool
    percent: float  # Its use of the card, or of its slice.
    memory_mib: float

    @property
    def is_idle(self) -> bool:
        return self.percent == 0 and not self.is_placeholder


@dataclass(frozen=True)
class Gpu:
    node: str
    index: int
    holders: list[Holder]
    shares: int  # Each holder has one.
    percent: float
    is_readable: bool  # Whether the exporter can read its utilisation.
    watts: float
    celsius: float
    clock_mhz: float
    xid: int


def gpus_at(cluster: SimulatedCluster, time_ms: int) -> list[Gpu]:
    state = cluster.signals_at(time_ms)
    fields = [device_fields(index) for index in range(GPUS_PER_NODE)]
    pods = defaultdict(list)
    for job, run in state.runs.items():
        for worker, node in enumerate(cluster.nodes_of(job)):
            pods[node].append(Pod(job, run, worker))

    def gpu(node: int, index: int) -> Gpu:
        def signal(name: str) -> float:
            return float(state.signals[name][node])

        def level(field: str) -> float:
            shape = fields[index][field]
            return shape.base + shape.gain * signal(shape.signal)

        def holder(pod: Pod) -> Holder:
            load, memory = signal(f"load{index}"), signal("gpu_memory")
            if pod.job.part != CARD:
                load = signal(f"{pod.job.part}_load")
                memory = load * SLICE_OF_MEMORY
            names = (pod.job.team, pod.workload, pod.name)
            return Holder(*names, pod.is_placeholder, 100 * load, memory * USABLE_MEMORY_MIB)

        return Gpu(
            node_name(node),
            index,
            [holder(pod) for pod in pods[node]],
            shares=len(SLICES) if node in cluster.mig_nodes else 1,
            percent=100 * signal(f"load{index}"),
            is_readable=not math.isnan(level("GPU_UTIL")),
            watts=level("POWER_USAGE"),
            celsius=level("GPU_TEMP"),
            clock_mhz=level("SM_CLOCK"),
            xid=int(signal(f"xid{index}")),
        )

    online = [node for node in cluster.nodes if state.signals["online"][node]]
    return [gpu(node, index) for node in online for index in range(GPUS_PER_NODE)]
