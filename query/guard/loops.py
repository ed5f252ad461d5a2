"""Tells which clients are in a tight loop, so that their replies can be held back.

Used only on the event loop. No person or dashboard reaches these allowances.
"""

import re
import time
from collections.abc import Hashable

from .budgets import Allowance, TokenBuckets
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
# A metric's name, bare or quoted; an exact value; or a pattern that starts with something definite.
_PARTICULAR = re.compile(r'[\w:]\{|[{,] *"[^"]*" *[,}]|[^!]= *"[^"]|=~ *"[^.\[]')
_CATCH_ALL_SHAPE = None

FloodKeys = tuple[tuple[Hashable, ...], ...]


class Loops:
    def __init__(self) -> None:
        self._buckets = TokenBuckets()
        self._in_progress: dict[Hashable, int] = {}

    def is_refused_often(self, client: Requester) -> bool:
        # Not by the client's key: a loop could vary its headers.
        return not self._take(client.identity or client.address, _PROMPT_REFUSALS)

    def may_log(self) -> bool:
        return self._take(None, _LOG_LINES)

    def begin_lookup(self, keys: FloodKeys) -> bool:
        """Says whether this lookup is one of a flood that no budget would stop. `end_lookup` must follow.

        That is a flood of cheap lookups, or of catch-alls, whose clients may hang up before they are priced.
        """
        is_flood, now = False, time.monotonic()
        if keys[0][-1] is _CATCH_ALL_SHAPE:
            self._spend(keys[0], _FLOOD_LIMITS[0][0], _LEAST_LOOKUP_SECONDS, now)
        for key, (allowance, at_once) in zip(keys, _FLOOD_LIMITS, strict=True):
            others = self._in_progress.get(key, 0)
            self._in_progress[key] = others + 1
            is_flood = is_flood or (others >= at_once and self._buckets.spend(key, allowance, 0, now) < 0)
        return is_flood

    def end_lookup(self, keys: FloodKeys) -> None:
        for key in keys:
            if others := self._in_progress.pop(key) - 1:
                self._in_progress[key] = others

    def is_calm(self, keys: FloodKeys) -> bool:
        """Whether no flood can be starting. One shows only among lookups that wait side by side."""
        now = time.monotonic()
        return keys[0][-1] is not _CATCH_ALL_SHAPE and all(
            self._buckets.spend(key, allowance, 0, now) >= 0
            for key, (allowance, _) in zip(keys, _FLOOD_LIMITS, strict=True)
        )

    def count_cheap_lookup(self, keys: FloodKeys, seconds: float) -> None:
        """A flood of one shape counts against that alone, which spares the client's other lookups."""
        now = time.monotonic()
        for key, (allowance, _) in zip(keys, _FLOOD_LIMITS, strict=True):
            if not self._spend(key, allowance, max(seconds, _LEAST_LOOKUP_SECONDS), now):
                return

    def _spend(self, key: Hashable, allowance: Allowance, seconds: float, now: float) -> bool:
        """False if it was in debt already. Debt is bounded, so that a flood is soon forgotten."""
        tokens = self._buckets.spend(key, allowance, 0, now)
        self._buckets.spend(key, allowance, min(seconds, tokens + allowance.burst), now)
        return tokens >= 0

    def _take(self, key: Hashable, allowance: Allowance) -> bool:
        now = time.monotonic()
        if has_token := self._buckets.spend(key, allowance, 0, now) >= 1:
            self._buckets.spend(key, allowance, 1, now)
        return has_token


def flood_keys(client: Requester, read: Read) -> FloodKeys:
    """A lookup's shape is its text without the label values. All that look like catch-alls have one shape.

    They are told by their text, since even parsing each of a storm's lookups would slow the dashboards.
    A wrong guess only delays a lookup, and only during a flood from its own client.
    """
    text = read.text[:_SHAPE_CHARACTERS]
    is_catch_all = text.endswith("}") and not _PARTICULAR.search(text)
    shape = _CATCH_ALL_SHAPE if is_catch_all else _QUOTED.sub("", text)
    return (client.key, read.kind, shape), (client.key, read.kind)
