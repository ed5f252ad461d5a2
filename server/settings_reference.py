"""Writes docs/settings.md:  python -m promlake.server.settings_reference > docs/settings.md"""

from collections.abc import Iterator

from pydantic import BaseModel

from promlake.ingest.settings import IngestSettings
from promlake.query.cluster.settings import RaySettings
from promlake.query.engine.settings import EngineSettings
from promlake.query.guard.settings import GuardSettings
from promlake.query.sql.settings import SqlSettings
from promlake.rules.settings import RuleSettings
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.settings import StoreSettings

from .setting_forms import Shape, default_text, nested_model, shape_of, value_hint
from .settings import FIXED_AT_START, ServerSettings, Settings

_SECTIONS: dict[str, type[BaseModel]] = {
    "Server": ServerSettings,
    "Storage": StoreSettings,
    "The bucket": BucketSettings,
    "Writes": IngestSettings,
    "PromQL": EngineSettings,
    "The guard": GuardSettings,
    "SQL": SqlSettings,
    "Rules and alerts": RuleSettings,
    "Ray": RaySettings,
}

_INTRODUCTION = """\
<!-- Generated: python -m promlake.server.settings_reference > docs/settings.md -->

# Settings

Every setting can be given in three ways. A flag overrides a variable, and a variable overrides the file.

| Kind | Flag | Variable | In the `--config` file |
|---|---|---|---|
| One value | `--data-dir /data` | `PROMLAKE_DATA_DIR=/data` | `data_dir: /data` |
| Switch | `--fleet-rules`, `--no-fleet-rules` | `PROMLAKE_FLEET_RULES=true` | `fleet_rules: true` |
| List | `--rules a.yml --rules b.yml` | `PROMLAKE_RULES=a.yml,b.yml` | `rules: [a.yml, b.yml]` |
| Pairs | `--external-labels a=1,b=2` | `PROMLAKE_EXTERNAL_LABELS=a=1,b=2` | `external_labels: {a: 1, b: 2}` |
| Entries | `--blocked-reads '{pattern: x}'` | `PROMLAKE_BLOCKED_READS='[{pattern: x}]'` | `blocked_reads: [{pattern: x}]` |

- A **duration** is whole numbers with units: `500ms`, `90s`, `1h30m`, `30d`, `2w`, `1y`. A **size** is bytes, or
  a number with a unit: `512MiB`, `1.5TiB`. As in Prometheus, `MB` means the same as `MiB`.
- The file is YAML, in UTF-8 or UTF-16, with any line endings. A relative path in it starts from its own folder.
  `PROMLAKE_CONFIG` can name it.
- A wrong value or an unknown key stops the start with status 2, naming its flag, variable, or file and line. An
  unknown `PROMLAKE_*` variable is a warning. An empty one counts as unset.
- `promlake check-config` takes the same flags as `serve`, or a file of settings and rule files as arguments. It
  validates them all, with credentials and certificates, and prints the settings that differ from the defaults.

## Reloading

SIGHUP or `POST /-/reload` reads the file of settings, `auth_file`, the certificate and the rule files again. If
any is wrong, nothing changes, the log says why, and `promlake_config_last_reload_successful` is 0. Settings marked
*restart* keep their values until the next start. Turning TLS on or off, or authentication off, takes a restart.
"""  # noqa: E501


def reference() -> str:
    sections = ("\n".join(_section(title, model)) for title, model in _SECTIONS.items())
    return "\n".join([_INTRODUCTION, *sections])


def _section(title: str, model: type[BaseModel]) -> Iterator[str]:
    yield f"## {title}\n"
    yield "| Setting | Value | Default | Meaning |\n|---|---|---|---|"
    for name in model.model_fields:
        field, default = Settings.model_fields[name], default_text(name)
        value = value_hint(field).replace("|", ", ")
        if shape_of(field) is Shape.LIST:
            value = "entries" if nested_model(field) else f"list of {value}"
        meaning = str(field.description)
        if entry := nested_model(field):
            meaning += " Keys: " + ", ".join(f"`{key}`" for key in entry.model_fields) + "."
        if name in FIXED_AT_START:
            meaning += " (*restart*)"
        cells = (f"`{name}`", value, f"`{default}`" if default else "", meaning.replace("|", "\\|"))
        yield f"| {' | '.join(cells)} |"
    yield ""


if __name__ == "__main__":
    print(reference(), end="")
