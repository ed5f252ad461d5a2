"""Follows how far each of a job's GPUs is behind its peers, from period to period."""

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import MINUTE_MS, SECOND_MS
from promlake.model.fleet.definition import BUSY_JOB_PERCENT, STRAGGLER_MINUTES, STRAGGLER_RATIO

from .periods import Matrix, Periods


class Lags:
    """A *spell* is a row of periods of lagging. Neither a gap nor a pause of the whole job ends it.

    `lost_seconds` weighs the time by the part of its peers' work that the GPU did not do. `onset_ms` and
    `until_ms` are those of a straggler's worst spell.
    """

    def __init__(self, gpus: int) -> None:
        self.seconds, self.lost_seconds = np.zeros(gpus), np.zeros(gpus)
        self.onset_ms, self.until_ms = np.zeros(gpus, np.int64), np.zeros(gpus, np.int64)
        self._worst_lost = np.zeros(gpus)
        self._spell_seconds, self._spell_lost = np.zeros(gpus), np.zeros(gpus)
        self._spell_onset_ms = np.zeros(gpus, np.int64)

    @property
    def is_straggler(self) -> NDArray[np.bool_]:
        return self._worst_lost > 0

    def follow(self, periods: Periods, percent: Matrix, usual: Matrix, seconds: Matrix) -> None:
        """The periods that come next. `percent` is NaN where it is unknown."""
        is_compared = (usual > BUSY_JOB_PERCENT) & ~np.isnan(percent)
        lags = is_compared & (percent < STRAGGLER_RATIO * usual)
        seconds = lags * np.minimum(seconds, (periods.ends_ms - periods.starts_ms) / SECOND_MS)
        lost = seconds * (1 - np.divide(percent, usual, out=np.ones_like(usual), where=lags))
        self.seconds += seconds.sum(axis=1)
        self.lost_seconds += lost.sum(axis=1)
        for period, (start_ms, end_ms) in enumerate(zip(periods.starts_ms, periods.ends_ms, strict=True)):
            goes_on = lags[:, period] | ~is_compared[:, period]
            self._spell_onset_ms[self._spell_seconds == 0] = start_ms
            self._spell_seconds = self._spell_seconds * goes_on + seconds[:, period]
            self._spell_lost = self._spell_lost * goes_on + lost[:, period]
            is_long = self._spell_seconds * SECOND_MS >= STRAGGLER_MINUTES * MINUTE_MS
            is_worst = is_long & (self._spell_lost > self._worst_lost)
            self._worst_lost[is_worst] = self._spell_lost[is_worst]
            self.onset_ms[is_worst], self.until_ms[is_worst] = self._spell_onset_ms[is_worst], end_ms
