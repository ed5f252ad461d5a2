"""Takes out of a request, after relabelling, what its client may not write.

The rest gets strong fingerprints, so that labels in the client's view cannot pass for a series outside it.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS, MINUTE_MS, now_ms
from promlake.ingest.problems import OUTSIDE_SELECTOR, OVER_CLIENT_LIMIT
from promlake.ingest.request import WriteRequest
from promlake.model.batch import MetricMetadata
from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.model.matchers import Matcher, MatchOp, Selector, matching_any
from promlake.model.refusals import RefusalLog
from promlake.model.strong_fingerprint import strong_fingerprints_of
from promlake.model.tables import STALE_BITS, Table
from promlake.storage.layout import Layout
from promlake.storage.read.reader import Reader
from promlake.storage.read.restricted_reader import RestrictedReader, metadata_span_ms
from promlake.storage.store import Store

from .active import ClientSeries

# Each takes look-ups in the index. Senders repeat their metadata, so the rest follows later.
_MOST_METADATA_CHANGES = 50
_MOST_REMEMBERED_REFUSALS = 10_000


class Team(NamedTuple):
    """A client that is restricted. `text` is its `selectors` as they were written. A limit of 0 is none."""

    name: str
    selectors: Sequence[Selector]
    text: str
    max_active_series: int


class TeamGate:
    """One thread calls `screen`. Whatever is slow belongs on `thread`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.active = ClientSeries(Layout(store.directory).state / "client_series.json")
        self.thread = ThreadPoolExecutor(1, "promlake-teams")
        self._minute = 0
        # Hashes of the changes to metadata that were refused in this minute.
        self._refused: set[int] = set()
        self._log = RefusalLog()

    def close(self) -> None:
        self.thread.shutdown()
        self.active.save()

    def screen(self, team: Team, request: WriteRequest) -> Callable[[], None] | None:
        """If only the index can judge its metadata, this returns what must be done before it is stored."""
        if team.selectors:
            series = np.flatnonzero(request.series_with_points())
            rows = request.labels_of(series)
            labels = LabelTable.from_rows(rows)
            request.fingerprints = np.zeros_like(request.fingerprints)
            request.fingerprints[series] = strong_fingerprints_of(rows)
            outside = series[~matching_any(labels, team.selectors)]
            _refuse(request, outside, OUTSIDE_SELECTOR, selector=team.text)
        if team.max_active_series:
            self._keep_to_limit(team, request)
        if (minute := now_ms() // MINUTE_MS) != self._minute:
            self._minute, self._refused = minute, set()
            self.thread.submit(self.active.save)
        if not (team.selectors and request.metadata):
            return None
        metrics = labels.column(METRIC_NAME).take(request.series_with_points()[series].nonzero()[0])
        return self._screen_metadata(team, request, set(metrics.compact().values.to_pylist()))

    def _keep_to_limit(self, team: Team, request: WriteRequest) -> None:
        series, present_ms = np.flatnonzero(request.series_with_points()), now_ms()
        window_ms = self._store.components.writer.registrar.window_ms
        until_ms = np.where(_ends_stale(request)[series], present_ms, present_ms + window_ms)
        keys = request.fingerprints.view(np.int64)[series, 0]
        fits = self.active.admit(team.name, keys, until_ms, team.max_active_series, present_ms)
        _refuse(request, series[~fits], OVER_CLIENT_LIMIT, limit=f"{team.max_active_series:,}")

    def _screen_metadata(
        self, team: Team, request: WriteRequest, sent_metrics: Collection[str]
    ) -> Callable[[], None] | None:
        stored, doubtful = self._store.components.state.metadata, {}
        for name, entry in list(request.metadata.items()):
            is_first = name not in stored and any(metric in sent_metrics for metric in entry.metrics(name))
            if not is_first and stored.get(name) != entry:
                del request.metadata[name]
                request.metadata_digests = None  # Or the decoder would skip it for every sender.
                if hash((team.name, name, entry)) not in self._refused:
                    doubtful[name] = entry
        return functools.partial(self._judge, team, request, doubtful, sent_metrics) if doubtful else None

    def _judge(
        self,
        team: Team,
        request: WriteRequest,
        doubtful: dict[str, MetricMetadata],
        sent_metrics: Collection[str],
    ) -> None:
        """A team describes only metrics that it has, and changes a description only if nobody else has it."""
        with self._store.reader() as everyones:
            own, stored = RestrictedReader(everyones, team.selectors), everyones.metadata()
            metrics = {*sent_metrics, *own.label_values(METRIC_NAME, [], *metadata_span_ms(own)).to_pylist()}
            had = {name: new for name, new in doubtful.items() if not metrics.isdisjoint(new.metrics(name))}
            request.metadata |= {name: new for name, new in had.items() if name not in stored}
            for name in itertools.islice(filter(stored.__contains__, had), _MOST_METADATA_CHANGES):
                if not _others_have({*stored[name].metrics(name), *had[name].metrics(name)}, own, everyones):
                    request.metadata[name] = had[name]
                    continue
                if len(self._refused) < _MOST_REMEMBERED_REFUSALS:
                    self._refused.add(hash((team.name, name, had[name])))
                message = f"{team.name} may not change the metadata of {name[:200]}, which others have too"
                self._log.note("shared_metadata", name, message)


def _others_have(metrics: Collection[str], own: Reader, everyones: Reader) -> bool:
    selectors = [[Matcher(METRIC_NAME, MatchOp.EQUAL, metric)] for metric in metrics]
    # Counts are exact within a day.
    spans_ms = [(day * DAY_MS, (day + 1) * DAY_MS - 1) for day in own.days(*metadata_span_ms(own))]
    return any(
        everyones.count_series(selectors, *span) > own.count_series(selectors, *span) for span in spans_ms
    )


def _refuse(request: WriteRequest, series: NDArray[np.int64], problem: int, **details: str) -> None:
    if len(series):
        problems = np.zeros(len(request.fingerprints), np.uint8)
        problems[series] = problem
        request.refuse_series(problems, details)


def _ends_stale(request: WriteRequest) -> NDArray[np.bool_]:
    """For each series, whether its last sample here is a stale marker."""
    samples, ends_stale = request.points[Table.SAMPLES], np.zeros(len(request.fingerprints), np.bool_)
    ends_stale[samples.series] = np.asarray(samples.payload).view(np.int64) == STALE_BITS
    return ends_stale
