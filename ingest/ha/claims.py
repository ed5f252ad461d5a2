"""Which replica sent a series' stored samples. The store itself does not record that.

A claim says: from this time until the next claim, the series' samples are this replica's. A sample is
stored only once its replica's claim on its time is durable. So a claim can be lost or pushed out, but it
is never wrong, and a sample that nobody claims is nobody's twin.

A series' claims are the first fields of its row in `starts_ms` and in `owners`, latest first.
"""

from promlake.common.jit import I32x2D, I64x2D, MutI32x2D, MutI64x2D, helper
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS

# A replica that fills a gap in the other's samples needs three. The earliest claim gives way.
CLAIMS = 4
# A real replica's number is odd.
NOBODY, AN_IMPORT = 0, 2


@helper
def owner_at(starts_ms: I64x2D, owners: I32x2D, row: int, at_ms: int) -> int:
    for k in range(CLAIMS):
        if starts_ms[row, k] <= at_ms:
            return int(owners[row, k])
    return NOBODY


@helper
def is_twin_owner(owner: int, replica: int) -> bool:
    return owner != NOBODY and owner != replica


@helper
def others_share(
    starts_ms: I64x2D, owners: I32x2D, row: int, replica: int, start_ms: int, end_ms: int
) -> tuple[bool, bool]:
    """Whether replicas other than this one claim any of the range, and whether they claim all of it."""
    has_any, has_all = False, True
    for k in range(CLAIMS):
        if starts_ms[row, k] <= end_ms:
            is_others = is_twin_owner(int(owners[row, k]), replica)
            has_any, has_all = has_any or is_others, has_all and is_others
            if starts_ms[row, k] <= start_ms:
                return has_any, has_all
    return has_any, False


@helper
def claim(
    starts_ms: MutI64x2D, owners: MutI32x2D, row: int, replica: int, start_ms: int, end_ms: int
) -> None:
    """The range, with both its ends, must hold no stored sample of any other replica."""
    later_owner = owner_at(starts_ms, owners, row, end_ms + 1)
    kept = 0
    for k in range(CLAIMS):
        if not start_ms <= starts_ms[row, k] <= end_ms + 1:
            starts_ms[row, kept], owners[row, kept] = starts_ms[row, k], owners[row, k]
            kept += 1
    for k in range(kept, CLAIMS):
        starts_ms[row, k], owners[row, k] = MIN_TIME_MS, NOBODY
    if end_ms < MAX_TIME_MS and later_owner != replica:
        _insert(starts_ms, owners, row, later_owner, end_ms + 1)
    if owner_at(starts_ms, owners, row, start_ms - 1) != replica:
        _insert(starts_ms, owners, row, replica, start_ms)


@helper
def _insert(starts_ms: MutI64x2D, owners: MutI32x2D, row: int, owner: int, start_ms: int) -> None:
    for k in range(CLAIMS):
        if starts_ms[row, k] < start_ms:
            starts_ms[row, k], start_ms = start_ms, starts_ms[row, k]
            owners[row, k], owner = owner, int(owners[row, k])
