"""The console, in real Chromium."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.remote_write import write
from tests.support.requirements import require_peer
from tests.support.server import Server

MARKUP = '<img src=x onerror="throw 1">'
ODD_METRIC = 'odd.name "x"|<b>'
TOKEN = {"Authorization": "Bearer made-up"}
ADMIN = {"http_credentials": {"username": "any", "password": "made-up"}}
RULES = """
groups:
  - name: checks
    interval: 1s
    rules:
      - {alert: Marked, expr: marked > 0, annotations: {summary: "{{ $labels.note }}"}}
      - {record: broken, expr: "by_rule + on () group_left by_rule"}
"""
CLIENTS = """
clients:
  - {name: ada, token: made-up, scopes: [read, write, sql, admin]}
  - {name: viewer, password: also-made-up, scopes: [read]}
"""


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with authentication, rules, and markup in its labels."""
    root = tmp_path_factory.mktemp("console")
    (root / "rules.yaml").write_text(RULES)
    (root / "auth.yaml").write_text(CLIENTS)
    flags = ("--rules", root / "rules.yaml", "--auth-file", root / "auth.yaml", "--max-lookup-series", "1")
    with Server(root / "data", *flags, headers=TOKEN) as server:
        points = [(int(time.time() + seconds) * 1000, 1) for seconds in range(-120, 500, 30)]
        label_sets = [{"__name__": "marked", "note": MARKUP}, {"__name__": ODD_METRIC}, {"__name__": "spare"}]
        label_sets += [{"__name__": "by_rule", "k": k} for k in "ab"]
        write(server.url, [(labels, points) for labels in label_sets], extra_headers=TOKEN)
        yield server


def link(page, **state):
    return f"#/{page}?{urlencode(state)}"


def end_of(demo):
    return datetime.fromtimestamp(demo.end_ms / 1000, UTC).strftime("%Y-%m-%d %H:%M")


def test_promql_is_completed_priced_drawn_and_shared(open_page, demo):
    page = open_page(demo.server, link("promql", end=end_of(demo)))
    box, options = page.get_by_label("PromQL query"), page.locator(".suggestions li")
    for typed, offered in [("gpu_tem", "DCGM_FI_DEV_GPU_TEMP"), ("{host", "Hostname"), ("0002", "gpu-0002")]:
        box.press_sequentially(typed)
        expect(options.locator("code")).to_have_text([offered])
        box.press("Tab")
    box.press_sequentially("}")
    expect(box).to_have_value('DCGM_FI_DEV_GPU_TEMP{Hostname="gpu-0002"}')
    expect(page.locator(".price")).to_contain_text("Reads about 8 series")
    expect(page.locator(".chart")).to_have_count(0)

    box.press("Enter")
    expect(page.locator(".chart path")).to_have_count(8)
    page.locator(".chart").hover()
    expect(page.locator(".tooltip")).to_contain_text('Hostname="gpu-0002"')
    page.locator(".swatch").first.click()
    expect(page.locator(".chart path")).to_have_count(1)

    page.get_by_role("button", name="Table").click()
    expect(page.locator("tbody tr")).to_have_count(8)
    expect(page.locator(".chart")).to_have_count(0)
    shared = open_page(demo.server, page.url[page.url.index("#") :])
    expect(shared.locator("tbody tr")).to_have_text(page.locator("tbody tr").all_text_contents())
    page.go_back()
    expect(page.locator(".chart path")).to_have_count(8)


def test_dragging_zooms_and_errors_appear_in_place(open_page, demo):
    page = open_page(demo.server, link("promql", query="sum(up)", end=end_of(demo)))
    chart = page.locator(".chart")
    expect(chart.locator("path")).to_have_count(1)
    chart.drag_to(chart, source_position={"x": 300, "y": 99}, target_position={"x": 600, "y": 99})
    expect(page).to_have_url(re.compile(r"range=1\dm"))

    page.get_by_label("End time").fill("soon")
    page.get_by_label("End time").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The end time should be like")
    page.goto(demo.server.url + link("promql", query="sum("))
    expect(page.get_by_role("alert")).to_contain_text("parse error")


def test_every_sql_example_runs_and_a_result_downloads(open_page, demo):
    page = open_page(demo.server, "#/sql")
    examples = page.locator(".columns a")
    expect(examples).to_have_count(5)
    for example in examples.all():
        example.click()
        expect(page.locator("tbody tr").first).to_be_visible()

    box = page.get_by_label("SQL query")
    box.fill("SELECT 9007199254740993 + range AS n FROM range(6000)")
    box.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("cut at 5,000 rows")
    expect(page.locator("td").first).to_have_text("9007199254740993")
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 6001
    box.fill("SELECT nope")
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("alert")).to_contain_text("nope")


