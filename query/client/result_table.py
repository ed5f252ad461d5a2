"""A PromQL reply as a table: a column for each label, then `ts` and `value`, and a row for each point."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from promlake.model.tables import TIMESTAMP
from promlake.query.flat_labels import column_names
from promlake.query.sql.messages import Summary

_OWN_COLUMNS = ("ts", "value", "histogram")
_ANNOTATION = re.compile(r"PromQL warning: |\d+ more warning annotations omitted")


def result_table(data: Mapping[str, Any]) -> pa.Table:
    """`data` is the reply's field of that name. Native histograms add a `histogram` column, as JSON."""
    kind, result = data["resultType"], data["result"]
    if kind == "string":
        return pa.table({"ts": _times([result]), "value": [result[1]]})
    series = [{"metric": {}, "value": result}] if kind == "scalar" else result

    owners, points = _points(series, "value")
    values = pa.array(list(map(itemgetter(1), points)), pa.string()).cast(pa.float64())
    table = pa.table({"ts": _times(points), "value": values})
    histogram_owners, points = _points(series, "histogram")
    if points:
        texts = pa.array(map(orjson.dumps, map(itemgetter(1), points)), pa.string())
        histograms = pa.table({"ts": _times(points), "histogram": texts})
        table = pa.concat_tables([table, histograms], promote_options="default")
        owners = np.concatenate([owners, histogram_owners])
        order = np.lexsort((table["ts"].to_numpy(), owners))
        table, owners = table.take(order), owners[order]

    label_sets = [one["metric"] for one in series]
    for position, (label, column) in enumerate(column_names(set().union(*label_sets), _OWN_COLUMNS).items()):
        values = pa.array([labels.get(label) for labels in label_sets], pa.string())
        table = table.add_column(position, column, values.take(owners))
    return table


def is_annotation(warning: str) -> bool:
    """PromQL's remarks on an expression. Every other warning says that samples may be missing."""
    return _ANNOTATION.match(warning) is not None


def summary_of(reply: Mapping[str, Any]) -> Summary:
    return Summary(
        gaps="; ".join(text for text in reply.get("warnings", ()) if not is_annotation(text)) or None
    )


def _points(series: Sequence[Mapping[str, Any]], field: str) -> tuple[np.ndarray, list]:
    """Every point under a field or its plural, and the position of each one's series."""
    lists = [[one[field]] if field in one else one.get(f"{field}s", ()) for one in series]
    owners = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64))
    return owners, list(chain.from_iterable(lists))


def _times(points: list) -> pa.Array:
    seconds = np.fromiter(map(itemgetter(0), points), np.float64)
    return pa.array(np.rint(seconds * 1000).astype(np.int64), TIMESTAMP)
