"""Reads rule files and manifests into checked, immutable descriptions of groups and rules."""

import glob
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from promlake.common.errors import BadInputError
from promlake.common.units import DAY_MS, milliseconds, parse_duration_ms
from promlake.common.yaml_source import ConfigError, Node, load_documents
from promlake.model.labels import METRIC_NAME
from promlake.query.promql.functions import ValueType
from promlake.query.promql.nodes import Expr, VectorSelector, walk
from promlake.query.promql.parser import parse
from promlake.query.promql.printer import to_text

from .alike import shared_template
from .manifests import KIND, GroupList, group_lists
from .settings import RuleSettings
from .templates.template import Template
from .templates.values import TemplateError

FLEET_FOLDER = Path(__file__).parent / "fleet"
MAX_DURATION_MS = 100 * 365 * DAY_MS
MAX_REPORTED_MISTAKES = 50

_GROUP_KEYS = ("name", "interval", "query_offset", "limit", "labels", "rules")
# For Thanos. The Operator leaves it out of what Prometheus loads.
_OPERATOR_GROUP_KEYS = (*_GROUP_KEYS, "partial_response_strategy")
_ALERT_ONLY_KEYS = ("for", "keep_firing_for", "annotations")
_RULE_KEYS = ("record", "alert", "expr", "labels", *_ALERT_ONLY_KEYS)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RuleSpec:
    """`query` is the expression as Prometheus prints it. `labels` include the group's."""

    name: str
    expr: Expr
    query: str
    labels: Mapping[str, str]

    @property
    def selectors(self) -> list[VectorSelector]:
        return [node for node in walk(self.expr) if isinstance(node, VectorSelector)]


@dataclass(frozen=True, slots=True)
class AlertSpec(RuleSpec):
    for_ms: int
    keep_firing_for_ms: int
    label_templates: Mapping[str, Template]
    annotation_templates: Mapping[str, Template]


@dataclass(frozen=True, slots=True)
class GroupSpec:
    """`limit` is the most results that one rule may have; 0 is no limit.

    `file` and `name` tell it from all others, so a manifest's `file` ends with `#namespace/name`.
    Groups from one `template` run at the same times, so that their rules can run as one.
    """

    name: str
    file: str
    interval_ms: int
    query_offset_ms: int
    limit: int
    rules: tuple[RuleSpec, ...]
    template: str | None

    def slot_at(self, time_ms: int) -> int:
        """The last evaluation time up to `time_ms`. Groups are spread in the same way on every server."""
        return time_ms - (time_ms - zlib.crc32((self.template or self.name).encode())) % self.interval_ms


def load_rules(settings: RuleSettings, *, must_match: bool = False) -> list[GroupSpec]:
    """Every group that the settings name. Raises ConfigError, with a line for each mistake.

    A glob that matches nothing is a mistake only with `must_match`, since a server's files may come later.
    """
    groups: list[GroupSpec] = []
    mistakes: list[str] = []
    for path in _paths(settings, mistakes, mistakes.append if must_match else log.warning):
        with _collecting(mistakes):
            groups += _read_file(path, settings, mistakes)
    if len(mistakes) > MAX_REPORTED_MISTAKES:
        mistakes[MAX_REPORTED_MISTAKES:] = [f"and {len(mistakes) - MAX_REPORTED_MISTAKES} more mistakes"]
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    return groups


def _paths(settings: RuleSettings, mistakes: list[str], report_no_match: Callable[[str], None]) -> list[Path]:
    paths = sorted(FLEET_FOLDER.glob("*.yaml")) if settings.fleet_rules else []
    for pattern in map(os.path.expanduser, settings.rules):
        if os.path.isdir(pattern):
            mistakes.append(f"{pattern}: is a folder; name its files, like '{Path(pattern, '*.yml')}'")
        elif os.path.exists(pattern) or not re.search(r"[*?\[]", pattern):
            paths.append(Path(pattern))
        elif matches := [Path(found) for found in sorted(glob.glob(pattern)) if not os.path.isdir(found)]:
            paths += matches
        else:
            report_no_match(f"No rule file matches {pattern!r}")
    # Overlapping globs must not run a file twice.
    return list({os.path.realpath(path): path for path in paths}.values())


def _read_file(path: Path, settings: RuleSettings, mistakes: list[str]) -> list[GroupSpec]:
    documents = load_documents(path)
    sources = list(group_lists(documents))
    if documents and not sources:
        log.warning("%s has no %s among its Kubernetes objects", path, KIND)
    groups: dict[tuple[str, str], GroupSpec] = {}
    for source in sources:
        own_mistakes: list[str] = []
        with _collecting(own_mistakes):
            what = "a rule file" if source.manifest is None else "spec"
            for node in Fields(source.node, what, ("groups",)).items("groups"):
                with _collecting(own_mistakes):
                    group = _read_group(node, source, settings, own_mistakes)
                    if groups.setdefault((group.file, group.name), group) is not group:
                        raise node.error(f"group {group.name!r} is in this file twice; rename one")
        where = "" if source.manifest is None else f" (in {KIND} {source.manifest!r})"
        mistakes += [mistake + where for mistake in own_mistakes]
    return list(groups.values())


