"""What a writer answers to query nodes. It keeps nothing between calls: rows are asked for by key."""

from collections.abc import Callable

import numpy as np

from promlake.common.errors import BadInputError
from promlake.model.rows import assemble
from promlake.model.tables import Table
from promlake.storage.index.hours import hour_bits
from promlake.storage.read.stored_reader import StoredReader

from .messages import MALFORMED, Message, key_arrays

# Told of the series and bytes that an answer is about to take, and may refuse them.
Charge = Callable[[int, int], None]
_BYTES_A_SERIES = 256
_BYTES_A_ROW = 48
_OPERATIONS = (
    "series",
    "rows",
    "count",
    "label_names",
    "label_values",
    "cardinality",
    "metadata",
    "want_rollups",
)


class ReadCall:
    def __init__(self, operation: str, body: bytes) -> None:
        if operation not in _OPERATIONS:
            raise BadInputError(f"{operation[:100]!r} is not one of {', '.join(_OPERATIONS)}")
        self._operation = operation
        message = Message.decode(body)
        header = message.header
        try:
            self._selectors = message.selectors()
            self._span_ms = message.span_ms()
            self._limit = None if header.get("limit") is None else min(max(int(header["limit"]), 0), 2**53)
            self._name = str(header.get("name", ""))
            self._metrics = [str(name) for name in header.get("metrics", ())]
            self._table = Table(header.get("table", Table.SAMPLES))
            self._keys = message.series_keys() if operation == "rows" else None
        except MALFORMED as error:
            raise BadInputError(f"the message is not a call to {operation}: {error!r:.200}") from None

    def answer(self, reader: StoredReader, charge: Charge) -> Message:
        header, arrays = self._answer(reader, charge)
        return Message({**header, "warnings": reader.warnings}, arrays)

    def _answer(self, reader: StoredReader, charge: Charge) -> Message:
        selectors, span_ms = self._selectors, self._span_ms
        match self._operation:
            case "series":
                return self._series(reader, charge)
            case "rows":
                return self._rows(reader, charge)
            case "count":
                return Message({"count": reader.count_series(selectors, *span_ms, self._limit)})
            case "label_names":
                return Message({"names": reader.label_names(selectors, *span_ms)})
            case "label_values":
                return Message({}, {"values": reader.label_values(self._name, selectors, *span_ms)})
            case "cardinality":
                found = reader.cardinality(*span_ms, selectors)
                pairs = {name: found.pairs[name].combine_chunks() for name in found.pairs.column_names}
                return Message({"series": found.series}, pairs)
            case "want_rollups":
                reader.note_demand(self._metrics, span_ms[0])
                return Message({})
            case _:
                return Message({"metadata": {name: [*entry] for name, entry in reader.metadata().items()}})

    def _series(self, reader: StoredReader, charge: Charge) -> Message:
        count = reader.count_series(self._selectors, *self._span_ms, self._limit)
        count = min(count, self._limit or count)
        charge(count, count * _BYTES_A_SERIES)
        series = reader.matched_series(self._selectors, *self._span_ms, self._limit)
        keys, labels = series.keys, series.labels(slice(None)).to_rows()
        estimates = {
            str(table): float(reader.scanner.estimate_rows(table, keys, *self._span_ms))
            for table in Table
            if len(keys) and reader.scanner.might_hold(table, keys, *self._span_ms)
        }
        arrays = {
            "fingerprints": series.fingerprints(),
            "label_offsets": labels.offsets,
            "label_pairs": labels.pairs,
            "label_names": labels.names,
            "label_values": labels.values,
        }
        days = reader.scanner.days(*self._span_ms)
        has_expired = any(
            reader.scanner.manifest(day).rollups.expired_hours & hour_bits(day, *self._span_ms)
            for day in days
        )
        return Message({"rows": estimates, "expired": has_expired}, key_arrays(keys) | arrays)

    def _rows(self, reader: StoredReader, charge: Charge) -> Message:
        keys, table = self._keys, self._table
        if keys is None or not len(keys):
            raise BadInputError("a call to rows needs at least one key")
        charge(0, round(reader.scanner.estimate_rows(table, keys, *self._span_ms)) * _BYTES_A_ROW)
        pieces = reader.scanner.pieces(table, keys, np.arange(len(keys)), *self._span_ms)
        rows, _ = assemble(pieces, len(keys))
        arrays = {"offsets": rows.offsets, "ts": rows.ts_ms}
        if rows.payload is None:
            return Message({}, {**arrays, "cells": rows.cells})
        return Message({}, {**arrays, "payload": rows.payload_rows().to_struct_array()})
