"""Finds the rule groups in a file: Prometheus's own form, or the Operator's `PrometheusRule` objects."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from promlake.common.yaml_source import Node

KIND = "PrometheusRule"


class GroupList(NamedTuple):
    """`node` should hold only `groups`. `manifest` is its object's `namespace/name`, if it has one."""

    node: Node
    manifest: str | None


def holds_rules(document: Node) -> bool:
    """As against settings."""
    return isinstance(document.value, list) or _has_key(document, "groups") or _has_key(document, "kind")


def group_lists(documents: Iterable[Node]) -> Iterator[GroupList]:
    """Kubernetes objects of other kinds are skipped. Raises ConfigError."""
    for document in documents:
        if _has_key(document, "kind"):
            yield from _in_object(document)
        elif isinstance(document.value, list) and all(_has_key(item, "kind") for item in document.value):
            yield from group_lists(document.value)
        else:
            yield GroupList(document, None)


def _in_object(node: Node) -> Iterator[GroupList]:
    fields = node.mapping("a Kubernetes object")
    kind = fields["kind"].text("kind")
    if kind.endswith("List") and "items" in fields:
        yield from group_lists(fields["items"].sequence("items"))
    elif kind == KIND:
        metadata = fields["metadata"].mapping("metadata") if "metadata" in fields else {}
        parts = (metadata[key].text(key) for key in ("namespace", "name") if key in metadata)
        name = "/".join(filter(None, parts))
        if "spec" not in fields or "groups" in fields:
            raise node.error(f"{KIND} {name!r} must have its groups under 'spec'")
        yield GroupList(fields["spec"], name)
    elif kind.lower().rstrip("s") == KIND.lower() or "groups" in fields:
        raise fields["kind"].error(f"unknown kind {kind[:100]!r}; did you mean {KIND!r}?")


def _has_key(node: Node, key: str) -> bool:
    return isinstance(node.value, dict) and key in node.value
