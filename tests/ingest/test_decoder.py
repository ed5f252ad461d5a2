import json
import os
import subprocess
import sys
from pathlib import Path

import cramjam
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promlake.common.errors import BadInputError
from promlake.ingest.decoder import Decoder
from promlake.ingest.settings import IngestSettings
from promlake.model.tables import Table
from tests.ingest.decoding import bits, decode, decode_message, rows_of
from tests.support.remote_write import STALE, Exemplar, Histogram, Metadata, Series, body, compress, request

both_versions = pytest.mark.parametrize("version", [1, 2])
GOOD = Series({"__name__": "good"}, [(1, 1.0)])
GOOD_ROWS = [({"__name__": "good"}, 1, 1.0)]
# One decoder for all examples, as in a server: what it keeps between requests must not matter.
SHARED = Decoder()

TIMES = st.integers(-(2**63), 2**63 - 1)
WORDS = st.sampled_from(["a", "b", "job", "x" * 9 + "1" + "x" * 30, "x" * 9 + "2" + "x" * 30, "y" * 200])
NAMES = WORDS | st.text(min_size=1, max_size=9)
LABELS = st.builds(
    lambda name, rest: list((rest | {"__name__": name}).items()),
    NAMES,
    st.dictionaries(NAMES, NAMES | st.just(""), max_size=5),
).flatmap(st.permutations)
SHORT = st.text(min_size=1, max_size=8)
EXEMPLARS = st.builds(Exemplar, TIMES, st.floats(allow_nan=False), st.dictionaries(SHORT, SHORT, max_size=3))


@st.composite
def histograms(draw):
    number = draw(st.sampled_from([int, float]))
    buckets = st.dictionaries(st.integers(-300, 300), st.integers(0, 2**40).map(number), max_size=5)
    positive, negative, zero_count = draw(buckets), draw(buckets), number(draw(st.integers(0, 9)))
    count = sum(positive.values()) + sum(negative.values()) + zero_count
    total, schema, hint = draw(st.floats(allow_nan=False)), draw(st.integers(-4, 8)), draw(st.integers(0, 3))
    return Histogram(count, total, schema, 0.001, zero_count, positive, negative, reset_hint=hint)


def as_stored(histogram):
    stored = {name: getattr(histogram, name) for name in ("count", "sum", "schema", "reset_hint")}
    stored |= {"zero_threshold": histogram.zero_threshold, "zero_count": histogram.zero_count}
    for side in ("positive", "negative"):
        buckets = sorted(getattr(histogram, side).items())
        stored |= {f"{side}_indexes": [i for i, _ in buckets], f"{side}_counts": [n for _, n in buckets]}
    return stored | {"custom_values": list(histogram.custom_values)}


@both_versions
@settings(max_examples=80, deadline=None)
@given(
    series=st.lists(
        st.builds(
            Series,
            LABELS,
            st.lists(st.tuples(TIMES, st.floats() | st.just(STALE) | histograms()), max_size=3),
            st.lists(EXEMPLARS, max_size=2),
            st.none(),
        ),
        max_size=5,
    )
)
def test_reads_what_the_protobuf_library_writes(version, series):
    decoded = decode(series, version, SHARED)
    sent = [({name: value for name, value in one.labels if value}, one) for one in series]
    points = [(labels, ts, value) for labels, one in sent for ts, value in one.samples]
    assert decoded.refusals == []
    assert [(labels, ts, bits(value)) for labels, ts, value in rows_of(decoded)] == [
        (labels, ts, bits(value)) for labels, ts, value in points if isinstance(value, float)
    ]
    assert rows_of(decoded, Table.HISTOGRAMS) == [
        (labels, ts, as_stored(value)) for labels, ts, value in points if isinstance(value, Histogram)
    ]
    assert rows_of(decoded, Table.EXEMPLARS) == [
        (labels, ts, {"value": value, "labels": sorted(own.items())})
        for labels, one in sent
        for ts, value, own in one.exemplars
    ]


@both_versions
def test_a_request_larger_than_any_before(version):
    series = [
        ({"__name__": "m", "id": f"{i:08}", f"n{i % 700}": "x"}, [(i, float(i))]) for i in range(20_000)
    ]
    assert rows_of(decode(series, version)) == [(labels, *points[0]) for labels, points in series]


def test_unknown_fields_unpacked_references_and_symbols_last():
    entry = b"\x08\x01\x08\x02" + b"\x12\x07\x10\x05\x7d\x00\x00\x00\x00" + b"\xa0\x06\x01"
    message = b"\x2a" + bytes([len(entry)]) + entry + b"\x22\x00\x22\x08__name__\x22\x01m" + b"\x78\x01"
    assert rows_of(decode_message(message, 2)) == [({"__name__": "m"}, 5, 0.0)]


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xef\xf0\xf4\xf5\xff"), max_size=4)
)
def test_utf8_is_judged_as_python_judges_it(tail):
    value = b"1234567" + bytes(tail)
    is_valid = value.decode(errors="ignore").encode() == value
    assert (decode([({"__name__": "m", "a": value}, [(1, 1.0)])], 1, SHARED).refusals == []) == is_valid


