"""Corners of the language that generated queries seldom reach, put to a real Prometheus."""

import json

import pytest

from promlake.common.errors import BadInputError, ExecutionError
from promlake.query.engine.grid import Grid
from tests.differential.answers import difference
from tests.query.engine.support import answered, encoded, open_store, send
from tests.support.peers import Prometheus
from tests.support.remote_write import CUSTOM_BUCKETS, STALE, Histogram, write

NAN = float("nan")


def series(name, points, **labels):
    return {"__name__": name, **labels}, [(seconds * 1000, value) for seconds, value in points.items()]


def custom(bounds, *counts):
    return Histogram(sum(counts), 5.0, CUSTOM_BUCKETS, positive=dict(enumerate(counts)), custom_values=bounds)


DATA = [
    series("early", {0: 1, 10: 2, 20: STALE}, x="1"),
    series("zeros", {0: 0.0, 5: -0.0, 10: NAN}),
    series("gappy", {0: 1, 5: NAN, 10: 3}),
    series("late", {1000: 1, 1010: 3}, x="1"),
    series("typed_total", {0: 1, 10: 2}, __type__="counter", __unit__="s", x="1"),
    *(series("c_bucket", {0: count}, le=le) for le, count in {"1": 2, "2": 5, "+Inf": 6}.items()),
    *(series("m", {0: i % 5}, i=str(i), text=f"n{i % 3}-" * i * i) for i in range(16)),
    series("h", {10 * n - 10: Histogram(3 * n, 5.0 * n * n, 0, 0.001, n, {0: n, 1: n}) for n in (1, 2, 3)}),
    series("k", {0: custom([1, 2], 1, 2, 1), 10: custom([1, 2], 2, 2, 1)}),
    series("k_negative", {0: custom([-1, 2], 1, 2, 1)}),
    series("k_boundless", {0: custom([], 4)}),
    series("wide_zero", {0: Histogram(3, 5.0, 1, 0.8, 1, {0: 1}, {0: 1})}),
    series("exact_zeros", {0: Histogram(3, 2.0, 0, 0, 1, {0: 2})}),
    series("with_nan", {0: Histogram(20, NAN, 0, 0, 0, {0: 4, 1: 4, 3: 4})}),
    series("nan_custom", {0: Histogram(9, NAN, CUSTOM_BUCKETS, 0, 0, {0: 4, 1: 3, 2: 1}, {}, [-1, 2, 4])}),
    series("nan_zero", {0: Histogram(9, NAN, 0, 0.01, 4, {}, {0: 4})}),
    series("relaid", {0: custom([1, 2], 1, 2, 1), 5: custom([3], 2, 4), 10: custom([3], 1, 8)}),
    series("relaid", {0: custom([7], 1, 1), 5: custom([7], 2, 1), 10: custom([8], 3, 1)}, x="1"),
    series(
        "level", {5 * n: Histogram(4 + n, 1.0, positive={0: 4 - n, 1: 2 * n}, reset_hint=3) for n in (1, 2)}
    ),
    series("finest", {0: Histogram(256, 5.0, 8, positive=dict.fromkeys(range(256), 1))}),
    series("extreme", {0: Histogram(5, 5.0, 0, positive=dict.fromkeys((-1080, -1060, 1023, 1024, 1025), 1))}),
    series("target_info", {0: 1}, instance="i", job="j", d="D"),
    series("untimely", {0: Histogram()}, instance="i", job="j"),
    series("build_info", {0: 1}, instance="i", job="j", version="1"),
    series("w", {0: 1}, instance="i", job="j"),
    series("w", {0: 1}, instance="other", job="j"),
    series("w", {0: 1}, instance="i", job="j", d="E", own="1"),
]

