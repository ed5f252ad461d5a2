"""`promlake sql`."""

import io
import os
import select
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import duckdb
import pyarrow as pa
import typer

from promlake.common.errors import BadInputError, IncompleteAnswerError, PromlakeError
from promlake.query.sql.connection import TABLE_MACROS, VIEWS, open_location
from promlake.query.sql.database import error_type_of, message_of
from promlake.query.sql.formats import BATCH_ROWS
from promlake.query.sql.messages import Summary
from promlake.query.sql.running import Started, start_select

from .bucket_settings import bucket_settings
from .output import (
    DataDirOption,
    FormatOption,
    OutputFormat,
    OutputOption,
    ResultWriter,
    TokenOption,
    UrlOption,
    checked_text,
    choose_source,
    fail_if_partial,
    note,
    printable_lines,
)

_NAMING_STATEMENTS = (duckdb.StatementType.CREATE, duckdb.StatementType.ALTER, duckdb.StatementType.ATTACH)
_PROMPT_ROWS = 200
_FUNCTIONS = (*TABLE_MACROS, "increase", "rate", "bucket")
_WORDS = (*VIEWS, *(f"{name}(" for name in _FUNCTIONS), "metric", "labels[", "series_id")
_HELP = """End a statement with a semicolon. Ctrl-C stops it, and Ctrl-D or .quit leaves.

  samples, series, histograms, exemplars, metadata    views; try DESCRIBE samples;
  samples_between(start, end)                         samples, reading only that range
  metric_table(metric [, start, end])                 one metric, with its labels as columns
  counter_steps(metric [, start, end])                each sample's increase and seconds since the last
  rollups, metric_rollups(metric [, start, end])      each series' hours, summed up
  promql(query, start, end, step)                     a range query's result
  gpu_usage(start, end)                               each GPU, holder and hour
  job_report(team, job, start, end)                   a job's GPUs, stragglers first
  increase(value, ts), rate(value, ts)                aggregates over one series, across resets
  bucket(ts, '5 minutes')                             the start of a time bucket
"""


def command(
    query: Annotated[
        str | None,
        typer.Argument(help="Without it, SQL comes from standard input, or from a prompt in a terminal."),
    ] = None,
    data_dir: DataDirOption = None,
    url: UrlOption = None,
    object_store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Read this bucket and its writers instead, as a query node does."),
    ] = None,
    token: TokenOption = None,
    wanted: FormatOption = None,
    path: OutputOption = None,
) -> None:
    """Run SQL against a data directory, a server or a bucket.

    Exits with 2 for a mistake in the query, 1 for any other failure, and 3 if the answer is not whole.
    """
    if object_store is not None and (data_dir is not None or url is not None or "://" not in object_store):
        raise BadInputError("--object-store takes a URL like s3://bucket/prefix, and no --data-dir or --url")
    output, source = ResultWriter(wanted, path), object_store or choose_source(data_dir, url)
    is_server = object_store is None and isinstance(source, str)
    database = ServerDatabase(str(source), token) if is_server else LocalDatabase(source)
    if query is None and sys.stdin.isatty():
        _prompt(database, output)
        return
    text = sys.stdin.buffer.read().decode(errors="surrogateescape") if query in (None, "-") else str(query)
    fail_if_partial(database.run(checked_text(text), output))


