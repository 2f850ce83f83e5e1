"""What the commands that read a log share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsched.cli.output import printable

if TYPE_CHECKING:
    from lrsched.analysis.logs import Log

LogPath = Annotated[
    Path,
    typer.Argument(
        metavar="LOG",
        help="CSV, JSON Lines, trainer_state.json, TensorBoard events, console output, "
        "or a run's folder.",
    ),
]
Column = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column, key or tag that holds the rate.")
]
StepColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The column or key that counts updates.")
]
FirstStep = Annotated[
    int | None,
    typer.Option(metavar="0|1", help="The log's number for the first update. Default: try both."),
]


def describe_log(log: "Log") -> str:
    return printable(
        f"{log.source}: {len(log):,} row{'s' * (len(log) > 1)} of '{log.column}' "
        f"by '{log.step_column}', {log.steps.min()} to {log.steps.max()}, {log.precision}"
        + ("; the last line has no line end, and is left out" if log.unfinished else "")
    )


def describe_numbering(first_step: int | None) -> str:
    if first_step is None:
        return "Numbering the updates from 0 or from 1 fits equally well."
    return f"The log numbers updates from {first_step}."
