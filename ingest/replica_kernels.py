"""The rule of model/ha_rule.py for a stream, over a table with one row of state for each series."""

import numpy as np

from promlake.common.jit import (
    I32,
    I64,
    Bools,
    I64x2D,
    MutI8,
    MutI32,
    MutI32x2D,
    MutI64,
    MutI64x2D,
    helper,
    kernel,
)
from promlake.common.units import MIN_TIME_MS
from promlake.model.ha_rule import (
    LONGEST_SPACING_MS,
    SHARE_IF_REPLICA_UNKNOWN,
    SHARE_OF_ESTIMATED_SPACING,
    SPACINGS_OF_A_LIVE_REPLICA,
)

# Fields of `times`, after the fingerprint's halves. NEWEST is the newest kept value's. From COVERED_FROM
# to there, the kept values leave no gap that another would fit in; from FOLLOWED_FROM, all are FOLLOWED's.
# OTHER_NEWEST is that of the newest value from the replica OTHER, unless it has sent a stale marker since.
LOW, HIGH, NEWEST, COVERED_FROM, FOLLOWED_FROM, OTHER_NEWEST = range(6)
TIME_FIELDS = 6
# Fields of `notes`. GAP is the latest between two values of one replica, SPACING the lesser of the last
# two, and WIDEST the widest between kept values since COVERED_FROM. All are 0 while unknown.
FOLLOWED, OTHER, GAP, SPACING, WIDEST, ENDING = range(6)
NOTE_FIELDS = 6
_LIVE, _MARKER_DROPPED, _MARKER_KEPT = range(3)
# A real replica's number is odd.
NO_REPLICA, UNKNOWN_REPLICA = 0, 2
KEEP, TWIN, ASK_THE_STORE = range(3)


@kernel
def find_rows(
    table: MutI32, times: MutI64x2D, size: int, fingerprints: I64x2D, replicas: I32, rows: MutI64
) -> int:
    """Give each series its row, a new one if need be, or -1 if it has no replica. Return the new size."""
    mask = len(table) - 1
    for i in range(len(rows)):
        rows[i] = -1
        if replicas[i] == NO_REPLICA:
            continue
        low, high = fingerprints[i, 0], fingerprints[i, 1]
        at = low & mask
        while table[at] and (times[table[at] - 1, LOW] != low or times[table[at] - 1, HIGH] != high):
            at = (at + 1) & mask
        if not table[at]:
            times[size, LOW], times[size, HIGH] = low, high
            size += 1
            table[at] = size
        rows[i] = table[at] - 1
    return size


@helper
def _note_gap(notes: MutI32x2D, row: int, gap_ms: int) -> None:
    gap_ms = min(gap_ms, LONGEST_SPACING_MS)
    notes[row, SPACING] = min(gap_ms, notes[row, GAP]) if notes[row, GAP] else gap_ms
    notes[row, GAP] = gap_ms


@kernel
def judge(
    times: MutI64x2D,
    notes: MutI32x2D,
    rows: I64,
    replicas: I32,
    series: I32,
    ts_ms: I64,
    is_stale: Bools,
    assumed_spacing_ms: int,
    known_after_ms: int,
    latest_ms: int,
    verdicts: MutI8,
) -> int:
    """Points of UNKNOWN_REPLICA are in the store, and are only noted. Return the failovers.

    A series without state has no stored value after `known_after_ms`.
    """
    failovers = 0
    for i in range(len(series)):
        row, replica, at_ms = rows[series[i]], replicas[series[i]], ts_ms[i]
        verdicts[i] = KEEP
        if row < 0 or not MIN_TIME_MS < at_ms <= latest_ms:  # The store will refuse it.
            continue
        followed, newest_ms, is_stored = notes[row, FOLLOWED], times[row, NEWEST], replica == UNKNOWN_REPLICA
        if followed == NO_REPLICA:
            if not is_stored and at_ms < known_after_ms + LONGEST_SPACING_MS:
                verdicts[i] = ASK_THE_STORE
            elif not is_stale[i]:
                times[row, NEWEST] = times[row, COVERED_FROM] = times[row, FOLLOWED_FROM] = at_ms
                times[row, OTHER_NEWEST], notes[row, FOLLOWED] = MIN_TIME_MS, replica
            continue
        if is_stored and (is_stale[i] or at_ms <= newest_ms):
            continue

        if replica != followed and not is_stored:
            if notes[row, OTHER] != replica:
                notes[row, OTHER], times[row, OTHER_NEWEST] = replica, MIN_TIME_MS
            if is_stale[i]:
                times[row, OTHER_NEWEST] = MIN_TIME_MS
            elif at_ms > times[row, OTHER_NEWEST]:
                if times[row, OTHER_NEWEST] != MIN_TIME_MS:
                    _note_gap(notes, row, at_ms - times[row, OTHER_NEWEST])
                times[row, OTHER_NEWEST] = at_ms
        elif replica == followed and at_ms > newest_ms and not is_stale[i]:
            _note_gap(notes, row, at_ms - newest_ms)
        spacing_ms = notes[row, SPACING] or assumed_spacing_ms
        reach_ms = spacing_ms * SHARE_OF_ESTIMATED_SPACING

        if is_stale[i]:
            live_after_ms = at_ms - spacing_ms * SPACINGS_OF_A_LIVE_REPLICA
            if replica == followed:
                is_twin = times[row, OTHER_NEWEST] > live_after_ms
            elif notes[row, ENDING] == _LIVE:
                is_twin = newest_ms > (at_ms if followed == UNKNOWN_REPLICA else live_after_ms)
            else:
                is_twin = notes[row, ENDING] == _MARKER_KEPT or newest_ms > at_ms
            verdicts[i] = TWIN if is_twin else KEEP
            if at_ms > newest_ms and not is_twin:
                notes[row, ENDING] = _MARKER_KEPT
            elif at_ms > newest_ms and replica == followed:
                notes[row, ENDING] = _MARKER_DROPPED
            continue

        if at_ms <= newest_ms:
            is_covered = at_ms >= times[row, COVERED_FROM] and notes[row, WIDEST] < 2 * reach_ms
            is_own_stretch = is_covered and at_ms >= times[row, FOLLOWED_FROM]
            if replica == followed and (is_own_stretch or notes[row, OTHER] == NO_REPLICA):
                continue
            verdicts[i] = TWIN if is_covered else ASK_THE_STORE
            continue

        gap_ms = at_ms - newest_ms
        if replica != followed:
            least_ms = spacing_ms * SHARE_IF_REPLICA_UNKNOWN if followed == UNKNOWN_REPLICA else reach_ms
            if not is_stored and gap_ms < least_ms:
                verdicts[i] = TWIN
                continue
            failovers += followed != UNKNOWN_REPLICA and not is_stored
            is_live = followed != UNKNOWN_REPLICA and notes[row, ENDING] == _LIVE
            notes[row, OTHER], times[row, OTHER_NEWEST] = followed, newest_ms if is_live else MIN_TIME_MS
            notes[row, FOLLOWED], times[row, FOLLOWED_FROM] = replica, at_ms
        times[row, NEWEST], notes[row, ENDING] = at_ms, _LIVE
        if gap_ms >= 2 * reach_ms:
            times[row, COVERED_FROM], notes[row, WIDEST] = at_ms, 0
        elif notes[row, WIDEST] >= 2 * reach_ms:
            times[row, COVERED_FROM], notes[row, WIDEST] = newest_ms, gap_ms
        else:
            notes[row, WIDEST] = max(np.int64(notes[row, WIDEST]), gap_ms)
    return failovers
