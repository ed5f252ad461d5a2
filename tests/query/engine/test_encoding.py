import json
import math
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promlake.common.arrays import offsets_of
from promlake.common.numbers import format_general, format_number, format_value
from promlake.model.labels import Dictionaries, LabelTable, PackedLabels
from promlake.query.engine.encoding import label_set_chunks, result_chunks
from promlake.query.engine.encoding.digits import plain_strings, value_texts
from promlake.query.engine.result import QueryResult
from promlake.query.promql.functions import ValueType

label_sets = st.lists(st.dictionaries(st.text(min_size=1, max_size=4), st.text(min_size=1), max_size=4))


@pytest.mark.parametrize(
    ("value", "in_api", "general"),
    [
        (0.0, "0", "0"),
        (-0.0, "-0", "-0"),
        (1.5, "1.5", "1.5"),
        (100000.0, "100000", "100000"),
        (1234567.0, "1234567", "1.234567e+06"),
        (1e16, "10000000000000000", "1e+16"),
        (9.99e20, "999000000000000000000", "9.99e+20"),
        (1e21, "1e+21", "1e+21"),
        (0.0001, "0.0001", "0.0001"),
        (-1.5e-6, "-0.0000015", "-1.5e-06"),
        (9.9e-7, "9.9e-07", "9.9e-07"),
        (5e-324, "5e-324", "5e-324"),
        (math.nan, "NaN", "NaN"),
        (math.inf, "+Inf", "+Inf"),
        (-math.inf, "-Inf", "-Inf"),
    ],
)
def test_numbers_are_spelled_as_in_go(value, in_api, general):
    assert (format_value(value), format_general(value)) == (in_api, general)
    assert value_texts(np.array([value])).to_arrow().to_pylist() == [in_api]


def test_bulk_spelling_agrees_with_single_spelling_at_every_magnitude():
    rng = np.random.default_rng(0)
    values = np.concatenate(
        [
            rng.integers(-(2**63), 2**63, 3000).view(np.float64),
            rng.normal(size=3000) * 10.0 ** rng.integers(-9, 24, 3000),
            rng.integers(-99, 99, 3000) * 10.0 ** rng.integers(-9, 24, 3000),
        ]
    )
    assert value_texts(values).to_arrow().to_pylist() == [format_value(value) for value in values]
    assert plain_strings(values).to_pylist() == [format_number(value) for value in values]


def test_times_have_three_decimals_or_none():
    ts_ms = np.array([0, 1, -1, 1500, -1050, 1_700_000_000_000, 1_700_000_000_010, -(2**61)])
    ts_ms = np.append(ts_ms, [10**12 - 1, 10**12, 9_876_543_210_000, 10**13 - 1, 10**13, -1_234_567_890_123])
    labels, offsets = LabelTable.from_dicts([{}]), np.array([0, len(ts_ms)])
    text = b"".join(result_chunks(QueryResult(ValueType.MATRIX, labels, offsets, ts_ms, np.ones(len(ts_ms)))))
    assert [time for time, _ in json.loads(text, parse_float=str, parse_int=str)[0]["values"]] == [
        *("0", "0.001", "-0.001", "1.500", "-1.050", "1700000000", "1700000000.010"),
        *("-2305843009213693.952", "999999999.999", "1000000000", "9876543210", "9999999999.999"),
        *("10000000000", "-1234567890.123"),
    ]


@given(label_sets)
def test_any_label_text_survives(sets):
    assert json.loads(b"".join(label_set_chunks(LabelTable.from_dicts(sets)))) == sets


@pytest.mark.parametrize("longest", [3, 200, 100_000])
def test_packed_labels_are_written_like_any_others(longest):
    chance, names = random.Random(longest), ("a", 'b"\0', "é")
    for size in (1, 2, 9):
        texts = ["".join(chance.choices('x"\\\n\0é', k=chance.randint(1, longest))) for _ in range(3)]
        strings = pa.array(values := ["", *sorted(set(texts))])
        dictionaries = Dictionaries(strings, np.array([0, len(values)]), dict.fromkeys(names, 0))
        codes = np.array([chance.choices(range(len(values)), k=size) for _ in names], np.int32)
        codes[:, 1:2] = 0
        table = LabelTable.from_packed(PackedLabels(names, codes, dictionaries))
        sets = [
            {name: values[code] for name, code in zip(names, row, strict=True) if code} for row in codes.T
        ]
        text = b"".join(label_set_chunks(table))
        assert json.loads(text) == sets and text == b"".join(label_set_chunks(LabelTable.from_dicts(sets)))


def test_many_label_sets_come_in_bounded_chunks():
    sets = [{"a": f'"{i}"' * (1 + i % 50), "b": "x"} if i % 7 else {} for i in range(20_000)]
    chunks = list(label_set_chunks(LabelTable.from_dicts(sets)))
    assert json.loads(b"".join(chunks)) == sets
    assert len(chunks) > 3 and max(map(len, chunks)) < 1 << 20


def test_a_series_may_start_and_end_anywhere_in_a_chunk():
    lengths = np.array([1, 16383, 16384, 1, 40_000, 3, *[2] * 5000])
    offsets = offsets_of(lengths)
    sets = [{"i": str(i)} for i in range(len(lengths))]
    ts_ms, values = np.arange(offsets[-1]) * 500, np.arange(offsets[-1]) / 4
    chunks = list(
        result_chunks(QueryResult(ValueType.MATRIX, LabelTable.from_dicts(sets), offsets, ts_ms, values))
    )
    points = [[time_ms / 1000, format_value(value)] for time_ms, value in zip(ts_ms, values, strict=True)]
    expected = [
        {"metric": labels, "values": points[offsets[i] : offsets[i + 1]]} for i, labels in enumerate(sets)
    ]
    assert json.loads(b"".join(chunks)) == expected
    assert max(map(len, chunks)) < 1 << 20


def test_limit_keeps_the_first_series_and_warns():
    labels = LabelTable.from_dicts([{"i": "b"}, {"i": "a"}])
    result = QueryResult(ValueType.VECTOR, labels, np.arange(3), np.array([5, 5]), np.array([1.0, 2.0]))
    assert result.limit(2).warnings == result.limit(0).warnings == ()
    assert result.limit(1).warnings == ("results truncated due to limit",)
    assert b"".join(result_chunks(result.limit(1))) == b'[{"metric":{"i":"b"},"value":[0.005,"1"]}]'
