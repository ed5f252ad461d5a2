"""A team's series is never taken for one with other labels, and always for one with the same."""

import hashlib
import shutil
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS
from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.ingest.teams.gate import Team
from promlake.model.batch import Points
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.model.strong_fingerprint import strong_fingerprints_of
from promlake.model.tables import Table
from promlake.query import connect
from promlake.query.engine.engine import Engine, Grid
from promlake.query.engine.provisional import Layer, with_layers
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.rules.backfill.window import Window, _filling_of
from promlake.rules.output import SeriesSet
from promlake.storage.index.carried_segment import CarriedSegment
from promlake.storage.index.segment import Segment
from promlake.storage.index.series_files import read_index, read_series_parquet
from promlake.storage.read.matched_series import ids_of_series
from promlake.storage.wal.records import SeriesRecord
from tests.model.test_fingerprint import TEXT, documented_fingerprint
from tests.storage.bucket.support import open_lake, open_writer
from tests.storage.conftest import clock  # noqa: F401
from tests.storage.helpers import MIDNIGHT_MS, keyed, open_store, read, read_glob, selectors
from tests.support.remote_write import CONTENT_TYPES, Series, body

SPEECH = {"__name__": "loss", "namespace": "speech"}
# With the same plain fingerprint.
VISION = {"__name__": "loss", "namespace": "vision", "pad": "ijaggharibhd{OP!%HLk0c$,[,bU"}
TEAMS = {name: Team(name, selectors(f'{{namespace="{name}"}}'), "", 0) for name in ("speech", "vision")}
WAYS = {
    "plain": {},
    "relabelled": {"write_relabel_configs": [{"action": "labeldrop", "regex": "unused"}]},
    "paired": {"ha_replica_label": "replica"},
}


def send(receiver, team, labels, times_ms, value=None, replica=None, **options):
    """Returns the samples, which must be accepted. Without a value, they count the minutes."""
    points = [(MIDNIGHT_MS + at_ms, at_ms / MINUTE_MS if value is None else value) for at_ms in times_ms]
    sent = body([Series(labels | ({"replica": replica} if replica else {}), points)])
    outcome = receiver.submit(sent, CONTENT_TYPES[1], "snappy", team=TEAMS.get(team), **options).result()
    assert outcome.error is None
    return [(frozenset(labels.items()), *point) for point in points]


def test_the_two_label_sets_have_one_plain_fingerprint():
    assert documented_fingerprint(SPEECH) == documented_fingerprint(VISION)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.dictionaries(TEXT, TEXT, max_size=5), max_size=5))
def test_a_strong_fingerprint_is_as_described(label_sets):
    def described(labels):
        pairs = sorted((name.encode(), value.encode()) for name, value in labels.items())
        whole = hashlib.sha256(b"".join(hashlib.sha256(b"\xff".join(pair)).digest()[:16] for pair in pairs))
        hint = documented_fingerprint(labels)[1] % 2**32
        return [int.from_bytes(whole.digest()[:8], "little"), 0x7465616D << 32 | hint]

    found = strong_fingerprints_of(LabelRows.from_dicts(label_sets))
    assert found.tolist() == list(map(described, label_sets))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("owner", [None, "speech"])
@pytest.mark.parametrize("order", [1, -1], ids=["owner first", "owner last"])
def test_series_with_one_plain_fingerprint_stay_apart(tmp_path, way, owner, order):
    senders, sent = [(owner, SPEECH, 1.0), ("vision", VISION, 2.0)][::order], []
    with open_store(tmp_path) as store, closing(Receiver(store, IngestSettings(**WAYS[way]))) as receiver:
        for times_ms in ([0, 15_000], [30_000, DAY_MS]):
            for team, labels, value in senders:
                sent += send(receiver, team, labels, times_ms, value, str(team) if way == "paired" else None)
        assert read(store) == keyed(sent)


def test_they_stay_apart_across_days_and_writers_and_an_import_learns_nothing(tmp_path):
    sent = []
    for name, (first_ms, second_ms) in {"a": (0, 3 * DAY_MS), "b": (3 * DAY_MS, 0)}.items():
        with open_writer(tmp_path / name, tmp_path / "bucket", name) as store:
            with closing(Receiver(store)) as receiver:
                own = send(receiver, None, SPEECH, [first_ms], 1.0)
                own += send(receiver, "vision", VISION, [second_ms], 2.0)
                assert read(store) == keyed(own)
                span_ms = (MIDNIGHT_MS + first_ms, MIDNIGHT_MS + first_ms + HOUR_MS)
                sent += own + send(receiver, "vision", VISION, [first_ms + 1], 2.0, gaps_ms=span_ms)
            store.flush()
    with open_lake(tmp_path / "query", tmp_path / "bucket", "a", "b") as merged:
        assert read(merged) == keyed(sent)


