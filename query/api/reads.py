"""The only door to stored data for routes and rules. Everything that passes it is guarded."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry

from promlake.query.cache.results import ResultCache
from promlake.query.engine.engine import Engine, Grid, QueryResult
from promlake.query.engine.kept_plans import PlanKey
from promlake.query.engine.provisional import ProvisionalResults
from promlake.query.guard.guard import Guard
from promlake.query.guard.read import SelectorRange
from promlake.query.guard.requester import Requester
from promlake.query.guard.settings import GuardSettings
from promlake.query.meter import Meter
from promlake.query.promql.nodes import Expr
from promlake.storage.read.reader import Readable, Reader

from .expressions import ranges_of
from .rules import RuleInspection, RuleQuery


class Reads(Guard):
    """The guard, with what PromQL needs. Routes call `serve`, and rules `evaluate` or `inspect`."""

    def __init__(
        self,
        store: Readable,
        engine: Engine,
        settings: GuardSettings | None = None,
        registry: CollectorRegistry | None = None,
        ingest_is_behind: Callable[[], bool] = lambda: False,
        is_remote: bool = False,
    ) -> None:
        super().__init__(store, settings or GuardSettings(), registry, ingest_is_behind, is_remote)
        self.engine = engine
        self.results = ResultCache(engine, registry)
        self.provisional = ProvisionalResults()

    @contextmanager
    def evaluate(
        self,
        expr: Expr,
        time_ms: int,
        *,
        text: str,
        rule: str,
        timeout_ms: int | None = None,
        stopping: threading.Event | None = None,
        through: Callable[[Reader], Reader] = lambda reader: reader,
        may_be_tiny: bool = False,
        plan_key: PlanKey | None = None,
    ) -> Iterator[QueryResult]:
        """A rule's instant query, on the calling thread. The result is usable only inside the block.

        It reads `through` whatever is made of the store's reader, whose warnings are the caller's to judge.
        """
        read = RuleQuery(self.engine, text, expr, Grid.instant(time_ms), through)
        read.may_be_tiny, read.plan_key = may_be_tiny, plan_key
        with self.run_here(_client_for(rule), read, timeout_ms, stopping):
            yield read.take_result()

    def inspect(
        self, work: Callable[[Reader, Meter], None], *, text: str, rule: str, stopping: threading.Event
    ) -> None:
        """Any other read for a rule, on the calling thread. `work` may be abandoned and called again."""
        with self.run_here(_client_for(rule), RuleInspection(text, work), None, stopping):
            pass

    def scans_of(self, expr: Expr, time_ms: int) -> list[SelectorRange]:
        """What an instant query reads."""
        return ranges_of(self.engine, expr, Grid.instant(time_ms))


def _client_for(rule: str) -> Requester:
    return Requester(identity="rules", rule=rule, is_alert=True)
