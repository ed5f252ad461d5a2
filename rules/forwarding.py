"""A query node stores nothing, so its rules' results go to a writer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import cramjam
import numpy as np

from promlake.common.arrays import arrow_of, offsets_of
from promlake.common.errors import RetryLaterError
from promlake.model.batch import Refusal, WriteBatch, WriteResult
from promlake.model.rows import Rows, Samples
from promlake.model.tables import Table
from promlake.query.api.remote_read_encoding import encode_series
from promlake.storage.bucket.calls.messages import PATH_PREFIX, Message

if TYPE_CHECKING:
    from promlake.storage.bucket.calls.writer_client import WriterClient
    from promlake.storage.bucket.query_node.merged_store import MergedStore

_SERIES_A_REQUEST = 5000


class Forwarder:
    """Writes to the first writer by name that takes them, and to its HA partner."""

    def __init__(self, lake: MergedStore) -> None:
        self.directory = lake.directory
        self._lake = lake

    def append(self, batches: Sequence[WriteBatch]) -> list[WriteResult]:
        bodies = [body for batch in batches for body in _bodies_of(batch)]
        failure = RetryLaterError("No writer is answering, so the rule's results cannot be stored.")
        chosen, results = None, []
        for view in self._lake.writers.poll():
            if view.client is not None and chosen in (None, view.pairing):
                try:
                    results += [_send(view.client, body) for body in bodies]
                    chosen = view.pairing
                except RetryLaterError as error:
                    failure = error
        if chosen is None:
            raise failure
        return results


def _send(client: WriterClient, body: bytes) -> WriteResult:
    reply = client.request("POST", PATH_PREFIX + "write", params={"writer": client.name}, content=body)
    refusal = Message.decode(reply.content).header["refusal"]
    return WriteResult(refusals=[Refusal("writer", 0, f"at {client}: {refusal}")] if refusal else [])


def _bodies_of(batch: WriteBatch) -> Iterator[bytes]:
    """A rule's points are in the order of their series."""

    def within(table: Table, first: int, end: int) -> tuple[slice, np.ndarray]:
        series = batch.points[table].series
        low, high = series.searchsorted([first, end])
        return slice(low, high), offsets_of(np.bincount(series[low:high] - first, minlength=end - first))

    for first in range(0, len(batch.fingerprints), _SERIES_A_REQUEST):
        end = min(first + _SERIES_A_REQUEST, len(batch.fingerprints))
        floats, (rows, offsets) = batch.points[Table.SAMPLES], within(Table.SAMPLES, first, end)
        samples, histograms = Samples(offsets, floats.ts_ms[rows], floats.payload[rows]), None
        if (points := batch.points.get(Table.HISTOGRAMS)) is not None:
            rows, offsets = within(Table.HISTOGRAMS, first, end)
            payload = points.payload.take(arrow_of(np.arange(rows.start, rows.stop)))
            histograms = Rows(offsets, points.ts_ms[rows], payload)
        if message := encode_series(batch.labels_of(np.arange(first, end)), samples, histograms):
            yield bytes(cramjam.snappy.compress_raw(message))
