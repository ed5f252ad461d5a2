"""What happens in the simulated cluster: its nodes, the teams' jobs, and the incidents to find."""

import hashlib
import itertools
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS, MINUTE_MS

from .dcgm_metrics import GPUS_PER_NODE

CONTROL_PLANE_REPLICAS = 3
PENDING_PODS = 2

INCIDENTS = (
    "GPU 3 of gpu-0004 fell off the bus (XID 79), and GPU 1 of gpu-0005 has double-bit ECC errors",
    "GPU 5 of gpu-0006 keeps raising application XIDs",
    "gpu-0012 failed to remap a row and is cordoned; gpu-0011 is stuck in its preflight test",
    "GPU 6 of gpu-0002 holds back the job llm-pretrain",
    "a notebook and a placeholder pod hold idle GPUs, and only half of the job rl-sweep is scheduled",
    "new nodes joined 20 minutes ago, and WATCH requests have overloaded the API server since",
)

_XID_TEXTS = {
    0: "No Error",
    13: "Graphics Engine Exception",
    31: "GPU memory page fault",
    43: "GPU stopped processing",
    48: "Double Bit ECC Error",
    79: "GPU has fallen off the bus",
}


class Job(NamedTuple):
    """One pod on each of some consecutive nodes. A job with a lifetime is then replaced by its like."""

    name: str
    team: str
    first_node: int
    nodes: int
    load: float
    lifetime_minutes: float = 0
    starts_minute: float = -np.inf


_PARTLY_SCHEDULED = Job("rl-sweep", "robotics", 9, 2, 0, starts_minute=-45)
_JOBS_WITH_INCIDENTS = [
    Job("llm-pretrain", "foundation", 0, 4, 0.95),
    Job("vit-finetune", "vision", 4, 2, 0.85, 45),
    Job("asr-serve", "speech", 6, 1, 0.45, 70),
    Job("notebook", "research", 7, 1, 0),
    Job("placeholder", "capacity", 8, 1, 0),
    _PARTLY_SCHEDULED,
]
_FIRST_ORDINARY_NODE = 14
_ORDINARY_JOBS = [
    Job("moe-pretrain", "foundation", 0, 8, 0.96, 360),
    Job("diffusion", "vision", 0, 2, 0.9, 120),
    Job("evals", "research", 0, 1, 0.55, 60),
    Job("tts-train", "speech", 0, 4, 0.8, 180),
    Job("rlhf", "alignment", 0, 16, 0.7, 240),
    Job("placeholder", "capacity", 0, 1, 0),
    Job("llm-ablation", "foundation", 0, 32, 0.93, 300),
    Job("sim-policy", "robotics", 0, 4, 0.65, 90),
]


@dataclass
class ClusterState:
    """Signals for every machine, and the variables that may have changed since the previous state."""

    signals: dict[str, NDArray[np.float64]]
    variables: dict[int, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))


