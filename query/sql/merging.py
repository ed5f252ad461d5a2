"""SQL that makes one series of those that have the same fingerprint at several writers.

Which series are shared is found in the query itself, from the series files, so that a filter on the metric
narrows that search too. Rows of all other series pass straight through. A shared series takes the lowest of
its ids on each date.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from promlake.common.units import HOUR_MS
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.tables import Table

from .scans import ROW_KEY, SERIES_COLUMNS, first_by, payload_columns, rest_of_key

_BY_SERIES = "USING (date, metric, series_id)"


class Share(NamedTuple):
    """One writer's part of a view, and its series on the dates concerned, both as SQL."""

    group: str | None
    content: str
    series: str


def margin_ms(groups: Sequence[str | None]) -> int:
    """How far outside a range the samples lie that decide which are kept within it."""
    return LONGEST_SPACING_MS * max(_ranks(groups), default=0)


def merged_rows(table: Table, shares: Sequence[Share], near: str) -> str:
    """`near` is a condition on `ts` that holds for the range and its margin."""
    if table is Table.EXEMPLARS:  # They are events, so a pair's are all kept, as any two writers' are.
        shares = [share._replace(group=None) for share in shares]
    groups = [share.group for share in shares]
    ranks, teams = _ranks(groups), _teams(groups)
    shared = _shared_series(shares, across_dates=any(ranks))
    payload = payload_columns(table)
    key = "date, hour, metric, merged_id, ts"

    def followed(series: str) -> str:
        """The rows of these series, with one writer of each pair followed at a time."""
        kept = ""
        for rank in range(max(ranks) + 1):
            tagged = " UNION ALL ".join(
                f"SELECT *, {teams[writer]} AS team FROM {share.content}"
                for writer, share in enumerate(shares)
                if ranks[writer] == rank
            )
            rows = f"(FROM ({tagged}) JOIN {series} {_BY_SERIES} WHERE {near})"
            kept = f"(FROM {kept} UNION ALL {_filling_gaps(kept, rows)})" if rank else rows
        return kept

    branches = [f"SELECT {ROW_KEY}, {', '.join(payload)} FROM {_unshared(shares, shared)}"]
    if any(ranks):
        rows = followed(f"(FROM {shared} WHERE NOT is_contested)")
        branches.append(f"SELECT {key}, {', '.join(payload)} FROM {rows}")
    if len(set(teams)) > 1:
        rows = followed(f"(FROM {shared} WHERE is_contested)")
        firsts = first_by("team", payload)
        branches.append(f"SELECT {key}, {firsts} FROM {rows} GROUP BY {key}{rest_of_key(table)}")
    return f"({' UNION ALL '.join(branches)})"


def merged_series(shares: Sequence[Share]) -> str:
    shared = _shared_series(shares, across_dates=False)
    return (
        f"(SELECT {SERIES_COLUMNS} FROM {_unshared(shares, shared)} UNION ALL"
        " SELECT date, metric, merged_id, any_value(fingerprint), any_value(labels)"
        f" FROM {_together(shares)} JOIN {shared} {_BY_SERIES} GROUP BY date, metric, merged_id)"
    )


def _ranks(groups: Sequence[str | None]) -> list[int]:
    """For each writer, how many of its group come before it."""
    seen: Counter[str | None] = Counter()
    ranks = []
    for group in groups:
        ranks.append(seen[group] if group else 0)
        seen[group] += 1
    return ranks


def _teams(groups: Sequence[str | None]) -> list[int]:
    """For each writer, the number of the first in its group."""
    return [groups.index(group) if group else writer for writer, group in enumerate(groups)]


def _shared_series(shares: Sequence[Share], across_dates: bool) -> str:
    """A row for each date and id. It `is_contested` unless its writers are all of one pair.

    Pairs are compared across dates, by `merged_key`, for their samples near midnight.
    """
    teams = _teams([share.group for share in shares])
    series = " UNION ALL ".join(
        f"SELECT date, metric, series_id, fingerprint, {writer} AS writer, {teams[writer]} AS team"
        f" FROM {share.series}"
        for writer, share in enumerate(shares)
    )
    alike = f"(PARTITION BY {'' if across_dates else 'date, '}metric, fingerprint)"
    return f"""(
        SELECT date, metric, series_id, min(series_id) OVER alike AS merged_key,
            min(series_id) OVER (PARTITION BY date, metric, fingerprint) AS merged_id,
            min(team) OVER alike < max(team) OVER alike AS is_contested
        FROM (SELECT DISTINCT * FROM ({series})) WINDOW alike AS {alike}
        QUALIFY min(writer) OVER alike < max(writer) OVER alike)"""


def _together(shares: Sequence[Share]) -> str:
    return "(" + " UNION ALL ".join(f"FROM {share.content}" for share in shares) + ")"


def _unshared(shares: Sequence[Share], shared: str) -> str:
    # DuckDB passes a filter on to both sides of this join, but to only one side of an ANTI JOIN.
    return f"(FROM {_together(shares)} LEFT JOIN {shared} {_BY_SERIES} WHERE merged_id IS NULL)"


def _filling_gaps(followed: str, offered: str) -> str:
    """The rule of model/ha_rule.py: the offered rows that have no twin among the followed ones.

    Sorting whole rows would take many times the memory. So each series' hour, with its margins, becomes
    a list of marks: twice a sample's time within the hour, plus one if it is offered.
    """
    hours = f"range((ms - {LONGEST_SPACING_MS}) // {HOUR_MS}, (ms + {LONGEST_SPACING_MS}) // {HOUR_MS} + 1)"
    times = " UNION ALL ".join(
        f"SELECT metric, merged_key, team, epoch_ms(ts) AS ms, {kind} AS kind FROM {rows}"
        for kind, rows in enumerate((followed, offered))
    )
    lists = f"""
        SELECT metric, merged_key, team, block, sum(kind) AS offers,
            list_sort(list(((ms - block * {HOUR_MS}) * 2 + kind)::INTEGER)) AS marks
        FROM (SELECT *, unnest({hours}) AS block FROM ({times}))
        GROUP BY metric, merged_key, team, block HAVING offers > 0"""

    def nearest_ms(kind: int, *neighbours: int) -> str:
        distances = (
            f"if(near[{i}] & 1 = {kind}, abs((near[{i}] >> 1) - (near[1] >> 1)), NULL)" for i in neighbours
        )
        return f"least({', '.join(distances)}, {LONGEST_SPACING_MS})"

    # A mark, the one before it, and two after it, since those may be of the same time.
    neighbourhoods = "list_zip(marks, list_prepend(NULL, marks), marks[2:], marks[3:], false)"
    is_kept = f"near[1] & 1 = 1 AND {nearest_ms(0, 2, 3)} >= {nearest_ms(1, 2, 3, 4)}"
    kept = f"list_transform(list_filter({neighbourhoods}, lambda near: {is_kept}), lambda near: near[1] >> 1)"
    # Without a list, all are kept.
    gaps = f"""
        SELECT metric, merged_key, team, block, if(len(kept) < offers, kept, NULL) AS kept_ms
        FROM (SELECT *, {kept} AS kept FROM ({lists})) WHERE len(kept) > 0"""
    return f"""
        SELECT * EXCLUDE (block, kept_ms)
        FROM (SELECT *, epoch_ms(ts) // {HOUR_MS} AS block FROM {offered})
            JOIN ({gaps}) USING (metric, merged_key, team, block)
        WHERE kept_ms IS NULL OR list_contains(kept_ms, (epoch_ms(ts) - block * {HOUR_MS})::INTEGER)"""
