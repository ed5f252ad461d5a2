import numpy as np

from promlake.model.tables import Table
from promlake.storage.head.head import Head
from promlake.storage.wal.records import PointsRecord


def test_ids_that_share_a_bucket_are_told_apart_by_every_high_bit():
    chance = np.random.default_rng(5)
    series = np.array([0, 2**53 - 1, *(7 + (1 << bit) for bit in range(3, 53))])
    ids, ts_ms = chance.choice(series, 3000), np.arange(3000)
    head = Head(10)
    for some in np.split(ts_ms, 3):
        head.append(PointsRecord(Table.SAMPLES, ids[some], some, some / 2, some[0], some[-1]))
    view = head.view
    assert np.array_equal(view.ids()[1:], ids)
    odd = np.arange(1, 3001, 2, dtype=np.int32)
    for rows, is_held in ((view, ts_ms >= 0), (view.take(odd, view.ids()[odd]), ts_ms % 2 == 0)):
        piece = rows.read(series, series, 0, 3000)
        for one, start, end in zip(series, piece.starts, piece.ends, strict=True):
            assert np.array_equal(piece.ts_ms[start:end], ts_ms[is_held & (ids == one)])
    assert view.activity(np.array([7, 0]), 0, 1, first_only=True).astype(bool).tolist() == [False, True]
