"""Many label sets at once: by row for writing, by column for querying."""

from .column import ONLY_EMPTY, LabelColumn, sorted_dictionary, string_bytes
from .packed import MOST_PACKED_SETS, Dictionaries, PackedLabels
from .rows import METRIC_NAME, PAIR_BYTES, LabelRows, format_labels
from .table import FEW_NAMES, LabelTable

__all__ = [
    "FEW_NAMES",
    "METRIC_NAME",
    "MOST_PACKED_SETS",
    "ONLY_EMPTY",
    "PAIR_BYTES",
    "Dictionaries",
    "LabelColumn",
    "LabelRows",
    "LabelTable",
    "PackedLabels",
    "format_labels",
    "sorted_dictionary",
    "string_bytes",
]
