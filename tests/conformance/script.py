"""Splits a promqltest script into cases. Series are read later, so a bad line fails only its own cases."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from promlake.common.units import parse_duration_ms
from promlake.query.promql.parser import parse

_LOAD = re.compile(r"load(_with_nhcb)?\s+(\S+)")
_EVAL = re.compile(
    r"eval(?:_(?P<kind>fail|warn|info|ordered))?\s+"
    r"(?:instant\s+(?:at\s+(?P<at>\S+)\s+)?|range\s+from\s+(?P<start>\S+)\s+to\s+(?P<end>\S+)\s+step\s+(?P<step>\S+)\s+)"
    r"(?P<query>.+)"
)
_EXPECT = re.compile(r"expect\s+(fail|warn|no_warn|info|no_info|ordered)(?:\s+(regex|msg):\s*(.*))?")
_EXPECT_RANGE = re.compile(r"expect\s+range\s+vector\s+from\s+(\S+)\s+to\s+(\S+)\s+step\s+(\S+)")
_EXPECT_STRING = re.compile(r"expect\s+string\s+(.+)")
_OLD_EXPECT = re.compile(r"expected_fail_(message|regexp)\s*(.*)")
_HEXADECIMAL = re.compile(r"[-+]?0[xX][0-9a-fA-F]+")


class Load(NamedTuple):
    interval_ms: int
    with_nhcb: bool
    lines: tuple[str, ...]


@dataclass
class Case:
    """One `eval`, with every `load` since the last `clear`. An instant query has no step.

    `expectations` maps each kind of `expect` that is present to the patterns that its messages must match.
    An instant query may expect a `text`, or a range vector with samples at `sample_times_ms`.
    """

    name: str
    loads: tuple[Load, ...]
    query: str
    start_ms: int
    end_ms: int
    step_ms: int
    expectations: dict[str, list[str]] = field(default_factory=dict)
    result_lines: list[str] = field(default_factory=list)
    text: str | None = None
    sample_times_ms: range | None = None

    @property
    def times_ms(self):
        """Those of the expected values."""
        return self.sample_times_ms or range(self.start_ms, self.end_ms + 1, self.step_ms or 1)


def read_cases(name, text):
    cases, loads = [], ()
    lines = [line.strip() for line in text.split("\n")]
    pending = iter(enumerate(("" if line.startswith("#") else line for line in lines), 1))
    for number, line in pending:
        if line.lower() == "clear":
            loads = ()
        elif load := _LOAD.fullmatch(line):
            loads += (Load(_time_ms(load[2]), bool(load[1]), _block(pending)),)
        elif command := _EVAL.fullmatch(line):
            cases.append(_case(f"{name}:{number}", loads, command, _block(pending)))
        elif line:
            raise ValueError(f"{name}:{number}: not a command: {line}")
    return cases


def _block(pending):
    """A command's lines end at the first blank line or comment."""
    return tuple(iter(lambda: next(pending, (0, ""))[1], ""))


def _time_ms(text):
    return round(float(text) * 1000) if text[-1].isdigit() else parse_duration_ms(text)


def _case(name, loads, command, lines):
    start_ms = _time_ms(command["start"] or command["at"] or "0")
    end_ms = _time_ms(command["end"]) if command["end"] else start_ms
    case = Case(name, loads, command["query"], start_ms, end_ms, _time_ms(command["step"] or "0"))
    if command["kind"]:
        case.expectations[command["kind"]] = []
    for line in lines:
        if expect := _EXPECT_RANGE.fullmatch(line):
            first_ms, last_ms, step_ms = map(_time_ms, expect.groups())
            case.sample_times_ms = range(first_ms, last_ms + 1, step_ms)
            continue
        if expect := _EXPECT_STRING.fullmatch(line):
            case.text = parse(expect[1]).value
            continue
        if expect := _EXPECT.fullmatch(line):
            kind, form, text = expect.groups()
        elif expect := _OLD_EXPECT.fullmatch(line):
            kind, form, text = "fail", *expect.groups()
        else:
            # A number alone may be hexadecimal; among a series' values, `0x3` is four zeros.
            case.result_lines.append(str(int(line, 16)) if _HEXADECIMAL.fullmatch(line) else line)
            continue
        patterns = case.expectations.setdefault(kind, [])
        if form:
            patterns.append(text if form.startswith("regex") else f"^{re.escape(text)}$")
    return case
