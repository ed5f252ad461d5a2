"""The console, in real Chromium."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
import yaml
from playwright.sync_api import expect

from promlake.common.units import now_ms
from tests.server.console.pages import MARKUP, cut_off, link, minute_of
from tests.support.remote_write import write
from tests.support.requirements import require_peer
from tests.support.server import Server

ODD_METRIC = 'odd.name "x"|<b>'
TOKEN = {"Authorization": "Bearer made-up"}
ADMIN = {"http_credentials": {"username": "any", "password": "made-up"}}
RULES = """
groups:
  - name: checks
    interval: 1s
    rules:
      - {alert: Marked, expr: marked > 0, labels: {severity: critical},
         annotations: {summary: "{{ $labels.note }}"}}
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


def end_of(demo):
    return minute_of(demo.end_ms)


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


def test_the_cardinality_page_names_the_metric_and_the_job_at_their_limits(open_page, tmp_path):
    limits = ("--max-active-series-per-metric", "3", "--max-active-series-per-job", "4")
    with Server(tmp_path, *limits) as server:
        label_sets = [{"__name__": "crowded", "job": f"j{i}"} for i in range(5)]
        label_sets += [{"__name__": f"m{i}", "job": "<b>busy"} for i in range(5)]
        write(server.url, [(labels, [(now_ms(), 1)]) for labels in label_sets], check=False)
        page = open_page(server, "#/cardinality")
        expect(
            page.get_by_text('__name__="crowded" has reached max_active_series_per_metric')
        ).to_be_visible()
        for whose, kind in [('__name__="crowded"', "metric"), ('job="<b>busy"', "job")]:
            expect(page.get_by_text(f"{whose} has reached max_active_series_per_{kind}")).to_be_visible()
        refused = page.locator(".card", has_text="Refused since").locator("tbody tr")
        expect(refused).to_have_text(["max_active_series_per_metric2", "max_active_series_per_job1"])


def test_run_after_typing_a_time_draws_the_chart_and_a_day_must_exist(open_page, demo):
    page = open_page(demo.server, link("promql", query="sum(up)"))
    for label, text in [("End time", end_of(demo)), ("Step", "1m")]:
        page.get_by_label(label).fill(text)
        page.get_by_role("button", name="Run").click()
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()
        expect(page.locator(".chart path")).to_have_count(1)
    page.get_by_label("End time").fill("2026-02-31")
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("alert")).to_contain_text("a day that exists")
    expect(page.get_by_label("End time")).to_have_attribute("aria-invalid", "true")


def test_a_slow_answer_shows_as_loading_and_can_be_stopped(open_page, demo):
    page = open_page(demo.server, "#/sql")
    page.route("**/api/v1/sql", lambda route: None)
    page.get_by_label("SQL query").fill("SELECT 1")
    page.get_by_role("button", name="Run").click()
    shown = page.locator("[aria-busy=true]").evaluate("node => getComputedStyle(node, '::before').content")
    assert shown == '"Loading…"'
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()


def test_an_edit_that_was_not_run_is_copied_and_kept(open_page, demo):
    permissions = ["clipboard-read", "clipboard-write"]
    page = open_page(demo.server, link("promql", query="vector(1)"), permissions=permissions)
    box = page.get_by_label("PromQL query")
    box.fill("vector(2)")
    page.get_by_role("button", name="Copy link").click()
    assert "query=vector%282%29" in page.evaluate("navigator.clipboard.readText()")
    box.fill("vector(3)")
    page.get_by_role("link", name="SQL", exact=True).click()

    example, statement = page.get_by_role("link", name="Energy by job"), page.get_by_label("SQL query")
    page.route("**/api/v1/sql", lambda route: route.abort())
    for _ in range(2):
        example.click()
        expect(statement).to_have_value(re.compile("^SELECT team, job"))
        statement.fill("broken")
    page.get_by_role("link", name="PromQL", exact=True).click()
    expect(box).to_have_value("vector(3)")


def test_errors_are_marked_and_come_with_advice(open_page, demo):
    page = open_page(demo.server, "#/promql")
    for query, marks, advice in [
        ('sum(up{job="é€"})\n+ up{a="ü"} $ 1', ["$"], "Check the marked place"),
        ("rate(up)", ["up"], "as in rate(x[5m])"),
        ("1 + avgg(up)", ["avgg"], "Did you mean avg?"),
        ("up[5m]", [], "or choose Table"),
    ]:
        page.get_by_label("PromQL query").fill(query)
        page.get_by_label("PromQL query").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(advice)
        expect(page.locator("mark")).to_have_text(marks)


def test_a_chart_is_read_and_zoomed_by_keyboard_and_by_touch(open_page, demo):
    query = 'label_replace(vector(1), "k", "low", "", "") or vector(time() - time() + 2)'
    page = open_page(demo.server, link("promql", query=query, end="2026-01-01", step="1m"), has_touch=True)
    chart, tooltip = page.locator(".chart"), page.locator(".tooltip")
    expect(chart.locator("path")).to_have_count(2)
    chart.press("ArrowLeft")
    expect(tooltip).to_contain_text("2 at 2025-12-31 23:59:00")
    chart.press("ArrowDown")
    expect(tooltip).to_contain_text("1 at 2025-12-31 23:59:00")
    chart.press("+")
    expect(page).to_have_url(re.compile("range=30m"))
    expect(tooltip).to_be_hidden()
    expect(chart).to_be_focused()
    chart.tap(position={"x": 300, "y": 290})
    expect(tooltip).to_contain_text('k="low"')

    touch, box = page.context.new_cdp_session(page), chart.bounding_box()
    for kind, x in [("touchStart", 200), ("touchMove", 300), ("touchMove", 500), ("touchEnd", None)]:
        points = [{"x": box["x"] + x, "y": box["y"] + 99}] if x else []
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(page).to_have_url(re.compile("range=[78]m"))


