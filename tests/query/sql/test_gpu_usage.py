"""`gpu_usage` against sums that are made scrape by scrape. tests/grafana compares it with the dashboard."""

import random
from collections import Counter, defaultdict

import pytest
from pytest import approx

from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS
from promlake.query import connect
from promlake.query.sql.source.fleet import usage
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.bucket.writer import claim
from tests.storage.conftest import clock  # noqa: F401
from tests.storage.helpers import MIDNIGHT_MS, STALE, open_store, series, write

UTILISATION, ENERGY = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
FAILED = 2.0**32 - 1
START_MS, END_MS = MIDNIGHT_MS - 3 * HOUR_MS, MIDNIGHT_MS + 2 * HOUR_MS
SUMS = ("held_seconds", "used_seconds", "idle_seconds", "free_seconds", "kwh")


def stored(directory, points):
    with open_store(directory) as store:
        write(store, points)
    return connect(directory)


def rows_of(db, columns, start_ms=START_MS, end_ms=END_MS, rest=""):
    query = f"SELECT {columns} FROM gpu_usage(epoch_ms({start_ms}), epoch_ms({end_ms})) {rest}"
    return db.sql(query).fetchall()


def scraped(metric, minutes, value_at, **labels):
    """Every 15 s, a second past the beat."""
    times_ms = range(START_MS + minutes[0] * MINUTE_MS + 1000, START_MS + minutes[1] * MINUTE_MS, 15_000)
    labels = series(metric, **{"Hostname": "n", "gpu": 0, **labels})
    return [(labels, ms, float(value_at((ms - START_MS) / 1000))) for ms in times_ms]


def held(minutes, percent=50, pod="p", **labels):
    return scraped(UTILISATION, minutes, lambda _: percent, namespace="t", pod=pod, **labels)


