"""What each rule reads: series that senders deliver, and the results of other rules."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from promlake.common.lazy import lazy
from promlake.model.labels import LabelTable
from promlake.model.matchers import Selector
from promlake.query.engine.provisional import Layer, may_select
from promlake.query.guard.read import SelectorRange
from promlake.query.promql.nodes import Subquery, VectorSelector, walk

from .alike import can_merge, families_of, template_of
from .assumptions import Assumption
from .doubts import NO_DOUBTS, ONLY_ELSEWHERE, OVERDUE_ELSEWHERE, Doubt, Doubts, any_unreadable
from .family import Family, Member
from .files import AlertSpec, GroupSpec, RuleSpec
from .lineage import Bound, SelectorUse, SharedLabels, bound_of, uses_of
from .metrics import LAG_METRIC
from .output import SeriesSet
from .overdue import NONE_OVERDUE, Overdue, WatchedSelector
from .state import Identity, Provisional, RuleState


class Input(NamedTuple):
    use: SelectorUse
    watched: WatchedSelector | None
    sources: Sequence[Rule]


class Missing(NamedTuple):
    """What one evaluation lacks, and what stands in for it."""

    doubts: Doubts
    overdue: Mapping[WatchedSelector, Overdue]
    provisional: Sequence[Provisional]

    def layers(self, assumption: Assumption) -> list[Layer]:
        found = (each.layers.get(assumption, each.layers.get(Assumption.NONE)) for each in self.provisional)
        return [layer for layer in found if layer is not None and layer.batches]


class Rule:
    """Of two rules that run at one time, the one with the lower `position` is first."""

    def __init__(self, group: GroupSpec, spec: RuleSpec, state: RuleState) -> None:
        self.group, self.spec, self.state = group, spec, state
        self.position = 0
        self.inputs: list[Input] = []
        self.is_read_by_rules = False
        # With its number among the members.
        self.family: tuple[Family, int] | None = None
        # The labels of its last result, and the series that they were recorded as.
        self.recorded: tuple[weakref.ref[LabelTable], SeriesSet] | None = None
        # Other alerting rules may have alerts that look the same.
        self.has_namesake = False
        is_alert = isinstance(spec, AlertSpec)
        self.metrics = ("ALERTS", "ALERTS_FOR_STATE") if is_alert else (spec.name,)
        self._shared = SharedLabels.all_but(
            [*spec.labels, *(("alertname", "alertstate") if is_alert else ())]
        )

    @lazy
    def uses(self) -> list[SelectorUse]:
        """With the labels that a series shares with what the rule makes of its result."""
        return list(uses_of(self.spec.expr, self._shared))

    @lazy
    def bound(self) -> Bound:
        """How its results compare with the true ones while some series cannot be read."""
        return self._bound(frozenset())

    def _bound(self, readers: frozenset[Rule]) -> Bound:
        def of_selector(selector: VectorSelector) -> Bound:
            sources = [
                source for each in self.inputs if each.use.selector is selector for source in each.sources
            ]
            bounds = {Bound.UNKNOWN if each in readers else each._bound(readers | {self}) for each in sources}
            if len(bounds) > 1:
                return Bound.UNKNOWN if Bound.UNKNOWN in bounds else Bound.PRESENT
            return bounds.pop() if bounds else Bound.EXACT

        bound = bound_of(self.spec.expr, of_selector)
        # What an alerting rule records holds only the alerts that it is sure of.
        return Bound.EXACT if readers and isinstance(self.spec, AlertSpec) else bound

    @lazy
    def reads_rules(self) -> bool:
        return any(each.sources for each in self.inputs)

    @lazy
    def may_read_rules(self) -> bool:
        """Also through the `query` of a template."""
        spec = self.spec
        templates = (
            [*spec.label_templates.values(), *spec.annotation_templates.values()]
            if isinstance(spec, AlertSpec)
            else []
        )
        return self.reads_rules or any(not each.is_plain and "query" in each.source for each in templates)

    @lazy
    def is_plain(self) -> bool:
        """Whether it reads only what senders deliver, and nothing later than its own time."""
        timed = [node for node in walk(self.spec.expr) if isinstance(node, VectorSelector | Subquery)]
        return not self.reads_rules and not any(
            node.at is not None or node.offset_ms < 0 or node.offset_expr or getattr(node, "edges", None)
            for node in timed
        )

    @lazy
    def _missing_nothing(self) -> Missing:
        return Missing(NO_DOUBTS, {each.watched: NONE_OVERDUE for each in self.inputs if each.watched}, ())

    @lazy
    def _has_offsets(self) -> bool:
        return any(
            getattr(node, "offset_ms", 0) or isinstance(node, Subquery) for node in walk(self.spec.expr)
        )

    def missing_none_of_its_own(self, read_ms: int, earliest_due_ms: int) -> Missing | None:
        """The usual answers of `missing`, where they are plain without working out what it reads."""
        missing = self._missing_nothing
        for watched in missing.overdue:
            if watched.overdue is not NONE_OVERDUE:
                return None
        if not self.is_plain:
            return None
        if earliest_due_ms > read_ms or not missing.overdue:
            return missing
        return None if self._has_offsets else Missing(ONLY_ELSEWHERE, missing.overdue, ())

    def missing(self, scans: Sequence[SelectorRange], time_ms: int, earliest_due_ms: int) -> Missing:
        """`earliest_due_ms` is that of all the overdue series, whichever rule reads them."""
        doubts: set[Doubt] = set()
        overdue: dict[WatchedSelector, Overdue] = {}
        provisional: dict[int, Provisional] = {}
        for (selector, shared, is_range), watched, sources in self.inputs:
            for scan in scans:
                if scan.selector is not selector.matchers:
                    continue
                found: set[Doubt | None] = set()
                is_replaced = False
                for source in sources:
                    seen = source.provisional_for(scan, (time_ms, self.position))
                    provisional |= {id(each): each for each in seen}
                    found.update(*(each.doubts for each in (seen if is_range else seen[-1:])))
                    is_replaced |= bool(seen) and not is_range and any_unreadable(seen[-1].doubts)
                if watched is not None:
                    late = overdue[watched] = watched.overdue
                    found |= {late.doubt_at(scan.end_ms), None if is_replaced else late.unreadable}
                    if earliest_due_ms <= scan.end_ms:
                        found.add(OVERDUE_ELSEWHERE)
                doubts.update(doubt.through(shared) for doubt in found if doubt is not None)
        if len(doubts) > 1:
            doubts.discard(OVERDUE_ELSEWHERE)
        return Missing(frozenset(doubts), overdue, list(provisional.values()))

    def provisional_for(self, scan: SelectorRange, reader: tuple[int, int]) -> Sequence[Provisional]:
        """Its open intervals within the scan, of those that ran before the reader's time and position."""
        known = self.state.provisional
        if not known:
            return ()
        first = bisect.bisect_left(known, scan.start_ms, key=lambda each: each.read_ms)
        end = bisect.bisect_right(known, scan.end_ms, key=lambda each: each.read_ms)
        return known[first : min(end, bisect.bisect_left(known, reader, key=self._order_of))]

    def _order_of(self, provisional: Provisional) -> tuple[int, int]:
        return provisional.time_ms, self.position


