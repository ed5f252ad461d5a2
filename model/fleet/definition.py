"""The one definition of a GPU fleet, as data from which queries are written.

It needs only the labels that were sent, so it holds for imported history too, and for a fleet whose nodes
are scraped in different ways. As in PromQL, a missing label counts as empty and a pattern matches in full.

- A **GPU** is a physical card: `CLUSTER_LABEL`, its node and `CARD_LABELS`. It exists while it has a series
  of `UTILISATION`. With MIG it has a series for each slice, and each repeats the card's power, temperature
  and errors. Its utilisation is then the mean of its slices'.
- A GPU has equal **shares**, one for each slice and pod in those series, and so usually just one. A share is
  **held** by the pod that one of `HOLDER_FORMS` names, and is otherwise **free**.
- A pod's **team** is its namespace. Its **job** is its controller in `OWNERS`, or else the pod itself.
- A held share is **idle** while its utilisation is 0. A pod in `PLACEHOLDERS` keeps GPUs in reserve on
  purpose: they are held, but never idle.
- For **GPU-hours**, a sample stands for its share during one scrape interval, so a gap is neither held nor
  idle. In a row of rollups, `count` such intervals are held and `zero_count` are idle.
"""

from typing import NamedTuple

from promlake.model.matchers import Matcher, MatchOp

CLUSTER_LABEL = "cluster"
# The first that a series has names its node. The scraper adds `node`; the exporter, which sends one of the
# others, may know only its own pod's name. Names are compared in lower case, as Kubernetes has them.
NODE_LABELS = ("node", "hostname", "Hostname")
CARD_LABELS = ("gpu", "UUID")
SLICE_LABEL = "GPU_I_ID"
MODEL_LABEL = "modelName"


class Selection(NamedTuple):
    """The series of a metric that meet all the conditions."""

    metric: str
    conditions: tuple[Matcher, ...] = ()


class Utilisation(NamedTuple):
    series: Selection
    to_percent: int


WHOLE_CARD = Utilisation(Selection("DCGM_FI_DEV_GPU_UTIL", (Matcher(SLICE_LABEL, MatchOp.EQUAL, ""),)), 1)
SLICE = Utilisation(
    Selection("DCGM_FI_PROF_GR_ENGINE_ACTIVE", (Matcher(SLICE_LABEL, MatchOp.NOT_EQUAL, ""),)), 100
)
UTILISATION = (WHOLE_CARD, SLICE)
# A failed reading comes as 4294967295. The GPU is then still there and still held, but its use is unknown.
MAX_PERCENT = 100


class HolderForm(NamedTuple):
    """A series that meets all the conditions has its holder in these two labels."""

    team_label: str
    pod_label: str
    conditions: tuple[Matcher, ...]


# With `honorLabels: false`, the default, the exporter's own pod takes `namespace` and `pod`.
RENAMED = HolderForm("exported_namespace", "exported_pod", (Matcher("exported_pod", MatchOp.NOT_EQUAL, ""),))
# Otherwise it takes them only on free GPUs. Its namespace can be any, and its pod can be renamed, but the GPU
# Operator and the exporter's chart each fix its container's name.
AS_SENT = HolderForm(
    "namespace",
    "pod",
    (
        Matcher(RENAMED.pod_label, MatchOp.EQUAL, ""),
        Matcher("pod", MatchOp.NOT_REGEX, "|.*dcgm-exporter.*"),
        Matcher("container", MatchOp.NOT_REGEX, "exporter|nvidia-dcgm-exporter"),
    ),
)
HOLDER_FORMS = (RENAMED, AS_SENT)

# From kube-state-metrics, whose series name a pod as `AS_SENT` does.
PLACEHOLDERS = Selection("kube_pod_info", (Matcher("priority_class", MatchOp.REGEX, ".*placeholder.*"),))
JOB_LABEL = "owner_name"
OWNERS = Selection("kube_pod_owner", (Matcher(JOB_LABEL, MatchOp.NOT_REGEX, "|<none>"),))
# Unlike a job's workers, the replicas of a service do not wait for each other, so none is a straggler.
REPLICAS = Selection("kube_pod_owner", (Matcher("owner_kind", MatchOp.REGEX, "ReplicaSet|DaemonSet"),))

# A straggler's utilisation is under this part of its job's median, while that median is over this percentage.
STRAGGLER_RATIO = 0.7
BUSY_JOB_PERCENT = 50
STRAGGLER_MINUTES = 15

# At this temperature, a GPU with a slow clock is taken to be throttled by heat.
HOT_CELSIUS = 80
# Double-bit ECC error, NVLink error, fallen off the bus, uncontained memory error, two GSP failures, and an
# unrecovered ECC error. Applications cause 13, 31, 43 and 45.
FATAL_XIDS = (48, 74, 79, 95, 119, 120, 140)
# Counters of each GPU, and of each port of a node.
NVLINK_ERRORS = tuple(
    f"DCGM_FI_DEV_NVLINK_{kind}_ERROR_COUNT_TOTAL" for kind in ("CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY")
)
INFINIBAND_ERRORS = tuple(
    f"node_infiniband_{kind}_total"
    for kind in ("port_errors_received", "symbol_error", "link_error_recovery", "link_downed")
)