@both_versions
@pytest.mark.parametrize(
    ("labels", "explanation"),
    [
        ([("a", "1"), ("b", "1"), ("a", "2")], "given twice"),
        ([("a", "1"), ("a", "1")], "given twice"),
        ([("a", b"\xff")], "UTF-8"),
        ([(b"\xc3", "1")], "UTF-8"),
        ([("", "1")], "empty name"),
        ([("a", "x" * (2**20 + 1))], r"max_label_size (1MiB)"),
        ([(f"l{i}", "1") for i in range(4096)], "max_labels_per_series (4096)"),
    ],
)
def test_an_invalid_series_is_named_and_the_rest_is_kept(version, labels, explanation):
    bad = Series([*labels, ("__name__", "bad")], [(1, 1.0), (2, Histogram())], [Exemplar(1, 1.0, {})])
    decoded = decode([bad, GOOD, bad], version)
    assert rows_of(decoded) == GOOD_ROWS
    assert decoded.point_count == 1
    [refusal] = decoded.refusals
    assert refusal.points == 6
    assert explanation in refusal.message
    assert '__name__="bad"' in refusal.message
    assert len(refusal.message) < 1000


@both_versions
def test_a_series_needs_a_metric_name(version):
    decoded = decode([({"__name__": "", "job": "a"}, [(1, 1.0)]), ({}, [(1, 1.0)]), GOOD], version)
    assert rows_of(decoded) == GOOD_ROWS
    assert [(refusal.points, '{job="a"}' in refusal.message) for refusal in decoded.refusals] == [(2, True)]


@pytest.mark.parametrize("references", [[1], [1, 99], [2**32 - 1, 1]])
def test_references_outside_the_symbols(references):
    message = request([GOOD, GOOD], 2)
    message.timeseries[0].labels_refs.extend(references)
    decoded = decode_message(message, 2)
    assert rows_of(decoded) == GOOD_ROWS
    assert "symbols" in decoded.refusals[0].message


@both_versions
def test_custom_buckets_and_stale_histograms(version):
    custom = Histogram(3, 4.5, -53, positive={0: 1, 2: 2}, custom_values=[-1.0, 2.0])
    observed_nan = Histogram(2, float("nan"), positive={1: 1})
    decoded = decode(
        [({"__name__": "h"}, [(1, custom), (2, Histogram(sum=STALE)), (3, observed_nan)])], version
    )
    first, second = rows_of(decoded, Table.HISTOGRAMS)
    assert (first[2], second[1]) == (as_stored(custom), 3)
    assert [(ts, bits(value)) for _, ts, value in rows_of(decoded)] == [(2, bits(STALE))]


@pytest.mark.parametrize(
    ("histogram", "explanation"),
    [
        (Histogram(schema=53), "schema"),
        (Histogram(schema=-5), "schema"),
        (Histogram(5, positive={1: 1}), "add up"),
        (Histogram(0, positive={1: 1, 2: -1}), "negative"),
        (Histogram(1.0, negative={1: -1.0}), "negative"),
        (Histogram(custom_values=[1.0]), "custom"),
        (Histogram(schema=-53, custom_values=[2.0, 1.0]), "custom"),
        (Histogram(schema=-53, custom_values=[float("inf")]), "custom"),
        (Histogram(1, schema=-53, positive={2: 1}, custom_values=[1.0]), "custom"),
        (Histogram(1, schema=-53, positive={-1: 1}, custom_values=[1.0]), "custom"),
        (Histogram(1, schema=-53, zero_count=1), "custom"),
    ],
)
def test_an_invalid_histogram_is_refused_alone(histogram, explanation):
    valid = Histogram(2, 1.0, positive={4: 2})
    decoded = decode([({"__name__": "h"}, [(1, histogram), (2, valid)])])
    assert rows_of(decoded, Table.HISTOGRAMS) == [({"__name__": "h"}, 2, as_stored(valid))]
    assert explanation in decoded.refusals[0].message


@both_versions
def test_a_histogram_finer_than_schema_8_has_its_buckets_merged(version):
    fine = Histogram(31, 4.0, 10, positive={-4: 1, -3: 2, 0: 4, 1: 8, 4: 6}, negative={5: 10})
    merged = Histogram(31, 4.0, 8, positive={-1: 1, 0: 6, 1: 14}, negative={2: 10})
    decoded = decode([({"__name__": "h"}, [(1, fine), (2, fine)])], version)
    assert [row[2] for row in rows_of(decoded, Table.HISTOGRAMS)] == [as_stored(merged)] * 2


@pytest.mark.parametrize(("offset", "length"), [(0, 2**32 - 1), (-3, 1), (2**31 - 1, 1), (0, 0)])
def test_spans_that_do_not_fit_the_buckets(offset, length):
    message = request([({"__name__": "h"}, [(1, Histogram(2, positive={1: 1, 5: 1}))])])
    span = message.timeseries[0].histograms[0].positive_spans[1]
    span.offset, span.length = offset, length
    assert "spans" in decode_message(message).refusals[0].message