def test_the_files_have_plain_fingerprints_and_a_rebuilt_index_strong_ones(tmp_path):
    with open_store(tmp_path) as store, closing(Receiver(store)) as receiver:
        sent = send(receiver, "vision", VISION, [0]) + send(receiver, None, {"__name__": "a"}, [0])
        store.flush()
    (table,), (index,) = tmp_path.glob("series/*/*.parquet"), tmp_path.glob("index/*/*.index")
    plain = [row.tobytes() for row in fingerprints_of(LabelRows.from_dicts([{"__name__": "a"}, VISION]))]
    assert pq.read_table(table)["fingerprint"].to_pylist() == plain
    assert read_series_parquet(table, 0).fingerprints.tolist() == read_index(index, 0).fingerprints.tolist()
    with connect(tmp_path) as db:
        assert db.sql("SELECT list(fingerprint ORDER BY metric) FROM series").fetchall() == [(plain,)]
    shutil.rmtree(tmp_path / "index")
    with open_store(tmp_path) as store, closing(Receiver(store)) as receiver:
        sent += send(receiver, None, SPEECH, [1]) + send(receiver, "vision", VISION, [2])
        store.flush()
        assert read(store) == read_glob(tmp_path) == keyed(sent)


@pytest.mark.parametrize(("before", "after"), [(None, "speech"), ("speech", None)])
def test_a_series_goes_on_when_its_sender_gains_or_loses_a_selector(tmp_path, before, after):
    """They overlap for an hour of the second day."""
    times_ms = range(22 * HOUR_MS, 50 * HOUR_MS, 10 * MINUTE_MS)
    with open_store(tmp_path) as store, closing(Receiver(store)) as receiver, closing(Engine()) as engine:
        sent = send(receiver, before, SPEECH, times_ms[:39]) + send(receiver, after, SPEECH, times_ms[33:])
        assert read(store, "", MIDNIGHT_MS + DAY_MS, MIDNIGHT_MS + 2 * DAY_MS - 1) == keyed(sent[12:-12])
        span_ms = (MIDNIGHT_MS, MIDNIGHT_MS + 3 * DAY_MS)
        send(receiver, after, SPEECH, [at_ms + 1 for at_ms in times_ms[:20]], gaps_ms=span_ms)
        store.flush()
        store.build_rollups()
        assert read(store) == keyed(sent)
        with store.reader() as reader:
            grid = Grid.range(MIDNIGHT_MS + 23 * HOUR_MS, MIDNIGHT_MS + 49 * HOUR_MS, HOUR_MS)
            prepared = engine.prepare(reader, parse("count_over_time(loss[1h])"), grid, meter := Meter())
            assert prepared.run().values.tolist() == [6] * 27 and meter.hourly_rows
    with connect(tmp_path) as db:
        rise = db.sql("SELECT sum(increase), count(DISTINCT labels) FROM counter_steps('loss')").fetchall()
        assert rise == [(10 * (len(times_ms) - 1), 1)]


def test_a_query_node_joins_twins_at_two_writers(tmp_path):
    sent = []
    for name, team, at_ms in [("a", None, 0), ("b", "speech", HOUR_MS)]:
        with open_writer(tmp_path / name, tmp_path / "bucket", name) as store:
            with closing(Receiver(store)) as receiver:
                sent += send(receiver, team, SPEECH, [at_ms])
            store.flush()
    with open_lake(tmp_path / "query", tmp_path / "bucket", "a", "b") as merged, merged.reader() as reader:
        assert read(merged) == keyed(sent)
        spans_ms = [(MIDNIGHT_MS + at_ms, MIDNIGHT_MS + at_ms + 1) for at_ms in (0, HOUR_MS)]
        first, second = (reader.select_in_day([], *span_ms) for span_ms in spans_ms)
        assert first.ids.tolist() == second.ids.tolist()
        whole = reader.select([], MIDNIGHT_MS, MIDNIGHT_MS + 2 * HOUR_MS)
        assert first.selection.only(whole.fingerprints).is_present.tolist() == [True]