def test_a_chart_marks_an_ended_series_and_names_its_limit(open_page, demo):
    page = open_page(demo.server, link("promql", end=end_of(demo)))
    page.get_by_role("link", name="topk(5").click()
    page.get_by_label("End time").fill(end_of(demo))
    page.get_by_label("End time").press("Enter")
    expect(page.locator(".chart path")).to_have_count(5)
    expect(page.locator("td", has_text="ended")).to_have_count(0)

    ends = f"vector(time()) < {demo.end_ms // 1000 - 599}"
    page.goto(f"{demo.server.url}/{link('promql', query=ends, end=end_of(demo))}")
    expect(page.locator("td").last).to_contain_text(f"ended {minute_of(demo.end_ms - 600_000)[5:]}")
    many = link("promql", query="node_cpu_seconds_total or kube_node_status_condition or up", range="5m")
    page.goto(f"{demo.server.url}/{many}&end={end_of(demo)}&step=5m")
    expect(page.get_by_role("status")).to_contain_text("only the first 300 series")


def test_a_sort_outlasts_a_run(open_page, demo):
    query = " or ".join(f'label_replace(vector({n}), "k", "{n}", "", "")' for n in (1, 3, 2))
    page = open_page(demo.server, link("promql", query=query, view="table"))
    page.get_by_role("button", name="Value").click()
    page.locator("table").evaluate("table => table.id = 'earlier'")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#earlier")).to_have_count(0)
    expect(page.locator("td.number")).to_have_text(["3", "2", "1"])


def test_an_alert_is_found_as_it_is_shown_leads_on_and_is_refreshed(open_page, guarded):
    page = open_page(guarded, "#/promql", **ADMIN)
    page.clock.install()
    page.get_by_role("link", name="Rules").click()
    alert = page.locator("tr", has_text="Marked")
    expect(alert).to_be_visible()
    for text, count in [('severity="warning"', 0), ('severity="critical"', 1)]:
        page.get_by_label("Filter").fill(text)
        expect(alert).to_have_count(count)
    alert.get_by_role("link", name="Rule").click()
    expect(page.locator("details[open] .snippet")).to_have_text("marked > 0")

    page.locator("summary").click()
    alert.get_by_role("link", name="Chart").focus()
    alert.evaluate("row => row.id = 'earlier'")
    page.clock.fast_forward(10_000)
    expect(page.locator("#earlier")).to_have_count(0)
    expect(page.locator("details[open]")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.get_by_label("PromQL query")).to_have_value("marked > 0")


def test_looking_at_a_metric_is_no_use_of_it(open_page, guarded):
    write(
        guarded.url, [({"__name__": "browsed", "k": k}, [(now_ms(), 1)]) for k in "xyz"], extra_headers=TOKEN
    )
    start = time.time()
    page = open_page(guarded, "#/cardinality", **ADMIN)
    page.get_by_role("link", name="browsed").first.click()
    expect(page.locator(".figures strong").first).to_have_text("3")
    page.get_by_role("link", name="PromQL").click()
    page.get_by_label("PromQL query").press_sequentially('browsed{k="')
    expect(page.locator(".suggestions code")).to_have_text(["x", "y", "z"])
    unused = guarded.data("/api/v1/status/usage", {"start": start})["unused"]
    assert "browsed" in [each["metric"] for each in unused]


def test_dashboards_with_one_title_stay_apart_and_the_focus_stays(open_page, guarded):
    for uid in ("one", "two"):
        headers = {"X-Dashboard-Title": "Twin", "X-Dashboard-Uid": uid}
        guarded.get("/api/v1/series", {"match[]": "by_rule"}, headers=headers)
    page = open_page(guarded, "#/guard", **ADMIN)
    page.get_by_role("button", name="By dashboard").press("Enter")
    expect(page.locator("td", has_text="Twin")).to_have_count(2)
    expect(page.get_by_role("button", name="By dashboard")).to_be_focused()


def test_nothing_is_cut_off_on_a_phone(open_page, guarded):
    guarded.get("/api/v1/series", {"match[]": "by_rule"})
    page = open_page(guarded, "#/promql", **ADMIN)
    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_label("PromQL query").press_sequentially("1 + 2 + 3 + 4 + histogram_")
    expect(page.locator(".suggestions")).to_be_visible()
    assert cut_off(page) == []
    for tab, text in [("Rules", "Marked"), ("Guard", "max_lookup_series"), ("Cardinality", "by_rule")]:
        page.get_by_role("link", name=tab).click()
        expect(page.locator("td", has_text=text).first).to_be_visible()
        assert cut_off(page) == []
