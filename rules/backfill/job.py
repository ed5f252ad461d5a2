"""On the command line: takes recording rules through the past, in the order in which they need each other."""

import heapq
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import orjson

from promlake.common.errors import BadInputError, ExecutionError, RetryLaterError
from promlake.common.units import format_time
from promlake.common.yaml_source import suggestion
from promlake.query.client.http_api import HttpApi
from promlake.query.promql.binding import depends_on_range
from promlake.rules.files import AlertSpec, GroupSpec
from promlake.rules.inputs import Rule, unscheduled_rules

_FIRST_STEPS, _MOST_STEPS = 60, 1440
_VALUES_PER_REQUEST = 500_000
_MOST_RETRIES = 30


@dataclass(eq=False)
class RuleBackfill:
    """One rule's progress. `times_ms` are its samples' times, of which the first `done` are dealt with."""

    rule: Rule
    times_ms: range
    done: int = 0
    samples: int = 0
    markers: int = 0
    already_stored: int = 0
    failed_intervals: int = 0
    first_failure: str = ""
    _previous: str = ""
    _steps: int = _FIRST_STEPS

    def advance(self, api: HttpApi, most_steps: int) -> None:
        """By as many intervals as the server will take. One that fails is skipped, as it would have been."""
        retries = 0
        while True:
            times_ms = self.times_ms[self.done : self.done + min(self._steps, most_steps)]
            try:
                return self._fill(api, times_ms)
            except RetryLaterError as error:
                if (retries := retries + 1) > _MOST_RETRIES:
                    raise
                time.sleep(error.retry_after_seconds)
            except ExecutionError as error:
                if len(times_ms) == 1:
                    self._fail(times_ms, str(error))
                    self.done += 1
                    return
            self._steps = max(len(times_ms) // 2, 1)

    def _fill(self, api: HttpApi, times_ms: range) -> None:
        spec = self.rule.spec
        times = {"start": times_ms[0] / 1000, "end": times_ms[-1] / 1000, "step": f"{times_ms.step}ms"}
        form = {"record": spec.name, "query": spec.query, "labels": orjson.dumps(spec.labels).decode()}
        reply = api.data(
            "admin/backfill", form | times | {"limit": self.rule.group.limit, "previous": self._previous}
        )
        if reply["refusal"]:
            self._fail(times_ms, reply["refusal"])
        self.samples += reply["samples"]
        self.markers += reply["staleMarkers"]
        self.already_stored += reply["alreadyStored"]
        self.done, self._previous = self.done + len(times_ms), reply["last"]
        self._steps = max(min(2 * self._steps, _MOST_STEPS, _VALUES_PER_REQUEST // (reply["series"] or 1)), 1)

    def _fail(self, times_ms: range, reason: str) -> None:
        self.failed_intervals += len(times_ms)
        self.first_failure = self.first_failure or f"at {format_time(times_ms[0])}: {reason}"


class Backfill:
    """Of the recording rules with these `names`, or of all, and of the rules that they read."""

    def __init__(
        self, groups: Sequence[GroupSpec], names: Collection[str], start_ms: int, end_ms: int, now_ms: int
    ) -> None:
        rules = [rule for rule in unscheduled_rules(groups) if not isinstance(rule.spec, AlertSpec)]
        known = [rule.spec.name for rule in rules]
        if not rules:
            raise BadInputError("there is no recording rule in these files; alerts cannot be backfilled")
        if unknown := next((name for name in names if name not in known), None):
            raise BadInputError(f"there is no recording rule {unknown!r}{suggestion(unknown, known)}")
        self._needs = _needs_of(rules)
        wanted = [rule for rule in rules if not names or rule.spec.name in names]
        chosen = set(wanted).union(*(self._needs[rule] for rule in wanted))
        self.rules = [
            RuleBackfill(rule, _sample_times(rule.group, start_ms, end_ms, now_ms))
            for rule in sorted(chosen, key=lambda rule: (len(self._needs[rule] | {rule}), rule.position))
        ]

    def run(self, api: HttpApi, report: Callable[[RuleBackfill], None]) -> None:
        for each in self.rules:
            for turn, most_steps in self._turns(each):
                turn.advance(api, most_steps)
                report(turn)

    def _turns(self, first: RuleBackfill) -> Iterator[tuple[RuleBackfill, int]]:
        """Rules that need each other, or themselves, take one interval at a time, as they would have live."""
        needs = self._needs[first.rule]
        if cycle := [
            each for each in self.rules if each.rule in needs and first.rule in self._needs[each.rule]
        ]:
            due = (zip(_evaluation_times(each), repeat(each.rule.position), repeat(each)) for each in cycle)
            yield from ((each, 1) for _, _, each in heapq.merge(*due))
        while first.done < len(first.times_ms):
            yield first, 1 if depends_on_range(first.rule.spec.expr) else _MOST_STEPS


def _needs_of(rules: Sequence[Rule]) -> dict[Rule, set[Rule]]:
    """For each rule, all that must have run up to its time, and no further if they need it in turn."""
    needs: dict[Rule, set[Rule]] = {rule: set() for rule in rules}
    for rule in rules:
        for source in (source for each in rule.inputs for source in each.sources if source in needs):
            needs[rule].add(source)
            if source.group is rule.group and source.position > rule.position:
                needs[source].add(rule)  # It must see that one's result of the interval before.
    for middle in rules:
        for rule in rules:
            if middle in needs[rule]:
                needs[rule] |= needs[middle]
    return needs


def _sample_times(group: GroupSpec, start_ms: int, end_ms: int, now_ms: int) -> range:
    """The latest interval is left to the server, which may be about to run it."""
    offset_ms, interval_ms = group.query_offset_ms, group.interval_ms
    first_ms = group.slot_at(start_ms + offset_ms - 1) + interval_ms - offset_ms
    return range(first_ms, min(end_ms, now_ms - interval_ms - offset_ms) + 1, interval_ms)


def _evaluation_times(backfill: RuleBackfill) -> range:
    """Those that are still to do."""
    left, offset_ms = backfill.times_ms[backfill.done :], backfill.rule.group.query_offset_ms
    return range(left.start + offset_ms, left.stop + offset_ms, left.step)
