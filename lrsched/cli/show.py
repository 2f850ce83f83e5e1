"""`lrsched show`."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsched import units
from lrsched.cli.output import AsJson, json_text, printable
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_sources
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule

if TYPE_CHECKING:
    from lrsched.dialects.importing import Reading


def show(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A schedule file, a config or a checkpoint.")
    ],
    at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="K",
            help="Print the rate of update K (from 0, or 50%) with all its digits. Repeatable.",
        ),
    ] = None,
    csv: Annotated[
        bool,
        typer.Option(
            "--csv",
            help="Print a CSV row for each update, or for each --at. "
            "An open-ended schedule needs --until.",
        ),
    ] = False,
    json: AsJson = False,
    until: Annotated[
        str | None, typer.Option(metavar="N", help="How many updates the plot or the CSV covers.")
    ] = None,
    trainer: Trainer = None,
    total: Total = None,
    base_lr: BaseLr = None,
    hyperparam: Hyperparam = "lr",
) -> None:
    """Print a schedule's phases and plot, or its rates. For a config, say how it was read.

    A long table loses its middle rows. The plot is in braille dots, or in ASCII if the output is
    not UTF-8. A checkpoint's position is marked on it.

    The JSON report holds total, peak, fingerprint and all phases. For a config it adds config,
    with trainer, reason, read and defaults.

    With --at, the JSON report holds only rates.

    Example: lrsched show schedule.yaml --at 0 --at 2000
    """
    if csv and json:
        raise ScheduleError("--csv and --json each choose the format; keep one")
    if until is not None and (at or json):
        raise ScheduleError(f"--until {until} has no effect with --at or --json; remove it")
    [(schedule, reading)] = read_sources([file], trainer, total, base_lr, hyperparam)
    updates = None if until is None else units.length("--until", until, schedule.total, least=1)
    positions = [units.length("--at", k, schedule.total) for k in at or ()]
    with suppress(BrokenPipeError):  # As under `| head`: the reader has what it wanted.
        if csv:
            _print_csv(schedule, positions or _every_update(schedule, updates), hyperparam)
        elif positions and json:
            print(json_text({"rates": [{"update": k, "rate": schedule(k)} for k in positions]}))
        elif positions:
            print(*map(schedule, positions), sep="\n")
        else:
            _print_report(schedule, reading, file, updates, json)


def _every_update(schedule: Schedule, updates: int | None) -> range:
    if updates is None and schedule.total is None:
        raise ScheduleError("the schedule is open-ended, so --csv would never stop; give --until N")
    return range(updates or schedule.total or 0)


def _print_csv(schedule: Schedule, positions: Iterable[int], hyperparam: str) -> None:
    print("step,lr" if hyperparam == "lr" else "step,value")
    sys.stdout.writelines(f"{k},{schedule(k)!r}\n" for k in positions)


def _print_report(
    schedule: Schedule, reading: "Reading | None", file: Path, updates: int | None, json: bool
) -> None:
    from lrsched.analysis.horizon import horizon
    from lrsched.analysis.summary import summarize
    from lrsched.cli.phase_table import headline, phase_table
    from lrsched.cli.terminal_plot import terminal_plot

    summary = summarize(schedule)
    if json:
        keys = "trainer", "reason", "read", "defaults"
        config = {"config": {key: getattr(reading, key) for key in keys}} if reading else {}
        print(json_text(asdict(summary) | config))
        return
    width = min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else 80
    braille = sys.stdout.encoding.lower().startswith("utf")
    position = reading.read.get("position") if reading else None
    last = updates or max(horizon(schedule), position or 0)
    picture = terminal_plot(schedule, last, width, braille, position)
    title = f"{printable(file)}: {headline(summary)}"
    account = _account_lines(reading, width) if reading else ()
    print(title, "", *account, *phase_table(summary), "", *picture, sep="\n")


def _account_lines(reading: "Reading", width: int) -> Iterator[str]:
    rows = {"trainer": f"{reading.trainer}, {reading.reason}"}
    for label, values in (("read", reading.read), ("defaults", reading.defaults)):
        rows[label] = ", ".join(f"{key}={shown(value)}" for key, value in values.items()) or "none"
    for label, text in rows.items():
        yield from textwrap.wrap(printable(f"{label:<10}{text}"), width, subsequent_indent=" " * 10)
    yield ""
