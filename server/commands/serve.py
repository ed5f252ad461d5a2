from promlake.server.configuration import SettingsSource

from .options import with_settings


@with_settings
def command(source: SettingsSource) -> None:
    """Run the server: remote write in, PromQL and SQL out.

    Every flag is also a PROMLAKE_* variable and a key of the --config file. SIGHUP reloads, and SIGTERM
    finishes the requests in hand before it stops.
    """
    from promlake.server.lifecycle import serve

    serve(source)
