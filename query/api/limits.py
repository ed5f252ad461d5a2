"""Who is nearest to a limit on series. It shows stored label values, so it passes the guard."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from promlake.query.guard.read import Attempt, Kind, Read

from .envelope import Envelope


class LimitsReport(Read):
    def __init__(self, find_uses: Callable[[], Iterable[NamedTuple]]) -> None:
        super().__init__(Kind.METADATA, "status/limits")
        self._find_uses = find_uses

    def answer(self, attempt: Attempt) -> Envelope:
        return Envelope.around([use._asdict() for use in self._find_uses()])