INSTANT = """
typed_total * 2 ; rate(typed_total[1m]) ; typed_total == bool typed_total ; sum without (x) (typed_total)
typed_total + on (__type__) typed_total ; typed_total + ignoring (x) (typed_total * 2)
histogram_fraction(-Inf, 1.5, c_bucket)
histogram_fraction(1, 3, c_bucket)
histogram_quantile(0.5, early) ; histogram_quantile(0.5, rate(early[1m])) ; histogram_quantile(2, nothing)
topk(Inf, m) ; topk(-Inf, m) ; limitk(1e19, m) ; topk(5, m)
bottomk(6, m)
limit_ratio(2, nothing) ; limit_ratio(0.5, m) ; limit_ratio(-0.3, m)
quantile(NaN, nothing)
count_values("v", {__name__=~"h|k|wide_zero|m"}) ; count_values("v", h * -1e7) ; count_values("v", m * 1e-9)
count_values("", m) ; count_values without (v) ("v", m) ; count_values("__name__", m)
count_values by (i) ("i", m)
{__name__=~"h|k.*|wide_zero|finest|extreme"} ; -h ; h * 0 ; h * Inf ; h / 0 ; h[30s] ; h + wide_zero
finest - h
rate(rate(h[20s])[20s:5s]) ; delta(h[30s]) ; irate(h[30s]) ; idelta(h[30s])
histogram_count(sum({__name__=~"h|k"})) ; h + k
h > 1 ; 1 > bool h ; h == 1 ; h == bool h ; topk(1, h) ; quantile(0.5, h) ; stddev(h) ; scalar(h) ; sort(h)
histogram_fraction(-1, 0.5, k) ; histogram_fraction(1, 3, k)
histogram_quantile(0.1, k) ; histogram_quantile(0.1, k_negative) ; histogram_quantile(0.5, k_boundless)
histogram_fraction(0, 1, k_boundless) ; histogram_stdvar(k) ; histogram_stdvar(wide_zero)
histogram_quantile(0.9, wide_zero) ; histogram_quantile(0.3, -h) ; histogram_quantile(0.7, -h)
histogram_quantile(0.5, with_nan) ; histogram_quantile(0.9, with_nan) ; histogram_fraction(0, Inf, with_nan)
histogram_quantile(0.1, nan_custom) ; histogram_quantile(0.7, nan_zero)
timestamp(early @ 10 offset 5s) ; info(w offset 5s) ; info(w @ 100) ; info(w offset -1m)
histogram_quantile(0.5, label_replace(h, "le", "1", "", ""))
min_over_time(zeros[1m]) ; max_over_time(zeros[1m]) ; ts_of_min_over_time(zeros[1m])
rate(increase((h or early)[1s:1s])[20s:5s]) ; resets((h * h)[20s:5s])
1e21 ; 1e-9 ; "a<b" ; vector(1e21) ; vector(-1e-7) ; avg(m * 4e307) ; stddev(vector(Inf)) ; sgn(vector(-0))
info(w) ; info(w, {d=""}) ; info(w, {z=~".+"}) ; info(target_info)
info(w, {__name__=~".+_info"}) ; info(w, {__name__="build_info"})
info(w, {__name__=~".+_info", version=~".*"})
year(vector(NaN)) ; hour(vector(Inf)) ; year(vector(1e18)) ; days_in_month(vector(-1.5))
day_of_week(vector(-1e9))
early + on () group_left m ; m + on () early ; m + on () group_left (i, text) early ; nothing + on () m
{__name__=~"early|typed_total"} >= ignoring (__type__, __unit__) early ; m > on () group_left (__name__) early
double_exponential_smoothing(early[1m], 2, 0.5) ; double_exponential_smoothing(nothing[1m], 2, 0.5)
absent(nothing{a="1", a="2", b="1", c=~"x", d="1", d!="2"}) ; absent_over_time(nothing{b="1"}[1m:])
absent(nothing{e!="2", e="1"}) ; absent(nothing{e=~"1", e="1"})
label_replace(m, "", "", "", "") ; label_replace(m, "a", "", "", "(") ; label_join(m, "a", "", "")
label_replace(m, "a", "$1x ${1}x $$ $n $ $01 $7 \\\\", "i", "(1)(?P<n>.)") ; label_join(m, "text", "-")
label_replace(m, "a", "${11}-$1", "text", "(.)(.)(.)(.)(.)(.)(.)(.)(.)(.)(.).*")
label_replace(m, "a", "x$1", "i", "(1).*") ; label_replace(m, "a", "y$1", "i", "(1).*")
label_replace(m, "a", "x$1", "i", "(2).*") ; label_replace(m, "a", "x$1", "text", "(1).*")
label_join(m, "i", "é", "none", "i", "text", "i") ; label_join(m, "text", "", "none", "nor")
label_join(nothing, "a", ",", "b", "c") ; label_join(nothing, "", ",", "b")
label_join(h, "a", ",", "b", "c")
nothing or m ; m or nothing * 2 ; 1 < bool nothing or nothing ; absent(nothing > 1 or nothing) ; nothing or h
limit_ratio(2, nothing) or m ; m or quantile(2, nothing) ; (nothing + on () m) or early
nothing * scalar(quantile(2, m)) or early
sort_by_label(m, "i") ; sort_by_label_desc(m{text!=""}, "text", "i")
clamp(m, NaN, 2) ; clamp_min(vector(NaN), Inf)
"""

