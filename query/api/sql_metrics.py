"""Which metrics a SQL statement can read, told from its text. Whatever is not plainly narrow reads all."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from promlake.common.errors import BadInputError
from promlake.common.regex import Regex
from promlake.query.sql.source.fleet import report, usage

VIEWS = ("samples", "series", "histograms", "exemplars", "rollups")
RANGE_MACROS = ("samples_between", "histograms_between", "exemplars_between", "rollups_between")
METRIC_MACROS = ("metric_table", "metric_rollups", "counter_steps")
FLEET_MACROS = {"gpu_usage": usage.METRICS, "job_report": report.METRICS}

_MAX_TOKENS = 5000
_MAX_DEPTH = 20
_TOKEN = re.compile(
    r"""(?P<skipped>\s+|--[^\r\n]*)
    |(?P<opaque>/\*|\$|e'|(?:query\w*|read_\w+|parquet_\w+)"?\s*\()
    |'(?P<text>(?:[^']++|'')*+)'|"(?P<quoted>(?:[^"]++|"")*+)"|(?P<word>\w+)|(?P<sign>[=~<>!*]+|.)""",
    re.I | re.X | re.S,
)
_OPENINGS, _CLOSINGS = ("(", "[", "{", "case"), (")", "]", "}", "end")
_AFTER_WHERE = (";", "group", "order", "limit", "having", "qualify", "window", "union", "except", "intersect")
# After these, a view's name is a column's.
_BEFORE_COLUMN = ("as", "by", "select", "where", "and", "or", "having")


class MetricFilter(NamedTuple):
    kind: Literal["name", "pattern"]
    text: str


class _Token(NamedTuple):
    """Keywords and signs are in `word`. `name` is any identifier, and `text` what is between quotes."""

    word: str = ""
    name: str = ""
    text: str | None = None


def metrics_read_by(query: str) -> list[MetricFilter] | None:
    """None if it may read any."""
    tokens = _tokens(query)
    if tokens is None:
        return None
    filters = []
    for at, token in enumerate(tokens):
        # DuckDB also takes a quoted text for a view's name.
        name = token.name or (token.text or "").lower()
        if ".parquet" in name:
            return None
        if name in METRIC_MACROS:
            found = _first_argument(tokens[at + 1 : at + 4])
        elif name in FLEET_MACROS:
            found = [MetricFilter("name", metric) for metric in FLEET_MACROS[name]]
        elif name in (*VIEWS, *RANGE_MACROS) and not (at and tokens[at - 1].word in _BEFORE_COLUMN):
            found = _filters_after(tokens[at + 1 :], has_arguments=name in RANGE_MACROS)
        else:
            continue
        if found is None:
            return None
        filters += found
    return filters


def _tokens(query: str) -> list[_Token] | None:
    tokens: list[_Token] = []
    for found in _TOKEN.finditer(query):
        if (
            found["opaque"]
            or len(tokens) > _MAX_TOKENS
            or (found["quoted"] or "").lower().startswith("query")
        ):
            return None
        if found["text"] is not None:
            tokens.append(_Token(text=found["text"].replace("''", "'")))
        elif found["sign"]:
            tokens.append(_Token(word=found["sign"]))
        elif not found["skipped"]:
            name = (found["word"] or found["quoted"]).lower()
            may_be_keyword = found["word"] and not (tokens and tokens[-1].word == ".")
            tokens.append(_Token(name if may_be_keyword else "", name))
    return tokens


def _first_argument(tokens: Sequence[_Token]) -> list[MetricFilter] | None:
    match tokens:
        case [_Token(word="("), _Token(text=str(metric)), _Token(word="," | ")")]:
            return [MetricFilter("name", metric)]
    return None


def _filters_after(tokens: Sequence[_Token], has_arguments: bool) -> list[MetricFilter] | None:
    """Of `[(arguments)] [[AS] alias] WHERE condition`."""
    opening = list(itertools.islice(_outer_words(tokens), has_arguments, has_arguments + 3))
    words = [word for _, word in opening]
    if "where" not in words or (words.index("where") == 2 and words[0] != "as"):
        return None
    condition = tokens[opening[words.index("where")][0] + 1 :]
    ends = (at for at, word in _outer_words(condition) if word in (*_CLOSINGS, *_AFTER_WHERE))
    return _filters_of(condition[: next(ends, None)], 0)


def _outer_words(tokens: Sequence[_Token]) -> Iterator[tuple[int, str]]:
    """Those outside brackets, with their places. An opening bracket stands for all that it holds."""
    depth = 0
    for at, token in enumerate(tokens):
        if depth == 0:
            yield at, token.word
        depth += (token.word in _OPENINGS) - (token.word in _CLOSINGS)
        if depth < 0:
            return


def _split(tokens: Sequence[_Token], operator: str) -> list[Sequence[_Token]]:
    cuts, is_in_between = [-1], False
    for at, word in _outer_words(tokens):
        if word == operator and not (is_in_between and word == "and"):
            cuts.append(at)
        is_in_between = word == "between" or (is_in_between and word != "and")
    return [tokens[cut + 1 : end] for cut, end in zip(cuts, [*cuts[1:], len(tokens)], strict=True)]


def _filters_of(condition: Sequence[_Token], depth: int) -> list[MetricFilter] | None:
    """Each side of an OR must filter on the metric, and one side of an AND."""
    if depth > _MAX_DEPTH or any(word in ("select", "from", ",") for _, word in _outer_words(condition)):
        return None
    filters = []
    for alternative in _split(condition, "or"):
        found = next(filter(None, (_comparison(part, depth) for part in _split(alternative, "and"))), None)
        if found is None:
            return None
        filters += found
    return filters


def _comparison(tokens: Sequence[_Token], depth: int) -> list[MetricFilter] | None:
    match tokens:
        case [_Token(word="("), *inner, _Token(word=")")] if len(list(_outer_words(tokens))) == 1:
            return _filters_of(inner, depth + 1)
        case [_Token(name="metric"), _Token(word="=" | "=="), _Token(text=str(metric))]:
            return [MetricFilter("name", metric)]
        case [_Token(name="metric"), _Token(word="in"), _Token(word="("), *items, _Token(word=")")]:
            names = [MetricFilter("name", item.text) for item in items[::2] if item.text is not None]
            is_list = len(items) == 2 * len(names) - 1 and all(item.word == "," for item in items[1::2])
            return names if is_list else None
        case [_Token(name="metric"), _Token(word="like" | "ilike"), _Token(text=str(like))]:
            parts = ({"%": ".*", "_": "."}.get(letter) or f"\\x{{{ord(letter):x}}}" for letter in like)
            return _pattern("(?i)" + "".join(parts))
        case [_Token(name="metric"), _Token(word="~"), _Token(text=str(pattern))]:
            return _pattern(pattern)
    return None


def _pattern(text: str) -> list[MetricFilter] | None:
    try:
        Regex.whole(text)
    except BadInputError:
        return None
    return [MetricFilter("pattern", text)]
