"""Queries that differ only in the values of their matchers, such as a panel's for each node, share a parse.

The values must also have the same lengths, since messages give positions in the text.
"""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from promlake.model.matchers import Matcher

from .nodes import Call, Expr, Position, VectorSelector

# Only values that cannot change whether a query is valid: none matches "", and none is slow to compile.
_WORD = r"(?:[\w:/@,=-]|\\\\[.:/-])++"
_WORDS = rf"{_WORD}(?:\|{_WORD})*+"
# Grafana leaves the dots of a single value unescaped.
_NAME = r"[\w.:/@,=-]{1,256}+"
_PATTERN = rf"{_WORDS}|\({_WORDS}\)|(?:\(\?i\))?(?:{_NAME}|\\\\Q{_NAME}\\\\E)"
_VALUE = re.compile(rf'"((?<==")[^"\\\n]++|(?<=~")(?:{_PATTERN}))"')
_OPERANDS = frozenset({"expr", "param", "lhs", "rhs", "selector"})


def split_values(text: str) -> tuple[Hashable, list[str]]:
    """What the queries of one shape have in common, and what seem to be this one's values, as written."""
    parts = _VALUE.split(text) if text.isascii() else [text]
    values = parts[1::2]
    return (*parts[::2], *map(len, values)), values


class Shape(NamedTuple):
    """`tree` was parsed with these `values`, which gave these of its `matchers`."""

    tree: Expr
    values: list[str]
    matchers: list[Matcher]

    @classmethod
    def of(cls, text: str, tree: Expr, matchers: Mapping[Position, Matcher]) -> "Shape | None":
        """`matchers` go by where their values start. None if a seeming value is something else."""
        found = list(_VALUE.finditer(text)) if text.isascii() else []
        starts = (value.start() for value in found)
        positions = [(text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)) for at in starts]
        if not all(position in matchers for position in positions):
            return None
        return cls(tree, [value[1] for value in found], [matchers[position] for position in positions])

    def filled(self, values: list[str]) -> Expr:
        changed = {}
        for matcher, old, new in zip(self.matchers, self.values, values, strict=True):
            if new != old:
                changed[id(matcher)] = Matcher(matcher.name, matcher.op, new.replace("\\\\", "\\"))
        return _with_matchers(self.tree, changed) if changed else self.tree


def _with_matchers(expr: Expr, changed: Mapping[int, Matcher]) -> Expr:
    """Like `dataclasses.replace` at every level, but nothing is worked out again."""
    copy = object.__new__(type(expr))
    fields = vars(copy)
    fields.update(vars(expr))
    if isinstance(expr, VectorSelector):
        fields["matchers"] = tuple(map(changed.get, map(id, expr.matchers), expr.matchers))
    elif isinstance(expr, Call):
        fields["args"] = tuple([_with_matchers(argument, changed) for argument in expr.args])
    else:
        for name in _OPERANDS.intersection(fields):
            fields[name] = fields[name] and _with_matchers(fields[name], changed)
    return copy
