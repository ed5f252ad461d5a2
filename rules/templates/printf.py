"""Go's `printf`, including the notes that it leaves in the text about mistakes."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from promlake.query.promql.literals import quote

from .times import METHODS
from .values import MAX_TEXT_CHARACTERS, TemplateError, bounded, format_float, is_integer, to_text, type_name

_INDEX = r"(\[[^\]]{0,20}\]|\[)?"
_DIRECTIVE = re.compile(
    rf"%([-+# 0]*){_INDEX}(\*|[0-9]{{0,7}})(?:(\.)(?=.){_INDEX}(\*|[0-9]{{0,7}}))?{_INDEX}(.?)", re.DOTALL
)
_LARGEST_WIDTH = 10**6


class _Format(NamedTuple):
    verb: str
    flags: str
    width: int
    precision: int | None


def sprintf(pattern: str, values: Sequence[Any]) -> str:
    printer = _Printer(values)
    text = _DIRECTIVE.sub(printer.expand, pattern)
    if not printer.is_reordered and (unused := values[printer.position :]):
        extras = ("<nil>" if each is None else f"{type_name(each)}={to_text(each)}" for each in unused)
        text += f"%!(EXTRA {', '.join(extras)})"
    return bounded(text)


class _Printer:
    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self._length = 0
        self._has_bad_index = False
        self.position = 0
        self.is_reordered = False

    def expand(self, directive: re.Match[str]) -> str:
        text = self._text_of(directive)
        self._length += len(text)
        if self._length > MAX_TEXT_CHARACTERS:
            raise TemplateError(f"printf wrote more than {MAX_TEXT_CHARACTERS:,} characters")
        return text

    def _text_of(self, directive: re.Match[str]) -> str:
        flags, first_index, width_text, dot, second_index, precision_text, last_index, verb = (
            directive.groups()
        )
        # An index belongs right before a * or the verb.
        self._has_bad_index = bool(first_index and width_text != "*" and (width_text or dot))
        notes, precision = "", None
        if (width := self._number(first_index, width_text)) is None:
            notes, width = "%!(BADWIDTH)", 0
        if dot and ((precision := self._number(second_index, precision_text)) is None or precision < 0):
            notes, precision = notes + "%!(BADPREC)", None
        self._move_to(last_index)
        if verb in ("%", ""):
            return notes + (verb or "%!(NOVERB)")
        if self._has_bad_index or self.position >= len(self._values):
            return f"{notes}%!{verb}({'BADINDEX' if self._has_bad_index else 'MISSING'})"
        flags = flags.replace("+", "") if verb == "v" else flags
        return notes + _formatted(
            self._take(), _Format(verb, flags + "-" * (width < 0), abs(width), precision)
        )

    def _move_to(self, index: str | None) -> None:
        if index:
            self.is_reordered = True
            if re.fullmatch(r"\[[0-9]+\]", index) and 1 <= int(index[1:-1]) <= len(self._values):
                self.position = int(index[1:-1]) - 1
            else:
                self._has_bad_index = True

    def _number(self, index: str | None, text: str) -> int | None:
        self._move_to(index)
        if text != "*":
            return int(text or 0)
        number = self._take() if self.position < len(self._values) else None
        return number if number is not None and is_integer(number) and abs(number) <= _LARGEST_WIDTH else None

    def _take(self) -> Any:
        self.position += 1
        return self._values[self.position - 1]


def _formatted(value: Any, form: _Format) -> str:
    verb = form.verb
    if verb == "T":
        return _padded(type_name(value)[: form.precision], form)
    if isinstance(value, dict):
        is_literal = verb == "v" and "#" in form.flags
        pairs = ""
        for name, item in sorted(value.items()):
            separator = pairs and (", " if is_literal else " ")
            pairs = bounded(f"{pairs}{separator}{_formatted(name, form)}:{_formatted(item, form)}")
        return f"{type_name(value)}{{{pairs}}}" if is_literal else f"map[{pairs}]"
    if verb in "svqxX" and (isinstance(value, str) or type(value) in METHODS):
        return _padded(_string(str(value), form), form)
    if isinstance(value, float) and verb in "vfFeEgGxXb":
        return _float(value, form)
    if is_integer(value) and verb in "vdxXoOb":
        return _integer(int(value), form)
    if is_integer(value) and verb in "cqU":
        return _padded(_character(value, form), form)
    if verb == "v" or (verb == "t" and isinstance(value, bool)):
        return _padded(to_text(value), form)
    if value is None:
        return f"%!{verb}(<nil>)"
    return f"%!{verb}({type_name(value)}={_formatted(value, form._replace(verb='v'))})"


def _padded(text: str, form: _Format) -> str:
    if "-" in form.flags:
        return text.ljust(form.width)
    return text.rjust(form.width, "0" if "0" in form.flags else " ")


def _string(text: str, form: _Format) -> str:
    verb, flags = form.verb, form.flags
    if verb in "xX":
        data, prefix = text.encode()[: form.precision], "0x" * ("#" in flags)
        digits = data.hex(" ").replace(" ", f" {prefix}") if " " in flags else data.hex()
        digits = digits and prefix + digits
        return digits.upper() if verb == "X" else digits
    text = text[: form.precision]
    if verb == "q" and "#" in flags and not re.search("[\0-\b\n-\x1f`\x7f\ufeff]", text):
        return f"`{text}`"
    return _quoted(text, '"', flags) if verb == "q" or (verb == "v" and "#" in flags) else text


def _quoted(text: str, mark: str, flags: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        return f"\\u{code:04x}" if (code := ord(found[0])) < 0x10000 else f"\\U{code:08x}"

    return re.sub("[^\0-\x7f]", escaped, quote(text, mark)) if "+" in flags else quote(text, mark)


def _character(code: int, form: _Format) -> str:
    is_valid = 0 <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
    character = chr(code) if is_valid else "\ufffd"
    if form.verb == "U":
        is_shown = "#" in form.flags and is_valid and character.isprintable()
        return f"U+{code % 2**64:0{max(form.precision or 0, 4)}X}" + f" '{character}'" * is_shown
    return _quoted(character, "'", form.flags) if form.verb == "q" else character


def _sign(is_negative: bool, flags: str) -> str:
    return "-" if is_negative else "+" if "+" in flags else " " if " " in flags else ""


def _integer(value: int, form: _Format) -> str:
    verb, flags, width, precision = form
    sign, digits = _sign(value < 0, flags), format(abs(value), {"v": "d", "O": "o"}.get(verb, verb))
    if precision is not None:
        sign, digits = (sign, digits.zfill(precision)) if value or precision else ("", "")
    elif "0" in flags and "-" not in flags:
        digits = digits.zfill(width - len(sign))
    prefixes = {"x": "0x", "X": "0X", "b": "0b", "o": "0" * (digits[:1] != "0")} if "#" in flags else {}
    prefix = "0o" if verb == "O" else prefixes.get(verb, "")
    return _padded(sign + prefix + digits, form._replace(flags=flags.replace("0", "")))


def _float(value: float, form: _Format) -> str:
    verb, flags, width, precision = form
    sign, size = _sign(math.copysign(1, value) < 0 and not math.isnan(value), flags), abs(value)
    if not math.isfinite(value):
        text = f"{sign}NaN" if math.isnan(value) else f"{sign or '+'}Inf"
        return _padded(text, form._replace(flags=flags.replace("0", "")))
    if verb in "xXb":
        digits = _binary_float(size, verb, precision)
    elif "#" in flags and verb != "v":
        shortest = len(format_float(size, "g", None).partition("e")[0].replace(".", "").lstrip("0"))
        usual = max(shortest, 6) if verb in "gG" else 6
        digits = f"{size:#.{usual if precision is None else precision}{verb}}"
    else:
        digits = format_float(size, "g" if verb == "v" else verb, precision)
    if "0" in flags and "-" not in flags:
        digits = digits.rjust(width - len(sign), "0")
    return _padded(sign + digits, form)


def _binary_float(size: float, verb: str, precision: int | None) -> str:
    fraction, exponent = math.frexp(size)
    if verb == "b":
        exponent = max(exponent - 53, -1074) if size else -1074
        return f"{int(math.ldexp(size, -exponent))}p{exponent:+}"
    places = 13 if precision is None else min(precision, 13)
    mantissa, exponent = round(fraction * 2 * 16**places), exponent - bool(size)
    if mantissa == 2 * 16**places:
        mantissa, exponent = mantissa // 2, exponent + 1
    digits = f"{mantissa:0{places + 1}x}"
    rest = digits[1:].rstrip("0") if precision is None else digits[1:].ljust(precision, "0")
    text = f"0x{digits[0]}{rest and '.'}{rest}p{exponent:+03}"
    return text.upper() if verb == "X" else text
