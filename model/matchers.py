"""Label matchers. A matcher runs once over a label's distinct values, never once per series."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import StringBuffers, string_buffers
from promlake.common.errors import OverLimitError
from promlake.common.jit import I32, U8, MutBools, brief_kernel
from promlake.common.lazy import lazy
from promlake.common.regex import Regex

from .dictionaries import find_string
from .labels import ONLY_EMPTY, LabelTable

# Grafana spells a multi-value variable as (a|b|...), with punctuation escaped. That is a set, not a pattern.
_LITERALS = re.compile(r"(?:[^\\.+*?()\[\]{}^$]++|\\[!-/:-@\[-`{}~])*+")
_ESCAPE = re.compile(r"\\(.)")
_MOST_COMBINED_MATCHERS = 1_000_000


class MatchOp(StrEnum):
    EQUAL = "="
    NOT_EQUAL = "!="
    REGEX = "=~"
    NOT_REGEX = "!~"


_EQUALITIES, _NEGATIONS = (MatchOp.EQUAL, MatchOp.NOT_EQUAL), (MatchOp.NOT_EQUAL, MatchOp.NOT_REGEX)


@dataclass(frozen=True, init=False)
class Matcher:
    """Raises BadInputError for an invalid regular expression. A missing label matches as "".

    If it accepts just one value, which is not "", `pair` has its name and that value.
    """

    name: str
    op: MatchOp
    value: str
    is_negated: bool = field(init=False, compare=False, repr=False)
    is_pattern: bool = field(init=False, compare=False, repr=False)
    pair: tuple[str, str] | None = field(init=False, compare=False, repr=False)

    def __init__(self, name: str, op: MatchOp, value: str) -> None:
        is_negated = op in _NEGATIONS
        listed = value if op in _EQUALITIES else _unescaped_literals(value)
        is_one = listed and not is_negated and (op in _EQUALITIES or "|" not in listed)
        vars(self).update(
            name=name,
            op=op,
            value=value,
            is_negated=is_negated,
            is_pattern=listed is None,
            pair=(name, listed) if is_one else None,
        )
        if listed is None:
            _ = self._regex

    @lazy
    def _regex(self) -> Regex:
        return Regex.whole(self.value)

    @lazy
    def literals(self) -> pa.StringArray | None:
        """The values that it names, unless it is a real pattern."""
        if self.op in _EQUALITIES:
            return pa.array([self.value], pa.string())
        listed = _unescaped_literals(self.value)
        return None if listed is None else pc.split_pattern(pa.array([listed], pa.string()), "|").values

    @lazy
    def matches_empty(self) -> bool:
        if self.pair or self.op in _EQUALITIES:
            return bool(self.value) == self.is_negated
        return bool(self.accepts(ONLY_EMPTY)[0])

    @lazy
    def _literal_buffers(self) -> StringBuffers | None:
        if self.pair or self.op in _EQUALITIES:
            text = (self.pair[1] if self.pair else self.value).encode()
            return np.array([0, len(text)], np.int32), np.frombuffer(text, np.uint8)
        return None if self.literals is None else string_buffers(self.literals)

    def matches(self, value: str) -> bool:
        return bool(self.accepts(pa.array([value], pa.string()))[0])

    def accepts(
        self, sorted_values: pa.StringArray, buffers: StringBuffers | None = None
    ) -> NDArray[np.bool_]:
        """Which of these sorted, distinct values match. A caller that keeps their buffers may pass them."""
        work.checkpoint()
        offsets, data = buffers or string_buffers(sorted_values)
        found = np.zeros(len(offsets) - 1, np.bool_)
        if self._literal_buffers is not None:
            _mark_present(*self._literal_buffers, offsets, data, found)
        elif self.value in (".*", ".+"):
            found[:] = self.value == ".*" or np.diff(offsets) > 0
        else:
            found = self._regex.matches(sorted_values)
        return ~found if self.is_negated else found


Selector = Sequence[Matcher]


def _unescaped_literals(pattern: str) -> str | None:
    """With `|` between them. None if it is a real pattern."""
    if pattern.startswith("(") and pattern.endswith(")"):
        pattern = pattern[1:-1].removeprefix("?:")
    if not _LITERALS.fullmatch(pattern):
        return None
    return _ESCAPE.sub(r"\1", pattern) if "\\\\" in pattern else pattern.replace("\\", "")


def intersect(these: Sequence[Selector], those: Sequence[Selector]) -> Sequence[Selector]:
    """What is in both unions. As for a reader, a union of no selectors has every series."""
    if not these or not those:
        return these or those
    if len(these) == len(those) == 1:
        return [(*these[0], *those[0])]
    matchers = len(those) * sum(map(len, these)) + len(these) * sum(map(len, those))
    if max(matchers, len(these) * len(those)) > _MOST_COMBINED_MATCHERS:
        raise OverLimitError(
            f"The selectors and their filters combine into more than {_MOST_COMBINED_MATCHERS:,} matchers. "
            "Join some with a regular expression."
        )
    return [(*this, *that) for this in these for that in those]


def matching_any(labels: LabelTable, selectors: Sequence[Selector]) -> NDArray[np.bool_]:
    matched = np.full(labels.size, not selectors)
    for selector in selectors:
        matched |= matching_rows(labels, selector)
    return matched


def matching_rows(labels: LabelTable, selector: Selector) -> NDArray[np.bool_]:
    matched = np.ones(labels.size, np.bool_)
    for matcher in selector:
        column = labels.column(matcher.name)
        if matcher.is_pattern and len(column.values) > labels.size + 1:
            column = column.compact()
        matched &= matcher.accepts(column.values)[column.codes]
    return matched


@brief_kernel
def _mark_present(wanted_offsets: I32, wanted: U8, offsets: I32, data: U8, found: MutBools) -> None:
    for i in range(len(wanted_offsets) - 1):
        position = find_string(offsets, data, wanted_offsets, wanted, i)
        if position >= 0:
            found[position] = True
