"""Prometheus's PromQL test scripts, from $PROMQLTEST_DIR or ../shared/promqltest-3.14: one test an `eval`.

They are `promql/promqltest/testdata` in Prometheus's source, and are not in this repository. As in its own
runner, numbers must agree to one part in a million.
"""

import os
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from promlake.common.errors import BadInputError, ExecutionError
from promlake.common.units import MINUTE_MS
from promlake.query.engine.grid import Grid
from promlake.query.promql.binding import depends_on_range
from promlake.query.promql.functions import ValueType
from promlake.query.promql.nodes import (
    Aggregate,
    Binary,
    Call,
    MatrixSelector,
    Paren,
    Subquery,
    Unary,
    VectorSelector,
    walk,
)
from promlake.query.promql.parser import parse
from promlake.query.promql.printer import to_text
from tests.conformance.comparison import actual_answer, annotation_problems, expected_answer
from tests.conformance.harness import Harness
from tests.conformance.script import read_cases
from tests.support.requirements import require_shared

# These read the time of evaluation, which `@` does not fix.
CLOCK_FUNCTIONS = {
    *("day_of_month", "day_of_week", "day_of_year", "days_in_month", "hour", "minute", "month", "year"),
    *("predict_linear", "time", "timestamp"),
}


def all_cases():
    folder = Path(os.environ.get("PROMQLTEST_DIR") or require_shared("promqltest-3.14"))
    scripts = sorted(folder.glob("*.test"))
    assert scripts, f"{folder} holds no .test files"
    return [case for script in scripts for case in read_cases(script.name, script.read_text("utf-8"))]


CASES = all_cases()


@pytest.fixture(scope="module")
def harnesses(tmp_path_factory):
    """Data in the head, and data sealed in Parquet."""
    folder = tmp_path_factory.mktemp("conformance")
    with (
        closing(Harness(folder / "head", False)) as head,
        closing(Harness(folder / "sealed", True)) as sealed,
    ):
        yield head, sealed


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_eval(case, harnesses):
    print(case.query)
    (head, sealed), expected = harnesses, expected_answer(case)
    head.hold(case.loads)
    check_as_written(case, expected, head, delays_name_removal=True)
    sealed.hold(case.loads)
    # With the default settings too, where they make no difference.
    check_as_written(case, expected, sealed, may_need_delayed_name_removal(case))
    if not case.step_ms and "fail" not in case.expectations:
        check_at_other_times(case, expected, head)


def may_need_delayed_name_removal(case):
    """Whether it can see the labels that say what a metric is, after an operation that drops them."""
    if "__name__" in case.query or any("__type__" in line for load in case.loads for line in load.lines):
        return True
    try:
        return any(isinstance(node, VectorSelector) and not node.name for node in walk(parse(case.query)))
    except BadInputError:
        return False


def check_as_written(case, expected, harness, delays_name_removal):
    grid = (
        Grid.range(case.start_ms, case.end_ms, case.step_ms) if case.step_ms else Grid.instant(case.start_ms)
    )
    if "fail" in case.expectations:
        with pytest.raises((BadInputError, ExecutionError)) as failure:
            harness.query(parse(case.query), grid, delays_name_removal)
        for pattern in case.expectations["fail"]:
            assert re.search(pattern, str(failure.value))
        return
    result, series = harness.query(parse(case.query), grid, delays_name_removal)
    if case.text is not None:
        assert (result.kind, result.text) == (ValueType.STRING, case.text)
        return
    actual = actual_answer(series)
    assert actual == expected
    if "ordered" in case.expectations:
        assert list(actual) == list(expected)
    assert not annotation_problems(case.expectations, "warn", result.warnings)
    assert not annotation_problems(case.expectations, "info", result.infos)


def check_at_other_times(case, expected, harness):
    """An instant query gives the same answer as a step of a range, and from any time when `@` pins it."""
    expr, time_ms = parse(case.query), case.start_ms
    nodes = list(walk(expr))
    if expr.type not in (ValueType.VECTOR, ValueType.SCALAR) or depends_on_range(expr):
        return
    _, series = harness.query(expr, Grid.range(time_ms - MINUTE_MS, time_ms + MINUTE_MS, MINUTE_MS))
    assert actual_answer(series, {time_ms: time_ms}) == expected, "as the middle step of a range"
    if not any(isinstance(node, Call) and node.name in CLOCK_FUNCTIONS for node in nodes):
        text = to_text(pinned(expr, time_ms))
        for other_ms in (-10 * time_ms - 1000, 10 * time_ms + 1000):
            _, series = harness.query(parse(text), Grid.instant(other_ms))
            assert actual_answer(series, {other_ms: time_ms}) == expected, f"{text} at {other_ms} ms"


def pinned(expr, time_ms):
    match expr:
        case VectorSelector(at=None) | Subquery(at=None):
            return replace(expr, at=time_ms)
        case MatrixSelector():
            return replace(expr, selector=pinned(expr.selector, time_ms))
        case Paren() | Unary():
            return replace(expr, expr=pinned(expr.expr, time_ms))
        case Binary():
            return replace(expr, lhs=pinned(expr.lhs, time_ms), rhs=pinned(expr.rhs, time_ms))
        case Call():
            return replace(expr, args=tuple(pinned(arg, time_ms) for arg in expr.args))
        case Aggregate():
            return replace(expr, expr=pinned(expr.expr, time_ms), param=pinned(expr.param, time_ms))
    return expr
