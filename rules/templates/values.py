"""What a template computes with, and how Go prints it.

Values are str, int, float, bool, None, a dict of labels, a list, a time or a duration, and the classes below.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promlake.common.numbers import format_general

from .times import METHODS

MAX_NESTING = 32
MAX_TEXT_CHARACTERS = 256 * 1024

_TYPE_NAMES = {str: "string", float: "float64", dict: "map[string]string", type(None): "<nil>"}
_TYPE_NAMES |= {kind: f"time.{kind.__name__}" for kind in METHODS}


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
    time_ms: int = 0


class Arguments(dict[str, Any]):
    """What `args` makes. `depth` counts the levels of them within one another."""

    depth = 1


def field_of(value: Any, name: str, arguments: Sequence[Any]) -> Any:
    """A label, a field, or the result of a method."""
    if method := METHODS.get(type(value), {}).get(name):
        return _call_method(value, name, arguments, *method)
    if value is None:
        return None
    if arguments:
        raise TemplateError(f"{name} is not a method of {type_name(value)}, so it takes no arguments")
    if isinstance(value, dict):
        return value.get(name, None if isinstance(value, Arguments) else "")
    if isinstance(value, Sample) and name in ("Labels", "Value"):
        return value.labels if name == "Labels" else value.value
    if isinstance(value, AlertData) and name in ("ExternalLabels", "ExternalURL"):
        return value.external_labels if name == "ExternalLabels" else value.external_url
    raise TemplateError(f"can't evaluate field {name} in type {type_name(value)}")


def _call_method(
    value: Any, name: str, given: Sequence[Any], method: Callable[..., Any], *kinds: type
) -> Any:
    # Go takes a literal such as 3.6e12 for an integer.
    given = [int(each) if isinstance(each, float) and each.is_integer() else each for each in given]
    if len(given) != len(kinds) or not all(map(isinstance, given, kinds)):
        raise TemplateError(f"{name} takes ({', '.join(_TYPE_NAMES.get(kind, 'int') for kind in kinds)})")
    try:
        result = method(value, *given)
    except (OverflowError, ValueError):
        raise TemplateError(f"{name} gives a time outside the years 1 to 9999") from None
    return bounded(result) if isinstance(result, str) else result


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def type_name(value: Any) -> str:
    if isinstance(value, Arguments):
        return "map[string]interface {}"
    return _TYPE_NAMES.get(type(value), type(value).__name__)


def bounded(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise TemplateError(f"the text is longer than {MAX_TEXT_CHARACTERS:,} characters")
    return text


def to_output(value: Any) -> str:
    """What an action prints."""
    return "<no value>" if value is None else to_text(value)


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
            pairs = (f"{name}:{to_text(item)}" for name, item in sorted(value.items()))
            return f"map[{spaced(pairs)}]"
        case list():
            return f"[{spaced(map(to_text, value))}]"
        case AlertData():
            fields = (value.labels, value.external_labels, value.external_url, value.value)
            return "{" + " ".join(map(to_text, fields)) + "}"
        case Sample():
            return f"{{{to_text(value.labels)} {to_text(value.value)}}}"
    return "<nil>" if value is None else str(value)


def spaced(texts: Iterable[str]) -> str:
    """It stops as soon as they are too long."""
    joined = ""
    for text in texts:
        joined = bounded(f"{joined} {text}")
    return joined[1:]


def format_float(value: float, verb: str, precision: int | None) -> str:
    if not math.isfinite(value) or (verb in "gG" and precision is None):
        return format_general(value).replace("e", "E" if verb == "G" else "e")
    return f"{value:.{6 if precision is None else precision}{verb}}"


def sprint(values: Sequence[Any]) -> str:
    """Go's `print`: a space goes between two values only if neither is a string."""
    text = ""
    for position, value in enumerate(values):
        is_spaced = position and not isinstance(value, str) and not isinstance(values[position - 1], str)
        text = bounded(text + (" " if is_spaced else "") + to_text(value))
    return text
