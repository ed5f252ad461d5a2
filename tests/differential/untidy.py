"""Series as a troubled fleet sends them: gaps, resets, jitter, NaN, infinities, stale markers and churn."""

import math
from collections import Counter
from itertools import accumulate, count, pairwise, product

from promlake.common.units import HOUR_MS, MINUTE_MS, SECOND_MS
from tests.support.remote_write import CUSTOM_BUCKETS, STALE, Histogram, Series

# 2025-01-01T00:00:00Z, so that the data lies in two hours, two dates and two years.
MIDNIGHT_MS = 1_735_689_600_000
START_MS = MIDNIGHT_MS - 20 * MINUTE_MS
END_MS = MIDNIGHT_MS + 25 * MINUTE_MS
# Data is sent in these parts. A series changes between floats and histograms only where they meet,
# since Prometheus loses samples when one request holds both.
PART_BOUNDS_MS = (START_MS, MIDNIGHT_MS + 5 * MINUTE_MS, MIDNIGHT_MS + 15 * MINUTE_MS, END_MS)

# The same for several days, which rollups answer.
DAYS_PART_BOUNDS_MS = tuple(MIDNIGHT_MS + hours * HOUR_MS for hours in (-27, 3, 25, 27))

_GAUGE_HINT = 3
_SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-9, 1e25)


def scrapes(rng, interval_ms, trouble=0.02, span_ms=(START_MS, END_MS)):
    """(time, is_up) for each scrape of one target. One that is not up leaves a stale marker."""
    # Some targets are scraped on the dot, so that samples fall on the edges of windows.
    jitter_ms = rng.choice((0, 0, 40, 900))
    time_ms = span_ms[0] + (rng.randrange(interval_ms) if jitter_ms else 0)
    found = []
    while time_ms + jitter_ms < span_ms[1]:
        is_troubled = rng.random() < trouble
        found.append((time_ms + rng.randint(0, jitter_ms), not is_troubled or rng.random() < 0.5))
        time_ms += interval_ms * (rng.choice((1, 2, 5, 12, 24)) if is_troubled else 1)
    return found


def sampled(scrapes, values, stale=STALE):
    return [
        (time_ms, value if is_up else stale) for (time_ms, is_up), value in zip(scrapes, values, strict=False)
    ]


def counter(rng, scale):
    value, is_whole = rng.uniform(0, 200 * scale), scale > 5 and rng.random() < 0.5
    while True:
        value = rng.uniform(0, scale) if rng.random() < 0.02 else value + max(rng.gauss(scale, scale), 0)
        yield float(round(value)) if is_whole else value


def gauge(rng, scale, special=0.0):
    value = rng.uniform(-scale / 4, scale)
    while True:
        if rng.random() < 0.8:
            value += rng.gauss(0, scale / 10)
        yield rng.choice(_SPECIAL_VALUES) if rng.random() < special else value


def cumulative_buckets(rng, bucket_count):
    """The values of a classic histogram's buckets at each scrape."""
    counts = [0] * bucket_count
    while True:
        keeps = rng.random() > 0.02
        counts = [keeps * before + rng.choice((0, 1, 3, 20)) for before in counts]
        yield [float(total) for total in accumulate(counts)]


