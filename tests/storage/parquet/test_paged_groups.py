"""A few series come from single pages of recent files, where the cache could not hold their row groups."""

import random
import weakref

import pytest

from promlake.storage.parquet import paged_groups, part_writer
from promlake.storage.parquet.parts import RowGroup
from tests.storage.helpers import (
    MIDNIGHT_MS,
    STALE,
    keyed,
    open_store,
    read,
    read_from,
    selectors,
    series,
    write,
)

NODES, SPAN_MS = 60, 3000
AT_ONCE = {"block_samples": 10**6}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Three files and a head, in which series and times come in any order, and some twice."""
    monkeypatch.setattr(part_writer, "PAGE_ROWS", 32)
    rng, samples = random.Random(1), []
    with open_store(tmp_path, sample_cache_size=150_000) as store:
        for flushes in (True, True, True, False):
            batch = [
                (
                    series(rng.choice("ab"), node=rng.randrange(NODES), gpu=rng.randrange(3)),
                    MIDNIGHT_MS + rng.randrange(SPAN_MS),
                    STALE if rng.random() < 0.05 else rng.random(),
                )
                for _ in range(4000)
            ]
            write(store, batch)
            samples += batch
            if flushes:
                store.flush_head()
        yield store, keyed(samples)


@pytest.fixture
def decoded(monkeypatch):
    calls, original = [], RowGroup.read
    monkeypatch.setattr(RowGroup, "read", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


def of_node(samples, node, start_ms=MIDNIGHT_MS, end_ms=MIDNIGHT_MS + SPAN_MS):
    wanted = series("b", node=node)
    return {key: bits for key, bits in samples.items() if wanted <= key[0] and start_ms <= key[1] <= end_ms}


def test_no_row_group_is_decoded_until_it_is_busy(stored, decoded):
    store, samples = stored
    for node in range(NODES):
        span_ms = MIDNIGHT_MS + 10 * node, MIDNIGHT_MS + SPAN_MS - 10 * node
        assert read(store, f'b{{node="{node}"}}', *span_ms, **AT_ONCE) == of_node(samples, node, *span_ms)
        assert not decoded
    for _ in range(200):
        assert read(store, 'b{node="1"}', **AT_ONCE) == of_node(samples, 1)
    assert decoded


def test_a_priced_selection_keeps_no_pages_for_a_few_rows(stored, monkeypatch):
    (store, samples), pages, original = stored, [], paged_groups.decode_pages

    def decode_pages(*arguments):
        pages.append(weakref.ref(decoded := original(*arguments)))
        return decoded

    monkeypatch.setattr(paged_groups, "decode_pages", decode_pages)
    with store.reader() as reader:
        selection = reader.select(selectors('b{node="1"}'), MIDNIGHT_MS, MIDNIGHT_MS + SPAN_MS)
        assert selection.estimate_samples(MIDNIGHT_MS, MIDNIGHT_MS + SPAN_MS) >= len(of_node(samples, 1))
        assert [page() is None for page in pages] == [True]


@pytest.mark.parametrize(
    "spoil", [lambda content: content[:1000] + bytes(len(content) - 1000), lambda _: b""]
)
def test_damage_after_the_pages_were_listed_is_reported(stored, spoil):
    store, samples = stored
    assert read(store, 'b{node="1"}', **AT_ONCE) == of_node(samples, 1)
    path = max(store.directory.glob("recent/*/*.parquet"))
    path.write_bytes(spoil(path.read_bytes()))
    with store.reader() as reader:
        assert read_from(reader, 'b{node="2"}', **AT_ONCE).items() < of_node(samples, 2).items()
        assert path.name in reader.warnings[0]
