"""The `promlake` command. Only the command that is asked for is imported."""

import importlib
import io
import os
import re
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from promlake.common.errors import BadInputError, IncompleteAnswerError, PromlakeError
from promlake.common.masking import masked

from .commands.output import printable_lines

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INCOMPLETE = 3

_URL_ARGUMENT = re.compile(r"(?:--[\w-]+=)?(\w+://.*[@?].*)", re.DOTALL)

# Each command's module in commands/, and its line in `promlake --help`.
COMMANDS = {
    "serve": ("serve", "Run the server."),
    "demo": ("demo", "Run the server with a simulated GPU fleet."),
    "query": ("query", "Run a PromQL query against a data directory or a server."),
    "sql": ("sql", "Run SQL against a data directory or a server."),
    "import": ("import_history", "Copy history from a running Prometheus."),
    "rules": ("rules", "Backfill or test rules."),
    "info": ("info", "Show what a data directory holds."),
    "check": ("check", "Verify a data directory, and optionally repair it."),
    "backup": ("backup", "Copy a data directory to a folder or a bucket, while its server runs."),
    "restore": ("restore", "Make a data directory from a backup."),
    "check-config": ("check_config", "Validate settings, credentials and rule files."),
    "compile": ("compile", "Compile the kernels now, rather than at the first start."),
}


def main() -> None:
    # uv installs no bytecode, and images often set PYTHONDONTWRITEBYTECODE. Together they would have every
    # start compile numba's sources again, so bytecode is cached as the kernels are.
    sys.dont_write_bytecode = False
    # promlake does no linear algebra, and BLAS would start a thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    application = _application(sys.argv[1] if len(sys.argv) > 1 else "")
    try:
        sys.exit(application(prog_name="promlake", standalone_mode=False))
    except typer.TyperException as error:
        usage = io.StringIO()
        error.show(usage)  # type: ignore[attr-defined]
        _fail(usage.getvalue().rstrip(), EXIT_BAD_INPUT)
    except typer.Abort:
        _fail("Aborted", EXIT_FAILED)
    except IncompleteAnswerError as error:
        _fail(f"promlake: error: {error}", EXIT_INCOMPLETE)
    except PromlakeError as error:
        _fail(
            f"promlake: error: {error}", EXIT_BAD_INPUT if isinstance(error, BadInputError) else EXIT_FAILED
        )


def _fail(message: str, status: int) -> NoReturn:
    """Any message may quote an argument, such as a URL that lacks its flag and was taken for a file."""
    for found in filter(None, map(_URL_ARGUMENT.fullmatch, sys.argv[1:])):
        url = found[1]
        for form in (url, str(Path(url))):
            message = message.replace(form, masked(url)).replace(repr(form)[1:-1], masked(url))
    print(printable_lines(message), file=sys.stderr)
    sys.exit(status)


def _application(chosen: str) -> typer.Typer:
    application = typer.Typer(
        callback=_common_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, (module, summary) in COMMANDS.items():
        if name != chosen:
            application.command(name, short_help=summary)(_listed_only)
        elif isinstance(
            command := importlib.import_module(f".commands.{module}", __package__).command, typer.Typer
        ):
            application.add_typer(command, name=name)
        else:
            application.command(name)(command)
    return application


def _listed_only() -> None:
    raise BadInputError("put the command first, as in `promlake serve --help`")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"promlake {version('promlake')}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Prometheus-compatible metrics storage on plain Parquet."""
