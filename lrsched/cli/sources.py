"""Wherever a command takes a schedule, it takes a schedule file, a config or a checkpoint.

A command declares the four options with these annotations, and passes them on together:

    def command(file: Path, trainer: Trainer = None, total: Total = None,
                base_lr: BaseLr = None, hyperparam: Hyperparam = "lr") -> None:
        [(schedule, reading)] = read_sources([file], trainer, total, base_lr, hyperparam)
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

import lrsched
from lrsched import units
from lrsched.errors import ScheduleError, within
from lrsched.files.disk import read_text
from lrsched.files.syntax import BY_SUFFIX, parse_yaml
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.limits import MAX_YAML_BYTES

if TYPE_CHECKING:
    from lrsched.dialects.importing import Reading

Trainer = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="For a config: whose it is, if its keys do not tell."),
]
Total = Annotated[
    str | None,
    typer.Option(metavar="N", help="For a config: the run's number of updates, if it lacks one."),
]
BaseLr = Annotated[
    float | None,
    typer.Option(
        metavar="RATE",
        help="For a config: the base rate of the parameter group to read. It overrides the "
        "config's rate, unless the config's scheduler sets the rate itself.",
    ),
]
Hyperparam = Annotated[
    str,
    typer.Option(metavar="NAME", help="For a config: which of its scheduled values to read."),
]

# The key at the start of a line (YAML, TOML) or of a member (JSON, YAML's flow style).
_OUR_KEY = re.compile(r"""(?:^["']?|[{,]\s*["']?)lrsched["']?[ \t]*[:=]""", re.MULTILINE)


class Source(NamedTuple):
    schedule: Schedule
    reading: "Reading | None"  # How a config was read


def read_sources(
    paths: Sequence[Path],
    trainer: str | None,
    total: int | str | None,
    base_lr: float | None,
    hyperparam: str,
) -> list[Source]:
    """The options apply to each config among the files. With none, they are an error."""
    ours = [is_schedule_file(path) for path in paths]
    options = {
        "--trainer": trainer,
        "--total": total,
        "--base-lr": base_lr,
        "--hyperparam": None if hyperparam == "lr" else hyperparam,
    }
    for option, value in options.items():
        if value is not None and all(ours):
            raise ScheduleError(
                f"{option} {value} completes a trainer's config, and would not change "
                + (f"the schedule file {paths[0]}" if paths else "anything here")
                + "; remove the option"
            )
    updates = None if total is None else units.count("--total", total, least=1)

    def imported(path: Path) -> Source:
        from lrsched.dialects.importing import read_config

        reading = read_config(path, trainer, updates, base_lr, hyperparam)
        return Source(reading.schedule, reading)

    try:
        return [
            Source(lrsched.load(path), None) if is_ours else imported(path)
            for path, is_ours in zip(paths, ours, strict=True)
        ]
    except ScheduleError as error:
        from lrsched.dialects.dialect import TotalConflictError

        if isinstance(error, TotalConflictError) and ours.count(False) > 1:
            raise ScheduleError(
                f"{error}. --total applies to every config here; if only another one needs it, "
                f"convert that first: lrsched convert CONFIG --total {total} -o schedule.yaml"
            ) from None
        raise


def is_schedule_file(path: Path) -> bool:
    """Whether the file has the key `lrsched` at its top, or would have if it could be parsed."""
    if path.is_fifo() or path.is_char_device():
        return False  # A look would use up what a pipe holds.
    syntax = BY_SUFFIX.get(path.suffix.lower())
    if syntax is None:
        from lrsched.dialects.checkpoints import is_checkpoint
        from lrsched.dialects.reading.other_inputs import is_named_as_log

        if is_checkpoint(path) or is_named_as_log(path):  # They may be large.
            return False
    with within(path):
        text = read_text(path, syntax.max_bytes if syntax else MAX_YAML_BYTES)
    if not re.search("lrsched", text, re.IGNORECASE):
        return False
    if text.startswith("lrsched:") or re.match(r'\{\s*"lrsched"', text):
        return True  # As `save` writes it. This spares a large file a second parse.
    try:
        data = syntax.parse(text) if syntax and syntax.name != "YAML" else parse_yaml(text, True)
    except ScheduleError:
        return _OUR_KEY.search(text) is not None
    return isinstance(data, Mapping) and "lrsched" in map(scalars.folded, data)
