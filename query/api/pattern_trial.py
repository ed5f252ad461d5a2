"""Tries the patterns of a delete, since every later read and write will have to match them too."""

from collections.abc import Iterable, Sequence
from functools import partial

from promlake.common.units import DAY_MS, now_ms
from promlake.common.work import BoundedWork
from promlake.model.matchers import Selector
from promlake.query.guard.read import Attempt, Kind, Read


class PatternTrial(Read):
    """On today's series, and on those at `end_ms`. It fails if they need more than `work` allows."""

    def __init__(self, patterns: Sequence[Selector], end_ms: int, work: BoundedWork) -> None:
        super().__init__(Kind.METADATA, "delete_series")
        self._patterns, self._end_ms, self._work = patterns, end_ms, work

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        present_ms = now_ms()
        for end_ms in {min(self._end_ms, present_ms), present_ms}:
            self._work.run(partial(attempt.reader.count_series, self._patterns, end_ms - DAY_MS, end_ms))
        return ()