RANGE = """
rate({__name__=~"early|late"}[1m]) ; abs({__name__=~"early|late"})
timestamp({__name__=~"early|late"})
limit_ratio(time() / 500 + 0.1, early) ; quantile(time() / 500 - 1, early) ; early * 1 or late * 2
vector(1) * on () group_left (x) {__name__=~"early|late"} ; {__name__=~"early|late"} + on () vector(1)
vector(1) * on () group_left (__name__) {__name__=~"early|late"} ; early @ end() offset 1019s
quantile(scalar(late), late)
info(w offset -1m) ; info(w @ 100)
label_replace(h, "__name__", "late", "", "") or on () label_replace(late, "x", "", "", "")
"""

DELAYED_NAME_REMOVAL = """
abs(early) > -early ; abs(early) > on (x, __name__) -early ; abs(early) > bool -early ; abs(early) + -early
max_over_time((-typed_total)[1m:5s]) ; info(-w) ; abs(early) > 0
count_values by (__name__) ("v", -early)
"""


def queries(text):
    return [query for line in text.strip().splitlines() for query in line.split(" ; ")]


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    features = "--enable-feature=native-histograms,promql-experimental-functions"
    with (
        Prometheus(tmp_path_factory.mktemp("prometheus"), features) as prometheus,
        open_store(tmp_path_factory.mktemp("data")) as store,
    ):
        write(prometheus.url, DATA)
        send(store, DATA)
        yield store, prometheus


def reply(store, query, grid, **settings):
    try:
        with answered(store, query, grid, **settings) as result:
            data = {"resultType": result.kind, "result": json.loads(encoded(result))}
    except ExecutionError as error:
        return {"errorType": "execution", "error": str(error)}
    return {"data": data, "warnings": result.warnings, "infos": result.infos}


@pytest.mark.parametrize("query", queries(INSTANT))
def test_instant(sides, query):
    store, prometheus = sides
    theirs = prometheus.post("/api/v1/query", data={"query": query, "time": 15.5}).json()
    assert difference(query, reply(store, query, Grid.instant(15_500)), theirs) is None


@pytest.mark.parametrize("query", queries(RANGE))
def test_range(sides, query):
    store, prometheus = sides
    theirs = prometheus.post(
        "/api/v1/query_range", data={"query": query, "start": 0, "end": 1025, "step": 10}
    )
    assert difference(query, reply(store, query, Grid.range(0, 1_025_000, 10_000)), theirs.json()) is None


def values(store, query, time_ms=15_500):
    return [float(one["value"][1]) for one in reply(store, query, Grid.instant(time_ms))["data"]["result"]]


@pytest.mark.parametrize(
    ("query", "right"),
    [
        ("histogram_quantile(0.1, with_nan)", 0.5**0.5),
        ("histogram_quantile(0.5, nan_custom)", -0.5),
        ("timestamp(early @ 5 offset -6s)", 10),
        ("timestamp(late @ 1400 offset 390s)", 1010),
        ("-histogram_count(k + k)", -10),
        ('count(info(w{own=""} offset 10m, {d="D"}))', 1),
        ('count(info(w{own=""} @ 100, {d="D"}))', 1),
    ],
)
def test_right_where_prometheus_3_5_is_wrong(sides, query, right):
    assert values(sides[0], query, 700_000 if "info" in query else 15_500) == [pytest.approx(right)]


