"""Compiles one of Go's text templates to nested functions."""

from contextlib import suppress

from promlake.common.yaml_source import suggestion

from . import steps
from .functions import DATA_FUNCTIONS, FUNCTIONS
from .steps import PREDEFINED, Code, Run
from .tokens import Token, character_of, number_of, string_of, tokens_of
from .values import MAX_NESTING, AlertData, TemplateError, bounded

_CONSTANTS = {"true": True, "false": False, "nil": None}
_LITERALS = {"string": string_of, "number": number_of, "character": character_of}


class Template:
    """Raises TemplateError for what Prometheus would not load.

    `flaws` are the mistakes that Prometheus loads. They fail only when an expansion reaches them.
    """

    def __init__(self, source: str) -> None:
        bounded(source)
        self.source = source
        self.is_plain = "{{" not in source
        compiler = _Compiler(source)
        self._code = compiler.template()
        self.flaws = compiler.flaws

    def expand(self, data: AlertData) -> str:
        """As in Prometheus, a failure becomes the text, so that the alert is still sent."""
        if self.is_plain:
            return self.source
        run = Run(data)
        try:
            self._code(run, data)
        except TemplateError as error:
            return f"<error expanding template: {error}>"
        return run.output


class _Compiler:
    def __init__(self, source: str) -> None:
        self._tokens = list(tokens_of(source))[::-1]
        self._scope = list(zip(PREDEFINED, range(len(PREDEFINED)), strict=True))
        self._places = len(PREDEFINED)
        self._nesting = 0
        self._open_loops = 0
        self._defined: dict[str, Code] = {}
        self._defined_as_blank: set[str] = set()
        self.flaws: list[str] = []

    def template(self) -> Code:
        code, ending = self._body()
        if ending:
            raise TemplateError(f"{{{{ {ending} }}}} has no if, with or range before it")
        return code

    def _flaw(self, message: str) -> Code:
        self.flaws.append(message)
        return steps.failing(message)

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

    def _body(self) -> tuple[Code, str | None]:
        """The code up to the next `else` or `end`, and which of them it was."""
        parts: list[Code] = []
        ending = None
        while ending is None and self._tokens[-1].kind != "end":
            token = self._tokens.pop()
            if token.kind == "text":
                parts.append(steps.printing(steps.constant(token.text)))
            elif (ending := self._take("else", "end")) is None:
                parts.append(self._action())
        return steps.in_turn(parts), ending

    def _action(self) -> Code:
        if keyword := self._take("if", "with", "range"):
            return self._control(keyword)
        if keyword := self._take("define", "template", "block"):
            return self._named_template(keyword)
        if keyword := self._take("break", "continue"):
            if not self._open_loops:
                raise TemplateError(f"{keyword} is outside a range")
            self._require("}}")
            return steps.leaving(keyword)
        value, places = self._declared_pipeline(1)
        return steps.storing(value, places) if places else steps.printing(value)

    def _named_template(self, keyword: str) -> Code:
        """`block` both defines one and calls it."""
        if (token := self._tokens.pop()).kind != "string":
            raise TemplateError(f"{keyword} needs a name in quotes")
        name = string_of(token.text)
        if keyword == "define":
            if self._nesting:
                raise TemplateError("define cannot be inside anything else")
            self._require("}}")
            self._define(name)
            return steps.constant(None)
        is_bare = keyword == "template" and self._take("}}")
        argument = steps.constant(None) if is_bare else steps.storing(*self._declared_pipeline(1))
        if keyword == "block":
            self._define(name)
        return steps.including(name, self._defined, argument, self._nesting + 1)

    def _define(self, name: str) -> None:
        """A blank definition gives way to another of its name."""
        ahead = [token for token in self._tokens[:-4:-1] if token.kind != "text" or token.text.strip()]
        is_blank = [token.text for token in ahead[:2]] == ["{{", "end"]
        outer = self._scope, self._open_loops
        self._scope, self._open_loops = [("$", 0)], 0
        self._nest(1)
        body, ending = self._body()
        self._nest(-1)
        self._scope, self._open_loops = outer
        if ending != "end":
            raise TemplateError(f"template {name[:100]!r} has no {{{{ end }}}}")
        self._require("}}")
        if name not in self._defined or name in self._defined_as_blank:
            self._defined[name] = body
            (self._defined_as_blank.add if is_blank else self._defined_as_blank.discard)(name)
        elif not is_blank:
            raise TemplateError(f"template {name[:100]!r} is defined twice")

    def _control(self, keyword: str) -> Code:
        self._nest(1)
        outer_variables = len(self._scope)
        value, places = self._declared_pipeline(2 if keyword == "range" else 1)
        self._open_loops += keyword == "range"
        body, ending = self._body()
        self._open_loops -= keyword == "range"
        otherwise = steps.constant(None)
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
            return steps.looping(steps.storing(value, places), places, body, otherwise)
        return steps.branching(steps.storing(value, places), body, otherwise, moves_dot=keyword == "with")

    def _declared_pipeline(self, most_variables: int, closing: str = "}}") -> tuple[Code, list[int]]:
        """A pipeline up to `closing`, and the places of the variables that `:=` or `=` gives it to."""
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
        self._require(closing)
        if operator == ":=":
            self._scope += [(name, self._places + position) for position, name in enumerate(names)]
            self._places += len(names)
        return value, [self._place_of(name) for name in names]

    def _place_of(self, name: str) -> int:
        places = dict(self._scope)
        if name not in places:
            raise TemplateError(f"undefined variable {name[:100]}{suggestion(name, places)}")
        return places[name]

    def _pipeline(self) -> Code:
        outer_nesting = self._nesting
        code = None
        while code is None or (self._take("|") and self._tokens[-1].text not in (")", "}}")):
            self._nest(1)
            code = self._command(code)
        self._nesting = outer_nesting
        return code

    def _command(self, piped: Code | None) -> Code:
        head = self._tokens[-1]
        is_call = head.kind == "name" and head.text not in _CONSTANTS and not self._has_field_at(-2)
        if is_call:
            self._tokens.pop()
        else:
            target, names = self._chain()
        arguments = []
        while self._tokens[-1].text not in ("|", ")", "}}"):
            arguments.append(steps.selecting(*self._chain(), []))
        arguments += [piped] if piped else []
        if is_call:
            return self._call(head.text, arguments)
        if arguments and not names:
            return self._flaw(f"what starts with {head.text[:100]} is no function, so it takes no arguments")
        return steps.selecting(target, names, arguments)

    def _has_field_at(self, position: int) -> bool:
        return self._tokens[position].kind == "field" and self._tokens[position].attached

    def _chain(self) -> tuple[Code, list[str]]:
        """A value, and the names that follow it with dots."""
        token = self._tokens.pop()
        code = self._term(token)
        names = [token.text[1:]] if token.kind == "field" and token.text != "." else []
        while self._has_field_at(-1):
            names.append(self._tokens.pop().text[1:])
        if not all(name.isidentifier() for name in names):
            raise TemplateError('a dot needs a name after it; for odd names use (index $labels "name")')
        return code, names

    def _term(self, token: Token) -> Code:
        match token.kind:
            case kind if kind in _LITERALS:
                return steps.constant(_LITERALS[kind](token.text))
            case "field":
                return lambda run, dot: dot
            case "variable":
                place = self._place_of(token.text)
                return lambda run, dot: run.variables.get(place)
            case "name" if token.text in _CONSTANTS:
                return steps.constant(_CONSTANTS[token.text])
            case "name":
                return self._call(token.text, [])
        if token.text != "(":
            raise TemplateError(f"expected a value but found {token.text}")
        return steps.storing(*self._declared_pipeline(1, closing=")"))

    def _call(self, name: str, arguments: list[Code]) -> Code:
        if name in ("and", "or"):
            if arguments:
                return steps.short_circuit(arguments, stop_at=name == "or")
        elif function := FUNCTIONS.get(name) or DATA_FUNCTIONS.get(name):
            data: list[Code] = [lambda run, dot: run.data] if name in DATA_FUNCTIONS else []
            with suppress(TypeError):
                return steps.calling(function, data + arguments)
        else:
            raise TemplateError(
                f"unknown function {name[:100]!r}{suggestion(name, FUNCTIONS | DATA_FUNCTIONS)}"
            )
        return self._flaw(f"wrong number of arguments for {name}")
