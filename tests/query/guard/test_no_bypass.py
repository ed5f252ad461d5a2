"""A route that reads stored data past the guard fails here, without anybody listing it."""

import ast
import re
from pathlib import Path

from promlake.common.units import now_ms
from promlake.server.api import ROUTERS
from tests.query.guard.support import reconfigure
from tests.support.remote_write import Exemplar, Metadata, Series, write
from tests.support.server import Server

ROOT = Path(__file__).parents[3]


def test_only_the_guard_opens_a_reader():
    openers = {
        path.parent.relative_to(ROOT).as_posix()
        for folder in ("server", "rules", "query")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "reader" and "store" in ast.unparse(node.value)
    }
    # The commands serve nobody. Ray's tasks do part of a read that the guard has admitted.
    assert openers - {"server/commands", "query/cluster"} == {"query/guard"}


def test_with_every_read_blocked_no_route_reveals_stored_data(tmp_path):
    time_ms, selector = now_ms(), '{job="j"}'
    params = {"match[]": selector, "start": time_ms // 1000 - 60, "end": time_ms // 1000 + 60, "step": 1}
    paths = [
        re.sub(r"\{.*\}", "__name__", route.path)
        for router in ROUTERS
        for route in router.routes
        if "GET" in route.methods
    ]

    def revealing():
        return {
            path
            for path in paths
            for query in (selector, "SELECT * FROM series")
            if "canary" in server.get(path, {**params, "query": query}).text
        }

    (tmp_path / "config.yaml").write_text("")
    with Server(tmp_path / "data", "--config", tmp_path / "config.yaml") as server:
        labels = {"__name__": "canary", "job": "j", "canary": "canary"}
        exemplar = Exemplar(time_ms, 1, {"trace": "canary"})
        write(server.url, [Series(labels, [(time_ms, 1)], [exemplar], Metadata("gauge", "canary"))])
        open_routes = [
            "series",
            "labels",
            "metadata",
            "query",
            "query_range",
            "query_exemplars",
            "status/tsdb",
            "sql",
        ]
        assert revealing() >= {"/federate", *(f"/api/v1/{route}" for route in open_routes)}
        reconfigure(server, blocked_reads=[{"pattern": "^"}])
        assert revealing() == set()