class LocalDatabase:
    def __init__(self, location: Path | str) -> None:
        self._gaps: list[str] = []
        self._accepts_gaps = False
        self._has_own_names = False
        self._connection = open_location(location, bucket_settings(location), self._note_gap)
        # Python cannot raise Ctrl-C while Arrow waits for a batch, so another thread stops the query.
        self._signals, wake_up = os.pipe()
        os.set_blocking(self._signals, False)
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up)
        self._signals_lock = threading.Lock()
        threading.Thread(target=self._watch_signals, daemon=True).start()

    def _watch_signals(self) -> None:
        while select.select([self._signals], [], []):
            self._obey_signals()

    def _obey_signals(self) -> None:
        with self._signals_lock, suppress(BlockingIOError):
            if signal.SIGINT in os.read(self._signals, io.DEFAULT_BUFFER_SIZE):
                self._connection.interrupt()

    def run(self, text: str, output: ResultWriter, limit: int = 0) -> Summary:
        self._obey_signals()  # Or an earlier Ctrl-C, if its thread is late, would stop this query.
        try:
            statements = self._connection.extract_statements(text)
            if not statements:
                raise BadInputError("the query is empty")
            self._gaps, self._accepts_gaps = [], False
            *earlier, last = statements
            # Such a statement may give a view's name another meaning.
            self._has_own_names |= any(statement.type in _NAMING_STATEMENTS for statement in statements)
            for statement in earlier:
                self._connection.execute(statement)
            if last.type == duckdb.StatementType.SELECT:
                return self._select(last.query, output, limit)
            if (relation := self._connection.sql(last.query)) is None:
                return Summary()
            rows = relation.to_arrow_reader(BATCH_ROWS)
            if last.type == duckdb.StatementType.EXPLAIN and output.format is OutputFormat.TABLE:
                plans = rows.read_all().column(len(rows.schema) - 1).to_pylist()
                output.write(f"{printable_lines(plan)}\n".encode() for plan in plans)
            else:
                output.write_rows(rows)
            return Summary()
        except BrokenPipeError:
            raise
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # How DuckDB reports Ctrl-C.
                raise KeyboardInterrupt from None
            raise
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if str(error).rstrip().endswith("\nKeyboardInterrupt:"):  # It came while a file was being read.
                raise KeyboardInterrupt from None
            raise error_type_of(error)(message_of(error)) from None

    def _select(self, text: str, output: ResultWriter, limit: int) -> Summary:
        self._accepts_gaps = True
        started = start_select(
            lambda: self._connection, text, None, limit or BATCH_ROWS, sys.maxsize, not self._has_own_names
        )
        summary = Summary.of_gaps(self._gaps)
        if limit and started.rest is not None:
            started = Started(started.first[:limit], None)
            summary = Summary(f"the result was cut at {limit:,} rows", summary.gaps)
        output.write_rows(started.stream(lambda: self._gaps, summary), summary)
        return summary

    def _note_gap(self, gap: str) -> None:
        """Only a last SELECT can show its gaps. Any other statement would store part of an answer."""
        if not self._accepts_gaps:
            raise IncompleteAnswerError(Summary(gaps=gap).refusal)
        if gap not in self._gaps:
            self._gaps.append(gap)


class ServerDatabase:
    def __init__(self, url: str, token: str | None) -> None:
        from promlake.query.client.http_api import HttpApi

        self._api = HttpApi(url, token)

    def run(self, text: str, output: ResultWriter, limit: int = 0) -> Summary:
        with self._api.sql(text, None, limit) as (rows, summary):
            output.write_rows(rows, summary)
        return summary


def _prompt(database: LocalDatabase | ServerDatabase, output: ResultWriter) -> None:
    _enable_line_editing()
    print("promlake SQL. End a statement with a semicolon; .help lists the views and macros.")
    text = ""
    while True:
        try:
            line = input("     ...> " if text else "promlake> ")
            word = "" if text else line.strip().rstrip(";").lower()
            if word in (".quit", ".exit", "quit", "exit", "\\q"):
                return
            if word.startswith(".") or word == "help":
                print(_HELP)
                continue
            text = (text + line + "\n").lstrip()
            if _is_complete(text):
                statement, text = checked_text(text), ""
                summary = database.run(statement, output, _PROMPT_ROWS)
                if summary.gaps:
                    note("warning", summary.gaps)
                if summary.truncation:
                    note("warning", "there are more rows; for all, pass the query as an argument")
        except PromlakeError as error:
            text = ""
            note("error", str(error))
        except KeyboardInterrupt:
            text = ""
            print()
        except EOFError:
            print()
            return


def _is_complete(text: str) -> bool:
    """Whether its last token is a semicolon, outside any string or comment."""
    encoded = text.encode(errors="replace")
    starts = [start for start, kind in duckdb.tokenize(encoded.decode()) if kind != duckdb.token_type.comment]
    return bool(starts) and encoded[starts[-1] :].startswith(b";")


def _enable_line_editing() -> None:
    try:
        import readline
    except ImportError:
        return

    def complete(prefix: str, index: int) -> str | None:
        return [*(word for word in _WORDS if word.startswith(prefix)), None][index]

    readline.set_completer(complete)
    readline.parse_and_bind("tab: complete")
