"""What a team's view costs a query, beside the same matcher typed by hand."""

import http.client
import statistics
from contextlib import closing
from urllib.parse import urlencode

import yaml

from promlake.common.units import MINUTE_MS
from promlake.server.demo.fleet import Fleet

from .bench import Bench
from .clients import range_read
from .contenders import Contender, Promlake
from .feeding import preload, start_before_now
from .results import figure
from .usage import cpu_seconds

_MATCHER = 'gpu=~"0|1|2|3"'
# The place of the typed matcher is marked.
_QUERIES = {
    "One node's panel": 'max by (gpu) (DCGM_FI_DEV_GPU_UTIL{Hostname="%(node)s",%(typed)s})',
    "The fleet's rate": "sum by (gpu) (rate(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{%(typed)s}[5m]))",
}


def run(bench: Bench) -> None:
    nodes, minutes = bench.sized("nodes", 2, 16, 200), bench.sized("minutes", 5, 30, 60)
    rounds, requests = bench.sized("rounds", 1, 5, 7), bench.sized("requests", 100, 200, 200)
    start_ms = start_before_now(minutes * MINUTE_MS)
    end_ms = start_ms + minutes * MINUTE_MS

    def measure(server: Contender) -> None:
        def cost_of(query: str, client: str) -> tuple[float, bytes]:
            typed = query % {"node": node, "typed": _MATCHER if client == "everyone" else ""}
            form = urlencode(range_read(typed, start_ms, end_ms, 15).parameters)
            before = cpu_seconds(server)
            with closing(http.client.HTTPConnection(server.address)) as connection:
                for _ in range(requests):
                    headers = {"Authorization": f"Bearer {client}"}
                    connection.request("GET", f"/api/v1/query_range?{form}", headers=headers)
                    if b'"values"' not in (body := connection.getresponse().read()):
                        raise RuntimeError(f"{typed} got {body[:300]!r}")
            return cpu_seconds(server) - before, body

        def ratio_of(query: str) -> float:
            (viewed, answer), (typed, expected) = (cost_of(query, name) for name in ("team", "everyone"))
            if answer != expected:
                raise RuntimeError(f"the view changes the answer to {query}")
            return viewed / typed

        server.flags += [*server.without_result_cache, "--rate-limits-observe-only"]
        server.start()
        preload(bench, server, Fleet(nodes, start_ms), end_ms)
        node = server.api("label/Hostname/values", {})[0]
        server.flush()
        _turn_on_authentication(server)
        for name, query in _QUERIES.items():
            cost_of(query, "everyone")
            ratio = statistics.median(ratio_of(query) for _ in range(rounds))
            bench.record(figure(name, "times", 1.1), ratio)

    bench.measure(measure, only=[Promlake])


def _turn_on_authentication(server: Contender) -> None:
    clients = [{"name": name, "token": name, "scopes": ["read"]} for name in ("everyone", "team")]
    clients[1]["selector"] = f"{{{_MATCHER}}}"
    (path := server.directory / "auth.yaml").write_text(yaml.safe_dump({"clients": clients}))
    server.stop()
    server.flags += ["--auth-file", str(path)]
    server.start()
    server.finish_starting()
