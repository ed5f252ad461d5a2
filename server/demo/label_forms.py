"""The ways in which real clusters label the same GPU. The node's variables carry the difference."""

from collections.abc import Mapping
from typing import NamedTuple


class LabelForm(NamedTuple):
    """The defaults are those of NVIDIA's GPU Operator under kube-prometheus-stack."""

    honor_labels: bool = False
    host_label: str = "Hostname"
    # The exporter takes its pod's name for the host's, and the scraper adds `node`.
    host_is_pod: bool = False
    # The exporter's own namespace, start of its pod's name, and container, if the scraper adds them.
    exporter: tuple[str, str, str] | None = ("gpu-operator", "nvidia-dcgm-exporter", "nvidia-dcgm-exporter")
    # As on Azure, where the kernel's name for a node has capitals and Kubernetes's has none.
    capital_nodename: bool = False
    sends_xid_zero: bool = False


LABEL_FORMS = {
    "stock": LabelForm(),
    "honor-labels": LabelForm(honor_labels=True),
    "hostname": LabelForm(host_label="hostname", exporter=("monitoring", "gpu-metrics", "exporter")),
    "node": LabelForm(honor_labels=True, host_is_pod=True, exporter=("research", "gpu-metrics", "exporter")),
    "azure": LabelForm(capital_nodename=True),
    "static": LabelForm(exporter=None, sends_xid_zero=True),
}

HOST_LABELS = ("Hostname", "hostname", "node")
_POD_LABELS = ("namespace", "pod", "container")
HOLDER_LABELS = (*_POD_LABELS, *(f"exported_{name}" for name in _POD_LABELS))


def host_variables(form: LabelForm, node: str, pod_suffix: str) -> dict[str, str]:
    labels = {form.host_label: node}
    if form.host_is_pod:
        labels = {form.host_label: _own_pod(form, pod_suffix)["pod"], "node": node}
    nodename = node.upper() if form.capital_nodename else node
    return {f"dcgm_{name}": labels.get(name, "") for name in HOST_LABELS} | {"nodename": nodename}


def holder_variables(form: LabelForm, part: str, pod: Mapping[str, str], pod_suffix: str) -> dict[str, str]:
    """For one `part` of each of a node's GPUs, which is free if `pod` is empty."""
    labels = _own_pod(form, pod_suffix)
    prefix = "exported_" if labels and not form.honor_labels else ""
    labels |= {prefix + name: pod[name] for name in _POD_LABELS if pod}
    return {f"{part}_{name}": labels.get(name, "") for name in HOLDER_LABELS}


def _own_pod(form: LabelForm, suffix: str) -> dict[str, str]:
    if form.exporter is None:
        return {}
    namespace, daemon, container = form.exporter
    return {"namespace": namespace, "pod": f"{daemon}-{suffix}", "container": container}
