"""Selections that span segments, against plain Python, while new values keep arriving."""

import random

import pytest

from promlake.model.labels import LabelTable
from promlake.model.labels import table as label_table
from promlake.storage.read import matched_series, shared_dictionaries
from promlake.storage.write import flush
from tests.storage.helpers import MIDNIGHT_MS, keyed, open_store, read, selectors, series, write


@pytest.mark.parametrize("seed", range(3))
def test_labels_stay_right_as_the_dictionaries_grow(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(matched_series, "LEAST_ROWS", 20)
    monkeypatch.setattr(label_table, "SMALL_TEXT_BYTES", 0)
    monkeypatch.setattr(flush, "_UNITED_FROM_A_SEGMENT", 7)
    rng, samples, label_sets = random.Random(seed), [], set()
    with open_store(tmp_path) as store:
        for turn in range(8):
            for _ in range(rng.choice([60, 60, 2]) if turn else 60):
                metric = rng.choice(["wide"] * 9 + ["few"])
                pod = {"pod": rng.randrange(30 + 5 * turn)} if rng.random() < 0.8 else {}
                label_sets.add(series(metric, gpu=rng.randrange(100), **pod))
            write(store, added := [(labels, MIDNIGHT_MS + turn, turn) for labels in label_sets])
            samples += added
            if turn % 3 < 2:
                store.flush()
            assert read(store) == keyed(samples)
            with store.reader() as reader:
                wide, few = (
                    reader.select(selectors(name), MIDNIGHT_MS, MIDNIGHT_MS + turn).labels
                    for name in ("wide", "few")
                )
                both = LabelTable.concatenate([few, wide])
                assert both.to_dicts() == few.to_dicts() + wide.to_dicts()
                assert (values := both.column("pod").values.to_pylist()) == sorted(set(values))
        shared = store.components.caches.dictionaries.get(("gpu", MIDNIGHT_MS // 86_400_000))
        assert isinstance(shared, shared_dictionaries.SharedDictionary)
