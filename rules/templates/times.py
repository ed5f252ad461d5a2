"""Go's times and durations, as `toTime` and `toDuration` give them, with their methods."""

from __future__ import annotations

import calendar
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

SECOND_NS = 10**9

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Go rounds times as distances from the year 1.
_YEAR_ONE_NS = -62_135_596_800 * SECOND_NS
_LAYOUT_PART = re.compile(
    r"January|Jan(?![a-z])|Monday|Mon(?![a-z])|MST|0[1-6]|002|15|2006|_2(?!006)|__2|[1-5]|PM|pm"
    r"|[-Z]07(?:0000|:00:00|00|:00)?|[.,](?:0++|9++)(?![0-9])"
)
_STRFTIME = {
    **{"January": "%B", "Jan": "%b", "01": "%m", "1": "%-m", "2006": "%4Y", "06": "%y", "MST": "%Z"},
    **{"Monday": "%A", "Mon": "%a", "02": "%d", "_2": "%e", "2": "%-d", "002": "%j", "__2": "%_j"},
    **{"15": "%H", "03": "%I", "3": "%-I", "04": "%M", "4": "%-M", "05": "%S", "5": "%-S"},
    **{"PM": "%p", "pm": "%P"},
}


class Duration(int):
    """In nanoseconds."""

    def __str__(self) -> str:
        sign, size = "-" * (self < 0), abs(self)
        if size < SECOND_NS:
            units = [(10**6, "ms"), (10**3, "µs"), (1, "ns")]
            return next((sign + _decimal(size, ns) + unit for ns, unit in units if size >= ns), "0s")
        minutes, rest = divmod(size, 60 * SECOND_NS)
        larger = f"{minutes // 60}h" * (minutes >= 60) + f"{minutes % 60}m" * (minutes > 0)
        return f"{sign}{larger}{_decimal(rest, SECOND_NS)}s"

    def units(self, unit_ns: int) -> float:
        whole = _divided(self, unit_ns)
        return whole + (self - whole * unit_ns) / unit_ns

    def to_multiple(self, unit_ns: int, *, nearest: bool) -> Duration:
        size = _to_multiple(abs(self), unit_ns, nearest)
        return Duration(-size if self < 0 else size)


class Month(int):
    def __str__(self) -> str:
        return calendar.month_name[self]


class Weekday(int):
    """0 is Sunday."""

    def __str__(self) -> str:
        return calendar.day_name[self - 1]


