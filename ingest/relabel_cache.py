"""Relabelling on write. The rules run when a series is first seen; after that it costs one look-up."""

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import MutU64x2D, U64x2D, helper, kernel
from promlake.common.units import MINUTE_MS
from promlake.common.words import as_int
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import METRIC_NAME, LabelRows

from .problems import NAME_RELABELLED_AWAY
from .relabel import relabel
from .request import WriteRequest
from .settings import IngestSettings

# An entry is a fingerprint as sent, then as stored. In place of the latter it may hold (0, one of these).
_UNKNOWN, _DROPPED, _NAMELESS = range(3)
# The minute of its last use takes the place of the low 16 bits of its second word.
_MINUTE_BITS = np.uint64(0xFFFF)
_FORGETTABLE_AFTER_MINUTES = np.uint64(10)
_ENTRY_BYTES = 32
_FIRST_ENTRIES = 1 << 14
_MAX_LOAD = 0.75


class Relabeller:
    """For one thread, and one list of rules."""

    def __init__(self, settings: IngestSettings) -> None:
        self._rules = settings.write_relabel_configs
        self._cache_size = settings.relabel_cache_size
        self._entries = np.zeros((_FIRST_ENTRIES if self._rules else 0, 4), np.uint64)
        self._filled = 0
        self._rebuilt_at_minute = -1

    def follows(self, settings: IngestSettings) -> bool:
        return (
            self._rules == settings.write_relabel_configs and self._cache_size == settings.relabel_cache_size
        )

    def apply(self, request: WriteRequest, now_ms: int, is_trusted: bool = True) -> None:
        """A request that is not trusted may have chosen its fingerprints, so it does without the cache."""
        if not self._rules:
            return
        sent_labels_of, minute = request.labels_of, now_ms // MINUTE_MS
        outcomes = np.zeros_like(request.fingerprints)
        fresh, fresh_labels = np.empty(0, np.int64), None
        if not is_trusted or _look_up(self._entries, request.fingerprints, minute, outcomes):
            fresh = np.flatnonzero(_is_marked(outcomes, _UNKNOWN) & request.series_with_points())
            if len(fresh):
                fresh_labels, outcomes[fresh] = self._evaluate(sent_labels_of(fresh))
                if is_trusted:
                    self._remember(np.hstack([request.fingerprints[fresh], outcomes[fresh]]), minute)
            if (is_nameless := _is_marked(outcomes, _NAMELESS)).any():
                request.refuse_series(is_nameless * np.uint8(NAME_RELABELLED_AWAY))
            is_dropped = _is_marked(outcomes, _DROPPED)
            for table, points in request.points.items():
                request.discard(table, "relabel", is_dropped[points.series])

        def labels_of(positions: NDArray[np.int64]) -> LabelRows:
            if fresh_labels is not None and np.isin(positions, fresh).all():
                return fresh_labels.take(np.searchsorted(fresh, positions))
            return relabel(sent_labels_of(positions), self._rules)[0].take(np.arange(len(positions)))

        request.fingerprints, request.labels_of = outcomes, labels_of

    def _evaluate(self, sent: LabelRows) -> tuple[LabelRows, NDArray[np.uint64]]:
        labels, is_kept = relabel(sent, self._rules)
        outcomes = fingerprints_of(labels)
        outcomes[labels.column(METRIC_NAME).codes == 0] = (0, _NAMELESS)
        outcomes[~is_kept] = (0, _DROPPED)
        return labels, outcomes

    def _remember(self, entries: NDArray[np.uint64], minute: int) -> None:
        """When the cache is full of series in use, the newest are left out: evicting would make all miss."""
        most = self._cache_size // _ENTRY_BYTES
        if len(entries) > self._room() and (len(self._entries) < most or minute != self._rebuilt_at_minute):
            self._rebuilt_at_minute = minute
            earlier = self._entries
            in_use = _forget_unused(earlier, minute)
            size = min(max(int(2.5 * (in_use + len(entries))), _FIRST_ENTRIES), most)
            self._entries = np.zeros((size, 4), np.uint64)
            self._filled = _insert(self._entries, earlier)
        entries[:, 1] = entries[:, 1] & ~_MINUTE_BITS | np.uint64(minute) & _MINUTE_BITS
        self._filled += _insert(self._entries, entries[: self._room()])

    def _room(self) -> int:
        return int(_MAX_LOAD * len(self._entries)) - self._filled


def _is_marked(outcomes: NDArray[np.uint64], mark: int) -> NDArray[np.bool_]:
    return (outcomes[:, 0] == 0) & (outcomes[:, 1] == mark)


@helper
def _slot_for(entries: U64x2D, first_word: np.uint64, second_word: np.uint64) -> int:
    """The slot that holds this fingerprint, or else the empty one where it belongs."""
    slot = as_int(first_word % np.uint64(len(entries)))
    while entries[slot, 0] and (
        entries[slot, 0] != first_word or entries[slot, 1] ^ second_word > _MINUTE_BITS
    ):
        slot = slot + 1 if slot + 1 < len(entries) else 0
    return slot


@kernel
def _look_up(entries: MutU64x2D, fingerprints: U64x2D, minute: int, outcomes: MutU64x2D) -> int:
    """Returns how many outcomes are not fingerprints."""
    exceptions = 0
    for series in range(len(fingerprints)):
        slot = _slot_for(entries, fingerprints[series, 0], fingerprints[series, 1])
        if entries[slot, 0]:
            entries[slot, 1] = entries[slot, 1] & ~_MINUTE_BITS | np.uint64(minute) & _MINUTE_BITS
            outcomes[series, 0], outcomes[series, 1] = entries[slot, 2], entries[slot, 3]
        exceptions += outcomes[series, 0] == 0
    return exceptions


@kernel
def _insert(entries: MutU64x2D, added: U64x2D) -> int:
    """Returns how many empty slots were filled."""
    filled = 0
    for row in range(len(added)):
        if added[row, 0]:
            slot = _slot_for(entries, added[row, 0], added[row, 1])
            filled += entries[slot, 0] == 0
            for column in range(4):
                entries[slot, column] = added[row, column]
    return filled


@kernel
def _forget_unused(entries: MutU64x2D, minute: int) -> int:
    """Returns how many are left. The gaps break look-ups, so the rest must move to a new table."""
    left = 0
    for slot in range(len(entries)):
        if (np.uint64(minute) - entries[slot, 1]) & _MINUTE_BITS > _FORGETTABLE_AFTER_MINUTES:
            entries[slot, 0] = 0
        left += entries[slot, 0] != 0
    return left
