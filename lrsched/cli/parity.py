"""`lrsched parity`."""

import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsched.cli.output import console, print_json, printable
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_schedules
from lrsched.errors import ScheduleError
from lrsched.files.disk import write_atomically

if TYPE_CHECKING:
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
) -> None:
    """Check that torch and Optax apply the same rates.

    Example: lrsched parity schedule.yaml --device gpu --json report.json
    """
    from lrsched.parity import check

    paths = files or []
    schedules = read_schedules(paths, trainer, total, base_lr, hyperparam)
    only_json = report_to == Path("-")
    if report_to and not only_json:
        # Other commands take --json bare, so here a schedule can land in its place by mistake.
        if report_to.is_file() and not re.match(rb'\{\s*"ok":|\s*$', _head(report_to)):
            raise ScheduleError(
                f"--json takes the path to write, and {report_to} holds something other than a "
                "parity report; name another file, or use --json - to print the report"
            )
        if not report_to.parent.is_dir() or report_to.is_dir():
            raise ScheduleError(
                f"--json {report_to} cannot be written; name a file in a folder that exists"
            )
    with _progress() as progress:
        named = dict(zip(map(str, paths), schedules, strict=True))
        report = check(named or None, device=device, progress=progress)
    if only_json:
        print_json(_plain(report))
    else:
        if report_to:
            write_atomically(report_to, (json.dumps(_plain(report), indent=2) + "\n").encode())
        _print_table(report)
    raise typer.Exit(0 if report.ok else 1)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _plain(report: "Report") -> object:
    # A broken run may apply NaN or infinity, which JSON has only as text.
    return json.loads(json.dumps(report.to_dict()), parse_constant=str)


@contextmanager
def _progress() -> Iterator[Callable[[str, float], object]]:
    """A bar in a terminal. In a log, a line for each tenth, once the run has proved long."""
    import time

    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    if sys.stderr.isatty():
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=console(stderr=True), transient=True) as bar:
            task = bar.add_task("starting torch and JAX", total=1)
            yield lambda name, done: bar.update(task, description=printable(name), completed=done)
        return
    began, tenths = time.monotonic(), 0

    def log(name: str, done: float) -> None:
        nonlocal tenths
        if int(done * 10) > tenths and time.monotonic() - began > 10:
            tenths = int(done * 10)
            print(f"{done:4.0%}  {printable(name)}", file=sys.stderr)

    yield log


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
    out = console()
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
