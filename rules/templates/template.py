"""Compiles a template to nested functions, refusing at once whatever it could not expand later."""

import inspect
from collections.abc import Callable
from typing import Any

from promlake.common.yaml_source import suggestion

from .functions import DATA_FUNCTIONS, FUNCTIONS
from .tokens import Token, number_of, string_of, tokens_of
from .values import (
    MAX_TEXT_CHARACTERS,
    AlertData,
    TemplateError,
    bounded,
    field_of,
    to_text,
    type_name,
    unsupported_directive,
)

MAX_NESTING = 32
MAX_LOOP_STEPS = 100_000

_CONSTANTS = {"true": True, "false": False, "nil": None}
# Valid in Prometheus, but meant for its console pages, or needing Go's own types.
_UNSUPPORTED = {"define", "template", "block", "tmpl", "args", "call", "js", "toTime", "toDuration", "now"}
_PREDEFINED = ("$", "$labels", "$value", "$externalLabels", "$externalURL")


class _Run:
    """One expansion. Each declared variable has its own place in `variables`."""

    __slots__ = ("data", "loop_steps", "output", "variables")

    def __init__(self, data: AlertData, declared: int) -> None:
        self.data = data
        self.variables = [data, data.labels, data.value, data.external_labels, data.external_url]
        self.variables += [None] * declared
        self.output = ""
        self.loop_steps = 0


class _LeaveStep(Exception):
    """Its argument is `break` or `continue`."""


# Takes the run and the value of `.`.
_Code = Callable[[_Run, Any], Any]


class Template:
    """Raises TemplateError for a mistake, or for a construct that is not supported."""

    def __init__(self, source: str) -> None:
        bounded(source)
        self.source = source
        self.is_plain = "{{" not in source
        compiler = _Compiler(source)
        self._code = compiler.template()
        self._declared = compiler.places - len(_PREDEFINED)

    def expand(self, data: AlertData) -> str:
        """As in Prometheus, a failure becomes the text, so that the alert is still sent."""
        if self.is_plain:
            return self.source
        run = _Run(data, self._declared)
        try:
            self._code(run, data)
        except TemplateError as error:
            return f"<error expanding template: {error}>"
        return run.output


class _Compiler:
    def __init__(self, source: str) -> None:
        self._tokens = list(tokens_of(source))[::-1]
        self._scope = list(zip(_PREDEFINED, range(len(_PREDEFINED)), strict=True))
        self._nesting = 0
        self._open_loops = 0
        self.places = len(_PREDEFINED)

    def template(self) -> _Code:
        code, ending = self._body()
        if ending:
            raise TemplateError(f"{{{{ {ending} }}}} has no if, with or range before it")
        return code

    def _take(self, *texts: str) -> str | None:
        token = self._tokens[-1]
        return self._tokens.pop().text if token.text in texts and token.kind != "text" else None

    def _require(self, text: str) -> None:
        if not self._take(text):
            raise TemplateError(f"expected {text} but found {self._tokens[-1].text[:100]}")

    def _nest(self, levels: int) -> None:
        self._nesting += levels
        if self._nesting > MAX_NESTING:
            raise TemplateError(f"nested more than {MAX_NESTING} levels deep")

    def _body(self) -> tuple[_Code, str | None]:
        """The code up to the next `else` or `end`, and which of them it was."""
        steps: list[_Code] = []
        ending = None
        while ending is None and self._tokens[-1].kind != "end":
            token = self._tokens.pop()
            if token.kind == "text":
                steps.append(_printing(_constant(token.text)))
            elif (ending := self._take("else", "end")) is None:
                steps.append(self._action())

        def run_steps(run: _Run, dot: Any) -> None:
            for step in steps:
                step(run, dot)

        return run_steps, ending

    def _action(self) -> _Code:
        if keyword := self._take("if", "with", "range"):
            return self._control(keyword)
        if keyword := self._take("break", "continue"):
            if not self._open_loops:
                raise TemplateError(f"{keyword} is outside a range")
            self._require("}}")
            return _leaving(keyword)
        value, places = self._declared_pipeline(1)
        return _storing(value, places) if places else _printing(value)

    def _control(self, keyword: str) -> _Code:
        self._nest(1)
        outer_variables = len(self._scope)
        value, places = self._declared_pipeline(2 if keyword == "range" else 1)
        self._open_loops += keyword == "range"
        body, ending = self._body()
        self._open_loops -= keyword == "range"
        otherwise = _constant(None)
        if ending == "else" and keyword != "range" and self._take(keyword):
            otherwise = self._control(keyword)
        else:
            if ending == "else":
                self._require("}}")
                otherwise, ending = self._body()
            if ending != "end":
                raise TemplateError(f"{keyword} has no {{{{ end }}}}")
            self._require("}}")
        del self._scope[outer_variables:]
        self._nest(-1)
        if keyword == "range":
            return _looping(value, places, body, otherwise)
        return _branching(_storing(value, places), body, otherwise, moves_dot=keyword == "with")

    def _declared_pipeline(self, most_variables: int) -> tuple[_Code, list[int]]:
        """A pipeline up to `}}`, and the places of the variables that `:=` or `=` gives it to."""
        names: list[str] = []
        operator = None
        while not operator and self._tokens[-1].kind == "variable" and len(names) < most_variables:
            if self._tokens[-2].text not in (",", ":=", "="):
                break
            names.append(self._tokens.pop().text)
            operator = None if self._take(",") else self._take(":=", "=")
        if names and not operator:
            raise TemplateError(f"expected := after {names[-1]}")
        value = self._pipeline()
        self._require("}}")
        if operator == ":=":
            self._scope += [(name, self.places + position) for position, name in enumerate(names)]
            self.places += len(names)
        return value, [self._place_of(name) for name in names]

    def _place_of(self, name: str) -> int:
        places = dict(self._scope)
        if name not in places:
            raise TemplateError(f"undefined variable {name[:100]}{suggestion(name, places)}")
        return places[name]

    def _pipeline(self) -> _Code:
        outer_nesting = self._nesting
        code = None
        while code is None or self._take("|"):
            self._nest(1)
            code = self._command(code)
        self._nesting = outer_nesting
        return code

    def _command(self, piped: _Code | None) -> _Code:
        head = self._tokens[-1]
        is_call = head.kind == "name" and head.text not in _CONSTANTS
        if is_call:
            self._tokens.pop()
            self._check_pattern(head.text)
        operands = [] if is_call else [self._operand()]
        while self._tokens[-1].text not in ("|", ")", "}}"):
            operands.append(self._operand())
        operands += [piped] if piped else []
        if is_call:
            return _calling(head.text, operands)
        if len(operands) > 1:
            raise TemplateError(
                f"what starts with {head.text[:100]} is no function, so it takes no arguments"
            )
        return operands[0]

    def _check_pattern(self, function: str) -> None:
        first = self._tokens[-1]
        is_pattern = function == "printf" and first.kind == "string"
        if is_pattern and (directive := unsupported_directive(string_of(first.text))):
            raise TemplateError(f"printf's {directive} is not supported")

    def _operand(self) -> _Code:
        token = self._tokens.pop()
        code = self._term(token)
        names = [token.text[1:]] if token.kind == "field" and token.text != "." else []
        while self._tokens[-1].kind == "field" and self._tokens[-1].attached:
            names.append(self._tokens.pop().text[1:])
        if not all(name.isidentifier() for name in names):
            raise TemplateError('a dot needs a name after it; for odd names use (index $labels "name")')
        return _selecting(code, names) if names else code

    def _term(self, token: Token) -> _Code:
        match token.kind:
            case "string":
                return _constant(string_of(token.text))
            case "number":
                return _constant(number_of(token.text))
            case "field":
                return lambda run, dot: dot
            case "variable":
                place = self._place_of(token.text)
                return lambda run, dot: run.variables[place]
            case "name" if token.text in _CONSTANTS:
                return _constant(_CONSTANTS[token.text])
            case "name":
                return _calling(token.text, [])
        if token.text != "(":
            raise TemplateError(f"expected a value but found {token.text}")
        code = self._pipeline()
        self._require(")")
        return code


