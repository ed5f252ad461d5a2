"""When each rule group next needs a turn. It is asked at every turn, so no Python runs for each group."""

from collections.abc import Iterator, Sequence

import numpy as np

from promlake.common.units import MAX_TIME_MS

from .group import Group


class Agenda:
    """Holds the groups that are not running. It has no lock."""

    def __init__(self, groups: Sequence[Group], resend_ms: int) -> None:
        self._groups, self._resend_ms = groups, resend_ms
        self._numbers = {group: number for number, group in enumerate(groups)}
        # Each group's next evaluation, and its next turn for that or for any other work.
        self._evaluations_ms, self._turns_ms = np.empty((2, len(groups)), np.int64)
        for group in groups:
            self.add(group)

    def add(self, group: Group) -> None:
        number = self._numbers[group]
        self._evaluations_ms[number] = group.next_ms
        self._turns_ms[number] = min(group.next_ms, self.other_work_ms(group))

    def remove(self, group: Group) -> None:
        self._turns_ms[self._numbers[group]] = MAX_TIME_MS

    def other_work_ms(self, group: Group) -> int:
        """When it must look at its open intervals, or send its alerts again."""
        return min(group.revisit_ms, group.announced_at_ms + self._resend_ms)

    def waiting(self, now_ms: int) -> Iterator[Group]:
        """Those whose time has come, by their next evaluation."""
        numbers = np.flatnonzero(self._turns_ms <= now_ms)
        return map(self._groups.__getitem__, numbers[self._evaluations_ms[numbers].argsort(kind="stable")])

    def next_turn_ms(self, after_ms: int) -> int:
        return int(self._turns_ms.min(where=self._turns_ms > after_ms, initial=MAX_TIME_MS))
