"""Templates must expand exactly as in Prometheus, so promtool judges what they expand to."""

import contextlib
import subprocess
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from promlake.rules.templates.template import Template
from promlake.rules.templates.values import AlertData, Sample, TemplateError
from tests.support.requirements import require_peer

LABELS = {"instance": "gpu-7.pod.example:9400", "job": "dcgm exporter", "Hostname": 'né "x"\t', "n": "12.5"}
PEERS = [
    Sample({"__name__": "peer", "id": name}, value) for name, value in [("b", 1.5), ("a", 2e6), ("c", 0.0)]
]
QUERIES = {"sort(peer)": sorted(PEERS, key=lambda s: s.value), "missing": [], "1+1": [Sample({}, 2.0)]}
VALUES = [0.0, 1.0, -1.0, 0.5, 59.99, 60.0, 999.96, 1024.0, 86400.0, -90061.5, 123456.0, 1234567.0, 0.0001]
VALUES += [
    0.00001234,
    1e-30,
    1435065584.128,
    1700000000.5,
    2.5,
    1 / 3,
    float("nan"),
    float("inf"),
    -float("inf"),
]

DIRECTIVES = ".2f .0f f 8.1f -8.1f 08.2f +.1f e .3E g .3g G v .2v 10v d s .f"
DIRECTIVES += " #.0f #.3g #v +v +08.2e x .2X .0x b F [1]f .[1]f [2]f"
NUMBER_TEMPLATES = [
    "{{ $value }} {{ .Value }} {{ print $value $value }}",
    *(f"{{{{ $value | humanize{kind} }}}}" for kind in ("", "1024", "Duration", "Percentage", "Timestamp")),
    *(f'[{{{{ printf "%{directive}" $value }}}}]' for directive in DIRECTIVES.split()),
    "{{ if gt $value 1.0 }}big{{ else if lt $value 0.0 }}"
    "negative{{ else if $value }}small{{ else }}0{{ end }}",
    "{{ ge $value 1.0 }} {{ le $value 1.0 }} {{ eq $value 0.0 1.0 }} {{ ne $value $value }}",
    '{{ $value | printf "%.1f" | humanize }}',
]
LAYOUT = "January Jan Janet 01 1 2006 06 _2006 Monday Mon Month 02 _2 2 002 __2 15 03 3 04 4 05 5 PM pm MST"
LAYOUT += " -0700 -07:00 -07 -070000 -07:00:00 Z0700 Z07:00 05.000 05,00 05.999 .000000000 .01 %d 789"
TIME_METHODS = (
    "String,Unix,UnixMilli,UnixMicro,UnixNano,Year,Month,Month.String,Day,YearDay,Weekday,Hour,Minute,Second,"
    "Nanosecond,IsZero,Location,Local.Unix,Add 3600000000000,Add -1.5e9,AddDate 1 -14 31,Round 60e9,"
    "Truncate 604800e9,Sub $u,After $u,Before $u,Equal $u,Compare $u"
)
DURATION_METHODS = "Abs,Hours,Minutes,Seconds,Milliseconds,Microseconds,Nanoseconds,Round 1e9,Truncate 60e9"
TIME_TEMPLATES = [
    '{{ toTime $value }} {{ (toTime $value).Format "15:04" }} {{ "Jan 2" | (toTime $value).UTC.Format }}',
    '{{ (toTime $value).Format "' + LAYOUT + '" }}',
    *("{{ $u := toTime 90 }}{{ (toTime $value)." + method + " }}" for method in TIME_METHODS.split(",")),
    *("{{ ((toTime $value).Sub (toTime 0.001))." + method + " }}" for method in DURATION_METHODS.split(",")),
    '{{ $t := toTime $value }}{{ printf "%02d %s %v %q %d" $t.Month $t.Month $t.Weekday $t $t.Weekday }}',
    "{{ $t := toTime $value }}{{ eq $t.Month 1 }} {{ $t.Sub (toTime 0) | humanizeDuration }}",
]
ONE_O_CLOCK = "1970-01-01 01:00:00.5 +0000 UTC"
TIMES = [0.0, 0.0025, -0.5, 59.99, 90.0, -90061.5, 1435065584.128, 1709251199.9999, 1706702400.0]
TEXT_TEMPLATES = [
    "plain }} text",
    "{{ $labels }} {{ $labels.instance }} [{{ $labels.nothing }}] {{ .Labels.job }} {{ $.Labels.n }}",
    '{{ index $labels "job" }} {{ len $labels }} {{ len $labels.Hostname }} {{ $labels.__name__ }}',
    "{{ $externalLabels.region }} {{ $externalURL }} {{ .ExternalLabels }} {{ .ExternalURL }}",
    "a  {{- $labels.n -}}  \n b {{/* note }} */}}"
    " c {{- /* note */ -}} d {{-3}} {{ 1e3 }} {{ 0x10 }} {{ 010 }}",
    '{{ "a\\tb\\u00e9\\x41\\101\\"" }} {{ `raw\\n"}}` }} {{ true }} {{ not "" }}',
    '{{ printf "%s|%q|%v|%10s|%-16s|%.3s|%x|%%" $labels.job $labels.Hostname 3 "é" "left" "abcde" "hi" }}',
    '{{ printf "%d %05d %+d %x %t %T %s" 42 -42 7 255 true 1.5 }}'
    ' {{ printf "%d" "x" }} {{ printf "a" 1 "b" }}',
    '{{ printf "%s" $labels }} {{ printf "%.2f" $labels.n }} {{ printf "100%" }}',
    '{{ print "a" 1 2 "b" "c" }}{{ println "x" 1 }}',
    "{{ $labels.job | title }} {{ title `a-b_c d.e éa 1x it's a:b x. y` }}"
    " {{ $labels.job | toUpper }} {{ toLower `ÉA` }}",
    "{{ $labels.instance | stripPort }} {{ stripPort `[::1]:80` }} {{ stripPort `::1` }} {{ stripPort `a` }}",
    "{{ $labels.instance | stripDomain }} {{ stripDomain `10.0.0.1:80` }} {{ stripDomain `a.b` }}",
    '{{ reReplaceAll "(.*):(?P<port>\\\\d+)" "${1}x $port $1x $$ $9 $" $labels.instance }}',
    '{{ reReplaceAll "a*" "-" "baac" }} {{ reReplaceAll ":.*" "" $labels.instance }} {{ match "pu" "gpu" }}',
    "{{ and $labels.job $labels.nothing }}"
    '|{{ or $labels.nothing "default" }}|{{ or 1 (first (query "missing")) }}',
    "{{ with $labels.nothing }}no{{ else with $labels.n }}"
    "{{ . }}{{ end }} {{ with $x := 5 }}{{ $x }}{{ end }}",
    "{{ range $name, $text := $labels }}{{ $name }}={{ $text }},{{ end }}{{ range $labels }}{{ . }}{{ end }}",
    '{{ $n := "a" }}{{ if true }}{{ $n := "b" }}{{ $n = "c" }}'
    "{{ end }}{{ $n }}{{ if 1 }}{{ $n = 4 }}{{ end }}{{ $n }}",
    '{{ range query "sort(peer)" }}{{ .Labels.id }}={{ .Value | humanize }} {{ end }}',
    '{{ range $i, $s := query "sort(peer)" | sortByLabel "id" }}'
    '{{ if $i }}, {{ end }}{{ label "id" $s }}{{ end }}',
    '{{ range query "sort(peer)" }}{{ if eq .Value 0.0 }}'
    "{{ continue }}{{ end }}{{ .Value }}{{ break }}{{ end }}",
    '{{ range query "missing" }}x{{ else }}none{{ end }} {{ query "sort(peer)" | len }}',
    '{{ with printf "sort(%s)" "peer" | query }}{{ . | first | value }} {{ (index . 1).Labels.id }}{{ end }}',
    '{{ query "1+1" | first | value }} {{ (query "sort(peer)" | first).Labels }}',
    '{{ parseDuration "1h30m" }} {{ $labels.n | humanizePercentage }}'
    ' {{ humanize 1500 }} {{ slice "abcdef" 1 3 }}',
    '{{ graphLink "up{a=\\"b c\\"}" }} {{ tableLink "up" }}'
    ' {{ urlquery $labels.job "&~*" }} {{ html "<a&\'>" }}',
    "{{ safeHtml `<b>` }}",
    '{{ define "a" }}[{{ . }} {{ $ }}]{{ end }}{{ template "a" $labels.n }}{{ template "a" }}{{ $labels.n }}',
    '{{ template "late" args 1 "b" $labels }}{{ define "late" }}{{ .arg0 }}{{ .arg2.n }}{{ .arg9 }}{{ end }}',
    '{{ range $i := 2 }}{{ block "b" $i }}<{{ $x := . }}{{ $x }}>{{ end }}{{ $i }}{{ end }}'
    '{{ template "b" 7 }}',
    '{{ define "e" }} {{ end }}{{ define "e" }}full{{ end }}{{ define "e" }}{{ end }}{{ template "e" }}',
    '{{ define "r" }}{{ if . }}{{ $s := . }}{{ template "r" slice . 1 }}{{ slice $s 0 1 }}{{ end }}{{ end }}'
    '{{ template "r" "abc" }}',
    '{{ args 1.5 "a" nil }} {{ len (args) }} {{ index (args 1) "arg0" }}'
    " {{ range args 1 2 }}{{ . }}{{ end }}",
    "{{ range 0 }}a{{ else }}b{{ end }}{{ range 3 }}{{ . }}{{ end }}"
    " {{ ($x := 2) }}{{ $x }} {{ 1 | print | }}",
    "{{ 'a' }} {{ '\\n' }} {{ '\\'' }} {{ 'é' }} {{ '\\xff' }}"
    " {{ 1_000 }} {{ 0b11 }} {{ 0o17 }} {{ 0x1p-2 }}",
    "{{ js `a'\"\\<>&=é` $labels.Hostname 1 }} {{ html nil }} {{ toUpper `straße` }} {{ eq true true }}",
    '{{ printf "%[2]s %[1]s %s|%[3]*.[4]*[5]f|%*d|%-*d|" "a" "b" 8 2 1.5 4 1 -3 2 }}',
    '{{ printf "%[3]d %[0]d %[x]d %[1]2d %[1].2d %[" 1 2 }} {{ printf "%*d %.*d %!" "a" 1 -1 2 }}',
    '{{ printf "%c %q %+q %U %#U %#x %#o %O %#b %#06x " 233 233 233 233 233 255 8 8 5 9 }}',
    '{{ printf "%6.3d|%.0d|% d" 7 0 3 }}',
    '{{ printf "%#q %#q %+q %#v % x %#X %# x %.1x %05s" "a" "`" "é" "a" "hi" "hi" "hi" "hi" "a" }}',
    '{{ printf "%#v %q %T %v %d %5t %T" $externalLabels $externalLabels $labels nil nil true (args) }}',
    "{{ if and\n  (eq $labels.n `12.5`)\n  (ne $labels.job ``) }}both{{ end }}",
]