@both_versions
@pytest.mark.parametrize("labels", [{"a": "é" * 128}, {"a": b"\xff"}, [("a", "1"), ("a", "2")], {"": "1"}])
def test_an_invalid_exemplar_is_refused_alone(version, labels):
    exemplars = [Exemplar(1, 1.0, labels), Exemplar(2, 2.0, {"a": "é" * 127})]
    decoded = decode([GOOD._replace(exemplars=exemplars)], version)
    assert [ts for _, ts, _ in rows_of(decoded, Table.EXEMPLARS)] == [2]
    assert [refusal.reason for refusal in decoded.refusals] == ["invalid_exemplar"]
    assert rows_of(decoded) == GOOD_ROWS


@both_versions
def test_metadata_is_passed_on_until_it_is_stored_and_when_it_changes(version):
    decoder, series = Decoder(), GOOD._replace(metadata=Metadata("counter", "Größe", "bytes"))
    for _ in range(2):
        decoded = decode([series], version, decoder)
        assert decoded.metadata == {"good": ("counter", "Größe", "bytes")}
    decoder.known_metadata.remember(decoded.metadata_digests)
    assert decode([series], version, decoder).metadata == {}
    changed = series._replace(metadata=Metadata("counter", "Size", "bytes"))
    assert decode([changed], version, decoder).metadata["good"].help == "Size"


def test_metadata_of_a_classic_histogram_is_its_family_s():
    series = [
        Series({"__name__": f"wait_{end}"}, metadata=Metadata("histogram")) for end in ("bucket", "sum")
    ]
    assert list(decode(series, 2).metadata) == ["wait"]


@both_versions
def test_the_other_version_is_not_taken_for_an_empty_request(version):
    with pytest.raises(BadInputError, match="other remote-write version"):
        decode_message(request([GOOD], version), 3 - version)


def test_a_message_cut_anywhere_is_refused():
    message = request([Series({"__name__": "m"}, [(1, 1.0), (2, Histogram())])]).SerializeToString()
    for size in range(1, len(message)):
        with pytest.raises(BadInputError, match="cut off"):
            decode_message(message[:size], 1, SHARED)


@pytest.mark.parametrize("encoding", ["snappy", "zstd"])
def test_damaged_compression(encoding):
    whole = body([GOOD] * 50, encoding=encoding)
    assert SHARED.decode(whole, encoding, False, IngestSettings())[0].point_count == 50
    for damaged in (whole[:-1], whole[: len(whole) // 2], b"\x05not compressed at all"):
        with pytest.raises(BadInputError, match=f"not valid {encoding}"):
            SHARED.decode(damaged, encoding, False, IngestSettings())


def streamed_zstd(message):
    """Its frame does not declare a size."""
    compressor = cramjam.zstd.Compressor()
    compressor.compress(message)
    return bytes(compressor.finish())


@pytest.mark.parametrize(("encoding", "pack"), [("snappy", compress), ("zstd", streamed_zstd)])
def test_the_decompressed_size_is_limited(encoding, pack):
    message = request([({"__name__": "m" * 10_000}, [(1, 1.0)])]).SerializeToString() * 1000
    exactly = IngestSettings(max_write_decompressed_size=len(message))
    assert Decoder().decode(pack(message), encoding, False, exactly)[0].point_count == 1000
    with pytest.raises(BadInputError, match="max_write_decompressed_size"):
        Decoder().decode(
            pack(message), encoding, False, IngestSettings(max_write_decompressed_size=len(message) - 1)
        )


@pytest.mark.parametrize(
    "series",
    [
        [({"__name__": "m", "long": "x" * 10_000}, [(1, 1.0)])] * 200,
        [GOOD._replace(exemplars=[Exemplar(1, 1.0, {"a": "x" * 127})] * 10_000)],
        [({"__name__": "h"}, [(1, Histogram(1000, positive=dict.fromkeys(range(1000), 1)))] * 200)],
    ],
)
def test_a_small_body_cannot_expand_without_bound(series):
    assert request(series, 2).ByteSize() < 2**18
    with pytest.raises(BadInputError, match="expand"):
        decode(series, 2, max_write_decompressed_size="1MiB")


@pytest.mark.parametrize("series", [[GOOD] * 11, [GOOD._replace(samples=[(1, 1.0), (2, Histogram())] * 6)]])
def test_samples_per_request_are_limited(series):
    assert decode([GOOD] * 10, max_write_samples=10).point_count == 10
    with pytest.raises(BadInputError, match=r"max_write_samples \(10\)"):
        decode(series, max_write_samples=10)


def test_damaged_messages_stay_within_bounds():
    finished = subprocess.run(
        [sys.executable, "-m", "tests.ingest.fuzz", "5000"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    outcomes = json.loads(finished.stdout)
    assert min(outcomes[kind] for kind in ("invalid", "partly refused", "compared")) > 200
