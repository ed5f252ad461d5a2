"""The pages on GPUs, jobs, teams and growth, in real Chromium, for a client that may only read."""

import csv
import re
from collections import Counter

import pytest
import yaml
from playwright.sync_api import expect

from promlake.common.units import HOUR_MS, MINUTE_MS, now_ms
from promlake.model.fleet.definition import NVLINK_ERRORS
from promlake.rules.files import FLEET_FOLDER
from promlake.server.demo.fleet import PERIOD_MS, Fleet
from tests.server.console.pages import MARKUP, cut_off, link, minute_of
from tests.support.demo import NODES
from tests.support.remote_write import write
from tests.support.server import Server
from tests.support.waiting import wait_for

ADMIN = {"Authorization": "Bearer made-up"}
CLIENTS = """
clients:
  - {name: admin, token: made-up, scopes: [read, write, admin]}
  - {name: viewer, password: made-up-too, scopes: [read]}
  - {name: team, password: made-up-too, scopes: [read], selector: '{namespace="own"}'}
"""
FORMULA = "=1+1"


def small_fleet(end_ms):
    """Three nodes of two GPUs. One GPU falls silent, one is replaced, one is freed, and one comes later."""

    def gpu(node, index, value, minutes=(-60, 5), team="own", pod="train", uuid=""):
        labels = {"__name__": "DCGM_FI_DEV_GPU_UTIL", "Hostname": node, "gpu": str(index), "job": "small"}
        labels |= {"UUID": f"{node}-{index}{uuid}", "zone": "east" if node < "C" else "west"}
        labels |= {"namespace": team, "pod": pod} if pod else {}
        return labels, [(end_ms + minute * MINUTE_MS, value) for minute in range(*minutes)]

    def racked(node, rack):
        return {"__name__": "kube_node_labels", "node": node, "label_rack": rack}, [(end_ms, 1)]

    return [
        *(gpu("A", 0, 0), gpu("A", 1, 90, (-60, -19))),
        *(gpu("B", 0, 90, (-60, -30)), gpu("B", 0, 90, (-30, 5), uuid="new")),
        *(gpu("B", 1, 90, (-60, -30), pod="over"), gpu("B", 1, 0, (-30, 5), pod="")),
        *(gpu("C", 0, 50, team=FORMULA, pod=MARKUP), gpu("C", 1, 50, (2, 5))),
        *(racked("a", "r1"), racked("b", "r2"), racked("c", "r2")),
    ]


class Site:
    """The demo's fleet, and a small one half a day before it."""

    def __init__(self, demo, server):
        self.server, self.demo = server, demo
        self.small_ms = (demo.start_ms - 12 * HOUR_MS) // HOUR_MS * HOUR_MS + 40 * MINUTE_MS
        self.end, self.small_end = minute_of(demo.end_ms), minute_of(self.small_ms)
        self.truth = Fleet(NODES, demo.start_ms, incidents_ms=demo.end_ms, metrics="up").truth


