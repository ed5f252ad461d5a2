"""The fleet's definition applied to labels: the GPU that a series is of, and who holds it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import numpy_of, text_scalar
from promlake.model.fleet import definition
from promlake.model.fleet.definition import AS_SENT, CLUSTER_LABEL, HOLDER_FORMS, UTILISATION
from promlake.model.labels import METRIC_NAME, LabelColumn, LabelTable
from promlake.model.matchers import Matcher, MatchOp, matching_rows

GPU = ("cluster", "node", "gpu", "uuid")
POD = ("cluster", "team", "pod")


def selector_of(selection: definition.Selection, *matchers: Matcher) -> list[Matcher]:
    return [Matcher(METRIC_NAME, MatchOp.EQUAL, selection.metric), *selection.conditions, *matchers]


def gpus_of(labels: LabelTable) -> LabelTable:
    """Of dcgm-exporter's series: GPU, POD, `model` and `slice`. A free share has no team or pod."""
    nodes = [labels.column(name) for name in definition.NODE_LABELS]
    forms = [matching_rows(labels, form.conditions) for form in HOLDER_FORMS]
    index, uuid = map(labels.column, definition.CARD_LABELS)
    columns = {
        "cluster": labels.column(CLUSTER_LABEL),
        "node": lower_case(_first_of(nodes, [node.codes > 0 for node in nodes])),
        "gpu": index,
        "uuid": uuid,
        "model": labels.column(definition.MODEL_LABEL),
        "slice": labels.column(definition.SLICE_LABEL),
        "team": _first_of([labels.column(form.team_label) for form in HOLDER_FORMS], forms),
        "pod": _first_of([labels.column(form.pod_label) for form in HOLDER_FORMS], forms),
    }
    return LabelTable.from_columns(labels.size, columns)


def pods_of(labels: LabelTable) -> LabelTable:
    """Of kube-state-metrics' series: POD."""
    sources = map(labels.column, (CLUSTER_LABEL, AS_SENT.team_label, AS_SENT.pod_label))
    return LabelTable.from_columns(labels.size, dict(zip(POD, sources, strict=True)))


def to_percent(labels: LabelTable) -> NDArray[np.int64]:
    """The factor of each series of utilisation, and 0 for any other."""
    marks = [matching_rows(labels, selector_of(source.series)) for source in UTILISATION]
    return np.select(marks, [source.to_percent for source in UTILISATION])


def lower_case(column: LabelColumn) -> LabelColumn:
    column = column.compact()
    return LabelColumn.from_strings(pc.utf8_lower(column.values)).take(column.codes)


def keys_of(table: LabelTable, names: Iterable[str]) -> pa.Array:
    """A text for each row, by which it can be found in another table."""
    texts = (table.column(name).to_strings() for name in names)
    return pc.binary_join_element_wise(*texts, text_scalar("\0"))


def find(keys: pa.Array, among: pa.Array) -> NDArray[np.int32]:
    """The first position of each, or -1."""
    return numpy_of(pc.index_in(keys, among).fill_null(pa.scalar(-1, pa.int32())), np.int32)


def choose(columns: Sequence[LabelColumn], choices: NDArray[Any]) -> LabelColumn:
    """Row `i` comes from `columns[choices[i]]`."""
    return LabelColumn.concatenate(columns).take(choices * len(choices) + np.arange(len(choices)))


def _first_of(columns: Sequence[LabelColumn], applies: Sequence[NDArray[np.bool_]]) -> LabelColumn:
    choices = np.select(applies, range(len(columns)), len(columns))
    return choose([*columns, LabelColumn.absent(len(choices))], choices)
