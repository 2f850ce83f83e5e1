"""`lrsched diff`."""

import functools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lrsched.cli.output import AsJson, json_text, printable
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_sources
from lrsched.ir.compare import TOLERANCE

if TYPE_CHECKING:
    from lrsched.analysis.causes import Cause
    from lrsched.analysis.difference import Difference, Gap


def diff(
    a: Annotated[
        Path, typer.Argument(metavar="A", help="A schedule file, a config or a checkpoint.")
    ],
    b: Annotated[Path, typer.Argument(metavar="B", help="Another one.")],
    until: Annotated[
        str | None, typer.Option(metavar="N", help="Compare only the first N updates.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="X", help="The relative gap up to which rates are equal.")
    ] = TOLERANCE,
    peak_tolerance: Annotated[
        float,
        typer.Option(
            metavar="X",
            help="Gaps up to this share of the higher peak count as equal too.",
        ),
    ] = 0,
    json: AsJson = False,
    trainer: Trainer = None,
    total: Total = None,
    base_lr: BaseLr = None,
    hyperparam: Hyperparam = "lr",
) -> None:
    """Say where, by how much and why two schedules differ.

    Without --until, the first difference is sought at every position, past the end too, and gaps
    are taken over the longer total. The JSON report holds the fields that the docstring of
    lrsched.analysis.diff lists.

    Exit status: 0 if their rates are the same, 1 if not, 2 for bad input.

    Example: lrsched diff schedule.yaml config.json
    """
    from lrsched.analysis import difference

    schedules = [s for s, _ in read_sources([a, b], trainer, total, base_lr, hyperparam)]
    compared = functools.partial(difference.diff, *schedules, until=until, tolerance=tolerance)
    found = compared(peak_tolerance=peak_tolerance)
    if json:
        print(json_text({"same": found.same, **asdict(found)}))
    else:
        for letter, file, schedule in zip("AB", (a, b), schedules, strict=True):
            length = "open-ended" if schedule.total is None else f"{schedule.total:,} updates"
            print(f"{letter}: {printable(file)} ({length})")
        print(*_report(found, limited=until is not None), sep="\n")
        if found.same and not found.exact and schedules[0] != schedules[1]:
            print("The run is long, so the parts that are written differently were only sampled.")
        share = difference.FLOAT32_SHARE
        option = f"--peak-tolerance {share:g}"
        if found.within_float32:
            print(f"All gaps are of the size of float32 arithmetic; {option} lets them pass.")
        elif not (found.same or found.causes or peak_tolerance):
            for cause in compared(peak_tolerance=share).causes:
                print(f"Apart from float32 arithmetic ({option}): {_sentence(cause)}")
    raise typer.Exit(0 if found.same else 1)


def _report(found: "Difference", limited: bool) -> Iterator[str]:
    span = f"updates 0 to {found.updates - 1:,}"
    if found.first is None:
        yield f"The rates are the same at {span if limited else 'every update'}."
        return
    yield f"First difference: {_rates(found.first)}"
    yield from (f"Cause: {_sentence(cause)}" for cause in found.causes)
    yield f"Over {span}" + (":" if limited else " (--until sets another horizon):")
    if found.largest is None:
        yield "  no gap"
        return
    gap = found.largest.b - found.largest.a
    searched = "" if found.exact else " found"
    yield f"  largest gap{searched}: {gap:+.6g} at {_rates(found.largest)}"
    share = f" ({100 * found.summed_gap / found.summed_a:+.3g}%)" if found.summed_a else ""
    sums = f"A {found.summed_a:.6g}, B {found.summed_b:.6g}, gap {found.summed_gap:+.6g}{share}"
    yield f"  summed rate: {sums}"
    if not found.exact:
        error = max(found.summed_error, abs(found.summed_gap) * 1e-6)
        yield f"  The run is long, so these are estimates (summed gap: within about {error:.0e})."


def _rates(gap: "Gap") -> str:
    """With as many digits as it takes to tell the two apart."""
    digits = next((n for n in range(6, 17) if f"{gap.a:.{n}g}" != f"{gap.b:.{n}g}"), 17)
    return f"update {gap.update:,} (A {gap.a:.{digits}g}, B {gap.b:.{digits}g})"


def _sentence(cause: "Cause") -> str:
    if cause.kind == "scaled":
        return f"B is A scaled by {cause.amount:.12g}."
    if cause.kind == "shifted":
        n, way, sign = abs(cause.amount), *(("ahead", "+") if cause.amount > 0 else ("behind", "-"))
        return f"B is A shifted by {n:,}, and runs {way}: B(k) = A(k {sign} {n})."
    return f"they differ only past the end of the shorter run, which has {cause.amount:,} updates."
