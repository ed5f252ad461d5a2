"""Rules and alerts in the shape of Prometheus's HTTP API."""

import hashlib
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from promlake.common.errors import BadInputError
from promlake.common.numbers import format_number
from promlake.common.units import format_time
from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.model.matchers import Selector, matching_any

from .alerts import Alert
from .files import AlertSpec, RuleSpec
from .group import Group
from .state import RuleState

_NEVER = "0001-01-01T00:00:00Z"
_HIDDEN_ERROR = "(hidden, since it may name series outside your selector)"


@dataclass(frozen=True, slots=True)
class RuleFilter:
    """An empty field lets everything through. `kind` is `alert` or `record`, and `within` a view."""

    kind: str = ""
    files: Collection[str] = ()
    groups: Collection[str] = ()
    names: Collection[str] = ()
    selectors: Sequence[Selector] = ()
    within: Sequence[Selector] = ()

    def accepts(self, group: Group, rule: RuleSpec) -> bool:
        named = ((group.spec.file, self.files), (group.spec.name, self.groups), (rule.name, self.names))
        return (
            self.kind in ("", "alert" if isinstance(rule, AlertSpec) else "record")
            and all(name in wanted for name, wanted in named if wanted)
            and any(
                all(matcher.matches(rule.labels.get(matcher.name, "")) for matcher in selector)
                for selector in self.selectors or [()]
            )
        )


class _SeenRule(NamedTuple):
    spec: RuleSpec
    state: RuleState
    alerts: list[Alert]
    error: str


def list_rules(
    groups: Sequence[Group], wanted: RuleFilter, *, with_alerts: bool, group_limit: int, first_token: str
) -> dict[str, Any]:
    """A page of the groups that have a wanted rule. A `group_limit` of 0 is no limit."""
    within = wanted.within
    seen = {group: _rules_within(group, within) for group in _in_order(groups)}
    groups = [group for group, rules in seen.items() if rules or not within]
    if first_token:
        tokens = [_token_of(group) for group in groups]
        if first_token not in tokens:
            raise BadInputError(
                f"invalid group_next_token {first_token[:100]!r}. were rule groups changed? Start without it"
            )
        groups = groups[tokens.index(first_token) :]
    listed: list[dict[str, Any]] = []
    # A rule reads everyone's series.
    untimed = {"evaluationTime": 0} if within else {}
    for group in groups:
        rules = [rule for rule in seen[group] if wanted.accepts(group, rule.spec)]
        if rules and 0 < group_limit == len(listed):
            return {"groups": listed, "groupNextToken": _token_of(group)}
        if rules:
            listed.append(
                {
                    "name": group.spec.name,
                    "file": group.spec.file,
                    "rules": [_rule(*rule, with_alerts) | untimed for rule in rules],
                    "interval": _seconds(group.spec.interval_ms),
                    "limit": group.spec.limit,
                    "evaluationTime": group.seconds,
                    "lastEvaluation": _time(group.evaluated_ms),
                }
                | untimed
            )
    return {"groups": listed}


def list_alerts(groups: Sequence[Group], within: Sequence[Selector] = ()) -> dict[str, Any]:
    states = (rule.state for group in _in_order(groups) for rule in group.rules)
    return {"alerts": [_alert(alert) for state in states for alert in _alerts_within(state, within)]}


def _rules_within(group: Group, within: Sequence[Selector]) -> list[_SeenRule]:
    """A view has the rules that have an alert in it, or whose own labels put them there."""
    seen = []
    for rule in group.rules:
        alerts, error = _alerts_within(rule.state, within), rule.state.error
        if not within or alerts or any(_claims(selector, rule.spec) for selector in within):
            seen.append(
                _SeenRule(rule.spec, rule.state, alerts, _HIDDEN_ERROR if within and error else error)
            )
    return seen


def _claims(selector: Selector, rule: RuleSpec) -> bool:
    """Only if its own labels settle every matcher. Otherwise its text may be about anyone."""
    labels = {name: value for name, value in rule.labels.items() if "{{" not in value}
    labels[METRIC_NAME] = "ALERTS" if isinstance(rule, AlertSpec) else rule.name
    return all(matcher.name in labels and matcher.matches(labels[matcher.name]) for matcher in selector)


def _alerts_within(state: RuleState, within: Sequence[Selector]) -> list[Alert]:
    """An alert goes with its series in `ALERTS`."""
    alerts = list(state.active.values())
    if not (within and alerts):
        return alerts
    series = [{**alert.labels, METRIC_NAME: "ALERTS", "alertstate": alert.state} for alert in alerts]
    return list(itertools.compress(alerts, matching_any(LabelTable.from_dicts(series), within)))


def _in_order(groups: Sequence[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: (group.spec.file, group.spec.name))


def _token_of(group: Group) -> str:
    return hashlib.sha256(f"{group.spec.file};{group.spec.name}".encode()).hexdigest()[:40]


def _rule(
    rule: RuleSpec, state: RuleState, alerts: list[Alert], error: str, with_alerts: bool
) -> dict[str, Any]:
    listed = {
        "name": rule.name,
        "query": rule.query,
        **({"labels": rule.labels} if rule.labels else {}),
        "health": state.health,
        **({"lastError": error} if error else {}),
        "evaluationTime": state.seconds,
        "lastEvaluation": _time(state.evaluated_ms),
        "type": "recording",
    }
    if not isinstance(rule, AlertSpec):
        return listed
    states = {alert.state for alert in alerts}
    when_quiet = "unknown" if state.health == "unknown" else "inactive"
    return listed | {
        "type": "alerting",
        "labels": rule.labels,
        "state": "firing" if "firing" in states else "pending" if states else when_quiet,
        "duration": _seconds(rule.for_ms),
        "keepFiringFor": _seconds(rule.keep_firing_for_ms),
        "annotations": {name: template.source for name, template in rule.annotation_templates.items()},
        "alerts": [_alert(alert) for alert in alerts] if with_alerts else None,
    }


def _alert(alert: Alert) -> dict[str, Any]:
    kept_since_ms = alert.keep_firing_since_ms
    return {
        "labels": alert.labels,
        "annotations": alert.annotations,
        "state": alert.state,
        "activeAt": _time(alert.active_at_ms),
        **({} if kept_since_ms is None else {"keepFiringSince": _time(kept_since_ms)}),
        "value": _scientific(alert.value),
    }


def _scientific(value: float) -> str:
    if not math.isfinite(value):
        return format_number(value)
    digits = Decimal(repr(value)).normalize()
    return f"{digits.scaleb(-digits.adjusted()):f}e{digits.adjusted():+03d}"


def _seconds(duration_ms: int) -> int | float:
    return duration_ms / 1000 if duration_ms % 1000 else duration_ms // 1000


def _time(time_ms: int | None) -> str:
    return _NEVER if time_ms is None else format_time(time_ms)
