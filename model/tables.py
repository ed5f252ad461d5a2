"""The Parquet tables and their columns. These are public: see docs/format.md."""

from enum import StrEnum

import pyarrow as pa

# The NaN that ends a series. In memory it stays as these bits; in Parquet it is a NULL.
STALE_BITS = 0x7FF0000000000002

TIMESTAMP = pa.timestamp("ms", "UTC")
LABEL_MAP = pa.map_(pa.string(), pa.string())


class Table(StrEnum):
    """Each is also the name of its folder."""

    SAMPLES = "samples"
    HISTOGRAMS = "histograms"
    EXEMPLARS = "exemplars"


KEY_FIELDS = [
    pa.field("metric", pa.string(), nullable=False),
    pa.field("series_id", pa.int64(), nullable=False),
    pa.field("ts", TIMESTAMP, nullable=False),
]

# What each table holds beside its key.
PAYLOADS = {
    Table.SAMPLES: pa.schema([("value", pa.float64())]),
    # Counts are absolute, not deltas, and each bucket comes with its index, in rising order.
    Table.HISTOGRAMS: pa.schema(
        [
            ("count", pa.float64()),
            ("sum", pa.float64()),
            ("schema", pa.int32()),  # -4 to 8, or -53 for custom buckets.
            ("zero_threshold", pa.float64()),
            ("zero_count", pa.float64()),
            ("positive_indexes", pa.list_(pa.int32())),
            ("positive_counts", pa.list_(pa.float64())),
            ("negative_indexes", pa.list_(pa.int32())),
            ("negative_counts", pa.list_(pa.float64())),
            ("custom_values", pa.list_(pa.float64())),
            ("reset_hint", pa.int8()),  # 0 unknown, 1 reset, 2 not a reset, 3 gauge.
        ]
    ),
    Table.EXEMPLARS: pa.schema([("value", pa.float64()), ("labels", LABEL_MAP)]),
}

SERIES_SCHEMA = pa.schema(
    [
        pa.field("series_id", pa.int64(), nullable=False),
        pa.field("metric", pa.string(), nullable=False),
        pa.field("fingerprint", pa.binary(16), nullable=False),
        pa.field("labels", LABEL_MAP, nullable=False),
    ]
)


def schema_of(table: Table) -> pa.Schema:
    return pa.schema([*KEY_FIELDS, *PAYLOADS[table]])
