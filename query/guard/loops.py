"""Tells which clients are in a tight loop, so that their replies can be held back.

Used only on the event loop. No person or dashboard reaches these allowances.
"""

import re
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from .buckets import Allowance, BucketTable
from .read import Read
from .requester import Requester

_PROMPT_REFUSALS = Allowance(rate=10, burst=100)
_LOG_LINES = Allowance(rate=1, burst=100)

# In seconds of work, of which a cheap lookup counts for at least this much: HTTP has its cost too.
_LEAST_LOOKUP_SECONDS = 0.005
# For a client's cheap lookups of one shape, and then of one kind: what they may cost, and how many
# must be in progress for more to be a flood. A single loop never is, nor a browser's six connections.
_FLOOD_LIMITS = ((Allowance(rate=0.05, burst=0.25), 1), (Allowance(rate=0.2, burst=2), 8))
_SHAPE_CHARACTERS = 200
_QUOTED = re.compile(r'"[^"]*"?')


class Loops:
    def __init__(self) -> None:
        self._table = BucketTable()
        self._in_progress: Counter[Hashable] = Counter()

    def is_refused_often(self, client: Requester) -> bool:
        # Not by the client's key: a loop could vary its headers.
        return not self._take(client.identity or client.address, _PROMPT_REFUSALS)

    def may_log(self) -> bool:
        return self._take(None, _LOG_LINES)

    @contextmanager
    def looking_up(self, client: Requester, read: Read) -> Iterator[bool]:
        """Says whether this lookup is one of a flood of cheap ones, which no budget would stop."""
        keys, now = _flood_keys(client, read), time.monotonic()
        is_flood = any(
            self._in_progress[key] >= at_once and self._table.bucket(key, allowance, now).tokens(now) < 0
            for key, (allowance, at_once) in zip(keys, _FLOOD_LIMITS, strict=True)
        )
        self._in_progress.update(keys)
        try:
            yield is_flood
        finally:
            for key in keys:
                self._in_progress[key] -= 1
                if not self._in_progress[key]:
                    del self._in_progress[key]

    def count_cheap_lookup(self, client: Requester, read: Read, seconds: float) -> None:
        """A flood of one shape counts against that alone, which spares the client's other lookups."""
        now = time.monotonic()
        for key, (allowance, _) in zip(_flood_keys(client, read), _FLOOD_LIMITS, strict=True):
            bucket = self._table.bucket(key, allowance, now)
            tokens = bucket.tokens(now)
            # The debt is bounded, so that a flood is forgotten seconds after its end.
            bucket.spend(min(max(seconds, _LEAST_LOOKUP_SECONDS), tokens + allowance.burst), now)
            if tokens < 0:
                return

    def _take(self, key: Hashable, allowance: Allowance) -> bool:
        now = time.monotonic()
        bucket = self._table.bucket(key, allowance, now)
        if bucket.tokens(now) < 1:
            return False
        bucket.spend(1, now)
        return True


def _flood_keys(client: Requester, read: Read) -> tuple[Hashable, Hashable]:
    """A lookup's shape is its text without the label values."""
    shape = _QUOTED.sub("", read.text[:_SHAPE_CHARACTERS])
    return (client.key, read.kind, shape), (client.key, read.kind)
