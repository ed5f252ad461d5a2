import collections
import struct

import cramjam
import pytest

from promlake.common.units import MINUTE_MS
from promlake.model.tables import STALE_BITS
from promlake.server.demo.fleet import SCRAPES_PER_PERIOD, SERIES_PER_REQUEST, Fleet
from tests.support.remote_write import REQUEST_CLASSES

START_MS = 1_750_000_200_000
STALE = "stale"
CONTROL_PLANE = ("apiserver", "kube-etcd", "kube-scheduler")


def bodies(fleet, scrapes, at_once=1):
    end_ms = fleet.now_ms + scrapes * fleet.interval_ms
    while left := (end_ms - fleet.now_ms) // fleet.interval_ms:
        for shard in fleet.scrape(min(at_once, left)):
            yield from (request.body for request in shard)


def parse(body):
    return REQUEST_CLASSES[1].FromString(bytes(cramjam.snappy.decompress_raw(body)))


def samples_by_series(bodies):
    series = collections.defaultdict(list)
    for body in bodies:
        for entry in parse(body).timeseries:
            series[tuple((label.name.decode(), label.value.decode()) for label in entry.labels)] += [
                (sample.timestamp, STALE if is_stale(sample.value) else sample.value)
                for sample in entry.samples
            ]
    return series


def is_stale(value):
    return struct.pack("<d", value) == struct.pack("<Q", STALE_BITS)


@pytest.fixture(scope="module")
def churning():
    """Two periods, between which the pods of gpu-0004 and gpu-0005 are replaced."""
    fleet = Fleet(5, START_MS, interval_ms=135_000)
    return samples_by_series(bodies(fleet, SCRAPES_PER_PERIOD + 4, SCRAPES_PER_PERIOD))


def test_a_node_has_about_a_thousand_series_and_a_fifth_are_buckets():
    assert 1_000_000 <= Fleet(1000, START_MS).active_series <= 1_050_000
    series = samples_by_series(bodies(Fleet(1, START_MS), 1))
    of_node = [dict(labels) for labels in series if dict(labels)["job"] not in CONTROL_PLANE]
    assert 0.18 < sum("le" in labels for labels in of_node) / len(of_node) < 0.22


def test_bodies_are_what_the_protobuf_library_writes():
    for body in bodies(Fleet(1, START_MS), 3, 2):
        message = parse(body)
        assert message.SerializeToString() == bytes(cramjam.snappy.decompress_raw(body))
        for entry in message.timeseries:
            names = [label.name for label in entry.labels]
            assert names == sorted(set(names))
            assert all(label.value and not label.value.startswith(b"$") for label in entry.labels)


def test_the_same_arguments_give_the_same_bytes():
    assert list(bodies(Fleet(16, START_MS), 22, 7)) == list(bodies(Fleet(16, START_MS), 22, 7))


def test_samples_do_not_depend_on_how_they_are_sent():
    options = {"metrics": "DCGM_FI_DEV_POWER_USAGE|container_cpu_usage.*|etcd_disk.*", "interval_ms": 135_000}
    one_by_one = samples_by_series(bodies(Fleet(6, START_MS, shards=3, **options), 45))
    assert one_by_one == samples_by_series(bodies(Fleet(6, START_MS, shards=1, **options), 45, 20))


def test_shards_send_full_requests_and_share_every_node():
    fleet = Fleet(20, START_MS, shards=4)
    shards = [list(shard) for shard in fleet.scrape()]
    assert sum(request.samples for shard in shards for request in shard) == fleet.active_series
    for shard in shards:
        assert {request.samples for request in shard[:-1]} == {SERIES_PER_REQUEST}
        series = samples_by_series(request.body for request in shard)
        assert len({dict(labels).get("Hostname") for labels in series} - {None}) == 20


def test_times_rise_and_differ_between_targets(churning):
    first_times = collections.defaultdict(set)
    for labels, samples in churning.items():
        times = [ts_ms for ts_ms, _ in samples]
        assert times == sorted(set(times))
        if dict(labels)["job"] == "node-exporter":
            first_times[dict(labels)["instance"]].add(times[0])
    assert [len(times) for times in first_times.values()] == [1] * 5
    assert len(set.union(*first_times.values())) == 5


def test_counters_never_fall_and_buckets_stay_in_order(churning):
    buckets = collections.defaultdict(dict)
    for pairs, samples in churning.items():
        labels, values = dict(pairs), [value for _, value in samples if value != STALE]
        if labels["__name__"].endswith(("_total", "_bucket", "_count", "_sum", "CONSUMPTION")):
            assert values == sorted(values), labels
        if "le" in labels:
            bound = float(labels.pop("le"))
            buckets[tuple(labels.items())][bound] = values
    assert len(buckets) > 50
    for histogram in buckets.values():
        for counts in zip(*(histogram[bound] for bound in sorted(histogram)), strict=True):
            assert list(counts) == sorted(counts)


def test_a_replaced_pod_ends_with_a_stale_marker(churning):
    def of_one_node(metric, **wanted):
        wanted = {"__name__": metric, **wanted}.items()
        return sorted(samples for labels, samples in churning.items() if wanted <= set(labels))

    old, new = of_one_node("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", gpu="0", exported_namespace="vision")
    assert old[-1] == (new[0][0], STALE)
    assert new[0][1] >= old[-2][1]
    old, new = of_one_node("container_cpu_usage_seconds_total", namespace="vision")
    assert old[-1][1] == STALE
    assert new[0][1] < old[-2][1] / 10
    assert {len(samples) for samples in churning.values()} == {4, 21, 24}


def test_joining_nodes_have_no_series_before_they_join():
    fleet = Fleet(16, START_MS, incidents_ms=START_MS + 25 * MINUTE_MS, metrics="node_load1")
    counts = [len(samples_by_series(bodies(fleet, SCRAPES_PER_PERIOD, SCRAPES_PER_PERIOD))) for _ in range(2)]
    assert counts == [14, 16]


def test_a_straggler_lags_for_50_minutes_while_its_links_have_errors():
    metrics = "DCGM_FI_DEV_(GPU_UTIL|NVLINK_CRC.*)"
    fleet = Fleet(2, START_MS, incidents_ms=START_MS + 180 * MINUTE_MS, metrics=metrics, exact=True)
    errors, percent = (
        samples
        for labels, samples in sorted(samples_by_series(bodies(fleet, 240, 20)).items(), reverse=True)
        if {("Hostname", "gpu-0001"), ("gpu", "4")} <= set(labels)
    )
    slow_ms = [time_ms for time_ms, value in percent if value < 60]
    assert len(slow_ms) == 50 * 4
    assert slow_ms == [time_ms for time_ms, _ in percent if fleet.truth(time_ms)[8 + 4].percent < 60]
    assert (dict(errors)[slow_ms[0] - 15_000], errors[-1][1]) == (0, pytest.approx(40 * 3000, abs=1))


def test_an_xid_has_its_code_from_the_first_scrape():
    series = samples_by_series(bodies(Fleet(6, START_MS, metrics=".*XID.*"), 1))
    assert {dict(labels)["err_code"]: value for labels, [(_, value)] in series.items()} == {
        "79": 79,
        "48": 48,
    }
