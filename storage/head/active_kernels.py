"""Kernels over the table of series in memory: one entry for each fingerprint and day.

`table` is an open-addressing hash of entry numbers plus one. It hashes the fingerprint alone, so all the
days of a series lie on one probe path.
"""

import numpy as np

from promlake.common.cache_hints import will_read
from promlake.common.jit import (
    I8,
    I32,
    I64,
    I32x2D,
    I64x2D,
    Int,
    MutI8,
    MutI32,
    MutI32x2D,
    MutI64,
    MutI64x2D,
    brief_kernel,
    helper,
    kernel,
)
from promlake.common.units import DAY_MS, MIN_TIME_MS
from promlake.common.words import borrowed
from promlake.model.tables import STALE_BITS

LOW, HIGH, TAG, LAST_TS = range(4)  # Fields of `entries`. An entry's day is that of its LAST_TS.
METRIC, JOB = range(2)  # Fields of `notes`.
# From its low bits up, a tag holds the state, how many flushes the entry awaits, and the id.
AWAITED_SHIFT, ID_SHIFT = 2, 9
STATE = (1 << AWAITED_SHIFT) - 1
AWAITED = (1 << ID_SHIFT) - 1 - STATE
# Only a series' latest day can count as active.
IDLE, ACTIVE, SUPERSEDED = range(3)
# What `insert` did with a series.
PRESENT, RESTORED, CREATED, OVER_TOTAL, OVER_JOB, OVER_METRIC = range(6)
# What `touch` gives a point in place of an id. A NEEDLESS one is a stale marker where a value is.
MISSING, COLLIDING, NEEDLESS = -1, -2, -3
REFUSED = -10  # Less the OVER_ outcome.
# In `last_cells`, which has the value at each entry's LAST_TS: a NaN that no sender makes.
UNKNOWN_CELL = 0x7FF0DEADBEEF0001
_POINTS_AHEAD = 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@helper
def _set_state(
    entries: MutI64x2D, notes: I32x2D, entry: int, state: Int, by_metric: MutI64, by_job: MutI64
) -> int:
    change = (state == ACTIVE) - (entries[entry, TAG] & STATE == ACTIVE)
    entries[entry, TAG] = entries[entry, TAG] & ~STATE | state
    by_metric[notes[entry, METRIC]] += change
    by_job[notes[entry, JOB]] += change
    return change


@helper
def _limit_reached(limits: I64, active: Int, of_job: Int, of_metric: Int) -> int:
    """An OVER_ outcome, or 0. `limits` is in total, by job and by metric."""
    if active >= limits[0]:
        return OVER_TOTAL
    if of_job >= limits[1]:
        return OVER_JOB
    return OVER_METRIC if of_metric >= limits[2] else 0


@helper
def _holds(entries: I64x2D, entry: int, low: int, high: int, day: int) -> bool:
    at = np.uint64(entry)
    return entries[at, LOW] == low and entries[at, HIGH] == high and entries[at, LAST_TS] // DAY_MS == day


@helper
def _find(table: I32, entries: I64x2D, low: int, high: int, day: int) -> int:
    mask = len(table) - 1
    at = low & mask
    while table[at]:
        entry = table[at] - 1
        if _holds(entries, entry, low, high, day):
            return entry
        at = (at + 1) & mask
    return -1