@contextmanager
def _collecting(mistakes: list[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        mistakes.append(str(error))


def _file_of(source: GroupList) -> str:
    return source.node.file + ("" if source.manifest is None else f"#{source.manifest}")


def _read_group(node: Node, source: GroupList, settings: RuleSettings, mistakes: list[str]) -> GroupSpec:
    keys = _GROUP_KEYS if source.manifest is None else _OPERATOR_GROUP_KEYS
    name = Fields(node, "a group", keys).text("name")
    if not name:
        raise node.error("a group needs a name")
    fields = Fields(node, f"group {name!r}", keys)
    limit = fields.text("limit") or "0"
    if not re.fullmatch("-?[0-9]{1,18}", limit):
        raise fields.error("limit", f"{limit!r} is not a whole number")
    labels = fields.pairs("labels")
    rules = []
    for rule in fields.items("rules"):
        with _collecting(mistakes):
            rules.append(_read_rule(rule, labels))
    return GroupSpec(
        name,
        _file_of(source),
        fields.duration_ms("interval", 0) or milliseconds(settings.rule_interval),
        fields.duration_ms("query_offset", milliseconds(settings.rule_query_offset)),
        max(int(limit), 0),
        tuple(rules),
        shared_template([rule.expr for rule in rules]),
    )


def _read_rule(node: Node, group_labels: dict[str, Node]) -> RuleSpec:
    unchecked = Fields(node, "a rule", None)
    record, alert = unchecked.text("record"), unchecked.text("alert")
    fields = Fields(node, f"rule {record or alert!r}" if record or alert else "a rule", _RULE_KEYS)
    if bool(record) == bool(alert):
        raise node.error("a rule needs either 'record' or 'alert', and not both")
    expr = _read_expr(fields)
    label_nodes = dict(sorted((group_labels | fields.pairs("labels")).items()))
    if METRIC_NAME in label_nodes:
        raise label_nodes[METRIC_NAME].error(f"{fields.what}: a rule cannot set the label {METRIC_NAME}")
    labels = {name: value.text(f"label {name}") for name, value in label_nodes.items()}
    for_ms, keep_firing_for_ms = fields.duration_ms("for", 0), fields.duration_ms("keep_firing_for", 0)
    annotation_nodes = fields.pairs("annotations")
    if alert:
        return AlertSpec(
            alert,
            expr,
            to_text(expr),
            labels,
            for_ms,
            keep_firing_for_ms,
            _read_templates(label_nodes, f"{fields.what}: label"),
            _read_templates(annotation_nodes, f"{fields.what}: annotation"),
        )
    for key, is_set in zip(_ALERT_ONLY_KEYS, (for_ms, keep_firing_for_ms, annotation_nodes), strict=True):
        if is_set:
            raise fields.error(key, "only an alert can have this, not a recording rule")
    if "{" in record or "}" in record:
        raise fields.error("record", "a metric name has no braces; put labels under 'labels'")
    return RuleSpec(record, expr, to_text(expr), labels)


def _read_expr(fields: "Fields") -> Expr:
    text = fields.text("expr")
    if not text.strip():
        raise fields.error("expr", "a PromQL expression is needed")
    try:
        expr = parse(text)
    except BadInputError as error:
        raise fields.error("expr", str(error)) from None
    if expr.type not in (ValueType.VECTOR, ValueType.SCALAR):
        raise fields.error("expr", "it must give an instant vector or a scalar, not a range or a string")
    return expr


def _read_templates(nodes: dict[str, Node], what: str) -> dict[str, Template]:
    templates = {}
    for name, node in sorted(nodes.items()):
        try:
            templates[name] = Template(node.text(f"{what} {name!r}"))
        except TemplateError as error:
            raise node.error(f"{what} {name!r}: {error}") from None
        for flaw in templates[name].flaws[:1]:
            log.warning("%s", node.error(f"{what} {name!r} will show an error in place of its text: {flaw}"))
    return templates


class Fields:
    """The keys of a group, a rule or a test. `what` names it in errors."""

    def __init__(self, node: Node, what: str, known: tuple[str, ...] | None) -> None:
        self.node = node
        self.what = what
        self.nodes = node.mapping(what, known)

    def error(self, key: str, message: str) -> ConfigError:
        return self.nodes.get(key, self.node).error(f"{self.what}: {key}: {message}")

    def text(self, key: str) -> str:
        return self.nodes[key].text(f"{self.what}: {key}") if key in self.nodes else ""

    def items(self, key: str) -> list[Node]:
        return self.nodes[key].sequence(key) if key in self.nodes else []

    def pairs(self, key: str) -> dict[str, Node]:
        pairs = self.nodes[key].mapping(f"{self.what}: {key}") if key in self.nodes else {}
        if "" in pairs:
            raise self.error(key, "a name is empty")
        return pairs

    def duration_ms(self, key: str, default_ms: int) -> int:
        text = self.text(key).strip()
        try:
            duration_ms = parse_duration_ms(text) if text else default_ms
        except ValueError as error:
            raise self.error(key, str(error)) from None
        if duration_ms > MAX_DURATION_MS:
            raise self.error(key, f"{text} is longer than 100 years")
        return duration_ms
