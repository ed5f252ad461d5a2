"""`label_replace` and `label_join`, which work on distinct label values rather than on series."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import offsets_of, string_buffers, strings_of
from promlake.common.cache import Cache
from promlake.common.errors import BadInputError, ExecutionError
from promlake.common.jit import I32, U8, MutI64, MutU8, kernel
from promlake.common.regex import Regex
from promlake.common.units import KIB, MIB
from promlake.model.labels import METRIC_NAME, MOST_PACKED_SETS, LabelColumn, LabelTable
from promlake.model.labels.column import SMALL_TEXT_BYTES, text_size
from promlake.query.engine import labelsets
from promlake.query.engine.context import Context
from promlake.query.engine.encoding.texts import copy
from promlake.query.engine.kernels.integers import signed
from promlake.query.engine.labelsets import DROP_MARK
from promlake.query.promql.literals import valid_utf8

from .base import Operator
from .renaming import Renamed, rename

_REFERENCE = re.compile(r"\$(?:\$|\{(\w+)\}|(\w+))")
_GROUP_NUMBER = re.compile(r"0|[1-9][0-9]{0,7}")
# Arrow's strings have 32-bit offsets.
_MAX_COLUMN_BYTES = 1 << 30


class _Replacements(NamedTuple):
    """For each of a label's values, whether it matches, and if so what it becomes."""

    matched: NDArray[np.bool_]
    column: LabelColumn


# A node's panels all rewrite the same few values, and Arrow compiles the pattern anew at each call.
_remembered: Cache[_Replacements] = Cache(MIB)
_REMEMBERED_BYTES = KIB


def is_label_name(name: str) -> bool:
    return bool(name) and valid_utf8(name) == name


def label_replace(vector: Operator, target: str, template: str, source: str, pattern: str) -> Operator:
    try:
        regex = Regex.whole(valid_utf8(pattern))
    except BadInputError:
        raise ExecutionError(
            f"invalid regular expression in label_replace(): {valid_utf8(pattern)}"
        ) from None
    check_name(target, "destination", "label_replace")
    labels, context = vector.labels, vector.context
    column = labels.compact_column(source) if source else LabelColumn.absent(labels.size)
    found = _replacements(context, regex, valid_utf8(template), column.values)
    matched, replaced = found.matched[column.codes], found.column.take(column.codes)
    if not matched.all():
        kept = labels.column(target)
        with _new_text(context, kept.used_bytes() + replaced.values.nbytes):
            both = LabelColumn.concatenate([kept.compact(), replaced])
        replaced = both.take(np.arange(labels.size) + matched * labels.size)
    return _set_label(vector, target, replaced, matched)


def _replacements(context: Context, regex: Regex, template: str, values: pa.StringArray) -> _Replacements:
    key_bytes = len(regex.pattern) + len(template) + text_size(values)
    key = (
        (regex.pattern, template, *values.view(pa.binary()).to_pylist())
        if key_bytes <= _REMEMBERED_BYTES
        else None
    )
    if (found := _remembered.get(key)) is not None:
        return found
    parts, matched = _parse_template(template, regex), regex.matches(values)
    copies = sum(isinstance(part, int) for part in parts)
    text = "".join(part for part in parts if isinstance(part, str))
    if copies:
        size_bytes = len(text.encode()) * len(values) + copies * values.nbytes
        with _new_text(context, size_bytes):
            column = _column_of(regex.expand(values, parts, size_bytes))
    else:
        column = labelsets.constant_column(len(values), text) if text else LabelColumn.absent(len(values))
    found = _Replacements(matched, column)
    if key is not None and column.size_bytes <= 4 * _REMEMBERED_BYTES:
        _remembered.put(key, found, column.size_bytes + sum(map(sys.getsizeof, (key, *key, matched))))
    return found


