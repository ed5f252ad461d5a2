import functools
import threading
from contextlib import suppress

from promlake.common.yaml_source import ConfigError
from promlake.server.configuration import SettingsSource

from .options import with_settings


@with_settings
def command(source: SettingsSource) -> None:
    """Run the server: remote write in, PromQL and SQL out.

    Every flag is also a PROMLAKE_* variable and a key of the --config file. SIGHUP reloads, and SIGTERM
    finishes the requests in hand before it stops.
    """
    from promlake.server.lifecycle import serve

    serve(source, functools.partial(_mark_directory, source))


def _mark_directory(source: SettingsSource, url: str, stopping: threading.Event) -> None:
    from promlake.storage.bucket.query_node.query_directory import mark_query_directory

    with suppress(ConfigError, OSError):  # The mark only improves a message.
        if (settings := source.load()).role == "query":
            mark_query_directory(settings.data_dir)
