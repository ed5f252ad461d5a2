"""Evaluates one rule at one time, and decides which of its alerts the missing samples could change."""

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from promlake.common.errors import ExecutionError, PromlakeError, QueryTimeoutError, RetryLaterError
from promlake.common.lazy import lazy
from promlake.common.units import MIN_TIME_MS
from promlake.query.api.reads import Reads
from promlake.query.engine.kept_plans import PlanKey
from promlake.query.engine.provisional import with_layers
from promlake.query.engine.result import QueryResult
from promlake.query.promql.functions import ValueType
from promlake.query.promql.nodes import Call, Expr, walk
from promlake.query.promql.parser import parse
from promlake.storage.read.reader import Reader

from .alerts import NO_ALERTS, Alerts, Findings, alerts_of, keys_in_doubt
from .assumptions import Assumption, assuming, feeding
from .doubts import OVERDUE_ELSEWHERE, UNREACHABLE, Doubts, any_unreadable
from .files import AlertSpec
from .inputs import Missing, Rule
from .lineage import Bound
from .output import Output, check_limit, distinct_series, recorded_output
from .settings import RuleSettings
from .state import Outcome
from .templates.values import AlertData, Sample, TemplateError

MAX_TEMPLATE_QUERY_SERIES = 20_000
_CACHED_TEMPLATE_QUERIES = 16
_BRIEF_SECONDS = 0.005
_CLOCKS = ("time", "start", "end")

log = logging.getLogger(__name__)
T = TypeVar("T")
_LabelSets = Collection[Mapping[str, str]]


@dataclass(frozen=True)
class Evaluator:
    reads: Reads
    settings: RuleSettings
    external_url: str
    stopping: threading.Event

    def evaluate(self, rule: Rule, missing: Missing, time_ms: int, read_ms: int, active: Alerts) -> Outcome:
        """`active` are the rule's alerts before this time. It raises only when the server is stopping."""
        try:
            run = _Evaluation(self, rule, missing, time_ms, read_ms)
            return run.alert(rule.spec, active) if isinstance(rule.spec, AlertSpec) else run.record()
        except Exception as failure:
            if self.stopping.is_set():
                raise
            if isinstance(failure, RetryLaterError | QueryTimeoutError):
                doubts = missing.doubts | {UNREACHABLE}
                return Outcome(doubts, findings=Findings(NO_ALERTS), error=str(failure), is_partial=True)
            if isinstance(failure, PromlakeError):
                return Outcome(missing.doubts, error=str(failure))
            if (error := f"internal error: {failure!r}") != rule.state.error:
                log.exception("Rule %r failed", rule.spec.name)
            return Outcome(missing.doubts, error=error)


