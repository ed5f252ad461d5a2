"""The fleet's definition as PromQL that Prometheus could run too.

Results name the node, team, pod and job in labels that no exporter sends. Overwriting `node` or `pod` could
make two series alike, which is an error, and would keep a query out of the result cache.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from promlake.model.matchers import Matcher

from . import definition
from .definition import (
    AS_SENT,
    HOLDER_FORMS,
    NODE_LABELS,
    RENAMED,
    SLICE_LABEL,
    UTILISATION,
    HolderForm,
    Selection,
)

NODE, TEAM, POD, JOB = "node_name", "team", "pod_name", "job_name"
# Lists of labels, for `by` and `on`.
EACH_GPU = ", ".join([definition.CLUSTER_LABEL, NODE, *definition.CARD_LABELS])
_EACH_SLICE = f"{EACH_GPU}, {SLICE_LABEL}"
EACH_POD = f"{definition.CLUSTER_LABEL}, {TEAM}, {POD}"
EACH_JOB = f"{definition.CLUSTER_LABEL}, {TEAM}, {JOB}"

# An instant vector of dcgm-exporter's series, given the matchers to add to each of its selectors.
Reading = Callable[..., str]


def selector(selection: Selection, *matchers: str) -> str:
    chosen = [*matchers, *_texts(selection.conditions)]
    return f"{selection.metric}{{{', '.join(chosen)}}}" if chosen else selection.metric


def field(name: str, *own_matchers: str, within: str = "{}") -> Reading:
    """`name` is without `DCGM_FI_`. The selector takes the place of `{}` in `within`."""
    return lambda *matchers: within.format(selector(Selection(f"DCGM_FI_{name}"), *matchers, *own_matchers))


def presence(*matchers: str) -> str:
    """A series for every GPU or slice, whose value means nothing."""
    return _union(selector(source.series, *matchers) for source in UTILISATION)


def utilisation(*matchers: str) -> str:
    """In percent, and without failed readings."""
    return _union(_percent(source, selector(source.series, *matchers)) for source in UTILISATION)


def peak_utilisation(window: str) -> Reading:
    # A subquery, since one failed reading would be the maximum of the samples.
    return lambda *matchers: f"max_over_time({utilisation(*matchers)}[{window}:15s])"


def with_node(vector: str, label: str = NODE) -> str:
    """The list of names stays as a label, so series that differed still do, even if `label` is `node`."""
    sources = ", ".join(map(json.dumps, NODE_LABELS))
    listed = f'label_join({vector}, "node_names", ",", {sources})'
    return f'label_replace({listed}, "{label}", "$1", "node_names", ",*([^,]*).*")'


def with_pod(vector: str, form: HolderForm = AS_SENT) -> str:
    return copied(vector, **{TEAM: form.team_label, POD: form.pod_label})


def copied(vector: str, **sources: str) -> str:
    """Sets each of these labels to the value of another."""
    for label, source in sources.items():
        vector = f'label_join({vector}, "{label}", "", "{source}")'
    return vector


@dataclass(frozen=True)
class Gpus:
    """All GPUs, or those of one node or of patterns of clusters and teams, which the index then selects."""

    clusters: str = ""
    teams: str = ""
    node: str = ""

    def each(self, reading: Reading, combine: str = "max", by: str = "") -> str:
        """One series a GPU, or one for each value of the labels `by` too."""
        choices: list[list[str]] = [[]]
        if self.teams:
            # The first has no conditions, so a pattern that matches anything keeps the free GPUs.
            choices = [self._of_teams(RENAMED), [*self._of_teams(AS_SENT), *_texts(AS_SENT.conditions)]]
        series = _union(reading(*place, *choice) for place in self._places() for choice in choices)
        return f"{combine} by ({_listed(EACH_GPU, by)}) ({with_node(series)})"

    def held(self, reading: Reading, combine: str = "max", by: str = "") -> str:
        """One series for each share that is held."""
        series = _union(
            with_pod(reading(*place, *self._of_teams(form), *_texts(form.conditions)), form)
            for place in self._places()
            for form in HOLDER_FORMS
        )
        return f"{combine} by ({_listed(_EACH_SLICE, TEAM, POD, by)}) ({with_node(series)})"

    def with_holders(self, reading: Reading, by: str = "") -> str:
        """As `held`, and a series for each free share too."""
        slices = self.each(reading, by=_listed(SLICE_LABEL, by))
        return f"{self.held(reading, by=by)} or on ({_EACH_SLICE}) {slices}"

    def holdings(self) -> str:
        """1 for each share that is held."""
        return self.held(presence, "group")

    def in_gpus(self, of_shares: str) -> str:
        """Divides by the GPU's number of shares, so that a sum counts each GPU once."""
        shares = f"count by ({EACH_GPU}) ({replace(self, teams='').with_holders(presence)})"
        return f"({of_shares}) / on ({EACH_GPU}) group_left () {shares}"

    def free(self) -> str:
        """1 for each share that is free."""
        everyone = replace(self, teams="")
        slices = everyone.each(presence, "group", SLICE_LABEL)
        return f"{slices} unless on ({_EACH_SLICE}) {everyone.holdings()}"

    def idle(self, reading: Reading = utilisation) -> str:
        """1 for each of the holdings that is idle."""
        return f"(({self.held(reading)} == 0) + 1 unless on ({EACH_POD}) {self.placeholders()})"

    def placeholders(self) -> str:
        return self.pods(definition.PLACEHOLDERS)

    def pods(self, selection: Selection) -> str:
        """Series from kube-state-metrics, to be joined on `EACH_POD`."""
        return with_pod(selector(selection, *self._of_clusters(), *self._of_teams(AS_SENT)))

    def with_job(self, of_holdings: str) -> str:
        owners = copied(self.pods(definition.OWNERS), **{JOB: definition.JOB_LABEL})
        themselves = copied(f"group by ({EACH_POD}) ({self.holdings()})", **{JOB: POD})
        jobs = f"topk by ({EACH_POD}) (1, {owners}) or on ({EACH_POD}) {themselves}"
        return f"({of_holdings}) * on ({EACH_POD}) group_left ({JOB}) ({jobs})"

    def stragglers(self) -> str:
        """Each one's utilisation of the last 5 minutes, as a part of its job's. Slices are left out."""

        def lately(*matchers: str) -> str:
            # The median passes over a failed reading.
            card = definition.WHOLE_CARD
            return _percent(card, f"quantile_over_time(0.5, {selector(card.series, *matchers)}[5m])")

        gpus = self.with_job(f"{self.held(lately)} unless on ({EACH_POD}) {self.pods(definition.REPLICAS)}")
        usual = f"quantile by ({EACH_JOB}) (0.5, {gpus}) > {definition.BUSY_JOB_PERCENT}"
        return f"({gpus}) / on ({EACH_JOB}) group_left () ({usual}) < {definition.STRAGGLER_RATIO}"

    def _places(self) -> list[list[str]]:
        """Lists of matchers, of which a series meets one at most."""
        if not self.node:
            return [self._of_clusters()]
        return [
            [*self._of_clusters(), named(label, self.node), *(f'{other}=""' for other in NODE_LABELS[:rank])]
            for rank, label in enumerate(NODE_LABELS)
        ]

    def _of_clusters(self) -> list[str]:
        return [f"{definition.CLUSTER_LABEL}=~{json.dumps(self.clusters)}"] if self.clusters else []

    def _of_teams(self, form: HolderForm) -> list[str]:
        return [f"{form.team_label}=~{json.dumps(self.teams)}"] if self.teams else []


def named(label: str, node: str) -> str:
    """A matcher for this node's name in any letter case."""
    return f"{label}=~" + json.dumps(rf"(?i)\Q{node}\E")


def _percent(source: definition.Utilisation, vector: str) -> str:
    scaled = vector if source.to_percent == 1 else f"{vector} * {source.to_percent}"
    return f"{scaled} <= {definition.MAX_PERCENT}"


def _texts(conditions: Iterable[Matcher]) -> list[str]:
    return [f"{one.name}{one.op}{json.dumps(one.value)}" for one in conditions]


def _union(vectors: Iterable[str]) -> str:
    first, *others = vectors
    return f"({' or '.join([first, *others])})" if others else first


def _listed(*labels: str) -> str:
    return ", ".join(filter(None, labels))
