"""A rule group's place in time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from promlake.common.units import MAX_TIME_MS

from .files import GroupSpec
from .inputs import Rule
from .overdue import WatchedSelector
from .state import RuleState


class Group:
    """`next_ms` is its next evaluation, which is in the past while it catches up after a stop."""

    def __init__(self, spec: GroupSpec, states: Sequence[RuleState], now_ms: int) -> None:
        self.spec = spec
        self.metric_label = spec.name
        self.rules = [Rule(spec, rule, state) for rule, state in zip(spec.rules, states, strict=True)]
        evaluated = [time_ms for state in states if (time_ms := state.evaluated_ms) is not None]
        self.next_ms = spec.slot_at(min(evaluated)) + spec.interval_ms if evaluated else spec.slot_at(now_ms)
        self.evaluated_ms = max(evaluated, default=None)
        self.seconds = 0.0
        self.created_ms = self.announced_at_ms = now_ms
        self.inspection_error = ""
        self.behind_since_ms: int | None = None
        # When to see again whether its open intervals can be settled.
        self.revisit_ms = MAX_TIME_MS
        self.has_runs_left = False
        self.sources: list[Group] = []
        self.watched: list[WatchedSelector] = []

    def is_ahead_of_a_source(self) -> bool:
        """Missed intervals must run in the order they were due, or a rule would miss another's results."""
        return any(source.next_ms < self.next_ms for source in self.sources)


def link_groups(groups: Sequence[Group]) -> None:
    """For rules that have their inputs."""
    namesakes = Counter(group.spec.name for group in groups)
    group_of = {rule: group for group in groups for rule in group.rules}
    for group in groups:
        if namesakes[group.spec.name] > 1:  # Or one group's gauges would hide the other's.
            group.metric_label = f"{group.spec.file};{group.spec.name}"
        inputs = [each for rule in group.rules for each in rule.inputs]
        group.sources = list({group_of[source] for each in inputs for source in each.sources} - {group})
        group.watched = list(dict.fromkeys(each.watched for each in inputs if each.watched is not None))
