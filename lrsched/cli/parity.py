"""`lrsched parity`."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from lrsched.cli.output import json_text, printable
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_schedules
from lrsched.cli.writing import REPORT, Force, check_output
from lrsched.files.disk import write_atomically

if TYPE_CHECKING:
    from rich.console import Console

    from lrsched.parity import Report


def parity(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", help="Schedules. By default, a catalogue of every recipe."),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="cpu|gpu", help="Where both frameworks run.")
    ] = "cpu",
    report_to: Annotated[
        Path | None,
        typer.Option("--json", metavar="PATH", help="Write the report here too; - prints only it."),
    ] = None,
    trainer: Trainer = None,
    total: Total = None,
    base_lr: BaseLr = None,
    hyperparam: Hyperparam = "lr",
    force: Force = False,
) -> None:
    """Check that torch and Optax apply the same rates.

    Example: lrsched parity schedule.yaml --device gpu --json report.json
    """
    from lrsched.parity import check

    paths = files or []
    only_json = report_to == Path("-")
    if report_to and not only_json:
        check_output(report_to, REPORT, paths, force)
    schedules = read_schedules(paths, trainer, total, base_lr, hyperparam)
    with _progress() as progress:
        named = dict(zip(map(str, paths), schedules, strict=True))
        report = check(named or None, device=device, progress=progress)
    if only_json:
        print(json_text(report.to_dict()))
    else:
        if report_to:
            write_atomically(report_to, f"{json_text(report.to_dict())}\n".encode())
        _print_table(report)
    raise typer.Exit(0 if report.ok else 1)


@contextmanager
def _progress() -> Iterator[Callable[[str, float], object]]:
    """A bar, if standard error is a terminal."""
    if not sys.stderr.isatty():  # In Rich 13, even a disabled bar prints an empty line.
        yield lambda name, done: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=_console(sys.stderr), transient=True) as bar:
        task = bar.add_task("starting torch and JAX", total=1)
        yield lambda name, done: bar.update(task, description=printable(name), completed=done)


def _console(stream: TextIO) -> "Console":
    """A console that never reads a user's text as markup, and does not wrap lines in a pipe."""
    from rich.console import Console

    width = None if stream.isatty() else 200
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


def _print_table(report: "Report") -> None:
    from rich import box
    from rich.table import Column, Table
    from rich.text import Text

    from lrsched.parity import Measurement

    columns = Column("Schedule", overflow="fold"), Column("Updates", justify="right")
    table = Table(
        *columns,
        "Curves",
        "Step semantics",
        "Resume",
        "Steering",
        "Weights",
        box=box.SIMPLE_HEAD,
        show_edge=False,
    )
    for name, group in itertools.groupby(report.results, lambda result: result.schedule):
        results = list(group)
        checks = itertools.groupby(results, lambda result: result.check)
        cells = [Text(*_verdict(replace(report, results=tuple(runs)))) for _, runs in checks]
        table.add_row(Text(printable(name)), f"{max(r.updates for r in results):,}", *cells)
    out = _console(sys.stdout)
    out.print(table)
    out.print()
    for result in dict.fromkeys((*report.ties, *report.failures, *report.errors)):
        out.print(printable(result), soft_wrap=True)
    resolutions = Counter(run.resolution for run in report.results if isinstance(run, Measurement))
    out.print("Resolution: " + ", ".join(f"{name} in {n} runs" for name, n in resolutions.items()))
    for facts, between in ((report.devices, " on "), (report.versions, " ")):
        out.print(", ".join(between.join(pair) for pair in facts.items()))
    runs = len(report.results)
    if report.ok:
        ties = f", but for ties in {len(report.ties)}" if report.ties else ""
        out.print(f"Parity: no differing update in {runs} runs{ties}.", style="bold green")
    else:
        stopped = f", and {len(report.errors)} could not be finished" if report.errors else ""
        out.print(
            f"No parity: {len(report.failures)} of {runs} runs differ{stopped}.", style="bold red"
        )


def _verdict(report: "Report") -> tuple[str, str]:
    """The text and colour of a cell in the table."""
    if updates := [run.difference.update for run in report.results if run.difference]:
        return f"differs at {min(updates)}", "red"
    if report.errors:
        return "error", "red"
    if report.ties:
        return f"tie at {min(run.ties[0].update for run in report.ties)}", "yellow"
    return "same", "green"
