"""How each setting is written: as a flag, as a variable, and in help."""

import typing
from datetime import timedelta
from enum import Enum, auto
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, PlainSerializer
from pydantic.fields import FieldInfo

from promlake.common.masking import MASK, masked
from promlake.common.units import format_bytes, format_duration, milliseconds, parse_bytes

from .memory_plan import SIZED_SETTINGS, derived_default_text
from .settings import Settings

VARIABLE_PREFIX = "PROMLAKE_"


class Shape(Enum):
    SWITCH = auto()
    SCALAR = auto()
    LIST = auto()
    MAPPING = auto()


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return VARIABLE_PREFIX + name.upper()


def shape_of(field: FieldInfo) -> Shape:
    kind = _bare_type(field.annotation)
    if kind is bool:
        return Shape.SWITCH
    return {list: Shape.LIST, tuple: Shape.LIST, dict: Shape.MAPPING}.get(
        typing.get_origin(kind), Shape.SCALAR
    )


def item_type(field: FieldInfo) -> Any:
    """The type of a list's items or of a mapping's values; for other settings, their own."""
    kind = _bare_type(field.annotation)
    position = {Shape.LIST: 0, Shape.MAPPING: 1}.get(shape_of(field))
    return kind if position is None else _bare_type(typing.get_args(kind)[position])


def nested_model(field: FieldInfo) -> type[BaseModel] | None:
    """For a setting whose entries have keys of their own."""
    kind = item_type(field)
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _bare_type(annotation: Any) -> Any:
    """Without `Annotated` and `| None`."""
    while typing.get_origin(annotation) in (Annotated, typing.Union, UnionType):
        annotation = next(part for part in typing.get_args(annotation) if part is not NoneType)
    return annotation


def value_hint(field: FieldInfo) -> str:
    kind = item_type(field)
    if shape_of(field) is Shape.MAPPING:
        return "name=value" if kind is str else "yaml"
    if _is_size(field):
        return "size"
    if typing.get_origin(kind) is Literal:
        return "|".join(typing.get_args(kind))
    hints = {bool: "switch", int: "number", float: "number", str: "text", timedelta: "duration", Path: "path"}
    return hints.get(kind, "yaml")


def default_text(name: str) -> str:
    text = value_text(name, Settings.model_fields[name].get_default(call_default_factory=True))
    return derived_default_text(name, text) if name in SIZED_SETTINGS else text


def shown_settings(settings: Settings) -> dict[str, str]:
    """Each as text, without the passwords that URLs and options may hold."""
    # A secret that was written without quotes can end up in a key.
    options = {name if name.isidentifier() else MASK: MASK for name in settings.object_store_options}
    values = dict(settings) | {"object_store_options": options}
    return {name: value_text(name, _without_secrets(value)) for name, value in values.items()}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, BaseModel):
        value = _plain(value)
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(item) for item in value]
    return masked(value) if isinstance(value, str) else value


def value_text(name: str, value: Any) -> str:
    """A value as it could be written in a variable; "" if there is none."""
    if value is None or value in ([], (), {}):
        return ""
    if isinstance(value, timedelta):
        return format_duration(milliseconds(value))
    if _is_size(Settings.model_fields[name]):
        return format_bytes(value) if parse_bytes(format_bytes(value)) == value else str(value)
    if isinstance(value, bool | list | tuple | dict):
        return orjson.dumps(value, default=_plain).decode()
    return str(value)


def _plain(value: Any) -> Any:
    return (
        value.model_dump(mode="json", exclude_defaults=True) if hasattr(value, "model_dump") else str(value)
    )


def _is_size(field: FieldInfo) -> bool:
    nested = [getattr(part, "__metadata__", ()) for part in typing.get_args(field.annotation)]
    return any(
        isinstance(item, PlainSerializer) and item.func is format_bytes
        for metadata in (field.metadata, *nested)
        for item in metadata
    )
