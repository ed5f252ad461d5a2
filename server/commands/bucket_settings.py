"""How commands other than `serve` are told to reach a bucket."""

import os
from pathlib import Path
from typing import Any

from promlake.storage.layout import Layout

_BUCKET_SETTINGS = (
    "object_store_options",
    "object_store_instance_credentials",
    "unreachable_writers",
    "retired_writers",
    "writer_token_file",
    "writer_ca_file",
)


def bucket_settings(location: Path | str) -> dict[str, Any]:
    """Those that are given as PROMLAKE_* variables, as for a server."""
    if isinstance(location, Path) and not Layout(location).attachment.exists():
        return {}
    from promlake.server.configuration import SettingsSource
    from promlake.server.setting_forms import variable_of

    given = {
        name: os.environ[variable_of(name)] for name in _BUCKET_SETTINGS if variable_of(name) in os.environ
    }
    settings = SettingsSource(environment={variable_of(name): text for name, text in given.items()}).load()
    return {name: getattr(settings, name) for name in given}
