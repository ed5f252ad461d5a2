"""The rows that judging.py works on: finds them, makes room for them, and saves their claims."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS, MIN_TIME_MS, now_ms
from promlake.model.keys import table_size

from . import judging
from .claims import CLAIMS, NOBODY
from .claims_file import RECORD, ClaimsFile
from .judging import COVERED_FROM, HIGH, KEPT_AT, LOW, NEWEST, UNSEEN_UNTIL

# Longer than Prometheus and its agent keep what they could not send.
FORGET_AFTER_MS = 6 * HOUR_MS
_LEAST_ROWS = 4096
_MOST_UNSAVED_REQUESTS = 1024


class SeriesTable:
    """A series without a row has no stored value after `unseen_until_ms`."""

    def __init__(self, claims_path: Path, unseen_until_ms: int) -> None:
        self._file = ClaimsFile(claims_path)
        self._unseen_until_ms = unseen_until_ms
        self._unsaved: list[NDArray[np.int64]] = []
        self._size = 0
        self.times = np.zeros((0, judging.TIME_FIELDS), np.int64)
        self.notes = np.zeros((0, judging.NOTE_FIELDS), np.int32)
        self._make_room(0)
        self._load(self._file.read())

    def has_room(self, series: int) -> bool:
        return self._size + series <= len(self.times)

    def rows_of(self, fingerprints: NDArray[np.uint64], is_wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Unless it `has_room` for them, all rows move."""
        if not self.has_room(len(fingerprints)):
            self._make_room(len(fingerprints))
        rows, size = np.empty(len(fingerprints), np.int64), self._size
        self._size = judging.find_rows(
            self._slots, self.times, size, fingerprints.view(np.int64), is_wanted, rows
        )
        if self._size > size:
            new = self.times[size : self._size]
            new[:, :LOW] = new[:, HIGH + 1 :] = MIN_TIME_MS
            new[:, UNSEEN_UNTIL] = self._unseen_until_ms
        return rows

    def doubt(self, rows: NDArray[np.int64] | None = None) -> None:
        """What these rows, or all, have seen kept may not be in the store. Their claims still hold."""
        chosen = slice(self._size) if rows is None else rows
        times = self.times
        times[chosen, UNSEEN_UNTIL] = np.maximum(times[chosen, UNSEEN_UNTIL], times[chosen, NEWEST])
        times[chosen, NEWEST] = times[chosen, COVERED_FROM] = MIN_TIME_MS

    def forget(self, fingerprints: NDArray[np.uint64]) -> None:
        """For series that the store has no room for. They must not fill this table either."""
        rows = self.rows_of(fingerprints, np.ones(len(fingerprints), np.bool_))
        self.doubt(rows)
        self.times[rows, :CLAIMS], self.notes[rows] = MIN_TIME_MS, 0

    def note_new_claims(self, rows: NDArray[np.int64]) -> None:
        self._unsaved.append(rows)
        if len(self._unsaved) > _MOST_UNSAVED_REQUESTS:  # As while the disk is full.
            self._unsaved = [np.arange(self._size)]

    @property
    def has_unsaved_claims(self) -> bool:
        return bool(self._unsaved)

    def save_claims(self) -> None:
        if self._file.records is None or self._file.records > 2 * self._size + _LEAST_ROWS:
            self._file.replace(self._records(np.arange(self._size)))
        else:
            self._file.append(self._records(np.concatenate(self._unsaved)))
        self._unsaved.clear()

    def _records(self, rows: NDArray[np.int64]) -> NDArray[np.void]:
        records = np.empty(len(rows), RECORD)
        records["fingerprint"] = self.times[rows, LOW : HIGH + 1].view(np.uint64)
        records["starts_ms"], records["owners"] = self.times[rows, :CLAIMS], self.notes[rows, :CLAIMS]
        return records

    def _load(self, records: NDArray[np.void]) -> None:
        rows = self.rows_of(np.ascontiguousarray(records["fingerprint"]), np.ones(len(records), np.bool_))
        last = np.zeros(self._size, np.int64)
        np.maximum.at(last, rows, np.arange(len(rows)))
        self.times[: self._size, :CLAIMS] = records["starts_ms"][last]
        self.notes[: self._size, :CLAIMS] = records["owners"][last]
        self.times[: self._size, KEPT_AT] = now_ms()

    def _make_room(self, series: int) -> None:
        """Also drops the series that have long been quiet."""
        times, notes = self.times[: self._size], self.notes[: self._size]
        has_claims = (notes[:, :CLAIMS] != NOBODY).any(axis=1)
        is_quiet = has_claims & (times[:, KEPT_AT] < now_ms() - FORGET_AFTER_MS)
        self._unseen_until_ms = int(
            times[is_quiet][:, [NEWEST, UNSEEN_UNTIL]].max(initial=self._unseen_until_ms)
        )
        kept = np.flatnonzero(has_claims & ~is_quiet)
        capacity = max(3 * (len(kept) + series) // 2, _LEAST_ROWS)
        self.times = np.zeros((capacity, judging.TIME_FIELDS), np.int64)
        self.notes = np.zeros((capacity, judging.NOTE_FIELDS), np.int32)
        times.take(kept, axis=0, out=self.times[: len(kept)], mode="clip")
        notes.take(kept, axis=0, out=self.notes[: len(kept)], mode="clip")
        self._slots = np.zeros(table_size(capacity), np.int32)
        fingerprints = np.ascontiguousarray(self.times[: len(kept), LOW : HIGH + 1])
        self._size = judging.find_rows(
            self._slots, self.times, 0, fingerprints, np.ones(len(kept), np.bool_), np.empty_like(kept)
        )
        if self._unsaved:  # Their rows have moved.
            self._unsaved = [np.arange(self._size)]
