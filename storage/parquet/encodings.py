"""Which Parquet encoding and zstd level each column of a row group gets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.model.rollups import INTEGER_COLUMNS
from promlake.model.rows import Assembled

_PLAIN, _DELTA, _SPLIT = "PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"
_RECENT_ZSTD_LEVEL, _SEALED_ZSTD_LEVEL, _SEARCHING_ZSTD_LEVEL = 1, 3, 6
_TRIAL_RUNS, _TRIAL_RUN_VALUES, _TRIAL_ZSTD_LEVEL = 16, 1024, 3
# After zstd, for a time that no earlier series of the group has.
_PLAIN_TIME_BITS = 16


def choose_encodings(rows: Assembled, is_sealed: bool) -> dict[str, Any]:
    """As options of Arrow's writer. Recent files are soon rewritten, so they are not worth a choice.

    Split bytes would make `ts` smaller still, but many readers take that encoding only for floats.
    """
    encodings = {"series_id": _DELTA, "ts": _PLAIN if is_sealed and _times_are_better_plain(rows) else _DELTA}
    if rows.payload is None:
        encodings["value"] = _PLAIN if is_sealed and _values_are_better_plain(rows.cells) else _SPLIT
    levels: int | dict[str, int] = _SEALED_ZSTD_LEVEL if is_sealed else _RECENT_ZSTD_LEVEL
    if encodings.get("value") == _PLAIN:
        # A longer search takes twice the time. It makes plain values a ninth smaller, and the rest hardly.
        levels = {**dict.fromkeys(("metric", *encodings), _SEALED_ZSTD_LEVEL), "value": _SEARCHING_ZSTD_LEVEL}
    return {"column_encoding": encodings, "compression_level": levels}


def choose_rollup_encodings(floats: Mapping[str, NDArray[np.int64]]) -> dict[str, Any]:
    """`floats` are the bits of each column of doubles.

    Jittery gaps take a third of the bytes as deltas, and a sixth of the time to decode.
    """
    chosen = {name: _PLAIN if _values_are_better_plain(cells) else _SPLIT for name, cells in floats.items()}
    return {
        "column_encoding": dict.fromkeys(("series_id", "ts", *INTEGER_COLUMNS), _DELTA) | chosen,
        "compression_level": _SEALED_ZSTD_LEVEL,
    }


def _times_are_better_plain(rows: Assembled) -> bool:
    """Deltas pay for jitter in every series. Plain times pay once for all the series of a target.

    That is because zstd finds repeats only at whole bytes, and deltas are packed in bits.
    """
    if len(rows.ts_ms) < 3:
        return False
    firsts_ms, lasts_ms = rows.ts_ms[rows.offsets[:-1]], rows.ts_ms[rows.offsets[1:] - 1]
    distinct_share = len(np.unique((firsts_ms << 24) + lasts_ms)) / len(firsts_ms)
    jitter_bits = np.log2(np.abs(np.diff(_sample(rows.ts_ms), 2)) + 1).mean()
    return bool(_PLAIN_TIME_BITS * distinct_share < jitter_bits)


def _values_are_better_plain(cells: NDArray[np.int64]) -> bool:
    """Whole values repeat in decimal gauges; in integer counters, only their upper bytes do.

    Choosing for each row group takes an eighth off the value column of the simulated fleet.
    """
    plain = _sample(cells).view(np.uint8)
    split = plain.reshape(-1, 8).T.ravel()
    codec = pa.Codec("zstd", _TRIAL_ZSTD_LEVEL)
    return bool(codec.compress(plain).size < codec.compress(split).size)


def _sample(column: NDArray[np.int64]) -> NDArray[np.int64]:
    stride = max(len(column) // _TRIAL_RUNS, _TRIAL_RUN_VALUES)
    runs = [column[first : first + _TRIAL_RUN_VALUES] for first in range(0, len(column), stride)]
    return np.concatenate(runs)