@kernel
def touch(
    table: I32,
    entries: MutI64x2D,
    notes: MutI32x2D,
    by_metric: MutI64,
    by_job: MutI64,
    last_cells: MutI64,
    fingerprints: I64x2D,
    series: I32,
    ts_ms: I64,
    cells: I64,
    limits: I64,
    size: int,
    active: int,
    ids: MutI64,
) -> tuple[int, int, int]:
    """Give each point its id, and note it as seen. Exemplars come without `cells`.

    Return how many got no id, how many are older than their series' newest, and the change in `active`.
    """
    table, entries = borrowed(table), borrowed(entries)
    misses, late, change, entry = 0, 0, 0, -1
    for i in range(len(series)):
        low, high, day = fingerprints[series[i], 0], fingerprints[series[i], 1], ts_ms[i] // DAY_MS
        # Senders keep their order, so the next entry is mostly the one, and that saves two cache misses.
        entry += i > 0 and series[i] != series[i - 1]
        if not (0 <= entry < size and _holds(entries, entry, low, high, day)):
            is_of_day_before = 0 <= entry < size and _holds(entries, entry, low, high, day - 1)
            # Midnight: it has no later entry.
            if is_of_day_before and entries[entry, TAG] & STATE != SUPERSEDED:
                ids[i] = MISSING
                misses += 1
                continue
            later = series[min(i + _POINTS_AHEAD, len(series) - 1)]
            will_read(table, fingerprints[later, 0] & (len(table) - 1))
            entry = _find(table, entries, low, high, day)
        if entry < 0:
            ids[i] = MISSING
            misses += 1
            continue
        ids[i] = entries[entry, TAG] >> ID_SHIFT
        if ts_ms[i] < entries[entry, LAST_TS]:
            late += 1
            continue
        cell = cells[i] if len(cells) else UNKNOWN_CELL
        if ts_ms[i] == entries[entry, LAST_TS] and last_cells[entry] != UNKNOWN_CELL:
            if cell != last_cells[entry] and cell != UNKNOWN_CELL:
                ids[i] = NEEDLESS if cell == STALE_BITS else COLLIDING
                misses += 1
            cell = last_cells[entry]
        state = IDLE if cell == STALE_BITS else ACTIVE
        if entries[entry, TAG] & STATE != state and entries[entry, TAG] & STATE != SUPERSEDED:
            of_job, of_metric = by_job[notes[entry, JOB]], by_metric[notes[entry, METRIC]]
            over = _limit_reached(limits, active + change, of_job, of_metric)
            if over and state == ACTIVE:
                misses += ids[i] >= 0
                ids[i] = REFUSED - over
                continue
            change += _set_state(entries, notes, entry, state, by_metric, by_job)
        entries[entry, LAST_TS], last_cells[entry] = ts_ms[i], cell
    return misses, late, change


@kernel
def mark_collisions(ts_ms: I64, cells: I64, table: MutI32, ids: MutI64) -> int:
    """Among points in any order, with a zeroed table. Return how many lost their id."""
    mask, marked = len(table) - 1, 0
    for i in range(len(ids)):
        if ids[i] < 0:
            continue
        mixed = (np.uint64(ids[i]) * _MIXER + np.uint64(ts_ms[i])) * _MIXER
        at = np.int64(mixed >> np.uint64(32)) & mask
        while table[at] and (ids[table[at] - 1] != ids[i] or ts_ms[table[at] - 1] != ts_ms[i]):
            at = (at + 1) & mask
        if not table[at]:
            table[at] = i + 1
        elif cells[table[at] - 1] != cells[i]:
            ids[i] = NEEDLESS if cells[i] == STALE_BITS else COLLIDING
            marked += 1
    return marked


@kernel
def insert(
    table: MutI32,
    entries: MutI64x2D,
    notes: MutI32x2D,
    by_metric: MutI64,
    by_job: MutI64,
    fingerprints: I64x2D,
    metrics: I32,
    jobs: I32,
    ts_ms: I64,
    limits: I64,
    awaited: int,
    size: int,
    active: int,
    next_id: int,
    ids: MutI64,
    outcomes: MutI8,
) -> tuple[int, int, int]:
    """Add entries. A negative id is replaced by the series' id on another day, or else by a new one.

    Return the new `size`, `active` and `next_id`.
    """
    entries, notes = borrowed(entries), borrowed(notes)
    by_metric, by_job = borrowed(by_metric), borrowed(by_job)
    mask = len(table) - 1
    for i in range(len(ids)):
        low, high, day = fingerprints[i, 0], fingerprints[i, 1], ts_ms[i] // DAY_MS
        at, latest, outcome = low & mask, -1, CREATED if ids[i] < 0 else RESTORED
        while table[at]:
            entry = table[at] - 1
            if entries[entry, LOW] == low and entries[entry, HIGH] == high:
                if entries[entry, LAST_TS] // DAY_MS == day:
                    outcome = PRESENT
                if latest < 0 or entries[entry, LAST_TS] > entries[latest, LAST_TS]:
                    latest = entry
            at = (at + 1) & mask
        is_newest = latest < 0 or entries[latest, LAST_TS] < ts_ms[i]
        if outcome != PRESENT and is_newest and (latest < 0 or entries[latest, TAG] & STATE != ACTIVE):
            outcome = _limit_reached(limits, active, by_job[jobs[i]], by_metric[metrics[i]]) or outcome
        outcomes[i] = outcome
        if outcome != CREATED and outcome != RESTORED:
            continue
        if ids[i] < 0 and latest >= 0:
            ids[i] = entries[latest, TAG] >> ID_SHIFT
        elif ids[i] < 0:
            ids[i] = next_id
            next_id += 1
        entries[size, LOW], entries[size, HIGH], entries[size, LAST_TS] = low, high, ts_ms[i]
        entries[size, TAG] = ids[i] << ID_SHIFT | awaited << AWAITED_SHIFT | SUPERSEDED
        notes[size, METRIC], notes[size, JOB] = metrics[i], jobs[i]
        if is_newest:
            if latest >= 0:
                active += _set_state(entries, notes, latest, np.int64(SUPERSEDED), by_metric, by_job)
            active += _set_state(entries, notes, size, np.int64(ACTIVE), by_metric, by_job)
        size += 1
        table[at] = size
    return size, active, next_id


