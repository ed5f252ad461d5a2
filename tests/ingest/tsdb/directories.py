"""A data directory that real Prometheus wrote and was killed in, and ways to list every sample."""

import random
import shutil
import struct
import tempfile
import time
from contextlib import closing
from dataclasses import replace

import cramjam
import httpx

from promlake.ingest.history.endpoints import ImportSource
from promlake.ingest.history.span import EVER, TimeSpan
from promlake.ingest.history.tsdb.directory import Directory
from promlake.ingest.history.tsdb.keys import selected
from promlake.ingest.history.tsdb.scratch import Scratch
from promlake.ingest.history.writes import writes_of
from promlake.query.promql.parser import parse_selector
from tests.support.peers import Prometheus
from tests.support.remote_write import (
    CUSTOM_BUCKETS,
    REQUEST_CLASSES,
    STALE,
    Exemplar,
    Histogram,
    Metadata,
    Series,
    request,
    write,
)
from tests.support.waiting import wait_for

MINUTE_MS = 60_000
# The last of four hours' samples are in the head, which spans the start of one of the importer's windows.
END_MS = int(time.time()) // 7200 * 7_200_000 - 115 * MINUTE_MS
START_MS = END_MS - 240 * MINUTE_MS
ALL_TIME = TimeSpan(START_MS - 60 * MINUTE_MS, END_MS + 60 * MINUTE_MS)
FLAGS = (
    "--enable-feature=native-histograms,exemplar-storage,metadata-wal-records",
    "--storage.tsdb.min-block-duration=20m",
    "--storage.tsdb.max-block-duration=20m",  # Or the out-of-order block may be merged away.
    "--no-storage.tsdb.allow-overlapping-compaction",
)
WITHOUT_NEW_BLOCKS = (
    *("--storage.tsdb.min-block-duration=1d", "--storage.tsdb.max-block-duration=1d"),
    *(FLAGS[0], FLAGS[-1]),
)
CONFIG = {"storage": {"tsdb": {"out_of_order_time_window": "1d"}}}


