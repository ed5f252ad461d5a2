"""Prometheus's relabel actions, on many label sets at once. A pattern runs once for each distinct input."""

import functools
import hashlib
import operator
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, numpy_of, offsets_of, string_buffers, text_scalar
from promlake.common.regex import anchored
from promlake.model.labels import LabelRows

from .settings import RelabelAction, RelabelRule

# Quoted text, an escape or a class, which may all hold a bracket; or the opening of a capturing group.
_REGEX_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|(?P<group>\((?:\?P?<(?P<name>\w+)>|(?!\?)))",
    re.DOTALL,
)
# As in Go, `$1x` means the group named `1x`, and a `$` that starts no reference is itself.
_REFERENCE = re.compile(r"\$(\$|\w+|\{\w+\})")


def relabel(labels: LabelRows, rules: Sequence[RelabelRule]) -> tuple[LabelRows, NDArray[np.bool_]]:
    """The new label sets, and which are kept. A set that is left with no labels is dropped."""
    is_kept = np.ones(len(labels), np.bool_)
    for rule in rules:
        match rule.action:
            case RelabelAction.KEEP | RelabelAction.DROP:
                codes, inputs = _inputs(labels, rule)
                is_kept &= _matches(inputs, rule.regex)[codes] == (rule.action is RelabelAction.KEEP)
            case RelabelAction.KEEP_EQUAL | RelabelAction.DROP_EQUAL:
                is_equal = _flags(
                    pc.equal(_joined(labels, rule), labels.column(rule.target_label).to_strings())
                )
                is_kept &= is_equal == (rule.action is RelabelAction.KEEP_EQUAL)
            case RelabelAction.LABEL_KEEP | RelabelAction.LABEL_DROP:
                wanted = _matches(labels.names, rule.regex) == (rule.action is RelabelAction.LABEL_KEEP)
                labels = _keep_labels(labels, wanted[labels.pairs])
            case RelabelAction.LABEL_MAP:
                labels = _map_names(labels, rule)
            case RelabelAction.REPLACE:
                labels = _replace(labels, rule)
            case _:
                codes, inputs = _inputs(labels, rule)
                names = pa.repeat(text_scalar(rule.target_label), len(inputs))
                labels = _set_labels(labels, np.arange(len(labels)), codes, names, _transform(inputs, rule))
    return labels, is_kept & (np.diff(labels.offsets) > 0)


def with_labels(labels: LabelRows, added: Mapping[str, str]) -> LabelRows:
    """Every set gets these, in place of any of the same name. An empty value deletes."""
    rows = np.arange(len(labels)).repeat(len(added))
    pairs = np.tile(np.arange(len(added), dtype=np.int32), len(labels))
    names, values = (pa.array(list(texts), pa.string()) for texts in (added, added.values()))
    return _set_labels(labels, rows, pairs, names, values)


def _transform(inputs: pa.StringArray, rule: RelabelRule) -> pa.StringArray:
    if rule.action is RelabelAction.LOWERCASE:
        return pc.utf8_lower(inputs)
    if rule.action is RelabelAction.UPPERCASE:
        # Go leaves ß as it is, where Arrow would make it a capital.
        parts = pc.split_pattern(inputs, "ß")
        capitals = pa.ListArray.from_arrays(parts.offsets, pc.utf8_upper(parts.values))
        return pc.binary_join(capitals, text_scalar("ß"))
    md5 = functools.partial(hashlib.md5, usedforsecurity=False)
    digests = b"".join(map(operator.methodcaller("digest"), map(md5, inputs.view(pa.binary()).to_pylist())))
    last_halves = np.frombuffer(digests, ">u8")[1::2].astype(np.uint64)
    return arrow_of(last_halves % np.uint64(rule.modulus)).cast(pa.string())


def _replace(labels: LabelRows, rule: RelabelRule) -> LabelRows:
    codes, inputs = _inputs(labels, rule)
    is_match, (names, values) = _expand(inputs, rule.regex, rule.target_label, rule.replacement)
    rows = np.flatnonzero((is_match & _is_filled(names))[codes])
    return _set_labels(labels, rows, codes[rows], names, values)


def _map_names(labels: LabelRows, rule: RelabelRule) -> LabelRows:
    is_match, (names,) = _expand(labels.names, rule.regex, rule.replacement)
    positions = np.flatnonzero((is_match & _is_filled(names))[labels.pairs])
    # Of several labels that map to one name, the last in name order wins.
    rank = numpy_of(pc.rank(labels.names, tiebreaker="dense"), np.int64)
    positions = positions[np.argsort(rank[labels.pairs[positions]], kind="stable")]
    return _set_labels(
        labels, _row_of_labels(labels)[positions], labels.pairs[positions], names, labels.values
    )


