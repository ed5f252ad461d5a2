"""Times, durations and sizes, and how people write them in settings."""

import re
import time
from datetime import UTC, date, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
# An open-ended range: far outside any stored time, and safe to add or subtract in 64 bits.
MIN_TIME_MS = -(2**61)
MAX_TIME_MS = 2**61

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DURATION_UNITS_MS = {
    "y": 365 * DAY_MS,
    "w": 7 * DAY_MS,
    "d": DAY_MS,
    "h": HOUR_MS,
    "m": MINUTE_MS,
    "s": SECOND_MS,
    "ms": 1,
}
_DURATION = re.compile("".join(rf"(?:([0-9]{{1,18}}){unit})?" for unit in _DURATION_UNITS_MS))
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgtp])i?)?b?")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def date_of(day: int) -> str:
    """The UTC date, as YYYY-MM-DD, of a day counted from 1970-01-01."""
    return (_EPOCH + timedelta(days=day)).date().isoformat()


def day_of(iso_date: str) -> int:
    return (date.fromisoformat(iso_date) - _EPOCH.date()).days


def format_time(time_ms: int) -> str:
    try:
        moment = _EPOCH + timedelta(milliseconds=time_ms)
    except OverflowError:
        return f"{time_ms} ms"
    return moment.isoformat(timespec="milliseconds" if time_ms % 1000 else "seconds").replace("+00:00", "Z")


def parse_duration_ms(text: str) -> int:
    """Read a duration as Prometheus writes it: `90s`, `1h30m`, `30d`, or `0`."""
    if text == "0":
        return 0
    match = _DURATION.fullmatch(text)
    if not text or match is None:
        raise ValueError(f"{text!r} is not a duration: write whole numbers with units, like 30s, 1h30m or 7d")
    return sum(
        int(n) * unit for n, unit in zip(match.groups(), _DURATION_UNITS_MS.values(), strict=True) if n
    )


def relative_time_ms(text: str, present_ms: int) -> int | None:
    """Of `now` or `now-1h`; None for a time of any other form."""
    if text.startswith("now-"):
        return present_ms - parse_duration_ms(text.removeprefix("now-"))
    return present_ms if text == "now" else None


def format_duration(duration_ms: int) -> str:
    if duration_ms < 0:
        return "-" + format_duration(-duration_ms)
    text = ""
    for name, unit_ms in _DURATION_UNITS_MS.items():
        # 90d reads better than 12w6d.
        if duration_ms >= unit_ms and (name not in ("y", "w") or duration_ms % unit_ms == 0):
            count, duration_ms = divmod(duration_ms, unit_ms)
            text += f"{count}{name}"
    return text or "0s"


def parse_bytes(text: str) -> int:
    """Read a size such as `512MiB`. As in Prometheus, `MB` and `MiB` are both powers of two."""
    match = _SIZE.fullmatch(text.lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size: write a number and a unit, like 512MiB or 2TiB")
    return int(float(match[1]) * KIB ** (" kmgtp".index(match[2] or " ")))


def format_bytes(size_bytes: int) -> str:
    """A size for people to read, to a tenth of its unit."""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 5)
    number = f"{size_bytes / KIB**power:.1f}".removesuffix(".0")
    return number + ("B", "KiB", "MiB", "GiB", "TiB", "PiB")[power]


def _to_timedelta(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    try:
        return timedelta(milliseconds=parse_duration_ms(str(value).strip()))
    except OverflowError:
        raise ValueError(f"{value!r} is too long a duration") from None


def milliseconds(duration: timedelta) -> int:
    return duration // timedelta(milliseconds=1)


# Types for settings. A bare number is no duration, except 0.
Duration = Annotated[
    timedelta,
    BeforeValidator(_to_timedelta),
    PlainSerializer(lambda value: format_duration(milliseconds(value)), when_used="json"),
]
ByteSize = Annotated[
    int,
    BeforeValidator(lambda value: parse_bytes(str(value).strip())),
    PlainSerializer(format_bytes, when_used="json"),
]
