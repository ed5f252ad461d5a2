"""The SQL that merges writers, against the rule written out plainly."""

import random

import pyarrow as pa
import pytest

from promlake.common.units import DAY_MS, MINUTE_MS
from promlake.model.tables import Table
from promlake.query.sql.database import open_database
from promlake.query.sql.merging import Share, merged_rows
from tests.support.ha_cases import CASES


def merged(groups, times):
    """Each time that is kept, with its writer."""
    teams = {}
    for writer, group in enumerate(groups):
        kept = teams.setdefault(group or writer, {})
        followed = list(kept)
        for ms in times[writer]:
            spacing_ms = min([5 * MINUTE_MS, *(abs(ms - own) for own in times[writer] if own != ms)])
            if all(abs(ms - other) >= spacing_ms for other in followed):
                kept[ms] = writer
    return {ms: writer for kept in reversed(teams.values()) for ms, writer in kept.items()}


def merged_in_sql(connection, groups, times):
    """`times` has, for each series, each writer's times."""
    shares = []
    for writer, group in enumerate(groups):
        points = [{"key": key, "ms": ms} for key, by_writer in times.items() for ms in by_writer[writer]]
        connection.register(f"points_{writer}", pa.Table.from_pylist(points))
        connection.execute(f"""CREATE TABLE rows_{writer} AS
            SELECT make_timestamptz(ms * 1000) AS ts, ts::DATE AS date, hour(ts) AS hour, 'm' AS metric,
                key + 1000 * {writer} + 10000 * day(ts) AS series_id, {writer} AS value
            FROM points_{writer}""")
        series = f"(SELECT date, metric, series_id, series_id % 1000 AS fingerprint FROM rows_{writer})"
        shares.append(Share(group, f"rows_{writer}", series))

    return merged_rows(Table.SAMPLES, shares, "true")


def test_the_cases_of_the_ha_rule():
    def in_ms(times):
        return [19792 * DAY_MS + (time - 50) * 1000 for time in times]

    connection, cases = open_database(), dict(enumerate(CASES.values()))
    times = {key: [in_ms(followed), in_ms(other)] for key, (followed, other, _) in cases.items()}
    rows = merged_in_sql(connection, ["pair", "pair"], times)
    assert connection.execute(
        f"SELECT series_id % 1000, value, epoch_ms(ts) FROM {rows} ORDER BY ALL"
    ).fetchall() == [
        (key, writer, ms)
        for key, (followed, _, kept) in cases.items()
        for writer, times in enumerate([followed, kept])
        for ms in in_ms(times)
    ]


@pytest.mark.parametrize("midnight_ms", [0, 19792 * DAY_MS])
@pytest.mark.parametrize("groups", [[None, None, None], ["g", "g"], ["g", "g", "g", None, "h", "h"]], ids=str)
def test_writers_are_merged_by_the_rule(groups, midnight_ms):
    generator, connection = random.Random(len(groups)), open_database()
    # Few distinct times make many ties, and each series has its own scale and its own writers.
    times = {
        key: [
            [
                midnight_ms + step * unit_ms
                for step in generator.sample(range(-30, 30), generator.choice([0, 2, 25]))
            ]
            for _ in groups
        ]
        for key, unit_ms in enumerate([1, 15_000, MINUTE_MS, 5 * MINUTE_MS] * 20)
    }
    rows = merged_in_sql(connection, groups, times)
    assert connection.execute(
        f"SELECT series_id % 1000, epoch_ms(ts), value FROM {rows} ORDER BY ALL"
    ).fetchall() == [
        (key, *point)
        for key, by_writer in times.items()
        for point in sorted(merged(groups, by_writer).items())
    ]
    ids = f"SELECT DISTINCT count(DISTINCT series_id) FROM {rows} GROUP BY date, series_id % 1000"
    assert connection.execute(ids).fetchall() == [(1,)]
