"""The HA rule for a stream of samples, over a table with one row for each series.

A twin must exist and be another replica's. The claims tell whose a sample is. That it exists is shown by
the row's summary of the latest samples or, where that cannot tell, by a look-up in the store.
"""

import numpy as np

from promlake.common.jit import (
    I32,
    I64,
    Bools,
    I32x2D,
    I64x2D,
    MutBools,
    MutI8,
    MutI32,
    MutI32x2D,
    MutI64,
    MutI64x2D,
    helper,
    kernel,
)
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.common.words import borrowed
from promlake.model.ha_rule import LONGEST_SPACING_MS, SPACINGS_OF_A_LIVE_REPLICA
from promlake.model.rows import first_at_least
from promlake.model.tables import STALE_BITS

from .claims import CLAIMS, NOBODY, claim, is_twin_owner, others_share, owner_at

# A row of `times` starts with the claims' start times.
(
    LOW,  # The fingerprint's halves.
    HIGH,
    NEWEST,  # The time of the newest value that this row has seen kept.
    COVERED_FROM,  # From here to NEWEST, kept values are at most WIDEST_GAP apart.
    UNSEEN_UNTIL,  # Up to here, the store may hold values that this row has not seen.
    KEPT_AT,  # When a value was last kept, by the server's clock.
    LAST_SENT,  # Two fields: the time of each recent sender's newest value, kept or not.
) = range(CLAIMS, CLAIMS + 7)
TIME_FIELDS = LAST_SENT + 2
# A row of `notes` starts with the claims' owners.
SENDERS = CLAIMS  # Two fields: the replicas that sent the series most recently.
HAS_ENDED = SENDERS + 2  # Two fields: whether each has sent a stale marker since its last value.
GAPS = HAS_ENDED + 2  # Three fields: the latest gaps between two values of one replica, or 0.
WIDEST_GAP = GAPS + 3
NOTE_FIELDS = WIDEST_GAP + 1

KEEP, TWIN, ASK_THE_STORE = range(3)


@kernel
def find_rows(
    slots: MutI32, times: MutI64x2D, size: int, fingerprints: I64x2D, is_wanted: Bools, rows: MutI64
) -> int:
    """Give each wanted series its row, a new one if need be, and the others -1. Return the new size."""
    mask = len(slots) - 1
    for i in range(len(rows)):
        rows[i] = -1
        if not is_wanted[i]:
            continue
        low, high = fingerprints[i, 0], fingerprints[i, 1]
        at = low & mask
        while slots[at] and (times[slots[at] - 1, LOW] != low or times[slots[at] - 1, HIGH] != high):
            at = (at + 1) & mask
        if not slots[at]:
            times[size, LOW], times[size, HIGH] = low, high
            size += 1
            slots[at] = size
        rows[i] = slots[at] - 1
    return size


