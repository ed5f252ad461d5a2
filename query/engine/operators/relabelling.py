"""`label_replace` and `label_join`, which work on distinct label values rather than on series."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from promlake.common import work
from promlake.common.arrays import text_scalar
from promlake.common.errors import BadInputError, ExecutionError
from promlake.common.regex import Regex
from promlake.model.labels import METRIC_NAME, LabelColumn, LabelTable
from promlake.query.engine import labelsets
from promlake.query.engine.context import Context
from promlake.query.engine.labelsets import DROP_MARK
from promlake.query.promql.literals import valid_utf8

from .base import Operator
from .renaming import Renamed, rename

_REFERENCE = re.compile(r"\$(?:\$|\{(\w+)\}|(\w+))")
_GROUP_NUMBER = re.compile(r"0|[1-9][0-9]{0,7}")
_JOINED_PER_CALL = 1 << 22
# Arrow's strings have 32-bit offsets.
_MAX_COLUMN_BYTES = 1 << 30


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
    parts = _parse_template(valid_utf8(template), regex)
    matched = regex.matches(column.values)[column.codes]
    copies = sum(isinstance(part, int) for part in parts)
    text = "".join(part for part in parts if isinstance(part, str))
    if copies:
        size_bytes = len(text.encode()) * len(column.values) + copies * column.values.nbytes
        with _new_text(context, size_bytes):
            expanded = regex.expand(column.values, parts, size_bytes)
            replaced = LabelColumn.from_strings(expanded).take(column.codes)
            del expanded
    else:
        replaced = labelsets.constant_column(labels.size, text) if text else LabelColumn.absent(labels.size)
    if not matched.all():
        kept = labels.column(target)
        with _new_text(context, kept.used_bytes() + replaced.values.nbytes):
            both = LabelColumn.concatenate([kept.compact(), replaced])
        replaced = both.take(np.arange(labels.size) + matched * labels.size)
    return _set_label(vector, target, replaced, matched)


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
        separator, uses = valid_utf8(separator), Counter(filter(labels.has, sources))
        size_bytes = len(separator.encode()) * (len(sources) - 1) * groups.size
        columns = {}
        for name, count in uses.items():
            context.checkpoint()
            columns[name] = labels.column(name).take(groups.firsts)
            size_bytes += count * int(columns[name].value_bytes().sum())
        with _new_text(context, size_bytes + 8 * len(uses) * groups.size):
            texts = {name: column.to_strings() for name, column in columns.items()}
            pieces, nothing = [], LabelColumn.absent(groups.size).to_strings()
            step = max(_JOINED_PER_CALL // len(sources), 1)
            for first in range(0, groups.size, step):
                context.checkpoint()
                some = (texts.get(name, nothing)[first : first + step] for name in sources)
                pieces.append(pc.binary_join_element_wise(*some, text_scalar(separator)))
            strings = pa.concat_arrays([nothing[:0], *pieces])
            del texts, pieces
            joined = LabelColumn.from_strings(strings).take(groups.ids)
            del strings
    return _set_label(vector, target, joined, np.ones(labels.size, np.bool_))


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
