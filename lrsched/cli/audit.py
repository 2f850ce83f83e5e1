"""`lrsched audit`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lrsched.cli import log_options, overwriting, sources
from lrsched.cli.output import AsJson, json_text, printable
from lrsched.errors import MissingTotalError

_COARSE = 0.05  # Of the peak. A log that is rounded by more proves little, and the report says so.


def audit(
    log: log_options.LogPath,
    schedule: Annotated[
        Path, typer.Argument(metavar="SCHEDULE", help="A schedule file, a config or a checkpoint.")
    ],
    column: log_options.Column = None,
    step_column: log_options.StepColumn = None,
    first_step: log_options.FirstStep = None,
    as_json: AsJson = False,
    trainer: sources.Trainer = None,
    total: sources.Total = None,
    base_lr: sources.BaseLr = None,
    hyperparam: sources.Hyperparam = "lr",
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Draw the log over its schedule, as .png or .svg, with a numbered line where "
            "each finding starts. Needs the plot extra.",
        ),
    ] = None,
    force: overwriting.Force = False,
) -> None:
    """Check that a run's logged rates follow its schedule.

    Names each fault once, with the step where it starts and its usual cause. A config that counts
    in epochs needs a total. If none is given, max_steps in the run's trainer_state.json is used.

    With --json, standard output holds only {"findings": [...]}, and the lines about the log go to
    standard error.

    Exit status: 0 for a clean run, 1 for a finding, 2 for bad input.

    Example: lrsched audit trainer_state.json schedule.yaml
    """
    from lrsched.analysis import auditing, plotting, read_log
    from lrsched.analysis.logs.columns import is_epoch

    if plot:
        overwriting.check_output(plot, overwriting.PICTURE, [log, schedule], force)
    logged = read_log(log, column=column, step_column=step_column)
    about = [log_options.describe_log(logged)]
    try:
        [source] = sources.read_sources([schedule], trainer, total, base_lr, hyperparam)
    except MissingTotalError:
        if not (logged.total and schedule.is_file()):  # A pipe is read only once.
            raise
        [source] = sources.read_sources([schedule], trainer, logged.total, base_lr, hyperparam)
        about.append(f"The config has no total, so the run's max_steps is used: {logged.total}.")
    planned = source.schedule
    report = auditing.audit(logged, planned, first_step=first_step)
    about.append(log_options.describe_numbering(report.first_step))
    was_chosen = first_step is None and report.first_step is not None and logged.steps.min() > 0
    if was_chosen and not report.findings:
        other, way = (0, "behind") if report.first_step else (1, "ahead")
        about.append(
            f"Only that numbering passes. If the trainer counts from {other}, the run is one "
            f"update {way}: check with --first-step {other}."
        )
    if is_epoch(logged.step_column):
        about.append("The log counts epochs, so the schedule's lengths must be epochs too.")
    if logged.tolerances.max() > _COARSE * planned.peak > 0:
        share = logged.tolerances.max() / planned.peak
        about.append(f"The log has few digits, which could hide a gap of {share:.0%} of the peak.")
    if plot:
        plotting.plot_audit(logged, planned, report, plot)
        about.append(f"Wrote {printable(plot)}")
    print(*about, sep="\n", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json_text({"findings": [asdict(finding) for finding in report.findings]}))
    elif not report.findings:
        print("No findings: every logged rate follows the schedule.")
    else:
        for finding in report.findings:
            print(f"\n{finding.kind} from step {finding.step}: {finding.message}")
            print(f"  first seen: {finding.logged:.8g} logged, {finding.expected:.8g} scheduled")
            print(f"  usual cause: {finding.cause}")
    raise typer.Exit(1 if report.findings else 0)
