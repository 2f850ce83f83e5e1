"""`lrsched convert`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lrsched.cli.output import printable
from lrsched.cli.overwriting import SCHEDULE, Force, check_output
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_sources


def convert(
    config: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="A config, a checkpoint or a schedule file.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The .yaml or .json to write. Default: print."
        ),
    ] = None,
    trainer: Trainer = None,
    total: Total = None,
    base_lr: BaseLr = None,
    hyperparam: Hyperparam = "lr",
    force: Force = False,
) -> None:
    """Write a trainer's config as a schedule file.

    The output is YAML or JSON, by its suffix. YAML opens with a table of the phases as a comment.
    Without --force, the output may replace a schedule file, and no other.

    Example: lrsched convert config.json -o schedule.yaml
    """
    from lrsched.analysis.summary import summarize
    from lrsched.cli.phase_table import headline, phase_table
    from lrsched.files.disk import write_atomically
    from lrsched.files.schedule_file import file_text
    from lrsched.files.syntax import BY_SUFFIX

    if output:
        check_output(output, SCHEDULE, [config], force)
    [(schedule, _)] = read_sources([config], trainer, total, base_lr, hyperparam)
    summary = summarize(schedule)
    comment = [f"From {printable(config.name)}: {headline(summary)}", *phase_table(summary)]
    text = file_text(schedule, BY_SUFFIX[output.suffix.lower() if output else ".yaml"], comment)
    if output:
        write_atomically(output, text.encode())
        print(f"Wrote {printable(output)}", file=sys.stderr)
    else:
        print(text, end="")
