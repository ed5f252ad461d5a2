"""Data and small tools for the guard's tests. Times are seconds unless a name says otherwise."""

import asyncio
import threading

import orjson
import yaml
from prometheus_client.parser import text_string_to_metric_families

from promlake.query.api.queries import Query
from promlake.query.engine.engine import Grid
from promlake.query.guard.read import Kind, Read
from promlake.query.guard.requester import Requester
from promlake.query.meter import Cost

START = 1_700_000_000 // 3600 * 3600
END = START + 600
PATIENCE_SECONDS = 60
ANYONE = Requester(address="10.0.0.1")

NODES = 200
GPUS = NODES * 8
BUCKETS = NODES * 60
# Takes minutes, on a handful of stored samples.
ENDLESS = "count(count_over_time(count_over_time(vector(1)[1d:1s])[1000d:1s]))"


def fleet():
    """A gauge with 41 samples for each GPU, and enough buckets to make {le!=""} wide."""
    times_ms = range(START * 1000, END * 1000 + 1, 15_000)
    for node in range(NODES):
        target = {"job": "gpu", "instance": f"node-{node:04}"}
        for gpu in range(8):
            yield (
                {"__name__": "gpu_util", "gpu": str(gpu), **target},
                [(ms, node + gpu / 8) for ms in times_ms],
            )
        for bound in range(60):
            yield {"__name__": "latency_bucket", "le": str(bound), **target}, [(END * 1000, bound)]


def reconfigure(server, **settings):
    """For a server started with `--config FILE` first."""
    with open(server.flags[1], "w") as file:
        yaml.safe_dump({"retention": "0", **settings}, file)
    reply = server.post("/-/reload")
    assert reply.status_code == 200, reply.text


def metric(server, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(server.get("/metrics").text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.005)


async def body_of(reply):
    pieces = []

    async def keep(piece):
        pieces.append(piece)

    await reply.send(keep)
    return b"".join(pieces)


async def data_of(reply):
    return orjson.loads(await body_of(reply))["data"]


def query(reads, text, time_ms, timeout_ms=None):
    return reads.serve(
        ANYONE, Query(reads.results, reads.provisional, text, Grid.instant(time_ms)), timeout_ms
    )


class ScriptedRead(Read):
    """Estimated at `samples`, and answered by `work(meter)`."""

    def __init__(self, work, samples=0, kind=Kind.REMOTE_READ, text="scripted", ranges=()):
        super().__init__(kind, text)
        self._work, self._samples, self._ranges = work, samples, ranges

    def parse(self):
        return self._ranges

    def estimate(self, attempt):
        return Cost(attempt.series, self._samples)

    def answer(self, attempt):
        return self._work(attempt.meter)


class HeldRead:
    """A read of a chosen price that keeps its thread and its memory until it is let go."""

    def __init__(self, reads, seconds, client=ANYONE, memory_bytes=0, real_samples=0, kind=Kind.REMOTE_READ):
        self.starts = 0
        self.is_working = False
        self._let_go = threading.Event()
        self._memory_bytes = memory_bytes
        self._real_samples = real_samples
        self.task = asyncio.create_task(
            reads.serve(client, ScriptedRead(self._work, int(seconds * 1e8), kind))
        )

    def _work(self, meter):
        self.starts += 1
        meter.reserve(self._memory_bytes)
        meter.add_samples(self._real_samples)
        self.is_working = True
        try:
            while not self._let_go.wait(0.005):
                meter.checkpoint()
        finally:
            self.is_working = False
        return [b"done"]

    async def started(self):
        await until(lambda: self.is_working or self.task.done())
        assert self.is_working, self.task.exception()
        return self

    async def finish(self):
        self._let_go.set()
        assert (await self.task).body == b"done"
