"""What a scenario works with: its sizes, the servers in turn, the check of answers, and the record."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import psutil

from promlake.common.units import GIB

from .answers import answer_of, share_that_agrees
from .contenders import CONTENDERS, Contender, Prometheus, Promlake
from .report import format_value
from .results import Figure, ScenarioResult, ServerResult
from .usage import Usage

SIZES = ("tiny", "quick", "full")


class WrongAnswerError(Exception):
    pass


@dataclass(frozen=True)
class Options:
    size: str
    results: Path
    servers: Sequence[type[Contender]] = CONTENDERS
    overrides: Mapping[str, float] = field(default_factory=dict)
    memory_cap_bytes: int = 8 * GIB
    keeps_history: bool = False


class Bench:
    """Figures are saved as they come, and replace the last run's, so that a table never mixes two runs."""

    def __init__(self, scenario: str, options: Options) -> None:
        self.options = options
        self.failed = False
        self._result = ScenarioResult(scenario=scenario)
        self._parameters: dict[str, float] = {}
        self._started = time.monotonic()
        self._server_name = ""
        self._least_agreement = 1.0

    def sized(self, name: str, tiny: int, quick: int, full: int) -> int:
        """A parameter, which `--set name=N` overrides. Ask for all of them before `measure`."""
        value = int(self.options.overrides.get(name, (tiny, quick, full)[SIZES.index(self.options.size)]))
        self._parameters[name] = value
        return value

    def measure(
        self, work: Callable[[Contender], None], only: Sequence[type[Contender]] = CONTENDERS
    ) -> None:
        """Run `work` on each server in turn, which it gets not yet started, with an empty directory."""
        for kind in (kind for kind in self.options.servers if issubclass(kind, tuple(only))):
            self._server_name = kind.name
            self._result.servers[kind.name] = ServerResult(
                machine=_describe_machine(),
                date=date.today().isoformat(),
                size=self.options.size,
                parameters=self._parameters,
            )
            # Not in the system's temporary folder, which may be in memory.
            self.options.results.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="data-", dir=self.options.results) as folder:
                self._measure_one(work, kind(Path(folder).absolute()))

    def _measure_one(self, work: Callable[[Contender], None], server: Contender) -> None:
        self.say("starting")
        self._least_agreement = 1.0
        server.tell_memory_cap(self.options.memory_cap_bytes)
        watchdog = Usage(server, self.options.memory_cap_bytes)
        try:
            self._current.version = server.version()
            with watchdog:
                work(server)
        except Exception as error:
            if isinstance(error, WrongAnswerError):
                self._current.values.clear()
            if not watchdog.killed:
                traceback.print_exc()
                self.say(f"its log ends:\n{server.log[-2000:]}")
                self.note(f"failed: {str(error).replace(server.url, '')[:300]}")
            self._current.failed = True
        finally:
            server.kill()
        if self._least_agreement < 1:
            share = f"{1 - self._least_agreement:.1%}"
            self.note(f"at worst, {share} of points are over {server.tolerance:.0%} off")
        if watchdog.killed:
            self.note(f"killed at the memory cap of {self.options.memory_cap_bytes / GIB:g} GiB")
        self.failed |= self._current.failed and (isinstance(server, Promlake) or not watchdog.killed)
        self._result.save(self.options.results)

    def start_with_history(
        self, server: Contender, start_ms: int, send: Callable[[int], None], kept_as: str | None = None
    ) -> tuple[int, bool]:
        """Start it on the flushed history that `send` sends from `start_ms`.

        With `--keep-history` the data outlives the run, and a later run takes it in place of sending.
        Returns when the history begins, and whether it had been kept. `kept_as` names another scenario's.
        """
        name = f"{kept_as or self._result.scenario}-{self._key(server.name)}"
        kept = self.options.results.absolute() / "history" / name
        done = kept.with_suffix(".start_ms")
        if self.options.keeps_history:
            if not done.exists():
                shutil.rmtree(kept, ignore_errors=True)
            kept.mkdir(parents=True, exist_ok=True)
            server.data_directory = kept
        server.start()
        if self.options.keeps_history and done.exists():
            server.finish_background_work()
            return int(done.read_text()), True
        send(start_ms)
        server.flush()
        server.compact()
        if self.options.keeps_history:
            done.write_text(str(start_ms))
        return start_ms, False

    def _key(self, name: str) -> str:
        return hashlib.sha256(repr((name, sorted(self._parameters.items()))).encode()).hexdigest()[:16]

    @property
    def _current(self) -> ServerResult:
        return self._result.servers[self._server_name]

    def value_from(self, scenario: str, figure: Figure) -> float | None:
        """The current server's figure in another scenario, if that has been run."""
        return ScenarioResult.load(self.options.results, scenario).values_of(figure).get(self._server_name)

    def say(self, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        print(f"[{minutes}:{seconds:02d}] {self._result.scenario}, {self._server_name}: {text}", flush=True)

    def record(self, figure: Figure, value: float) -> None:
        self._result.figures[figure.name] = figure
        self._current.values[figure.name] = value
        self._result.save(self.options.results)
        self.say(f"{figure.name}: {format_value(value, figure.unit)}")

    def note(self, text: str) -> None:
        """A remark on the current server, printed under the table."""
        if text not in self._current.notes:
            self._current.notes.append(text)
            self.say(text)

    def check(
        self, server: Contender, name: str, data: Any, origin_ms: int, judge: type[Contender] = Prometheus
    ) -> None:
        """Compare a reply's `data` with the judge's for the same `name`, from this run or an earlier one.

        Times count from `origin_ms`. A difference voids promlake's run, and is noted for VictoriaMetrics.
        """
        answer = answer_of(data, origin_ms)
        path = self.options.results / "answers" / f"{self._result.scenario}-{self._key(name)}.json"
        if not answer:
            raise WrongAnswerError(f"{name} has an empty answer")
        if isinstance(server, judge):
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(answer))
        elif not path.exists():
            self.note(f"answers not checked, since {judge.name} has not run with these parameters")
        elif (share := share_that_agrees(answer, json.loads(path.read_text()), server.tolerance)) < 1:
            if isinstance(server, Promlake):
                raise WrongAnswerError(f"{name}: {1 - share:.1%} of the points differ from {judge.name}'s")
            self._least_agreement = min(self._least_agreement, share)


def _describe_machine() -> str:
    memory_gib = psutil.virtual_memory().total / GIB
    return f"{os.cpu_count()} {platform.machine()} cores, {memory_gib:.0f} GiB, {platform.system()}"
