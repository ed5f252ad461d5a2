"""Draws the timestamps and values of the simulated series. The same arguments give the same bits."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common.jit import F64, I32, F64x2D, I32x2D, MutF64, MutF64x2D, MutI64x2D, helper, kernel

from .exporter import BUCKET, COUNTER, GAUGE, Exporter

# The most that a sample's time can lie after its target's place in the scrape interval.
MAX_DELAY_MS = 1000
# What DCGM reports when it cannot read a field. A gauge has this value while its signal is NaN.
FAILED_READING = 2.0**32 - 1

_KIND, _BASE, _GAIN, _SIGNAL, _NOISE, _SPREAD, _STEP, _CEILING, _PER_SECOND = range(9)
_STREAM, _EXPORTER, _SCRAPES_PER_UPDATE, _OWN_TIMESTAMPS, _LIVES_WITH_POD = range(9, 14)


def shape_table(exporters: Sequence[Exporter], signals: Sequence[str], exact: bool) -> NDArray[np.float64]:
    """A row for each of the exporters' series, with the columns named above."""
    table = np.array(
        [
            (
                *series.shape[:_SIGNAL],
                signals.index(series.shape.signal),
                *series.shape[_NOISE:],
                number << 16 | series.stream,
                number,
                exporter.scrapes_per_update,
                exporter.own_timestamps,
                series.when == "has_pod",
            )
            for number, exporter in enumerate(exporters)
            for series in exporter.series
        ],
        np.float64,
    )
    if exact:
        table[:, [_NOISE, _SPREAD]] *= 1e-12  # A counter without any noise stands still.
    return table


@helper
def _scramble(first: int, second: int) -> int:
    """62 random bits, by SplitMix64's finalizer."""
    bits = np.uint64(first) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(second)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(2)))


@helper
def _uniform(bits: int) -> float:
    return (bits & 0xFFFFF) / 0x100000


@helper
def _bell(bits: int) -> float:
    """Roughly normal, with mean 0 and variance 1, and within -3 and 3."""
    return 2 * (_uniform(bits) + _uniform(bits >> 20) + _uniform(bits >> 40)) - 3


@kernel
def draw(
    machines: I32,
    rows: I32,
    states: MutF64,
    shapes: F64x2D,
    signals: F64x2D,
    uptimes_seconds: F64,
    target_offsets_ms: I32x2D,
    first_scrape: int,
    first_ms: int,
    interval_ms: int,
    ts_ms: MutI64x2D,
    values: MutF64x2D,
) -> None:
    """Fill a row of `ts_ms` and `values` for each series.

    A series' state is its total so far, or a gauge's distance from its level. NaN starts it anew.
    """
    seconds = interval_ms / 1000
    for i in range(len(rows)):
        machine, row, state = machines[i], rows[i], states[i]
        kind, noise, step = shapes[row, _KIND], shapes[row, _NOISE], shapes[row, _STEP]
        scrapes_per_update = int(shapes[row, _SCRAPES_PER_UPDATE])
        key = _scramble(machine, int(shapes[row, _STREAM]))
        scale = max(1 + shapes[row, _SPREAD] * _bell(key), 0.05)
        level = shapes[row, _BASE] + shapes[row, _GAIN] * signals[machine, int(shapes[row, _SIGNAL])]
        observed = shapes[row, _PER_SECOND] * scale
        if math.isnan(state):
            age = 0.0 if shapes[row, _LIVES_WITH_POD] or kind == GAUGE else uptimes_seconds[machine]
            state = age * level * (scale if kind == COUNTER else observed)
            state = np.floor(state) if kind == BUCKET else state
        offset_ms = target_offsets_ms[machine, int(shapes[row, _EXPORTER])]
        for j in range(values.shape[1]):
            scrape = first_scrape + j
            # Prometheus keeps to the rhythm unless a scrape starts more than 2 ms late.
            delay = _scramble(offset_ms, scrape)
            delay_ms = 3 + (delay >> 8 & 7) if delay & 63 == 0 else 0
            if shapes[row, _OWN_TIMESTAMPS]:
                delay_ms = delay % MAX_DELAY_MS
            ts_ms[i, j] = first_ms + j * interval_ms + offset_ms + delay_ms

            if noise > 0 and (scrapes_per_update == 1 or scrape % scrapes_per_update == 0):
                bits = _scramble(key, scrape)
                if kind == GAUGE:
                    state = 0.8 * state + 0.6 * _bell(bits)
                elif kind == COUNTER:
                    state += max(1 + noise * _bell(bits), 0.0) * level * scale * seconds * scrapes_per_update
                else:
                    # All of a histogram's series see the same observations, so its buckets stay in order.
                    more = _scramble(bits, 1)
                    count = np.floor(observed * seconds * (1 + 0.1 * _bell(more)) + _uniform(more >> 10))
                    tilt = noise * _bell(bits)
                    if kind == BUCKET:
                        state += np.floor(count * (level + tilt * level * (1 - level)) + _uniform(more >> 30))
                    else:
                        state += count * level * (1 - tilt)
            value = state
            if kind == GAUGE:
                value = min(max(level * scale * (1 + noise * state), 0.0), shapes[row, _CEILING])
                value = FAILED_READING if math.isnan(level) else value
            if step >= 1:
                value = np.floor(value / step + 0.5) * step
            elif step > 0:  # Dividing gives the double that parsing the decimal would.
                value = np.floor(value / step + 0.5) / np.rint(1 / step)
            values[i, j] = value
        states[i] = state
