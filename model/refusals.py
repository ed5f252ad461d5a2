"""Names a series whose points were not stored, for its sender and in the log."""

import logging
import threading
import time
from collections.abc import Mapping

import numpy as np

from promlake.common.arrays import string_buffers

from .labels import METRIC_NAME, LabelRows, format_labels

logger = logging.getLogger(__name__)

# Senders keep about 1 KB of an error.
_SHOWN_BYTES_OF_A_TEXT, _SHOWN_CHARACTERS = 120, 500
_SHOWN_FIRST = (METRIC_NAME, "job", "instance")
_LOG_PERIOD_SECONDS = 60.0
_LINES_A_PERIOD = 10


def name_and_metric(example: LabelRows) -> tuple[str, str]:
    """The first label set as a message shows it, and its metric. Labels may be huge, or not UTF-8."""

    def shown(buffers: tuple[np.ndarray, np.ndarray], pair: int) -> str:
        offsets, data = buffers
        text = data[offsets[pair] : offsets[pair + 1]]
        start = text[:_SHOWN_BYTES_OF_A_TEXT].tobytes().decode(errors="replace")
        return start + "…" * (len(text) > _SHOWN_BYTES_OF_A_TEXT)

    names, values = string_buffers(example.names), string_buffers(example.values)
    pairs = example.pairs[example.offsets[0] : example.offsets[1]].tolist()
    pair_of = {shown(names, pair): pair for pair in pairs}
    labels: dict[str, str] = {}
    characters = 0
    for name in [*(name for name in _SHOWN_FIRST if name in pair_of), *pair_of]:
        if characters < _SHOWN_CHARACTERS and name not in labels:
            labels[name] = shown(values, pair_of[name])
            characters += len(name) + len(labels[name]) + len('="", ')
    more = f" and {len(pair_of) - len(labels)} more labels" if len(pair_of) > len(labels) else ""
    return format_labels(labels) + more, labels.get(METRIC_NAME, "")


class RefusalLog:
    """Thread-safe. Each reason has its own allowance: a line a minute for each of a few metrics."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logged_at: dict[str, Mapping[str, float]] = {}

    def is_due(self, reason: str, metric: str) -> bool:
        """If so, the line counts as written."""
        now = time.monotonic()
        with self._lock:
            earlier = self._logged_at.get(reason, {})
            recent = {name: at for name, at in earlier.items() if now - at < _LOG_PERIOD_SECONDS}
            if metric in recent or len(recent) >= _LINES_A_PERIOD:
                return False
            self._logged_at[reason] = recent | {metric: now}
            return True

    def note(self, reason: str, metric: str, message: str) -> None:
        if self.is_due(reason, metric):
            self.write(reason, message)

    @staticmethod
    def write(reason: str, message: str) -> None:
        printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
        logger.warning("Not stored (%s): %s", reason, printable)