@brief_kernel
def find_flushed(
    table: I32, entries: I64x2D, size: int, fingerprints: I64x2D, day: int, found: MutI64
) -> None:
    """Each series' entry for a day, if it is active and awaits no flush; otherwise -1."""
    table, entries = borrowed(table), borrowed(entries)
    entry = -1
    for i in range(len(found)):
        low, high = fingerprints[i, 0], fingerprints[i, 1]
        entry += 1
        if not (entry < size and _holds(entries, entry, low, high, day)):
            entry = _find(table, entries, low, high, day)
        is_found = entry >= 0 and entries[entry, TAG] & (AWAITED | STATE) == ACTIVE
        found[i] = entry if is_found else -1


@kernel
def forget(
    table: I32,
    entries: MutI64x2D,
    notes: MutI32x2D,
    by_metric: MutI64,
    by_job: MutI64,
    fingerprints: I64x2D,
    day: int,
) -> int:
    """Move these series' entries for a day to a day that no sample has. Return the change in `active`."""
    change = 0
    for i in range(len(fingerprints)):
        entry = _find(table, entries, fingerprints[i, 0], fingerprints[i, 1], day)
        if entry >= 0:
            entries[entry, LAST_TS] = MIN_TIME_MS
            change += _set_state(entries, notes, entry, np.int64(SUPERSEDED), by_metric, by_job)
    return change


@kernel
def expire(
    entries: MutI64x2D,
    notes: MutI32x2D,
    by_metric: MutI64,
    by_job: MutI64,
    before_ms: int,
    spared_from_ms: int,
    spared_to_ms: int,
    new_flushes: int,
    kept: MutI8,
) -> int:
    """Mark what has had no sample lately as idle, and say what must stay. Return the change in `active`."""
    change = 0
    for entry in range(len(kept)):
        last_ms = entries[entry, LAST_TS]
        is_quiet = last_ms < before_ms and not spared_from_ms <= last_ms <= spared_to_ms
        if is_quiet and entries[entry, TAG] & STATE == ACTIVE:
            change += _set_state(entries, notes, entry, np.int64(IDLE), by_metric, by_job)
        tag = entries[entry, TAG]
        if tag & AWAITED:
            tag -= min(tag & AWAITED, new_flushes << AWAITED_SHIFT)
            entries[entry, TAG] = tag
        # Until its generation is flushed, this table is the only place where a series can be looked up.
        kept[entry] = tag & STATE == ACTIVE or tag & AWAITED > 0
    return change


@kernel
def rebuild(entries: MutI64x2D, notes: MutI32x2D, last_cells: MutI64, kept: I8, table: MutI32) -> int:
    """Close the gaps between the kept entries, list them in a zeroed table, and return how many they are."""
    mask, size = len(table) - 1, 0
    for entry in range(len(kept)):
        if kept[entry]:
            for field in range(4):
                entries[size, field] = entries[entry, field]
            notes[size, METRIC], notes[size, JOB] = notes[entry, METRIC], notes[entry, JOB]
            last_cells[size] = last_cells[entry]
            at = entries[size, LOW] & mask
            while table[at]:
                at = (at + 1) & mask
            size += 1
            table[at] = size
    return size
