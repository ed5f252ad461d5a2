"""Every example in the docs, against the demo's fleet, whose incidents are known."""

import re
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from pytest import approx

from promlake.common.units import HOUR_MS, MINUTE_MS, now_ms
from promlake.query import Client, connect
from promlake.server.demo.fleet import PERIOD_MS, Fleet
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.bucket.writer import claim
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.helpers import batch_of, series
from tests.support.console_examples import console_examples
from tests.support.demo import NODES

DOCS = Path(__file__).parents[3] / "docs"


def examples(page, language):
    """By the heading above each."""
    sections = re.split(r"^#+ ", (DOCS / page).read_text(), flags=re.MULTILINE)
    found = (
        (text.split("\n")[0], re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)) for text in sections
    )
    return {title: block[1] for title, block in found if block}


RECIPES = examples("cookbook.md", "sql")


@pytest.fixture(scope="module")
def answers(demo, tmp_path_factory):
    prices = tmp_path_factory.mktemp("cookbook") / "prices.csv"
    prices.write_text(examples("cookbook.md", "csv")["Joining your own file"])
    connection, client = connect(demo.directory), Client(demo.server.url)
    connection.execute("SET file_search_path = ?", [str(prices.parent)])
    frames = {}
    for title, recipe in RECIPES.items():
        query = recipe.replace("now()", f"to_timestamp({demo.end_ms // 1000})")
        frames[title] = connection.sql(query).pl() if "read_csv" in query else client.sql(query)
    return frames


@pytest.fixture(scope="module")
def truth(demo):
    """A row for each period and share of a GPU."""
    fleet = Fleet(NODES, demo.start_ms, incidents_ms=demo.end_ms, metrics="up")
    rows = []
    for time_ms in range(demo.start_ms, demo.end_ms, PERIOD_MS):
        for gpu in fleet.truth(time_ms):
            hours = PERIOD_MS / HOUR_MS / gpu.shares
            share = {
                "date": datetime.fromtimestamp(time_ms / 1000, UTC).date(),
                "kwh": gpu.watts * hours / 1000,
            }
            rows += [share] * (gpu.shares - len(gpu.holders))
            for holder in gpu.holders:
                used = hours * gpu.is_readable * holder.percent / 100
                rows.append(
                    share | holder._asdict() | {"held": hours, "used": used, "idle": hours * holder.is_idle}
                )
    return pl.DataFrame(rows)


def by(frame, *keys, total):
    return {row[:-1]: row[-1] for row in frame.group_by(keys).agg(total.sum()).rows()}


def test_every_recipe_has_an_answer(answers):
    assert len(answers) == 7
    assert all(len(frame) for frame in answers.values())


@pytest.mark.parametrize(("state", "noise"), [("held", 1e-9), ("used", 0.03), ("idle", 1e-9)])
def test_gpu_hours(answers, truth, state, noise):
    found = by(answers["GPU-hours by team and day"], "team", "date", total=pl.col(f"{state}_hours"))
    assert found == approx(by(truth.drop_nulls("team"), "team", "date", total=pl.col(state)), rel=noise)


def test_wasted_hours(answers, truth):
    found = by(answers["Jobs that wasted the most GPU-hours"], "team", "job", total=pl.col("wasted_hours"))
    expected = by(
        truth.filter(~pl.col("is_placeholder")), "team", "job", total=pl.col("held") - pl.col("used")
    )
    assert found == approx(expected, rel=0.02, abs=0.2)


def test_energy(answers, truth, demo):
    found = by(answers["Energy by team"], "team", total=pl.col("total_kwh"))
    # The simulation gives each GPU's counter a spread of 2%.
    assert found == approx(by(truth, "team", total=pl.col("kwh")), rel=0.03)
    query = 'sum(increase(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{exported_namespace="foundation"}[2h])) / 3.6e9'
    (result,) = demo.server.query(query, demo.end_ms / 1000)["result"]
    assert found["foundation",] == approx(float(result["value"][1]), rel=0.005)


def test_the_faulty_gpus_are_found(answers, demo):
    ((uuid, codes, first_seen),) = answers["GPUs that showed several XID errors"].rows()
    (result,) = demo.server.query('DCGM_FI_DEV_GPU_TEMP{Hostname="gpu-0006", gpu="5"}', demo.end_ms / 1000)[
        "result"
    ]
    assert (uuid, codes) == (result["metric"]["UUID"], [13, 31, 43])
    assert first_seen.timestamp() == demo.end_ms / 1000 - 89 * 60
    ((*names, onset, until, percent, usual),) = answers["Why a job was slow"].rows()
    assert names == ["gpu-0002", "6", "overheating"]
    assert (onset.timestamp(), until.timestamp()) == (demo.end_ms / 1000 - 40 * 60, demo.end_ms / 1000)
    assert (percent, usual) == approx((45, 95), rel=0.05)


