"""Finds how far the stored rows reach in time."""

from promlake.common.units import DAY_MS, MIN_TIME_MS

from .scanner import VALUE_TABLES, Scanner


def newest_ts_ms(scanner: Scanner, until_ms: int) -> int:
    """Of all samples and histograms, but at most `until_ms`."""
    found = [head.max_ts_ms for table in VALUE_TABLES for head in scanner.heads(table, MIN_TIME_MS, until_ms)]
    for day in reversed(scanner.days(MIN_TIME_MS, until_ms)):
        if parts := [part for table in VALUE_TABLES for part in scanner.parts(table, day * DAY_MS, until_ms)]:
            found += (part.max_ts_ms for part in parts)
            break
    return min(max(found), until_ms) if found else MIN_TIME_MS
