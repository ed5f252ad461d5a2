"""The file of clients, with their secrets and scopes. No message here repeats a secret."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from promlake.common.errors import BadInputError
from promlake.common.secret_file import is_token, read_secret
from promlake.common.yaml_source import ConfigError, Node, load_yaml, suggestion

if TYPE_CHECKING:
    from promlake.query.guard.view import View

_SECRET_KEYS = ("token", "token_file", "password", "password_file")
_CLIENT_KEYS = ("name", *_SECRET_KEYS, "scopes", "selector", "max_active_series")
_NAME = re.compile(r"[\w.@-]{1,100}")


class Permission(StrEnum):
    """A scope. None includes another."""

    WRITE = "write"
    READ = "read"
    SQL = "sql"
    ADMIN = "admin"
    CLUSTER = "cluster"


@dataclass(frozen=True, slots=True)
class Account:
    """Without a `view` it has every series. A limit of 0 is none."""

    name: str
    permissions: frozenset[Permission]
    view: View | None = None
    max_active_series: int = 0


# Where there is no authentication.
ANYONE = Account("", frozenset(Permission))


class Credentials:
    """Secrets are looked up by digest, so the time taken says nothing about how near a guess was."""

    def __init__(self, path: Path) -> None:
        self._accounts: dict[bytes, Account] = {}
        self.by_name: dict[str, Account] = {}
        root = _load(path)
        clients = _entries(root, "the file", ("clients",)).get("clients", root)
        if clients is root or not clients.sequence("clients"):
            raise root.error("no clients are listed, so every request would be refused")
        for client in clients.sequence("clients"):
            self._add(client)

    def by_token(self, token: bytes) -> Account | None:
        return self._accounts.get(_digest(b"token", token))

    def by_password(self, name_and_password: bytes) -> Account | None:
        return self._accounts.get(_digest(b"password", name_and_password))

    def _add(self, client: Node) -> None:
        entries = _entries(client, "a client", _CLIENT_KEYS)
        name = entries["name"].text("name") if "name" in entries else ""
        if not _NAME.fullmatch(name):
            raise client.error("each client needs a `name` of letters, digits and . _ - @")
        # An empty selector must not pass for none, which admits everything.
        view = _view(selector) if (selector := client.mapping("a client").get("selector")) else None
        limit = _limit(entries["max_active_series"]) if "max_active_series" in entries else 0
        account = Account(name, _permissions(entries.get("scopes"), client), view, limit)
        namesake = self.by_name.setdefault(name, account)
        if (namesake.view, namesake.max_active_series) != (view, limit):
            raise client.error(f"every entry for {name} needs the same selector and max_active_series")
        if not any(key in entries for key in _SECRET_KEYS):
            raise client.error(f"{name} needs one of: {', '.join(_SECRET_KEYS)}")
        for key in filter(entries.__contains__, _SECRET_KEYS):
            secret = _secret(key, entries[key])
            if key.startswith("password"):
                digest = _digest(b"password", f"{name}:{secret}".encode())
            elif is_token(secret):
                digest = _digest(b"token", secret.encode())
            else:
                raise entries[key].error("a token must be one line of ASCII, without spaces")
            if (other := self._accounts.setdefault(digest, account)) != account:
                raise entries[key].error(f"{other.name} has this secret already; give each client its own")


def _digest(kind: bytes, secret: bytes) -> bytes:
    return hashlib.sha256(kind + b":" + secret).digest()


def _load(path: Path) -> Node:
    try:
        return load_yaml(path)
    except ConfigError as error:
        # These quote the text, which may be an unquoted secret.
        if found := re.match(r"(.*?:\d+): (invalid YAML|\*)", str(error)):
            raise ConfigError(f"{found[1]}: invalid YAML; put quotes around each secret") from None
        raise


def _entries(node: Node, what: str, known: tuple[str, ...]) -> dict[str, Node]:
    entries = node.mapping(what)
    for key, entry in entries.items():
        if key not in known:
            raise entry.error(f"unknown key in {what}{suggestion(key, known)}")
    return {key: entry for key, entry in entries.items() if entry.value is not None}


def _permissions(scopes: Node | None, client: Node) -> frozenset[Permission]:
    if scopes is None or not scopes.value:
        raise client.error(f"each client needs `scopes`, from: {', '.join(Permission)}")
    known = [permission.value for permission in Permission]
    permissions = set()
    for item in [scopes] if isinstance(scopes.value, str) else scopes.sequence("scopes"):
        for word in item.text("a scope").lower().replace(",", " ").split():
            if word not in known:
                raise item.error(f"unknown scope{suggestion(word, known)}")
            permissions.add(Permission(word))
    return frozenset(permissions)


def _view(node: Node) -> View:
    # They are slow to import, and the probes should not wait for that on servers without teams.
    from promlake.query.guard.view import View
    from promlake.query.promql.parser import parse_selector

    items = node.sequence("selector") if isinstance(node.value, list) else [node]
    for item in items or [node]:
        try:
            matchers = parse_selector(item.text("selector")) if item.value else ()
        except ConfigError:
            raise
        except BadInputError as error:
            raise item.error(f"selector is not valid: {error}") from None
        if not matchers:
            raise item.error("selector is empty: write one such as '{namespace=\"vision\"}', or leave it out")
    return View(tuple(item.text("selector") for item in items), is_imposed=True)


def _limit(node: Node) -> int:
    if not re.fullmatch(r"[0-9][0-9_]{0,17}", text := node.text("max_active_series")):
        raise node.error("max_active_series must be a whole number, or 0 for no limit")
    return int(text.replace("_", ""))


def _secret(key: str, node: Node) -> str:
    secret = node.text(key)
    if secret and key.endswith("_file"):
        try:
            return read_secret(Path(node.file).parent / secret)
        except ValueError as error:
            raise node.error(f"{key} {error}") from None
    if not secret:
        raise node.error(f"{key} is empty")
    return secret
