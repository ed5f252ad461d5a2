"""Random `kill -9` under concurrent writes: every acknowledged sample must be there once."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb

from promlake.common.units import DAY_MS, now_ms
from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender

from .bench import Bench
from .contenders import Contender, Promlake
from .feeding import lost_samples, start_before_now
from .results import figure

KILLS = figure("Kills")
ACKNOWLEDGED = figure("Samples acknowledged")
LOST = figure("Missing from the Parquet files", "", 0)
DOUBLED = figure("Doubled in the Parquet files", "", 0)
WRONG_IN_PROMQL = figure("Missing or doubled in PromQL, of one metric", "", 0)

_NODES = 12
_COUNT_ROWS = """
    SELECT count(*), count(DISTINCT (fingerprint, ts))
    FROM read_parquet($root || '/samples/*/*/*.parquet', hive_partitioning = true)
    JOIN read_parquet($root || '/series/*/*.parquet', hive_partitioning = true)
    USING (date, metric, series_id)
"""


def run(bench: Bench) -> None:
    kills = bench.sized("kills", 2, 10, 100)

    def measure(server: Contender) -> None:
        # A small head, so that kills also fall within flushes and merges.
        server.flags.append("--head-samples=100000")
        server.start()
        fleet, sender = Fleet(_NODES, start_before_now(20 * DAY_MS), shards=4), Sender(server.write_url)
        enough, chance = threading.Event(), random.Random(0)

        def write() -> None:
            while not enough.is_set() and fleet.now_ms < now_ms():
                sender.send(fleet.scrape())

        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(write)
            try:
                for kill in range(1, kills + 1):
                    before = sender.totals.requests
                    while sender.totals.requests == before and not writing.done():
                        time.sleep(0.01)
                    if writing.done():
                        break
                    time.sleep(chance.uniform(0, 0.5))
                    server.kill()
                    server.start()
                    if kill % 10 == 0 or kill == kills:
                        bench.record(KILLS, kill)
            finally:
                enough.set()
            writing.result()
        bench.record(ACKNOWLEDGED, sender.totals.samples)
        bench.record(WRONG_IN_PROMQL, lost_samples(server, fleet, _NODES))
        server.flush()
        server.stop()
        with duckdb.connect() as connection:
            [(rows, distinct)] = connection.execute(
                _COUNT_ROWS, {"root": str(server.data_directory)}
            ).fetchall()
        bench.record(LOST, abs(sender.totals.samples - distinct))
        bench.record(DOUBLED, rows - distinct)

    bench.measure(measure, only=[Promlake])
