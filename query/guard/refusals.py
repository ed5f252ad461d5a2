"""Why a read was not served, in words for its client and in one word for the metrics."""

import asyncio

import pyarrow as pa

from promlake.common import work
from promlake.common.errors import (
    BadInputError,
    ExecutionError,
    OverLimitError,
    QueryCancelledError,
    QueryTimeoutError,
    RateLimitedError,
    RetryLaterError,
)
from promlake.common.regex import Regex
from promlake.common.units import HOUR_MS, format_bytes, format_duration
from promlake.model.labels import LabelTable
from promlake.query.meter import Cost
from promlake.query.promql.printer import selector_text

from .read import Read, SelectorRange
from .settings import GuardSettings

# An estimate counts whole hours of each series, so only one well over a cap proves anything.
# Between the cap and this, the read starts and the meter decides.
_ESTIMATE_TOLERANCE = 1.5

# Punctuation, in the tersest format.
_PAIR_BYTES, _LEAST_POINT_BYTES = 4, 8

_FILTER = "Name a metric, add a label filter or shorten the time range"


class BlockedError(OverLimitError):
    """The operator has blocked reads like this one."""


class SlowReaderError(QueryCancelledError):
    """The client did not take its reply; its connection should be aborted."""


_OUTCOMES: dict[type[BaseException], str] = {
    BlockedError: "blocked",
    OverLimitError: "over_limit",
    RateLimitedError: "rate_limited",
    RetryLaterError: "overloaded",
    QueryTimeoutError: "timeout",
    SlowReaderError: "slow_reader",
    QueryCancelledError: "cancelled",
    asyncio.CancelledError: "cancelled",
    BadInputError: "invalid",
    ExecutionError: "invalid",
}
SERVED = "served"
OUTCOMES = (SERVED, *dict.fromkeys(_OUTCOMES.values()), "failed")
REFUSALS = frozenset({"blocked", "over_limit", "rate_limited", "overloaded"})


def outcome_of(error: BaseException | None) -> str:
    if error is None:
        return SERVED
    return next((outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind)), "failed")


def check_blocked(read: Read, settings: GuardSettings) -> None:
    if not settings.blocked_reads:
        return
    # Printed afresh, so that other spacing, quotes or order do not evade a pattern.
    spellings = [read.text]
    for selected in read.ranges:
        work.checkpoint()
        spellings.append(selector_text(selected.selector))
    encoded = pa.array([spelling.encode(errors="replace") for spelling in spellings], pa.string())
    for entry in settings.blocked_reads:
        if Regex.anywhere(entry.pattern).matches(encoded).any():
            reason = f" The reason given: {entry.reason}" if entry.reason else ""
            raise BlockedError(
                f"This read matches the pattern `{entry.pattern}` in blocked_reads. "
                f"Change the read, or ask this server's operator.{reason}"
            )


def over_cap(cost: str, setting: str, cap: str, remedy: str = _FILTER) -> OverLimitError:
    return OverLimitError(f"This read {cost}, but {setting} is {cap}. {remedy}, or raise the setting.")


def check_scanned(
    cost: Cost, settings: GuardSettings, is_estimate: bool, tolerance: float = _ESTIMATE_TOLERANCE
) -> None:
    if cost.series > settings.max_query_series:
        raise over_cap(
            f"touches at least {cost.series:,} series", "max_query_series", f"{settings.max_query_series:,}"
        )
    if cost.samples > settings.max_query_samples * (tolerance if is_estimate else 1):
        raise over_cap(
            f"{'would scan about' if is_estimate else 'scans at least'} {cost.samples:,} samples",
            "max_query_samples",
            f"{settings.max_query_samples:,}",
            "Shorten the time range, add a label filter, give subqueries a longer step",
        )


def check_reply(series: int, points: int, settings: GuardSettings) -> None:
    if series > settings.max_reply_series:
        raise over_cap(
            f"would return {series:,} series",
            "max_reply_series",
            f"{settings.max_reply_series:,}",
            "Aggregate them, add a label filter, pass a lower `limit`",
        )
    if points > settings.max_reply_points:
        raise over_cap(
            f"would return {points:,} points",
            "max_reply_points",
            f"{settings.max_reply_points:,}",
            "Aggregate the series, lengthen the step, shorten the time range",
        )


def check_reply_bytes(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise over_cap(
            f"would return at least {format_bytes(size_bytes)}",
            "max_reply_size",
            format_bytes(max_bytes),
            "Aggregate long labels away, add a label filter, shorten the time range",
        )


def check_listing(labels: LabelTable, max_bytes: int, points: int = 0) -> None:
    """Refuse a reply of these series before it starts, if their text is too long even without escapes."""
    other_bytes = _LEAST_POINT_BYTES * points
    # Most replies are far from the limit, which shows without a look at each series.
    if other_bytes + labels.generous_text_bytes(_PAIR_BYTES) > max_bytes:
        check_reply_bytes(other_bytes + int(labels.text_bytes(_PAIR_BYTES).sum()), max_bytes)


def check_bare_selector(series: int, selected: SelectorRange, seen_ms: int, settings: GuardSettings) -> None:
    """Refuse a query that returns what it selects, before it runs. Its steps look at `seen_ms` of its range.

    The index counts whole hours, and under churn few of an hour's series are there at any one time.
    A catch-all gets no such benefit of the doubt: it is nearly always a mistake, and a costly one.
    """
    counted_ms = (selected.end_ms // HOUR_MS - selected.start_ms // HOUR_MS + 1) * HOUR_MS
    churn = (
        1 if selected.is_catch_all else counted_ms / max(min(seen_ms, selected.end_ms - selected.start_ms), 1)
    )
    if series > settings.max_reply_series * max(churn, _ESTIMATE_TOLERANCE):
        check_reply(series, 0, settings)


def expected_refusal(estimate: Cost, is_bare_selector: bool, settings: GuardSettings) -> str | None:
    """What the query would be told, at its start or on its way, if the estimate were exact."""
    try:
        check_scanned(estimate, settings, is_estimate=True, tolerance=1)
        if is_bare_selector:
            check_reply(estimate.series, estimate.points, settings)
    except OverLimitError as refusal:
        return str(refusal)
    return None


def timed_out(timeout_ms: int) -> QueryTimeoutError:
    return QueryTimeoutError(
        f"query timed out after {format_duration(timeout_ms)}. {_FILTER}, "
        "or raise the request's `timeout` and the setting query_timeout."
    )
