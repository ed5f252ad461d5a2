"""Feeds damaged messages to the decoder. test_decoder.py runs it with numba's bounds checks on."""

import collections
import json
import random
import sys

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from promlake.common.errors import BadInputError
from promlake.common.jit import U8, kernel
from promlake.common.words import as_int, word_at
from promlake.ingest import parsing
from promlake.ingest.decoder import Decoder
from promlake.ingest.settings import IngestSettings
from promlake.model.tables import Table
from tests.ingest.decoding import bits, rows_of
from tests.support.remote_write import (
    REQUEST_CLASSES,
    Exemplar,
    Histogram,
    Metadata,
    Series,
    compress,
    request,
)

SERIES = [
    Series(
        {"__name__": "a", "job": "é" * 70}, [(1, 1.5), (-2, 0.0)], metadata=Metadata("gauge", "Help", "s")
    ),
    Series({"__name__": "a", "b": "c"}, [(3, 2.0)], [Exemplar(3, 1.0, {"trace_id": "abc", "x": "y"})]),
    Series({"__name__": "h"}, [(4, Histogram(7, 2.0, 3, 0.1, 1, {-1: 1, 0: 2, 5: 1}, {2: 2}))]),
    Series(
        {"__name__": "c"}, [(5, Histogram(3.0, 2.0, -53, positive={0: 1.0, 2: 2.0}, custom_values=[1, 2]))]
    ),
]
AWKWARD = [
    b"\x00",
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff" * 4 + b"\x07",
    b"\xff" * 9 + b"\x01",
    b"\xff" * 8 + b"\x7f",
]


def damaged(message, rng):
    if rng.random() < 0.05:
        return rng.randbytes(rng.randrange(40))
    data = bytearray(message)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(32)]), rng.choice(AWKWARD)])
        data[at : at + rng.choice([len(patch)] * 8 + [0, len(data)])] = patch
    return bytes(data)


@kernel
def first_word(data: U8) -> int:
    return word_at(data, as_int(0))


def main(rounds):
    # The checks must really be on, also for whole-word loads.
    with pytest.raises(IndexError):
        first_word(np.zeros(4, np.uint8))

    rng, decoder, settings, outcomes = random.Random(1), Decoder(), IngestSettings(), collections.Counter()
    messages = {version: request(SERIES, version).SerializeToString() for version in (1, 2)}
    for _ in range(rounds):
        version = rng.choice([1, 2])
        message = damaged(messages[version], rng)
        # Arrays that are barely large enough put the kernel's own checks to work.
        decoder.room = [rng.randint(1, 5) for _ in range(parsing.METADATA + 1)]
        try:
            decoded, _ = decoder.decode(compress(message), "snappy", version == 2, settings)
        except BadInputError:
            outcomes["invalid"] += 1
            continue
        rows = {table: rows_of(decoded, table) for table in Table}
        outcomes["partly refused" if decoded.refusals else "accepted"] += 1
        try:
            parsed = REQUEST_CLASSES[version].FromString(message)
        except DecodeError:
            continue
        if not decoded.refusals and not decoded.stale_histograms:
            sent = [(s.timestamp, bits(s.value)) for entry in parsed.timeseries for s in entry.samples]
            assert [(ts, bits(value)) for _, ts, value in rows[Table.SAMPLES]] == sent, message
            outcomes["compared"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