def test_long_cells_leave_room_for_every_column(open_page, demo):
    demo.server.get("/api/v1/query", {"query": "up"}, headers={"X-Dashboard-Title": "Long" * 20})
    for place, last in [(link("sql", query="FROM samples LIMIT 5"), "series_id"), ("#/guard", "Last seen")]:
        page = open_page(demo.server, place)
        expect(page.locator("th", has_text=last).last).to_be_visible()
        assert page.locator(".scroll").last.evaluate("box => box.scrollWidth - box.clientWidth") == 0


def test_label_values_stay_text_on_every_page(open_page, guarded):
    guarded.get("/api/v1/series", {"match[]": "by_rule"}, headers={"X-Dashboard-Title": MARKUP})
    for place in [
        link("promql", query="marked"),
        link("promql", query="marked[5m]", view="table"),
        link("sql", query="FROM metric_table('marked')"),
        "#/cardinality",
        "#/guard",
        "#/rules",
    ]:
        page = open_page(guarded, place, **ADMIN)
        expect(page.locator("td", has_text="<img src=x onerror=").first).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)


def test_an_alerts_link_opens_its_query(open_page, guarded):
    page = open_page(guarded, "graph?" + urlencode({"g0.expr": "sum(by_rule) + 1", "g0.tab": 1}), **ADMIN)
    expect(page.locator("td").last).to_have_text("3")


def test_scopes_apply(open_page, guarded):
    assert guarded.get("/", headers={"Authorization": ""}).status_code == 401
    assert guarded.get("/console/..%2Fapi.py").status_code == 404
    viewer = {"username": "viewer", "password": "also-made-up"}
    page = open_page(guarded, link("sql", query="SELECT 1"), http_credentials=viewer)
    expect(page.get_by_role("alert")).to_contain_text("lacks the sql scope")


def test_the_drop_rule_names_the_unused_metrics_and_prometheus_takes_it(open_page, guarded, tmp_path):
    guarded.data("/api/v1/sql", {"query": "SELECT count(*) FROM samples"})
    page = open_page(guarded, "#/cardinality", **ADMIN)
    unused = page.locator(".card", has_text="Metrics that nobody has queried")
    expect(unused).to_contain_text("may have used every metric: SELECT count(*) FROM samples")
    expect(unused.get_by_role("checkbox")).to_have_count(0)
    unused.get_by_role("link", name="Count only the reads after it").click()
    expect(unused).to_contain_text("Watched for")
    expect(unused.get_by_role("checkbox", checked=True)).to_have_count(0)
    unused.get_by_label(ODD_METRIC).check()
    rule = yaml.safe_load(unused.locator(".snippet").text_content())
    pattern = rule["write_relabel_configs"][0]["regex"]
    names = [ODD_METRIC, ODD_METRIC.replace(".", "_"), "spare", "marked", "by_rule"]
    assert [name for name in names if re.fullmatch(pattern, name)] == [ODD_METRIC]
    (tmp_path / "prometheus.yml").write_text(yaml.dump({"remote_write": [{"url": guarded.url, **rule}]}))
    subprocess.run([require_peer("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True)


def test_the_guard_page_names_dashboards_and_cancels_a_query(open_page, guarded):
    headers = {"X-Dashboard-Title": "Fleet health", "X-Dashboard-Uid": "fleet", "X-Grafana-User": "grace"}
    assert guarded.get("/api/v1/series", {"match[]": "by_rule"}, headers=headers).status_code == 422
    page = open_page(guarded, "#/guard", **ADMIN)
    refused = page.locator(".card", has_text="Most refused").locator("tr", has_text="Fleet health")
    expect(refused).to_contain_text(re.compile("ada · grace.*max_lookup_series"))
    page.get_by_role("button", name="By dashboard").click()
    expect(page.locator("tr", has_text="Fleet health").locator("td").last).to_have_text("1")
    with ThreadPoolExecutor() as pool:
        endless = "SELECT count(*) FROM range(1e15::BIGINT) WHERE hash(range) = 1"
        reply = pool.submit(guarded.post, "/api/v1/sql", {"query": endless})
        page.locator("tr", has_text="hash(range)").get_by_role("button", name="Cancel").click()
        assert "cancelled by an admin" in reply.result().json()["error"]


def test_the_rules_page_shows_alerts_and_failures(open_page, guarded):
    page = open_page(guarded, "#/rules", **ADMIN)
    expect(page.locator("tr", has_text="Marked")).to_contain_text("firing")
    expect(page.get_by_role("alert")).to_contain_text("duplicate series")
    page.get_by_label("Filter").fill("broken")
    expect(page.locator("summary code")).to_have_text(["broken"])
    page.locator("details a").click()
    expect(page.get_by_label("PromQL query")).to_have_value(re.compile("^by_rule"))
