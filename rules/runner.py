"""A group's turn: see what is overdue, run its rules, settle earlier intervals, and tell Alertmanager.

The manager gives a group to one worker thread at a time, so a turn needs no lock.
"""

import functools
import logging
import time
from collections.abc import Callable

from promlake.common.errors import PromlakeError
from promlake.common.units import MAX_TIME_MS, MINUTE_MS, SECOND_MS, milliseconds
from promlake.query.meter import Meter
from promlake.storage.read.reader import Reader

from .announcer import Announcer
from .doubts import UNREACHABLE
from .evaluator import Evaluator
from .group import Group
from .inputs import Rule
from .metrics import GroupMetrics
from .recovery import Recovered, recover
from .state import Announced, Interval, Settled
from .timeline import Timeline
from .watch import Watch, Watches

# A group that is slower than its interval, and this far behind, jumps to the present.
_MOST_BEHIND_MS = 10 * SECOND_MS
# Earlier intervals run for this long at a time, so that they hold up no alert.
_REVISIT_SLICE_MS = SECOND_MS
# All groups together spend about this share of the time looking for samples that have arrived.
_POLLING_SHARE = 0.05
_POLLS_PER_INTERVAL = 12
_WATCHES_PER_READ = 64

log = logging.getLogger(__name__)