class _Evaluation:
    def __init__(
        self, evaluator: Evaluator, rule: Rule, missing: Missing, time_ms: int, read_ms: int
    ) -> None:
        self._evaluator, self._rule, self._missing = evaluator, rule, missing
        self._time_ms, self._read_ms = time_ms, read_ms
        self._warnings: list[str] = []
        self._doubts: Doubts = missing.doubts

    @lazy
    def _template_query(self) -> Callable[[str], list[Sample]]:
        return functools.lru_cache(_CACHED_TEMPLATE_QUERIES)(self._samples_for_template)

    def record(self) -> Outcome:
        outputs = {Assumption.NONE: self._run(self._output_of)}
        if self._rule.is_read_by_rules and any(doubt.count for doubt in self._doubts):
            for assumption in (Assumption.CARRIED, Assumption.DROPPED):
                outputs[assumption] = self._try_assuming(assumption, self._output_of) or Output.empty()
        return self._outcome(outputs=outputs)

    def alert(self, spec: AlertSpec, active: Alerts) -> Outcome:
        """An alert in doubt changes only if it also does with the overdue series carried forward."""

        def alerts_in(result: QueryResult) -> list[Sample]:
            return _samples_of(result, self._evaluator.settings.max_alerts_per_rule, "max_alerts_per_rule")

        def supposing(assumption: Assumption) -> Alerts | None:
            """Right only for the alerts that overdue series feed."""
            samples = self._try_assuming(assumption, alerts_in, [candidates[key].labels for key in late])
            return None if samples is None else alerts_of(spec, self._data_of(samples), self._time_ms)

        samples = self._run(alerts_in)
        at_hand = alerts_of(spec, self._data_of(samples), self._time_ms) if samples else NO_ALERTS
        if self._doubts <= {OVERDUE_ELSEWHERE}:
            return self._outcome(findings=Findings(at_hand))
        candidates = {**active, **at_hand}
        unreadable = keys_in_doubt(candidates, [doubt for doubt in self._doubts if doubt.is_unreadable])
        late = keys_in_doubt(candidates, [doubt for doubt in self._doubts if not doubt.is_unreadable])
        refused = unreadable if self._rule.bound is Bound.UNKNOWN else set()
        unproven, cleared = set(), set()
        if late - refused:
            carried = supposing(Assumption.CARRIED)
            if carried is not None:
                refused = refused | (late - carried.keys())
                cleared = late - unreadable - at_hand.keys() - carried.keys()
            elif self._rule.bound is Bound.UNKNOWN:
                refused = refused | late
            # The age of a value that is merely old says nothing.
            reads_clock = any(isinstance(node, Call) and node.name in _CLOCKS for node in walk(spec.expr))
            if (spec.for_ms or reads_clock) and (agreed := (late & at_hand.keys()) - refused):
                # Proof that they have lasted is of no use to alerts that fire already.
                needs_proof = reads_clock or any(
                    active.get(key, at_hand[key]).fired_at_ms is None for key in agreed
                )
                proven = supposing(Assumption.DROPPED) if needs_proof else None
                unproven = agreed - (proven or NO_ALERTS).keys()
                refused |= unproven if reads_clock else set()
        found = {key: alert for key, alert in at_hand.items() if key not in refused}
        is_waiting = bool(unproven or late - cleared - found.keys())
        return self._outcome(findings=Findings(found, unproven, cleared, is_waiting))

    def _outcome(
        self, outputs: dict[Assumption, Output] | None = None, findings: Findings | None = None
    ) -> Outcome:
        error = f"The answer may be incomplete. {' '.join(self._warnings)}" if self._warnings else ""
        return Outcome(self._doubts, outputs, findings, error, is_partial=bool(self._warnings))

    def _output_of(self, result: QueryResult) -> Output:
        rule = self._rule
        check_limit(rule.group.limit, len(result))
        if rule.recorded is not None and rule.recorded[0]() is result.labels:
            return recorded_output(rule.recorded[1], result)
        series = distinct_series(rule.spec, result.labels)
        # Its family or its kept plan has those labels for as long as they stay the same.
        rule.recorded = weakref.ref(result.labels), series
        return recorded_output(series, result)

    def _run(self, convert: Callable[[QueryResult], T]) -> T:
        """On the samples as they are."""
        if self._rule.family is not None:
            (family, member), (doubts, overdue, _) = self._rule.family, self._missing
            part = family.part(member, self._read_ms, overdue, bool(doubts), self._query_family)
            if part is not None:
                return convert(part)
        return self._run_assuming(Assumption.NONE, convert)

    def _query_family(
        self, expr: Expr, through: Callable[[Reader], Reader]
    ) -> AbstractContextManager[QueryResult]:
        return self._query(
            expr, f"{self._rule.spec.query} # and the rules like it", through, PlanKey(id(expr))
        )

    def _run_assuming(
        self, assumption: Assumption, convert: Callable[[QueryResult], T], only: _LabelSets = ()
    ) -> T:
        """With `only`, no results but those need be right."""
        readers, layers = [], self._missing.layers(assumption)

        def through(reader: Reader) -> Reader:
            readers.append(reader)
            reader = feeding(reader, self._rule.uses, only) if only else reader
            overdue = {watched.selector: found for watched, found in self._missing.overdue.items()}
            return with_layers(assuming(reader, assumption, overdue), layers)

        spec, was_brief = self._rule.spec, 0 < self._rule.state.seconds < _BRIEF_SECONDS
        key = None if only else PlanKey((id(spec.expr), assumption))
        with self._query(spec.expr, spec.query, through, key, was_brief) as result:
            self._note_warnings(readers[-1])
            return convert(result)

    def _try_assuming(
        self, assumption: Assumption, convert: Callable[[QueryResult], T], only: _LabelSets = ()
    ) -> T | None:
        """None if the assumption leads to an error, as when a series and its successor then overlap."""
        try:
            return self._run_assuming(assumption, convert, only)
        except ExecutionError:
            return None

    def _note_warnings(self, reader: Reader) -> None:
        if warnings := reader.warnings:
            self._warnings = warnings
            # A writer may have gone since the watches last looked.
            absent = reader.absent_writers(MIN_TIME_MS, self._read_ms)
            if not any_unreadable(self._doubts) and any(
                absent - each.absent for each in self._missing.overdue.values()
            ):
                self._doubts |= {UNREACHABLE}

    def _data_of(self, samples: list[Sample]) -> Iterator[AlertData]:
        external_labels, url = self._evaluator.settings.external_labels, self._evaluator.external_url
        return (
            AlertData(each.labels, each.value, external_labels, url, self._template_query, self._time_ms)
            for each in samples
        )

    def _samples_for_template(self, text: str) -> list[Sample]:
        try:
            expr, reads = parse(text), self._evaluator.reads
            layers = reads.provisional.layers_for(reads.scans_of(expr, self._read_ms))
            with self._query(expr, text, lambda reader: with_layers(reader, layers)) as result:
                return _samples_of(result, MAX_TEMPLATE_QUERY_SERIES, "the limit in a template")
        except PromlakeError as error:
            if self._evaluator.stopping.is_set():
                raise
            raise TemplateError(f"error calling query: {error}") from None

    def _query(
        self,
        expr: Expr,
        text: str,
        through: Callable[[Reader], Reader],
        plan_key: PlanKey | None = None,
        may_be_tiny: bool = False,
    ) -> AbstractContextManager[QueryResult]:
        name, stopping = f"{self._rule.group.name}/{self._rule.spec.name}", self._evaluator.stopping
        return self._evaluator.reads.evaluate(
            expr,
            self._read_ms,
            text=text,
            rule=name,
            stopping=stopping,
            through=through,
            may_be_tiny=may_be_tiny,
            plan_key=plan_key,
        )


def _samples_of(result: QueryResult, limit: int, limit_name: str) -> list[Sample]:
    if result.kind not in (ValueType.VECTOR, ValueType.SCALAR):
        raise ExecutionError("the result is not a vector or a scalar")
    if not len(result):
        return []
    if len(result) > limit:
        raise ExecutionError(
            f"the query has {len(result):,} results but {limit_name} is {limit:,}; aggregate or filter them"
        )
    values = np.where(result.is_histogram, 0.0, result.values).tolist()
    return list(map(Sample, result.labels.to_dicts(), values))
