"""A real promlake and a real Prometheus that hold the same data, and the tally of comparing them."""

import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

from promlake.common.units import HOUR_MS
from tests.differential.answers import difference, faint_spreads, is_empty
from tests.differential.known import change_behind, meets_a_known_fault
from tests.differential.untidy import PART_BOUNDS_MS
from tests.support.peers import Prometheus
from tests.support.remote_write import STALE, write
from tests.support.server import Server

PROMETHEUS_FEATURES = "--enable-feature=native-histograms,promql-experimental-functions,promql-duration-expr"
_PROMLAKE_FLAGS = ("--retention", "0", "--enable-admin-api", "--rate-limits-observe-only")


@dataclass
class Tally:
    """`arbitrary` counts the requests that Prometheus itself answers in more than one way, or wrongly.

    `changed` counts those that it has since come to answer differently, by the line in its changelog.
    """

    asked: int = 0
    not_empty: int = 0
    errors: int = 0
    annotated: int = 0
    arbitrary: int = 0
    changed: Counter[str] = field(default_factory=Counter)
    differences: list[str] = field(default_factory=list)

    def __str__(self):
        return (
            f"{self.asked} requests: {self.not_empty} agreed and were not empty, {self.errors} agreed on an "
            f"error, {self.annotated} agreed on warnings or infos, {self.arbitrary} have no single answer, "
            f"{len(self.differences)} differ, and {self.changed.total()} changed since: {dict(self.changed)}"
        )


@dataclass
class Sides:
    """`reversed_prometheus` met the series in the opposite order, which decides ties, as in `topk`."""

    promlake: Server
    prometheus: Prometheus
    reversed_prometheus: Prometheus

    def compare(self, tally, endpoint, parameters):
        """Returns whether they agreed on an answer that is not empty."""

        def ask(side, parameters=parameters):
            path = f"/api/v1/{endpoint}"
            is_query = "query" in parameters
            return (
                side.post(path, data=parameters) if is_query else side.get(path, params=parameters)
            ).json()

        query = parameters.get("query", "")
        ours, theirs = ask(self.promlake), ask(self.prometheus)
        tally.asked += 1
        if found := difference(query, ours, theirs):
            # Some orders are those of a Go map, which change from one request to the next.
            others = map(ask, [self.reversed_prometheus, self.prometheus] * 10)
            is_arbitrary = any(difference(query, other, theirs) for other in others) or meets_a_known_fault(
                query, theirs
            )
            if re.search(r"\bvalues?: ", found) and (faint := faint_spreads(query)):
                is_arbitrary = is_arbitrary or not is_empty(
                    ask(self.prometheus, parameters | {"query": faint})
                )
            if is_arbitrary and ours.get("errorType") in (None, "execution"):
                tally.arbitrary += 1
            elif (change := change_behind(query, ours, theirs)) and ours.get("errorType") in (
                None,
                "execution",
            ):
                tally.changed[change.line] += 1
            else:
                tally.differences.append(f"{endpoint} {parameters}\n    {found}")
            return False
        tally.not_empty += not is_empty(theirs)
        tally.errors += "error" in theirs
        tally.annotated += "warnings" in theirs or "infos" in theirs
        return not is_empty(theirs)


@contextmanager
def sides_holding(series, directory, bounds_ms=PART_BOUNDS_MS):
    """In promlake, all parts of the data but the last are sealed in Parquet, and the last is in the head."""
    with (
        Server(directory / "promlake", *_PROMLAKE_FLAGS) as promlake,
        sides_fed(series, directory, promlake, lambda part, number: [(promlake, part)], bounds_ms) as sides,
    ):
        yield sides


@contextmanager
def sides_fed(series, directory, promlake, shares, bounds_ms=PART_BOUNDS_MS):
    """`shares(part, number)` says which of promlake's writers gets which series of each part of the data."""
    with (
        Prometheus(directory / "prometheus", PROMETHEUS_FEATURES) as prometheus,
        Prometheus(directory / "reversed", PROMETHEUS_FEATURES) as reversed_prometheus,
    ):
        # An early stale marker makes Prometheus meet every series at once, in the order given.
        markers = [(one.labels, [(bounds_ms[0] - HOUR_MS, STALE)]) for one in series]
        write(reversed_prometheus.url, markers[::-1])
        write(prometheus.url, markers)
        for writer, share in shares(markers, None):
            write(writer.url, share)
        for number, (first_ms, end_ms) in enumerate(pairwise(bounds_ms)):
            part = [(one.labels, [s for s in one.samples if first_ms <= s[0] < end_ms]) for one in series]
            for writer, share in shares(part, number):
                writer.flush()
                write(writer.url, share, version=1 + number % 2)
            for side in (prometheus, reversed_prometheus):
                write(side.url, part)
        yield Sides(promlake, prometheus, reversed_prometheus)
