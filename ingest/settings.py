"""Settings of the write path."""

from datetime import timedelta
from enum import StrEnum
from typing import Annotated, Any, Self

import re2
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from promlake.common.units import GIB, MIB, ByteSize, Duration


class RelabelAction(StrEnum):
    REPLACE = "replace"
    KEEP = "keep"
    DROP = "drop"
    KEEP_EQUAL = "keepequal"
    DROP_EQUAL = "dropequal"
    HASH_MOD = "hashmod"
    LABEL_MAP = "labelmap"
    LABEL_DROP = "labeldrop"
    LABEL_KEEP = "labelkeep"
    LOWERCASE = "lowercase"
    UPPERCASE = "uppercase"


def _as_text(value: Any) -> Any:
    """YAML reads `regex: true` as a boolean and `replacement:` as null; Prometheus reads both as text."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value) if isinstance(value, int | float) else value


_Text = Annotated[str, BeforeValidator(_as_text)]
_ALL_BUT_REGEX = ("source_labels", "separator", "modulus", "target_label", "replacement")
_FORBIDDEN_FIELDS = {
    RelabelAction.KEEP_EQUAL: ("regex", "separator", "modulus", "replacement"),
    RelabelAction.DROP_EQUAL: ("regex", "separator", "modulus", "replacement"),
    RelabelAction.LABEL_DROP: _ALL_BUT_REGEX,
    RelabelAction.LABEL_KEEP: _ALL_BUT_REGEX,
    RelabelAction.LOWERCASE: ("replacement",),
    RelabelAction.UPPERCASE: ("replacement",),
}
_ACTIONS_WITHOUT_TARGET = (
    RelabelAction.KEEP,
    RelabelAction.DROP,
    RelabelAction.LABEL_MAP,
    RelabelAction.LABEL_DROP,
    RelabelAction.LABEL_KEEP,
)


class RelabelRule(BaseModel):
    """One entry of `write_relabel_configs`, with Prometheus's fields and defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    source_labels: tuple[_Text, ...] = ()
    separator: _Text = ";"
    regex: _Text = "(.*)"
    modulus: int = Field(default=0, ge=0, lt=2**64)
    target_label: _Text = ""
    replacement: _Text = "$1"
    action: RelabelAction = RelabelAction.REPLACE

    @field_validator("action", mode="before")
    @classmethod
    def _in_any_case(cls, action: Any) -> Any:
        return action.lower() if isinstance(action, str) else action

    @field_validator("regex")
    @classmethod
    def _compiles(cls, regex: str) -> str:
        options = re2.Options()
        options.log_errors = False
        try:
            re2.compile(regex, options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise ValueError(f"{regex!r} is not an RE2 regular expression: {reason}") from None
        return regex

    @model_validator(mode="after")
    def _fits_its_action(self) -> Self:
        if not self.target_label and self.action not in _ACTIONS_WITHOUT_TARGET:
            raise ValueError(f"the action {self.action} needs a target_label")
        if self.action is RelabelAction.HASH_MOD and not self.modulus:
            raise ValueError("the action hashmod needs a modulus above 0")
        if self.action is RelabelAction.LABEL_MAP and not self.replacement:
            raise ValueError("the action labelmap needs a replacement, which becomes the label's name")
        for name in _FORBIDDEN_FIELDS.get(self.action, ()):
            if getattr(self, name) != RelabelRule.model_fields[name].default:
                raise ValueError(f"the action {self.action} does not use {name}: remove it")
        return self


class IngestSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_write_body_size: ByteSize = Field(
        default=16 * MIB, gt=0, le=GIB, description="The largest write's body, as sent."
    )
    # Positions within a request are 32-bit.
    max_write_decompressed_size: ByteSize = Field(
        default=32 * MIB,
        gt=0,
        le=GIB,
        description="The largest write's body once decompressed, or once its labels and histogram "
        "buckets are expanded.",
    )
    max_write_samples: int = Field(
        default=1_000_000,
        gt=0,
        le=100_000_000,
        description="The most samples, and the most series, in one write.",
    )
    max_write_queue_size: ByteSize = Field(
        default=32 * MIB,
        gt=0,
        description="Remote-write bodies that may wait to be stored before senders get 503. OTLP has a "
        "quarter as much again.",
    )
    max_labels_per_series: int = Field(
        default=4096, gt=0, le=16384, description="The most labels that a written series may have."
    )
    max_label_size: ByteSize = Field(
        default=MIB, gt=0, le=16 * MIB, description="The longest label name or value of a written series."
    )
    ha_replica_label: str = Field(
        default="",
        description="The label that tells apart senders of the same targets. It is dropped, and each "
        "scrape stored once.",
    )
    ha_failover_timeout: Duration = Field(
        default=timedelta(seconds=15),
        gt=timedelta(0),
        description="How long after a series' first sample another replica may take over. Later, its "
        "scrape interval counts.",
    )
    write_relabel_configs: tuple[RelabelRule, ...] = Field(
        default=(), description="Relabel rules for every written series, in Prometheus's format."
    )
    otlp_promote_resource_attributes: list[str] = Field(
        default=[], description="Resource attributes that become labels of every OTLP series."
    )
    relabel_cache_size: ByteSize = Field(
        default=512 * MIB,
        ge=MIB,
        description="Memory for remembering how each series was relabelled.",
    )

    @model_validator(mode="after")
    def _replica_label_is_apart(self) -> Self:
        if self.ha_replica_label == "__name__":
            raise ValueError("ha_replica_label must not be __name__")
        return self
