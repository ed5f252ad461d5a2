"""A request's parameters, read as Prometheus reads them and refused in its words."""

import binascii
import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

import orjson

from promlake.common.errors import BadInputError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, parse_duration_ms

MAX_PARAMETERS = 10_000

_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,19}")
_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:[.,](\d+))?(Z|[+-]\d\d:\d\d)", re.ASCII)
# What Prometheus's own client library sends for an open range.
_ENDS_OF_TIME = {
    "-292273086-05-16T16:47:06Z": MIN_TIME_MS,
    "292277025-08-18T07:12:54.999999999Z": MAX_TIME_MS,
}
# Whole seconds of no more digits are within the ends of time.
_SAFE_DIGITS = 10
_LONGEST_DURATION_MS = 2**63 // 1_000_000
_ESCAPED_CHARACTER = re.compile(r"__|_([0-9a-fA-F]{1,6})_|_")
_PERCENT = ord("%")
_STRAY_PERCENT = re.compile(rb"%(?![0-9a-fA-F]{2})")


class Parameters:
    """Where a name is repeated, the first value counts. An empty value is the same as none."""

    def __init__(self, *forms: bytes) -> None:
        self._values: dict[str, list[str]] = {}
        self.names = self._values.keys()
        for form in filter(None, forms):
            if form.count(b"&") >= MAX_PARAMETERS:
                raise BadInputError(f"the request has more than {MAX_PARAMETERS:,} parameters; split it")
            if _STRAY_PERCENT.search(form):  # urllib lets that pass, but Prometheus does not.
                raise BadInputError("error parsing form values: invalid URL escape; write % as %25")
            for pair in filter(None, form.replace(b"+", b" ").split(b"&")):
                name, _, value = pair.partition(b"=")
                if _PERCENT in pair:
                    name, value = _unquote(name), _unquote(value)
                try:
                    self._values.setdefault(name.decode(), []).append(value.decode())
                except UnicodeDecodeError:
                    raise BadInputError("error parsing form values: invalid UTF-8") from None

    def texts(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str, default: str = "") -> str:
        return self._values[name][0] or default if name in self._values else default

    def time_ms(self, name: str, default: int | None = None) -> int:
        """Without a default, it is required."""
        if default is None:
            return self._parsed(name, parse_time_ms)
        prefix = f"invalid time value for '{name}': "
        return self._parsed(name, parse_time_ms, prefix) if self.text(name) else default

    def time_range_ms(self) -> tuple[int, int]:
        """`start` and `end`, each open if it is left out."""
        return self.time_ms("start", MIN_TIME_MS), self.time_ms("end", MAX_TIME_MS)

    def duration_ms(self, name: str) -> int | None:
        return self.required_duration_ms(name) if self.text(name) else None

    def required_duration_ms(self, name: str) -> int:
        return self._parsed(name, parse_step_ms)

    def count(self, name: str, default: int = 0) -> int:
        if (count := self.integer(name, default)) < 0:
            raise invalid(name, f"{name} must be non-negative")
        return count

    def integer(self, name: str, default: int) -> int:
        return self._parsed(name, _parse_integer) if self.text(name) else default

    def required_matches(self) -> list[str]:
        if not self.texts("match[]"):
            raise BadInputError("no match[] parameter provided")
        return self.texts("match[]")

    def _parsed(self, name: str, parse: Callable[[str], int], prefix: str = "") -> int:
        try:
            return parse(self.text(name))
        except ValueError as error:
            raise invalid(name, prefix + str(error)) from None


def invalid(name: str, reason: str) -> BadInputError:
    return BadInputError(f'invalid parameter "{name}": {reason}')


def parse_time_ms(text: str) -> int:
    """Unix seconds, rounded to a millisecond, or RFC 3339, cut to one."""
    if len(text) <= _SAFE_DIGITS and text.isascii() and text.isdigit():
        return int(text) * 1000
    if _NUMBER.fullmatch(text[:100]) and len(text) <= 100 and math.isfinite(seconds := float(text)):
        fraction, whole = math.modf(seconds)
        time_ms = int(whole) * 1000 + int(fraction * 1000 + math.copysign(0.5, fraction))
        return max(MIN_TIME_MS, min(time_ms, MAX_TIME_MS))
    if text in _ENDS_OF_TIME:
        return _ENDS_OF_TIME[text]
    if found := _RFC_3339.fullmatch(text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(found[1] + found[3])
            return int(moment.timestamp()) * 1000 + int((found[2] or "")[:3].ljust(3, "0"))
    raise ValueError(f"cannot parse {_quoted(text)} to a valid timestamp")


def parse_step_ms(text: str) -> int:
    """Seconds, or a duration such as `1m30s`."""
    if len(text) <= 100 and _NUMBER.fullmatch(text):
        if abs(float(text)) * 1000 > _LONGEST_DURATION_MS:
            raise ValueError(f"cannot parse {_quoted(text)} to a valid duration. It overflows int64")
        return int(int(float(text) * 1e9) / 1_000_000)
    with suppress(ValueError):
        if (duration_ms := parse_duration_ms(text)) <= _LONGEST_DURATION_MS:
            return duration_ms
    raise ValueError(f"cannot parse {_quoted(text)} to a valid duration")


def unescape_label_name(name: str) -> str:
    """Reads `U__k8s_2e_pod__name` as `k8s.pod_name`. A name that is not well escaped stands for itself."""

    def character(found: re.Match[str]) -> str:
        return "_" if found[0] == "__" else chr(int(found[1] or "", 16)).encode().decode()

    try:
        return _ESCAPED_CHARACTER.sub(character, name[3:]) if name.startswith("U__") else name
    except ValueError:
        return name


def _parse_integer(text: str) -> int:
    if not _WHOLE_NUMBER.fullmatch(text):
        raise ValueError(f"cannot parse {_quoted(text)} to a whole number")
    return min(int(text), 2**62)


def _quoted(text: str) -> str:
    return orjson.dumps(text[:100]).decode()


def _unquote(field: bytes) -> bytes:
    """urllib runs Python for each escape. Quoted-printable has the same escapes, with = for %."""
    return binascii.a2b_qp(field.replace(b"=", b"=3D").replace(b"%", b"=")) if _PERCENT in field else field
