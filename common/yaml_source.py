"""YAML as people save it, with the file and line of every value.

Scalars stay the text that was written: `yes`, `1.10` and `010` mean what the reader of that key decides.
"""

from __future__ import annotations

import codecs
import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .errors import BadInputError
from .units import MIB, format_bytes

MAX_FILE_BYTES = 16 * MIB
MAX_DEPTH = 40
# Both are counted with every alias expanded.
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 4 * MAX_FILE_BYTES

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_MERGE_KEY = "<<"
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class ConfigError(BadInputError):
    """Mistakes in files that people write: one line each, starting with the file and line."""


def suggestion(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of a short list."""
    by_spelling = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word[:100].lower().replace("-", "_"), by_spelling, n=1)
    if nearest:
        return f"; did you mean {by_spelling[nearest[0]]!r}?"
    return f"; expected one of: {', '.join(known)}" if 0 < len(known) <= 12 else ""


@dataclass(frozen=True, slots=True)
class Node:
    """A value and where it was written. `value` is None for an empty value or `null`.

    A value in a mapping has the line of its key.
    """

    file: str
    line: int
    value: str | list[Node] | dict[str, Node] | None

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.file}:{self.line}: {message}")

    def text(self, what: str) -> str:
        """This scalar; "" if it is empty. `what` names it in the error."""
        if isinstance(self.value, list | dict):
            hint = ": put quotes around text that starts with { or [" if self.value else ""
            raise self.error(f"{what} must be text, not {self._kind()}{hint}")
        return self.value or ""

    def sequence(self, what: str) -> list[Node]:
        if isinstance(self.value, str | dict):
            raise self.error(f"{what} must be a list, not {self._kind()}: start each item with '- '")
        return self.value or []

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
            elif isinstance(node.value, list) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
        return node

    def _kind(self) -> str:
        return (
            "text"
            if isinstance(self.value, str)
            else "a list"
            if isinstance(self.value, list)
            else "a mapping"
        )


def load_yaml(path: Path) -> Node:
    """Read a file with one document. Raises ConfigError."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than {format_bytes(MAX_FILE_BYTES)}; split it into several files")
    return parse_yaml(decode_text(data, str(path)), str(path))


def parse_yaml(text: str, file: str) -> Node:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if unprintable := _UNPRINTABLE.search(text):
        line = text.count("\n", 0, unprintable.start()) + 1
        raise ConfigError(f"{file}:{line}: YAML does not allow the control character {unprintable[0]!r}")
    try:
        return _Builder(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), file).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None


def decode_text(data: bytes, file: str) -> str:
    encoding = next((name for mark, name in _ENCODING_OF_MARK.items() if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> ConfigError:
    lines = text.split("\n")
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


class _Builder:
    """Builds nodes from the parser's events. An alias shares its anchor's node, and is charged in full."""

    def __init__(self, events: Iterator[yaml.Event], file: str) -> None:
        self._events = events
        self._file = file
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def document(self) -> Node:
        root = Node(self._file, 1, None)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    raise node.error("a second document starts here; remove the '---' or use two files")
        return root

    def _node(self, event: Any, depth: int) -> Node:
        here = Node(self._file, event.start_mark.line + 1, None)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f"*{event.anchor} refers to no complete &{event.anchor} above it")
            node, *size = self._anchors[event.anchor]
            self._charge(here, size[0], size[1], depth + size[2])
            return node
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._charge(here, 1, len(getattr(event, "value", "")), depth)
        value: str | list[Node] | dict[str, Node] | None
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = list(self._children(depth))
        else:
            value = self._mapping(depth)
        node = Node(here.file, here.line, value)
        if event.anchor:
            added = (self._values - values, self._characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = (node, *added)
        self._deepest = max(self._deepest, deepest)
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        children = self._children(depth)
        for key_node, node in zip(children, children, strict=False):
            key = key_node.text("a key")
            if key == _MERGE_KEY:
                for source in node.value if isinstance(node.value, list) else [node]:
                    merged = source.mapping("what follows <<") | merged
            elif key in entries:
                raise key_node.error(f"{key[:100]!r} is given twice, also on line {entries[key].line}")
            else:
                entries[key] = Node(self._file, key_node.line, node.value)
        return merged | entries

    def _charge(self, here: Node, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise here.error(f"nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise here.error(
                f"over {MAX_VALUES:,} values or {format_bytes(MAX_CHARACTERS)} once aliases are expanded; "
                "use fewer nested aliases, or several files"
            )
