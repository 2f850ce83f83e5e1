"""`lrsched parity`."""

import itertools
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsched.cli.output import json_text, printable
from lrsched.cli.overwriting import REPORT, Force, check_output
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_sources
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
    force: Force = False,
) -> None:
    """Check that torch and Optax apply the same rates.

    Example: lrsched parity schedule.yaml --device gpu --json report.json
    """
    from rich.console import Console
    from rich.text import Text

    from lrsched.parity import check

    paths = files or []
    only_json = report_to == Path("-")
    if report_to and not only_json:
        check_output(report_to, REPORT, paths, force)
    sources = read_sources(paths, trainer, total, base_lr, hyperparam)
    named = {str(path): source.schedule for path, source in zip(paths, sources, strict=True)}
    is_watched = sys.stderr.isatty()
    console = Console(stderr=True, force_terminal=is_watched, quiet=not is_watched)
    with console.status("starting torch and JAX") as status:
        report = check(
            named or None,
            device=device,
            progress=lambda name, done: status.update(Text(f"{done:.0%} {printable(name)}")),
        )
    if only_json:
        print(json_text(report.to_dict()))
    else:
        if report_to:
            write_atomically(report_to, f"{json_text(report.to_dict())}\n".encode())
        _print_table(report)
    raise typer.Exit(0 if report.ok else 1)


def _print_table(report: "Report") -> None:
    from rich import box
    from rich.console import Console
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
    # It never reads a user's text as markup, and does not wrap lines in a pipe.
    width = None if sys.stdout.isatty() else 200
    out = Console(markup=False, highlight=False, emoji=False, width=width)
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
