"""One currency for all reads: about the seconds that one core needs for them at best."""

from typing import NamedTuple

from promlake.query.meter import Cost

from .read import Kind
from .settings import GuardSettings

_SAMPLE_SECONDS = 10e-9
# A row of rollups has several columns.
_ROLLUP_ROW_SECONDS = 25e-9
_SERIES_SECONDS = 300e-9
# Label lookups only mark dictionary entries.
_LABEL_LOOKUP_SERIES_SECONDS = 10e-9
_REPLY_BYTE_SECONDS = 8e-9
_TYPICAL_LABEL_SET_BYTES = 300
_LABEL_LOOKUPS = (Kind.LABEL_NAMES, Kind.LABEL_VALUES, Kind.COMPLETION)
_LISTINGS = (Kind.SERIES, Kind.FEDERATE)


class Price(NamedTuple):
    seconds: float
    is_wide: bool = False


def is_cheap_lookup(kind: Kind, price: Price, settings: GuardSettings) -> bool:
    """No budget is charged for one, and none refuses it."""
    return kind.is_lookup and not price.is_wide and price.seconds < settings.cheap_lookup_cost


def work_seconds(kind: Kind, cost: Cost) -> float:
    series_seconds = _LABEL_LOOKUP_SERIES_SECONDS if kind in _LABEL_LOOKUPS else _SERIES_SECONDS
    rollup_rows = cost.hourly_rows + cost.five_minute_rows
    row_seconds = (cost.samples - rollup_rows) * _SAMPLE_SECONDS + rollup_rows * _ROLLUP_ROW_SECONDS
    return cost.series * series_seconds + row_seconds


def reply_seconds(size_bytes: int) -> float:
    return size_bytes * _REPLY_BYTE_SECONDS


def estimated_seconds(kind: Kind, estimate: Cost) -> float:
    """A query's reply is paid for once it is known: its estimate ignores filters and topk."""
    reply_bytes = estimate.series * _TYPICAL_LABEL_SET_BYTES if kind in _LISTINGS else 0
    return work_seconds(kind, estimate) + reply_seconds(reply_bytes)