class SimulatedCluster:
    """Machines are numbered: the nodes, then the control plane's replicas, then the pods without a node.

    Incidents begin in the hours before `incidents_ms`, and go on after it. All of them take 16 nodes.
    """

    def __init__(self, nodes: int, incidents_ms: int, job_minutes: float | None = None) -> None:
        self.nodes = range(nodes)
        self.control_plane = range(nodes, nodes + CONTROL_PLANE_REPLICAS)
        self.pending_pods = range(self.control_plane.stop, self.control_plane.stop + PENDING_PODS)
        self.machines = self.pending_pods.stop
        self._incidents_ms = incidents_ms
        self._joining = self.nodes[max(nodes - max(nodes // 50, 2), _FIRST_ORDINARY_NODE) :]
        self._jobs = [job for job in _JOBS_WITH_INCIDENTS if job.first_node < nodes]
        self._jobs += _ordinary_jobs(nodes - len(self._joining), job_minutes)
        self._runs: dict[Job, int] = {}
        self._described = False

    def state_at(self, time_ms: int) -> ClusterState:
        """Call it with rising times."""
        minute = (time_ms - self._incidents_ms) / MINUTE_MS
        state = ClusterState(defaultdict(lambda: np.zeros(self.machines)))
        if not self._described:
            self._describe_machines(state)
            self._described = True
        state.signals["online"][:] = 1
        ages_ms = 20 * DAY_MS + np.arange(self.machines) * 7919_000 % (40 * DAY_MS)
        state.signals["created_seconds"][:] = (self._incidents_ms - ages_ms) // 1000
        for job in self._jobs:
            self._run_job(state, job, minute)
        for gpu in range(GPUS_PER_NODE):
            state.signals[f"load{gpu}"][:] = state.signals[f"heat{gpu}"][:] = state.signals["load"]
            state.signals[f"clock{gpu}"][:] = state.signals["load"] > 0
        self._break_gpus(state, minute)
        self._disturb_control_plane(state, minute)
        state.signals["online"][self.pending_pods] = state.signals["has_pod"][self.pending_pods]
        return state

    def _describe_machines(self, state: ClusterState) -> None:
        for node in self.nodes:
            ip, variables = node_ip(node), state.variables[node]
            variables |= {"node": node_name(node), "ip": ip, "dcgm_address": f"{ip}:9400"}
            variables |= {"node_exporter_address": f"{ip}:9100", "kubelet_address": f"{ip}:10250"}
            for daemon in ("dcgm-exporter", "node-exporter", "nvidia-device-plugin"):
                variables[daemon] = f"{daemon}-{_digest(daemon, node)[:5]}"
                variables[f"{daemon}-cgroup"] = _cgroup(_uuid(daemon, node), _digest(node, daemon))
            for gpu in range(GPUS_PER_NODE):
                variables[f"uuid{gpu}"] = f"GPU-{_uuid(node, gpu)}"
                variables |= {f"xid_code{gpu}": "0", f"xid_text{gpu}": _XID_TEXTS[0]}
        for replica, machine in enumerate(self.control_plane):
            ip = f"10.0.0.{replica + 1}"
            state.variables[machine] |= {"api_server_address": f"{ip}:6443", "etcd_address": f"{ip}:2381"}

    def _run_job(self, state: ClusterState, job: Job, minute: float) -> None:
        if minute < job.starts_minute:
            return
        run, started_minute = 0, max(job.starts_minute, -3 * 24 * 60)
        if job.lifetime_minutes:
            phase = _fraction(job.first_node)
            run = int(minute / job.lifetime_minutes + phase + 1e6)
            started_minute = (run - phase - 1e6) * job.lifetime_minutes
        machines = list(self.nodes[job.first_node : job.first_node + job.nodes])
        if job == _PARTLY_SCHEDULED:
            machines += self.pending_pods
        state.signals["has_pod"][machines] = 1
        state.signals["pod_created_seconds"][machines] = (
            self._incidents_ms + started_minute * MINUTE_MS
        ) // 1000
        state.signals["load"][machines] = job.load * (1 + 0.04 * (_fraction(job.first_node, minute) - 0.5))
        state.signals["gpu_memory"][machines] = job.load * (0.7 + 0.3 * _fraction(job.first_node, run))
        if self._runs.get(job) != run:
            self._runs[job] = run
            for worker, machine in enumerate(machines):
                state.variables[machine] |= _pod_variables(job, run, worker)

    def _break_gpus(self, state: ClusterState, minute: float) -> None:
        def signal(name: str, node: int, value: float) -> None:
            if node in self.nodes:
                state.signals[name][node] = value

        def raise_xid(node: int, gpu: int, code: int) -> None:
            signal(f"xid{gpu}", node, code)
            if node in self.nodes:
                state.variables[node] |= {f"xid_code{gpu}": str(code), f"xid_text{gpu}": _XID_TEXTS[code]}

        if minute >= -90:
            raise_xid(6, 5, (13, 31, 43)[int(minute // 10) % 3])
        if minute >= -40:
            for name, value in [("load6", 0.45), ("clock6", 0.4), ("heat6", 1.55)]:
                signal(name, 2, value)
        if minute >= -15:
            raise_xid(4, 3, 79)
        if minute >= -10:
            raise_xid(5, 1, 48)
            signal("double_bit_errors1", 5, 2)
        signal("preflight", 11, 1)
        signal("remap_failure0", 12, minute >= -60)
        signal("cordoned", 12, minute >= -55)

    def _disturb_control_plane(self, state: ClusterState, minute: float) -> None:
        state.signals["online"][self._joining] = minute >= -20
        state.signals["preflight"][self._joining] = -20 <= minute < -15
        state.signals["created_seconds"][self._joining] = (self._incidents_ms - 20 * MINUTE_MS) // 1000
        state.signals["overload"][:] = minute >= -20


def node_name(node: int) -> str:
    return f"gpu-{node:04d}"


def node_ip(node: int) -> str:
    return f"10.{1 + node // 50_000}.{node // 200 % 250}.{node % 200 + 10}"


def _ordinary_jobs(end_node: int, job_minutes: float | None) -> Iterator[Job]:
    node = _FIRST_ORDINARY_NODE
    for job in itertools.cycle(_ORDINARY_JOBS):
        if node >= end_node:
            return
        lifetime_minutes = job.lifetime_minutes if job_minutes is None else job_minutes
        yield job._replace(
            first_node=node, nodes=min(job.nodes, end_node - node), lifetime_minutes=lifetime_minutes
        )
        node += job.nodes


def _pod_variables(job: Job, run: int, worker: int) -> dict[str, str]:
    workload = f"{job.name}-{_digest(job.first_node, run)[:5]}"
    pod = f"{workload}-worker-{worker}"
    pod_uid, container_id = _uuid(pod), _digest(pod, "container")
    placeholder = job.name == "placeholder"
    return {
        "namespace": job.team,
        "workload": workload,
        "pod": pod,
        "pod_uid": pod_uid,
        "container": "pause" if placeholder else "main",
        "container_id": container_id,
        "image": f"registry.example.com/{job.team}/{job.name}:{_digest(job.name)[:7]}",
        "cgroup": _cgroup(pod_uid, container_id),
        "priority_class": "placeholder" if placeholder else "batch",
    }


def _cgroup(pod_uid: str, container_id: str) -> str:
    return f"/kubepods/burstable/pod{pod_uid}/{container_id}"


def _digest(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


def _uuid(*key: object) -> str:
    return str(uuid.UUID(_digest(*key)[:32], version=4))


def _fraction(*key: object) -> float:
    return int(_digest(*key)[:8], 16) / 2**32
