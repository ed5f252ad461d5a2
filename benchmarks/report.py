"""Results as Markdown tables."""

import re
from collections.abc import Iterable, Iterator

from promlake.common.units import MIB

from .results import Figure, ScenarioResult, Target


def format_value(value: float, unit: str) -> str:
    """Three significant digits or more. Times are given in seconds, and sizes in bytes."""
    if unit == "bytes":
        value, unit = value / MIB, "MiB"
    elif unit == "s" and abs(value) < 1:
        value, unit = value * 1000, "ms"
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {unit}".strip()


def table_of(result: ScenarioResult) -> str:
    """The figures, each with any target that promlake missed, then the conditions and any notes."""
    figures = [figure for figure in result.figures.values() if result.values_of(figure)]
    cells: dict[str, dict[str, str]] = {}
    for figure in figures:
        for server, value in result.values_of(figure).items():
            row, column = figure.name, server
            if len(result.servers) == 1 and all(": " in other.name for other in figures):
                row, column = figure.name.split(": ", 1)
            text = format_value(value, figure.unit)
            for target in figure.targets if server == "promlake" else ():
                if result.meets(figure, target) is False:
                    text += f" (**missed**: {_describe(figure, target)})"
            cells.setdefault(row, {})[column] = text
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    lines = [f"| | {' | '.join(columns)} |", "|---|" + "---:|" * len(columns)]
    lines += [f"| {name} | {' | '.join(row.get(c, '-') for c in columns)} |" for name, row in cells.items()]
    return "\n".join([*lines, "", *(f"- {remark}." for remark in _remarks(result))])


def _remarks(result: ScenarioResult) -> Iterator[str]:
    for run in list(result.servers.values())[:1]:
        parameters = (f"{key}={value:.0f}" for key, value in run.parameters.items())
        yield ", ".join([f"`{result.scenario} --size {run.size}`", *parameters, run.date])
    for name in result.names:
        if notes := result.servers[name].notes:
            yield f"{name}: {'; '.join(notes)}"


def _describe(figure: Figure, target: Target) -> str:
    side = "at least" if figure.higher_is_better else "at most"
    if target.of is None:
        return f"{side} {format_value(target.limit, figure.unit)}" if target.limit else "none"
    return f"{side} {target.of}" if target.limit == 1 else f"{side} {target.limit:g} x {target.of}"


def with_tables(page: str, results: Iterable[ScenarioResult]) -> str:
    """`page`, with each scenario's table between `<!-- NAME -->` and `<!-- end -->`."""
    tables = {result.scenario: table_of(result) for result in results}

    def section(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{tables.get(found[1], 'Not measured.')}\n<!-- end -->"

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", section, page, flags=re.DOTALL)