def _joined(labels: LabelRows, rule: RelabelRule) -> pa.StringArray:
    columns = [labels.column(name).to_strings() for name in rule.source_labels]
    columns = columns or [pa.repeat(text_scalar(""), len(labels))]
    return pc.binary_join_element_wise(*columns, text_scalar(rule.separator))


def _inputs(labels: LabelRows, rule: RelabelRule) -> tuple[NDArray[np.int32], pa.StringArray]:
    """The distinct joined source labels, and each set's position among them."""
    encoded = pc.dictionary_encode(_joined(labels, rule))
    return numpy_of(encoded.indices, np.int32), encoded.dictionary


def _flags(booleans: pa.BooleanArray) -> NDArray[np.bool_]:
    return numpy_of(booleans.cast(pa.uint8()), np.bool_)


def _is_filled(strings: pa.StringArray) -> NDArray[np.bool_]:
    return np.diff(string_buffers(strings)[0]) > 0


def _matches(strings: pa.StringArray, regex: str) -> NDArray[np.bool_]:
    encoded = pc.dictionary_encode(strings)
    return _flags(pc.match_substring_regex(encoded.dictionary, anchored(regex)).take(encoded.indices))


def _expand(
    strings: pa.StringArray, regex: str, *templates: str
) -> tuple[NDArray[np.bool_], list[pa.StringArray]]:
    """Which strings match, and each template filled in from each string's groups."""
    pattern, group_numbers = _with_numbered_groups(regex)
    found = pc.extract_regex(strings, pattern)
    expansions = []
    for template in templates:
        pieces: list[pa.Array | pa.Scalar] = [pa.repeat(text_scalar(""), len(strings))]
        for position, piece in enumerate(_REFERENCE.split(template)):
            if position % 2 == 0 or piece == "$":
                pieces.append(text_scalar(piece))
            elif (number := group_numbers.get(piece.strip("{}"))) is not None:
                pieces.append(found.field(number))
        expansions.append(pc.binary_join_element_wise(*pieces, text_scalar(""), null_handling="replace"))
    return _flags(found.is_valid()), expansions


@functools.lru_cache(maxsize=1024)
def _with_numbered_groups(regex: str) -> tuple[str, dict[str, int]]:
    """Arrow extracts only named groups, so name them all. Also says which group a reference means."""
    numbers, count = {"0": 0}, 0

    def rename(token: re.Match[str]) -> str:
        nonlocal count
        if token["group"] is None:
            return token[0]
        count += 1
        numbers[str(count)] = count
        numbers.setdefault(token["name"] or "0", count)
        return f"(?P<g{count}>"

    return f"(?P<g0>{anchored(_REGEX_TOKEN.sub(rename, regex))})", numbers


def _row_of_labels(labels: LabelRows) -> NDArray[np.int64]:
    return np.repeat(np.arange(len(labels)), np.diff(labels.offsets))


def _keep_labels(labels: LabelRows, wanted: NDArray[np.bool_]) -> LabelRows:
    return LabelRows(offsets_of(wanted)[labels.offsets], labels.pairs[wanted], labels.names, labels.values)


def _set_labels(
    labels: LabelRows,
    rows: NDArray[np.int64],
    pairs: NDArray[np.int32],
    names: pa.StringArray,
    values: pa.StringArray,
) -> LabelRows:
    """Give set `rows[i]` the pair numbered `pairs[i]`. Later ones win, and an empty value deletes."""
    if len(rows) == 0:
        return labels
    pairs = np.concatenate([labels.pairs, pairs + np.int32(len(labels.names))])
    rows = np.concatenate([_row_of_labels(labels), rows])
    names, values = pa.concat_arrays([labels.names, names]), pa.concat_arrays([labels.values, values])
    keys = rows << 32 | numpy_of(pc.dictionary_encode(names).indices, np.int32)[pairs]
    order = np.argsort(keys, kind="stable")
    winners = order[np.diff(keys[order], append=-1) != 0]
    winners = winners[_is_filled(values)[pairs[winners]]]
    offsets = offsets_of(np.bincount(rows[winners], minlength=len(labels)))
    return LabelRows(offsets, pairs[winners], names, values).take(np.arange(len(labels)))