@kernel
def judge(
    times: MutI64x2D,
    notes: MutI32x2D,
    rows: I64,
    replicas: I32,
    series: I32,
    ts_ms: I64,
    cells: I64,
    order: I64,
    is_read: Bools,
    stored_starts: I64,
    stored_ends: I64,
    stored_ms: I64,
    assumed_spacing_ms: int,
    share_of_spacing: float,
    latest_ms: int,
    clock_ms: int,
    verdicts: MutI8,
    has_new_claim: MutBools,
) -> int:
    """Give each point its verdict, and return how many series changed replica.

    If a series `is_read`, its stored values are `stored_ms[stored_starts:stored_ends]`, and `order` must
    list the points by series and time. After any ASK_THE_STORE, the rows must be put back as they were.
    """
    times, notes = borrowed(times), borrowed(notes)
    failovers = 0
    kept_row, kept_ms = -1, MIN_TIME_MS  # The last value that this call kept. No look-up has seen it.
    for i in order:
        one, at_ms = series[i], ts_ms[i]
        row, replica = rows[one], int(replicas[one])
        verdicts[i] = KEEP
        if row < 0 or not MIN_TIME_MS < at_ms <= latest_ms:  # It has no replica, or the store refuses it.
            continue
        is_marker = cells[i] == STALE_BITS
        sender = _note_sent(times, notes, row, replica, at_ms, is_marker)
        first = after = end = 0
        if is_read[one]:
            first, end = stored_starts[one], stored_ends[one]
            after = int(first_at_least(stored_ms, first, end, at_ms))
            if not notes[row, GAPS]:
                notes[row, GAPS] = _least_gap_ms(stored_ms, max(first, after - 3), min(end, after + 3))
        known_spacing_ms = _spacing_ms(notes, row)
        spacing_ms = known_spacing_ms or assumed_spacing_ms
        reach_ms = int(spacing_ms * share_of_spacing)
        newest_ms, unseen_until_ms = times[row, NEWEST], times[row, UNSEEN_UNTIL]

        if is_marker:
            live_ms = int(spacing_ms * SPACINGS_OF_A_LIVE_REPLICA)
            other = 1 - sender
            if notes[row, SENDERS + other] != NOBODY:
                since_ms = at_ms if notes[row, HAS_ENDED + other] else at_ms - live_ms
                verdicts[i] = TWIN if times[row, LAST_SENT + other] > since_ms else KEEP
            elif others_share(times, notes, row, replica, at_ms - live_ms, at_ms + live_ms)[0]:
                is_live = _has_twin(times, notes, row, replica, stored_ms, first, end, at_ms, live_ms)
                verdicts[i] = ASK_THE_STORE if not is_read[one] else TWIN if is_live else KEEP
            continue

        # After a restart, only the store knows the spacing.
        doubt_ms = reach_ms if known_spacing_ms else LONGEST_SPACING_MS
        owner = owner_at(times, notes, row, at_ms)
        is_contested = others_share(times, notes, row, replica, at_ms - doubt_ms, at_ms + doubt_ms)[0]
        is_newest = at_ms > max(newest_ms, unseen_until_ms)
        if is_read[one]:
            is_repeat = after < end and stored_ms[after] == at_ms
            if is_repeat and not is_twin_owner(owner, replica):  # The store compares the two values.
                continue
            is_twin = _has_twin(times, notes, row, replica, stored_ms, first, end, at_ms, reach_ms)
            if kept_row == row and at_ms - kept_ms < reach_ms:
                is_twin |= is_twin_owner(owner_at(times, notes, row, kept_ms), replica)
            if is_twin:
                verdicts[i] = TWIN
                continue
            is_newest |= after == end and at_ms + LONGEST_SPACING_MS >= max(newest_ms, unseen_until_ms)
        elif is_contested:
            if _has_recent_twin(times, notes, row, replica, at_ms, reach_ms):
                verdicts[i] = TWIN
                continue
            has_seen_all = newest_ms >= unseen_until_ms or at_ms - doubt_ms >= unseen_until_ms
            if not (is_newest and has_seen_all):
                verdicts[i] = ASK_THE_STORE
                continue
        elif owner != replica and not is_newest:  # How far may it claim?
            verdicts[i] = ASK_THE_STORE
            continue

        if owner != replica:
            start_ms, end_ms = at_ms, MAX_TIME_MS
            if not is_newest:
                end_ms = min(at_ms + LONGEST_SPACING_MS, stored_ms[after] - 1 if after < end else MAX_TIME_MS)
                # Joining up with its own claim on the value before keeps the claims few.
                before_ms = stored_ms[after - 1] if after > first else MIN_TIME_MS
                before_ms = max(before_ms, kept_ms) if kept_row == row else before_ms
                is_near = at_ms - before_ms <= LONGEST_SPACING_MS
                if is_near and owner_at(times, notes, row, before_ms) == replica:
                    start_ms = before_ms
            claim(times, notes, row, replica, start_ms, end_ms)
            has_new_claim[one] = True
            failovers += is_newest and owner != NOBODY
        if is_newest:
            times[row, UNSEEN_UNTIL] = min(unseen_until_ms, at_ms)
        if at_ms > newest_ms:
            _extend_coverage(times, notes, row, at_ms, reach_ms)
        times[row, KEPT_AT], kept_row, kept_ms = clock_ms, row, at_ms
    return failovers


