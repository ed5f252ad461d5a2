"""YAML with the file and line of every value, within limits of size, nesting and alias expansion.

Scalars stay the text that was written: `yes`, `1.10` and `010` mean what the reader of that key decides.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from .errors import BadInputError
from .units import MIB, format_bytes

MAX_FILE_BYTES = 16 * MIB
MAX_DEPTH = 40
# Both are counted with every alias expanded.
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 4 * MAX_FILE_BYTES

_NULL_TAG = "tag:yaml.org,2002:null"


class ConfigError(BadInputError):
    """Mistakes in files that people write: one line each, starting with the file and line."""


def suggestion(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of a short list."""
    by_spelling = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word[:100].lower().replace("-", "_"), by_spelling, n=1)
    if nearest:
        return f"; did you mean {by_spelling[nearest[0]]!r}?"
    return f"; expected one of: {', '.join(known)}" if 0 < len(known) <= 12 else ""


@dataclass(frozen=True)
class Node:
    """One of PyYAML's nodes, and where it was written. A value in a mapping has the line of its key."""

    file: str
    line: int
    parsed: yaml.Node

    @cached_property
    def value(self) -> str | list[Node] | dict[str, Node] | None:
        """None for an empty value or `null`. Keys are checked here, so not in the parts that nobody reads."""
        content = self.parsed.value
        if isinstance(self.parsed, yaml.MappingNode):
            entries: dict[str, Node] = {}
            for key, value in content:
                entry = Node(self.file, _line_of(key), value)
                name = Node(self.file, entry.line, key).text("a key")
                if (first := entries.setdefault(name, entry)) is not entry:
                    raise entry.error(f"{name[:100]!r} is given twice, also on line {first.line}")
            # PyYAML's own merging can let a later mapping win over an earlier one.
            if merged := entries.pop("<<", None):
                for source in merged.value if isinstance(merged.value, list) else [merged]:
                    entries = source.mapping("what follows <<") | entries
            return entries
        if isinstance(self.parsed, yaml.SequenceNode):
            return [Node(self.file, _line_of(item), item) for item in content]
        return None if self.parsed.tag == _NULL_TAG else content

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.file}:{self.line}: {message}")

    def text(self, what: str) -> str:
        """This scalar; "" if it is empty. `what` names it in the error."""
        if isinstance(self.value, list | dict):
            hint = ": put quotes around text that starts with { or [" if self.value else ""
            raise self.error(f"{what} must be text, not {self._kind()}{hint}")
        return self.value or ""

    def sequence(self, what: str) -> list[Node]:
        """Without empty items, as Prometheus reads a list."""
        if isinstance(self.value, str | dict):
            raise self.error(f"{what} must be a list, not {self._kind()}: start each item with '- '")
        return [item for item in self.value or [] if item.value is not None]

    def mapping(self, what: str, known: Collection[str] | None = None) -> dict[str, Node]:
        """These keys and values. A key outside `known` is an error with a suggestion."""
        if isinstance(self.value, str | list):
            raise self.error(f"{what} must be 'key: value' lines, not {self._kind()}")
        entries = self.value or {}
        for key, node in entries.items():
            if known is not None and key not in known:
                raise node.error(f"unknown key {key[:100]!r} in {what}{suggestion(key, known)}")
        return entries

    def plain(self) -> Any:
        """Dicts, lists, strings and None, such as pydantic validates."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def find(self, path: Iterable[str | int]) -> Node:
        """The deepest node along keys and positions, such as the `loc` of a pydantic error."""
        node = self
        for step in path:
            if isinstance(node.value, dict) and isinstance(step, str):
                node = node.value.get(step, node)
            elif isinstance(node.value, list) and isinstance(step, int):
                node = next(islice(node.sequence("a list"), step, None), node)
        return node

    def _kind(self) -> str:
        if isinstance(self.value, str):
            return "text"
        return "a list" if isinstance(self.value, list) else "a mapping"


def load_yaml(path: Path) -> Node:
    """Read a file with one document. Raises ConfigError."""
    return _only(load_documents(path), str(path))


def load_documents(path: Path) -> list[Node]:
    """Raises ConfigError."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than {format_bytes(MAX_FILE_BYTES)}; split it into several files")
    return _parse_documents(data, str(path))


