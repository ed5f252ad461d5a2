"""What requests with different views must not share."""

import asyncio

import numpy as np
import orjson

from promlake.model.batch import Points, WriteBatch
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelRows
from promlake.model.tables import Table
from promlake.query.api.queries import Query
from promlake.query.engine.engine import Grid
from promlake.query.engine.provisional import PROVISIONAL_NOTE, Layer
from promlake.query.guard.requester import Requester
from promlake.query.guard.view import View
from tests.query.guard.support import END, GPUS, HeldRead, body_of, until


def ask_together(reads, text, filters, busy_threads=0):
    async def ask(text_of_view):
        client = Requester(identity="grafana", view=View((text_of_view,)) if text_of_view else None)
        read = Query(reads.results, reads.provisional, text, Grid.instant(END * 1000))
        reply = orjson.loads(await body_of(await reads.serve(client, read)))
        return [int(each["value"][1]) for each in reply["data"]["result"]], reply.get("infos", [])

    async def ask_all():
        # Every thread is taken, so that none ends before the last has arrived.
        held = [await HeldRead(reads, 0).started() for _ in range(busy_threads)]
        answers = asyncio.gather(*map(ask, filters))
        await until(lambda: not held or len(reads.ledger.running) == len(held) + len(filters))
        await asyncio.gather(*(read.finish() for read in held))
        return await answers

    return asyncio.run(ask_all())


def test_only_requests_with_one_view_share_a_run(make_reads, registry):
    reads = make_reads(is_remote=True)  # So that none is answered at once.
    answers = ask_together(reads, "count(gpu_util)", ["", '{gpu="0"}', '{gpu=~"1|2"}', '{gpu="0"}'], 16)
    assert [values for values, _ in answers] == [[GPUS], [GPUS // 8], [GPUS // 4], [GPUS // 8]]
    assert registry.get_sample_value("promlake_reads_shared_total") == 1


def test_provisional_results_and_their_note_keep_to_the_view(make_reads):
    reads, labels = make_reads(), LabelRows.from_dicts([{"__name__": "open", "team": team} for team in "ab"])
    points = Points(np.arange(2, dtype=np.int32), np.full(2, END * 1000), np.array([1.0, 2.0]))
    batch = WriteBatch(fingerprints_of(labels), labels.take, {Table.SAMPLES: points})
    reads.provisional.publish("rule", ["open"], [Layer(END * 1000, [batch])])
    answers = ask_together(reads, "sum(open)", ["", '{team="b"}', '{team="c"}'])
    assert answers == [([3], [PROVISIONAL_NOTE]), ([2], [PROVISIONAL_NOTE]), ([], [])]
