import glob
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from promlake.common.errors import BadInputError
from promlake.common.yaml_source import ConfigError, load_documents
from promlake.server.configuration import SettingsSource
from promlake.server.setting_forms import default_text, shown_settings

from .options import with_settings


@with_settings
def command(
    source: SettingsSource,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="A file of settings or rule files, told apart by content."),
    ] = None,
) -> None:
    """Validate settings, credentials, certificates and rule files, as `serve` would with the same flags.

    It lists each mistake with its file and line, and then exits with status 2. It opens no port and no data.
    """
    from promlake.rules.files import load_rules
    from promlake.rules.manifests import holds_rules
    from promlake.server.http.access import Access

    rule_files = [path for path in files or () if any(map(holds_rules, load_documents(path)))]
    settings_files = [path for path in files or () if path not in rule_files]
    if len(settings_files) + (source.config_file is not None) > 1:
        raise BadInputError("give one file of settings at a time; a rule file starts with `groups:`")
    if settings_files:
        source = replace(source, config_file=settings_files[0])
    for warning in source.warnings():
        print(f"promlake: warning: {warning}", file=sys.stderr)
    settings = source.load()
    settings = settings.model_copy(
        update={"rules": [*settings.rules, *map(glob.escape, map(str, rule_files))]}
    )
    problems, groups = [], []
    try:
        Access(settings)
    except ConfigError as error:
        problems.append(str(error))
    try:
        groups = load_rules(settings, must_match=True)
    except ConfigError as error:
        problems.append(str(error))
    else:
        if settings.rules and not groups:
            problems.append(f"there is no rule group in {', '.join(settings.rules)}")
    if problems:
        raise ConfigError("\n".join(problems))
    print("The settings are valid.")
    for name, text in shown_settings(settings).items():
        if name in settings.model_fields_set and text != default_text(name):
            print(f"  {name}: {text}")
    print(f"On this machine, {settings.memory_plan.describe()}.")
    if groups:
        print(f"The rules are valid: {sum(len(group.rules) for group in groups)} in {len(groups)} groups.")
