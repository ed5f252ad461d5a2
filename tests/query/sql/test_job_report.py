"""`job_report`: on the simulated fleet through a server, and on jobs made by hand."""

import duckdb
import pytest
from pytest import approx

from promlake.common.errors import BadInputError
from promlake.common.units import DAY_MS, HOUR_MS, MINUTE_MS, now_ms
from promlake.query import Client, connect
from promlake.query.sql.source.fleet import report
from promlake.server.demo.cluster import STRAGGLERS, node_name
from promlake.server.demo.fleet import PERIOD_MS, Fleet
from promlake.server.demo.label_forms import LABEL_FORMS
from promlake.server.demo.sender import Sender
from tests.storage.conftest import clock  # noqa: F401
from tests.storage.helpers import MIDNIGHT_MS, open_store, series, write
from tests.support.server import Server

END_MS = now_ms() // PERIOD_MS * PERIOD_MS
HALF_DAY = f"epoch_ms({END_MS - 12 * HOUR_MS}), epoch_ms({END_MS})"
METRICS = (
    "DCGM_.*(V_GPU_|SM_|XID|GR_|NVLINK_CRC).*|kube_pod_owner|node_uname_info|node_infiniband_port_errors.*"
)
START_MS = MIDNIGHT_MS - 2 * HOUR_MS


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its nodes have different forms of labels, which change during the first straggler's spell."""
    directory = tmp_path_factory.mktemp("jobs")
    options = {"forms": list(LABEL_FORMS), "forms_change_ms": END_MS - 150 * MINUTE_MS, "shards": 1}
    simulated = Fleet(14, END_MS - 12 * HOUR_MS, incidents_ms=END_MS, metrics=METRICS, **options)
    with Server(directory) as server:
        Sender(f"{server.url}/api/v1/write").send_history(simulated, END_MS)
        yield simulated, Client(server.url), connect(directory)


def of_node(fleet, node):
    simulated, client, _ = fleet
    holder = simulated.truth(END_MS - 1)[8 * node].holders[0]
    return client.sql(f"FROM job_report(?, ?, {HALF_DAY})", [holder.team, holder.job]).rows(named=True)


def test_both_stragglers_are_found_with_their_times_and_causes(fleet):
    rows = of_node(fleet, 0)
    assert [row["rank"] for row in rows] == list(range(1, 33))
    for row, straggler in zip(rows, STRAGGLERS, strict=False):
        minutes = straggler.starts_minute, min(straggler.ends_minute, 0)
        assert (row["node"], row["gpu"]) == (node_name(straggler.node), str(straggler.gpu))
        assert [row[name].timestamp() - END_MS / 1000 for name in ("onset", "until")] == [
            60 * m for m in minutes
        ]
        assert row["lag_seconds"] == 60 * (minutes[1] - minutes[0])
        assert (row["utilisation"], row["peer_utilisation"]) == approx((45, 95), rel=0.05)
        assert row["lost_seconds"] == approx(row["lag_seconds"] * 50 / 95, rel=0.05)
    linked, hot, *healthy = rows
    assert (linked["cause"], linked["nvlink_errors"]) == ("NVLink errors", approx(40 * 3000, rel=0.25))
    truth = fleet[0].truth(END_MS - 1)
    assert (hot["cause"], hot["nvlink_errors"], hot["xids"]) == ("overheating", 0, [])
    for prefix, gpu in {"": truth[2 * 8 + 6], "peer_": truth[0]}.items():
        found = hot[f"{prefix}celsius"], hot[f"{prefix}clock_mhz"]
        assert found == approx((gpu.celsius, gpu.clock_mhz), rel=0.05)
    assert {(row["is_straggler"], row["cause"], row["onset"], row["lag_seconds"]) for row in healthy} == {
        (False, None, None, 0)
    }


def test_no_other_gpu_of_any_job_is_accused(fleet):
    db = fleet[2]
    jobs = db.sql(
        f"SELECT team, job, count(DISTINCT uuid) FROM gpu_usage({HALF_DAY}) GROUP BY ALL"
    ).fetchall()
    accused = []
    for team, job, gpus in (row for row in jobs if row[0]):
        query = f"SELECT node, gpu, is_straggler OR lag_seconds > 0 FROM job_report(?, ?, {HALF_DAY})"
        rows = db.execute(query, [team, job]).fetchall()
        assert len(rows) == gpus
        accused += [(node, gpu) for node, gpu, lags in rows if lags]
    assert len(jobs) > 30
    assert accused == [("gpu-0001", "4"), ("gpu-0002", "6")]


def test_gpus_with_errors_come_next(fleet):
    def errors(row):
        return row["node"], row["gpu"], row["xids"], row["nvlink_errors"] > 0, row["infiniband_errors"] > 0

    assert list(map(errors, of_node(fleet, 4)[:4])) == [
        ("gpu-0004", "3", [79], False, False),
        ("gpu-0005", "1", [48], False, False),
        ("gpu-0005", "2", [], True, False),
        ("gpu-0004", "0", [], False, False),
    ]
    lately = [fleet[0].truth(END_MS - periods * PERIOD_MS)[6 * 8 + 5] for periods in range(1, 15)]
    codes = sorted({gpu.xid for gpu in lately if gpu.holders[0].job == lately[0].holders[0].job})
    assert errors(of_node(fleet, 6)[0]) == ("gpu-0006", "5", codes, False, True)


