"""When the disk will be full, if samples keep coming as in the last day and retention keeps removing them."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from promlake.common.units import DAY_MS, MINUTE_MS, now_ms

from .catalog_reader import CatalogReader
from .remembered_retention import FOR_EVER, RetentionRules

HORIZON_DAYS = 30
WARNING_DAYS = 7

_LEAST_OBSERVED_MS = 10 * MINUTE_MS


def days_until_full(
    catalog: CatalogReader, retention: RetentionRules, room_bytes: int, most_bytes: float
) -> float:
    """Infinity if not within the horizon, or if the data stops at `most_bytes` first."""
    present_ms = now_ms()
    sizes = {day: catalog.day_bytes(day) for day in sorted(catalog.days) if day <= present_ms // DAY_MS}
    if room_bytes <= 0:
        return 0.0
    if most_bytes - sum(sizes.values()) < room_bytes or not (daily := daily_bytes(catalog, present_ms)):
        return math.inf
    # In days, how much was or will be written up to each time. The future is a straight line.
    today, ahead = present_ms / DAY_MS, np.arange(HORIZON_DAYS * 24 + 1) / 24
    times = [edge for day in sizes for edge in (day, min(day + 1, today))] + [today + HORIZON_DAYS]
    totals = [*itertools.accumulate(step for size in sizes.values() for step in (0, size))]
    totals.append(totals[-1] + round(daily * HORIZON_DAYS))
    growth = daily * ahead
    for cutoff, share in _expiries(catalog, retention, sizes, today):
        growth -= share * (np.interp(cutoff + ahead, times, totals) - np.interp(cutoff, times, totals))
    full = np.flatnonzero(growth >= room_bytes)
    return float(ahead[full[0]]) if len(full) else math.inf


def daily_bytes(catalog: CatalogReader, present_ms: int) -> float:
    """0 if too little was written in the last day to tell."""
    days = [day for day in (present_ms // DAY_MS - 1, present_ms // DAY_MS) if day in catalog.days]
    stored = [catalog.manifest(day).all_parts() for day in days]
    parts = [part for of_day in stored for part in of_day if part.max_ts_ms >= present_ms - DAY_MS]
    span_ms = max(p.max_ts_ms for p in parts) - min(p.min_ts_ms for p in parts) if parts else 0
    if span_ms < _LEAST_OBSERVED_MS:
        return 0.0
    # Series are stored once a day, however much of it has passed.
    series_bytes = max(
        catalog.day_bytes(day) - sum(part.size_bytes for part in of_day)
        for day, of_day in zip(days, stored, strict=True)
    )
    return sum(part.size_bytes for part in parts) * DAY_MS / span_ms + max(series_bytes, 0)


def _expiries(
    catalog: CatalogReader, retention: RetentionRules, sizes: dict[int, int], today: float
) -> Iterator[tuple[float, float]]:
    """Each retention's cutoff, in days, and how much of a day goes there."""

    def share_of_rows(cutoff: float) -> float:
        """Of the next day. The rest is its rollups, and the series that those need."""
        day = next((day for day, size in sizes.items() if size and day > cutoff), None)
        return 1.0 if day is None else sum(catalog.hour_bytes([day]).values()) / sizes[day]

    rollups_kept_ms = retention.rollups_kept_ms
    for kept_ms in set(retention.all_kept_ms) - {FOR_EVER}:
        cutoff = today - kept_ms / DAY_MS
        share = _share_expiring(retention, kept_ms, sizes, math.floor(cutoff))
        rollups_stay = rollups_kept_ms is not None and not FOR_EVER < rollups_kept_ms <= kept_ms
        yield cutoff, min(share, share_of_rows(cutoff)) if rollups_stay else share
    if rollups_kept_ms and all(FOR_EVER < kept_ms < rollups_kept_ms for kept_ms in retention.all_kept_ms):
        cutoff = today - rollups_kept_ms / DAY_MS
        yield cutoff, 1 - share_of_rows(cutoff)


def _share_expiring(retention: RetentionRules, kept_ms: int, sizes: dict[int, int], cutoff_day: int) -> float:
    """How much of a day goes at this age. With overrides, the days on either side of the cutoff show it."""
    if FOR_EVER not in retention.all_kept_ms and kept_ms == max(retention.all_kept_ms):
        return 1.0
    older, younger = sizes.get(cutoff_day - 1), sizes.get(cutoff_day + 1)
    if older is None or not younger:
        return float(kept_ms == retention.kept_ms)  # Until then, overrides count as a small part.
    return max(1 - older / younger, 0.0)
