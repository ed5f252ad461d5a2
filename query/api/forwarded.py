"""A query node's call to a writer."""

from collections.abc import Callable, Iterable

from promlake.query.guard.read import Attempt, Kind, Read
from promlake.query.meter import Meter
from promlake.storage.read.reader import Reader


class ForwardedCall(Read):
    """`work` makes the whole reply. It may be abandoned and called again."""

    may_compress = False

    def __init__(self, text: str, work: Callable[[Reader, Meter], bytes]) -> None:
        super().__init__(Kind.FORWARDED, text)
        self._work = work

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        return [self._work(attempt.reader, attempt.meter)]
