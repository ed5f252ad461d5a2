"""The series that each client with a limit has written lately."""

import base64
import logging
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common.durable import read_document, write_document
from promlake.common.errors import DamagedFileError

logger = logging.getLogger(__name__)

_DOCUMENT, _VERSION = "client series", 1


class ClientSeries:
    """Thread-safe. A series is known by half of its fingerprint: a clash only makes a count one too low."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        # For each client, a row of sorted keys and a row of the times at which they stop counting.
        self._tables: dict[str, NDArray[np.int64]] = {}
        with suppress(FileNotFoundError, DamagedFileError):
            for client, text in read_document(path, _DOCUMENT, _VERSION).items():
                self._tables[client] = np.frombuffer(base64.b64decode(text), np.int64).reshape(2, -1).copy()

    def count(self, client: str, now_ms: int) -> int:
        with self._lock:
            return int(np.count_nonzero(self._tables[client][1] > now_ms)) if client in self._tables else 0

    def admit(
        self, client: str, keys: NDArray[np.int64], until_ms: NDArray[np.int64], limit: int, now_ms: int
    ) -> NDArray[np.bool_]:
        """Which series are active already, or else are among the first to fit."""
        with self._lock:
            table = self._tables.get(client, np.empty((2, 0), np.int64))
            places = table[0].searchsorted(keys)
            is_active = places < table.shape[1]
            found = table[:, places[is_active]]
            is_active[is_active] = (found[0] == keys[is_active]) & (found[1] > now_ms)
            table[1, places[is_active]] = until_ms[is_active]
            if is_active.all():
                return is_active
            table, new = table.compress(table[1] > now_ms, axis=1), np.flatnonzero(~is_active)
            firsts = np.sort(np.unique(keys[new], return_index=True)[1])
            fitting = new[firsts[: max(limit - table.shape[1], 0)]]
            fitting = fitting[keys[fitting].argsort()]
            added = np.stack([keys[fitting], until_ms[fitting]])
            self._tables[client] = np.insert(table, table[0].searchsorted(added[0]), added, axis=1)
            return is_active | np.isin(keys, added[0])

    def save(self) -> None:
        """So that after a restart new series do not take the places of those that were active."""
        with self._lock:
            tables = {client: table.tobytes() for client, table in self._tables.items()}
        if tables:
            body = {client: base64.b64encode(table).decode() for client, table in tables.items()}
            try:
                write_document(self._path, _DOCUMENT, _VERSION, body)
            except OSError as error:
                logger.warning("Cannot save the clients' active series, and will try again: %s", error)
