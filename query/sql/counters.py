"""The aggregates `increase` and `rate`, which answer for one series and refuse any mixture.

Times and values cannot show that a group is mixed, so each row must say its `series_id`. The macros find that
column by its name, or in the table that is their third argument. Nothing else is trusted to name a series.

They sort each group's values, which is right for any rows. `shortcuts` turns the usual call into
`promlake_increase`, which needs only a group's first and last sample: the scan has numbered each series'
samples, and summed what it lost to resets.
"""

from dataclasses import asdict

import duckdb
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from promlake.common.units import DAY_MS

from .database import nodes_of
from .quoting import identifier, literal
from .scan_request import ALL_HOURS, BLOCK_SIZES, POSITION_COLUMNS, Ask, Relation, ScanRequest

# The name in SQL of `are_one_series`.
ONE_SERIES_FUNCTION = "promlake_is_one_series"

POSITIONED_ARGUMENTS = ("value", "ts", *POSITION_COLUMNS)
NOT_CONSECUTIVE = (
    "a group of increase() or rate() leaves out samples between its first and its last, or has a NaN: "
    "sum the increase column of counter_steps()"
)

_MIXED_SERIES = (
    "increase() and rate() need one series in each group, and each of its samples once: "
    "group by metric and labels, or sum the increase column of counter_steps()"
)
_PRESENT = "FILTER (value IS NOT NULL)"
_SECONDS = f"(nullif(epoch_ms(max(ts) {_PRESENT}) - epoch_ms(min(ts) {_PRESENT}), 0) / 1000)"
# One series' increase over a list of its values in time order. After a reset, it counts from zero.
_INCREASE = """list_sum(list_transform(list_zip(readings[:-2], readings[2:]),
    lambda pair: CASE WHEN pair[2] < pair[1] THEN pair[2] ELSE pair[2] - pair[1] END))"""
_POSITIONED = ", ".join(POSITIONED_ARGUMENTS)
_INCREASE_BY_POSITIONS = f"""CASE
    WHEN min(promlake_series) < max(promlake_series) THEN error({literal(_MIXED_SERIES)})
    WHEN max(promlake_position) - min(promlake_position) >= count(*) THEN error({literal(NOT_CONSECUTIVE)})
    WHEN count(*) > 1 THEN arg_max(value, promlake_position) - arg_min(value, promlake_position)
        + (arg_max(promlake_lost, promlake_position) - arg_min(promlake_lost, promlake_position)) END"""


def counter_macros() -> str:
    return f"""
        CREATE MACRO increase(value, ts) AS {_increase("series_id")},
            (value, ts, sample_row) AS {_increase("struct_extract(sample_row, 'series_id')")};
        CREATE MACRO rate(value, ts) AS increase(value, ts) / {_SECONDS},
            (value, ts, sample_row) AS increase(value, ts, sample_row) / {_SECONDS};
        CREATE MACRO promlake_increase({_POSITIONED}) AS {_INCREASE_BY_POSITIONS};
        CREATE MACRO promlake_rate({_POSITIONED}) AS promlake_increase({_POSITIONED}) / {_SECONDS}"""


def _increase(series_id: str) -> str:
    repeats_a_time = f"list_unique(list(ts) {_PRESENT}) < count(ts) {_PRESENT}"
    lacks_an_id = f"count({series_id}) {_PRESENT} < count(value)"
    # A series may have another id on another date. Only groups with several ids are looked up.
    has_several_series = f"""CASE WHEN min({series_id}) {_PRESENT} < max({series_id}) {_PRESENT}
        THEN NOT {ONE_SERIES_FUNCTION}(current_connection_id(), list_distinct(
            list([floor(epoch_ms(ts) / {DAY_MS})::BIGINT, {series_id}]) {_PRESENT})) END"""
    return f"""CASE WHEN {repeats_a_time} OR {lacks_an_id} OR {has_several_series}
        THEN error({literal(_MIXED_SERIES)})
        ELSE list_transform([list(value::DOUBLE ORDER BY ts) {_PRESENT}],
            lambda readings: {_INCREASE})[1] END"""


def with_tables_named(connection: duckdb.DuckDBPyConnection, text: str) -> str:
    """So that in a join `increase(s.value, s.ts)` takes the `series_id` of `s`.

    A macro cannot see which table its argument is from, so that is written into the query.
    """
    ((serialized,),) = connection.execute("SELECT json_serialize_sql(?)", [text]).fetchall()
    tables = {}  # By the position of a call's closing bracket.
    for node in nodes_of(orjson.loads(serialized)):
        if str(node.get("function_name")).lower() in ("increase", "rate") and len(node["arguments"]) == 2:
            columns = (part.get("column_names", ()) for part in nodes_of(node["arguments"]))
            if len(named := {names[-2] for names in columns if len(names) > 1}) == 1:
                tables[node["query_location"] + node["query_location_length"] - 1] = named.pop()
    edited = bytearray(text.encode())
    for position, table in sorted(tables.items(), reverse=True):
        edited[position:position] = f", struct_pack({identifier(table)}.series_id)".encode()
    return edited.decode()


def are_one_series(ask: Ask, groups: pa.ListArray) -> pa.Array:
    """Each group lists distinct pairs of a day and an id.

    One mixed group fails the whole query, so all are then false.
    """
    pairs = groups.flatten()
    days, ids = pc.list_element(pairs, 0), pc.list_element(pairs, 1)
    members = pa.table({"group": groups.value_parent_indices(), "day": days, "series_id": ids})
    if members.group_by(["group", "day"], use_threads=False).aggregate([]).num_rows < len(members):
        return pa.repeat(False, len(groups))  # Two ids on one date.

    found = [pa.record_batch({"series_id": ids[:0], "fingerprint": pa.nulls(0, pa.binary(16))})]
    for day in days.unique().to_pylist():
        span_ms = (day * DAY_MS, (day + 1) * DAY_MS - 1)
        request = ScanRequest(Relation.SERIES, span_ms, span_ms, ALL_HOURS, (), found[0].schema.names, {})
        scan = ask("open", asdict(request))
        while (block := ask("next", scan)) is not None:
            found.append(block.drop_columns(BLOCK_SIZES).filter(pc.is_in(block["series_id"], ids)))
    known = pa.concat_batches(found)
    fingerprints = known["fingerprint"].take(pc.index_in(ids, known["series_id"]))
    distinct = members.append_column("fingerprint", fingerprints).group_by(
        ["group", "fingerprint"], use_threads=False
    )
    is_one_each = not fingerprints.null_count and distinct.aggregate([]).num_rows == len(groups)
    return pa.repeat(is_one_each, len(groups))
