"""The life of one alerting rule's alerts: pending, firing, resolved."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from promlake.common.errors import ExecutionError
from promlake.model.labels import METRIC_NAME, LabelRows

from .doubts import Doubt, Doubts, in_doubt
from .files import AlertSpec
from .output import Output
from .templates.values import AlertData

AlertKey = tuple[tuple[str, str], ...]


class Alert(NamedTuple):
    """The times are those of evaluations. The fields are saved, so new ones need a default."""

    labels: dict[str, str]
    annotations: dict[str, str]
    value: float
    active_at_ms: int
    fired_at_ms: int | None = None
    keep_firing_since_ms: int | None = None
    resolved_at_ms: int | None = None

    @property
    def key(self) -> AlertKey:
        return tuple(sorted(self.labels.items()))

    @property
    def state(self) -> str:
        return "pending" if self.fired_at_ms is None else "firing"


Alerts = Mapping[AlertKey, Alert]
NO_ALERTS: Alerts = MappingProxyType({})


class Findings(NamedTuple):
    """What one evaluation showed. An alert in doubt that is neither found nor cleared stays as it was."""

    found: Alerts
    # Found only on the strength of overdue series, which cannot show that they have lasted.
    unproven: Collection[AlertKey] = ()
    # In doubt, but false whatever the overdue series do.
    cleared: Collection[AlertKey] = ()
    # Whether some alert would change if the overdue series were given up.
    is_waiting: bool = False


def keys_in_doubt(alerts: Alerts, doubts: Collection[Doubt]) -> set[AlertKey]:
    if not alerts or not doubts:
        return set()
    labels = LabelRows.from_dicts(alert.labels for alert in alerts.values())
    return set(itertools.compress(alerts, in_doubt(labels, doubts)))


def alerts_of(rule: AlertSpec, results: Iterable[AlertData], time_ms: int) -> Alerts:
    """A new pending alert for each result of the rule's query."""
    found: dict[AlertKey, Alert] = {}
    for data in results:
        own_labels = {name: template.expand(data) for name, template in rule.label_templates.items()}
        labels = {**data.labels, **own_labels, "alertname": rule.name, METRIC_NAME: ""}
        annotations = {name: template.expand(data) for name, template in rule.annotation_templates.items()}
        alert = Alert(_without_empty(labels), annotations, data.value, time_ms)
        if found.setdefault(alert.key, alert) is not alert:
            raise ExecutionError("vector contains metrics with the same labelset after applying alert labels")
    return found


def advance(
    rule: AlertSpec, before: Alerts, findings: Findings, doubts: Doubts, time_ms: int
) -> tuple[Alerts, Alerts]:
    """The alerts that are pending or firing after this evaluation, and those that it resolves."""
    found = findings.found
    unfound = {key: old for key, old in before.items() if key not in found and key not in findings.cleared}
    kept = keys_in_doubt(unfound, doubts)
    active, resolved = dict(found), {}
    for key, old in before.items():
        if key in found:
            new = found[key]
            active[key] = old._replace(
                annotations=new.annotations, value=new.value, keep_firing_since_ms=None
            )
        elif key in kept:
            active[key] = old
        elif old.fired_at_ms is not None:
            since_ms = time_ms if old.keep_firing_since_ms is None else old.keep_firing_since_ms
            if time_ms - since_ms < rule.keep_firing_for_ms:
                active[key] = old._replace(keep_firing_since_ms=since_ms)
            else:
                resolved[key] = old._replace(resolved_at_ms=time_ms)
    for key, alert in active.items():
        if key in kept or (rule.for_ms and key in findings.unproven):
            continue
        has_lasted = time_ms - alert.active_at_ms >= rule.for_ms
        if has_lasted and alert.fired_at_ms is None:
            active[key] = alert._replace(fired_at_ms=time_ms)
        elif not has_lasted and alert.fired_at_ms is not None:  # A reload has lengthened `for`.
            active[key] = alert._replace(fired_at_ms=None, keep_firing_since_ms=None)
            resolved[key] = alert._replace(resolved_at_ms=time_ms)
    return active, resolved


def alert_series(active: Alerts) -> Output:
    """The values of `ALERTS` and `ALERTS_FOR_STATE`."""
    if not (alerts := active.values()):
        return Output.empty()
    return Output.of_floats(
        [{**alert.labels, METRIC_NAME: "ALERTS", "alertstate": alert.state} for alert in alerts]
        + [{**alert.labels, METRIC_NAME: "ALERTS_FOR_STATE"} for alert in alerts],
        [1.0] * len(alerts) + [alert.active_at_ms // 1000 for alert in alerts],
    )


def _without_empty(labels: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(labels.items()) if value}