@helper
def _note_sent(
    times: MutI64x2D, notes: MutI32x2D, row: int, replica: int, at_ms: int, is_marker: bool
) -> int:
    """Return which of the two SENDERS it is. A third replaces the one that has been quiet longer."""
    sender = int(notes[row, SENDERS + 1] == replica)
    if notes[row, SENDERS + sender] != replica:
        sender = int(times[row, LAST_SENT + 1] < times[row, LAST_SENT])
        notes[row, SENDERS + sender], times[row, LAST_SENT + sender] = replica, MIN_TIME_MS
    last_ms = times[row, LAST_SENT + sender]
    if at_ms > last_ms:
        notes[row, HAS_ENDED + sender] = is_marker
        if not is_marker:
            times[row, LAST_SENT + sender] = at_ms
            if last_ms != MIN_TIME_MS:
                notes[row, GAPS + 2], notes[row, GAPS + 1] = notes[row, GAPS + 1], notes[row, GAPS]
                notes[row, GAPS] = min(at_ms - last_ms, LONGEST_SPACING_MS)
    return sender


@helper
def _spacing_ms(notes: I32x2D, row: int) -> int:
    """The least of the latest gaps, since a missed scrape makes a wide one. 0 while there is none."""
    spacing_ms = int(notes[row, GAPS])
    for field in (GAPS + 1, GAPS + 2):
        if notes[row, field]:
            spacing_ms = min(spacing_ms, int(notes[row, field]))
    return spacing_ms


@helper
def _least_gap_ms(stored_ms: I64, first: int, end: int) -> int:
    least_ms = 0
    for k in range(first + 1, end):
        gap_ms = min(stored_ms[k] - stored_ms[k - 1], LONGEST_SPACING_MS)
        if gap_ms > 0 and (least_ms == 0 or gap_ms < least_ms):
            least_ms = gap_ms
    return least_ms


@helper
def _has_twin(
    times: I64x2D,
    notes: I32x2D,
    row: int,
    replica: int,
    stored_ms: I64,
    first: int,
    end: int,
    at_ms: int,
    reach_ms: int,
) -> bool:
    near = first_at_least(stored_ms, first, end, at_ms - reach_ms + 1)
    while near < end and stored_ms[near] < at_ms + reach_ms:
        if is_twin_owner(owner_at(times, notes, row, stored_ms[near]), replica):
            return True
        near += 1
    return False


@helper
def _has_recent_twin(times: I64x2D, notes: I32x2D, row: int, replica: int, at_ms: int, reach_ms: int) -> bool:
    """Whether the row's summary proves that there is a twin."""
    from_ms, newest_ms = times[row, COVERED_FROM], times[row, NEWEST]
    is_covered = from_ms - reach_ms < at_ms < newest_ms + reach_ms and notes[row, WIDEST_GAP] < 2 * reach_ms
    start_ms, end_ms = max(at_ms - reach_ms, from_ms), min(at_ms + reach_ms, newest_ms)
    if newest_ms < at_ms < newest_ms + reach_ms:
        is_covered, start_ms = True, newest_ms
    return is_covered and others_share(times, notes, row, replica, start_ms, end_ms)[1]


@helper
def _extend_coverage(times: MutI64x2D, notes: MutI32x2D, row: int, at_ms: int, reach_ms: int) -> None:
    """Coverage starts afresh after a gap in which another replica's sample would have no twin."""
    gap_ms = at_ms - times[row, NEWEST]
    if gap_ms >= 2 * reach_ms:
        times[row, COVERED_FROM], notes[row, WIDEST_GAP] = at_ms, 0
    elif notes[row, WIDEST_GAP] >= 2 * reach_ms:
        times[row, COVERED_FROM], notes[row, WIDEST_GAP] = times[row, NEWEST], gap_ms
    else:
        notes[row, WIDEST_GAP] = max(np.int64(notes[row, WIDEST_GAP]), gap_ms)
    times[row, NEWEST] = at_ms
