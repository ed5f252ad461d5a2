"""Schedules rule groups, and keeps their state across reloads and restarts.

One thread hands groups to a few workers. A reload waits until no group runs, and then replaces them all.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry

from promlake.common import units
from promlake.common.durable import read_document, write_document
from promlake.common.errors import DamagedFileError, PromlakeError
from promlake.common.units import MIN_TIME_MS, MINUTE_MS, SECOND_MS, milliseconds
from promlake.query.api.reads import Reads

from .agenda import Agenda
from .announcer import Announcer
from .evaluator import Evaluator
from .files import AlertSpec, GroupSpec
from .group import Group, link_groups
from .inputs import link_families, link_rules
from .metrics import GroupMetrics, SenderReport
from .notifier import Notifier
from .output import Destination
from .runner import GroupRunner
from .settings import RuleSettings
from .state import Identity, RuleState, hand_over
from .timeline import Timeline
from .watch import Downtime, Watches

WORKERS = 4
# Whatever a crash loses of the state is computed again from the samples.
SAVE_EVERY_MS = 5 * SECOND_MS
STATE_VERSION = 1
# The clock may be set, and state and reports fall due.
_LONGEST_SLEEP_MS = SECOND_MS
# A report on lagging senders takes longer the more of them there are.
_PAUSE_PER_REPORT, _LONGEST_REPORT_PAUSE_MS = 200, 15 * SECOND_MS

log = logging.getLogger(__name__)


class RuleManager:
    """`groups` come from `load_rules`."""

    def __init__(
        self,
        store: Destination,
        reads: Reads,
        settings: RuleSettings,
        groups: Sequence[GroupSpec],
        registry: CollectorRegistry | None = None,
        *,
        listen_url: str = "",
        clock: Callable[[], int] = units.now_ms,
    ) -> None:
        self.destination = store
        self._reads = reads
        self._listen_url = listen_url
        self._clock = clock
        self._started_ms = clock()
        self._state_file = store.directory / "state" / "rules.json"
        self._metrics = GroupMetrics(registry)
        self._senders = SenderReport(registry)
        self._downtime = Downtime(self._started_ms, self._started_ms)
        self._watches = Watches([], self._downtime, None)
        self._stopping = threading.Event()
        self._wake = threading.Event()
        self._changed = threading.Condition()  # Guards `groups`, the agenda and the next four.
        self._running: set[Group] = set()
        self._reloads = 0
        self._sleeps_until_ms = 0
        self._saved_rules: list[dict[str, Any]] | None = None  # Until a group has had a turn.
        self._save_at_ms = self._report_at_ms = 0
        self._scheduler = threading.Thread(target=self._schedule, name="rules", daemon=True)
        self.groups: list[Group] = []
        restored = self._restore(settings)
        self.notifier = Notifier(settings, registry)
        self._install(settings, groups, restored)
        for group in self.groups:
            for rule in group.rules:
                rule.state.needs_recovery = rule.state.evaluated_ms is None

    def start(self) -> None:
        self._scheduler.start()

    def apply(self, settings: RuleSettings, groups: Sequence[GroupSpec]) -> None:
        """Switch to these rules and settings, once running evaluations have ended."""
        with self._changed:
            self._reloads += 1
            self._changed.wait_for(lambda: not self._running)
            self._reloads -= 1
            old_groups = self.groups
            self.notifier.reconfigure(settings)
            self._install(settings, groups, [rule.state for group in old_groups for rule in group.rules])
            self._retire_removed(old_groups)
            self._save_at_ms = 0
        self._wake.set()

    def close(self) -> None:
        self._stopping.set()
        self._wake.set()
        if self._scheduler.is_alive():
            self._scheduler.join()
        self._save()
        self.notifier.close()

    def run_due(self) -> None:
        """Do all that is due, on this thread: instead of `start`, with a clock of one's own."""
        while claimed := self._claim():
            for group, is_due in claimed:
                self._run(group, is_due, self._clock())
        self._report()

    def _install(self, settings: RuleSettings, specs: Sequence[GroupSpec], old: Sequence[RuleState]) -> None:
        external_url = settings.external_url or self._listen_url
        evaluator = Evaluator(self._reads, settings, external_url, self._stopping)
        self._timeline = Timeline(self.destination, evaluator, self._clock)
        self._announcer = Announcer(self.notifier, settings, external_url)
        states = iter(hand_over(old, [Identity.of(spec, rule) for spec in specs for rule in spec.rules]))
        groups = [Group(spec, [next(states) for _ in spec.rules], self._clock()) for spec in specs]
        rules = [rule for group in groups for rule in group.rules]
        watched = link_rules(rules, self._watches.of if settings.rule_max_hold else None)
        self._watches = Watches(watched, self._downtime, self._watches)
        link_families(rules)
        link_groups(groups)
        self._runner = GroupRunner(
            self._timeline,
            evaluator,
            self._announcer,
            self._metrics,
            self._clock,
            self._started_ms,
            self._watches,
        )
        for rule in rules:
            for interval in rule.state.open:
                interval.scans = None
        self._metrics.show_only({group.metric_label: partial(self._lag_seconds, group) for group in groups})
        self.groups, self._saved_rules = groups, None
        self._agenda = Agenda(groups, self._announcer.resend_ms)
        if specs or settings.rules:
            log.info("Running %d rules in %d groups", len(rules), len(specs))
        if not settings.alertmanager_url and any(isinstance(rule.spec, AlertSpec) for rule in rules):
            log.warning("There are alerting rules but no alertmanager_url, so nobody will be told of alerts")

    def _lag_seconds(self, group: Group) -> float:
        return max(self._clock() - group.next_ms, 0) / SECOND_MS

    def _retire_removed(self, old_groups: Sequence[Group]) -> None:
        kept = {rule.state for group in self.groups for rule in group.rules}
        now_ms = self._clock()
        for group in old_groups:
            # Just before its next evaluation at the latest, where a rule that replaces it may write.
            end_ms = min(now_ms + 1, group.next_ms - 1) - group.spec.query_offset_ms
            for rule in group.rules:
                if rule.state not in kept:
                    self._announcer.withdraw(rule.spec, rule.state, now_ms)
                    try:
                        self._timeline.end(rule, end_ms)
                    except PromlakeError as error:
                        log.warning("Cannot end the series of the removed rule %r: %s", rule.spec.name, error)

    def _schedule(self) -> None:
        with ThreadPoolExecutor(WORKERS, "rules") as workers:
            while not self._stopping.is_set():
                self._wake.clear()
                self._sleeps_until_ms = self._clock() + _LONGEST_SLEEP_MS
                try:
                    for group, is_due in self._claim():
                        workers.submit(self._run, group, is_due, self._clock())
                    if self._clock() >= self._save_at_ms:
                        self._save()
                    self._report()
                except Exception:
                    log.exception("The scheduler of rules failed, and will try again")
                self._wake.wait(min(self._sleeps_until_ms - self._clock(), _LONGEST_SLEEP_MS) / SECOND_MS)

    def _report(self) -> None:
        if (now_ms := self._clock()) >= self._report_at_ms:
            watches = self._watches.all
            late = (each for watch in watches if watch.earliest_due_ms <= now_ms for each in watch.members)
            self._senders.update(
                [each.overdue for each in late], sum(each.live_count for each in watches), now_ms
            )
            pause_ms = (self._clock() - now_ms) * _PAUSE_PER_REPORT
            self._report_at_ms = now_ms + min(max(pause_ms, SECOND_MS), _LONGEST_REPORT_PAUSE_MS)

    def _claim(self) -> list[tuple[Group, bool]]:
        """The groups whose turn it is, each with whether its next evaluation is due. Those come first."""
        now_ms = self._clock()
        claimed = []
        with self._changed:
            agenda = self._agenda
            for group in () if self._reloads else agenda.waiting(now_ms):
                # Other work never queues up, where it would stand before evaluations that fall due.
                has_worker = len(self._running) < WORKERS
                if group.next_ms > now_ms and not has_worker:
                    break
                if now_ms - group.next_ms > self._runner.max_backlog_ms:
                    missed = (now_ms - group.next_ms) // group.spec.interval_ms
                    group.next_ms += missed * group.spec.interval_ms
                    self._metrics.missed.labels(group.metric_label).inc(missed)
                    agenda.add(group)
                is_due = group.next_ms <= now_ms and not group.is_ahead_of_a_source()
                if is_due or (has_worker and agenda.other_work_ms(group) <= now_ms):
                    claimed.append((group, is_due))
                    self._running.add(group)
                    agenda.remove(group)
            self._sleeps_until_ms = min(agenda.next_turn_ms(now_ms), now_ms + _LONGEST_SLEEP_MS)
        return claimed

    def _run(self, group: Group, is_due: bool, claimed_at_ms: int) -> None:
        try:
            if self._runner.take_turn(group, is_due, claimed_at_ms):
                self._save_at_ms = 0
        except Exception:
            if not self._stopping.is_set():  # Otherwise the next start runs this interval again.
                log.exception("Group %r failed", group.spec.name)
                self._stopping.wait(1)
        finally:
            with self._changed:
                self._running.discard(group)
                self._agenda.add(group)
                self._changed.notify_all()
                self._saved_rules = None
                needed_ms = min(self._agenda.next_turn_ms(MIN_TIME_MS), self._save_at_ms)
                # With no worker free, the next turn to end wakes it.
                if needed_ms < self._sleeps_until_ms and len(self._running) < WORKERS:
                    self._wake.set()

    def _save(self) -> None:
        now_ms = self._clock()
        self._save_at_ms = now_ms + SAVE_EVERY_MS
        with self._changed:
            if (rules := self._saved_rules) is None:
                rules = self._saved_rules = [
                    rule.state.saved() for group in self.groups for rule in group.rules
                ]
        if rules:
            body = {"saved_at_ms": now_ms, "rules": rules}
            try:
                write_document(self._state_file, "rules", STATE_VERSION, body)
            except OSError as error:
                log.warning("Cannot save the state of alerts: %s", error)
                self._save_at_ms = now_ms + MINUTE_MS

    def _restore(self, settings: RuleSettings) -> list[RuleState]:
        try:
            saved = read_document(self._state_file, "rules", STATE_VERSION)
        except FileNotFoundError:
            return []
        except (DamagedFileError, OSError) as error:
            log.warning("Alerts are restored from ALERTS_FOR_STATE, since %s", error)
            return []
        now_ms = self._clock()
        stopped_for_ms = now_ms - saved["saved_at_ms"]
        if not -MINUTE_MS <= stopped_for_ms <= milliseconds(settings.rule_outage_tolerance):
            log.info("The saved state of alerts is older than rule_outage_tolerance, or ahead of the clock")
            return []
        self._downtime = Downtime(min(saved["saved_at_ms"], now_ms), now_ms)
        return [RuleState.restored(rule) for rule in saved["rules"]]
