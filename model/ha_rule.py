"""The one rule by which two replicas' samples of a series become one series.

**A sample is dropped only if it has a twin: a kept sample of the same series, from another replica, that
is nearer to it than its spacing.** Its spacing is the distance to its nearest neighbour from its own
replica, and at most LONGEST_SPACING_MS.

So where both replicas are up, one is followed; where it has a gap, the other fills it; and samples of
different replicas are always about a scrape apart, so they cannot look like a counter reset.

Readers of a pair of writers (storage/bucket) see all samples at once, and follow the first
writer. Ingest (ingest/ha) follows whichever replica's sample comes first, and cannot see a sample's next
neighbour. It therefore uses a share of the latest gaps as the spacing, and when in doubt keeps the sample.
Both pass the table of cases in tests/support/ha_cases.py.
"""

from promlake.common.units import MINUTE_MS

# Samples further apart than this are never twins.
LONGEST_SPACING_MS = 5 * MINUTE_MS
# Scrapes are not evenly spaced to the millisecond.
SHARE_OF_ESTIMATED_SPACING = 0.9
# A stale marker says that one replica has lost the series. It is dropped if another replica has sent a
# value within this many spacings, and no marker since. A marker is never the twin of a value.
SPACINGS_OF_A_LIVE_REPLICA = 1.5
