"""A real store, receiver, engine and rule manager in this process, on a clock that the test moves."""

from contextlib import ExitStack, closing

import yaml
from prometheus_client import CollectorRegistry

from promlake.common.units import HOUR_MS, MINUTE_MS, SECOND_MS, now_ms
from promlake.ingest.receiver import Receiver
from promlake.query.api.reads import Reads
from promlake.query.engine.engine import Engine
from promlake.query.engine.grid import Grid
from promlake.query.engine.provisional import with_layers
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.rules.files import load_rules
from promlake.rules.listing import list_alerts
from promlake.rules.manager import RuleManager
from promlake.server.settings import Settings
from promlake.storage.store import Store
from tests.support import remote_write

# In the past, since the store refuses samples from the future.
START_MS = (now_ms() // HOUR_MS - 4) * HOUR_MS


def group(*rules, name="test", interval="15s", **more):
    return {"name": name, "interval": interval, "rules": list(rules), **more}


def write_rules(path, groups):
    path.write_text(yaml.safe_dump({"groups": list(groups)}))
    return path


class Rig:
    def __init__(self, directory, *groups, start_ms=START_MS, **settings):
        directory.mkdir(exist_ok=True)
        self.data_dir = directory / "data"
        self.rule_file = write_rules(directory / "rules.yml", groups)
        self.settings = Settings(rules=[str(self.rule_file)], **settings).fitted_to_memory()
        self.now_ms = start_ms

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._parts = parts = ExitStack()
        self.registry = CollectorRegistry()
        self.store = parts.enter_context(Store(self.data_dir, self.settings))
        self._receiver = parts.enter_context(closing(Receiver(self.store, self.settings)))
        self._engine = parts.enter_context(closing(Engine(self.settings)))
        reads = Reads(self.store, self._engine, self.settings, self.registry)
        self.reads = parts.enter_context(closing(reads))
        groups = load_rules(self.settings)
        self.manager = RuleManager(
            self.store, reads, self.settings, groups, self.registry, clock=lambda: self.now_ms
        )
        parts.callback(self.manager.close)

    def stop(self):
        self._parts.close()

    def reload(self, *groups):
        write_rules(self.rule_file, groups)
        self.manager.apply(self.settings, load_rules(self.settings))

    def write(self, series):
        request = self._receiver.submit(remote_write.body(series), "application/x-protobuf", "snappy")
        assert request.result().error is None, request.result().error

    def run(self, minutes, each_step=lambda: None, step_seconds=15):
        """Move the clock on. At each step the test acts first, and then whatever is due runs."""
        for _ in range(round(minutes * MINUTE_MS / (step_seconds * SECOND_MS))):
            self.now_ms += step_seconds * SECOND_MS
            each_step()
            self.manager.run_due()

    def query(self, text, time_ms=None, stored=False):
        """With `stored`, provisional results are left out."""
        grid = Grid.instant(self.now_ms if time_ms is None else time_ms)
        expr = parse(text)
        layers = [] if stored else self.reads.provisional.layers_for(self.reads.scans_of(expr, grid.end_ms))
        with self.store.reader() as reader:
            return self._engine.prepare(with_layers(reader, layers), expr, grid, Meter()).run().to_series()

    def values(self, text, time_ms=None):
        return sorted(series.floats[0][1] for series in self.query(text, time_ms))

    def alerts(self):
        return list_alerts(self.manager.groups)["alerts"]

    def states(self):
        return sorted((alert["labels"]["alertname"], alert["state"]) for alert in self.alerts())

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels)

    def lag_seconds(self, group_name="test"):
        return self.metric("promlake_rule_group_lag_seconds", rule_group=group_name)

    def unsettled_seconds(self, group_name="test"):
        return self.metric("promlake_rule_group_unsettled_seconds", rule_group=group_name)
