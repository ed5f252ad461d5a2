"""The runner itself: it reads the whole script language, and fails when an answer is wrong."""

import math

import pytest

from promlake.rules.unit_tests.notation import STALE, Histogram, read_series
from tests.conformance.classic_histograms import custom_bucket_histograms
from tests.conformance.comparison import Near, actual_answer, annotation_problems, expected_answer
from tests.conformance.script import read_cases


@pytest.mark.parametrize(
    ("line", "labels", "values"),
    [
        ("up 1 -2+3x2 _ 1e1x1", {"__name__": "up"}, [1, -2, 1, 4, None, 10, 10]),
        (
            '{"a.b", c="} 1", d=""}\t_x2 5-.5x1 stale',
            {"__name__": "a.b", "c": "} 1"},
            [None, None, 5, 4.5, STALE],
        ),
        ("on{} -Inf +Inf", {"__name__": "on"}, [-math.inf, math.inf]),
        ("Inf", {}, [math.inf]),
        ("h {{}}x1", {"__name__": "h"}, [Histogram(custom_values=[])] * 2),
    ],
)
def test_series_notation(line, labels, values):
    assert read_series(line) == (labels, values)


def test_a_histogram_increment_takes_the_coarser_buckets():
    _, (_, total) = read_series(
        "h {{sum:1 count:3 z_bucket_w:0.5 buckets:[1 2] counter_reset_hint:gauge}}"
        "+{{schema:1 count:7 buckets:[4 0 1 2] offset:-2}}x1"
    )
    assert total == Histogram(10, 1, 0, 0.5, 4, {0: 2, 1: 4}, {}, [], 3)


def test_classic_histograms_become_custom_buckets():
    lines = {'h_bucket{le="1"}': 2.0, 'h_bucket{le="bad"}': 9.0, 'h_bucket{le="+Inf"}': 5.0, "h_sum": 7.0}
    classic = [(read_series(line)[0], [(0, value)]) for line, value in lines.items()]
    expected = Histogram(5, 7, -53, positive={0: 2, 1: 3}, custom_values=[1])
    assert custom_bucket_histograms(classic) == [({"__name__": "h"}, [(0, expected)])]


def test_commands():
    first, second = read_cases(
        "a.test",
        "load 1m\n  up 1\n# Comment.\neval_fail instant at 1m30s up\n  expected_fail_regexp a.b\n\n"
        "clear\neval range from 0 to 2m step 1m up\n  expect warn msg: a.b\n  expect no_info\n  up 1 2",
    )
    assert (first.name, first.start_ms, len(first.loads)) == ("a.test:4", 90_000, 1)
    assert first.expectations == {"fail": ["a.b"]}
    assert (second.loads, second.end_ms, second.step_ms, second.result_lines) == (
        (),
        120_000,
        60_000,
        ["up 1 2"],
    )
    assert second.expectations == {"warn": [r"^a\.b$"], "no_info": []}


def test_strings_and_range_vectors():
    text, samples = read_cases(
        "t",
        'eval instant at 1m "a"\n expect string `a b`\n\n'
        "eval instant at 1m x[1m]\n expect range vector from 10s to 1m step 25s\n x 1 _ 3",
    )
    assert text.text == "a b"
    assert expected_answer(samples) == {(("__name__", "x"),): {10_000: 1.0, 60_000: 3.0}}


@pytest.mark.parametrize(
    ("field", "accepted"),
    [("", [0, 1, 2, 3]), ("counter_reset_hint:unknown", [0]), ("counter_reset_hint:not_reset", [2])],
)
def test_a_reset_hint_counts_only_where_it_is_spelled_out(field, accepted):
    (case,) = read_cases("t", f"eval instant h\n {{}} {{{{{field}}}}}")
    answers = [actual_answer([({}, [], [(0, Histogram(reset_hint=hint).row())])]) for hint in range(4)]
    assert [hint for hint, answer in enumerate(answers) if answer == expected_answer(case)] == accepted


def test_tolerance():
    assert Near(1.0) == 1.000001 and Near(math.nan) == math.nan and Near(0.0) == -0.0
    for expected, actual in [(1.0, 1.00001), (0.0, 1e-300), (math.inf, -math.inf), (math.nan, 0.0)]:
        assert Near(expected) != actual


@pytest.mark.parametrize(
    ("expectations", "annotations", "problems"),
    [
        ({}, ["a"], 0),
        ({"warn": []}, [], 1),
        ({"no_warn": []}, ["a"], 1),
        ({"warn": ["^a$"]}, ["a (1:5)"], 0),
        ({"warn": ["^a$"]}, ["a", "b"], 1),
        ({"warn": ["^a$", "^b$"]}, ["a"], 1),
    ],
)
def test_annotations(expectations, annotations, problems):
    assert len(annotation_problems(expectations, "warn", annotations)) == problems


def test_only_a_number_alone_is_hexadecimal():
    scalar, series = read_cases("t", "eval instant 16\n 0x10\n\neval range from 0 to 1m step 1m x\n x 0x1")
    assert (scalar.result_lines, series.result_lines) == (["16"], ["x 0x1"])
