"""What `promlake sql` and `promlake query` share: where to read from, and how to print a result."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from promlake.common.errors import BadInputError, IncompleteAnswerError, PromlakeError
from promlake.query.client.files import write_file
from promlake.query.sql.messages import Format, Summary

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

# Controls, which a terminal would obey, and marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# One long cell should not push every other row's columns off the screen.
_WIDEST_PADDING = 100


class OutputFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    TSV = "tsv"
    XLSX = "xlsx"
    JSON = "json"
    PARQUET = "parquet"
    ARROW = "arrow"


_BINARY_FORMATS = (OutputFormat.XLSX, OutputFormat.PARQUET, OutputFormat.ARROW)
_TABLE_SUFFIXES = ("", "txt")


DataDirOption = Annotated[
    Path | None,
    typer.Option(
        "--data-dir",
        "-d",
        metavar="DIR",
        help="Read this data directory, with or without a server on it.  "
        "[default: $PROMLAKE_DATA_DIR or promlake-data]",
    ),
]
UrlOption = Annotated[
    str | None,
    typer.Option("--url", "-u", metavar="URL", help="Ask this server instead.  [default: $PROMLAKE_URL]"),
]
TokenOption = Annotated[
    str | None,
    typer.Option(
        "--token",
        envvar="PROMLAKE_TOKEN",
        metavar="TOKEN",
        help="The server's bearer token. A name and password go in the URL instead.",
    ),
]
FormatOption = Annotated[
    OutputFormat | None,
    typer.Option("--format", "-f", help="[default: the suffix of --output, or table]", show_default=False),
]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
]


def choose_source(data_dir: Path | None, url: str | None) -> Path | str:
    """A data directory or a URL. Flags come before variables."""
    if data_dir is not None and url is not None:
        raise BadInputError("give either --data-dir or --url, not both")
    if data_dir is not None:
        return choose_directory(data_dir)
    if url := url or os.environ.get("PROMLAKE_URL"):
        return url
    if not (directory := choose_directory(None)).exists():
        raise PromlakeError(
            f"There is no data directory at {directory.absolute()}. Name one with --data-dir, or ask a "
            "running server or demo with --url."
        )
    return directory


def choose_directory(data_dir: Path | None) -> Path:
    from promlake.storage.bucket.query_node.query_directory import refuse_query_directory

    directory = data_dir or Path(os.environ.get("PROMLAKE_DATA_DIR") or "promlake-data")
    refuse_query_directory(directory)
    return directory


def checked_text(query: str) -> str:
    try:
        query.encode()
    except UnicodeEncodeError:
        raise BadInputError("the query is not valid UTF-8") from None
    if not query.strip():
        raise BadInputError("the query is empty")
    return query


class ResultWriter:
    def __init__(self, wanted: OutputFormat | None, path: Path | None) -> None:
        self.format = _format_for(wanted, path)
        self._path = path
        self._is_terminal = path is None and sys.stdout.isatty()
        if self._is_terminal and self.format in _BINARY_FORMATS:
            raise BadInputError(f"{self.format} is binary: add --output FILE, or redirect it")

    def admit(self, summary: Summary) -> None:
        """Part of an answer may be written only where whoever reads it will see that it is a part."""
        shows_warnings = self._is_terminal or (self._path is None and self.format is OutputFormat.JSON)
        if summary.warnings and not shows_warnings:
            raise IncompleteAnswerError(summary.refusal)

    def write_rows(self, rows: pa.RecordBatchReader, summary: Summary | None = None) -> None:
        from promlake.query.sql.database import open_database
        from promlake.query.sql.formats import delimited, encode

        summary = summary or Summary()
        self.admit(summary)
        with open_database() as renderer:
            if self.format is OutputFormat.TABLE:
                self.write(_table(renderer, rows))
            elif self.format is OutputFormat.TSV:
                self.write(delimited(renderer, rows, "\t"))
            elif self.format is OutputFormat.XLSX:
                from .spreadsheet import workbook

                self.write(workbook(renderer, rows))
            else:
                self.write(encode(renderer, rows, Format(self.format), summary))

    def write(self, pieces: Iterable[bytes]) -> None:
        if self._path is not None:
            write_file(self._path, pieces)
            return
        for piece in pieces:
            sys.stdout.buffer.write(printable_lines(piece.decode()).encode() if self._is_terminal else piece)
        if self.format is OutputFormat.JSON:
            sys.stdout.buffer.write(b"\n")
        sys.stdout.buffer.flush()


def _format_for(wanted: OutputFormat | None, path: Path | None) -> OutputFormat:
    suffix = path.suffix.lower().removeprefix(".") if path else ""
    if suffix in list(OutputFormat):
        if wanted not in (None, suffix):
            raise BadInputError(
                f"--format {wanted} does not fit the name {path}: change one, or drop --format"
            )
        return OutputFormat(suffix)
    if wanted is None and suffix not in _TABLE_SUFFIXES:
        known = ", ".join(f".{name}" for name in OutputFormat if name is not OutputFormat.TABLE)
        raise BadInputError(f"no format has the suffix of {path}: use {known} or .txt, or add --format")
    return wanted or OutputFormat.TABLE


def fail_if_partial(summary: Summary) -> None:
    """After the rows, so that a script notices too."""
    if summary.warnings:
        raise IncompleteAnswerError(f"The answer may be incomplete: {'; '.join(summary.warnings)}")


def note(kind: str, message: str) -> None:
    print(f"promlake: {kind}: {printable_lines(message)}", file=sys.stderr)


def printable(text: str) -> str:
    """With JSON's escapes for what a terminal would not show as text."""
    escapes = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}
    return _UNPRINTABLE.sub(lambda found: escapes.get(found[0]) or f"\\u{ord(found[0]):04x}", text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _table(renderer: duckdb.DuckDBPyConnection, rows: pa.RecordBatchReader) -> Iterator[bytes]:
    """Nothing is wrapped or shortened, so that a row is a line. The first batch sets the widths."""
    import pyarrow as pa
    from rich.cells import cell_len

    from promlake.query.sql.formats import text_rows

    header = [printable(name) for name in rows.schema.names]
    number_tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    is_number = [any(test(kind) for test in number_tests) for kind in rows.schema.types]
    widths = [cell_len(name) for name in header]

    def lines(table: Iterable[list[str]]) -> bytes:
        return "".join(
            "  ".join(map(padded, cells, widths, is_number)).rstrip(" ") + "\n" for cells in table
        ).encode()

    def padded(cell: str, width: int, to_the_right: bool) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if to_the_right else cell + padding

    def heading() -> bytes:
        return lines([header, ["─" * width for width in widths]])

    count = 0
    for batch in filter(len, rows):
        texts = text_rows(renderer, pa.table(batch))
        table = [["NULL" if cell is None else printable(cell) for cell in row] for row in texts]
        if not count:
            widths = [
                min(max(map(cell_len, cells)), _WIDEST_PADDING) for cells in zip(header, *table, strict=True)
            ]
            yield heading()
        count += len(table)
        yield lines(table)
    yield (b"" if count else heading()) + f"({count:,} row{'' if count == 1 else 's'})\n".encode()