def link_rules(rules: Sequence[Rule], old_watched: Iterable[WatchedSelector] | None) -> list[WatchedSelector]:
    """Give each rule its inputs, and return the selectors to watch. Without `old_watched` there are none."""
    writers: dict[str, list[Rule]] = {}
    by_name: dict[str, list[Rule]] = {}
    for position, rule in enumerate(rules):
        rule.position = position
        by_name.setdefault(rule.spec.name, []).append(rule)
        for name in rule.metrics:
            writers.setdefault(name, []).append(rule)
    old = {each.selector: each for each in old_watched or ()}
    found: dict[Selector, WatchedSelector] = {}
    for rule in rules:
        rule.has_namesake = len(by_name[rule.spec.name]) > 1
        for use in rule.uses:
            matchers, metric = use.selector.matchers, use.selector.metric_name
            names = [metric] if metric else [name for name in writers if may_select(matchers, name)]
            own = {name for name in names if name in writers}
            sources = list(dict.fromkeys(_sources_of(use.selector, own, writers)))
            for source in sources:
                source.is_read_by_rules = True
            watched = None
            # An alert about lagging senders must not wait for them.
            if old_watched is not None and metric != LAG_METRIC:
                watched = found[matchers] = (
                    found.get(matchers) or old.get(matchers) or WatchedSelector(matchers)
                )
                watched.own_metrics = own
            rule.inputs.append(Input(use, watched, sources))
    return list(found.values())


def link_families(rules: Sequence[Rule]) -> None:
    """For rules that have their inputs."""
    # Rules with the same query and times are one member.
    members: dict[tuple[str, Hashable], list[Rule]] = {}
    for rule in rules:
        if rule.is_plain and can_merge(rule.spec.expr):
            times_ms = rule.group.slot_at(0), rule.group.interval_ms, rule.group.query_offset_ms
            members.setdefault((rule.spec.query, times_ms), []).append(rule)
    for keys in families_of({key: (template_of(same[0].spec.expr), key[1]) for key, same in members.items()}):
        family = Family([_member_for(members[key]) for key in keys])
        for number, key in enumerate(keys):
            for rule in members[key]:
                rule.family = family, number


def _member_for(rules: Sequence[Rule]) -> Member:
    watched = [each.watched for rule in rules for each in rule.inputs if each.watched is not None]
    return Member(rules[0].spec.expr, len(rules), watched)


def unscheduled_rules(groups: Sequence[GroupSpec]) -> list[Rule]:
    """New rules with their inputs, for a time that is past: they wait for no sender."""
    rules = [
        Rule(group, spec, RuleState(Identity.of(group, spec))) for group in groups for spec in group.rules
    ]
    link_rules(rules, None)
    return rules


def _sources_of(
    selector: VectorSelector, names: set[str], writers: Mapping[str, list[Rule]]
) -> Iterator[Rule]:
    alert_names = [matcher for matcher in selector.matchers if matcher.name == "alertname"]
    for name in names:
        for rule in writers[name]:
            if not isinstance(rule.spec, AlertSpec) or all(
                each.matches(rule.spec.name) for each in alert_names
            ):
                yield rule
