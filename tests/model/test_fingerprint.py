import mmh3
from hypothesis import given, settings
from hypothesis import strategies as st

from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows

TEXT = st.text(min_size=1, max_size=40)


def documented_fingerprint(labels):
    hashes = [mmh3.hash64(n.encode() + b"\xff" + v.encode(), signed=False) for n, v in labels.items()]
    return [sum(halves[half] for halves in hashes) % 2**64 for half in (0, 1)]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(TEXT, TEXT, max_size=5), max_size=5))
def test_agrees_with_the_mmh3_package(label_sets):
    found = fingerprints_of(LabelRows.from_dicts(label_sets))
    assert found.tolist() == [documented_fingerprint(labels) for labels in label_sets]


def test_every_length_of_tail():
    label_sets = [{"a": "x" * length} for length in range(1, 70)]
    found = fingerprints_of(LabelRows.from_dicts(label_sets))
    assert found.tolist() == [documented_fingerprint(labels) for labels in label_sets]


def test_order_does_not_matter_but_pairing_does():
    label_sets = [{"a": "1", "b": "2"}, {"b": "2", "a": "1"}, {"a": "2", "b": "1"}, {"a1": "b2"}]
    first, reordered, *others = fingerprints_of(LabelRows.from_dicts(label_sets)).tolist()
    assert first == reordered
    assert first not in others
