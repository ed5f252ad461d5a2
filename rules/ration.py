"""Bounds how often intervals run again while they still await some series.

An interval runs on time, when its own series have all come, and when nothing is missing at all. It also runs
whenever it decides if an alert fires, and twice because most of what it awaited has come. Any other run is
paid from what the rule has earned by running on time.
"""

from promlake.common.units import SECOND_MS

from .alerts import keys_in_doubt
from .doubts import ONLY_ELSEWHERE, Doubts, any_unreadable, awaited_count, subjects_of
from .files import AlertSpec
from .inputs import Rule
from .state import Interval, RuleState

_FREE_RUNS = 2
_EARNED_PER_INTERVAL = 0.5
# Enough for all the intervals that a node has missed, when it comes back while others stay away.
_MOST_SPARE_RUNS = 128
# A sender that has begun to deliver a scrape mostly delivers the rest within this time.
_GATHER_MS = 15 * SECOND_MS


def earn_runs(state: RuleState) -> None:
    state.spare_runs = min(state.spare_runs + _EARNED_PER_INTERVAL, _MOST_SPARE_RUNS)


class Ration:
    """For one pass over a rule's open intervals. Those that have been outdated for longest come first."""

    def __init__(self, rule: Rule, now_ms: int) -> None:
        state = self._state = rule.state
        self._now_ms = now_ms
        self._for_ms = rule.spec.for_ms if isinstance(rule.spec, AlertSpec) else 0
        queue = sorted(each.outdated_at_ms for each in state.open if each.outdated_at_ms is not None)
        self._served_until_ms = max(queue[: int(state.spare_runs)], default=0)

    def allows(self, interval: Interval, doubts: Doubts) -> bool:
        """Whether an outdated interval, which now has these doubts, may run."""
        old = interval.outcome
        if old is None or old.is_partial or not doubts or any_unreadable(old.doubts):
            return True
        if self._decides_an_alert(interval, old.doubts, doubts):
            return True
        if subjects_of(doubts) == subjects_of(old.doubts):  # Every result in doubt would stay so.
            interval.outdated_at_ms = None
            return False
        if interval.outdated_at_ms is None:
            interval.outdated_at_ms = self._now_ms
        is_served = self._state.spare_runs >= 1 and interval.outdated_at_ms <= self._served_until_ms
        has_gathered = abs(self._now_ms - interval.outdated_at_ms) >= _GATHER_MS
        return has_gathered and (is_served or _is_free(interval, doubts))

    def _decides_an_alert(self, interval: Interval, old_doubts: Doubts, doubts: Doubts) -> bool:
        """Whether the samples that have come could prove, or disprove, that an alert has lasted."""
        active, latest_ms = self._state.active, self._state.evaluated_ms or 0
        due = {
            key: alert
            for key, alert in interval.active.items()
            if alert.fired_at_ms is None and key in active and latest_ms - alert.active_at_ms >= self._for_ms
        }
        if any(active[key].fired_at_ms == latest_ms for key in due):  # It is about to be sent.
            return True
        return bool(keys_in_doubt(due, old_doubts) - keys_in_doubt(due, doubts))

    def spend_on(self, interval: Interval, doubts: Doubts) -> None:
        if doubts and interval.outdated_at_ms is not None:
            if _is_free(interval, doubts):
                interval.free_runs_used += 1
            else:
                self._state.spare_runs = max(self._state.spare_runs - 1, 0)
        interval.outdated_at_ms = None


def _is_free(interval: Interval, doubts: Doubts) -> bool:
    before = awaited_count(interval.outcome.doubts) if interval.outcome else 0
    has_halved = interval.free_runs_used < _FREE_RUNS and 2 * awaited_count(doubts) <= before
    return has_halved or doubts == ONLY_ELSEWHERE