class GroupRunner:
    def __init__(
        self,
        timeline: Timeline,
        evaluator: Evaluator,
        announcer: Announcer,
        metrics: GroupMetrics,
        clock: Callable[[], int],
        started_ms: int,
        watches: Watches,
    ) -> None:
        self._watches = watches
        self._timeline, self._evaluator, self._announcer = timeline, evaluator, announcer
        self._metrics = metrics
        self._polling: set[Group] = set()
        self._clock = clock
        self._started_ms = started_ms
        self._hold_ms = milliseconds(evaluator.settings.rule_max_hold)
        self._tolerance_ms = milliseconds(evaluator.settings.rule_outage_tolerance)
        self.max_backlog_ms = self._hold_ms + self._tolerance_ms + MINUTE_MS

    def take_turn(self, group: Group, is_due: bool, claimed_at_ms: int) -> bool:
        """True if some rule now has a position that is worth saving at once."""
        is_new = any(rule.state.evaluated_ms is None for rule in group.rules)
        if is_due or self._clock() >= group.revisit_ms:
            refresh_ms = self._refresh_watches(group, is_due) if is_due or not group.has_runs_left else 0
            self._timeline.earliest_due_ms = min(
                (watch.earliest_due_ms for watch in self._watches.all), default=MAX_TIME_MS
            )
            self._recover(group)
            if is_due:
                self._evaluate(group)
            self._revisit(group, refresh_ms)
            self._shed_load(group, self._clock() - claimed_at_ms)
        self._announce(group)
        return is_new and is_due

    def _refresh_watches(self, group: Group, is_due: bool) -> int:
        """Refresh the group's watches, unless another group just has. Returns how long that took."""
        now_ms, offset_ms = self._clock(), group.spec.query_offset_ms
        read_ms = (group.next_ms if is_due else group.evaluated_ms or now_ms) - offset_ms
        is_failing = any(rule.state.open and rule.state.error for rule in group.rules)

        def is_outdated(watch: Watch) -> bool:
            may_change = is_failing or watch.is_cut_off or watch.earliest_due_ms <= read_ms
            age_ms = abs(now_ms - watch.refreshed_ms)
            return watch.horizon_ms < read_ms or age_ms >= (SECOND_MS // 2 if may_change else MINUTE_MS)

        def refresh(batch: list[Watch], reader: Reader, meter: Meter) -> None:
            for watch in filter(is_outdated, batch):
                if not watch.refresh(reader, meter, now_ms, now_ms - offset_ms // 2, self._hold_ms):
                    refresh(self._watches.split(watch), reader, meter)

        def try_refresh(batch: list[Watch]) -> bool:
            return self._inspect(group, functools.partial(refresh, batch), "(which series are overdue)")

        outdated = list(filter(is_outdated, dict.fromkeys(map(self._watches.of.__getitem__, group.watched))))
        for first in range(0, len(outdated), _WATCHES_PER_READ):
            batch = outdated[first : first + _WATCHES_PER_READ]
            if not try_refresh(batch) and len(batch) > 1:
                # One selector that is over a limit must not cost the others their watch.
                for watch in filter(is_outdated, batch):
                    try_refresh([watch])
        return self._clock() - now_ms

    def _inspect(self, group: Group, work: Callable[[Reader, Meter], None], text: str) -> bool:
        evaluator = self._evaluator
        try:
            evaluator.reads.inspect(work, text=text, rule=group.spec.name, stopping=evaluator.stopping)
        except PromlakeError as error:
            if evaluator.stopping.is_set():
                raise
            if str(error) != group.inspection_error:
                log.warning("Group %r cannot read %s: %s", group.spec.name, text.strip("()"), error)
            group.inspection_error = str(error)
            return False
        return True

    def _recover(self, group: Group) -> None:
        rules = [rule for rule in group.rules if rule.state.needs_recovery]
        if not rules:
            return
        span_ms = (self._started_ms - self._tolerance_ms, self._started_ms)
        found: dict[Rule, Recovered | None] = {}
        is_whole = False

        def read(reader: Reader, meter: Meter) -> None:
            nonlocal is_whole
            found.update((rule, recover(rule, reader, meter, span_ms, self._evaluator)) for rule in rules)
            is_whole = not (reader.warnings and reader.absent_writers(*span_ms))

        self._inspect(group, read, "(where rules left off)")
        for rule in rules:
            rule.state.needs_recovery = not is_whole and self._clock() - self._started_ms < self._tolerance_ms
            if recovered := found.get(rule):
                self._resume(group, rule, recovered)
            elif not rule.state.needs_recovery:
                self._timeline.derive_again(rule)

    def _resume(self, group: Group, rule: Rule, recovered: Recovered) -> None:
        state, active = rule.state, recovered.active
        first_ms = state.open[0].time_ms if state.open else group.next_ms
        if active and rule.has_namesake:
            active = self._timeline.own_alerts(rule, active, first_ms)
        time_ms = min(recovered.time_ms, first_ms - 1)
        state.settled = Settled(time_ms, {**state.settled.active, **active})
        # The server before has sent them, and they are due again.
        told = {key: Announced(alert, 1) for key, alert in active.items() if alert.fired_at_ms is not None}
        state.announced = {**told, **state.announced}
        self._timeline.postpone(rule, range(group.spec.slot_at(time_ms), first_ms, group.spec.interval_ms))

    def _evaluate(self, group: Group) -> None:
        name, time_ms, started = group.metric_label, group.next_ms, time.perf_counter()
        # A rule that is new has no past to catch up on.
        is_past = time_ms < group.spec.slot_at(group.created_ms)
        rules = [
            rule
            for rule in group.rules
            if (not is_past if (last_ms := rule.state.evaluated_ms) is None else last_ms < time_ms)
        ]
        self._timeline.run(rules, time_ms)
        self._metrics.evaluations.labels(name).inc(len(rules))
        self._metrics.failures.labels(name).inc(sum(1 for rule in rules if rule.state.error))
        group.evaluated_ms, group.next_ms = time_ms, time_ms + group.spec.interval_ms
        group.seconds = time.perf_counter() - started
        self._metrics.duration.labels(name).set(group.seconds)

    def _shed_load(self, group: Group, took_ms: int) -> None:
        """A group that takes longer than its interval puts some off, rather than fall ever further behind."""
        interval_ms, backlog_ms = group.spec.interval_ms, self._clock() - group.next_ms
        if took_ms > interval_ms and backlog_ms > max(_MOST_BEHIND_MS, interval_ms):
            next_ms = group.spec.slot_at(self._clock())
            for rule in group.rules:
                self._timeline.postpone(rule, range(group.next_ms, next_ms, interval_ms))
            group.next_ms = next_ms

    def _revisit(self, group: Group, refresh_ms: int) -> None:
        started_ms = self._clock()
        is_behind = group.next_ms <= started_ms
        runs = 0

        def may_run(interval: Interval) -> bool:
            nonlocal runs
            if interval.outcome is not None and UNREACHABLE not in interval.outcome.doubts:
                runs += 1
                if runs == 1:  # However slow the group is, each rule settles as many intervals as it opens.
                    return True
            return not is_behind and self._clock() - started_ms < _REVISIT_SLICE_MS

        is_done, lost = True, 0
        for rule in group.rules:
            if rule.state.open:
                runs = 0
                is_done &= self._timeline.revisit(rule, may_run)
                lost = max(lost, self._timeline.abandon(rule, started_ms - self.max_backlog_ms))
        self._metrics.missed.labels(group.metric_label).inc(lost)
        now_ms = self._clock()
        oldest_ms = min((rule.state.open[0].time_ms for rule in group.rules if rule.state.open), default=None)
        self._metrics.unsettled.labels(group.metric_label).set((now_ms - (oldest_ms or now_ms)) / SECOND_MS)
        group.has_runs_left = not (is_done or is_behind)
        if oldest_ms is None:
            self._polling.discard(group)
            group.revisit_ms = MAX_TIME_MS
        elif not group.has_runs_left:
            self._polling.add(group)
            spent_ms = (refresh_ms + now_ms - started_ms) * len(self._polling)
            poll_ms = max(SECOND_MS, group.spec.interval_ms // _POLLS_PER_INTERVAL)
            group.revisit_ms = now_ms + max(min(poll_ms, MINUTE_MS), int(spent_ms / _POLLING_SHARE))
        else:
            group.revisit_ms = now_ms

    def _announce(self, group: Group) -> None:
        now_ms = group.announced_at_ms = self._clock()
        if group.next_ms > self._started_ms:
            group.behind_since_ms = None
        elif group.behind_since_ms is None:
            group.behind_since_ms = now_ms
        # A group that is slow to catch up must still be heard.
        is_current = group.behind_since_ms is None or now_ms - group.behind_since_ms > MINUTE_MS
        for rule in group.rules:
            self._announcer.announce(group.spec, rule.spec, rule.state, now_ms, is_current=is_current)
