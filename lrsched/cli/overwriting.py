"""Which files a command may write. Every command asks `check_output` before it does its work."""

import json
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import lrsched
from lrsched.errors import ScheduleError
from lrsched.files.disk import read_text

_MAX_REPORT_BYTES = 2**27

Force = Annotated[
    bool, typer.Option("--force", help="Replace the output even if it is another kind of file.")
]


class OutputKind(NamedTuple):
    """A kind of result. `is_result` may raise a `ValueError` for a file that it cannot read."""

    name: str
    suffixes: tuple[str, ...]
    is_result: Callable[[Path], bool]


def check_output(output: Path, kind: OutputKind, inputs: Iterable[Path], force: bool) -> None:
    """Without `force`, only an earlier result of this kind is replaced, and an input never is."""
    for source in inputs:
        if output.exists() and source.exists() and output.samefile(source):
            raise ScheduleError(f"the output {output} is the input {source}; name another file")
    if kind.suffixes and output.suffix.lower() not in kind.suffixes:
        raise ScheduleError(
            f"the output {output} names no format; end it in {' or '.join(kind.suffixes)}"
        )
    if output.is_dir() or not Path(os.path.realpath(output)).parent.is_dir():
        raise ScheduleError(f"{output} cannot be written; name a file in a folder that exists")
    if force or not output.is_file() or not output.stat().st_size:
        return
    with suppress(ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        if kind.is_result(output):
            return
    raise ScheduleError(
        f"the output {output} is not {kind.name}, and would be lost; name another file, or give "
        "--force to replace it"
    )


def _is_schedule(path: Path) -> bool:
    """The key `lrsched` is not enough, as a run's config may have it among its other settings."""
    return lrsched.load(path) is not None


def _is_picture(path: Path) -> bool:
    from lrsched.analysis.plotting import SIGNATURE

    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(4096)


def _is_report(path: Path) -> bool:
    report = json.loads(read_text(path, _MAX_REPORT_BYTES))
    return isinstance(report, dict) and {"ok", "results", "devices", "versions"} <= report.keys()


SCHEDULE = OutputKind("a schedule file", (".yaml", ".yml", ".json"), _is_schedule)
PICTURE = OutputKind("a picture that lrsched drew", (".png", ".svg"), _is_picture)
REPORT = OutputKind("a parity report", (), _is_report)
