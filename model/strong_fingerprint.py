"""The fingerprint of a series that a team writes: nobody can choose labels that give another series' one.

The plain fingerprint is a sum of fast hashes, which labels can be made to match. A strong one takes its place
from the moment that a team's request is decoded, so whatever knows series by fingerprint is safe unchanged.
Users see only the plain one.

This is a stored format. Each label is hashed with SHA-256, as its name, 0xFF and its value. The first half is
the start of the SHA-256 of those hashes' first 16 bytes, in name order. The second half is `_MARK` above the
low 32 bits of the plain second half. They point to the series' *twin*: its labels from a trusted sender.
"""

import hashlib
import operator
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work

from .fingerprint import fingerprints_of, label_texts
from .keys import group_fingerprints
from .labels import LabelRows, sorted_dictionary

Fingerprints = NDArray[np.uint64]
LabelsOf = Callable[[NDArray[np.int64]], LabelRows]

_HINT_BITS = np.uint64(0xFFFF_FFFF)
_MARK = np.uint64(0x7465_616D << 32)
_HASH_BYTES = 16
# The GIL is held for this many.
_HASHED_AT_ONCE = 1024


def strong_fingerprints_of(rows: LabelRows) -> Fingerprints:
    fingerprints = fingerprints_of(rows)
    fingerprints[:, 0] = label_set_hashes(rows)[:, 0]
    fingerprints[:, 1] = fingerprints[:, 1] & _HINT_BITS | _MARK
    return fingerprints


def label_set_hashes(rows: LabelRows) -> Fingerprints:
    """Cryptographic ones, of two halves each."""
    ranks, names = sorted_dictionary(rows.names)
    keys = np.arange(len(rows)).repeat(np.diff(rows.offsets)) * len(names) + ranks[rows.pairs]
    in_order = _hashes(label_texts(rows)).take(rows.pairs[keys.argsort(kind="stable")], axis=0)
    buffers = [None, pa.py_buffer(rows.offsets * _HASH_BYTES), pa.py_buffer(in_order)]
    return _hashes(pa.Array.from_buffers(pa.large_binary(), len(rows), buffers))


def are_strong(fingerprints: Fingerprints) -> NDArray[np.bool_]:
    """Also one in 2^32 of the plain ones, to which that does no harm."""
    return fingerprints[:, 1] & ~_HINT_BITS == _MARK


def plain_fingerprints(fingerprints: Fingerprints, labels_of: LabelsOf) -> Fingerprints:
    if len(strong := np.flatnonzero(are_strong(fingerprints))):
        fingerprints = fingerprints.copy()
        fingerprints[strong] = fingerprints_of(labels_of(strong))
    return fingerprints


def with_twins_joined(fingerprints: Fingerprints, labels_of: LabelsOf, unlabelled: int = 0) -> Fingerprints:
    """A plain one whose twin is here too becomes that twin. The last `unlabelled` have no labels."""
    is_strong = are_strong(fingerprints)
    if is_strong.all() or not is_strong.any():
        return fingerprints
    hints = fingerprints[:, 1] & _HINT_BITS
    suspects = np.flatnonzero(~is_strong & np.isin(hints, hints[is_strong]))
    groups, firsts = group_fingerprints(fingerprints[suspects])
    if not len(asked := suspects[firsts[suspects[firsts] < len(fingerprints) - unlabelled]]):
        return fingerprints
    twins, joined = strong_fingerprints_of(labels_of(asked)), fingerprints.copy()
    # The groups with labels come first.
    has_twin = np.isin(groups, np.flatnonzero(np.isin(twins[:, 0], fingerprints[is_strong, 0])))
    joined[suspects[has_twin]] = twins[groups[has_twin]]
    return joined


def _hashes(texts: pa.Array) -> Fingerprints:
    hashes = np.empty((len(texts), 2), np.uint64)
    for first in range(0, len(texts), _HASHED_AT_ONCE):
        work.checkpoint()
        some = map(hashlib.sha256, texts.slice(first, _HASHED_AT_ONCE).to_pylist())
        digests = b"".join(map(operator.methodcaller("digest"), some))
        hashes[first : first + _HASHED_AT_ONCE] = np.frombuffer(digests, "<u8").reshape(-1, 4)[:, :2]
    return hashes
