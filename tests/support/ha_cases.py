"""What the HA rule keeps, wherever it is applied: at ingest and by readers. Times are in seconds."""

# The followed replica's times, the other's, and those of the other's that are kept.
CASES = {
    "both are up": (range(0, 100, 15), range(7, 100, 15), []),
    "at the same times": (range(0, 100, 15), range(0, 100, 15), []),
    "slow scrapes": (range(0, 600, 120), range(60, 600, 120), []),
    "only the other reaches the target": ([], range(7, 50, 15), [7, 22, 37]),
    "the followed one stops": (range(0, 31, 15), range(7, 90, 15), [52, 67, 82]),
    "the followed one starts late": (range(60, 100, 15), range(7, 100, 15), [7, 22, 37]),
    "it has an outage": ([0, 15, 30, 105, 120], range(7, 125, 15), [52, 67, 82]),
    "it misses one scrape": ([0, 15, 45, 60], range(0, 61, 15), [30]),
    "the outage comes first": ([0, 90, 105], range(7, 110, 15), [22, 37, 52, 67]),
}
