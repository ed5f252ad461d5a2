"""What a template computes with, and how Go prints it.

Values are str, int, float, bool, None, a dict of labels, a list, and the two records below.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promlake.query.promql.literals import format_general, quote

MAX_TEXT_CHARACTERS = 256 * 1024

_DIRECTIVE = re.compile(r"%([-+# 0]*)(\d{0,5})(?:(\.)(\d{0,3}))?(.?)", re.DOTALL)


class TemplateError(Exception):
    """A template cannot be read, or cannot be expanded for this alert."""


@dataclass(frozen=True, slots=True)
class Sample:
    labels: Mapping[str, str]
    value: float


@dataclass(frozen=True, slots=True)
class AlertData(Sample):
    """What `.` is at the start of a template. `query` runs PromQL at the rule's time."""

    external_labels: Mapping[str, str]
    external_url: str
    query: Callable[[str], list[Sample]]


def field_of(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return value.get(name, "")
    if isinstance(value, Sample) and name in ("Labels", "Value"):
        return value.labels if name == "Labels" else value.value
    if isinstance(value, AlertData) and name in ("ExternalLabels", "ExternalURL"):
        return value.external_labels if name == "ExternalLabels" else value.external_url
    raise TemplateError(f"can't evaluate field {name} in type {type_name(value)}")


def type_name(value: Any) -> str:
    names = {str: "string", float: "float64", dict: "map[string]string", type(None): "<nil>"}
    return names.get(type(value), type(value).__name__)


def bounded(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise TemplateError(f"the text is longer than {MAX_TEXT_CHARACTERS:,} characters")
    return text


def to_text(value: Any) -> str:
    """Go's `%v`."""
    match value:
        case str():
            return value
        case float():
            return format_float(value, "g", None)
        case bool():
            return str(value).lower()
        case dict():
            return "map[" + " ".join(f"{name}:{text}" for name, text in sorted(value.items())) + "]"
        case list():
            return "[" + " ".join(map(to_text, value)) + "]"
        case AlertData():
            fields = (value.labels, value.external_labels, value.external_url, value.value)
            return "{" + " ".join(map(to_text, fields)) + "}"
        case Sample():
            return f"{{{to_text(value.labels)} {to_text(value.value)}}}"
    return "<nil>" if value is None else str(value)


def format_float(value: float, verb: str, precision: int | None) -> str:
    if not math.isfinite(value) or (verb in "gG" and precision is None):
        return format_general(value).replace("e", "E" if verb == "G" else "e")
    return f"{value:.{6 if precision is None else precision}{verb}}"


def sprint(values: Sequence[Any]) -> str:
    """Go's `print`: a space goes between two values only if neither is a string."""
    text = ""
    for position, value in enumerate(values):
        spaced = position and not isinstance(value, str) and not isinstance(values[position - 1], str)
        text = bounded(text + (" " if spaced else "") + to_text(value))
    return text


def sprintf(pattern: str, values: Sequence[Any]) -> str:
    """Go's `printf`, including the notes that it leaves in the text about mistakes."""
    unused = list(reversed(values))
    length = 0

    def expand(directive: re.Match[str]) -> str:
        nonlocal length
        flags, width, dot, digits, verb = directive.groups()
        if verb in ("%", ""):
            return verb or "%!(NOVERB)"
        if not unused:
            return f"%!{verb}(MISSING)"
        text = _format(unused.pop(), flags, int(width or 0), int(digits or 0) if dot else None, verb)
        length += len(text)
        if length > MAX_TEXT_CHARACTERS:
            raise TemplateError(f"printf wrote more than {MAX_TEXT_CHARACTERS:,} characters")
        return text

    text = _DIRECTIVE.sub(expand, pattern)
    if unused:
        extras = ", ".join(f"{type_name(value)}={to_text(value)}" for value in reversed(unused))
        text += f"%!(EXTRA {extras})"
    return bounded(text)


def unsupported_directive(pattern: str) -> str | None:
    """The first directive that Go reads and `sprintf` does not."""
    for directive in _DIRECTIVE.finditer(pattern):
        if "#" in directive[1] or (directive[5] and directive[5] in "[*cpUO0123456789"):
            return directive[0]
    return None


def _format(value: Any, flags: str, width: int, precision: int | None, verb: str) -> str:
    if verb == "T":
        text = type_name(value)
    elif isinstance(value, dict):
        pairs = ([_format(part, flags, width, precision, verb) for part in p] for p in sorted(value.items()))
        return "map[" + " ".join(":".join(pair) for pair in pairs) + "]"
    elif isinstance(value, str) and verb in "svqxX":
        text = value[:precision]
        text = {"q": quote(text), "x": text.encode().hex(), "X": text.encode().hex().upper()}.get(verb, text)
    elif isinstance(value, float) and verb in "vfFeEgG":
        text = format_float(value, "g" if verb == "v" else verb, precision)
        return _pad_number(text, flags if math.isfinite(value) else flags.replace("0", ""), width, verb)
    elif type(value) is int and verb in "vdxXob":
        digits = format(abs(value), "d" if verb == "v" else verb).zfill(precision or 0)
        return _pad_number("-" * (value < 0) + digits, flags, width, verb)
    elif verb == "v" or (verb == "t" and isinstance(value, bool)):
        text = to_text(value)
    else:
        return f"%!{verb}({type_name(value)}={_format(value, flags, width, precision, 'v')})"
    return text.ljust(width) if "-" in flags else text.rjust(width, "0" if "0" in flags else " ")


def _pad_number(text: str, flags: str, width: int, verb: str) -> str:
    if text[0] not in "+-":
        text = ("+" if "+" in flags and verb != "v" else " " if " " in flags else "") + text
    if "-" in flags:
        return text.ljust(width)
    return text.zfill(width) if "0" in flags else text.rjust(width)