def native_histograms(rng, custom=False, is_gauge=False):
    """Its buckets change when it resets, and at times in between."""
    while True:
        schema = CUSTOM_BUCKETS if custom else rng.choice((-1, 0, 0, 1, 3))
        bounds = rng.choice(([1, 5, 25], [1, 5, 25], [-2, 0.5, 5, 10])) if custom else []
        # 0.25 is an edge in each of these schemas. One inside a bucket makes a sum depend on its order.
        threshold = 0 if custom else rng.choice((0, 0.001, 0.001, 0.25))
        # With one side empty, Prometheus's quantiles in the zero bucket depend on its chunks' layout.
        positive, negative, zero_count, total = Counter([1]), Counter([] if custom else [1]), 0, 0.0
        for _ in range(rng.randint(20, 150)):
            if schema > 0 and rng.random() < 0.02:
                schema -= 1
                positive, negative = _halved(positive), _halved(negative)
            for _ in range(rng.randint(0, 6)):
                observed = rng.lognormvariate(0, 1.5) * rng.choice((1, 1, 1, 1, -1, 0))
                total += observed
                if custom:
                    positive[sum(observed > bound for bound in bounds)] += 1
                elif abs(observed) <= threshold:
                    zero_count += 1
                else:
                    side = positive if observed > 0 else negative
                    side[math.ceil(math.log2(abs(observed)) * 2**schema)] += 1
            observations = zero_count + positive.total() + negative.total()
            hint = _GAUGE_HINT if is_gauge else 0
            yield Histogram(
                observations,
                total,
                schema,
                threshold,
                zero_count,
                dict(positive),
                dict(negative),
                bounds,
                hint,
            )
            if is_gauge and rng.random() < 0.3:
                positive = Counter({index: (held + 1) // 2 for index, held in positive.items()})


def _halved(buckets):
    merged = Counter()
    for index, observations in buckets.items():
        merged[(index + 1) // 2] += observations
    return merged


def fleet(rng):
    """The series that `queries.py` asks about."""
    series = []
    for job, instance in product(("api", "db"), ("a:1", "b:1", "ü-10")):
        times = scrapes(rng, rng.choice((10, 15, 15, 30, 60)) * SECOND_MS)
        for name, labels, samples in _target(rng, times):
            series.append(Series({"__name__": name, "job": job, "instance": instance, **labels}, samples))
    return series


def fleet_for_days(rng):
    """Fewer series, over three midnights. Only `migrating` has native histograms."""
    series = []
    for job, instance in product(("api", "db"), ("a:1", "b:1")):
        span_ms = DAYS_PART_BOUNDS_MS[0], DAYS_PART_BOUNDS_MS[-1]
        times = scrapes(rng, rng.choice((60, 60, 100)) * SECOND_MS, 0.004, span_ms)
        for name, labels, samples in _target_for_days(rng, times):
            series.append(Series({"__name__": name, "job": job, "instance": instance, **labels}, samples))
    return series


def _target_for_days(rng, times):
    yield "requests_total", {}, sampled(times, counter(rng, 10 ** rng.uniform(-1, 4)))
    yield "temperature", {}, sampled(times, gauge(rng, 80, rng.choice((0, 0.002, 0.02))))
    # It is away at midnight, and so comes back with another id.
    by_day = [scrape for scrape in times if 7 <= scrape[0] // HOUR_MS % 24 < 17]
    yield "power.watts", {}, sampled(by_day, gauge(rng, 500))
    yield from _churn(rng, times)
    for bound, scale in (("1", 1), ("+Inf", 100)):
        yield "latency_seconds_bucket", {"le": bound}, sampled(times[::2], counter(rng, scale))
    floats, later = (
        [(ms, True) for ms, _ in times[::10] if (ms >= DAYS_PART_BOUNDS_MS[1]) == is_late]
        for is_late in (0, 1)
    )
    yield "migrating", {}, sampled(floats, counter(rng, 3)) + sampled(later, native_histograms(rng))


def _target(rng, times):
    for code in ("200", "404", "500"):
        yield "requests_total", {"code": code}, sampled(times, counter(rng, 10 ** rng.uniform(-1, 4)))
    for code in ("404", "500"):
        yield "errors_total", {"code": code}, sampled(times, counter(rng, 10 ** rng.uniform(-1, 2)))
    for gpu in ("0", "1"):
        special = rng.choice((0, 0, 0.01, 0.1))
        yield "temperature", {"gpu": gpu}, sampled(times, gauge(rng, 80, special))
        yield "power.watts", {"gpu": gpu, "rack.name": "r 1"}, sampled(times, gauge(rng, 500))
    yield "up", {}, sampled(times, (float(rng.random() < 0.9) for _ in count()))
    yield "sparse", {}, sampled(times[:: rng.randint(8, 30)], gauge(rng, 5))
    yield from _churn(rng, times)
    yield from _classic_histogram(rng, times)
    yield from _native_histograms(rng, times)


def _churn(rng, times):
    """Each pod takes over from the last, which ends with a stale marker or just stops."""
    cuts = [0, *sorted(rng.sample(range(1, len(times)), 3)), len(times)]
    for number, (first, end) in enumerate(pairwise(cuts)):
        life = times[first:end]
        if end < len(times) and rng.random() < 0.8:
            life = [*life, (times[end][0], False)]
        yield "pod_memory_bytes", {"pod": f"pod-{number * 4}"}, sampled(life, gauge(rng, 1e9))
        yield "target_info", {"version": f"v{number}"}, sampled(life, (1.0 for _ in count()))


def _classic_histogram(rng, times):
    usual = ["0.1", "0.5", "1", "2.5", "+Inf"]
    bounds = rng.choice([usual] * 6 + [usual[:-1], ["-1", "1.0", "1", "oops", "+Inf"], usual[::-1]])
    rows = [row for row, _ in zip(cumulative_buckets(rng, len(bounds)), times, strict=False)]
    for i, bound in enumerate(bounds):
        yield "latency_seconds_bucket", {"le": bound}, sampled(times, (row[i] for row in rows))


def _native_histograms(rng, times):
    stale = Histogram(sum=STALE)
    yield "rpc_seconds", {}, sampled(times, native_histograms(rng), stale)
    yield "size_bytes", {}, sampled(times, native_histograms(rng, custom=True), stale)
    yield "queue_seconds", {}, sampled(times, native_histograms(rng, is_gauge=True), stale)
    mixed = []
    for first_ms, end_ms in pairwise(PART_BOUNDS_MS):
        # Without stale markers: Prometheus gives them the type of the part before, and then loses them.
        part = [(time_ms, True) for time_ms, _ in times if first_ms <= time_ms < end_ms]
        mixed += sampled(part, counter(rng, 3) if rng.random() < 0.5 else native_histograms(rng))
    yield "migrating", {}, mixed