def simulate(seed):
    """Samples, and the sums for each node, pod and hour. Pods come and go on slices and whole cards."""
    rng, points, sums = random.Random(seed), [], defaultdict(Counter)
    for node in range(8):
        slices = ["1", "2", "3"] if node % 4 == 0 else [""]
        interval_ms, offset_ms = rng.choice([30_000, 60_000]), rng.choice([0, 7000])
        pods, shown, millijoules, scrapers = dict.fromkeys(slices, ()), set(), 0, "ab" if node == 1 else "a"
        for beat_ms in range(START_MS + offset_ms, END_MS, interval_ms):
            ts_ms = beat_ms + (rng.randrange(9) if offset_ms else 0)
            for part in pods:
                if (beat_ms - offset_ms) % (5 * MINUTE_MS) == 0 and rng.random() < 0.3:
                    most = 3 if node % 2 else 1
                    pods[part] = rng.sample(["p", "q", "r", "warm"], rng.randint(0, most))
            shares = [(part, pod) for part in slices for pod in pods[part] or [None]]
            rise = rng.randrange(10**6, 10**7) if beat_ms > START_MS + offset_ms else 0
            millijoules += rise
            values = {}
            for part, pod in shares:
                percent = rng.choice([0, 0, 35, 100, FAILED])
                holder = {"namespace": "t", "pod": pod} if pod else {}
                for scraper in scrapers:
                    labels = {"Hostname": f"N{node}", "gpu": 0, "job": scraper, **holder}
                    labels |= {"GPU_I_ID": part} if part else {}
                    values[series(ENERGY, **labels)] = millijoules
                    if part:
                        active = FAILED if percent == FAILED else percent / 100
                        values[series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", **labels)] = active
                    else:
                        values[series(UTILISATION, **labels)] = percent
                seconds, row = interval_ms / 1000 / len(shares), sums[f"n{node}", pod, ts_ms // HOUR_MS]
                row["held_seconds" if pod else "free_seconds"] += seconds
                row["used_seconds"] += seconds * percent / 100 if pod and percent != FAILED else 0
                row["idle_seconds"] += seconds if percent == 0 and pod not in (None, "warm") else 0
                row["kwh"] += rise / 3.6e9 / len(shares)
            points += [(labels, ts_ms, float(value)) for labels, value in values.items()]
            points += [(labels, ts_ms, STALE) for labels in shown - set(values)]
            shown = set(values)
    warm = series("kube_pod_info", namespace="t", pod="warm", priority_class="gpu-placeholder")
    return points + [(warm, ms, 1.0) for ms in range(START_MS, END_MS, HOUR_MS)], sums


def by_row(db, *span_ms):
    rows = rows_of(db, f"node, pod, epoch_ms(ts) // {HOUR_MS}, {', '.join(SUMS)}", *span_ms)
    found = {row[:3]: dict(zip(SUMS, row[3:], strict=True)) for row in rows}
    assert len(found) == len(rows)
    return found


def assert_same(found, expected, names_of=lambda node: SUMS):
    assert found.keys() == expected.keys()
    for key, row in found.items():
        names = names_of(key[0])
        assert [row[name] for name in names] == approx([expected[key][name] for name in names]), key


@pytest.mark.parametrize("seed", range(2))
def test_random_holders_from_samples_rollups_and_after_expiry(tmp_path, clock, monkeypatch, seed):  # noqa: F811
    if seed:  # As for a large fleet.
        monkeypatch.setattr(usage, "_NAMED_AT_ONCE", 1)
        monkeypatch.setattr(usage, "MOST_SERIES", 20)
    points, sums = simulate(seed)
    with open_store(tmp_path) as store:
        write(store, points)
        first = by_row(connect(tmp_path))
        store.flush()
        store.maintain()
    assert_same(first, sums)
    assert list(tmp_path.glob("rollups/*/*.parquet"))
    assert_same(by_row(connect(tmp_path)), first)
    with open_store(tmp_path, retention="1d", rollup_retention="30d") as store:
        clock.let_pass(END_MS + 3 * DAY_MS - store.components.state.clocks.retention_now_ms())
        store.maintain()
    assert not list(tmp_path.glob("samples/*/*/*.parquet"))
    db = connect(tmp_path)
    # A rollup does not say when in its hour a GPU was busy, which matters where pods took turns on it.
    assert_same(
        by_row(db), first, lambda node: ("held_seconds", "free_seconds") if node[1] in "1357" else SUMS
    )
    # An hour that cannot be cut any more goes to the range in which it begins.
    cut_ms = START_MS + 90 * MINUTE_MS
    assert by_row(db, START_MS, cut_ms).keys() == {key for key in first if key[2] * HOUR_MS < cut_ms}
    assert by_row(db, cut_ms, END_MS).keys() == {key for key in first if key[2] * HOUR_MS >= cut_ms}


def test_a_gap_is_neither_held_nor_idle(tmp_path):
    lone = [point for minutes in ((60, 61), (110, 111)) for point in held(minutes, 0)[:1]]
    db = stored(tmp_path, held((0, 10), 0) + held((50, 60), 0) + lone + held((180, 190), 0))
    assert rows_of(db, "held_seconds, idle_seconds, free_seconds, kwh", rest="ORDER BY ts") == [
        (1200, 1200, 0, None),
        (30, 30, 0, None),
        (600, 600, 0, None),
    ]


def test_a_range_cuts_hours_and_leaves_out_its_end(tmp_path):
    db = stored(tmp_path, held((0, 120)))
    span_ms = START_MS + 50 * MINUTE_MS + 1000, START_MS + 65 * MINUTE_MS + 1000
    assert rows_of(db, "epoch_ms(ts), held_seconds", *span_ms, "ORDER BY ts") == [
        (START_MS, 600),
        (START_MS + HOUR_MS, 300),
    ]
    assert (
        rows_of(db, "count(*)") == rows_of(db, "2 * count(*)", rest="WHERE ts < '2026-03-01 22:00'") == [(2,)]
    )
    assert rows_of(db, "*", END_MS, START_MS) == rows_of(db, "*", 0, DAY_MS) == []


def test_failed_readings_are_held_but_of_unknown_use(tmp_path):
    db = stored(tmp_path, held((0, 30), 80) + held((30, 120), FAILED) + held((120, 130), float("nan")))
    assert rows_of(db, "held_seconds, used_seconds, idle_seconds, utilisation", rest="ORDER BY ts") == [
        (3600, 1440, 0, 80),
        (3600, 0, 0, None),
        (600, 0, 0, None),
    ]


def test_a_pods_time_is_not_also_free_where_stale_markers_are_missing(tmp_path):
    free = [point for minutes in ((0, 20), (40, 60)) for point in scraped(UTILISATION, minutes, lambda _: 0)]
    energy = scraped(ENERGY, (0, 20), lambda _: 0) + scraped(ENERGY, (40, 60), lambda _: 3.6e9)
    energy += scraped(ENERGY, (20, 40), lambda _: 3.6e9, namespace="t", pod="p")
    db = stored(tmp_path, free + held((20, 40)) + energy)
    assert rows_of(db, "pod, held_seconds, free_seconds, kwh", rest="ORDER BY pod") == [
        ("p", 1200, 0, 1),
        (None, 0, 2400, 0),
    ]


def test_energy_survives_a_reset(tmp_path):
    def kilowatt(seconds):
        return 1e6 * (seconds - 1 if seconds < 1810 else seconds - 1801)

    db = stored(tmp_path, held((0, 120)) + scraped(ENERGY, (0, 120), kilowatt, namespace="t", pod="p"))
    assert rows_of(db, "kwh", rest="ORDER BY ts") == [(approx(3585 / 3600),), (approx(1),)]


def test_jobs_and_placeholders_are_those_of_the_pods_own_cluster(tmp_path):
    def state(metric, **labels):
        return [(series(metric, cluster="a", namespace="t", pod="p", **labels), START_MS, 1.0)]

    points = held((0, 10), 0, cluster="a") + held((0, 10), 0, cluster="b")
    points += state("kube_pod_owner", owner_name="it's") + state(
        "kube_pod_info", priority_class="placeholder"
    )
    found = rows_of(stored(tmp_path, points), "cluster, job, is_placeholder, idle_seconds", rest="ORDER BY 1")
    assert found == [("a", "it's", True, 0), ("b", "p", False, 600)]


def test_an_ha_pairs_gpus_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "LISTING_SECONDS", 0)
    url = (tmp_path / "bucket").as_uri()
    for name, offset_ms in (("a", 0), ("b", 4000)):
        joined = BucketSettings(object_store=url, writer_id=name, writer_group="pair")
        with open_store(tmp_path / name, lake=joined) as store:
            write(store, [(labels, ms + offset_ms, value) for labels, ms, value in held((0, 240))])
            store.flush()
            store.maintain()
    db = connect(url)
    assert rows_of(db, "sum(held_seconds), sum(used_seconds)") == [(4 * 3600, 2 * 3600)]
    assert db.sql("SELECT utilisation FROM job_report('t', 'p', '2026-03-01', '2026-03-03')").fetchall() == [
        (50,)
    ]
