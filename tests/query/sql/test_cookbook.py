"""Every example in the docs, against the demo's fleet, whose incidents are known."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from promlake.common.units import HOUR_MS, MINUTE_MS, now_ms
from promlake.query import Client, connect
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.bucket.writer import claim
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.helpers import batch_of, series
from tests.support.console_examples import console_examples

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
    owners = tmp_path_factory.mktemp("cookbook") / "owners.csv"
    owners.write_text(examples("cookbook.md", "csv")["Joining your own file"])
    connection, client = connect(demo.directory), Client(demo.server.url)
    connection.execute("SET file_search_path = ?", [str(owners.parent)])
    frames = {}
    for title, recipe in RECIPES.items():
        query = recipe.replace("now()", f"to_timestamp({demo.end_ms // 1000})")
        frames[title] = connection.sql(query).pl() if "read_csv" in query else client.sql(query)
    return frames


def promql(demo, query):
    return float(demo.server.query(query, demo.end_ms / 1000)["result"][0]["value"][1])


def test_every_recipe_has_an_answer(answers):
    assert len(answers) == 7
    assert all(len(frame) for frame in answers.values())


def test_idle_and_wasted_hours(answers):
    teams = {team: hours for team, *hours in answers["Idle GPU-hours by team"].rows()}
    assert teams["research"] == [pytest.approx(16, abs=0.1)] * 2
    assert teams["foundation"][0] == pytest.approx(64, abs=0.3)
    assert teams["foundation"][1] < 5
    assert teams["capacity"] == [pytest.approx(16, abs=0.1), 0]  # Placeholders, as on the Teams dashboard.
    worst = answers["Jobs that wasted the most GPU-hours"].head(2)
    assert set(worst["team"]) == {"research", "capacity"}
    assert worst["wasted_gpu_hours"].to_list() == [pytest.approx(16, abs=0.1)] * 2


def test_energy_agrees_with_promql(answers, demo):
    job, kwh = answers["Energy by job"].row(0)
    assert job.startswith("llm-pretrain")
    expected = promql(
        demo, 'sum(increase(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{exported_namespace="foundation"}[2h]))'
    )
    assert kwh == pytest.approx(expected / 3.6e9, rel=0.01)


def test_the_faulty_gpus_are_found(answers):
    assert answers["Nodes with repeated XID errors"].select("host", "codes").rows() == [
        ("gpu-0006", [13, 31, 43])
    ]
    assert answers["Stragglers"].select("host", "gpu").rows() == [("gpu-0002", "6")]


def run_recipe(directory, title, points, now_seconds):
    with Store(directory, StoreSettings(retention="0"), background=False) as store:
        store.append([batch_of(points)])
    return connect(directory).sql(RECIPES[title].replace("now()", f"to_timestamp({now_seconds})")).pl()


def gpu(number, pod, busy_at, minutes):
    labels = series("DCGM_FI_DEV_GPU_UTIL", Hostname="n", gpu=number, namespace="t", pod=pod, job="dcgm")
    return [(labels, minute * MINUTE_MS, float(busy_at(minute))) for minute in range(minutes + 1)]


def test_idle_is_no_use_at_all_outside_placeholder_pods(tmp_path):
    points = (
        gpu(0, "idle", lambda _: 0, 60) + gpu(1, "slow", lambda _: 3, 60) + gpu(2, "warm", lambda _: 0, 60)
    )
    points += [(series("kube_pod_info", namespace="t", pod="warm", priority_class="gpu-placeholder"), 0, 1.0)]
    assert run_recipe(tmp_path, "Idle GPU-hours by team", points, 3601).rows() == [("t", 3, 1)]


def test_a_short_straggle_in_a_long_range_is_found_with_its_time(tmp_path):
    points = gpu(0, "llm-worker-0", lambda minute: 44 if 200 <= minute < 250 else 95, 719)
    for number in (1, 2, 3):
        points += gpu(number, f"llm-worker-{number}", lambda _: 95, 719)
    (found,) = run_recipe(tmp_path, "Stragglers", points, 12 * 3600).rows(named=True)
    assert (found["training_job"], found["gpu"], found["minutes"], found["percent"]) == ("llm", "0", 50, 44)
    assert found["since"].timestamp() == 200 * 60


def test_no_recipe_names_a_column_as_a_common_label_is_named():
    assert not re.findall(r"\bAS (?:job|instance|namespace|pod|container|node)\b", "".join(RECIPES.values()))


def test_a_steady_rate_is_the_same_in_every_bucket(tmp_path):
    def counter(code, pod, minutes, offset_ms=0):
        times_ms = range(minutes[0] * MINUTE_MS + offset_ms, minutes[1] * MINUTE_MS + 1, 15_000)
        return [(series("apiserver_request_total", code=code, pod=pod), ms, ms / 1000) for ms in times_ms]

    one = counter("200", "a", (2, 42))
    two = counter("201", "a", (2, 42)) + counter("201", "b", (2, 42), offset_ms=7000)
    replaced = counter("500", "a", (2, 25)) + counter("500", "b", (25, 42))
    frame = run_recipe(tmp_path, "A counter's rate over time", one + two + replaced, 3600)
    rates = frame.select("code", "per_second").rows()
    assert rates == [("200", 1), ("201", 2), ("500", pytest.approx(1, abs=0.03))] * 5


def test_the_consoles_examples_have_answers(demo):
    queries = list(console_examples("sql_examples.js").values())
    assert len(queries) == 5
    with connect(demo.directory) as connection:
        assert all(connection.sql(query).fetchall() for query in queries)


def test_own_file(answers):
    (ada, busy_watts), (grace, idle_watts) = answers["Joining your own file"].rows()
    assert (ada, grace) == ("ada", "grace")
    assert busy_watts > 2 * idle_watts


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
