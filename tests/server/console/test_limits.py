from promlake.common.units import now_ms
from tests.support.remote_write import write
from tests.support.server import Server


def test_the_cardinality_page_names_the_metric_and_the_job_at_their_limits(open_page, tmp_path):
    from playwright.sync_api import expect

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
