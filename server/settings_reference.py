"""Writes docs/settings.md:  python -m promlake.server.settings_reference > docs/settings.md"""

from collections.abc import Iterable, Iterator

from promlake.ingest.settings import IngestSettings
from promlake.query.cluster.settings import RaySettings
from promlake.query.engine.settings import EngineSettings
from promlake.query.guard.settings import GuardSettings
from promlake.query.sql.settings import SqlSettings
from promlake.rules.settings import RuleSettings
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.settings import StoreSettings

from .memory_plan import SIZED_SETTINGS
from .setting_forms import Shape, default_text, nested_model, shape_of, value_hint
from .settings import FIXED_AT_START, ServerSettings, Settings

_MAIN_SETTINGS = (
    *("data_dir", "listen", "memory_limit", "retention", "retention_size", "auth_file", "tls_cert_file"),
    *("rules", "fleet_rules", "alertmanager_url", "ha_replica_label", "object_store"),
)
# Each lists those of its settings that no earlier section has.
_SECTIONS: dict[str, Iterable[str]] = {
    "Server": ServerSettings.model_fields,
    "Storage": StoreSettings.model_fields,
    "The bucket": BucketSettings.model_fields,
    "Writes": IngestSettings.model_fields,
    "PromQL": EngineSettings.model_fields,
    "The guard": GuardSettings.model_fields,
    "SQL": SqlSettings.model_fields,
    "Rules and alerts": RuleSettings.model_fields,
    "Ray": RaySettings.model_fields,
}

_PAGE = """\
<!-- Generated: python -m promlake.server.settings_reference > docs/settings.md -->

# Settings

Most servers need only these twelve. The brackets hold each default, or else the kind of value. A setting
marked † changes only at a restart.

{main}

## Giving a setting

A flag (`--data-dir /data`) overrides a variable (`PROMLAKE_DATA_DIR=/data`), which overrides the YAML file
named by `--config` or `PROMLAKE_CONFIG` (`data_dir: /data`). In that file, which may be UTF-8 or UTF-16, a
relative path starts from the file's folder.

- A switch is `--fleet-rules`, `--no-fleet-rules` or `PROMLAKE_FLEET_RULES=true`.
- A list is a repeated flag, or `PROMLAKE_RULES=a.yml,b.yml`. Pairs are `a=1,b=2`. Entries are YAML:
  `--blocked-reads '{{pattern: x}}'`.
- A duration is whole numbers with units: `500ms`, `1h30m`, `2w`, `1y`. A size is bytes, or has a unit:
  `1.5GiB`. `MB` means `MiB`.

A wrong value or an unknown key stops the start, naming where it stands. An unknown `PROMLAKE_*` variable is a
warning, and an empty one is unset. `promlake check-config` takes the flags of `serve`, or settings and rule
files, and validates them with their credentials and certificates.

## Reloading

SIGHUP or `POST /-/reload` reads the settings, `auth_file`, the certificate and the rule files again. If any
is wrong, nothing changes and the log says why. Turning TLS on or off, or authentication off, takes a restart.

## Memory

These follow from `memory_limit`, as the start-up log and `status/flags` show. You can set any of them, provided
that their sum fits.

{memory}
"""  # noqa: E501


def reference() -> str:
    sections = [_PAGE.format(main=_list_of(_MAIN_SETTINGS), memory=_list_of(SIZED_SETTINGS))]
    for title, names in _SECTIONS.items():
        remaining = (name for name in names if name not in (*_MAIN_SETTINGS, *SIZED_SETTINGS))
        sections.append(f"## {title}\n\n{_list_of(remaining)}\n")
    return "\n".join(sections)


def _list_of(names: Iterable[str]) -> str:
    return "\n".join(" ".join(_item(name)) for name in names)


def _item(name: str) -> Iterator[str]:
    field = Settings.model_fields[name]
    entry, kind = nested_model(field), value_hint(field)
    default, *choices = dict.fromkeys([default_text(name), *kind.split("|")])
    if shape_of(field) is Shape.LIST:
        kind = "entries" if entry else "list"
    alternatives = f"; or {', '.join(choices)}" if "|" in kind else ""
    yield f"- **`{name}`**{'†' * (name in FIXED_AT_START)} ({default or kind}{alternatives}):"
    yield str(field.description)
    if entry:
        yield "Keys: " + ", ".join(f"`{key}`" for key in entry.model_fields) + "."


if __name__ == "__main__":
    print(reference(), end="")
