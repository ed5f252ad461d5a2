"""The retention that a data directory remembers, so that a start without the setting deletes nothing more."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from promlake.common import durable
from promlake.common.errors import BadInputError, DamagedFileError
from promlake.common.units import format_duration, milliseconds
from promlake.model.matchers import Selector
from promlake.storage import spares
from promlake.storage.settings import RetentionOverride, StoreSettings

from .tombstones import selector_entries, selectors_of

FOR_EVER = 0
REMEMBERED_SETTINGS = ("retention", "retention_overrides", "rollup_retention")

_KIND, _VERSION = "retention", 1


class Override(NamedTuple):
    text: str
    selector: Selector
    kept_ms: int


@dataclass(frozen=True)
class RetentionRules:
    """Of a disk's and a bucket's, those with the later `changed_ms` count.

    If `is_lost`, the stored rules were damaged. Any series may have had an override, so nothing expires.
    Without a `rollups_kept_ms`, rollups go with their samples.
    """

    kept_ms: int
    overrides: tuple[Override, ...] = ()
    changed_ms: int = field(default=0, compare=False)
    is_lost: bool = False
    rollups_kept_ms: int | None = None

    def __str__(self) -> str:
        listed = [f"{_in_words(override.kept_ms)} for {override.text}" for override in self.overrides]
        listed.append(_in_words(self.kept_ms) + (" for the rest" if listed else ""))
        if self.rollups_kept_ms is not None:
            listed.append(f"{_in_words(self.rollups_kept_ms)} for hourly rollups")
        return ", ".join(listed)

    @property
    def all_kept_ms(self) -> list[int]:
        """Of each override, then the default."""
        return [*(override.kept_ms for override in self.overrides), self.kept_ms]

    def changed_by(
        self, settings: StoreSettings, parse_selector: Callable[[str], Selector] | None
    ) -> RetentionRules:
        """Only by what was set: a setting's default changes nothing."""
        if self.is_lost and "retention_overrides" not in settings.model_fields_set:
            return self
        rules = replace(self, is_lost=False)
        if "retention" in settings.model_fields_set:
            rules = replace(rules, kept_ms=milliseconds(settings.retention))
        if "retention_overrides" in settings.model_fields_set:
            overrides = tuple(_parsed(override, parse_selector) for override in settings.retention_overrides)
            rules = replace(rules, overrides=overrides)
        if settings.rollup_retention is not None:
            rules = replace(rules, rollups_kept_ms=milliseconds(settings.rollup_retention))
        return rules

    def as_settings(self) -> dict[str, Any]:
        overrides = [{"selector": text, "retention": f"{kept_ms}ms"} for text, _, kept_ms in self.overrides]
        given = {"retention": f"{self.kept_ms}ms", "retention_overrides": overrides}
        if self.rollups_kept_ms is not None:
            given["rollup_retention"] = f"{self.rollups_kept_ms}ms"
        settings = StoreSettings.model_validate(given)
        return {name: getattr(settings, name) for name in REMEMBERED_SETTINGS}

    def to_body(self) -> dict[str, Any]:
        overrides = [
            override._asdict() | {"selector": selector_entries([override.selector])[0]}
            for override in self.overrides
        ]
        return vars(self) | {"overrides": overrides}

    @classmethod
    def from_body(cls, body: Mapping[str, Any]) -> RetentionRules:
        overrides = tuple(
            Override(entry["text"], selectors_of([entry["selector"]])[0], entry["kept_ms"])
            for entry in body["overrides"]
        )
        is_lost, rollups_kept_ms = body.get("is_lost", False), body.get("rollups_kept_ms")
        return cls(body["kept_ms"], overrides, body["changed_ms"], is_lost, rollups_kept_ms)


def read_retention(path: Path) -> RetentionRules | None:
    """None if the directory has never been told. If both copies are damaged, nothing may expire."""
    try:
        body = spares.read_either(path, _KIND, _VERSION)
    except FileNotFoundError:
        return None
    except DamagedFileError:
        return RetentionRules(FOR_EVER, is_lost=True)
    return RetentionRules.from_body(body)


def write_retention(path: Path, rules: RetentionRules) -> None:
    spares.write_both(path, durable.encode_document(_KIND, _VERSION, rules.to_body()))


def _parsed(override: RetentionOverride, parse_selector: Callable[[str], Selector] | None) -> Override:
    if parse_selector is None:
        raise TypeError("retention_overrides needs parse_selector")
    try:
        return Override(
            override.selector, tuple(parse_selector(override.selector)), milliseconds(override.retention)
        )
    except BadInputError as error:
        raise BadInputError(f"retention_overrides: {override.selector!r}: {error}") from error


def _in_words(kept_ms: int) -> str:
    return format_duration(kept_ms) if kept_ms else "unlimited"
