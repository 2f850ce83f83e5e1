"""What commands print and write."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsched.errors import ScheduleError

if TYPE_CHECKING:
    from rich.console import Console

AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def console(stderr: bool = False) -> "Console":
    """A console that never reads a user's text as markup, and does not wrap lines in a pipe."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


def printable(text: object) -> str:
    """A user's text with its control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def complain(kind: str, message: str) -> None:
    print(f"{kind}: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def refuse_to_overwrite(output: Path, inputs: Iterable[Path]) -> None:
    for source in inputs:
        if output.exists() and source.exists() and output.samefile(source):
            raise ScheduleError(f"the output {output} is the input {source}; name another file")
