"""A result as an Excel workbook of one sheet."""

import math
import tempfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import pyarrow as pa
import xlsxwriter
from xlsxwriter.worksheet import Worksheet

from promlake.common.errors import OverLimitError
from promlake.common.units import MIB
from promlake.query.sql.formats import text_rows

# Excel's limits. The rows include the heading.
MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_576, 16_384, 32_767
_EXACT_DIGITS = 15
_YEARS = range(1901, 10_000)
_TIME_WIDTH = 23
_EPOCH = datetime(1899, 12, 30)  # Excel counts days from here.


def workbook(renderer: duckdb.DuckDBPyConnection, rows: pa.RecordBatchReader) -> Iterator[bytes]:
    """Numbers and times are cells of their kind, where Excel can hold them. All else is text, as in CSV."""
    _require(len(rows.schema) <= MAX_COLUMNS, f"{MAX_COLUMNS:,} columns")
    with tempfile.TemporaryDirectory(prefix="promlake-xlsx-") as folder:
        path = Path(folder, "result.xlsx")
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        kinds = rows.schema.types
        for column, (name, kind) in enumerate(zip(rows.schema.names, kinds, strict=True)):
            if _is_time(kind):
                shown = "yyyy-mm-dd" if pa.types.is_date(kind) else "yyyy-mm-dd hh:mm:ss.000"
                sheet.set_column(column, column, _TIME_WIDTH, book.add_format({"num_format": shown}))
            _write_text(sheet, 0, column, name)
        row = 1
        for batch in filter(len, rows):
            _require(row + len(batch) <= MAX_ROWS, f"{MAX_ROWS - 1:,} rows below its heading")
            for cells in text_rows(renderer, pa.table(batch)):
                for column, (text, kind) in enumerate(zip(cells, kinds, strict=True)):
                    if text is not None:
                        _write(sheet, row, column, text, kind)
                row += 1
        book.close()
        with path.open("rb") as file:
            while piece := file.read(MIB):
                yield piece


def _write(sheet: Worksheet, row: int, column: int, text: str, kind: pa.DataType) -> None:
    is_exact = pa.types.is_integer(kind) or pa.types.is_decimal(kind)
    if (is_exact and abs(float(text)) < 10**_EXACT_DIGITS) or (
        pa.types.is_floating(kind) and math.isfinite(float(text))
    ):
        sheet.write_number(row, column, float(text))
    elif pa.types.is_boolean(kind):
        sheet.write_boolean(row, column, text == "true")
    elif _is_time(kind) and (time := _time_of(text)):
        sheet.write_number(row, column, (time - _EPOCH) / timedelta(days=1))
    else:
        _write_text(sheet, row, column, text)


def _write_text(sheet: Worksheet, row: int, column: int, text: str) -> None:
    _require(len(text) <= MAX_CHARACTERS, f"{MAX_CHARACTERS:,} characters in a cell")
    if text.startswith("<r>") and text.endswith("</r>"):
        # The library would take this for markup of its own. In pieces, it is escaped.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text)


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _time_of(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text.removesuffix("Z"))
    except ValueError:
        return None
    return time if time.year in _YEARS else None


def _require(fits: bool, limit: str) -> None:
    if not fits:
        raise OverLimitError(
            f"an Excel sheet holds at most {limit}: narrow the query, or write CSV or Parquet"
        )
