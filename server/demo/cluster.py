"""What happens in the simulated cluster: its nodes, the teams' jobs, and the incidents to find."""

import hashlib
import itertools
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS, MINUTE_MS

from .dcgm_metrics import CARD, GPUS_PER_NODE, SLICES
from .label_forms import LabelForm, holder_variables, host_variables

CONTROL_PLANE_REPLICAS = 3
PENDING_PODS = 2

INCIDENTS = (
    "GPU 3 of gpu-0004 fell off the bus (XID 79), and GPU 1 of gpu-0005 has double-bit ECC errors",
    "GPU 5 of gpu-0006 keeps raising application XIDs",
    "GPU 2 of gpu-0005 has NVLink errors, and gpu-0006 has InfiniBand errors",
    "gpu-0012 failed to remap a row and is cordoned; gpu-0011 is stuck in its preflight test",
    "GPU 6 of gpu-0002 overheats and holds back the job llm-pretrain",
    "GPU 4 of gpu-0001 held back that job for 50 minutes, until two hours ago, with NVLink errors",
    "two notebooks hold idle GPUs, one of them as MIG slices, and only half of the job rl-sweep is scheduled",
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
    part: str = CARD  # What each pod holds of each of its node's GPUs.


class Pod(NamedTuple):
    job: Job
    run: int
    worker: int

    @property
    def workload(self) -> str:
        return f"{self.job.name}-{_digest(self.job.first_node, self.run)[:5]}"

    @property
    def name(self) -> str:
        return f"{self.workload}-worker-{self.worker}"

    @property
    def is_placeholder(self) -> bool:
        return self.job.name == "placeholder"


class Straggler(NamedTuple):
    """A GPU that works at 45%. Its minutes count from the fleet's `incidents_ms`."""

    node: int
    gpu: int
    starts_minute: float
    ends_minute: float
    cause: dict[str, float]  # The GPU's signals meanwhile.


STRAGGLERS = (
    Straggler(1, 4, -175, -125, {"nvlink_errors_per_second": 40}),
    Straggler(2, 6, -40, np.inf, {"clock": 0.4, "heat": 1.55}),
)

# A fleet whose incidents lie further ahead than this is healthy.
_FIRST_INCIDENT_MINUTE = -30 * 24 * 60
_MIG_NODE = 13
_PARTLY_SCHEDULED = Job("rl-sweep", "robotics", 9, 2, 0, starts_minute=-45)
_JOBS_WITH_INCIDENTS = [
    Job("llm-pretrain", "foundation", 0, 4, 0.95),
    Job("vit-finetune", "vision", 4, 2, 0.85, 45),
    Job("asr-serve", "speech", 6, 1, 0.45, 70),
    Job("notebook", "research", 7, 1, 0, starts_minute=_FIRST_INCIDENT_MINUTE),
    Job("placeholder", "capacity", 8, 1, 0),
    _PARTLY_SCHEDULED,
    Job("embed-serve", "speech", _MIG_NODE, 1, 0.6, part=SLICES[0]),
    Job("small-notebook", "research", _MIG_NODE, 1, 0, starts_minute=_FIRST_INCIDENT_MINUTE, part=SLICES[1]),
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
    runs: dict[Job, int] = field(default_factory=dict)  # How often each running job has been replaced.


class SimulatedCluster:
    """Machines are numbered: the nodes, then the control plane's replicas, then the pods without a node,
    then those that hold slices.

    Most incidents begin in the hours before `incidents_ms`, and go on after it. All of them take 16 nodes.
    """

    def __init__(
        self,
        nodes: int,
        incidents_ms: int,
        job_minutes: float | None,
        forms: Sequence[LabelForm],
        forms_change_ms: float,
    ) -> None:
        self.nodes = range(nodes)
        self.mig_nodes = self.nodes[_MIG_NODE : _MIG_NODE + 1]
        self.control_plane = range(nodes, nodes + CONTROL_PLANE_REPLICAS)
        self.pending_pods = range(self.control_plane.stop, self.control_plane.stop + PENDING_PODS)
        self.slice_pods = range(self.pending_pods.stop, self.pending_pods.stop + len(SLICES))
        self.machines = self.slice_pods.stop
        self._forms, self._forms_change_ms = forms, forms_change_ms
        self._incidents_ms = incidents_ms
        self._joining = self.nodes[max(nodes - max(nodes // 50, 2), _FIRST_ORDINARY_NODE) :]
        self._jobs = [job for job in _JOBS_WITH_INCIDENTS if job.first_node < nodes]
        self._jobs += _ordinary_jobs(nodes - len(self._joining), job_minutes)
        # What the variables have been set for.
        self._runs: dict[Job, int] = {}
        self._form_shift: int | None = None

    def state_at(self, time_ms: int) -> ClusterState:
        """Call it with rising times."""
        state = self.signals_at(time_ms)
        shift = self._shift_at(time_ms)
        if self._form_shift is None:
            self._describe_machines(state)
        if shift != self._form_shift:
            self._form_shift, self._runs = shift, {}
            self._label_free_gpus(state, shift)
        for job, run in state.runs.items():
            if self._runs.get(job) != run:
                self._label_pods(state, job, run, shift)
        self._runs = state.runs
        return state

    def signals_at(self, time_ms: int) -> ClusterState:
        """At any time, and without the variables that depend on earlier states."""
        minute = (time_ms - self._incidents_ms) / MINUTE_MS
        state = ClusterState(defaultdict(lambda: np.zeros(self.machines)))
        signals = state.signals
        signals["online"][:] = 1
        ages_ms = 20 * DAY_MS + np.arange(self.machines) * 7919_000 % (40 * DAY_MS)
        signals["created_seconds"][:] = (self._incidents_ms - ages_ms) // 1000
        for job in self._jobs:
            if minute >= job.starts_minute:
                self._run_job(state, job, minute)
        for part, pod in zip(SLICES, self.slice_pods, strict=True):
            signals[f"{part}_load"][self.mig_nodes] = signals["load"][pod]
            signals["load"][self.mig_nodes] += signals["load"][pod] / len(SLICES)
        self._disturb_control_plane(state, minute)
        forms = np.array([form.sends_xid_zero for form in self._forms])
        sends_xid_zero = forms[(np.arange(self.machines) + self._shift_at(time_ms)) % len(forms)]
        for gpu in range(GPUS_PER_NODE):
            for name in ("load", "reported_load", "heat"):
                signals[f"{name}{gpu}"][:] = signals["load"]
            signals[f"clock{gpu}"][:] = signals["load"] > 0
            signals[f"sends_xid{gpu}"][:] = sends_xid_zero * signals["online"]
        self._break_gpus(state, minute)
        return state

    def nodes_of(self, job: Job) -> range:
        return self.nodes[job.first_node : job.first_node + job.nodes]

    def _pod_machines(self, job: Job) -> list[int]:
        if job.part != CARD:
            return [self.slice_pods[SLICES.index(job.part)]]
        return [*self.nodes_of(job), *(self.pending_pods if job == _PARTLY_SCHEDULED else ())]

    def _shift_at(self, time_ms: int) -> int:
        return int(time_ms >= self._forms_change_ms)

    def _form_of(self, node: int, shift: int) -> LabelForm:
        return self._forms[(node + shift) % len(self._forms)]

    def _label_free_gpus(self, state: ClusterState, shift: int) -> None:
        for node in self.nodes:
            form, suffix = self._form_of(node, shift), _pod_suffix("dcgm-exporter", node)
            state.variables[node] |= host_variables(form, node_name(node), suffix)
            for part in SLICES if node in self.mig_nodes else [CARD]:
                state.variables[node] |= holder_variables(form, part, {}, suffix)

    def _label_pods(self, state: ClusterState, job: Job, run: int, shift: int) -> None:
        pods = [_pod_variables(Pod(job, run, worker)) for worker in range(len(self._pod_machines(job)))]
        for machine, pod in zip(self._pod_machines(job), pods, strict=True):
            state.variables[machine] |= pod
        for node, pod in zip(self.nodes_of(job), pods, strict=False):
            suffix = _pod_suffix("dcgm-exporter", node)
            state.variables[node] |= holder_variables(self._form_of(node, shift), job.part, pod, suffix)

    def _describe_machines(self, state: ClusterState) -> None:
        for node in self.nodes:
            ip, variables = node_ip(node), state.variables[node]
            variables |= {"node": node_name(node), "ip": ip, "dcgm_address": f"{ip}:9400"}
            variables |= {"node_exporter_address": f"{ip}:9100", "kubelet_address": f"{ip}:10250"}
            for daemon in ("dcgm-exporter", "node-exporter", "nvidia-device-plugin"):
                variables[daemon] = f"{daemon}-{_pod_suffix(daemon, node)}"
                variables[f"{daemon}-cgroup"] = _cgroup(_uuid(daemon, node), _digest(node, daemon))
            for gpu in range(GPUS_PER_NODE):
                variables[f"uuid{gpu}"] = f"GPU-{_uuid(node, gpu)}"
                variables.setdefault(f"xid_code{gpu}", "0")
                variables.setdefault(f"xid_text{gpu}", _XID_TEXTS[0])
        for replica, machine in enumerate(self.control_plane):
            ip = f"10.0.0.{replica + 1}"
            state.variables[machine] |= {"api_server_address": f"{ip}:6443", "etcd_address": f"{ip}:2381"}
            state.variables[machine]["scheduler_address"] = f"{ip}:10259"
        for machine in self.slice_pods:
            state.variables[machine]["node"] = node_name(_MIG_NODE)

    def _run_job(self, state: ClusterState, job: Job, minute: float) -> None:
        run, started_minute = 0, max(job.starts_minute, -3 * 24 * 60)
        if job.lifetime_minutes:
            phase = _fraction(job.first_node)
            run = int(minute / job.lifetime_minutes + phase + 1e6)
            started_minute = (run - phase - 1e6) * job.lifetime_minutes
        state.runs[job] = run
        machines = self._pod_machines(job)
        state.signals["has_pod"][machines] = 1
        state.signals["pod_created_seconds"][machines] = (
            self._incidents_ms + started_minute * MINUTE_MS
        ) // 1000
        state.signals["load"][machines] = job.load * (1 + 0.04 * (_fraction(job.first_node, minute) - 0.5))
        state.signals["gpu_memory"][machines] = job.load * (0.7 + 0.3 * _fraction(job.first_node, run))

    def _break_gpus(self, state: ClusterState, minute: float) -> None:
        def signal(name: str, node: int, value: float) -> None:
            if node in self.nodes:
                state.signals[name][node] = value

        def raise_xid(node: int, gpu: int, code: int) -> None:
            signal(f"xid{gpu}", node, code)
            signal(f"sends_xid{gpu}", node, 1)
            if node in self.nodes:
                state.variables[node] |= {f"xid_code{gpu}": str(code), f"xid_text{gpu}": _XID_TEXTS[code]}

        if minute >= -90:
            raise_xid(6, 5, (13, 31, 43)[int(minute // 10) % 3])
        for node, gpu, starts_minute, ends_minute, cause in STRAGGLERS:
            if starts_minute <= minute < ends_minute:
                for name, value in {"load": 0.45, "reported_load": 0.45, **cause}.items():
                    signal(f"{name}{gpu}", node, value)
        signal("nvlink_errors_per_second2", 5, 3 * (minute >= -30))
        signal("infiniband_errors_per_second", 6, 0.5 * (minute >= -25))
        if minute >= -15:
            raise_xid(4, 3, 79)
            signal("reported_load3", 4, np.nan)
        if minute >= -10:
            raise_xid(5, 1, 48)
            signal("double_bit_errors1", 5, 2)
        signal("preflight", 11, minute >= _FIRST_INCIDENT_MINUTE)
        signal("remap_failure0", 12, minute >= -60)
        signal("cordoned", 12, minute >= -55)

    def _disturb_control_plane(self, state: ClusterState, minute: float) -> None:
        state.signals["online"][self._joining] = minute >= -20
        state.signals["preflight"][self._joining] = -20 <= minute < -15
        state.signals["created_seconds"][self._joining] = (self._incidents_ms - 20 * MINUTE_MS) // 1000
        state.signals["overload"][:] = minute >= -20
        leader = self.control_plane[0]
        state.signals["active_pods"][leader] = 400 * (minute >= -20)
        state.signals["unschedulable_pods"][leader] = state.signals["has_pod"][self.pending_pods].sum()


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


def _pod_suffix(daemon: str, node: int) -> str:
    return _digest(daemon, node)[:5]


def _pod_variables(pod: Pod) -> dict[str, str]:
    job, name, placeholder = pod.job, pod.name, pod.is_placeholder
    pod_uid, container_id = _uuid(name), _digest(name, "container")
    return {
        "namespace": job.team,
        "workload": pod.workload,
        "pod": name,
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
