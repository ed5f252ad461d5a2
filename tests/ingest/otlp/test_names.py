import pytest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from promlake.ingest.otlp.names import InvalidNameError, labels_of, metric_name, text_of


@pytest.mark.parametrize(
    ("name", "unit", "kind", "expected"),
    [
        ("http.server.duration", "s", "histogram", "http_server_duration_seconds"),
        ("io", "By", "counter", "io_bytes_total"),
        ("total.io_bytes", "By", "counter", "io_bytes_total"),
        ("requests", "{request}", "counter", "requests_total"),
        ("load", "1", "gauge", "load_ratio"),
        ("ratio.of.load", "1", "gauge", "of_load_ratio"),
        ("queued", "1", "sum", "queued"),
        ("speed", "By/s", "gauge", "speed_bytes_per_second"),
        ("train.speed", "{token}/s", "gauge", "train_speed_per_second"),
        ("cost", "$/{gpu}", "gauge", "cost"),
        ("flow", "odd unit/fortnight", "gauge", "flow_odd_unit_per_fortnight"),
        ("3d..model__size", "", "gauge", "_3d_model_size"),
        ("job:größe", "%", "gauge", "job:gr_e_percent"),
    ],
)
def test_metric_names(name, unit, kind, expected):
    assert metric_name(name, unit, kind == "counter", kind == "gauge") == expected


def attributes(**values):
    return [KeyValue(key=key, value={"string_value": value}) for key, value in values.items()]


def test_label_names_and_collisions():
    given = {"a_b": "2", "a.b": "1", "9z": "x", "_p": "y", "__q": "z", "a..c": "w", "__name__": "other"}
    assert labels_of(attributes(**given)) == {
        "a_b": "1;2",
        "key_9z": "x",
        "key_p": "y",
        "__q": "z",
        "a__c": "w",
    }


@pytest.mark.parametrize("name", ["", "...", "損失"])
def test_a_name_of_which_nothing_is_left(name):
    with pytest.raises(InvalidNameError, match="rename"):
        metric_name(name, "s", True, False)
    with pytest.raises(InvalidNameError, match="rename"):
        labels_of(attributes(**{name: "x"}))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({}, ""),
        ({"bool_value": False}, "false"),
        ({"int_value": -7}, "-7"),
        ({"double_value": 2.0}, "2"),
        ({"double_value": 3e-4}, "0.0003"),
        ({"double_value": 1e-7}, "1e-7"),
        ({"bytes_value": b"\xff\x00"}, "/wA="),
        ({"array_value": {"values": [{"string_value": "a"}, {"double_value": 1}, {}]}}, '["a",1,null]'),
        ({"kvlist_value": {"values": attributes(b="1", a="2")}}, '{"a":"2","b":"1"}'),
    ],
)
def test_attribute_values(value, text):
    assert text_of(AnyValue(**value)) == text
