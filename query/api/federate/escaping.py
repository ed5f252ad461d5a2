"""The ways in which a scraper can ask for names that hold more than letters, digits and underscores."""

import functools
import re
from collections.abc import Callable
from enum import StrEnum

import pyarrow as pa

from promlake.common import work

LABEL_CHARACTERS = "a-zA-Z0-9_"
METRIC_CHARACTERS = "a-zA-Z0-9_:"


class Escaping(StrEnum):
    NONE = "allow-utf-8"
    UNDERSCORES = "underscores"
    DOTS = "dots"
    VALUES = "values"


# What a name then starts with, and what stands for an underscore or an odd character in it.
_SPELLINGS: dict[Escaping, tuple[str, Callable[[str], str]]] = {
    Escaping.UNDERSCORES: ("", lambda character: "_"),
    Escaping.DOTS: ("", lambda character: "_dot_" if character == "." else "__"),
    Escaping.VALUES: ("U__", lambda character: "__" if character == "_" else f"_{ord(character):x}_"),
}


def escaped(names: pa.StringArray, allowed_characters: str, escaping: Escaping) -> pa.StringArray:
    """A name that has only those characters, and starts with no digit, stays as it is."""
    if escaping is Escaping.NONE:
        return names
    distinct = names.dictionary_encode()
    escape = functools.partial(_escape, f"^[0-9]|[^{allowed_characters}]", *_SPELLINGS[escaping])
    return pa.array(map(escape, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)


def _escape(odd: str, prefix: str, spell: Callable[[str], str], name: str) -> str:
    if not re.search(odd, name):
        return name
    work.checkpoint()
    return prefix + re.sub(f"{odd}|_", lambda found: spell(found[0]), name)
