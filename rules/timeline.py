"""Runs a rule's intervals on time and again when late samples arrive, and stores what is settled.

The store keeps the first value for a series and time. So a result is stored only once no missing sample
can change it, and until then rules and queries read it from memory. Such an interval is open, and the
results that are kept back are provisional.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import PromlakeError
from promlake.common.units import MAX_TIME_MS, MINUTE_MS
from promlake.model.batch import WriteBatch, WriteResult
from promlake.model.labels import LabelRows

from .alerts import NO_ALERTS, Alerts, Findings, advance, alert_series, keys_in_doubt
from .assumptions import Assumption
from .doubts import (
    NO_DOUBTS,
    NOT_RUN,
    ONLY_ELSEWHERE,
    OVERDUE_ELSEWHERE,
    PARTIAL,
    UNREACHABLE,
    Doubts,
    any_unreadable,
    awaited_count,
    subjects_of,
)
from .evaluator import Evaluator
from .files import AlertSpec
from .inputs import Missing, Rule
from .output import Destination, Output, SeriesSet, every_series, joined_batches
from .ration import Ration, earn_runs
from .state import Interval, Outcome, RuleState, Settled
from .withholding import is_withheld, provisional_of

_PAUSE_PER_FAILED_WRITE = 10
# Results wait no longer than this for those of the rules after them.
_GATHER_SECONDS = 0.1

log = logging.getLogger(__name__)


class Timeline:
    """Only the thread that runs a rule's group may pass it that rule."""

    def __init__(self, store: Destination, evaluator: Evaluator, clock: Callable[[], int]) -> None:
        # Of all overdue series. Set before each turn of a group.
        self.earliest_due_ms = MAX_TIME_MS
        self._clock = clock
        self._write_error, self._write_after_ms = "", 0
        self._store = store
        self._evaluator = evaluator
        self._reads = evaluator.reads

    def run(self, rules: Iterable[Rule], time_ms: int) -> None:
        """Evaluate rules of one group in order, at a time that is later than all before."""
        unwritten: list[tuple[Rule, Interval, Output]] = []
        write_at = 0.0
        for rule in rules:
            state, started = rule.state, time.perf_counter()
            if unwritten and (rule.may_read_rules or started + state.seconds > write_at):
                self._store_together(unwritten)
                unwritten = []
            interval = Interval(time_ms, time_ms - rule.group.query_offset_ms)
            outcome = interval.outcome = self._evaluate_due(rule, interval)
            if (output := self._certain_output(rule, outcome)) is None:
                self._open(rule, interval)
            else:
                write_at = write_at if unwritten else started + _GATHER_SECONDS
                unwritten.append((rule, interval, output))
            state.seconds = time.perf_counter() - started
        if unwritten:
            self._store_together(unwritten)

    def _evaluate_due(self, rule: Rule, interval: Interval) -> Outcome:
        state = rule.state
        if state.settled.series is None:
            state.settled = state.settled._replace(series=self._series_before_restart(rule))
        if state.settled.time_ms is None:  # So that a restart comes back to this interval.
            state.settled = state.settled._replace(time_ms=interval.time_ms - rule.group.interval_ms)
        earn_runs(state)
        return self._evaluate(rule, interval, self._missing(rule, interval), len(state.open))

    def _certain_output(self, rule: Rule, outcome: Outcome) -> Output | None:
        """What to store, if no result is in doubt and there is no alert to follow."""
        state = rule.state
        if not outcome.doubts <= ONLY_ELSEWHERE or outcome.error or state.needs_recovery:
            return None
        if outcome.outputs is not None:
            return outcome.outputs[Assumption.NONE]
        if outcome.findings is None or outcome.findings.found or state.active or _last_series(state):
            return None
        return None if self._active_before(rule, len(state.open)) else Output.empty()

    def _open(self, rule: Rule, interval: Interval, stored: Output | None = None) -> None:
        state = rule.state
        state.open.append(interval)
        state.evaluated_ms = interval.time_ms
        self._derive_results(rule, len(state.open) - 1)
        if stored is None:
            self._store_settled(rule, interval)
        else:
            interval.stored, interval.needs_storing = stored.series.fingerprints[:, 0], False
            if interval.withheld == ONLY_ELSEWHERE and len(state.open) > 1:
                _shrink(interval, state.open[-2])
        self._close_settled(rule)

    def _store_together(self, results: list[tuple[Rule, Interval, Output]]) -> None:
        """With one write. If any of it fails, each rule writes again and so learns of its own failure."""
        time_ms, read_ms = results[0][1].time_ms, results[0][1].read_ms
        batches = joined_batches([output for _, _, output in results], read_ms)
        for rule, _, output in results:
            batches += output.markers_at(_last_series(rule.state), read_ms, every_series)
        written = self._write(batches)
        is_stored = written is not None and not any(each.refusals for each in written)
        for rule, interval, output in results:
            state = rule.state
            if not is_stored or state.open or interval.outcome is None or interval.outcome.doubts:
                self._open(rule, interval, output if is_stored else None)
            else:
                state.settled, state.evaluated_ms = Settled(time_ms, NO_ALERTS, output.series), time_ms
                state.health, state.error, state.is_confirmed = "ok", "", isinstance(rule.spec, AlertSpec)

    def postpone(self, rule: Rule, times_ms: range) -> None:
        """Keep a place for intervals that there is no time for now."""
        state = rule.state
        known = {interval.time_ms for interval in state.open}
        offset_ms, after_ms = rule.group.query_offset_ms, state.settled.time_ms or 0
        new = [Interval(at, at - offset_ms) for at in times_ms if at > after_ms and at not in known]
        unchanged = sum(interval.time_ms < times_ms.start for interval in state.open)
        state.open = sorted(state.open + new, key=lambda interval: interval.time_ms)
        self.derive_again(rule, unchanged)

    def own_alerts(self, rule: Rule, alerts: Alerts, time_ms: int) -> Alerts:
        """Those of them that the rule finds at this time, or might if it had all its samples."""
        interval = Interval(time_ms, time_ms - rule.group.query_offset_ms)
        outcome = self._evaluator.evaluate(
            rule, self._missing(rule, interval), time_ms, interval.read_ms, alerts
        )
        findings = outcome.findings or Findings({})
        own = (keys_in_doubt(alerts, outcome.doubts) - set(findings.cleared)) | findings.found.keys()
        return {key: alert for key, alert in alerts.items() if key in own}

    def derive_again(self, rule: Rule, first: int = 0) -> None:
        """Work out the open intervals from `first` on, after a change to what precedes them."""
        for index in range(first, len(rule.state.open)):
            self._derive_results(rule, index)
        self._publish(rule)

    def revisit(self, rule: Rule, may_run: Callable[[Interval], bool]) -> bool:
        """Run again, in order, the intervals for which samples have come. False if `may_run` left some."""
        if self._waits_only_for_others(rule):
            return True
        state, ration = rule.state, Ration(rule, self._clock())
        follows_a_change = False  # An interval's alerts and stale markers depend on the one before.
        is_done = is_in_order = True
        may_retry = may_store = True  # After one failure, the later intervals would fail too.
        for index, interval in enumerate(state.open):
            old, has_run = interval.outcome, False
            if old is None and not (is_done and may_run(interval)):
                is_done = False  # Those after it may still be settled.
            elif is_in_order and interval.withheld:
                missing = self._missing(rule, interval)
                is_retry = old is not None and old.is_partial and old.doubts - {UNREACHABLE} == missing.doubts
                if not (is_outdated := self._is_outdated(old, missing.doubts)):
                    interval.outdated_at_ms = None
                if (is_outdated and ration.allows(interval, missing.doubts)) or (is_retry and may_retry):
                    if old is None or may_run(interval):
                        ration.spend_on(interval, missing.doubts)
                        new = self._evaluate(rule, interval, missing, index)
                        may_retry &= not new.is_partial
                        # Less may be known now than was then.
                        is_worse = (
                            old is not None and any_unreadable(new.doubts) and not any_unreadable(old.doubts)
                        )
                        has_run = not is_worse and not (is_retry and UNREACHABLE in new.doubts)
                        interval.outcome = new if has_run else old
                    else:
                        is_done = is_in_order = False
                elif old is not None and old.doubts != interval.withheld and not old.is_partial:
                    # It may be withheld only because of earlier intervals.
                    follows_a_change |= interval.withheld != self._withheld(rule, index, old)
            if has_run or follows_a_change:
                follows_a_change = self._derive_results(rule, index)
            if interval.needs_storing:
                may_store = may_store and self._store_settled(rule, interval)
                self._publish(rule)
        self._close_settled(rule)
        return is_done

    def _waits_only_for_others(self, rule: Rule) -> bool:
        """Whether nothing has changed for it, as for thousands of rules while one node is silent."""
        intervals = rule.state.open
        missing = rule.missing_none_of_its_own(intervals[0].read_ms, self.earliest_due_ms)
        if missing is None or not missing.doubts:
            return False
        return all(
            each.withheld is ONLY_ELSEWHERE
            and not (each.needs_storing or each.outcome is None or each.outcome.is_partial)
            for each in intervals
        )

    def abandon(self, rule: Rule, before_ms: int) -> int:
        """Close the intervals before this time as they stand. Returns how many of them lack their results."""
        state, lost = rule.state, 0
        while state.open and state.open[0].time_ms < before_ms:
            interval = state.open.pop(0)
            is_whole = interval.outcome is not None and not interval.outcome.is_partial
            if is_whole and not any_unreadable(interval.withheld):
                interval.withheld = NO_DOUBTS
                lost += not self._store_settled(rule, interval, self._series_before(rule, 0))
            else:
                lost += 1
                interval.series = self._series_before(rule, 0)
            state.settled = Settled(interval.time_ms, interval.active, interval.series.get(Assumption.NONE))
            self._publish(rule)
        return lost

    def end(self, rule: Rule, read_ms: int) -> None:
        """For a rule that has been removed."""
        self.abandon(rule, (rule.state.evaluated_ms or 0) + 1)
        self._reads.provisional.publish(rule.state, rule.metrics, ())
        series = rule.state.settled.series
        if batches := Output.empty().markers_at(series, read_ms, every_series):
            self._store.append(batches)

    @staticmethod
    def _is_outdated(outcome: Outcome | None, doubts: Doubts) -> bool:
        """Whether to run it again, now that it has these doubts. Not while less can be read than before."""
        if outcome is None:
            return True
        is_waiting = outcome.findings is not None and outcome.findings.is_waiting
        # Some have been given up.
        if is_waiting and 0 < awaited_count(doubts) < awaited_count(outcome.doubts):
            return not any_unreadable(doubts)
        return outcome.doubts - {UNREACHABLE} != doubts and (
            any_unreadable(outcome.doubts) or not any_unreadable(doubts)
        )

    def _missing(self, rule: Rule, interval: Interval) -> Missing:
        if missing := rule.missing_none_of_its_own(interval.read_ms, self.earliest_due_ms):
            return missing
        if interval.scans is None:
            interval.scans = self._reads.scans_of(rule.spec.expr, interval.read_ms)
        return rule.missing(interval.scans, interval.time_ms, self.earliest_due_ms)

    def _evaluate(self, rule: Rule, interval: Interval, missing: Missing, index: int) -> Outcome:
        active = self._active_before(rule, index)
        return self._evaluator.evaluate(rule, missing, interval.time_ms, interval.read_ms, active)

    def _series_before_restart(self, rule: Rule) -> SeriesSet:
        """They are not saved, and some may need stale markers now."""
        settled = rule.state.settled
        if settled.time_ms is not None and not isinstance(rule.spec, AlertSpec):
            last = Interval(settled.time_ms, settled.time_ms - rule.group.query_offset_ms)
            if outputs := self._evaluate(rule, last, self._missing(rule, last), 0).outputs:
                return outputs[Assumption.NONE].series
        return alert_series(settled.active).series

    def _active_before(self, rule: Rule, index: int) -> Alerts:
        return rule.state.open[index - 1].active if index else rule.state.settled.active

    def _series_before(self, rule: Rule, index: int) -> dict[Assumption, SeriesSet]:
        if index:
            return dict(rule.state.open[index - 1].series)
        return {} if (series := rule.state.settled.series) is None else {Assumption.NONE: series}

    def _derive_results(self, rule: Rule, index: int) -> bool:
        """Work out an interval's results from its outcome. True if that matters to the next interval."""
        interval, before = rule.state.open[index], self._series_before(rule, index)
        outcome, old_series = interval.outcome, interval.series.get(Assumption.NONE)
        old = (interval.active, interval.withheld, interval.series.keys())
        if outcome is None:
            interval.withheld, interval.outputs = frozenset({NOT_RUN}), None
            interval.active = self._active_before(rule, index)
        elif isinstance(rule.spec, AlertSpec):
            interval.withheld = self._withheld(rule, index, outcome)
            self._advance_alerts(rule, rule.spec, index, outcome)
        else:
            interval.withheld = self._withheld(rule, index, outcome)
            interval.outputs = outcome.outputs
        if interval.outputs is None:
            interval.series = before
        else:
            interval.outputs = {
                assumption: _sharing_series(output, before.get(assumption, before.get(Assumption.NONE)))
                for assumption, output in interval.outputs.items()
            }
            interval.series = {assumption: output.series for assumption, output in interval.outputs.items()}
            if outcome is not None and outcome.outputs is not None:
                interval.outcome = outcome._replace(outputs=interval.outputs)
        interval.needs_storing, interval.provisional, interval.is_shrunk = True, None, False
        series = interval.series.get(Assumption.NONE)
        has_same_series = series is old_series or bool(series and old_series and series.equals(old_series))
        return not has_same_series or old != (interval.active, interval.withheld, interval.series.keys())

    def _withheld(self, rule: Rule, index: int, outcome: Outcome) -> Doubts:
        if not isinstance(rule.spec, AlertSpec):
            return outcome.doubts | {PARTIAL} if outcome.is_partial else outcome.doubts
        withheld = outcome.doubts | {PARTIAL} if rule.state.needs_recovery else outcome.doubts
        # An alert's state depends on the intervals before, so it is no more settled than they are.
        if index and (earlier := rule.state.open[index - 1]).outcome:
            doubts = self._missing(rule, earlier).doubts
            subjects = subjects_of(doubts)
            outdated = {doubt for doubt in earlier.withheld - doubts if doubt.subject not in subjects}
            # New series may have come, and any alert may then be older than it seems.
            if outdated:
                return withheld | ({NOT_RUN} if OVERDUE_ELSEWHERE in outdated else outdated)
        return withheld

    def _advance_alerts(self, rule: Rule, spec: AlertSpec, index: int, outcome: Outcome) -> None:
        state = rule.state
        interval, active = state.open[index], self._active_before(rule, index)
        interval.outputs = None
        if outcome.findings is not None:
            active, resolved = advance(spec, active, outcome.findings, outcome.doubts, interval.time_ms)
            if 0 < rule.group.limit < len(active):
                error = f"exceeded limit of {rule.group.limit} with {len(active)} alerts"
                interval.outcome, active = outcome._replace(findings=None, error=error), {}
            else:
                interval.outputs = {Assumption.NONE: alert_series(active)}
                state.ended = {**state.ended, **resolved} if resolved else state.ended
        interval.active = active

    def _store_settled(
        self, rule: Rule, interval: Interval, before: dict[Assumption, SeriesSet] | None = None
    ) -> bool:
        """Store the results that are no longer withheld. False if that must be tried again."""
        state = rule.state
        if interval.outputs is None:
            interval.needs_storing = False
            return True
        if before is None:
            before = self._series_before(rule, state.open.index(interval))

        def is_settled(labels: LabelRows) -> NDArray[np.bool_]:
            return ~is_withheld(rule, interval, labels)

        output = interval.outputs[Assumption.NONE]
        keys, is_new = output.series.fingerprints[:, 0], is_settled(output.series.labels)
        if len(interval.stored):
            is_new &= ~np.isin(keys, interval.stored)
        batches = output.values_at(interval.read_ms, is_new)
        batches += output.markers_at(before.get(Assumption.NONE), interval.read_ms, is_settled)
        if (results := self._write(batches)) is None:
            state.write_error = self._write_error
            return False
        if batches:
            state.write_error = next((each.refusals[0].message for each in results if each.refusals), "")
        interval.stored = np.concatenate([interval.stored, keys[is_new]])
        interval.needs_storing, interval.provisional = False, None
        return True

    def _write(self, batches: list[WriteBatch]) -> list[WriteResult] | None:
        """None if it failed, for the reason in `_write_error`."""
        if not batches:
            return []
        if (started_ms := self._clock()) < self._write_after_ms:
            return None
        try:
            return self._store.append(batches)
        except (PromlakeError, OSError) as error:
            # A write may wait long before it fails, and alerts must not wait so for every rule.
            pause_ms = min((self._clock() - started_ms) * _PAUSE_PER_FAILED_WRITE, MINUTE_MS)
            self._write_error, self._write_after_ms = str(error), self._clock() + pause_ms
            return None

    def _close_settled(self, rule: Rule) -> None:
        state = rule.state
        latest = next((each for each in reversed(state.open) if each.time_ms == state.evaluated_ms), None)
        if latest is not None and (outcome := latest.outcome) is not None:
            state.active = latest.active
            state.is_confirmed = outcome.findings is not None
            error = outcome.error or state.write_error
            if error and error != state.error:
                where = f"Rule {rule.spec.name!r} in group {rule.group.name!r} of {rule.group.file}"
                log.warning("%s failed: %s", where, error)
            state.health, state.error = "err" if error else "ok", error
        while state.open and not (first := state.open[0]).withheld and not first.needs_storing:
            state.settled = Settled(first.time_ms, first.active, first.series.get(Assumption.NONE))
            del state.open[0]
        if not state.open:
            state.write_error = ""
        self._publish(rule)

    def _publish(self, rule: Rule) -> None:
        state = rule.state
        if not state.open and not state.provisional:
            return
        provisional = []
        for index, interval in enumerate(state.open):
            if interval.provisional is None:
                interval.provisional = provisional_of(rule, interval, self._series_before(rule, index))
            provisional.append(interval.provisional)
        state.provisional = provisional
        layers = (each.layers.get(Assumption.NONE) for each in provisional)
        self._reads.provisional.publish(
            state, rule.metrics, [each for each in layers if each and each.batches]
        )


def _last_series(state: RuleState) -> SeriesSet | None:
    return state.open[-1].series.get(Assumption.NONE) if state.open else state.settled.series


def _shrink(interval: Interval, before: Interval) -> None:
    """For one whose results are stored. While a node is silent, every rule has one for each evaluation."""
    series = interval.series[Assumption.NONE]
    if before.is_shrunk and before.series[Assumption.NONE] is series:
        interval.outcome, interval.outputs, interval.series = before.outcome, before.outputs, before.series
        interval.active, interval.stored = before.active, before.stored
    elif interval.outcome is not None and interval.outcome.outputs is not None:
        interval.outputs = {Assumption.NONE: Output.already_stored(series)}
        interval.outcome = interval.outcome._replace(outputs=interval.outputs)
    interval.is_shrunk = True


def _sharing_series(output: Output, series: SeriesSet | None) -> Output:
    """Open intervals mostly have the same series, whose labels are then kept once."""
    return replace(output, series=series) if series is not None and series.equals(output.series) else output
