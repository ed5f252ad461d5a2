"""Bounds how often intervals run again while they still await some series.

An interval runs on time, and once more when nothing is missing. In between it may run twice because most of
what it awaited has come. Any other run is paid from what the rule has earned by running on time.
"""

from promlake.common.units import SECOND_MS

from .doubts import Doubts, any_unreadable, awaited_count, subjects_of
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

    def __init__(self, state: RuleState, now_ms: int) -> None:
        self._state, self._now_ms = state, now_ms
        queue = sorted(each.outdated_at_ms for each in state.open if each.outdated_at_ms is not None)
        self._served_until_ms = max(queue[: int(state.spare_runs)], default=0)

    def allows(self, interval: Interval, doubts: Doubts) -> bool:
        """Whether an outdated interval, which now has these doubts, may run."""
        old = interval.outcome
        if old is None or old.is_partial or not doubts or any_unreadable(old.doubts):
            return True
        if subjects_of(doubts) == subjects_of(old.doubts):  # Every result in doubt would stay so.
            interval.outdated_at_ms = None
            return False
        if interval.outdated_at_ms is None:
            interval.outdated_at_ms = self._now_ms
        is_served = self._state.spare_runs >= 1 and interval.outdated_at_ms <= self._served_until_ms
        has_gathered = abs(self._now_ms - interval.outdated_at_ms) >= _GATHER_MS
        return has_gathered and (is_served or _is_free(interval, doubts))

    def spend_on(self, interval: Interval, doubts: Doubts) -> None:
        if doubts and interval.outdated_at_ms is not None:
            if _is_free(interval, doubts):
                interval.free_runs_used += 1
            else:
                self._state.spare_runs = max(self._state.spare_runs - 1, 0)
        interval.outdated_at_ms = None


def _is_free(interval: Interval, doubts: Doubts) -> bool:
    before = awaited_count(interval.outcome.doubts) if interval.outcome else 0
    return interval.free_runs_used < _FREE_RUNS and 2 * awaited_count(doubts) <= before