@pytest.fixture(scope="module")
def site(demo_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet-pages")
    (group,) = yaml.safe_load((FLEET_FOLDER / "gpu-slowdowns.yaml").read_text())["groups"]
    offset = f"{now_ms() - demo_data.end_ms + 2 * MINUTE_MS}ms"
    group |= {"rules": group["rules"][:1], "interval": "2s", "query_offset": offset}
    (root / "rules.yaml").write_text(yaml.dump({"groups": [group]}))
    (root / "auth.yaml").write_text(CLIENTS)
    flags = ("--rules", root / "rules.yaml", "--auth-file", root / "auth.yaml")
    with Server(demo_data.copy_to(root / "data"), *flags, headers=ADMIN) as server:
        site = Site(demo_data, server)
        write(server.url, small_fleet(site.small_ms), extra_headers=ADMIN)
        yield site


@pytest.fixture
def visit(open_page, site):
    def visit(name, client="viewer", **state):
        credentials = {"username": client, "password": "made-up-too"}
        return open_page(site.server, link(name, **state), http_credentials=credentials)

    return visit


def colour_of_chosen_cell(page):
    return page.evaluate(
        """() => {
            const { offsetLeft: x, offsetTop: y } = document.querySelector(".ring");
            const copy = new OffscreenCanvas(1, 1).getContext("2d");
            copy.drawImage(document.querySelector("canvas"), -x - 1, -y - 1);
            return [...copy.getImageData(0, 0, 1, 1).data];
        }"""
    )


def test_an_alert_leads_to_its_gpu_and_the_cause_in_one_click(visit):
    page = visit("rules")
    page.locator("tr", has_text="GpuStraggler").get_by_role("link", name="Job").click()
    expect(page.get_by_role("status")).to_contain_text(re.compile("gpu-0002 GPU 6 .* cause: overheating"))
    first = page.locator("tbody tr").first
    expect(first.locator(".chosen")).to_have_text("gpu-0002 GPU 6")
    expect(page.locator("tbody tr")).to_have_count(32)
    first.get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("gpu-0002")


def test_a_jobs_heat_map_shows_when_the_straggler_began(site):
    (job,) = {one.job for gpu in site.truth(site.demo.end_ms) for one in gpu.holders if "llm" in one.job}
    span = {"start": site.demo.start_ms / 1000 - 600, "end": site.demo.end_ms / 1000}
    data = site.server.data("/api/v1/console/job", {"team": "foundation", "job": job, "limit": 2} | span)
    assert (data["gpuCount"], data["start"], data["step"]) == (32, span["start"], 300)
    for row, one in zip(data["percent"], data["report"], strict=True):
        gpus = map(site.truth, range(site.demo.start_ms, site.demo.end_ms, PERIOD_MS))
        true = [
            gpu.percent
            for some in gpus
            for gpu in some
            if (gpu.node, str(gpu.index)) == (one["node"], one["gpu"])
        ]
        assert row == [None, None, *(pytest.approx(percent, abs=8) for percent in true)]


def test_a_cell_leads_to_its_node_and_its_job_and_a_link_restores_it(visit, site):
    page = visit("fleet", end=site.end)
    expect(page.locator(".counts")).to_contain_text("128 GPUs")
    expect(page.locator("tr", has_text="gpu-0004 GPU 3")).to_contain_text("fatal XID 79")
    page.get_by_label("Search").fill("LLM-pre")
    expect(page.locator(".counts")).to_contain_text("32 of 128 GPUs")
    page.get_by_label("Group by").select_option("job")
    page.get_by_role("button", name="Temperature").click()
    page.locator("canvas").click(position={"x": 30, "y": 30})
    expect(page.locator(".selected h2")).to_have_text("gpu-0000 GPU 1")
    cool = colour_of_chosen_cell(page)
    for key in ["ArrowDown"] * 2 + ["ArrowRight"] * 5:
        page.keyboard.press(key)
    expect(page.locator(".selected")).to_contain_text(re.compile("gpu-0002 GPU 6.*80 °C or more"))
    hot = colour_of_chosen_cell(page)
    assert sum(hot) < sum(cool)

    page.reload()
    expect(page.locator(".counts")).to_contain_text("32 of 128 GPUs")
    assert colour_of_chosen_cell(page) == hot
    page.get_by_role("link", name="llm-pretrain").click()
    expect(page.get_by_role("status")).to_contain_text("overheating")
    page.set_viewport_size({"width": 390, "height": 800})
    assert cut_off(page) == []
    page.go_back()
    expect(page.locator(".selected h2")).to_be_visible()
    assert cut_off(page) == []
    page.get_by_role("link", name="Charts of gpu-0002").click()
    expect(page.locator(".card", has_text="Temperature").locator("path")).to_have_count(8)
    assert cut_off(page) == []


def test_missing_idle_and_free_gpus_differ_and_names_stay_text(visit, site):
    page = visit("fleet", end=site.small_end, by="label:label_rack")
    expect(page.locator(".counts")).to_contain_text(
        re.compile("^5 GPUs.*2 working, 1 idle, 1 free, 1 missing$")
    )
    expect(page.locator("option")).to_have_text(["By team", "By job", "By label_rack", "By zone"])
    last_seen = minute_of(site.small_ms - 20 * MINUTE_MS)[-5:]
    expect(page.locator("tbody tr")).to_have_text([f"a GPU 1missing since {last_seen}"])
    colours = []
    for state in ("idle", "missing", "working", "free", "working"):
        page.locator("canvas").press("ArrowRight")
        expect(page.locator("dd").first).to_have_text(state)
        colours.append(tuple(colour_of_chosen_cell(page)))
    assert len(set(colours)) == 5
    expect(page.locator("dd").last).to_have_text(MARKUP)
    page.emulate_media(color_scheme="dark")
    page.locator(".selected").get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.get_by_role("status")).to_contain_text("No straggler among its 1 GPU ")


def test_in_a_view_a_gpu_that_was_freed_is_not_missing(visit, site):
    page = visit("fleet", "team", end=site.small_end)
    expect(page.locator(".counts")).to_contain_text(re.compile("^3 GPUs.*1 working, 1 idle, 1 missing$"))
    page.get_by_role("link", name="Cardinality").click()
    expect(page.get_by_text("What grew")).to_be_visible()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_teams_have_the_true_hours_and_the_download_has_every_job(visit, site):
    held, idle = Counter(), Counter()
    for time_ms in range(site.demo.start_ms, site.demo.end_ms, PERIOD_MS):
        for gpu in site.truth(time_ms):
            for holder in gpu.holders:
                held[holder.team] += PERIOD_MS / HOUR_MS / gpu.shares
                idle[holder.team] += PERIOD_MS / HOUR_MS / gpu.shares * holder.is_idle
    page = visit("teams", end=site.end, **{"from": minute_of(site.demo.start_ms)})
    teams, jobs = (page.locator("tbody").nth(n).locator("tr") for n in range(2))
    expect(teams).to_have_count(len(held))
    for team, shown_held, _, shown_idle, *_ in (row.locator("td").all_inner_texts() for row in teams.all()):
        assert [float(shown_held), float(shown_idle)] == pytest.approx([held[team], idle[team]], abs=0.06)
    expect(jobs.first).to_contain_text("notebook")
    expect(jobs.filter(has_text="placeholder")).to_have_count(0)
    page.set_viewport_size({"width": 390, "height": 800})
    assert cut_off(page) == []

    page.get_by_label("Range").select_option("1d")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    saved = Counter()
    for row in csv.DictReader(download.value.path().read_text().splitlines()):
        saved[row["team"]] += float(row["held_hours"])
    assert saved.pop(f"'{FORMULA}") == pytest.approx(65 / 60) and saved.pop("own")
    assert saved == pytest.approx(held, rel=0.001)


