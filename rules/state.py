"""What a rule remembers between evaluations, and how that passes through a reload or a restart."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.query.engine.provisional import Layer
from promlake.query.guard.read import SelectorRange

from .alerts import NO_ALERTS, Alert, AlertKey, Alerts, Findings
from .assumptions import Assumption
from .doubts import NO_DOUBTS, Doubts
from .files import AlertSpec, GroupSpec, RuleSpec
from .output import Output, SeriesSet


class Identity(NamedTuple):
    """The fields run from the most lasting to the least: the first three make it the same rule."""

    is_alert: bool
    name: str
    labels: AlertKey
    group: str
    query: str

    @classmethod
    def of(cls, group: GroupSpec, rule: RuleSpec) -> Identity:
        return cls(isinstance(rule, AlertSpec), rule.name, tuple(rule.labels.items()), group.name, rule.query)


class Outcome(NamedTuple):
    """Of one evaluation, which had these `doubts`. One that failed has neither `outputs` nor `findings`."""

    doubts: Doubts = NO_DOUBTS
    outputs: Mapping[Assumption, Output] | None = None
    findings: Findings | None = None
    error: str = ""
    is_partial: bool = False


class Provisional(NamedTuple):
    """An open interval as other rules see it. An assumption without a layer changes nothing."""

    time_ms: int
    read_ms: int
    doubts: Doubts
    layers: Mapping[Assumption, Layer]


@dataclass(slots=True, eq=False)
class Interval:
    """An evaluation that is open: some of its results, or of those before it, are not stored for good."""

    time_ms: int
    read_ms: int
    scans: Sequence[SelectorRange] | None = None
    outcome: Outcome | None = None  # None until it has run.
    # The results that these fall on are kept from the store.
    withheld: Doubts = NO_DOUBTS
    active: Alerts = field(default_factory=dict)
    outputs: Mapping[Assumption, Output] | None = None
    # Each assumption's series after it, which a failed evaluation leaves as they were.
    series: Mapping[Assumption, SeriesSet] = field(default_factory=dict)
    # The series whose values are in the store, and whether there may be more to store.
    stored: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    needs_storing: bool = False
    provisional: Provisional | None = None
    # When some of the series that it awaits were seen to have come, while it awaits others.
    outdated_at_ms: int | None = None
    free_runs_used: int = 0
    # Its results are stored, and it may share all but its times with its neighbours.
    is_shrunk: bool = False


class Settled(NamedTuple):
    """A rule after its last interval that is closed. `series` is unknown after a restart."""

    time_ms: int | None = None
    active: Alerts = NO_ALERTS
    series: SeriesSet | None = None


class Announced(NamedTuple):
    """What Alertmanager was last told of an alert. A resolution waits until `firing_until_ms`."""

    alert: Alert
    sent_at_ms: int
    firing_until_ms: int = 0
    is_delivered: bool = True


@dataclass(slots=True, eq=False)
class RuleState:
    """Only the thread that runs the rule's group changes it, or reads `open`.

    The other fields are replaced as a whole and never changed, so that any thread may read them.
    """

    identity: Identity
    settled: Settled = field(default_factory=Settled)
    open: list[Interval] = field(default_factory=list)
    provisional: Sequence[Provisional] = ()
    evaluated_ms: int | None = None
    active: Alerts = field(default_factory=dict)
    is_confirmed: bool = True  # False if the last evaluation failed before it could update the alerts.
    # Resolutions that the announcer has not seen yet.
    ended: Alerts = field(default_factory=dict)
    announced: Mapping[AlertKey, Announced] = field(default_factory=dict)
    spare_runs: float = 0  # See `Ration`.
    needs_recovery: bool = False
    health: str = "unknown"
    error: str = ""
    write_error: str = ""
    seconds: float = 0.0

    def saved(self) -> dict[str, Any]:
        settled = self.settled
        return {
            "identity": self.identity._asdict(),
            "evaluated_ms": settled.time_ms,
            "alerts": [_saved(alert) for alert in (*settled.active.values(), *self.ended.values())],
            "announced": [[_saved(alert), *rest] for alert, *rest in self.announced.values()],
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> RuleState:
        alerts = [_restored(fields) for fields in saved["alerts"]]
        if "announced" in saved:
            announced = [Announced(_restored(fields), *rest) for fields, *rest in saved["announced"]]
        else:
            announced = [
                Announced(alert, fields.get("sent_at_ms") or 0)
                for alert, fields in zip(alerts, saved["alerts"], strict=True)
                if alert.fired_at_ms is not None
            ]
        firing = {each.alert.key: each.alert for each in announced if each.alert.resolved_at_ms is None}
        active = {alert.key: alert for alert in alerts if alert.resolved_at_ms is None}
        identity = Identity(**saved["identity"] | {"labels": tuple(map(tuple, saved["identity"]["labels"]))})
        return cls(
            identity,
            # An alert that fired in an open interval must stay, even if its samples cannot be read again.
            Settled(saved["evaluated_ms"], firing | active),
            evaluated_ms=saved["evaluated_ms"],
            active=active | firing,
            ended={alert.key: alert for alert in alerts if alert.resolved_at_ms is not None},
            announced={each.alert.key: each for each in announced},
        )


def _saved(alert: Alert) -> dict[str, Any]:
    # JSON has no NaN or infinity, so a value goes as text.
    return {**alert._asdict(), "value": repr(alert.value)}


def _restored(fields: Mapping[str, Any]) -> Alert:
    known = {name: value for name, value in fields.items() if name in Alert._fields}
    return Alert(**known)._replace(value=float(fields["value"]))


def hand_over(old: Sequence[RuleState], identities: Sequence[Identity]) -> list[RuleState]:
    """A state for each identity: that of the most similar old rule, even in another group, or a new one."""
    states: dict[int, RuleState] = {}
    for compared_fields in (5, 4, 3):
        taken = set(map(id, states.values()))
        waiting: dict[tuple[Any, ...], deque[RuleState]] = defaultdict(deque)
        for state in old:
            if id(state) not in taken:
                waiting[state.identity[:compared_fields]].append(state)
        for position, identity in enumerate(identities):
            if position not in states and (similar := waiting[identity[:compared_fields]]):
                states[position] = similar.popleft()
                states[position].identity = identity
    return [states.get(position) or RuleState(identity) for position, identity in enumerate(identities)]
