"""The `lrsched` command. Each subcommand is a module here, over a plain Python function."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

import typer

from lrsched import __version__
from lrsched.cli.output import complain
from lrsched.errors import ScheduleError, ScheduleWarning

# A module of each name holds a function of that name. It imports heavy libraries only when run.
_COMMANDS = ("show", "plot", "diff", "convert", "audit", "recover", "parity")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lrsched {__version__}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """One learning-rate schedule, the same numbers in PyTorch and Optax.

    Exit status: 0 for fine, 1 for a difference or finding, 2 for bad input.

    Example: lrsched show schedule.yaml
    """


def main(arguments: Sequence[str] | None = None) -> None:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in _COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"lrsched.cli.{name}"), name))
    with warnings.catch_warnings():
        warnings.simplefilter("default", ScheduleWarning)
        warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
        if sys.stdout is None:  # It was closed. This one fails only if a command writes to it.
            sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
        if sys.stderr is None:  # `print` would send its messages to standard output instead.
            sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A file name may not fit the locale.
        try:
            _run(app, arguments)
        except ScheduleError as error:
            _fail(str(error))
        except OSError as error:
            _fail(f"{error.filename or 'the output cannot be written'}: {error.strerror or error}")


def _run(app: typer.Typer, arguments: Sequence[str] | None) -> None:
    """A reader that has left, such as `head`, is no error to report, and never a finding."""
    try:
        app(arguments, prog_name="lrsched")
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # Typer and Rich would exit with 1.
            sys.exit(2)
        raise
    finally:
        with suppress(BrokenPipeError):
            _flush(sys.stdout)


def _fail(message: str) -> None:
    with suppress(OSError):
        try:
            complain("error", message)
        finally:
            _flush(sys.stderr)
    sys.exit(2)


def _flush(stream: TextIO) -> None:
    try:
        stream.flush()
    except OSError:
        # Without this, Python's own last flush would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
