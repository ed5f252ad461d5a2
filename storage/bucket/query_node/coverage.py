"""What the writers of a bucket are known to lack, after each has been filled in from its HA partners.

A partner cannot fill in its own gaps, nor the time before each of its starts, back to the earliest sample
that senders then delivered for that time.
"""

from collections.abc import Iterator, Sequence

from promlake.common.units import format_time
from promlake.storage.bucket.object_store.gaps import Span, shared, without

from .writer_status import WriterView


def outage_warnings(views: Sequence[WriterView], start_ms: int, end_ms: int) -> Iterator[str]:
    for view in views:
        if view.fault and (spans := _unfilled(view, views, shared(view.unread, [(start_ms, end_ms)]))):
            has_partner = any(other.client for other in _partners(view, views))
            lack = f" Its partner lacks samples up to {format_time(spans[-1][1])}." if has_partner else ""
            yield (
                f"Recent samples may be missing: {view.fault}.{lack} "
                "If it is gone for good, list it in retired_writers."
            )


def gap_warnings(views: Sequence[WriterView], start_ms: int, end_ms: int) -> Iterator[str]:
    """Listing a writer as retired acknowledges its gaps."""
    for view in views:
        for warning, span in () if view.is_retired else view.gaps.items():
            if _unfilled(view, views, shared([span], [(start_ms, end_ms)])):
                yield f"At the writer {view.name!r}: {warning}"


def _partners(view: WriterView, views: Sequence[WriterView]) -> list[WriterView]:
    return [other for other in views if other.pairing == view.pairing and other is not view]


def _unfilled(view: WriterView, views: Sequence[WriterView], spans: list[Span]) -> list[Span]:
    """The parts of these spans, which the writer lacks, that no partner has."""
    own = view.document
    for partner in _partners(view, views) if spans else ():
        # It missed nothing if it was running before this writer's first write, or if both missed it.
        absences = [
            (absence.start_ms, absence.end_ms)
            for absence in partner.document.absences
            if own.first_write_ms < absence.started_ms
        ]
        absences = without(absences, [(absence.start_ms, absence.end_ms) for absence in own.absences])
        spans = shared(spans, [*partner.unread, *partner.gaps.values(), *absences])
    return spans
