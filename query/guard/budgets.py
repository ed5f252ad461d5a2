"""What each client, and all of them together, may spend. Used only on the event loop."""

import ipaddress
import math
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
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
        self._settings: GuardSettings | None = None
        # For those settings, by the place in `client_limits`, the budget and whether the read is wide.
        self._allowances: dict[tuple[int | None, Budget, bool], tuple[Allowance, ...]] = {}

    def refusal(
        self, client: Requester, budget: Budget, price: Price, settings: GuardSettings
    ) -> RateLimitedError | None:
        for owner, allowance in self._owners(client, budget, price.is_wide, settings):
            left = self.buckets.spend((owner, budget, price.is_wide), allowance, 0, time.monotonic())
            if left < 0:
                return _refusal(client if owner else None, budget, price, allowance, -left / allowance.rate)
        return None

    def spend(self, client: Requester, budget: Budget, price: Price, settings: GuardSettings) -> None:
        for owner, allowance in self._owners(client, budget, price.is_wide, settings):
            self.buckets.spend((owner, budget, price.is_wide), allowance, price.seconds, time.monotonic())

    def _owners(
        self, client: Requester, budget: Budget, is_wide: bool, settings: GuardSettings
    ) -> Iterator[tuple[ClientKey | None, Allowance]]:
        if settings is not self._settings:
            self._settings, self._allowances = settings, {}
        entries = settings.client_limits
        place = (
            next((i for i, each in enumerate(entries) if _applies(each, client)), None) if entries else None
        )
        if (key := (place, budget, is_wide)) not in self._allowances:
            self._allowances[key] = _allowances(
                None if place is None else entries[place], budget, is_wide, settings
            )
        return zip((client.key, None), self._allowances[key], strict=False)


def _allowances(
    limits: ClientLimits | None, budget: Budget, is_wide: bool, settings: GuardSettings
) -> tuple[Allowance, ...]:
    """The client's own, then the global one. An unlimited client has neither."""
    rate, burst = f"{budget}_rate", f"{budget}_burst"
    default = own = Allowance(getattr(settings, rate), getattr(settings, burst))
    if limits is not None:
        if limits.unlimited:
            return ()
        own = Allowance(getattr(limits, rate) or default.rate, getattr(limits, burst) or default.burst)
    share = settings.wide_read_share if is_wide else 1.0
    return own.scaled(share), default.scaled(settings.global_budget_factor * share)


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
