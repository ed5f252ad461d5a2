"""Follows each GPU's energy counter from hour to hour, also as it passes from one pod's series to another."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.units import MIN_TIME_MS
from promlake.model.fleet.definition import Selection
from promlake.model.labels import ONLY_EMPTY

from .naming import find
from .runs import GPU_SHIFT, LONGEST_INTERVAL_MS, Runs
from .shares import Parts

ENERGY = Selection("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION")

_MILLIJOULES = 1000


class Meters:
    """Holds each GPU's last reading, for the first hour of the next day."""

    def __init__(self) -> None:
        self._keys: pa.Array = ONLY_EMPTY[:0]
        self._last_ms, self._last_values = np.empty(0, np.int64), np.empty(0)

    def renumber(self, keys: pa.Array) -> None:
        """From now on, GPUs are numbered by their place among these."""
        before, self._keys = find(keys, self._keys), keys
        self._last_ms = np.append(self._last_ms, MIN_TIME_MS)[before]
        self._last_values = np.append(self._last_values, np.nan)[before]

    def joules(
        self, runs: Runs, gpus: NDArray[np.int64], parts: Parts, intervals_ms: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """Of all of some GPUs' runs in the day. Not finite where it is unknown."""
        earlier_ms, earlier = self._readings_before(runs, gpus)
        # On a shared GPU, another run may have counted all but the last interval.
        longest_gap_ms = np.where(parts.of_gpu == 1, LONGEST_INTERVAL_MS, intervals_ms) + intervals_ms // 2
        with np.errstate(invalid="ignore"):
            steps = np.fmax(runs.columns["first_value"] - earlier, 0)
            rises = runs.rises() + np.where(runs.first_ms - earlier_ms <= longest_gap_ms, steps, 0)
            return np.where(parts.is_disputed, np.nan, rises * parts.of_gpu / _MILLIJOULES)

    def _readings_before(
        self, runs: Runs, gpus: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """For each run, the time and value with which the latest earlier run of its GPU ended."""
        origins = gpus << GPU_SHIFT
        order = np.argsort(origins + runs.last_ms, kind="stable")
        places = (origins + runs.last_ms)[order].searchsorted(origins + runs.first_ms) - 1
        before, values = order[places], runs.columns["last_value"]
        is_today = (places >= 0) & (gpus[before] == gpus)
        found = (
            np.where(is_today, runs.last_ms[before], self._last_ms[gpus]),
            np.where(is_today, values[before], self._last_values[gpus]),
        )
        latest = order[np.append(np.diff(gpus[order]) > 0, True)]
        self._last_ms[gpus[latest]], self._last_values[gpus[latest]] = runs.last_ms[latest], values[latest]
        return found
