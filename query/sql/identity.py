"""Whether ids from several dates name one series."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from .files.snapshot import WriterFiles

_SERIES_AT_A_TIME = 2**17


def are_one_series(sources: Sequence[WriterFiles], groups: pa.ListArray) -> pa.Array:
    """Each group lists distinct pairs of a day and an id.

    One mixed group fails the whole query, so all are then false.
    """
    pairs = groups.flatten()
    days, ids = pc.list_element(pairs, 0), pc.list_element(pairs, 1)
    members = pa.table({"group": groups.value_parent_indices(), "day": days, "series_id": ids})
    if members.group_by(["group", "day"], use_threads=False).aggregate([]).num_rows < len(members):
        return pa.repeat(False, len(groups))  # Two ids on one date.

    found = [pa.record_batch({"series_id": ids[:0], "fingerprint": pa.nulls(0, pa.binary(16))})]
    for source in sources:
        for partition in source.series(days.unique().to_pylist()):
            for path in partition.files:
                with source.open_file(path) as file:
                    for rows in file.iter_batches(
                        _SERIES_AT_A_TIME, columns=found[0].schema.names, use_threads=False
                    ):
                        found.append(rows.filter(pc.is_in(rows["series_id"], ids)).cast(found[0].schema))
    known = pa.concat_batches(found)
    fingerprints = known["fingerprint"].take(pc.index_in(ids, known["series_id"]))
    distinct = members.append_column("fingerprint", fingerprints).group_by(
        ["group", "fingerprint"], use_threads=False
    )
    is_one_each = not fingerprints.null_count and distinct.aggregate([]).num_rows == len(groups)
    return pa.repeat(is_one_each, len(groups))
