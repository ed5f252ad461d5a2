"""What each client, and all of them together, may spend. Used only on the event loop."""

import ipaddress
import math
import time
from collections import OrderedDict
from collections.abc import Hashable
from enum import StrEnum
from typing import NamedTuple

from promlake.common.errors import RateLimitedError

from .prices import Price
from .requester import ClientKey, Requester
from .settings import ClientLimits, GuardSettings

MAX_BUCKETS = 10_000


class Allowance(NamedTuple):
    rate: float
    burst: float

    def scaled(self, factor: float) -> "Allowance":
        return Allowance(self.rate * factor, self.burst * factor)


class TokenBuckets:
    """Each may go into debt, so no price is too high for a full one. The longest unused are forgotten."""

    def __init__(self) -> None:
        self._levels: OrderedDict[Hashable, tuple[Allowance, float, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._levels)

    def spend(self, key: Hashable, allowance: Allowance, tokens: float, now: float) -> float:
        """Returns what is left. Spending 0 only looks, and a negative amount is a refund."""
        earlier, held, then = self._levels.pop(key, (None, 0, now))
        # A changed allowance starts afresh, so that raising one helps at once.
        if earlier != allowance:
            held = allowance.burst
        left = min(held + (now - then) * allowance.rate, allowance.burst) - tokens
        self._levels[key] = (allowance, left, now)
        if len(self._levels) > MAX_BUCKETS:
            self._levels.popitem(last=False)
        return left


class Budget(StrEnum):
    """Each is also the first word of its two settings."""

    LOOKUP = "lookup"
    QUERY = "query"
    ALERT = "alert"


class Budgets:
    def __init__(self) -> None:
        self.buckets = TokenBuckets()

    def refusal(
        self, client: Requester, budget: Budget, price: Price, settings: GuardSettings
    ) -> RateLimitedError | None:
        for owner, allowance in _allowances(client, budget, price, settings).items():
            left = self.buckets.spend((owner, budget, price.is_wide), allowance, 0, time.monotonic())
            if left < 0:
                return _refusal(client if owner else None, budget, price, allowance, -left / allowance.rate)
        return None

    def spend(self, client: Requester, budget: Budget, price: Price, settings: GuardSettings) -> None:
        for owner, allowance in _allowances(client, budget, price, settings).items():
            self.buckets.spend((owner, budget, price.is_wide), allowance, price.seconds, time.monotonic())


def _allowances(
    client: Requester, budget: Budget, price: Price, settings: GuardSettings
) -> dict[ClientKey | None, Allowance]:
    """The client's own, then the global one."""
    rate, burst = f"{budget}_rate", f"{budget}_burst"
    default = own = Allowance(getattr(settings, rate), getattr(settings, burst))
    if limits := next((limits for limits in settings.client_limits if _applies(limits, client)), None):
        if limits.unlimited:
            return {}
        own = Allowance(getattr(limits, rate) or default.rate, getattr(limits, burst) or default.burst)
    share = settings.wide_read_share if price.is_wide else 1.0
    return {client.key: own.scaled(share), None: default.scaled(settings.global_budget_factor * share)}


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
    client: Requester | None, budget: Budget, price: Price, allowance: Allowance, wait_seconds: float
) -> RateLimitedError:
    who = f"This client ({client.name}) has spent its" if client else "All clients together have spent their"
    settings = [f"{budget}_rate", f"{budget}_burst"]
    settings += ["wide_read_share"] * price.is_wide + ["global_budget_factor"] * (client is None)
    remedy = "name a metric or a label value in every selector" if price.is_wide else "ask for less"
    return RateLimitedError(
        f"{who} {'wide ' * price.is_wide}{budget} budget: {allowance.burst:g} seconds of work at once "
        f"and {allowance.rate:g} more each second ({', '.join(settings)}). "
        f"Try again in {math.ceil(wait_seconds)} s, or {remedy}.",
        wait_seconds,
    )
