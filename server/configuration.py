"""Merges flags, PROMLAKE_* variables and the YAML file into Settings, and says where each mistake is."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from promlake.common.masking import MASK, masked
from promlake.common.yaml_source import ConfigError, Node, load_yaml, parse_yaml, suggestion

from .setting_forms import VARIABLE_PREFIX, Shape, flag_of, item_type, nested_model, shape_of, variable_of
from .settings import Settings

# Read by the command line itself, or set by Kubernetes for a Service whose name starts with promlake.
_OTHER_VARIABLES = re.compile(
    r"PROMLAKE_(CONFIG|URL|TOKEN|(\w+_)?(SERVICE_HOST|SERVICE_PORT\w*|PORT(_\d\w+)?))"
)
# An item of a comma-separated list. Commas within quotes or brackets belong to the item.
_ITEM = re.compile(r"""(?:"(?:\\.|[^"\\])*"|\{[^{}]*\}|\([^()]*\)|\[[^\[\]]*\]|[^,])+""")
# YAML takes a secret that starts with * for an alias, and the message about that quotes it.
_ALIAS = re.compile(r"\*\S+ refers to no complete .*")
_ALIAS_ADVICE = "this alias refers to no anchor above it; put quotes around a value that starts with *"
_URL_SETTINGS = ("_url", "_address", "listen", "object_store")
_GLOB_SETTINGS = frozenset({"rules"})


@dataclass(frozen=True)
class SettingsSource:
    """Where settings come from, strongest first. `load` reads the file anew each time.

    A flag's value is its text, a list of texts if it can be repeated, or a bool.
    """

    flags: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    config_file: Path | None = None

    def load(self) -> Settings:
        """Raises ConfigError, with a line for each mistake. None shows a secret."""
        try:
            return self._load()
        except ConfigError as error:
            lines = (_ALIAS.sub(_ALIAS_ADVICE, masked(line)) for line in str(error).split("\n"))
            raise ConfigError("\n".join(lines)) from None

    def _load(self) -> Settings:
        problems: list[str] = []
        nodes = dict(self._file_entries(problems))
        values = {name: self._from_file(name, node) for name, node in nodes.items()}
        origins: dict[str, str] = {}
        for name, origin, given in self._variables_and_flags():
            try:
                values[name], origins[name] = _structured(name, origin, given), origin
            except ConfigError as error:
                problems.append(str(error))
        try:
            settings = Settings.model_validate(
                {name: _without_nulls(name, value) for name, value in values.items()}
            )
        except ValidationError as error:
            problems += [_problem(details, origins, nodes) for details in error.errors()]
        if problems:
            raise ConfigError("\n".join(problems))
        return settings.fitted_to_memory()

    def warnings(self) -> list[str]:
        known = [variable_of(name) for name in Settings.model_fields]
        return [
            f"{variable} is not a setting and is ignored{suggestion(variable, known)}"
            for variable in self.environment
            if variable.startswith(VARIABLE_PREFIX)
            and variable not in known
            and not _OTHER_VARIABLES.fullmatch(variable)
        ]

    def _file_entries(self, problems: list[str]) -> Iterator[tuple[str, Node]]:
        if self.config_file is None:
            return
        for name, node in load_yaml(self.config_file).mapping("a file of settings").items():
            if name not in Settings.model_fields:
                hint = suggestion(name, Settings.model_fields) or "; `promlake serve --help` lists them all"
                problems.append(str(node.error(f"unknown setting {name[:100]!r}{hint}")))
            elif node.value is not None:
                yield name, node

    def _from_file(self, name: str, node: Node) -> Any:
        """As in Prometheus, a relative path starts from the file's own folder."""
        setting, value = Settings.model_fields[name], node.plain()
        if shape_of(setting) is Shape.LIST and not isinstance(value, list):
            value = [value]
        if item_type(setting) is not Path and name not in _GLOB_SETTINGS:
            return value

        def located(path: Any) -> Any:
            return str(Path(node.file).parent / Path(path).expanduser()) if isinstance(path, str) else path

        return [located(path) for path in value] if isinstance(value, list) else located(value)

    def _variables_and_flags(self) -> Iterator[tuple[str, str, Any]]:
        for name, setting in Settings.model_fields.items():
            if name in self.flags:
                yield name, flag_of(name), self.flags[name]
            elif text := self.environment.get(variable_of(name), "").strip():
                is_split = shape_of(setting) is Shape.LIST and not text.startswith(("[", "- "))
                yield name, variable_of(name), _items(text) if is_split else text


