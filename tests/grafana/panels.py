"""Loads a dashboard as Grafana would, from any server with Prometheus's API."""

import re

from benchmarks.dashboards import Dashboard


def answer(server, read):
    reply = server.get(f"/api/v1/{read.endpoint}", params=read.parameters)
    assert reply.status_code == 200, f"{read.name}: {reply.text}"
    assert "warnings" not in reply.json(), read.name
    return reply.json()["data"]


def load(server, name, start_ms, end_ms, **chosen):
    """Each variable's options, and each panel's series."""
    dashboard = Dashboard(name, start_ms, end_ms)
    options = dashboard.load_variables(lambda read: answer(server, read), chosen)
    panels = {}
    for panel, read in dashboard.reads():
        panels.setdefault(re.sub("^timeseries", "chart", panel), []).extend(answer(server, read)["result"])
    return options, panels


def empty(panels):
    """Those that show no number."""
    return [
        title for title, result in panels.items() if all(v == "NaN" for s in result for _, v in _points(s))
    ]


def shown(result, *labels, at_ms=None):
    """Each series' last value, or that at a time, by these labels."""
    values = [
        (tuple(series["metric"].get(label, "") for label in labels), float(value))
        for series in result
        for seconds, value in (_points(series) if at_ms else _points(series)[-1:])
        if at_ms in (None, seconds * 1000)
    ]
    assert len(dict(values)) == len(values), values
    return {key[0] if len(key) == 1 else key: value for key, value in values}


def number(result):
    return shown(result)[()]


def lasts(result):
    return [float(_points(series)[-1][1]) for series in result]


def _points(series):
    return series.get("values") or [series["value"]]