def label_join(vector: Operator, target: str, separator: str, sources: Sequence[str]) -> Operator:
    for source in sources:
        check_name(source, "source", "label_join")
    check_name(target, "destination", "label_join")
    labels, context = vector.labels, vector.context
    joined = LabelColumn.absent(labels.size)
    if len(sources) == 1:
        joined = labels.column(sources[0])
    elif sources:
        groups = labelsets.group(labels, sources)
        between = np.frombuffer(valid_utf8(separator).encode(), np.uint8)
        lengths, columns = np.full(groups.size, len(between) * (len(sources) - 1)), {}
        for name, count in Counter(filter(labels.has, sources)).items():
            context.checkpoint()
            columns[name] = labels.column(name).take(groups.firsts)
            lengths += np.int64(count) * columns[name].value_bytes()
        offsets, absent = offsets_of(lengths), LabelColumn.absent(groups.size)
        with _new_text(context, offsets.item(-1) + 8 * len(columns) * groups.size):
            data, cursors = np.empty(offsets[-1], np.uint8), offsets[:-1].copy()
            for number, name in enumerate(sources):
                context.checkpoint()
                column, before = columns.get(name, absent), between if number else between[:0]
                _append_values(before, column.codes, *string_buffers(column.values), cursors, data)
            joined = _column_of(strings_of(offsets.astype(np.int32), data)).take(groups.ids)
            del data
    return _set_label(vector, target, joined, np.ones(labels.size, np.bool_))


@kernel
def _append_values(before: U8, codes: I32, offsets: I32, data: U8, cursors: MutI64, out: MutU8) -> None:
    """Write `before` and each row's value at its cursor, and move that on."""
    for row in range(len(codes)):
        at = copy(before, signed(0), len(before), out, cursors[row])
        cursors[row] = copy(data, signed(offsets[codes[row]]), signed(offsets[codes[row] + 1]), out, at)


def _column_of(strings: pa.StringArray) -> LabelColumn:
    """For a few, one kernel is quicker than Arrow's several calls."""
    if len(strings) > MOST_PACKED_SETS or text_size(strings) > SMALL_TEXT_BYTES:
        return LabelColumn.from_strings(strings)
    unsorted = LabelColumn(np.arange(len(strings), dtype=np.int32), strings)
    return LabelColumn.united([LabelColumn.absent(0), unsorted])


def check_name(name: str, role: str, function: str) -> None:
    if not is_label_name(name):
        raise ExecutionError(f"invalid {role} label name in {function}(): {valid_utf8(name)}")


@contextmanager
def _new_text(context: Context, size_bytes: int) -> Iterator[None]:
    """Nested calls can double a value's length at each level. Making it distinct takes several copies."""
    context.meter.reserve(size_bytes)
    if size_bytes > _MAX_COLUMN_BYTES:
        raise ExecutionError(
            "the new label's values would take over 1 GiB: make them shorter, or select fewer series"
        )
    with context.meter.holding(4 * size_bytes):
        yield


def _set_label(vector: Operator, name: str, column: LabelColumn, changed: np.ndarray) -> Operator:
    labels: LabelTable = vector.labels
    vector.context.meter.reserve(column.codes.nbytes)
    columns = {name: column}
    if name == METRIC_NAME and DROP_MARK in labels.names:
        marks = labels.column(DROP_MARK)
        columns[DROP_MARK] = LabelColumn(marks.codes * ~changed, marks.values)
    relabelled = labels.with_columns(columns)
    if len(columns) == 1 and labelsets.are_constant(labels, [name]):
        return Renamed(vector, relabelled)
    return rename(vector, relabelled)


def _parse_template(template: str, regex: Regex) -> list[str | int]:
    """Text and group numbers, from Go's `$1`, `${name}` and `$$`. An unknown group is empty."""
    parts: list[str | int] = []
    position = 0
    for reference in _REFERENCE.finditer(template):
        work.checkpoint()
        parts.append(template[position : reference.start()])
        position = reference.end()
        name = reference[1] or reference[2]
        if name is None:
            parts.append("$")
        elif _GROUP_NUMBER.fullmatch(name):
            parts.append(int(name) if int(name) <= regex.group_count else "")
        else:
            parts.append(regex.group_numbers.get(name, ""))
    return [*parts, template[position:]]
