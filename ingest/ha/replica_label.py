"""Takes the replica label off a request's series."""

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import U8, I32x2D, MutBools, MutI32, MutI64, MutU64x2D, U64x2D, kernel
from promlake.common.words import PADDING_BYTES, as_int, same_bytes
from promlake.ingest.decoded_labels import DecodedLabels
from promlake.ingest.parsing import NAME_LENGTH, TEXT_START
from promlake.ingest.request import WriteRequest


def take_replicas(request: WriteRequest, labels: DecodedLabels) -> NDArray[np.int32]:
    """For each series an odd digest of its replica's name, or 0 if it had none."""
    name = request.settings.ha_replica_label.encode()
    replicas = np.zeros(len(request.fingerprints), np.int32)
    _strip_label(
        np.frombuffer(name + bytes(PADDING_BYTES), np.uint8),
        labels.pairs, labels.hashes, labels.text, np.zeros(len(labels.pairs), np.bool_),
        labels.ends, labels.labels, request.fingerprints, replicas,
    )  # fmt: skip
    return replicas


@kernel
def _strip_label(
    name: U8,
    pairs: I32x2D,
    hashes: U64x2D,
    text: U8,
    is_replica: MutBools,
    ends: MutI64,
    labels: MutI32,
    fingerprints: MutU64x2D,
    replicas: MutI32,
) -> None:
    length = len(name) - PADDING_BYTES
    for pair in range(len(pairs)):
        is_replica[pair] = pairs[pair, NAME_LENGTH] == length and same_bytes(
            text, as_int(pairs[pair, TEXT_START]), name, as_int(0), length
        )
    position = kept = 0
    for series in range(len(fingerprints)):
        while position < ends[series + 1]:
            pair = labels[position]
            position += 1
            if is_replica[pair]:
                fingerprints[series, 0] -= hashes[pair, 0]
                fingerprints[series, 1] -= hashes[pair, 1]
                replicas[series] = hashes[pair, 0] | np.uint64(1)
            else:
                labels[kept] = pair
                kept += 1
        ends[series + 1] = kept
