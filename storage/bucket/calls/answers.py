"""What a writer answers to query nodes. It keeps nothing between calls: rows are asked for by key."""

from collections.abc import Callable
from typing import Any

import numpy as np

from promlake.common.errors import BadInputError
from promlake.model.matchers import Selector
from promlake.model.rows import assemble
from promlake.model.tables import Table
from promlake.storage.read.stored_reader import StoredReader

from .messages import Message, key_arrays

# Told of the series and bytes that an answer is about to take, and may refuse them.
Charge = Callable[[int, int], None]
_BYTES_A_SERIES = 256
_BYTES_A_ROW = 48


class ReadCall:
    def __init__(self, operation: str, body: bytes) -> None:
        if operation not in _ANSWERS:
            raise BadInputError(f"{operation[:100]!r} is not one of {', '.join(_ANSWERS)}")
        self._operation = operation
        self._message = Message.decode(body)
        header = self._message.header
        try:
            self.selectors: list[Selector] = self._message.selectors()
            self._span_ms = self._message.span_ms()
            self._limit = None if header.get("limit") is None else min(max(int(header["limit"]), 0), 2**53)
            self._name = str(header.get("name", ""))
            self._table = Table(header.get("table", Table.SAMPLES))
            self._keys = self._message.series_keys() if operation == "rows" else None
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise BadInputError(f"the message is not a call to {operation}: {error!r:.200}") from None

    def answer(self, reader: StoredReader, charge: Charge) -> Message:
        header, arrays = _ANSWERS[self._operation](self, reader, charge)
        return Message({**header, "warnings": reader.warnings}, arrays)

    def _series(self, reader: StoredReader, charge: Charge) -> Message:
        count = reader.count_series(self.selectors, *self._span_ms, self._limit)
        count = min(count, self._limit or count)
        charge(count, count * _BYTES_A_SERIES)
        series = reader.matched_series(self.selectors, *self._span_ms, self._limit)
        keys, labels = series.keys, series.labels(slice(None)).to_rows()
        held = [
            table for table in Table if len(keys) and reader.scanner.might_hold(table, keys, *self._span_ms)
        ]
        estimates = {str(table): reader.scanner.estimate_rows(table, keys, *self._span_ms) for table in held}
        arrays = {
            "fingerprints": series.fingerprints(),
            "label_offsets": labels.offsets,
            "label_pairs": labels.pairs,
            "label_names": labels.names,
            "label_values": labels.values,
        }
        return Message(
            {"rows": {name: float(rows) for name, rows in estimates.items()}}, key_arrays(keys) | arrays
        )

    def _rows(self, reader: StoredReader, charge: Charge) -> Message:
        keys, table = self._keys, self._table
        if keys is None or not len(keys):
            raise BadInputError("a call to rows needs at least one key")
        charge(0, round(reader.scanner.estimate_rows(table, keys, *self._span_ms)) * _BYTES_A_ROW)
        rows, _ = assemble(
            reader.scanner.pieces(table, keys, np.arange(len(keys)), *self._span_ms), len(keys)
        )
        cells = (
            {"cells": rows.cells}
            if rows.payload is None
            else {"payload": rows.payload_rows().to_struct_array()}
        )
        return Message({}, {"offsets": rows.offsets, "ts": rows.ts_ms, **cells})

    def _count(self, reader: StoredReader, charge: Charge) -> Message:
        return Message({"count": reader.count_series(self.selectors, *self._span_ms, self._limit)})

    def _label_names(self, reader: StoredReader, charge: Charge) -> Message:
        return Message({"names": reader.label_names(self.selectors, *self._span_ms)})

    def _label_values(self, reader: StoredReader, charge: Charge) -> Message:
        return Message({}, {"values": reader.label_values(self._name, self.selectors, *self._span_ms)})

    def _cardinality(self, reader: StoredReader, charge: Charge) -> Message:
        found = reader.cardinality(*self._span_ms)
        pairs: dict[str, Any] = {
            name: found.pairs[name].combine_chunks() for name in found.pairs.column_names
        }
        return Message({"series": found.series}, pairs)

    def _metadata(self, reader: StoredReader, charge: Charge) -> Message:
        return Message({"metadata": {name: [*entry] for name, entry in reader.metadata().items()}})


_ANSWERS: dict[str, Callable[[ReadCall, StoredReader, Charge], Message]] = {
    "series": ReadCall._series,
    "rows": ReadCall._rows,
    "count": ReadCall._count,
    "label_names": ReadCall._label_names,
    "label_values": ReadCall._label_values,
    "cardinality": ReadCall._cardinality,
    "metadata": ReadCall._metadata,
}
