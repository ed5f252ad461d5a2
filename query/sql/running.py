"""Starts a SELECT statement for the server or the command line, which can do more than a plain connection."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import duckdb
import pyarrow as pa

from promlake.common.errors import IncompleteAnswerError

from .counters import NOT_CONSECUTIVE, with_tables_named
from .formats import BATCH_ROWS
from .messages import Parameters, Summary
from .shortcuts import with_shortcuts


class Started(NamedTuple):
    """A result's `first` rows. The `rest` are made as they are read, and are None if there are none."""

    first: pa.Table
    rest: Iterator[pa.RecordBatch] | None

    def stream(self, gaps: Callable[[], Sequence[str]], summary: Summary) -> pa.RecordBatchReader:
        """All the rows. It fails at their end if there are more `gaps` than the summary told of."""

        def checked() -> Iterator[pa.RecordBatch]:
            yield from chain(self.first.to_batches(), self.rest or ())
            if self.rest and (found := Summary.of_gaps(gaps())).gaps != summary.gaps:
                raise IncompleteAnswerError(found.refusal)

        return pa.RecordBatchReader.from_batches(self.first.schema, checked())


def start_select(
    cursor_for_attempt: Callable[[], duckdb.DuckDBPyConnection],
    text: str,
    parameters: Parameters,
    most_rows: int,
    most_bytes: int,
    may_rewrite: bool = True,
) -> Started:
    """It runs until it ends, or has passed one of the two sizes."""

    def start(sql: str) -> Started:
        relation = cursor_for_attempt().sql(sql, params=parameters)  # `execute` would hold the whole result.
        reader = relation.to_arrow_reader(min(BATCH_ROWS, most_rows + 1))
        batches: list[pa.RecordBatch] = []
        rows = size_bytes = 0
        for batch in reader:
            if size_bytes > most_bytes:
                return Started(pa.Table.from_batches(batches), chain([batch], reader))
            batches.append(batch)
            rows, size_bytes = rows + len(batch), size_bytes + batch.nbytes
            if rows > most_rows:
                return Started(pa.Table.from_batches(batches), reader)
        return Started(pa.Table.from_batches(batches, reader.schema), None)

    if may_rewrite and (rewritten := with_shortcuts(cursor_for_attempt(), text)):
        try:
            return start(rewritten)
        except (duckdb.Error, OSError) as error:
            # Of a mistake, the user's own text gives the better message.
            if not isinstance(error, duckdb.BinderException) and NOT_CONSECUTIVE not in str(error):
                raise
    try:
        return start(text)
    except duckdb.BinderException as error:
        if 'Ambiguous reference to column name "series_id"' not in str(error):
            raise
    return start(with_tables_named(cursor_for_attempt(), text))
