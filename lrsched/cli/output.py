"""What commands print."""

import json
import sys
from typing import Annotated

import typer

from lrsched.errors import shown

AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def printable(text: object) -> str:
    """A user's text with its control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def complain(kind: str, message: str) -> None:
    print(f"{kind}: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def json_text(report: object) -> str:
    """What JSON cannot hold becomes text, such as a config's date or a broken run's NaN."""
    plain = json.loads(json.dumps(report, default=shown, skipkeys=True), parse_constant=str)
    return json.dumps(plain, indent=2)
