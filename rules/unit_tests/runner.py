"""Runs each test on a store of its own, with the engine and the rule evaluator that a server has."""

import glob
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

from promlake.common.errors import ExecutionError, PromlakeError
from promlake.common.units import MAX_TIME_MS, format_duration
from promlake.common.yaml_source import ConfigError, Node
from promlake.query.api.reads import Reads
from promlake.query.engine.engine import Engine
from promlake.query.engine.settings import EngineSettings
from promlake.query.promql.functions import ValueType
from promlake.query.promql.parser import parse
from promlake.rules.evaluator import Evaluator
from promlake.rules.files import GroupSpec, load_rules
from promlake.rules.inputs import unscheduled_rules
from promlake.rules.settings import RuleSettings
from promlake.rules.timeline import Timeline
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store

from .cases import AlertCase, QueryCase, RuleTest, RuleTestFile, read_test_file
from .differences import alert_differences, sample_differences
from .notation import batch_of

MAX_EVALUATIONS = 1_000_000


def run_file(path: Path, is_wanted: Callable[[str], bool]) -> tuple[int, list[str]]:
    """How many tests ran, and a text for each failure."""
    try:
        file = read_test_file(path, is_wanted)
        patterns = list(map(glob.escape, file.rule_files))
        groups = load_rules(RuleSettings(rules=patterns, rule_query_offset=timedelta(0)))
    except ConfigError as error:
        return 0, [str(error)]
    ranks = {name: rank for rank, name in enumerate(file.group_order)}
    groups.sort(key=lambda group: ranks.get(group.name, 0))
    failures: list[str] = []
    for test in file.tests:
        with ExitStack() as stack:
            failures += _TestRun(file, test, groups, stack).failures()
    return len(file.tests), failures


class _TestRun:
    def __init__(
        self, file: RuleTestFile, test: RuleTest, groups: Sequence[GroupSpec], stack: ExitStack
    ) -> None:
        self._file, self._test = file, test
        self._rules = unscheduled_rules(groups)
        self._loaded_steps = 0
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="promlake-test-")))
        self._store = stack.enter_context(Store(folder, StoreSettings(retention=timedelta(0))))
        step = timedelta(milliseconds=file.evaluation_interval_ms)
        engine = stack.enter_context(closing(Engine(EngineSettings(default_subquery_step=step))))
        self._reads = stack.enter_context(closing(Reads(self._store, engine)))
        settings = RuleSettings(external_labels=test.external_labels)
        evaluator = Evaluator(self._reads, settings, test.external_url, threading.Event())
        self._timeline = Timeline(self._store, evaluator, lambda: 0)

    def failures(self) -> Iterator[str]:
        """As in promtool, every group runs at each `evaluation_interval`, whatever its own interval."""
        test, interval_ms = self._test, self._file.evaluation_interval_ms
        cases: list[AlertCase | QueryCase] = [*test.alert_cases, *test.query_cases]
        last_ms = max((case.after_ms for case in cases), default=0)
        if last_ms // interval_ms > MAX_EVALUATIONS:
            problem = f"it takes over {MAX_EVALUATIONS:,} evaluations; lengthen evaluation_interval"
            yield self._failure(test.node, "the last case", last_ms, [problem])
            return
        for after_ms in range(0, last_ms + 1, interval_ms):
            if errors := self._load_until(after_ms) or self._evaluate(after_ms):
                yield self._failure(test.node, "the evaluation", after_ms, errors)
                return
            for case in test.alert_cases:
                if after_ms <= case.after_ms < after_ms + interval_ms:
                    named = [rule for rule in self._rules if rule.spec.name == case.name]
                    alerts = [alert for rule in named for alert in rule.state.active.values()]
                    if lines := alert_differences(case, alerts):
                        lines += [] if named else ["no rule has this name"]
                        yield self._failure(case.node, f"alert {case.name}", case.after_ms, lines)
        for query in test.query_cases:
            if lines := self._query_differences(query):
                yield self._failure(query.node, f"`{query.query.strip()}`", query.after_ms, lines)

    def _load_until(self, after_ms: int) -> list[str]:
        """No rule may see a sample from its future. Returns why any were refused."""
        test = self._test
        steps = range(self._loaded_steps, after_ms // test.interval_ms + 1)
        self._loaded_steps = steps.stop
        times_ms = range(test.start_ms + steps.start * test.interval_ms, MAX_TIME_MS, test.interval_ms)
        batch = batch_of(
            [
                (labels, zip(times_ms, values[steps.start : steps.stop], strict=False))
                for labels, values in test.series
            ]
        )
        results = self._store.append([batch]) if batch.points else []
        return [refusal.message for result in results for refusal in result.refusals]

    def _evaluate(self, after_ms: int) -> list[str]:
        for rule in self._rules:
            self._timeline.run([rule], self._test.start_ms + after_ms)
        return [f"rule {rule.spec.name}: {rule.state.error}" for rule in self._rules if rule.state.error]

    def _query_differences(self, case: QueryCase) -> list[str]:
        time_ms = self._test.start_ms + case.after_ms
        try:
            with self._reads.evaluate(parse(case.query), time_ms, text=case.query, rule="test") as result:
                if result.kind not in (ValueType.VECTOR, ValueType.SCALAR):
                    raise ExecutionError("the result is not a vector or a scalar")
                return sample_differences(case, result.to_series(), self._file.is_fuzzy)
        except PromlakeError as error:
            return [str(error)]

    def _failure(self, node: Node, what: str, after_ms: int, lines: list[str]) -> str:
        test = f"test {self._test.name!r}: " if self._test.name else ""
        return "\n  ".join([str(node.error(f"{test}{what} at {format_duration(after_ms)}:")), *lines])