@dataclass(frozen=True, slots=True)
class Time:
    unix_ns: int
    is_local: bool = False

    @property
    def moment(self) -> datetime:
        """In whole seconds."""
        moment = _EPOCH + timedelta(seconds=self.unix_ns // SECOND_NS)
        return moment.astimezone() if self.is_local else moment

    def __str__(self) -> str:
        return self.format("2006-01-02 15:04:05.999999999 -0700 MST")

    def format(self, layout: str) -> str:
        """A layout shows how to write Monday 2 January 2006, 15:04:05, in the zone -0700."""
        moment = self.moment

        def written(found: re.Match[str]) -> str:
            part = found[0]
            if part in _STRFTIME:
                return moment.strftime(_STRFTIME[part])
            if part[0] in ".,":
                digits = f"{self.unix_ns % SECOND_NS:09}"[: len(part) - 1]
                digits = digits.rstrip("0") if part[1] == "9" else digits
                return digits and part[0] + digits
            if part[0] == "Z" and not moment.utcoffset():
                return "Z"
            zone = f"{moment:%z}".ljust(7, "0")
            return (f"{zone[:3]}:{zone[3:5]}:{zone[5:]}" if ":" in part else zone)[: len(part)]

        return _LAYOUT_PART.sub(written, layout)

    def plus(self, duration_ns: int) -> Time:
        moved = replace(self, unix_ns=self.unix_ns + duration_ns)
        _ = moved.moment  # So that a time past the calendar fails here, and not when it is printed.
        return moved

    def plus_date(self, years: int, months: int, days: int) -> Time:
        """A day past the end of its month runs into the next."""
        moment = self.moment
        year, month = divmod((moment.year + years) * 12 + moment.month - 1 + months, 12)
        moved = moment.replace(year, month + 1, 1) + timedelta(days=moment.day - 1 + days)
        moved = moved.replace(tzinfo=None).astimezone() if self.is_local else moved
        return self.plus(int((moved - moment).total_seconds()) * SECOND_NS)

    def to_multiple(self, unit_ns: int, *, nearest: bool) -> Time:
        age_ns = self.unix_ns - _YEAR_ONE_NS
        return self.plus(_to_multiple(age_ns, unit_ns, nearest) - age_ns)


def _decimal(size: int, unit: int) -> str:
    return f"{size // unit}.{size % unit:0{len(str(unit)) - 1}}".rstrip("0").rstrip(".")


def _divided(number: int, divisor: int) -> int:
    """Towards zero."""
    return number // divisor if number >= 0 else -(-number // divisor)


def _to_multiple(size: int, unit: int, nearest: bool) -> int:
    return size if unit <= 0 else (size + unit // 2 * nearest) // unit * unit


# By type and name: a function of the value and its arguments, and then the types of the arguments.
_Method = tuple[Callable[..., Any], *tuple[type, ...]]
_ROUNDING: dict[str, _Method] = {
    "Round": (lambda value, unit_ns: value.to_multiple(unit_ns, nearest=True), int),
    "Truncate": (lambda value, unit_ns: value.to_multiple(unit_ns, nearest=False), int),
}
METHODS: dict[type, dict[str, _Method]] = {
    Month: {"String": (str,)},
    Weekday: {"String": (str,)},
    Duration: {
        **_ROUNDING,
        "String": (str,),
        "Abs": (lambda duration: Duration(abs(duration)),),
        "Hours": (lambda duration: duration.units(3600 * SECOND_NS),),
        "Minutes": (lambda duration: duration.units(60 * SECOND_NS),),
        "Seconds": (lambda duration: duration.units(SECOND_NS),),
        "Milliseconds": (lambda duration: _divided(duration, 10**6),),
        "Microseconds": (lambda duration: _divided(duration, 10**3),),
        "Nanoseconds": (int,),
    },
    Time: {
        **_ROUNDING,
        "String": (str,),
        "Format": (Time.format, str),
        "Add": (Time.plus, int),
        "AddDate": (Time.plus_date, int, int, int),
        "Sub": (lambda time, other: Duration(time.unix_ns - other.unix_ns), Time),
        "After": (lambda time, other: time.unix_ns > other.unix_ns, Time),
        "Before": (lambda time, other: time.unix_ns < other.unix_ns, Time),
        "Equal": (lambda time, other: time.unix_ns == other.unix_ns, Time),
        "Compare": (lambda time, other: max(-1, min(time.unix_ns - other.unix_ns, 1)), Time),
        "IsZero": (lambda time: time.unix_ns == _YEAR_ONE_NS,),
        "UTC": (lambda time: replace(time, is_local=False),),
        "Local": (lambda time: replace(time, is_local=True),),
        "Location": (lambda time: "Local" if time.is_local else "UTC",),
        "Unix": (lambda time: time.unix_ns // SECOND_NS,),
        "UnixMilli": (lambda time: time.unix_ns // 10**6,),
        "UnixMicro": (lambda time: time.unix_ns // 10**3,),
        "UnixNano": (lambda time: time.unix_ns,),
        "Year": (lambda time: time.moment.year,),
        "Month": (lambda time: Month(time.moment.month),),
        "Day": (lambda time: time.moment.day,),
        "YearDay": (lambda time: time.moment.timetuple().tm_yday,),
        "Weekday": (lambda time: Weekday(time.moment.isoweekday() % 7),),
        "Hour": (lambda time: time.moment.hour,),
        "Minute": (lambda time: time.moment.minute,),
        "Second": (lambda time: time.moment.second,),
        "Nanosecond": (lambda time: time.unix_ns % SECOND_NS,),
    },
}