@pytest.mark.parametrize(
    ("query", "right"),
    [
        ("mad_over_time(gappy[1m])", [NAN]),
        ("histogram_fraction(0.5, 1.5, c_bucket)", [2.5 / 6]),
        ("histogram_fraction(-3, 2, k_negative)", [0.5]),
        ("histogram_count(k + k_negative) or histogram_count(sum(relaid))", [9]),
        ("histogram_quantile(0.5, k + k_negative)", [2 * 4.5 / 7]),
        ("sum(histogram_count(irate(relaid[1m])))", [2]),
        ("histogram_count(increase(h[1m]))", [3 * (10 + 5 + 5.5) / 10]),
        ('count(info(w, {d="D"}))', [2]),
        ('sort(histogram_quantiles(c_bucket, "q", 0.5, scalar(early) / 8))', [0.75, 4 / 3]),
        ("vector(min_of(max_of(NaN, Inf), step() + range() + end() - start() + 1))", [1]),
        ("histogram_count(exact_zeros </ 0)", [0]),
        ("histogram_count(exact_zeros >/ 0)", [3]),
        ("sum(m > on (i) group_left fill_right(3) m{i=~'.'})", [4]),
    ],
)
def test_what_prometheus_changed_after_3_5(sides, query, right):
    assert values(sides[0], query) == pytest.approx(right, nan_ok=True)


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("topk(NaN, nothing)", "Parameter value is NaN"),
        ("limit_ratio(NaN, nothing)", "Ratio value is NaN"),
        ("m > on () early * 100", "many-to-one matching must be explicit"),
        ("m > on () group_left (i, text) early * 100", "grouping labels must ensure unique matches"),
        ('histogram_quantiles(h, "q", 1, 1)', "same labelset"),
        ('info(w, {__name__="untimely"})', "this should be an info metric, with float samples"),
        ("h[1m] anchored", "anchored modifier is not supported with histograms"),
        ("rate((-h)[30s:5s])", "is not a counter"),
        ("early </ 1", "float </ float"),
        (
            "histogram_quantile(0.5, -c_bucket)",
            "histogram_quantile), from buckets 2 to +Inf, with a max diff of 4, over 1 samples "
            "from 1970-01-01T00:00:15Z to 1970-01-01T00:00:15Z (1:25)",
        ),
    ],
)
def test_newer_complaints(sides, query, complaint):
    found = reply(sides[0], query, Grid.instant(15_500))
    assert complaint in found.get("error", " ".join([*found.get("warnings", ()), *found.get("infos", ())]))


@pytest.mark.parametrize("query", ["-{}", 'label_replace({}, "__name__", "z", "", "")'])
def test_series_that_take_turns_become_one(sides, query):
    found = reply(sides[0], query.format('{__name__=~"early|late"}'), Grid.range(0, 1_000_000, 500_000))
    assert [[time for time, _ in one["values"]] for one in found["data"]["result"]] == [[0, 1000]]


@pytest.mark.parametrize(
    ("query", "right"),
    [
        ("early[10s] anchored", [[2, "1"], [10, "2"], [12, "2"]]),
        ("early[5s] smoothed offset 5s", [[2, "1.2"], [7, "1.7"]]),
    ],
)
def test_a_range_has_samples_on_its_edges(sides, query, right):
    assert [one["values"] for one in reply(sides[0], query, Grid.instant(12_000))["data"]["result"]] == [
        right
    ]


def test_a_duration_may_be_invalid_for_one_query(sides):
    with pytest.raises(BadInputError, match="1:12: parse error: duration must be greater than 0"):
        reply(sides[0], "rate(early[step()])", Grid.instant(0))


@pytest.mark.parametrize(
    "histograms", ["sum(relaid)", "increase(relaid[20s:5s])", "sum_over_time(relaid[1m])", "rate(level[1m])"]
)
def test_a_count_does_not_depend_on_what_surrounds_it(sides, histograms):
    alone, within = (
        reply(sides[0], query.format(histograms), Grid.instant(15_500))
        for query in ("histogram_count({})", "1 * histogram_count({})")
    )
    assert alone["data"]["result"] or alone["warnings"]
    assert (within["data"], len(within["warnings"])) == (alone["data"], len(alone["warnings"]))


def test_delayed_name_removal(sides, tmp_path):
    features = "--enable-feature=native-histograms,promql-experimental-functions,promql-delayed-name-removal"
    with Prometheus(tmp_path, features) as prometheus:
        write(prometheus.url, DATA)
        for query in queries(DELAYED_NAME_REMOVAL):
            theirs = prometheus.post("/api/v1/query", data={"query": query, "time": 15.5}).json()
            ours = reply(sides[0], query, Grid.instant(15_500), delayed_name_removal=True)
            assert theirs["data"]["result"], query
            assert difference(query, ours, theirs) is None, query


@pytest.mark.parametrize("query", ["finest", "extreme", "k", "rate(typed_total[1m])", "m / 3e6", "time()"])
def test_replies_are_the_same_bytes(sides, query):
    store, prometheus = sides
    theirs = prometheus.post(
        "/api/v1/query_range", data={"query": query, "start": 0.25, "end": 30, "step": 7.25}
    )
    with answered(store, query, Grid.range(250, 30_000, 7250)) as result:
        assert b'"result":' + encoded(result) + b"}" in theirs.content


def test_a_value_that_a_pattern_cut_within_a_character_can_be_replaced_again(sides):
    cut = r'label_replace(label_replace(vector(1), "x", "é", "", ""), "a", "$1", "x", "(\\C).*")'
    assert values(sides[0], f'count(label_replace({cut}, "b", "$1", "a", "(.*)"))') == [1]
