"""Prometheus's text format, version 0.0.4."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, numpy_of, string_buffers, text_scalar
from promlake.common.errors import OverLimitError
from promlake.common.units import GIB
from promlake.query.meter import Meter

from .escaping import LABEL_CHARACTERS, METRIC_CHARACTERS
from .families import Families, SeriesType

_BYTES_PER_LABEL = 6
_BYTES_PER_LINE = 100
# The text is joined in a few steps, and escapes may double it.
_COPIES = 6
# Arrow's strings have 32-bit offsets.
_MAX_BYTES = GIB


def encode_text(families: Families, meter: Meter) -> bytes:
    """For floats and classic histograms."""
    line_bytes = families.text_bytes(_BYTES_PER_LABEL) + _BYTES_PER_LINE
    if families.type is not SeriesType.FLOAT:
        line_bytes *= (
            numpy_of(pc.list_value_length(families.histograms.column("custom_values")), np.int32) + 3
        )
    if (size_bytes := int(line_bytes.sum())) > _MAX_BYTES:
        raise OverLimitError("These series have too much text in their labels. Select fewer of them.")
    with meter.holding(_COPIES * size_bytes):
        lines = _Lines(families)
        if families.type is SeriesType.FLOAT:
            texts = _joined(lines.types("untyped"), lines.samples("", families.values))
        else:
            texts = _histogram_lines(families, lines)
        offsets, data = string_buffers(texts)
        return data[offsets[0] : offsets[-1]].tobytes()


class _Lines:
    def __init__(self, families: Families) -> None:
        self._families = families
        rows = families.labels
        names = rows.names.dictionary_encode()
        written_names = _quoted_unless_plain(names.dictionary, LABEL_CHARACTERS).take(names.indices)
        pairs = _joined(written_names, '="', _escaped(rows.values), '"')
        self._labels = _joined_runs(pairs.take(arrow_of(rows.pairs)), rows.offsets, ",")
        self._times = arrow_of(families.ts_ms).cast(pa.string())

    def types(self, name: str) -> pa.StringArray:
        """A line for the first series of each metric, and "" for the others."""
        families = self._families
        lines = _joined("# TYPE ", _quoted_unless_plain(families.metrics, METRIC_CHARACTERS), f" {name}\n")
        places = np.where(families.starts_metric, families.metric_codes, len(lines))
        return pa.concat_arrays([lines, pa.repeat(text_scalar(""), 1)]).take(arrow_of(places))

    def samples(
        self,
        suffix: str,
        values: NDArray[np.float64],
        series: NDArray[np.int64] | None = None,
        last_label: pa.StringArray | str = "",
    ) -> pa.StringArray:
        """A line for each value. By default there is one for each series."""
        names = _quoted_unless_plain(_joined(self._families.metrics, suffix), METRIC_CHARACTERS)
        openings = pc.if_else(pc.starts_with(names, '"'), _joined("{", names, ","), _joined(names, "{"))
        columns = [openings.take(arrow_of(self._families.metric_codes)), self._labels, self._times]
        opening, labels, times = columns if series is None else (c.take(arrow_of(series)) for c in columns)
        return _joined(opening, labels, last_label, "} ", _number_texts(values), " ", times, "\n")


def _histogram_lines(families: Families, lines: _Lines) -> pa.StringArray:
    buckets = families.classic_buckets()
    series = np.repeat(np.arange(len(families.ts_ms)), np.diff(buckets.offsets))
    bounds = _joined(',le="', _number_texts(buckets.upper_bounds), '"')
    bucket_lines = lines.samples("_bucket", buckets.cumulative_counts, series, bounds)
    return _joined(
        lines.types("histogram"),
        _joined_runs(bucket_lines, buckets.offsets, ""),
        lines.samples("_sum", numpy_of(families.histograms.column("sum"), np.float64)),
        lines.samples("_count", numpy_of(families.histograms.column("count"), np.float64)),
    )


def _joined(*parts: pa.StringArray | str) -> pa.StringArray:
    typed = (text_scalar(part) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*typed)


def _joined_runs(texts: pa.StringArray, offsets: NDArray[np.int64], separator: str) -> pa.StringArray:
    return pc.binary_join(pa.LargeListArray.from_arrays(arrow_of(offsets), texts), text_scalar(separator))


def _quoted_unless_plain(names: pa.StringArray, allowed_characters: str) -> pa.StringArray:
    is_odd = pc.match_substring_regex(names, f"^[0-9]|[^{allowed_characters}]")
    return pc.if_else(is_odd, _joined('"', _escaped(names), '"'), names)


def _escaped(texts: pa.StringArray) -> pa.StringArray:
    for character, escape in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n")):
        texts = pc.replace_substring(texts, character, escape)
    return texts


def _number_texts(values: NDArray[np.float64]) -> pa.StringArray:
    texts = arrow_of(values).cast(pa.string())
    if np.isfinite(values).all():
        return texts
    for pattern, spelling in (("^-?nan$", "NaN"), ("^inf$", "+Inf"), ("^-inf$", "-Inf")):
        texts = pc.replace_substring_regex(texts, pattern, spelling)
    return texts