def _values(rng, n):
    """The nth value of each series."""
    grown = {index: n % 170 * (index + 9) for index in (-3, -2, 4, *range(7, 7 + n % 170 // 40))}
    drawn = {index: rng.randrange(10 ** rng.randrange(1, 12)) for index in rng.sample(range(30), 4)}
    halves = {index: count / 2 for index, count in drawn.items()}
    bounds = [-1.5, 0.005, 0.25, 1 / 3, 1e9]
    histograms = {
        "counted": Histogram(2 * sum(grown.values()) + n, n / 3, 3, 2.0**-128, n, grown, grown),
        "gauged": Histogram(sum(drawn.values()), rng.random(), -2, 0.001, 0, drawn, reset_hint=3),
        "halved": Histogram(n + 0.5, -n / 7, 8, 0.0, 0.25, halves, {1: n / 2}, reset_hint=3),
        "custom": Histogram(3 * n, n, CUSTOM_BUCKETS, positive={0: n, 5: 2 * n}, custom_values=bounds),
        "custom_float": Histogram(n / 2, n, CUSTOM_BUCKETS, positive={2: n / 2}, custom_values=bounds),
    }
    if n % 97 == 50:
        histograms = {name: replace(one, sum=STALE) for name, one in histograms.items()}
    return histograms | {
        "constant": 1.0,
        "work_total": n * 17.0,
        "noise": struct.unpack("<d", rng.randbytes(8))[0],
        "special": rng.choice([STALE, float("nan"), float("inf"), -0.0, 5e-324, 1.0]),
        "mixed": histograms["counted"] if n // 50 % 2 else n / 10,
        "deleted": float(n),
    }


def _send(prometheus, rng, sent, start_ms, end_ms, step_ms=5000):
    series = {}
    for grid_ms in range(start_ms, end_ms, step_ms):
        ts_ms = grid_ms + rng.choice([0, 0, 0, 1, 900])
        for name, value in _values(rng, (grid_ms - START_MS) // 5000).items():
            series.setdefault(name, []).append((ts_ms, value))
    # A request's floats are appended before its histograms, so each of these goes on its own.
    mixed, first = series.pop("mixed"), 0
    for end in range(1, len(mixed) + 1):
        if end == len(mixed) or type(mixed[end][1]) is not type(mixed[first][1]):
            write(prometheus.url, [({"__name__": "mixed"}, mixed[first:end])])
            first = end
    batch = [Series({"__name__": name, "job": "é\0" + name[0]}, samples) for name, samples in series.items()]
    # They leave the head and return, and make a record that needs several pages.
    if start_ms // (20 * MINUTE_MS) % 3 == 0 or end_ms == END_MS:
        batch += [
            Series(
                {"__name__": "rare", "id": f"{i}", "pad": random.Random(i).randbytes(60).hex()},
                [(start_ms, i)],
            )
            for i in range(600)
        ]
    write(prometheus.url, batch, version=2)
    sent |= samples_in(request([*batch, ({"__name__": "mixed"}, mixed)]).SerializeToString())


def _delete(prometheus, start_ms, end_ms):
    query = {"match[]": "deleted", "start": start_ms / 1000, "end": end_ms / 1000}
    httpx.post(
        f"{prometheus.url}/api/v1/admin/tsdb/delete_series", params=query, trust_env=False
    ).raise_for_status()


def _wait_for_blocks(prometheus, end_ms):
    """So that every run makes the same ones."""

    def head_start_ms():
        return prometheus.api("status/tsdb", {})["headStats"]["minTime"]

    wait_for(lambda: head_start_ms() >= end_ms)


def write_directory(folder):
    """Returns its path, and all that was sent. The log has records with each compression."""
    rng, step_ms, sent = random.Random(1), 20 * MINUTE_MS, {}
    with Prometheus(folder, *FLAGS, config=CONFIG) as prometheus:
        data = prometheus.data_directory
        for start_ms in range(START_MS, END_MS - step_ms, step_ms):
            _send(prometheus, rng, sent, start_ms, start_ms + step_ms, 20_000)
            if start_ms == START_MS + 5 * step_ms:
                _send(prometheus, rng, sent, START_MS + 2500, START_MS + step_ms, 30_000)
            _wait_for_blocks(prometheus, start_ms - step_ms)
    # A clean stop writes out the full chunks.
    with Prometheus(
        folder, *WITHOUT_NEW_BLOCKS, "--storage.tsdb.wal-compression-type=zstd", config=CONFIG
    ) as prometheus:
        _send(prometheus, rng, sent, END_MS - step_ms, END_MS - step_ms // 2)
        _send(prometheus, rng, sent, START_MS + 3500, END_MS - step_ms, 170_000)
    with Prometheus(
        folder, *WITHOUT_NEW_BLOCKS, "--no-storage.tsdb.wal-compression", config=CONFIG
    ) as prometheus:
        _send(prometheus, rng, sent, END_MS - step_ms // 2, END_MS)
        _send(prometheus, rng, sent, END_MS - step_ms + 2000, END_MS - MINUTE_MS, 100_000)
        exemplars = [Exemplar(END_MS - 500 + i, i / 2, {"trace_id": f"t{i}"}) for i in range(3)]
        described = Metadata("histogram", "How long.", "seconds")
        last = [Series({"__name__": "wait_sum"}, [(END_MS, 1)], exemplars, described)]
        write(prometheus.url, last, 2)
        sent |= samples_in(request(last).SerializeToString())
        _delete(prometheus, START_MS + 30 * MINUTE_MS, START_MS + 70 * MINUTE_MS)
        _delete(prometheus, END_MS - 15 * MINUTE_MS, END_MS - 3 * MINUTE_MS)
        prometheus.kill()
    return data, sent


def replayed(data, folder):
    """Every sample that Prometheus has after it starts on a copy."""
    prometheus = Prometheus(folder, *WITHOUT_NEW_BLOCKS, config=CONFIG)
    shutil.copytree(data, prometheus.data_directory)
    with prometheus:
        return served(prometheus.url)


def served(url, selector='{__name__=~".+"}'):
    with closing(ImportSource(url)) as source:
        return samples_in(source.read(parse_selector(selector), ALL_TIME))


def requests_for(data):
    """What an import would send as one window, and the damage."""
    damage = set()
    with tempfile.TemporaryFile() as file:
        directory = Directory(data, Scratch(file), damage.add)
        directory.head.replay(EVER, _all, lambda _: None)
        writes = list(writes_of(directory.series(ALL_TIME.with_neighbours(), _all), ALL_TIME, {}))
    return [bytes(cramjam.snappy.decompress_raw(one.body)) for one in writes], damage


def read(data):
    requests, damage = requests_for(data)
    return samples_in(b"".join(requests)), damage


def _all(keys):
    return selected(keys, ())


def samples_in(message):
    """From labels and time to a float's bits, or a histogram's numbers without its empty buckets."""
    found = {}
    for series in REQUEST_CLASSES[1].FromString(message).timeseries:
        labels = tuple(sorted((label.name, label.value) for label in series.labels))
        for sample in series.samples:
            found[labels, sample.timestamp] = _bits(sample.value)
        for one in series.histograms:
            found[labels, one.timestamp] = _bits(STALE) if _bits(one.sum) == _bits(STALE) else _numbers(one)
    return found


def _bits(value):
    return struct.pack("<d", value)


def _numbers(histogram):
    sides = []
    for side in ("positive", "negative"):
        counts, total = list(getattr(histogram, side + "_counts")), 0
        counts += [total := total + delta for delta in getattr(histogram, side + "_deltas")]
        indexes = []
        next_index = 0
        for span in getattr(histogram, side + "_spans"):
            first_index = next_index + span.offset
            next_index = first_index + span.length
            indexes += range(first_index, next_index)
        sides.append({index: count for index, count in zip(indexes, counts, strict=True) if count})
    return (
        histogram.count_int + histogram.count_float,
        histogram.zero_count_int + histogram.zero_count_float,
        _bits(histogram.sum),
        histogram.schema,
        histogram.zero_threshold,
        histogram.reset_hint == 3,
        list(histogram.custom_values),
        sides,
    )