def test_a_misspelt_job_is_refused_with_the_nearest_name(fleet):
    with pytest.raises(BadInputError, match=r"No job 'llm-pretrain' .* nearest names are llm-pretrain-\w+\."):
        fleet[1].sql(f"FROM job_report('foundation', 'llm-pretrain', {HALF_DAY})")
    with pytest.raises(duckdb.Error, match="job must be a name"):
        fleet[2].sql(f"FROM job_report('foundation', NULL, {HALF_DAY})")


def readings(metric, gpu, value_at, cluster="a"):
    """One a minute, for four hours around midnight. None is a gap."""
    labels = series(
        f"DCGM_FI_DEV_{metric}", cluster=cluster, node="n", gpu=gpu, namespace="t", pod=f"w.{gpu}"
    )
    values = ((START_MS + minute * MINUTE_MS + 1000, value_at(minute)) for minute in range(240))
    return [(labels, ts_ms, float(value)) for ts_ms, value in values if value is not None]


def job(percent_at, peers_at=lambda _: 95, kind="Job", cluster="a"):
    """GPU 0 and three peers."""
    points = []
    for gpu in range(4):
        owner = {"cluster": cluster, "namespace": "t", "pod": f"w.{gpu}", "owner_kind": kind}
        points += readings("GPU_UTIL", gpu, peers_at if gpu else percent_at, cluster)
        points += [(series("kube_pod_owner", owner_name="j", **owner), START_MS, 1.0)]
    return points


def test_a_gpu_that_the_job_held_only_just_outside_the_range_has_no_row(tmp_path):
    spells = [
        during(0, 20, 95, None),
        during(0, 240, 95),
        during(90, 100, 95, None),
        during(110, 240, 95, None),
    ]
    points = [point for gpu, spell in enumerate(spells) for point in readings("GPU_UTIL", gpu, spell)]
    with open_store(tmp_path) as store:
        write(store, points + [point for point in job(spells[1]) if ("owner_name", "j") in point[0]])
    span = ", ".join(f"epoch_ms({START_MS + minute * MINUTE_MS})" for minute in (30, 105))
    with connect(tmp_path) as db:
        assert db.sql(f"SELECT gpu FROM job_report('t', 'j', {span})").fetchall() == [("1",), ("2",)]


def during(first, end, value, otherwise=95):
    return lambda minute: value if first <= minute < end else otherwise


def stragglers(directory, points=()):
    """Each one's cluster, minutes and cause."""
    if points:
        with open_store(directory) as store:
            write(store, points)
    minutes = ", ".join(f"(epoch_ms({name}) - {START_MS}) // {MINUTE_MS}" for name in ("onset", "until"))
    query = (
        f"SELECT cluster, {minutes}, cause FROM job_report('t', 'j', '2020-01-01', now()) WHERE is_straggler"
    )
    return connect(directory).sql(query).fetchall()


@pytest.mark.parametrize(
    "points",
    [
        pytest.param(job(during(60, 70, 0)), id="a short dip"),
        pytest.param(job(lambda minute: 0 if minute % 30 < 5 else 95), id="it saves the checkpoints"),
        pytest.param(job(during(60, 120, None)), id="a gap"),
        pytest.param(job(during(60, 120, 2**32 - 1)), id="failed readings"),
        pytest.param(job(lambda _: 5, lambda _: 40), id="the job is not busy"),
        pytest.param(job(lambda _: 5, kind="ReplicaSet"), id="a service"),
        pytest.param(
            job(lambda _: 55, lambda _: 55) + job(lambda _: 99, lambda _: 99, cluster="b"), id="clusters"
        ),
    ],
)
def test_no_straggler(tmp_path, points):
    assert stragglers(tmp_path, points) == []


def test_the_worst_spell_is_followed_over_midnight_and_a_pause(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_MOST_RUNS", 1)  # As for a large job, an hour at a time.

    def percent_at(minute):
        return 60 if minute < 30 else 30 if 100 <= minute < 150 else 95

    points = job(percent_at, during(125, 135, 0)) + readings("XID_ERRORS", 0, during(10, 20, 79, 0))
    assert stragglers(tmp_path, points) == [("a", 100, 150, "unknown")]


@pytest.mark.parametrize(
    ("percent", "fields", "cause"),
    [
        (40, {"XID_ERRORS": (74, 0)}, "fatal XID"),
        (40, {"XID_ERRORS": (13, 13), "GPU_TEMP": (85, 60)}, "unknown"),
        (40, {"SM_CLOCK": (1200, 1980), "GPU_TEMP": (60, 60)}, "slow clock"),
        (0, {"SM_CLOCK": (345, 1980)}, "no work"),
    ],
)
def test_causes(tmp_path, percent, fields, cause):
    points = job(during(70, 100, percent))
    for name, (own, usual) in fields.items():
        points += readings(name, 0, during(70, 100, own, usual))
        points += [point for gpu in (1, 2, 3) for point in readings(name, gpu, during(0, 240, usual))]
    assert stragglers(tmp_path, points) == [("a", 70, 100, cause)]


def test_after_the_samples_have_expired_it_goes_by_hours(tmp_path, clock):  # noqa: F811
    with open_store(tmp_path) as store:
        write(store, job(during(65, 115, 40)))
        store.flush()
    with open_store(tmp_path, retention="1d", rollup_retention="30d") as store:
        clock.let_pass(START_MS + 4 * DAY_MS - store.components.state.clocks.retention_now_ms())
        store.maintain()
    assert not list(tmp_path.glob("samples/*/*/*.parquet"))
    assert stragglers(tmp_path) == [("a", 60, 120, "unknown")]
