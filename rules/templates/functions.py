"""The functions that a template may call. Each checks its arguments' types, as Go does."""

import functools
import ipaddress
import math
import operator
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote_plus, urlsplit

import re2

from promlake.common.regex_process import compile_regex
from promlake.common.units import parse_duration_ms

from .printf import sprintf
from .times import SECOND_NS, Duration, Time
from .values import (
    MAX_NESTING,
    Arguments,
    Sample,
    TemplateError,
    bounded,
    field_of,
    format_float,
    is_integer,
    spaced,
    sprint,
    to_output,
    to_text,
    type_name,
)

_NUMBER = re.compile(
    r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf(?:inity)?)|nan", re.IGNORECASE
)
_GROUP_REFERENCE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)\})")
_HOST_AND_PORT = re.compile(r"(?:\[([^\[\]]*)\]|([^\[\]:]*)):([^\[\]:]*)")
# What comes before a word's first letter, that letter, and the rest of the word.
_WORD = re.compile(r"([\d_]*+)(\w?)(\w*+(?:[.:'\u2019]\w++)*+)")
_HTML_ESCAPES = str.maketrans(
    {"<": "&lt;", ">": "&gt;", "&": "&amp;", '"': "&#34;", "'": "&#39;", "\0": "\ufffd"}
)