def _without_nulls(name: str, value: Any) -> Any:
    """As Prometheus reads a key or an item with nothing after it: text is empty, and the rest is left out."""
    setting = Settings.model_fields[name]
    if shape_of(setting) is Shape.MAPPING and isinstance(value, dict):
        return {key: "" if text is None else text for key, text in value.items()}
    if not isinstance(value, list):
        return value
    model = nested_model(setting)
    kinds = {key: each.annotation for key, each in model.model_fields.items()} if model else {}

    def filled(entry: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, given in entry.items():
            if given is not None or key not in kinds:
                yield key, given
            elif isinstance(kind := kinds[key], type) and issubclass(kind, str):
                yield key, ""

    return [dict(filled(item)) if isinstance(item, dict) else item for item in value if item is not None]


def _items(text: str) -> list[str]:
    return [item.strip() for item in _ITEM.findall(text) if item.strip()]


def _structured(name: str, origin: str, given: Any) -> Any:
    """The value that the text of a flag or a variable stands for."""
    setting = Settings.model_fields[name]
    shape, is_nested = shape_of(setting), nested_model(setting) is not None
    if shape is Shape.LIST:
        if isinstance(given, str):
            return parse_yaml(given, origin).plain()
        if not is_nested:
            return given
        parsed = [parse_yaml(text, origin).plain() for text in given]
        return [item for entry in parsed for item in (entry if isinstance(entry, list) else [entry])]
    if shape is Shape.MAPPING:
        texts = [given] if isinstance(given, str) else given
        return {key: value for text in texts for key, value in _pairs(text, origin).items()}
    return given


def _pairs(text: str, origin: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return {key: node.plain() for key, node in parse_yaml(text, origin).mapping("the value").items()}
    pairs = [item.partition("=") for item in _items(text)]
    if not all(key and equals for key, equals, _ in pairs):
        raise ConfigError(f"{origin}: expected name=value, or YAML such as {{name: value}}")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _problem(details: ErrorDetails, origins: Mapping[str, str], nodes: Mapping[str, Node]) -> str:
    path = details["loc"]
    if not path:
        return _reason(details)
    name = str(path[0])
    inner = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path[1:])
    if name == "object_store_options" and not inner[1:].isidentifier():
        inner = ""
    if name in nodes and name not in origins:
        return str(nodes[name].find(path[1:]).error(f"{name}{inner}: {_reason(details)}"))
    return f"{origins.get(name, name)}{inner}: {_reason(details)}"


def _reason(details: ErrorDetails) -> str:
    path, given, message = details["loc"], details["input"], details["msg"]
    # A message that quotes its input may cut it short, or take it apart, beyond what masking can follow.
    is_url_setting = bool(path) and str(path[0]).endswith(_URL_SETTINGS)
    if is_url_setting and isinstance(given, str) and "@" in given and re.search("['\"]", message):
        return f"the address {MASK}@{given.rpartition('@')[2][:100]} is not valid"
    if details["type"] == "value_error":
        return message.removeprefix("Value error, ")
    if details["type"] == "extra_forbidden" and (model := nested_model(Settings.model_fields[str(path[0])])):
        return "unknown key" + suggestion(str(path[-1]), model.model_fields)
    if details["type"] in ("enum", "literal_error"):
        known = re.findall(r"'([^']*)'", details["ctx"]["expected"])
        return f"unknown value {str(given)[:100]!r}{suggestion(str(given), known)}"
    if details["type"] == "bool_parsing":
        return f"{given[:100]!r} is neither true nor false"
    if details["type"] in ("int_parsing", "float_parsing"):
        number = "a whole number" if details["type"] == "int_parsing" else "a number"
        return f"{given[:100]!r} is not {number}: write digits, without commas or units"
    return message.replace("Input should", "must").replace("Field required", "is missing")
