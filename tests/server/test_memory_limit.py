"""A running server under `memory_limit`."""

import re

from promlake.common.units import now_ms
from tests.support.remote_write import write
from tests.support.server import Server
from tests.support.waiting import wait_for


def test_series_take_the_reads_memory_and_are_then_refused_by_name(tmp_path):
    config = tmp_path / "promlake.yaml"
    # The cache leaves room for under 100,000 series.
    config.write_text("memory_limit: 512MiB\nsample_cache_size: 78MiB\n")

    def series(numbers, ts_ms):
        return [({"__name__": "many", "i": str(i)}, [(ts_ms, 1.0)]) for i in numbers]

    with Server(tmp_path / "data", "--config", str(config)) as server:
        flags = server.data("/api/v1/status/flags")
        assert (flags["memory-limit"], flags["index-cache-size"]) == ("512MiB", "16MiB")
        assert flags["read-memory"] == "48MiB"
        fitting = int(re.search(r"up to ([\d,]+) active series fit", server.log)[1].replace(",", ""))
        first_ms = now_ms() - 2000

        reply = write(server.url, series(range(fitting + 5), first_ms), check=False)
        assert reply.status_code == 400
        assert f"memory_limit ({fitting:,} active series fit in it)" in reply.text
        assert "Not stored (memory_limit)" in server.log
        write(server.url, series(range(10), first_ms + 1000))
        assert server.query('count(many{i=~"1|2"})')["result"][0]["value"][1] == "2"
        uses = server.data("/api/v1/status/limits")
        assert [use["setting"] for use in uses if use["series"] >= use["limit"]] == ["memory_limit"]
        wait_for(lambda: "promlake_read_memory_limit_bytes 3.3554432e+07" in server.get("/metrics").text)

        # The running caches keep their sizes, so a reload cannot hand their memory to reads.
        config.write_text("memory_limit: 4GiB\nread_memory: 1GiB\n")
        reply = server.post("/-/reload")
        assert reply.status_code == 500 and "more than memory_limit, which is 512MiB" in reply.text