def test_a_steady_rate_is_the_same_in_every_row(tmp_path):
    def counter(code, pod, minutes, offset_ms=0):
        times_ms = range(minutes[0] * MINUTE_MS + offset_ms, minutes[1] * MINUTE_MS + 1, 15_000)
        return [(series("apiserver_request_total", code=code, pod=pod), ms, ms / 1000) for ms in times_ms]

    one = counter("200", "a", (0, 80))
    two = counter("201", "a", (0, 80)) + counter("201", "b", (0, 80), offset_ms=7000)
    replaced = counter("500", "a", (0, 45)) + counter("500", "b", (45, 80))
    with Store(tmp_path, StoreSettings(retention="0"), background=False) as store:
        store.append([batch_of(one + two + replaced)])
    query = RECIPES["A counter's rate over time"].replace("now()", f"to_timestamp({77 * 60})")
    rates = connect(tmp_path).sql(query).pl().select("code", "per_second").rows()
    assert rates == [("200", approx(1)), ("201", approx(2)), ("500", approx(1, abs=0.03))] * 7


def test_a_range_without_data_gives_no_rows_and_no_error(demo):
    client = Client(demo.server.url)
    for title, recipe in RECIPES.items():
        if "read_csv" not in recipe and "job_report" not in recipe:
            assert client.sql(recipe.replace("now()", "TIMESTAMPTZ '2020-01-01'")).is_empty(), title


def test_own_file(answers, truth):
    found = by(answers["Joining your own file"], "team", total=pl.col("cost"))
    assert found == approx(by(truth.drop_nulls("team"), "team", total=2.5 * pl.col("held")))


def test_no_alias_can_be_shadowed_by_a_label():
    """Labels are columns only in these tables, and `by` says which."""
    for recipe in (*RECIPES.values(), *console_examples("sql_examples.js").values()):
        assert "metric_table" not in recipe
        assert "promql(" not in recipe or re.search(r"promql\('\w+ by \(", recipe)


def test_the_consoles_examples_have_answers(demo):
    queries = list(console_examples("sql_examples.js").values())
    assert len(queries) == 5
    with connect(demo.directory) as connection:
        assert all(connection.sql(query).fetchall() for query in queries)


def run_python(source, demo):
    names = {}
    exec(
        source.replace("promlake-data", str(demo.directory)).replace(
            "http://127.0.0.1:9201", demo.server.url
        ),
        names,
    )
    return names


def test_stock_engines_agree_with_the_views(demo):
    query = "SELECT Hostname, max(value) FROM metric_table('DCGM_FI_DEV_GPU_TEMP') GROUP BY ALL ORDER BY ALL"
    expected = connect(demo.directory).execute(query).fetchall()
    assert len(expected) == 16
    assert [run_python(source, demo)["hottest"] for source in examples("cookbook.md", "python").values()] == [
        expected
    ] * 2


@pytest.mark.parametrize("offset_ms", [0, 4000])
def test_stock_engines_count_a_pairs_samples_once(tmp_path, monkeypatch, offset_ms):
    monkeypatch.setattr(claim, "LISTING_SECONDS", 0)
    bucket, start_ms = tmp_path / "bucket", (now_ms() // HOUR_MS - 3) * HOUR_MS
    labels = series("DCGM_FI_DEV_GPU_TEMP", Hostname="n")
    for name, first_ms in (("a", start_ms), ("b", start_ms + offset_ms)):
        points = [(labels, first_ms + 15_000 * i, float(i)) for i in range(5)]
        joined = BucketSettings(object_store=bucket.as_uri(), writer_id=name, writer_group="pair")
        with Store(tmp_path / name, lake=joined, background=False) as store:
            store.append([batch_of(points)])
            store.flush()
    assert len(list(bucket.glob("samples/*/*/*.parquet"))) >= 2
    for source in examples("cookbook.md", "python").values():
        names = run_python(source, SimpleNamespace(directory=bucket, server=SimpleNamespace(url="")))
        assert (len(names["readings"]), names["hottest"]) == (5, [("n", 4)])


def test_the_manuals_examples_run(demo):
    assert len(Client(demo.server.url).sql(examples("sql.md", "sql")["SQL"])) == 5
    assert run_python(examples("sql.md", "python")["Python"], demo)["frame"].columns == ["ts", "value"]
