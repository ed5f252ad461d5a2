"""Each series of a day has a bit for each hour in which it has rows."""

from promlake.common.units import HOUR_MS

# Beside the 24 hours of a day: the series' newest row was not a stale marker.
LIVE_BIT = 1 << 24
ALL_HOURS = LIVE_BIT - 1


def hour_bits(day: int, start_ms: int, end_ms: int) -> int:
    """The hours of the day that a time range touches."""
    first = max(start_ms // HOUR_MS - day * 24, 0)
    last = min(end_ms // HOUR_MS - day * 24, 23)
    return (2 << last) - (1 << first) if first <= last else 0
