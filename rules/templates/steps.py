"""The pieces that a template is compiled to: functions of one expansion and the value of `.`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .values import MAX_TEXT_CHARACTERS, AlertData, TemplateError, field_of, is_integer, to_output, type_name

MAX_LOOP_STEPS = 100_000
# Of templates that call one another, with the blocks around each call. Python's stack is small.
MAX_CALL_NESTING = 100

PREDEFINED = ("$", "$labels", "$value", "$externalLabels", "$externalURL")


class Run:
    """One expansion. Each declared variable has its own place in `variables`."""

    __slots__ = ("call_nesting", "data", "loop_steps", "output", "variables")

    def __init__(self, data: AlertData) -> None:
        self.data = data
        values = (data, data.labels, data.value, data.external_labels, data.external_url)
        self.variables: dict[int, Any] = dict(enumerate(values))
        self.output = ""
        self.loop_steps = self.call_nesting = 0

    def count_steps(self, count: int) -> None:
        self.loop_steps += count
        if self.loop_steps > MAX_LOOP_STEPS:
            raise TemplateError(f"its ranges and templates take more than {MAX_LOOP_STEPS:,} steps")


class _LeaveStep(Exception):
    """Its argument is `break` or `continue`."""


Code = Callable[[Run, Any], Any]


def constant(value: Any) -> Code:
    return lambda run, dot: value


def failing(message: str) -> Code:
    def fail(run: Run, dot: Any) -> None:
        raise TemplateError(message)

    return fail


def in_turn(steps: list[Code]) -> Code:
    def run_steps(run: Run, dot: Any) -> None:
        for step in steps:
            step(run, dot)

    return run_steps


def selecting(code: Code, names: list[str], arguments: list[Code]) -> Code:
    """The arguments are for the last name, which is then a method."""

    def select(run: Run, dot: Any) -> Any:
        value = code(run, dot)
        for name in names[:-1]:
            value = field_of(value, name, [])
        return field_of(value, names[-1], [argument(run, dot) for argument in arguments])

    return select if names else code


def calling(function: Callable[..., Any], arguments: list[Code]) -> Code:
    """Raises TypeError for a wrong number of arguments."""
    inspect.signature(function).bind(*arguments)
    return lambda run, dot: function(*[argument(run, dot) for argument in arguments])


def short_circuit(arguments: list[Code], stop_at: bool) -> Code:
    def choose(run: Run, dot: Any) -> Any:
        for argument in arguments:
            if bool(value := argument(run, dot)) == stop_at:
                break
        return value

    return choose


def including(name: str, defined: Mapping[str, Code], argument: Code, nesting: int) -> Code:
    """A defined template sees none of its caller's variables."""

    def include(run: Run, dot: Any) -> None:
        if name not in defined:
            raise TemplateError(f"template {name[:100]!r} is not defined")
        run.count_steps(1)
        value, outer_variables = argument(run, dot), run.variables
        run.variables = {0: value}
        run.call_nesting += nesting
        if run.call_nesting > MAX_CALL_NESTING:
            raise TemplateError(f"its templates are nested more than {MAX_CALL_NESTING} levels deep")
        defined[name](run, value)
        run.call_nesting -= nesting
        run.variables = outer_variables

    return include


def printing(code: Code) -> Code:
    def write(run: Run, dot: Any) -> None:
        run.output += to_output(code(run, dot))
        if len(run.output) > MAX_TEXT_CHARACTERS:
            raise TemplateError(f"it wrote more than {MAX_TEXT_CHARACTERS:,} characters")

    return write


def storing(code: Code, places: list[int]) -> Code:
    def store(run: Run, dot: Any) -> Any:
        value = code(run, dot)
        run.variables.update(dict.fromkeys(places, value))
        return value

    return store if places else code


def leaving(keyword: str) -> Code:
    def leave(run: Run, dot: Any) -> None:
        raise _LeaveStep(keyword)

    return leave


def branching(condition: Code, body: Code, otherwise: Code, moves_dot: bool) -> Code:
    def branch(run: Run, dot: Any) -> None:
        if value := condition(run, dot):
            body(run, value if moves_dot else dot)
        else:
            otherwise(run, dot)

    return branch


def looping(collection: Code, places: list[int], body: Code, otherwise: Code) -> Code:
    def loop(run: Run, dot: Any) -> None:
        count, items = _items_of(collection(run, dot), len(places))
        if not count:
            otherwise(run, dot)
        run.count_steps(count)
        for key, item in items:
            run.variables.update(zip(reversed(places), (item, key), strict=False))
            try:
                body(run, item)
            except _LeaveStep as leave:
                if leave.args == ("break",):
                    break

    return loop


def _items_of(collection: Any, variables: int) -> tuple[int, Iterable[tuple[Any, Any]]]:
    if isinstance(collection, dict):
        return len(collection), sorted(collection.items())
    if isinstance(collection, list) or collection is None:
        return len(collection or ()), enumerate(collection or ())
    if is_integer(collection) and variables < 2:
        return max(collection, 0), enumerate(range(collection))
    raise TemplateError(f"range can't iterate over {type_name(collection)}")
