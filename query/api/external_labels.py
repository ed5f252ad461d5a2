"""Adds `external_labels` to series that leave for another Prometheus."""

import functools
from collections.abc import Mapping

import pyarrow as pa

from promlake.model.labels import LabelColumn, LabelTable


def with_external_labels(labels: LabelTable, external: Mapping[str, str]) -> LabelTable:
    """A series that has such a label keeps its own value."""

    def load(name: str) -> LabelColumn:
        column = labels.compact_column(name)
        filled = pa.concat_arrays([pa.array([external[name]], pa.string()), column.values[1:]])
        return LabelColumn.from_strings(filled).take(column.codes)

    return labels.overlaid(LabelTable(labels.size, filter(external.get, external), functools.cache(load)))