def data_of(value=1.0):
    labels = LABELS | {"__name__": "subject"}
    return AlertData(labels, value, {"region": "eu"}, "http://lake.example/prom", QUERIES.__getitem__)


def series_of(labels, value):
    pairs = ",".join(f"{name}=`{text}`" for name, text in labels.items())
    return {"series": f"{{{pairs}}}", "values": repr(value).replace("nan", "NaN").replace("inf", "Inf")}


@pytest.mark.parametrize(
    ("templates", "values"),
    [(NUMBER_TEMPLATES, VALUES), (TIME_TEMPLATES, TIMES), (TEXT_TEMPLATES, [1.0])],
    ids=["numbers", "times", "text"],
)
def test_expansion_matches_promtool(tmp_path, templates, values):
    rules = [
        {"alert": f"A{number}", "expr": "subject", "annotations": {"text": source}}
        for number, source in enumerate(templates)
    ]
    tests = [
        {
            "input_series": [series_of(s.labels, s.value) for s in (data_of(value), *PEERS)],
            "external_labels": data_of().external_labels,
            "external_url": data_of().external_url,
            "alert_rule_test": [
                {
                    "eval_time": "0s",
                    "alertname": f"A{number}",
                    "exp_alerts": [
                        {
                            "exp_labels": LABELS,
                            "exp_annotations": {"text": Template(source).expand(data_of(value))},
                        }
                    ],
                }
                for number, source in enumerate(templates)
            ],
        }
        for value in values
    ]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]}))
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": tests}))
    command = [require_peer("promtool"), "test", "rules", "tests.yml"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ toDuration 1800 }} {{ toDuration `-0.0015` }} {{ toDuration 1e-6 }}", "30m0s -1.5ms 1µs"),
        ("{{ (toDuration $value).Seconds }} {{ toDuration 90061.25 }}", "1 25h1m1.25s"),
        ("{{ now }} {{ (now | toTime).Add (`-1h` | parseDuration | toDuration) }}", f"7200.5 {ONE_O_CLOCK}"),
        ("{{ urlQueryEscape `a b&c=é/~` }}", "a+b%26c%3D%C3%A9%2F~"),
    ],
)
def test_functions_that_are_newer_than_promtool(source, text):
    assert Template(source).expand(replace(data_of(), time_ms=7_200_500)) == text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('{{ define "x" }}a{{ end }}{{ block "x" . }}b{{ end }}', "template 'x' is defined twice"),
        ('{{ define "x" }}{{ $labels }}{{ end }}', "undefined variable $labels"),
        ('{{ if 1 }}{{ define "x" }}{{ end }}{{ end }}', "define cannot be inside"),
        ('{{ range 1 }}{{ block "x" . }}{{ break }}{{ end }}{{ end }}', "break is outside a range"),
        ("{{ template x }}", "template needs a name in quotes"),
        ("{{ print 'text' }}", "put text in double quotes"),
        ('{{ block "x" . }}' * 5_000, "nested more than 32"),
        ("{{ $value | humanise }}", "unknown function 'humanise'; did you mean 'humanize'?"),
        ("{{ $label.job }}", "undefined variable $label; did you mean '$labels'?"),
        ("{{ if 1 }}{{ $x := 1 }}{{ end }}{{ $x }}", "undefined variable $x"),
        ("{{ $labels.job", "a {{ has no }}"),
        ("{{ $value }%", "cannot read '}%'"),
        ("{{ if $value }}a", "if has no {{ end }}"),
        ("a{{ end }}", "{{ end }} has no if"),
        ("{{ break }}", "break is outside a range"),
        ('{{ match "\\d" "1" }}', "bad escape"),
        ("{{ }}", "expected a value"),
        ("{{ " + "(" * 50_000 + " }}", "nested more than 32"),
        ("{{ if 1 }}" * 5_000, "nested more than 32"),
        ("{{ 1 " + "| print " * 5_000 + "}}", "nested more than 32"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_fail_at_load(source, message):
    with pytest.raises(TemplateError) as caught:
        Template(source)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ if gt $value 10 }}x{{ end }}", "incompatible types for comparison (write 10.0"),
        ('{{ query "missing" | first }}', "no elements"),
        ("{{ $labels.job | humanize }}", "can't convert 'dcgm exporter'"),
        ("{{ humanize 1 2 }}", "wrong number of arguments for humanize"),
        ("{{ and }}", "wrong number of arguments for and"),
        ("{{ $value $value }}", "is no function"),
        ('{{ $value.Format "x" }}', "Format is not a method of float64"),
        ("{{ (toTime 1).Format 1 }}", "Format takes (string)"),
        ("{{ (toTime 1).AddDate 99999 0 0 }}", "outside the years"),
        ("{{ toTime `NaN` }}", "too many for a time"),
        ('{{ template "x" }}', "template 'x' is not defined"),
        ('{{ block "x" . }}{{ with 1 }}{{ template "x" }}{{ end }}{{ end }}', "more than 100 levels"),
        ("{{ range 100000000000 }}{{ end }}", "more than 100,000 steps"),
        ("{{ $x := 1 }}{{ range 99 }}{{ $x = args $x }}{{ end }}", "more than 32 levels"),
        ("{{ $x := 1 }}{{ range 30 }}{{ $x = args $x $x }}{{ end }}{{ $x }}", "longer than 262,144"),
        ("{{ .Nothing }}", "can't evaluate field Nothing"),
        ('{{ match "(" "a" }}', "not a regular expression"),
        ("{{ range $labels }}" * 12 + "{{ end }}" * 12, "more than 100,000 steps"),
        ('{{ $x := "ab" }}' + "{{ $x = print $x $x }}" * 60, "longer than 262,144"),
        ('{{ $x := "&" }}' + "{{ $x = html $x $x }}" * 60, "longer than 262,144"),
        ('{{ range $labels }}{{ printf "%99999s" . }}{{ end }}', "wrote more than"),
    ],
    ids=lambda text: text[:30],
)
def test_a_failure_for_one_alert_becomes_the_text(source, message):
    text = Template(source).expand(data_of())
    assert text.startswith("<error expanding template: ") and message in text


WORDS = (
    "if else end range with break $ $x $labels $value .Labels . .a := = , | ( ) 1 -2.5 `a` `%5.1q` nil true"
)
WORDS += " eq lt and or not len index slice print printf humanize humanizeTimestamp first label sortByLabel"
WORDS += ' reReplaceAll title stripDomain parseDuration - " /* */ }} {{'
WORDS += " define template block args toTime toDuration .Add .Round .Month js call `%[2]*c%#x` 'a' 9e18"


@given(st.lists(st.lists(st.sampled_from(WORDS.split()), min_size=1, max_size=4), max_size=3))
def test_any_template_is_refused_or_expands(actions):
    with contextlib.suppress(TemplateError):
        template = Template("".join("{{ " + " ".join(words) + " }}" for words in actions))
        assert isinstance(template.expand(data_of()), str)
