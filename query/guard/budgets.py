"""What each client, and all of them together, may spend. Used only on the event loop."""

import ipaddress
import math
import time
from enum import StrEnum

from promlake.common.errors import RateLimitedError

from .buckets import Allowance, BucketTable, TokenBucket
from .prices import Price
from .read import Kind
from .requester import Requester
from .settings import ClientLimits, GuardSettings


class Budget(StrEnum):
    """Each is also the first word of its two settings."""

    LOOKUP = "lookup"
    QUERY = "query"
    ALERT = "alert"

    @classmethod
    def of(cls, client: Requester, kind: Kind) -> "Budget":
        return cls.LOOKUP if kind.is_lookup else cls.ALERT if client.is_alert else cls.QUERY


class Budgets:
    def __init__(self) -> None:
        self._table = BucketTable()

    def __len__(self) -> int:
        return len(self._table)

    def refusal(
        self, client: Requester, budget: Budget, price: Price, settings: GuardSettings
    ) -> RateLimitedError | None:
        now = time.monotonic()
        for is_global, bucket in enumerate(self._buckets(client, budget, price.is_wide, settings, now)):
            if (wait_seconds := bucket.seconds_until_open(now)) > 0:
                return _refusal(None if is_global else client, budget, price, bucket, wait_seconds)
        return None

    def spend(self, client: Requester, budget: Budget, price: Price, settings: GuardSettings) -> None:
        now = time.monotonic()
        for bucket in self._buckets(client, budget, price.is_wide, settings, now):
            bucket.spend(price.seconds, now)

    def _buckets(
        self, client: Requester, budget: Budget, is_wide: bool, settings: GuardSettings, now: float
    ) -> list[TokenBucket]:
        """The client's own bucket, then the global one."""
        default = own = Allowance(getattr(settings, f"{budget}_rate"), getattr(settings, f"{budget}_burst"))
        limits = next((limits for limits in settings.client_limits if _applies(limits, client)), None)
        if limits is not None:
            if limits.unlimited:
                return []
            own = Allowance(
                getattr(limits, f"{budget}_rate") or default.rate,
                getattr(limits, f"{budget}_burst") or default.burst,
            )
        share = settings.wide_read_share if is_wide else 1.0
        return [
            self._table.bucket((owner, budget, is_wide), allowance.scaled(share), now)
            for owner, allowance in ((client.key, own), (None, default.scaled(settings.global_budget_factor)))
        ]


def _applies(limits: ClientLimits, client: Requester) -> bool:
    return (
        limits.identity in (None, client.identity)
        and limits.user in (None, client.user)
        and limits.dashboard in (None, client.dashboard)
        and (limits.address is None or _is_within(client.address, limits.address))
    )


def _is_within(address: str, network: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed) in ipaddress.ip_network(network, strict=False)


def _refusal(
    client: Requester | None, budget: Budget, price: Price, bucket: TokenBucket, wait_seconds: float
) -> RateLimitedError:
    who = f"This client ({client.name}) has spent its" if client else "All clients together have spent their"
    settings = [f"{budget}_rate", f"{budget}_burst"]
    settings += ["wide_read_share"] * price.is_wide + ["global_budget_factor"] * (client is None)
    remedy = "name a metric or a label value in every selector" if price.is_wide else "ask for less"
    return RateLimitedError(
        f"{who} {'wide ' * price.is_wide}{budget} budget: {bucket.allowance.burst:g} seconds of work at once "
        f"and {bucket.allowance.rate:g} more each second ({', '.join(settings)}). "
        f"Try again in {math.ceil(wait_seconds)} s, or {remedy}.",
        wait_seconds,
    )
