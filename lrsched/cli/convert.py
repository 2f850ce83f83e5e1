"""`lrsched convert`."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from lrsched.cli.output import complain, printable, refuse_to_overwrite
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, is_schedule_file, read_schedule
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import Schedule


def convert(
    config: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="A trainer's config, or a schedule file.")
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
) -> None:
    """Write a trainer's config as a schedule file.

    The output is YAML or JSON, by its suffix. YAML opens with a table of the phases as a comment.
    The output may replace a schedule file, but not a config whose trainer is recognised. Any other
    file is replaced with a warning.

    Example: lrsched convert config.json -o schedule.yaml
    """
    from lrsched.files.disk import write_atomically
    from lrsched.files.schedule_file import save

    if output is not None:
        refuse_to_overwrite(output, [config])
    replaces_other = output is not None and _check_replaced(output)
    schedule = read_schedule(config, trainer, total, base_lr, hyperparam)
    if output is None:
        print(_annotated_yaml(schedule, config), end="")
        return
    if output.suffix.lower() in (".yaml", ".yml"):
        write_atomically(output, _annotated_yaml(schedule, config).encode())
    else:
        save(schedule, output)
    if replaces_other:
        complain("warning", f"{output} was not a schedule file, and has been replaced")
    print(f"Wrote {printable(output)}", file=sys.stderr)


def _check_replaced(output: Path) -> bool:
    """Whether something other than a schedule is there. A trainer's config is refused."""
    from lrsched.dialects.importing import trainers_of

    if not os.path.isfile(output) or not output.stat().st_size:
        return False
    trainers = []
    with suppress(ScheduleError):  # What cannot be read is neither of the two.
        if is_schedule_file(output):
            return False
        trainers = trainers_of(output)
    if trainers:
        raise ScheduleError(
            f"the output {output} is a config of {' or '.join(trainers)}, which would be lost; "
            "name another file, or delete that one first"
        )
    return True


def _annotated_yaml(schedule: Schedule, source: Path) -> str:
    """The schedule's nodes, under a comment that says where they came from and what they do."""
    from lrsched.analysis.summary import summarize
    from lrsched.cli.phase_table import headline, phase_table
    from lrsched.files.schedule_file import file_text
    from lrsched.files.syntax import BY_SUFFIX

    summary = summarize(schedule)
    comment = [f"From {printable(source.name)}: {headline(summary)}", *phase_table(summary)]
    return file_text(schedule, BY_SUFFIX[".yaml"], comment)
