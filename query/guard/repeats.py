"""Makes tight loops cheap: remembers recent verdicts, and says when to hold a reply back.

Used only on the event loop.
"""

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from promlake.common.errors import OverLimitError

from .buckets import Allowance, RecentTable, TokenBucket
from .client import Client
from .prices import Price

_REMEMBERED_SECONDS = 5.0
_CAPACITY = 4096
# No person or dashboard reaches these, so a lone refusal is always immediate.
_PROMPT_REFUSALS = Allowance(rate=10, burst=100)
_PROMPT_REPEATS = Allowance(rate=5, burst=15)
_LOG_LINES = Allowance(rate=1, burst=100)


class Repeats:
    def __init__(self) -> None:
        self._verdicts: RecentTable[int, tuple[float, Price | OverLimitError]] = RecentTable(_CAPACITY)
        self._buckets: RecentTable[Hashable, TokenBucket] = RecentTable(_CAPACITY)
        self._in_flight: Counter[Hashable] = Counter()

    def forget_verdicts(self) -> None:
        """Safe from any thread."""
        self._verdicts = RecentTable(_CAPACITY)

    def remember(self, topic: int | None, verdict: Price | OverLimitError) -> None:
        if topic is not None:
            kept = verdict if isinstance(verdict, Price) else _copy(verdict)
            self._verdicts.put(topic, (time.monotonic() + _REMEMBERED_SECONDS, kept))

    def recall(self, topic: int | None) -> Price | None:
        """The price that such a read had a moment ago. Raises if it was over a cap."""
        entry = None if topic is None else self._verdicts.get(topic)
        if entry is None or entry[0] < time.monotonic():
            return None
        if isinstance(entry[1], OverLimitError):
            raise _copy(entry[1])
        return entry[1]

    def is_refused_often(self, client: Client) -> bool:
        # Not by the client's key: a loop could vary its headers.
        return not self._take(client.identity or client.address, _PROMPT_REFUSALS)

    def may_log(self) -> bool:
        return self._take(None, _LOG_LINES)

    @contextmanager
    def asking(self, client: Client, topic: int | None) -> Iterator[bool]:
        """Whether several loops of one client are sending this same read. A single loop never counts."""
        key = (client.key, topic)
        is_crowd = not self._take(key, _PROMPT_REPEATS) and key in self._in_flight
        self._in_flight[key] += 1
        try:
            yield is_crowd
        finally:
            self._in_flight[key] -= 1
            if not self._in_flight[key]:
                del self._in_flight[key]

    def _take(self, key: Hashable, allowance: Allowance) -> bool:
        now = time.monotonic()
        bucket = self._buckets.get(key) or self._buckets.put(key, TokenBucket(allowance, now))
        if bucket.tokens(now) < 1:
            return False
        bucket.spend(1, now)
        return True


def _copy(error: OverLimitError) -> OverLimitError:
    """An exception that is raised keeps its frames alive, and gains more each time."""
    return type(error)(str(error))
