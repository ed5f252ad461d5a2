"""Gives a command one flag for each setting."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from promlake.server.configuration import SettingsSource
from promlake.server.setting_forms import Shape, default_text, flag_of, shape_of, value_hint
from promlake.server.settings import Settings

_CONFIG = Annotated[
    Path | None,
    typer.Option(
        "--config",
        envvar="PROMLAKE_CONFIG",
        metavar="FILE",
        help="A YAML file of settings. Flags override PROMLAKE_* variables, which override this file.",
    ),
]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """The command's first parameter receives a SettingsSource; its own flags are listed first."""

    @functools.wraps(command)
    def run(config: Path | None, **arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in Settings.model_fields}
        flags = {name: value for name, value in values.items() if value not in (None, [])}
        command(SettingsSource(flags, dict(os.environ), config), **arguments)

    own = list(inspect.signature(command, eval_str=True).parameters.values())[1:]
    settings = [_parameter(name, _annotation(name, field)) for name, field in Settings.model_fields.items()]
    parameters = [*own, _parameter("config", _CONFIG), *settings]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _annotation(name: str, field: FieldInfo) -> Any:
    """Values stay text here, so that flags, variables and files are all validated alike."""
    flag, shape, default = flag_of(name), shape_of(field), default_text(name)
    description = f"{field.description}  [default: {default}]" if default else field.description
    if shape is Shape.SWITCH:
        flags = f"{flag}/--no-{flag[2:]}"
        return Annotated[bool | None, typer.Option(flags, help=description, show_default=False)]
    option = typer.Option(flag, help=description, metavar=value_hint(field).upper(), show_default=False)
    return Annotated[str | None if shape is Shape.SCALAR else list[str] | None, option]
