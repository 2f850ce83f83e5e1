"""`lrsched show`."""

import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lrsched import units
from lrsched.cli.output import AsJson, print_json, printable
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_schedule
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import Schedule


def show(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A schedule file or a trainer's config.")
    ],
    at: Annotated[
        list[str] | None,
        typer.Option(metavar="K", help="Print the rate of update K (from 0, or 50%). Repeatable."),
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print each update's rate as CSV.")] = False,
    json: AsJson = False,
    until: Annotated[
        str | None, typer.Option(metavar="N", help="How many updates the plot or the CSV covers.")
    ] = None,
    trainer: Trainer = None,
    total: Total = None,
    base_lr: BaseLr = None,
    hyperparam: Hyperparam = "lr",
) -> None:
    """Print a schedule's phases and plot, or its rates.

    Example: lrsched show schedule.yaml --at 0 --at 2000
    """
    if csv and json:
        raise ScheduleError("--csv and --json each choose the format; keep one")
    if until is not None and (at or json):
        raise ScheduleError(f"--until {until} has no effect with --at or --json; remove it")
    schedule = read_schedule(file, trainer, total, base_lr, hyperparam)
    updates = None if until is None else units.length("--until", until, schedule.total, least=1)
    positions = [units.length("--at", k, schedule.total) for k in at or ()]
    with suppress(BrokenPipeError):  # As under `| head`: the reader has what it wanted.
        if csv:
            _print_csv(schedule, positions or _every_update(schedule, updates), hyperparam)
        elif positions and json:
            print_json({"rates": [{"update": k, "rate": schedule(k)} for k in positions]})
        elif positions:
            print(*map(schedule, positions), sep="\n")
        else:
            _print_report(schedule, file, updates, json)


def _every_update(schedule: Schedule, updates: int | None) -> range:
    if updates is None and schedule.total is None:
        raise ScheduleError("the schedule is open-ended, so --csv would never stop; give --until N")
    return range(updates or schedule.total or 0)


def _print_csv(schedule: Schedule, positions: Iterable[int], hyperparam: str) -> None:
    print("step,lr" if hyperparam == "lr" else "step,value")
    sys.stdout.writelines(f"{k},{schedule(k)!r}\n" for k in positions)


def _print_report(schedule: Schedule, file: Path, updates: int | None, json: bool) -> None:
    from lrsched.analysis.horizon import horizon
    from lrsched.analysis.summary import summarize
    from lrsched.cli.phase_table import headline, phase_table
    from lrsched.cli.terminal_plot import terminal_plot

    summary = summarize(schedule)
    if json:
        print_json(asdict(summary))
        return
    width = min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else 80
    braille = sys.stdout.encoding.lower().startswith("utf")
    picture = terminal_plot(schedule, updates or horizon(schedule), width, braille)
    title = f"{printable(file)}: {headline(summary)}"
    print(title, "", *phase_table(summary), "", *picture, sep="\n")
