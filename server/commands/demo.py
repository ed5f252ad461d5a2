import contextlib
import functools
import tempfile
import threading
from pathlib import Path
from typing import Annotated

import typer

from promlake.common.errors import BadInputError
from promlake.server.configuration import SettingsSource
from promlake.server.demo.label_forms import LABEL_FORMS
from promlake.server.settings import ServerSettings


def command(
    nodes: Annotated[int, typer.Option(min=16, max=10_000, help="Each has 8 GPUs and 1,000 series.")] = 32,
    hours: Annotated[int, typer.Option(min=0, max=24 * 28, help="How much history to write first.")] = 3,
    labels: Annotated[
        str,
        typer.Option(
            help=f"How GPUs are labelled: {', '.join(LABEL_FORMS)}. Nodes take several, with commas, in turn."
        ),
    ] = "stock",
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve.")
    ] = ServerSettings().listen,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            help="A new or empty folder in which to keep the data. By default it is deleted at the end."
        ),
    ] = None,
) -> None:
    """Run the server with a simulated GPU fleet: some hours of history, then live data.

    PROMLAKE_* variables and settings files are ignored, so that no simulated sample or alert can reach
    your real data directory or Alertmanager.
    """
    from promlake.server.lifecycle import serve

    forms = labels.split(",")
    if not set(forms) <= set(LABEL_FORMS):
        raise BadInputError(f"--labels takes one or more of {','.join(LABEL_FORMS)}, not {labels!r}")
    with contextlib.ExitStack() as stack:
        if data_dir is None:
            data_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="promlake-demo-")))
        _require_empty(data_dir)
        flags = {"data_dir": str(data_dir), "listen": listen, "fleet_rules": True}
        serve(SettingsSource(flags), functools.partial(_feed, nodes, hours, forms, data_dir))


def _require_empty(directory: Path) -> None:
    try:
        used = directory.exists() and any(directory.iterdir())
    except OSError as error:
        raise BadInputError(f"cannot use {directory} for the demo's data: {error.strerror}") from None
    if used:
        raise BadInputError(
            f"{directory} is not empty, and simulated samples must not mix with real ones. "
            "Give --data-dir a new folder, or leave it out."
        )


def _feed(
    nodes: int, hours: int, forms: list[str], data_dir: Path, url: str, stopping: threading.Event
) -> None:
    # Imported once the port is open, since NumPy and numba take a while.
    from promlake.server.demo.show import run_demo

    run_demo(nodes, hours, forms, data_dir, url, stopping)
