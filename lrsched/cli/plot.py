"""`lrsched plot`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lrsched.cli.output import printable
from lrsched.cli.overwriting import PICTURE, Force, check_output
from lrsched.cli.sources import BaseLr, Hyperparam, Total, Trainer, read_sources


def plot(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="Schedule files, configs or checkpoints.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PICTURE", help="The .png or .svg to write.")
    ],
    log: Annotated[bool, typer.Option("--log", help="Put the rate on a log scale.")] = False,
    until: Annotated[
        str | None, typer.Option(metavar="N", help="The update at which the picture ends.")
    ] = None,
    trainer: Trainer = None,
    total: Total = None,
    base_lr: BaseLr = None,
    hyperparam: Hyperparam = "lr",
    force: Force = False,
) -> None:
    """Draw schedules in one picture, with their boundaries marked.

    The picture ends at the longest total. If no schedule ends, it shows every phase, a few cycles
    and most of a decay. On a log scale, zeros and the last updates of a decay to 0 run off the
    bottom.

    Example: lrsched plot cosine.yaml wsd.yaml -o both.png
    """
    from lrsched.analysis import plotting

    check_output(output, PICTURE, files, force)
    schedules = [s for s, _ in read_sources(files, trainer, total, base_lr, hyperparam)]
    names = [file.name for file in files]
    labels = names if len(set(names)) == len(set(files)) else list(map(str, files))
    named = dict(zip(map(printable, labels), schedules, strict=True))
    plotting.plot(named, output, until=until, log=log)
    print(f"Wrote {printable(output)}", file=sys.stderr)
