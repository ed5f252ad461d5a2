"""Token buckets, and bounded tables of them."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

MAX_BUCKETS = 10_000


class Allowance(NamedTuple):
    rate: float
    burst: float

    def scaled(self, factor: float) -> "Allowance":
        return Allowance(self.rate * factor, self.burst * factor)


class TokenBucket:
    """It admits while it holds anything and may go into debt, so no price is too high for a full one."""

    __slots__ = ("_at", "_tokens", "allowance")

    def __init__(self, allowance: Allowance, now: float) -> None:
        self.allowance = allowance
        self._tokens = allowance.burst
        self._at = now

    def tokens(self, now: float) -> float:
        rate, burst = self.allowance
        self._tokens = min(self._tokens + (now - self._at) * rate, burst)
        self._at = now
        return self._tokens

    def spend(self, tokens: float, now: float) -> None:
        """A negative amount is a refund."""
        self._tokens = self.tokens(now) - tokens

    def seconds_until_open(self, now: float) -> float:
        return max(-self.tokens(now), 0) / self.allowance.rate


class BucketTable:
    """When it is full, it forgets the bucket that was used longest ago."""

    def __init__(self) -> None:
        self._buckets: OrderedDict[Hashable, TokenBucket] = OrderedDict()

    def __len__(self) -> int:
        return len(self._buckets)

    def bucket(self, key: Hashable, allowance: Allowance, now: float) -> TokenBucket:
        bucket = self._buckets.get(key)
        # A changed limit starts afresh, so that raising one helps at once.
        if bucket is None or bucket.allowance != allowance:
            bucket = self._buckets[key] = TokenBucket(allowance, now)
        self._buckets.move_to_end(key)
        if len(self._buckets) > MAX_BUCKETS:
            self._buckets.popitem(last=False)
        return bucket
