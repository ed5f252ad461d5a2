"""What kube-state-metrics says about the pods that hold GPUs. The index alone answers."""

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.model.fleet import definition
from promlake.model.labels import LabelColumn, LabelTable
from promlake.query.sql.source.selecting import Span
from promlake.storage.read.reader import Reader

from .naming import POD, choose, find, keys_of, pods_of, selector_of
from .runs import LONGEST_INTERVAL_MS

_BYTES_A_SERIES = 400


def jobs_of(reader: Reader, holders: LabelTable, span_ms: Span) -> LabelColumn:
    owners, found = _find_pods(reader, definition.OWNERS, holders, span_ms)
    pods = holders.column("pod")
    return (
        choose([pods, owners.column(definition.JOB_LABEL).take(found)], found >= 0) if len(owners) else pods
    )


def are_placeholders(reader: Reader, holders: LabelTable, span_ms: Span) -> NDArray[np.bool_]:
    return _find_pods(reader, definition.PLACEHOLDERS, holders, span_ms)[1] >= 0


def _find_pods(
    reader: Reader, wanted: definition.Selection, holders: LabelTable, span_ms: Span
) -> tuple[LabelTable, NDArray[np.int32]]:
    """The labels of those series, and each holder's row among them or -1."""
    # The two exporters do not learn of a pod's start or end at the same moment.
    start_ms, end_ms = span_ms[0] - LONGEST_INTERVAL_MS, span_ms[1] + LONGEST_INTERVAL_MS
    labels = reader.select([selector_of(wanted)], start_ms, end_ms).labels
    work.reserve(len(labels) * _BYTES_A_SERIES)
    return labels, find(keys_of(holders, POD), keys_of(pods_of(labels), POD))
