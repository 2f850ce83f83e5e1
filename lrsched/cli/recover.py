"""`lrsched recover`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lrsched.cli import log_options
from lrsched.cli.output import AsJson, json_text, printable
from lrsched.cli.overwriting import SCHEDULE, Force, check_output
from lrsched.files.disk import write_atomically


def recover(
    log: log_options.LogPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the recipe: .yaml or .json."),
    ] = None,
    column: log_options.Column = None,
    step_column: log_options.StepColumn = None,
    first_step: log_options.FirstStep = None,
    total: Annotated[
        str | None,
        typer.Option(metavar="N", help="The run's number of updates, if the log leaves it open."),
    ] = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Find the recipe that a run used, from its logged rates alone.

    If the log does not determine the schedule, it says why and writes nothing. If no total is
    given, it tries the max_steps of a trainer_state.json first. The JSON report holds recipe,
    residual, first_step and notes.

    Exit status: 0 for a recipe, 1 for none, 2 for bad input.

    Example: lrsched recover wandb_export.csv -o schedule.yaml
    """
    import yaml

    from lrsched.analysis import read_log, recovery

    if output:
        check_output(output, SCHEDULE, [log], force)
    logged = read_log(log, column=column, step_column=step_column)
    found = recovery.recover(logged, first_step=first_step, total=total)
    as_yaml = yaml.safe_dump(found.recipe, sort_keys=False)
    if output and found.recipe:
        is_json = output.suffix.lower() == ".json"
        text = json.dumps(found.recipe, indent=2) + "\n" if is_json else as_yaml
        write_atomically(output, text.encode())
    if as_json:
        print(json_text(asdict(found)))
    elif found.recipe and found.residual is not None:
        print(log_options.describe_log(logged))
        print(log_options.describe_numbering(found.first_step))
        print(f"\n{as_yaml}")
        share = found.residual / logged.rates.max()
        print(f"Residual: at most {found.residual:.2g}, or {share:.1e} of the peak.")
        for note in found.notes:
            print(f"Note: {note}.")
        if output:
            print(f"Wrote {printable(output)}")
    else:
        print(log_options.describe_log(logged))
        print(f"The log does not determine the schedule: {'; '.join(found.notes)}.")
        print("Nothing was written.")
    raise typer.Exit(0 if found.recipe else 1)
