"""Native histograms as the API's JSON objects."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from promlake.common.arrays import arrow_of, text_scalar
from promlake.query.engine.histograms.buckets import spell_out
from promlake.query.engine.histograms.table import COUNT, SUM, Histograms

from .digits import value_texts


def histogram_strings(table: Histograms) -> pa.StringArray:
    offsets, lowers, uppers, counts, rules = spell_out(table.compacted())
    lower, upper, count, total, sum_ = (
        value_texts(column).to_arrow()
        for column in (lowers, uppers, counts, table.totals[:, COUNT], table.totals[:, SUM])
    )
    buckets = _join("[", arrow_of(rules).cast(pa.string()), ',"', lower, '","', upper, '","', count, '"]')
    lists = pc.binary_join(
        pa.ListArray.from_arrays(arrow_of(offsets.astype(np.int32)), buckets), text_scalar(",")
    )
    endings = pc.if_else(
        pc.equal(lists, text_scalar("")), text_scalar("}"), _join(',"buckets":[', lists, "]}")
    )
    return _join('{"count":"', total, '","sum":"', sum_, '"', endings)


def _join(*parts: str | pa.StringArray) -> pa.StringArray:
    typed = (text_scalar(part) if isinstance(part, str) else part for part in parts)
    return pc.binary_join_element_wise(*typed, text_scalar(""))
