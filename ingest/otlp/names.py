"""OpenTelemetry's names, units and attribute values, as Prometheus spells them by default."""

import base64
import functools
import re
from collections.abc import Iterable

import orjson
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from promlake.common.numbers import format_value

_UNITS = {
    **{"d": "days", "h": "hours", "min": "minutes", "s": "seconds"},
    **{"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"},
    **{"By": "bytes", "KBy": "kilobytes", "MBy": "megabytes", "GBy": "gigabytes", "TBy": "terabytes"},
    **{"KiBy": "kibibytes", "MiBy": "mebibytes", "GiBy": "gibibytes", "TiBy": "tibibytes"},
    **{"m": "meters", "V": "volts", "A": "amperes", "J": "joules", "W": "watts", "g": "grams"},
    **{"Cel": "celsius", "Hz": "hertz", "%": "percent", "1": ""},
}
_PERIODS = {"s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week", "mo": "month", "y": "year"}
_WORD = re.compile(r"[a-zA-Z0-9:]+")
_NOT_IN_A_LABEL = re.compile(r"[^a-zA-Z0-9]")


class InvalidNameError(ValueError):
    """Nothing is left of a name once it is translated."""


def metric_name(name: str, unit: str, is_counter: bool, is_gauge: bool) -> str:
    words = _WORD.findall(name)
    if not words:
        raise InvalidNameError("a metric's name has no ASCII letter or digit; rename it")
    words += [suffix for suffix in unit_suffixes(unit) if suffix not in words]
    if last := "total" if is_counter else "ratio" if is_gauge and unit == "1" else "":
        words = [*(word for word in words if word != last), last]
    return "_" * words[0][0].isdigit() + "_".join(words)


def unit_suffixes(unit: str) -> list[str]:
    """`By/s` gives bytes and per_second. A part in braces is only a remark."""
    main, period = ("" if {"{", "}"} & set(part) else part.strip() for part in unit.partition("/")[::2])
    main = "_".join(_WORD.findall(_UNITS.get(main, main)))
    period = "_".join(_WORD.findall(_PERIODS.get(period, period)))
    return [suffix for suffix in (main, period and f"per_{period}") if suffix]


def labels_of(attributes: Iterable[KeyValue]) -> dict[str, str]:
    """The values of attributes that get the same name are joined, in the order of their own names."""
    labels: dict[str, str] = {}
    for key, value in sorted((attribute.key, text_of(attribute.value)) for attribute in attributes):
        name = _label_name(key)
        labels[name] = f"{labels[name]};{value}" if labels.get(name) else value
    labels.pop("__name__", None)
    return labels


@functools.lru_cache(maxsize=1024)
def _label_name(key: str) -> str:
    name = _NOT_IN_A_LABEL.sub("_", key)
    if not name.strip("_"):
        raise InvalidNameError(f"the attribute {key[:100]!r} has no ASCII letter or digit; rename it")
    if name[0].isdigit():
        return f"key_{name}"
    return f"key{name}" if name[0] == "_" and name[1] != "_" else name


def text_of(value: AnyValue) -> str:
    plain = _plain(value)
    if isinstance(plain, str) or plain is None:
        return plain or ""
    if value.HasField("double_value"):
        return format_value(value.double_value).replace("e-0", "e-")
    return orjson.dumps(plain, option=orjson.OPT_SORT_KEYS).decode()


def _plain(value: AnyValue) -> object:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_plain(member) for member in value.array_value.values]
        case "kvlist_value":
            return {member.key: _plain(member.value) for member in value.kvlist_value.values}
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
        case "double_value" if value.double_value.is_integer() and abs(value.double_value) < 2**53:
            return int(value.double_value)
    return kind and getattr(value, kind)