def test_a_limit_counts_twins_once(tmp_path):
    with open_store(tmp_path) as store, closing(Receiver(store)) as receiver:
        for pod in "abcd":
            for team in (None, "speech"):
                send(receiver, team, SPEECH | {"pod": pod}, [0])
        store.flush()
        with store.reader() as reader:
            counts = [len(reader.select([], MIDNIGHT_MS, MIDNIGHT_MS + 1, limit)) for limit in range(1, 6)]
        assert counts == [1, 2, 3, 4, 4]


def test_twins_show_one_id_in_every_hour_of_a_date(tmp_path):
    with open_writer(tmp_path / "a", tmp_path / "bucket", "a") as store:
        with closing(Receiver(store)) as receiver:
            send(receiver, None, SPEECH, [0])
            send(receiver, "speech", SPEECH, [5 * HOUR_MS])
        store.flush()
        with open_lake(tmp_path / "query", tmp_path / "bucket", "a") as merged:
            for source in (store, merged):
                with source.reader() as reader:
                    ids = [
                        reader.select_in_day([], MIDNIGHT_MS + first_ms, MIDNIGHT_MS + last_ms).ids.tolist()
                        for first_ms, last_ms in [(0, 1), (5 * HOUR_MS, 6 * HOUR_MS), (0, DAY_MS - 1)]
                    ]
                assert ids[0] == ids[1] == ids[2] and len(ids[0]) == 1


@pytest.mark.parametrize(("taken_from", "count"), [(9, 6), (7, 5)], ids=["in turn", "overlapping"])
def test_rollups_answer_for_twins_whose_samples_have_expired(tmp_path, clock, taken_from, count):  # noqa: F811
    """The team takes over in the second hour. Where they overlap, it has more samples."""
    times_ms = range(5 * MINUTE_MS, 3 * HOUR_MS, 10 * MINUTE_MS)
    clock.set(MIDNIGHT_MS + 3 * HOUR_MS)
    with open_store(tmp_path) as store, closing(Receiver(store)) as receiver:
        send(receiver, None, SPEECH, times_ms[:9])
        send(receiver, "speech", SPEECH, times_ms[taken_from:])
        store.flush()
    with open_store(tmp_path, retention="1d", rollup_retention="30d") as store, closing(Engine()) as engine:
        clock.let_pass(3 * DAY_MS)
        store.maintain()
        assert not list(tmp_path.glob("samples/**/*.parquet"))
        with store.reader() as reader:
            grid = Grid.range(MIDNIGHT_MS + HOUR_MS, MIDNIGHT_MS + 3 * HOUR_MS, HOUR_MS)
            for query, expected in [
                ("count_over_time(loss[1h])", [6, count, 6]),
                ("max_over_time(loss[1h])", [55, 115, 175]),
                ("irate(loss[1h]) * 60", [1, 1, 1]),
            ]:
                values = engine.prepare(reader, parse(query), grid, Meter()).run().values
                assert values.tolist() == pytest.approx(expected)


def test_a_rule_goes_on_with_a_series_that_a_team_recorded(tmp_path):
    times_ms, labels = range(0, 4 * MINUTE_MS, MINUTE_MS), LabelRows.from_dicts([SPEECH])
    grid = Grid.range(MIDNIGHT_MS, MIDNIGHT_MS + times_ms[-1], MINUTE_MS)
    with open_store(tmp_path) as store, closing(Receiver(store)) as receiver, closing(Engine()) as engine:
        send(receiver, "speech", SPEECH, times_ms[:3])
        points = Points(np.zeros(1, np.int32), np.array([grid.end_ms]), np.array([3.0]))
        layer = Layer(grid.end_ms, [SeriesSet.of(labels).batch({Table.SAMPLES: points})])
        with store.reader() as reader:
            result = engine.prepare(with_layers(reader, [layer]), parse("sum(loss)"), grid, Meter()).run()
            assert result.values.tolist() == [0, 1, 2, 3]
            all_ms = range(grid.start_ms, grid.end_ms + 1, MINUTE_MS)
            window = Window("loss", "", {"namespace": "speech"}, 0, all_ms, np.empty(0, np.uint64))
            filling = _filling_of(window, result, reader.select([], grid.start_ms, grid.end_ms))
            assert (filling.samples, filling.already_stored) == (1, 3)


def test_a_twin_that_was_not_carried_over_midnight_is_found_by_its_new_id():
    labels = LabelRows.from_dicts([SPEECH])
    old, new = (
        Segment.build([SeriesRecord(n, np.array([n]), fingerprints_of(labels), labels)]) for n in (1, 2)
    )
    ids = ids_of_series([new, CarriedSegment(old)], strong_fingerprints_of(labels), labels)
    assert ids.tolist() == [[-1], [2]]
