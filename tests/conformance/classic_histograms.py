"""The scripts' `load_with_nhcb`."""

import math
from collections import defaultdict

from promlake.rules.unit_tests.notation import STALE, Histogram
from tests.support.remote_write import CUSTOM_BUCKETS


def custom_bucket_histograms(series):
    """What `load_with_nhcb` adds: a native histogram for each classic one among (labels, samples) pairs."""
    parts = defaultdict(lambda: defaultdict(dict))
    for labels, samples in series:
        name, _, suffix = labels.get("__name__", "").rpartition("_")
        part = _upper_bound(labels) if suffix == "bucket" else suffix if suffix in ("count", "sum") else None
        if part is None or not name:
            continue
        base = {label: value for label, value in labels.items() if label != "le"} | {"__name__": name}
        for time_ms, value in samples:
            if not isinstance(value, Histogram):
                parts[frozenset(base.items())][time_ms].setdefault(part, value)
    return [
        (dict(labels), [(time_ms, _from_classic(values)) for time_ms, values in sorted(by_time.items())])
        for labels, by_time in parts.items()
    ]


def _upper_bound(labels):
    try:
        bound = float(labels.get("le", ""))
    except ValueError:
        return None
    return None if math.isnan(bound) else bound


def _from_classic(values):
    if any(value is STALE for value in values.values()):
        return STALE
    cumulative = dict(sorted(item for item in values.items() if isinstance(item[0], float)))
    count = values.get("count", max(cumulative.values(), default=0.0))
    cumulative.setdefault(math.inf, count)
    totals = [0.0, *cumulative.values()]
    return Histogram(
        count=count,
        sum=values.get("sum", 0.0),
        schema=CUSTOM_BUCKETS,
        positive={i: totals[i + 1] - totals[i] for i in range(len(cumulative)) if totals[i + 1] != totals[i]},
        custom_values=list(cumulative)[:-1],
    )
