import itertools
import re
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import CHECKOUT, PUBLISHED, SCENARIOS, results_in
from benchmarks.answers import answer_of, share_that_agrees
from benchmarks.chart import chart_of
from benchmarks.report import table_of, with_tables
from benchmarks.results import BETTER_PEER, SERVERS, ScenarioResult, ServerResult, figure
from benchmarks.storm import wide_selectors
from promlake.query.promql.parser import parse_selector


def result_with(row, *values):
    servers = {
        name: ServerResult(values={row.name: value}) for name, value in zip(SERVERS, values, strict=False)
    }
    return ScenarioResult(scenario="ingest", figures={row.name: row}, servers=servers)


@pytest.mark.parametrize(
    ("row", "values", "verdict"),
    [
        (figure("x", "s", (0.5, "Prometheus")), (1, 2, 0.1), True),
        (figure("x", "s", (0.5, "Prometheus")), (1.1, 2, 9), False),
        (figure("x", "s", (1, BETTER_PEER)), (2, 3, 1), False),
        (figure("x", "", (1, BETTER_PEER), higher=True), (2, 3, 1), False),
        (figure("x", "", (2, "VictoriaMetrics"), higher=True), (2, 9, 1), True),
        (figure("x", "s", (1, BETTER_PEER)), (1, 3), None),
        (figure("x", "", 0), (1,), False),
    ],
)
def test_verdicts(row, values, verdict):
    result = result_with(row, *values)
    assert result.meets(row, row.targets[0]) is verdict
    assert ("**missed**" in table_of(result)) == (verdict is False)


def test_one_server_at_several_sizes_gets_a_row_for_each():
    values = {"small: time": 1, "small: rows": 2, "large: time": 3}
    figures = {name: figure(name) for name in values}
    result = ScenarioResult(scenario="x", figures=figures, servers={"promlake": ServerResult(values=values)})
    header, _, *rows = table_of(result).splitlines()[:4]
    assert [header, *rows] == ["| | time | rows |", "| small | 1 | 2 |", "| large | 3 | - |"]


def test_the_storm_never_repeats_a_selector():
    selectors = [text for client in range(5) for text in itertools.islice(wide_selectors(client), 200)]
    assert len({parse_selector(text) for text in selectors}) == 1000


def test_the_chart_is_well_formed_and_to_scale():
    chart = ElementTree.fromstring(chart_of([result_with(figure("a < b", "s", (1, "Prometheus")), 1, 4, 2)]))
    widths = [float(bar.get("width")) for bar in chart.findall("{*}rect")[-3:]]
    assert [width / widths[0] for width in widths] == [1, 4, 2]


def test_answers_differ_by_a_value_a_point_or_a_series():
    def answer(*series):
        return answer_of(
            {"result": [{"metric": {"n": name}, "values": values} for name, values in series]}, 0
        )

    points = [[1, "1"], [2, "NaN"]]
    expected = answer(("a", points))
    assert share_that_agrees(answer(("a", points)), expected, 1e-9) == 1
    assert share_that_agrees(answer(("a", [[1, "1.001"], [2, "NaN"]])), expected, 1e-9) == 0.5
    assert share_that_agrees(answer(("a", points[:1])), expected, 1e-9) == 0.5
    assert share_that_agrees(answer(("a", points), ("b", points)), expected, 1e-9) == 0.5


def test_the_manual_shows_every_scenario_and_only_published_figures():
    page = (CHECKOUT / "docs" / "benchmarks.md").read_text()
    assert set(re.findall(r"<!-- ([\w-]+) -->", page)) == {*SCENARIOS, "end"}
    assert with_tables(page, results_in(PUBLISHED)) == page
