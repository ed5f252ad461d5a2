"""A result as JSON, CSV, Arrow or Parquet, in pieces. DuckDB renders the cells, a batch at a time."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import duckdb
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .messages import Format, Summary
from .quoting import literal

BATCH_ROWS = 16_384

# A spreadsheet runs a cell that starts so, unless it is a number. `+Inf` is the last bucket's label.
_FORMULA = r"^[\t\r\n]|^\s*[=+\-@＝＋－＠]"  # noqa: RUF001
_NUMBER = r"[+-]?(Inf|[0-9]+\.?[0-9]*([eE][+-]?[0-9]+)?)"


def encode(
    connection: duckdb.DuckDBPyConnection, rows: pa.RecordBatchReader, wanted: Format, summary: Summary
) -> Iterator[bytes]:
    """`connection` renders text, so it must not be the one that `rows` streams from."""
    match wanted:
        case Format.JSON:
            return _json(connection, rows, summary)
        case Format.CSV:
            return delimited(connection, rows, ",")
        case Format.ARROW:
            return _written(connection, rows, pa.ipc.new_stream)
        case Format.PARQUET:
            return _written(connection, rows, partial(pq.ParquetWriter, compression="zstd"))


def text_rows(connection: duckdb.DuckDBPyConnection, rows: pa.Table) -> list[tuple[str | None, ...]]:
    """Each cell as in CSV, before quoting."""
    cells = [_text_of(f"c{i}", field.type) for i, field in enumerate(rows.schema)]
    return _numbered(connection, rows).project(", ".join(cells)).fetchall()


def _distinct_names(names: Sequence[str]) -> list[str]:
    """Parquet and data frames cannot repeat a column's name."""
    result: list[str] = []
    for name in names:
        candidate, number = name, 0
        while candidate in result or (number and candidate in names):
            number += 1
            candidate = f"{name}_{number}"
        result.append(candidate)
    return result


def _json(
    connection: duckdb.DuckDBPyConnection, rows: pa.RecordBatchReader, summary: Summary
) -> Iterator[bytes]:
    cells = ", ".join(_json_of(f"c{i}", field.type) for i, field in enumerate(rows.schema))
    yield b'{"status":"success","data":{"columns":%b,"rows":[' % orjson.dumps(rows.schema.names)
    for index, piece in enumerate(_lines(connection, rows, f"',' || json_array({cells})")):
        yield piece if index else piece[1:]
    yield b'],"truncated":true}' if summary.truncation else b"]}"
    yield b',"warnings":%b}' % orjson.dumps(summary.warnings) if summary.warnings else b"}"


def delimited(
    connection: duckdb.DuckDBPyConnection, rows: pa.RecordBatchReader, separator: str
) -> Iterator[bytes]:
    """CSV, or the same with tabs."""

    def line(cells: Iterable[str]) -> str:
        quoted = f"list_transform([{', '.join(cells)}], lambda cell: {_csv_cell('cell')})"
        return f"array_to_string({quoted}, {literal(separator)}) || chr(10)"

    ((header,),) = connection.execute(f"SELECT {line(map(literal, rows.schema.names))}").fetchall()
    yield header.encode()
    yield from _lines(connection, rows, line(_text_of(f"c{i}", f.type) for i, f in enumerate(rows.schema)))


def _csv_cell(text: str) -> str:
    is_formula = f"regexp_matches({text}, '{_FORMULA}') AND NOT regexp_full_match({text}, '{_NUMBER}')"
    escaped = f"""replace({text}, '"', '""')"""
    # Some locales split cells at semicolons.
    return f"""CASE WHEN {text} IS NULL THEN ''
        WHEN {is_formula} THEN '"''' || {escaped} || '"'
        WHEN regexp_matches({text}, '^$|[",;\\t\\r\\n]') THEN '"' || {escaped} || '"' ELSE {text} END"""


def _lines(connection: duckdb.DuckDBPyConnection, rows: pa.RecordBatchReader, line: str) -> Iterator[bytes]:
    for batch in rows:
        if batch.num_rows:
            lines = _numbered(connection, pa.table(batch)).project(line).to_arrow_table().column(0)
            everything = pa.ListArray.from_arrays([0, len(lines)], lines.combine_chunks())
            yield pc.binary_join(everything, "")[0].as_buffer().to_pybytes()


def _numbered(connection: duckdb.DuckDBPyConnection, rows: pa.Table) -> duckdb.DuckDBPyRelation:
    return connection.from_arrow(rows.rename_columns([f"c{i}" for i in range(rows.num_columns)]))


def _text_of(value: str, kind: pa.DataType) -> str:
    if pa.types.is_floating(kind):
        return (
            f"CASE WHEN isnan({value}) THEN 'NaN' WHEN isfinite({value}) THEN {value}::VARCHAR"
            f" WHEN {value} > 0 THEN '+Inf' WHEN {value} < 0 THEN '-Inf' END"
        )
    if pa.types.is_timestamp(kind):
        utc = f"make_timestamp(epoch_us({value}))::VARCHAR"
        return f"coalesce(replace({utc}, ' ', 'T') || '{'Z' if kind.tz else ''}', {value}::VARCHAR)"
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return f"lower(hex({value}))"
    return f"{_json_of(value, kind)}::VARCHAR" if pa.types.is_nested(kind) else f"{value}::VARCHAR"


def _json_of(value: str, kind: pa.DataType) -> str:
    """As in Prometheus's replies, NaN and the infinities are strings."""
    if pa.types.is_floating(kind):
        return f"CASE WHEN isfinite({value}) THEN to_json({value}) ELSE to_json({_text_of(value, kind)}) END"
    if pa.types.is_map(kind) and not pa.types.is_string(kind.item_type):
        items = f"list_transform(map_values({value}), lambda item: {_json_of('item', kind.item_type)})"
        return f"to_json(map(map_keys({value}), {items}))"
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return f"to_json(list_transform({value}, lambda item: {_json_of('item', kind.value_type)}))"
    if pa.types.is_struct(kind):
        members = ", ".join(
            f"{literal(field.name)}, {_json_of(f'struct_extract_at({value}, {i})', field.type)}"
            for i, field in enumerate(kind, 1)
        )
        return f"CASE WHEN {value} IS NOT NULL THEN json_object({members}) END"
    if pa.types.is_timestamp(kind) or pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return f"to_json({_text_of(value, kind)})"
    return f"to_json({value})"


def _written(
    connection: duckdb.DuckDBPyConnection, rows: pa.RecordBatchReader, open_writer: Callable
) -> Iterator[bytes]:
    # Neither Parquet's writer nor Polars takes a calendar interval, so it becomes a duration.
    types = [pa.duration("us") if pa.types.is_interval(kind) else kind for kind in rows.schema.types]
    schema = pa.schema(zip(_distinct_names(rows.schema.names), types, strict=True))

    def portable(column: pa.Array) -> pa.Array | pa.ChunkedArray:
        if not pa.types.is_interval(column.type):
            return column
        microseconds = _numbered(connection, pa.table({"": column})).project("epoch_us(c0)")
        return microseconds.to_arrow_table().column(0).cast(pa.duration("us"))

    sink = io.BytesIO()
    with open_writer(sink, schema) as writer:
        for batch in rows:
            writer.write_table(pa.Table.from_arrays(list(map(portable, batch.columns)), schema=schema))
            yield sink.getvalue()
            sink.seek(0)  # Arrow counts the bytes itself.
            sink.truncate()
    yield sink.getvalue()