@pytest.mark.parametrize(
    "state", [{"name": "node", "node": "a"}, {"name": "job", "team": "own", "job": "train"}]
)
def test_the_way_to_the_map_keeps_a_time_that_was_changed(visit, site, state):
    page = visit(**state)
    page.get_by_label("End time").fill(site.small_end)
    page.get_by_label("End time").press("Enter")
    page.get_by_role("link", name="On the map").click()
    expect(page.locator(".counts")).to_contain_text(f"5 GPUs at {site.small_end}")


def test_where_only_rollups_are_left_the_pages_show_whole_hours(open_page, tmp_path):
    hour_ms = (now_ms() // HOUR_MS - 72) * HOUR_MS
    end_ms = hour_ms + 40 * MINUTE_MS
    fleet = small_fleet(end_ms)
    labels, samples = fleet[0]
    errors = labels | {"__name__": NVLINK_ERRORS[0]}, [(time_ms, n) for n, (time_ms, _) in enumerate(samples)]
    with Server(tmp_path, "--rollup-retention", "30d") as server:
        write(server.url, [*fleet, errors])
        server.flush()
    with Server(tmp_path, "--retention", "1d", "--external-url", "http://127.0.0.1/lake") as server:
        wait_for(lambda: not list(tmp_path.glob("samples/*/*/*.parquet")))
        page = open_page(server, "lake/" + link("fleet", end=minute_of(end_ms)))
        # The GPU that comes later in that hour is not missing.
        expect(page.locator(".counts")).to_have_text(f"5 GPUs at {minute_of(hour_ms)}:00: 4 working, 1 idle")
        expect(page.get_by_role("status")).to_contain_text("the start of its hour")
        page.locator("tr", has_text="NVLink errors").get_by_role("button", name="a GPU 0").click()
        page.get_by_role("link", name="Charts of a").click()
        expect(page.get_by_role("status")).to_contain_text("on whole hours")
        expect(page.locator(".card", has_text="Utilisation")).to_contain_text('{gpu="1"}')
        page.get_by_role("link", name="NVLink errors").click()
        expect(page.locator("tbody tr")).to_contain_text('{gpu="0"}')


def test_without_gpus_the_pages_say_what_to_send(visit):
    page = visit("fleet", end="2020-01-01")
    expect(page.get_by_text("Send dcgm-exporter's metrics")).to_be_visible()
    expect(page.locator("canvas")).to_be_hidden()
    expect(visit("teams", end="2020-01-01").get_by_text("Send dcgm-exporter's metrics")).to_be_visible()


def test_what_grew_by_job_metric_and_label_and_what_takes_the_disk(visit, site):
    page = visit("cardinality", end=site.small_end, range="1h")
    grew = page.locator(".card", has_text="What grew")
    expect(grew.locator("tr", has_text="small")).to_have_text("small58+3")
    expect(grew.locator("tr", has_text="kube_node_labels")).to_have_text("kube_node_labels03+3")
    grew.get_by_role("link", name="small").click()
    expect(page.get_by_label("Selector")).to_have_value('{job="small"}')
    rows = ["small58+3", "DCGM_FI_DEV_GPU_UTIL58+3", "UUID57+2"]
    expect(grew.locator("tbody tr")).to_have_text(rows)
    expect(page.locator(".figures strong").first).to_have_text("8")
    page.get_by_role("button", name="Measure").click()
    expect(page.locator(".card", has_text="Disk by metric").locator("tbody tr")).to_have_count(10)
    page.get_by_label("Selector").fill("{job=")
    page.get_by_label("Selector").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text('invalid parameter "match[]"')


@pytest.mark.parametrize(
    ("route", "form", "status"),
    [
        *(("fleet", {"time": time}, 200) for time in (0, -1e9, 9e15)),
        ("fleet", {"time": "soon"}, 400),
        ("node", {"node": '"\\E)(😀', "cluster": "["}, 200),
        ("job", {"team": "own", "job": "train", "start": 0, "end": 2e11}, 200),
        ("job", {"team": "own", "job": "nobody's", "start": 0, "end": 1}, 400),
        ("job", {"team": "own", "start": 0, "end": 1}, 400),
        ("teams", {"start": 2, "end": 1}, 400),
        ("teams", {"start": 0, "end": 9e15}, 400),
        ("growth", {"start": 0, "end": 1}, 200),
    ],
)
def test_odd_parameters_are_answered_or_refused(site, route, form, status):
    reply = site.server.post(f"/api/v1/console/{route}", form)
    assert reply.status_code == status, reply.text
