import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from promlake.model.labels import LabelRows, LabelTable
from promlake.query.engine import labelsets
from promlake.storage.index.segment import Segment
from promlake.storage.wal.records import SeriesRecord

names = st.sampled_from(["A", "__name__", "a", "ab", "b", "é"])
label_sets = st.lists(st.dictionaries(names, st.sampled_from(["1", "10", "2", "é"])), max_size=30)


def numbered(keys):
    numbers = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


@given(label_sets)
def test_order_is_that_of_sorted_pairs(sets):
    order = labelsets.sorted_order(LabelTable.from_dicts(sets))
    assert [sorted(sets[row].items()) for row in order] == sorted(sorted(labels.items()) for labels in sets)


@given(label_sets, st.lists(names))
def test_groups_are_numbered_as_they_appear(sets, by):
    groups = labelsets.group(LabelTable.from_dicts(sets), by)
    assert groups.ids.tolist() == numbered(tuple(labels.get(name) for name in by) for labels in sets)
    assert groups.ids[groups.firsts].tolist() == list(range(groups.size))


def packed(sets):
    """As an index gives them, in one metric."""
    rows, ids = LabelRows.from_dicts(labels | {"__name__": "m"} for labels in sets), np.arange(len(sets))
    record = SeriesRecord(0, ids, np.zeros((len(sets), 2), np.uint64), rows)
    return Segment.build([record]).labels(ids)


@settings(max_examples=40)
@given(st.lists(label_sets.filter(len), min_size=1, max_size=3), st.sets(names), st.sets(names))
def test_packed_tables_agree_with_their_sets(parts, dropped, by):
    tables = [packed(part) for part in parts]
    table = labelsets.without(LabelTable.concatenate([*tables, tables[0].view(None, by)]), dropped)
    whole = [labels | {"__name__": "m"} for part in parts for labels in part]
    whole += [{name: labels[name] for name in by & {*labels}} for labels in whole[: len(parts[0])]]
    sets = [{name: labels[name] for name in {*labels} - dropped} for labels in whole]
    assert table.packed and table.to_dicts() == sets
    ordered = labelsets.take(table, labelsets.sorted_order(table)).to_dicts()
    assert [sorted(labels.items()) for labels in ordered] == sorted(sorted(labels.items()) for labels in sets)
    keys = numbered(tuple(labels.get(name) for name in by) for labels in sets)
    assert labelsets.group(table, by).ids.tolist() == keys
    assert labelsets.are_constant(table, by) == (not any(keys))


def test_more_labels_than_fit_one_integer_key(monkeypatch):
    monkeypatch.setattr(labelsets, "KEYS_PER_CALL", 64)
    rng = np.random.default_rng(0)
    stems = [{f"l{k:02}": str(rng.integers(1000)) for k in range(30)} for _ in range(100)]
    sets = [{**stems[rng.integers(100)], "z": str(rng.integers(3))} for _ in range(600)]
    table = LabelTable.from_dicts(sets)
    keys = [tuple(sorted(labels.items())) for labels in sets]
    assert labelsets.group(table, table.names).ids.tolist() == numbered(keys)
    assert [keys[row] for row in labelsets.sorted_order(table)] == sorted(keys)


@given(st.lists(st.integers(0, 5) | st.integers(0, 2**50), max_size=50))
def test_equal_keys_keep_their_order(keys):
    order = labelsets.stable_order(np.array(keys, np.int64))
    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