def _expect(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        wanted = {str: "string", list: "a query's result", Sample: "a sample", int: "int"}[kind]
        raise TemplateError(f"wrong type for value; expected {wanted}; got {type_name(value)}")
    return value


def _text(value: Any) -> str:
    return _expect(str, value)


def _number(value: Any) -> float:
    if isinstance(value, Duration):
        return value.units(SECOND_NS)
    if type(value) in (int, float) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
        return float(value)
    raise TemplateError(f"can't convert {to_text(value)[:100]!r} to a number")


def _four_digits(value: float) -> str:
    return format_float(value, "g", 4)


def _scaled_up(value: float) -> str:
    prefix = ""
    for smaller in "munpfazy":
        if abs(value) >= 1 or value == 0:
            break
        prefix, value = smaller, value * 1000
    return _four_digits(value) + prefix


def _scaled_down(value: float, base: int, prefixes: list[str]) -> str:
    prefix = ""
    for larger in prefixes:
        if abs(value) < base or not math.isfinite(value):
            break
        prefix, value = larger, value / base
    return _four_digits(value) + prefix


def _humanize(argument: Any) -> str:
    value = _number(argument)
    return _scaled_up(value) if abs(value) < 1 else _scaled_down(value, 1000, list("kMGTPEZY"))


def _humanize_duration(argument: Any) -> str:
    value = _number(argument)
    if not math.isfinite(value):
        return _four_digits(value)
    if abs(value) < 60:
        return (_scaled_up(value) if abs(value) < 1 else _four_digits(value)) + "s"
    minutes, seconds = divmod(int(abs(value)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [f"{days}d", f"{hours}h", f"{minutes}m", f"{seconds}s"]
    return "-" * (value < 0) + " ".join(parts[0 if days else 1 if hours else 2 :])


def _to_time(argument: Any) -> Time:
    """In whole milliseconds, as in Prometheus."""
    unix_ns = _to_duration(argument).to_multiple(10**6, nearest=False)
    return Time(int(unix_ns))


def _to_duration(argument: Any) -> Duration:
    value = _number(argument)
    if not abs(value * SECOND_NS) < 2**63:
        raise TemplateError(f"{to_text(value)} seconds are too many for a time or a duration")
    return Duration(value * SECOND_NS)


def _humanize_timestamp(argument: Any) -> str:
    value = _number(argument)
    return str(_to_time(value)) if math.isfinite(value) else _four_digits(value)


def _arguments(*values: Any) -> Arguments:
    made = Arguments((f"arg{position}", value) for position, value in enumerate(values))
    made.depth += max((value.depth for value in values if isinstance(value, Arguments)), default=0)
    if made.depth > MAX_NESTING:
        raise TemplateError(f"args are nested more than {MAX_NESTING} levels deep")
    return made


def _to_escape(values: tuple[Any, ...]) -> str:
    return sprint([to_output(value) if value is None else value for value in values])


def _escape_for_script(*values: Any) -> str:
    def escaped(character: str) -> str:
        if character in "\\'\"":
            return "\\" + character
        is_plain = character not in "<>&=" and (character.isprintable() or character == "\x7f")
        return character if is_plain else f"\\u{ord(character):04X}"

    return "".join(map(escaped, _to_escape(values)))


def _in_case(convert: Callable[[str], str], text: Any) -> str:
    """Go maps one letter to one, so ß has no capital."""
    if _text(text).isascii():
        return convert(text)
    return "".join(other if len(other := convert(letter)) == 1 else letter for letter in text)


def _call(function: Any, *arguments: Any) -> None:
    raise TemplateError(f"call needs a function, and no {type_name(function)} is one")


@functools.lru_cache(maxsize=256)
def _regex(pattern: str) -> Any:
    try:
        return compile_regex(pattern)
    except re2.error:
        raise TemplateError(f"{pattern[:100]!r} is not a regular expression") from None


def _replace_all(pattern: Any, replacement: Any, text: Any) -> str:
    regex = _regex(_text(pattern))

    def group_of(match: Any, reference: re.Match[str]) -> str:
        name = reference[2] or reference[3]
        if reference[1]:
            return "$"
        number = int(name) if name.isdecimal() and len(name) < 9 else regex.groupindex.get(name, -1)
        return (match.group(number) or "") if 0 <= number <= regex.groups else ""

    replaced, end = "", None
    for match in regex.finditer(_text(text)):
        # Go skips an empty match that touches the one before.
        if match.end() != end:
            expanded = _GROUP_REFERENCE.sub(functools.partial(group_of, match), _text(replacement))
            replaced = bounded(replaced + text[end or 0 : match.start()] + expanded)
            end = match.end()
    return replaced + text[end or 0 :]


def _strip_port(address: Any) -> str:
    parts = _HOST_AND_PORT.fullmatch(_text(address))
    return (parts[1] or parts[2] or "") if parts else address


def _strip_domain(address: Any) -> str:
    host, parts = _strip_port(address), _HOST_AND_PORT.fullmatch(address)
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host.split(".")[0] + (f":{parts[3]}" if parts and parts[3] else "")
    return address


def _parse_duration(text: Any) -> float:
    try:
        return parse_duration_ms(_text(text).removeprefix("-")) * (-1 if text[0] == "-" else 1) / 1000
    except ValueError as error:
        raise TemplateError(str(error)) from None


def _first(samples: Any) -> Sample:
    if not _expect(list, samples):
        raise TemplateError("first() called on vector with no elements")
    return samples[0]


def _index(item: Any, *keys: Any) -> Any:
    for key in keys:
        if isinstance(item, dict):
            item = field_of(item, _text(key), [])
        elif isinstance(item, list | str) and 0 <= _expect(int, key) < _length(item):
            item = item[key] if isinstance(item, list) else item.encode()[key]
        else:
            raise TemplateError(f"can't index {type_name(item)} with {to_text(key)}")
    return item


def _length(item: Any) -> int:
    if not isinstance(item, str | list | dict):
        raise TemplateError(f"len of type {type_name(item)}")
    return len(item.encode() if isinstance(item, str) else item)


def _slice(item: Any, start: Any = 0, end: Any = None, capacity: Any = None) -> Any:
    end = _length(item) if end is None else end
    if isinstance(item, dict) or not 0 <= _expect(int, start) <= _expect(int, end) <= _length(item):
        raise TemplateError(f"can't slice {type_name(item)} from {start} to {end}")
    return item[start:end] if isinstance(item, list) else item.encode()[start:end].decode(errors="replace")


def _compare(holds: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    is_equality = holds in (operator.eq, operator.ne)
    if is_equality and (left is None or right is None):
        return holds(left, right)
    if type(left) is not type(right) and not (is_integer(left) and is_integer(right)):
        hint = " (write 10.0, not 10, to compare with a value)" * ({type(left), type(right)} == {int, float})
        raise TemplateError(f"incompatible types for comparison{hint}")
    if not (
        isinstance(left, str | float) or is_integer(left) or (is_equality and isinstance(left, bool | Time))
    ):
        raise TemplateError("invalid type for comparison")
    return holds(left, right)


# `and` and `or` are missing because they skip arguments: the parser builds them.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "eq": lambda left, right, *more: any(_compare(operator.eq, left, other) for other in (right, *more)),
    "ne": lambda left, right: _compare(operator.ne, left, right),
    "lt": lambda left, right: _compare(operator.lt, left, right),
    "le": lambda left, right: _compare(operator.le, left, right),
    # Go defines these two by negation, which makes them true for NaN.
    "gt": lambda left, right: not _compare(operator.le, left, right),
    "ge": lambda left, right: not _compare(operator.lt, left, right),
    "not": lambda value: not value,
    "len": _length,
    "index": _index,
    "slice": _slice,
    "print": lambda *values: sprint(values),
    "println": lambda *values: spaced(map(to_text, values)) + "\n",
    "printf": lambda pattern, *values: sprintf(_text(pattern), values),
    "html": lambda *values: _to_escape(values).translate(_HTML_ESCAPES),
    "js": _escape_for_script,
    "call": _call,
    "args": _arguments,
    "toTime": _to_time,
    "toDuration": _to_duration,
    "urlQueryEscape": lambda text: bounded(quote_plus(_text(text))),
    "urlquery": lambda *values: quote_plus(_to_escape(values)),
    "first": _first,
    "label": lambda name, sample: _expect(Sample, sample).labels.get(_text(name), ""),
    "value": lambda sample: _expect(Sample, sample).value,
    "strvalue": lambda sample: _expect(Sample, sample).labels.get("__value__", ""),
    "sortByLabel": lambda name, samples: sorted(
        _expect(list, samples), key=lambda sample: sample.labels.get(_text(name), "")
    ),
    "humanize": _humanize,
    "humanize1024": lambda value: _scaled_down(_number(value), 1024, [p + "i" for p in "kMGTPEZY"]),
    "humanizeDuration": _humanize_duration,
    "humanizePercentage": lambda value: _four_digits(_number(value) * 100) + "%",
    "humanizeTimestamp": _humanize_timestamp,
    "parseDuration": _parse_duration,
    "title": lambda text: _WORD.sub(lambda word: word[1] + word[2].title() + word[3], _text(text)),
    "toUpper": lambda text: _in_case(str.upper, text),
    "toLower": lambda text: _in_case(str.lower, text),
    "match": lambda pattern, text: _regex(_text(pattern)).search(_text(text)) is not None,
    "reReplaceAll": _replace_all,
    "stripPort": _strip_port,
    "stripDomain": _strip_domain,
    "safeHtml": _text,
    "graphLink": lambda expr: f"/graph?g0.expr={quote_plus(_text(expr))}&g0.tab=0",
    "tableLink": lambda expr: f"/graph?g0.expr={quote_plus(_text(expr))}&g0.tab=1",
}


# These get the alert's data before their own arguments.
DATA_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "query": lambda data, text: data.query(_text(text)),
    "now": lambda data: data.time_ms / 1000,
    "externalURL": lambda data: data.external_url,
    "pathPrefix": lambda data: urlsplit(data.external_url).path,
}
