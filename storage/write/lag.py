"""How far behind the present the senders are while they catch up after an outage."""

import time
from collections import Counter

from promlake.common.units import MINUTE_MS

_PERIOD_SECONDS = 60.0
# Fewer late rows than this are cheap enough to look up in the index.
_LEAST_SHARE = 0.1


class Lag:
    """Counts the rows of the last minute or two by their age. The writer's lock guards it."""

    def __init__(self) -> None:
        self._earlier: Counter[int] = Counter()
        self._rows_by_minutes: Counter[int] = Counter()
        self._period_started = time.monotonic()

    def note(self, rows: int, age_ms: int) -> None:
        self._turn()
        self._rows_by_minutes[age_ms // MINUTE_MS] += rows

    def typical_ms(self, least_ms: int) -> int:
        """The median age of the rows that were at least this old, or 0 if they were few."""
        self._turn()
        counts = self._earlier + self._rows_by_minutes
        late = {minutes: rows for minutes, rows in counts.items() if minutes * MINUTE_MS >= least_ms}
        remaining = sum(late.values()) / 2
        if 2 * remaining >= _LEAST_SHARE * counts.total():
            for minutes in sorted(late):
                remaining -= late[minutes]
                if remaining <= 0:
                    return minutes * MINUTE_MS
        return 0

    def _turn(self) -> None:
        periods = (time.monotonic() - self._period_started) / _PERIOD_SECONDS
        if periods >= 1:
            self._earlier = self._rows_by_minutes if periods < 2 else Counter()
            self._rows_by_minutes, self._period_started = Counter(), time.monotonic()