def parse_yaml(source: bytes | str, file: str) -> Node:
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    return _only(_parse_documents(data, file), file)


def _only(documents: list[Node], file: str) -> Node:
    if len(documents) > 1:
        raise documents[1].error("a second document starts here; remove the '---' or use two files")
    return documents[0] if documents else Node(file, 1, yaml.ScalarNode(_NULL_TAG, ""))


def _parse_documents(data: bytes, file: str) -> list[Node]:
    try:
        return _Loader(data, file).documents()
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(
            f"{file}:{line}: this is not UTF-8 text that YAML allows ({error.reason}); save it as plain UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data, file) from None


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes, file: str) -> ConfigError:
    """PyYAML's message, with the likely cause where the line shows one."""
    lines = [line.decode(errors="replace") for line in data.splitlines()]
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    line = lines[number]
    indent = line[: len(line) - len(line.lstrip())]
    if "\t" in indent or "\xa0" in indent:
        found = "a tab" if "\t" in indent else "a no-break space"
        return ConfigError(f"{file}:{number + 1}: this line is indented with {found}; YAML needs spaces")
    message = f"invalid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" {error.context} that starts on line {error.context_mark.line + 1}"
    if any(":\xa0" in nearby for nearby in lines[max(number - 1, 0) : number + 1]):
        message += "; a colon here or on the line above is followed by a no-break space, not a space"
    elif line.startswith("```"):
        message += "; remove this Markdown fence"
    elif re.search(r":\s+(?:[{\[@`%*]|[^'\"].*: )", line):
        message += "; put quotes around a value that starts with punctuation or holds ': '"
    return ConfigError(f"{file}:{number + 1}: {message}")


def _line_of(parsed: Any) -> int:
    return parsed.start_mark.line + 1


class _Loader(Composer, yaml.CSafeLoader):
    """PyYAML's parser in C, under its composer in Python, which can stop as soon as a limit is passed."""

    def __init__(self, data: bytes, file: str) -> None:
        yaml.CSafeLoader.__init__(self, data)
        Composer.__init__(self)
        self._file = file
        self._depth = self._values = self._characters = 0

    def documents(self) -> list[Node]:
        """Empty ones, as a stray `---` makes, do not count."""
        roots: list[Any] = [self.get_node() for _ in iter(self.check_node, False)]
        return [Node(self._file, _line_of(root), root) for root in roots if root.tag != _NULL_TAG]

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            target = self.anchors.get(event.anchor or "")
            if target is None or target.end_mark is None:
                raise self._error(event, f"*{event.anchor} refers to no complete &{event.anchor} above it")
            self._count_expanded(event, target, self._depth)
        else:
            self._count(event, getattr(event, "value", ""), self._depth)
            # YAML and Prometheus let an anchor be defined again, and PyYAML does not.
            self.anchors.pop(event.anchor, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_expanded(self, alias: yaml.AliasEvent, node: yaml.Node, depth: int) -> None:
        if isinstance(node, yaml.ScalarNode):
            return self._count(alias, node.value, depth)
        self._count(alias, "", depth)
        for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            self._count_expanded(alias, child, depth + 1)

    def _count(self, event: yaml.Event, text: str, depth: int) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise self._error(
                event,
                f"over {MAX_VALUES:,} values or {format_bytes(MAX_CHARACTERS)} once aliases are expanded; "
                "use fewer nested aliases, or several files",
            )

    def _error(self, where: yaml.Event | yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self._file}:{_line_of(where)}: {message}")
