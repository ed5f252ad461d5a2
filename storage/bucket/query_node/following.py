"""Follows one writer of an HA pair at a time, series by series: model/ha_rule.py has the rule."""

import numpy as np

from promlake.common.arrays import offsets_of
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.rows import Assembled


def filling_gaps(first: Assembled, second: Assembled) -> Assembled:
    """The second's rows that have none of the first's closer to them than their own neighbours are.

    Two scrapers of one target interleave, so where both are up this drops all of the second's.
    """
    if not len(first.ts_ms) or not len(second.ts_ms):
        return second
    # One time line for all series, end to end, far enough apart not to count as neighbours.
    origin_ms = min(first.ts_ms.min(), second.ts_ms.min())
    stride_ms = max(first.ts_ms.max(), second.ts_ms.max()) - origin_ms + LONGEST_SPACING_MS
    shifts_ms = np.arange(len(first.offsets) - 1) * stride_ms - origin_ms
    followed = first.ts_ms + np.repeat(shifts_ms, np.diff(first.offsets))
    offered = second.ts_ms + np.repeat(shifts_ms, np.diff(second.offsets))
    gaps_ms = np.diff(offered, prepend=offered[0] - stride_ms, append=offered[-1] + stride_ms)
    spacing_ms = np.minimum(np.minimum(gaps_ms[:-1], gaps_ms[1:]), LONGEST_SPACING_MS)
    after = followed.searchsorted(offered)
    before_ms, after_ms = followed.take(after - 1, mode="clip"), followed.take(after, mode="clip")
    kept = np.minimum(np.abs(offered - before_ms), np.abs(after_ms - offered)) >= spacing_ms
    return Assembled(offsets_of(kept)[second.offsets], second.ts_ms[kept], second.cells[kept], second.payload)
