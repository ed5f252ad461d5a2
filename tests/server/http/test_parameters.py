from urllib.parse import quote, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promlake.common.errors import BadInputError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, format_time
from promlake.server.http.parameters import Parameters, parse_step_ms, parse_time_ms, unescape_label_name

TEXTS = st.text() | st.text("\\%x+&=u0Né\n")


@given(st.dictionaries(TEXTS, st.lists(TEXTS, min_size=1)))
def test_forms_round_trip(form):
    for encoded in (urlencode(form, doseq=True), urlencode(form, doseq=True, quote_via=quote, safe="\\")):
        params = Parameters(encoded.encode())
        assert {name: params.texts(name) for name in form} == form


def test_unescaped_utf8_is_read_beside_escapes():
    assert Parameters("q=é%20\\n".encode()).text("q") == "é \\n"


@pytest.mark.parametrize(("form", "reason"), [(b"q=5%", "escape"), (b"q=%zz", "escape"), (b"q=%ff", "UTF-8")])
def test_bad_forms(form, reason):
    with pytest.raises(BadInputError, match=reason):
        Parameters(form)


def test_too_many_parameters():
    with pytest.raises(BadInputError, match="10,000 parameters"):
        Parameters(b"a=1&" * 10_000)


@given(st.integers(0, 2**42))
def test_times_round_trip(time_ms):
    assert parse_time_ms(f"{time_ms / 1000:.3f}") == time_ms
    assert parse_time_ms(format_time(time_ms)) == time_ms


@given(st.text("0123456789.eE+-:TZsmhn_ ١") | st.sampled_from(["nan", "inf", "1e999", "1" * 5000]))  # noqa: RUF001
def test_any_text_is_a_number_in_range_or_a_clear_error(text):
    for parse in (parse_time_ms, parse_step_ms):
        try:
            assert MIN_TIME_MS <= parse(text) <= MAX_TIME_MS
        except ValueError as error:
            assert str(error).startswith("cannot parse")


def test_the_ends_of_time_that_go_clients_send():
    assert parse_time_ms("-292273086-05-16T16:47:06Z") == MIN_TIME_MS
    assert parse_time_ms("292277025-08-18T07:12:54.999999999Z") == MAX_TIME_MS


@given(st.text())
def test_escaped_names_round_trip(name):
    escaped = "".join(
        "__" if c == "_" else c if c.isascii() and c.isalnum() else f"_{ord(c):x}_" for c in name
    )
    assert unescape_label_name("U__" + escaped) == name


@pytest.mark.parametrize("name", ["plain__name", "U__a_b", "U__a_zz_", "U___d800_", "U___ffffff_"])
def test_other_names_stand_for_themselves(name):
    assert unescape_label_name(name) == name


@pytest.mark.parametrize("padding", range(6))
def test_a_long_value_is_read_whole_wherever_its_escapes_fall(padding):
    text = "x" * padding + "é" * 30_000
    assert Parameters(urlencode({"q": text}).encode()).text("q") == text