def _constant(value: Any) -> _Code:
    return lambda run, dot: value


def _selecting(code: _Code, names: list[str]) -> _Code:
    def select(run: _Run, dot: Any) -> Any:
        value = code(run, dot)
        for name in names:
            value = field_of(value, name)
        return value

    return select


def _calling(name: str, arguments: list[_Code]) -> _Code:
    if name in _UNSUPPORTED:
        raise TemplateError(f"{name} is not supported")
    if name in ("and", "or"):
        if not arguments:
            raise TemplateError(f"wrong number of arguments for {name}")
        return _short_circuit(arguments, stop_at=name == "or")
    if name in DATA_FUNCTIONS:
        arguments = [lambda run, dot: run.data, *arguments]
    function = FUNCTIONS.get(name) or DATA_FUNCTIONS.get(name)
    if function is None:
        raise TemplateError(f"unknown function {name[:100]!r}{suggestion(name, FUNCTIONS | DATA_FUNCTIONS)}")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise TemplateError(f"wrong number of arguments for {name}") from None
    return lambda run, dot: function(*[argument(run, dot) for argument in arguments])


def _short_circuit(arguments: list[_Code], stop_at: bool) -> _Code:
    def choose(run: _Run, dot: Any) -> Any:
        for argument in arguments:
            if bool(value := argument(run, dot)) == stop_at:
                break
        return value

    return choose


def _printing(code: _Code) -> _Code:
    def write(run: _Run, dot: Any) -> None:
        run.output += to_text(code(run, dot))
        if len(run.output) > MAX_TEXT_CHARACTERS:
            raise TemplateError(f"it wrote more than {MAX_TEXT_CHARACTERS:,} characters")

    return write


def _storing(code: _Code, places: list[int]) -> _Code:
    def store(run: _Run, dot: Any) -> Any:
        value = run.variables[places[0]] = code(run, dot)
        return value

    return store if places else code


def _leaving(keyword: str) -> _Code:
    def leave(run: _Run, dot: Any) -> None:
        raise _LeaveStep(keyword)

    return leave


def _branching(condition: _Code, body: _Code, otherwise: _Code, moves_dot: bool) -> _Code:
    def branch(run: _Run, dot: Any) -> None:
        if value := condition(run, dot):
            body(run, value if moves_dot else dot)
        else:
            otherwise(run, dot)

    return branch


def _looping(collection: _Code, places: list[int], body: _Code, otherwise: _Code) -> _Code:
    def loop(run: _Run, dot: Any) -> None:
        items = collection(run, dot)
        if not isinstance(items, dict | list):
            raise TemplateError(f"range can't iterate over {type_name(items)}")
        if not items:
            otherwise(run, dot)
        run.loop_steps += len(items)
        if run.loop_steps > MAX_LOOP_STEPS:
            raise TemplateError(f"its ranges take more than {MAX_LOOP_STEPS:,} steps")
        for key, item in sorted(items.items()) if isinstance(items, dict) else enumerate(items):
            for place, value in zip(reversed(places), (item, key), strict=False):
                run.variables[place] = value
            try:
                body(run, item)
            except _LeaveStep as leaving:
                if leaving.args == ("break",):
                    break

    return loop
