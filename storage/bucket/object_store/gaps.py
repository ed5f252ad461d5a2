"""Stretches of time for which a writer lacks samples, and the arithmetic on them. Spans include both ends."""

from collections.abc import Iterable
from typing import NamedTuple

from promlake.common.units import HOUR_MS

Span = tuple[int, int]
_MOST_ABSENCES = 32


class Gap(NamedTuple):
    """Samples that a writer took and has lost. It is a note in that writer's quarantine, as published."""

    file: str
    reason: str
    start_ms: int
    end_ms: int


class Absence(NamedTuple):
    """The timestamps that passed a writer by while it was not running, until it started at `started_ms`."""

    start_ms: int
    end_ms: int
    started_ms: int


def with_absence(known: Iterable[Absence], latest: Absence) -> tuple[Absence, ...]:
    """`latest` replaces what was known of its start."""
    absences = [absence for absence in known if absence.started_ms != latest.started_ms]
    if latest.start_ms <= latest.end_ms:
        absences.append(latest)
    if len(absences) > _MOST_ABSENCES:  # Not the first, which reaches back for ever.
        starts_ms, ends_ms, started_ms = zip(*absences[1:3], strict=True)
        absences[1:3] = [Absence(min(starts_ms), max(ends_ms), max(started_ms))]
    return tuple(absences)


def spans_of_hours(hours: Iterable[int]) -> list[Span]:
    return united((hour * HOUR_MS, (hour + 1) * HOUR_MS - 1) for hour in hours)


def united(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start_ms, end_ms in sorted(spans):
        if joined and start_ms <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(joined[-1][1], end_ms))
        else:
            joined.append((start_ms, end_ms))
    return joined


def shared(some: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    others = list(others)
    overlaps = ((max(one[0], other[0]), min(one[1], other[1])) for one in some for other in others)
    return united(span for span in overlaps if span[0] <= span[1])


def without(spans: list[Span], removed: Iterable[Span]) -> list[Span]:
    for first_ms, last_ms in removed:
        sides = (((start, min(end, first_ms - 1)), (max(start, last_ms + 1), end)) for start, end in spans)
        spans = [span for pair in sides for span in pair if span[0] <= span[1]]
    return spans
