"""Finds a job's GPUs, and their series."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.errors import BadInputError, IncompleteAnswerError, PromlakeError
from promlake.common.units import HOUR_MS
from promlake.model.fleet import definition
from promlake.model.fleet.definition import AS_SENT, CLUSTER_LABEL, HOLDER_FORMS, JOB_LABEL
from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.model.matchers import Matcher, MatchOp, Selector
from promlake.query.engine.labelsets import group
from promlake.query.sql.scan_request import Test
from promlake.query.sql.source.selecting import Span, matcher_of
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection

from .naming import GPU, POD, find, gpus_of, keys_of, lower_case, pods_of, selector_of, to_percent
from .periods import windows_of
from .runs import BYTES_A_RUN, read_runs

NODE_NAMES = definition.Selection("node_uname_info")

_BYTES_A_SERIES = 600
_LONGEST_SHOWN_NAME = 200
_NODE = ("cluster", "node")
_TARGET = (CLUSTER_LABEL, "instance")


class JobSeries(NamedTuple):
    """`rows` has the number of each series' GPU or node, and -1 for a series that is not the job's."""

    selection: Selection
    rows: NDArray[np.int64]

    def wanted(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.rows >= 0)


class Job:
    """`gpus` names its GPUs, each with a pod of the job that held it. Raises if there are none."""

    def __init__(self, reader: Reader, team: str, name: str, span_ms: Span) -> None:
        self._reader, self._team, self._name, self.span_ms = reader, team, name, span_ms
        self._in_team = Matcher(AS_SENT.team_label, MatchOp.EQUAL, team)
        owned = self._owned_pods(definition.OWNERS)
        self._pod_keys = keys_of(owned, POD)
        self._pod_names = [name, *owned.column("pod").compact().values[1:].to_pylist()]
        selection, names, is_own = self._held([selector_of(each.series) for each in definition.UTILISATION])
        is_own[self._without_samples(selection, np.flatnonzero(is_own))] = False
        if not is_own.any():
            raise self._unknown()

        own = names.take(np.flatnonzero(is_own))
        gpus, rows = group(own, GPU), np.full(len(selection), -1)
        rows[is_own] = gpus.ids
        latest = np.argsort(selection.lives.last_hours[is_own], kind="stable")
        last_holders = gpus.firsts.copy()
        last_holders[gpus.ids[latest]] = latest
        self.gpus, self.nodes = own.take(last_holders), group(own.take(gpus.firsts), _NODE)
        self.utilisation, self.to_percent = JobSeries(selection, rows), to_percent(selection.labels)
        # Of each series of utilisation: whether its peers wait for it.
        replicas = keys_of(self._owned_pods(definition.REPLICAS), POD)
        self.can_lag = (names.column("slice").codes == 0) & (find(keys_of(names, POD), replicas) < 0)

    def of_gpus(self, metric: str) -> JobSeries:
        selection, names, is_own = self._held([selector_of(definition.Selection(metric))])
        rows = find(keys_of(names, GPU), keys_of(self.gpus, GPU))
        return JobSeries(selection, np.where(is_own, rows, -1).astype(np.int64))

    def of_nodes(self, metrics: Sequence[str]) -> JobSeries:
        """From the node exporter, whose series name only their target."""
        targets = self._select([selector_of(NODE_NAMES)]).labels
        names = {"cluster": targets.column(CLUSTER_LABEL), "node": lower_case(targets.column("nodename"))}
        own_nodes = keys_of(self.gpus.take(self.nodes.firsts), _NODE)
        nodes = find(keys_of(LabelTable.from_columns(len(targets), names), _NODE), own_nodes)
        targets, nodes = targets.take(np.flatnonzero(nodes >= 0)), nodes[nodes >= 0]
        instances = matcher_of(
            "instance", Test.ONE_OF, targets.column("instance").compact().values.to_pylist()
        )
        selection = self._select([[matcher_of(METRIC_NAME, Test.ONE_OF, metrics), instances]])
        found = find(keys_of(selection.labels, _TARGET), keys_of(targets, _TARGET))
        return JobSeries(selection, np.append(nodes, -1).astype(np.int64)[found])

    def _select(self, selectors: Sequence[Selector]) -> Selection:
        selection = self._reader.select(selectors, *self.span_ms)
        work.reserve(len(selection) * _BYTES_A_SERIES)
        return selection

    def _without_samples(self, selection: Selection, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """A selection is exact only to the hour. Most series are settled by the first that is read."""
        for window_ms in windows_of(self._reader, self.span_ms, 1):
            if not len(rows):
                break
            alive = np.intersect1d(rows, selection.lives.rows_between(*window_ms), assume_unique=True)
            if len(alive):
                with work.holding(len(alive) * BYTES_A_RUN):
                    rows = np.setdiff1d(rows, read_runs(selection, alive, window_ms, HOUR_MS, ()).series)
        return rows

    def _owned_pods(self, owners: definition.Selection) -> LabelTable:
        named = Matcher(JOB_LABEL, MatchOp.EQUAL, self._name)
        return pods_of(self._select([selector_of(owners, self._in_team, named)]).labels)

    def _held(self, selectors: Sequence[Selector]) -> tuple[Selection, LabelTable, NDArray[np.bool_]]:
        """The series of pods with the right names, and which of them are the job's in their cluster."""
        holders = [
            (
                *form.conditions,
                Matcher(form.team_label, MatchOp.EQUAL, self._team),
                matcher_of(form.pod_label, Test.ONE_OF, self._pod_names),
            )
            for form in HOLDER_FORMS
        ]
        selection = self._select([[*selector, *holder] for selector in selectors for holder in holders])
        names = gpus_of(selection.labels)
        pods = names.column("pod")
        is_itself = Matcher("pod", MatchOp.EQUAL, self._name).accepts(pods.values)[pods.codes]
        return selection, names, is_itself | (find(keys_of(names, POD), self._pod_keys) >= 0)

    def _unknown(self) -> PromlakeError:
        team, name = self._team[:_LONGEST_SHOWN_NAME], self._name[:_LONGEST_SHOWN_NAME]
        owners = [selector_of(definition.OWNERS, self._in_team)]
        jobs = self._reader.label_values(JOB_LABEL, owners, *self.span_ms).to_pylist()
        nearest = difflib.get_close_matches(name, set(jobs) - {name}, cutoff=0.4)
        advice = f"The nearest names are {', '.join(nearest)}" if nearest else "gpu_usage lists the jobs"
        message = f"No job {name!r} of the team {team!r} held a GPU in that range. {advice}."
        gaps = self._reader.warnings
        return IncompleteAnswerError(" ".join([message, *gaps])) if gaps else BadInputError(message)
