"""`read_log`: tells the formats apart by their content, whatever the file is called."""

import os
import re
from contextlib import suppress
from pathlib import Path

from lrsched.analysis.logs import console, events, json_logs, limits, tables
from lrsched.analysis.logs.log import Log
from lrsched.analysis.logs.text import Text
from lrsched.errors import ScheduleError, shown, within
from lrsched.files.disk import PathLike, as_path

_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")
# It begins with a quoted key, or holds only brackets.
_JSON_LINE = re.compile(r"""[\s\[\]{},]*+(?:"[^"]*+"\s*+:|$)""")
_FORMAT_KEY = re.compile(r"""^[ {"]*+lrsched"? *+[:=] *+\d++ *+(?:[,#]|$)""", re.MULTILINE)


def read_log(path: PathLike, *, column: str | None = None, step_column: str | None = None) -> Log:
    """Read the learning rates that a run logged.

    Args:
        path: A file of CSV, TSV, JSON Lines, TensorBoard events or console output, or a
            trainer_state.json. The content tells the format, whatever the name. It may also be the
            folder of one run, where event files are preferred to a trainer_state.json.
        column: The column, key or tag of the rate. By default it is the one whose name holds `lr`
            or `learning_rate`; several such are an error. A nested JSON key is "outer.inner".
        step_column: The column or key that counts updates. By default it is `global_step`, or else
            the likeliest of `step`, `iteration` and the like. W&B's own `Step` counts calls to its
            logger, not updates. Leave this out for event files, whose events carry their steps.

    Returns:
        A `Log` of the rows that have a rate. The file may still be being written: a last line
        that may have been cut short is left out.
    """
    file = as_path(path)
    for key, name in (("column", column), ("step_column", step_column)):
        if not isinstance(name, str | None):
            raise ScheduleError(f"{key}={shown(name)} is not a name; give the column's as text")
    read = _read_folder if os.path.isdir(file) else _read_file
    return read(file, column, step_column)


def as_log(log: Log | PathLike) -> Log:
    return log if isinstance(log, Log) else read_log(log)


def _read_file(file: Path, column: str | None, step_column: str | None) -> Log:
    with within(file):
        data = limits.read_bytes(file)
        if events.begins_with_an_event(data):
            _refuse_step_column(step_column)
            log = events.read_events(file, data, column)
        else:
            log = _parse(data, column, step_column)
    log.source = file
    return log


def _read_folder(folder: Path, column: str | None, step_column: str | None) -> Log:
    """Event files come first, as they go on after the last checkpoint."""
    files = sorted(filter(os.path.isfile, folder.rglob("*tfevents*")))
    state = _trainer_state(folder)
    if state and not files:
        return _read_file(state, column, step_column)
    with within(folder):
        if not files:
            raise ScheduleError(
                "holds no TensorBoard event file and no trainer_state.json, nor a checkpoint-* "
                "with one; give the log's own path"
            )
        try:
            _refuse_step_column(step_column)
            log = events.read_run(folder, files, column)
        except ScheduleError as error:
            raise ScheduleError(f"{error}. Or give {state}" if state else str(error)) from None
    log.source = folder
    if state:
        with suppress(ScheduleError):  # The events are a whole log without it.
            log.total = _read_file(state, None, None).total
    return log


def _trainer_state(folder: Path) -> Path | None:
    """The folder's own trainer_state.json, or else that of its newest checkpoint."""
    saved = (path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name))
    newest_first = sorted(saved, key=lambda path: -int(path.name.removeprefix("checkpoint-")))
    states = (place / "trainer_state.json" for place in (folder, *newest_first))
    return next(filter(os.path.isfile, states), None)


def _parse(data: bytes, column: str | None, step_column: str | None) -> Log:
    text = Text(data)
    head = text.open().read(limits.MAX_LINE_BYTES)
    if "\0" in head or data.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise ScheduleError("is neither text nor an event file; unpack it, or export it as CSV")
    if not head.strip():
        raise ScheduleError("is empty; give a log of steps and rates")
    is_json = head.lstrip()[:200].replace(" ", "").startswith(("{", "[{", "[[", "[\n", "[]"))
    try:
        if is_json and json_logs.is_document(head):
            limits.check_rows(max(data.count(b"{"), data.count(b"[")) - 1)
            return json_logs.read_document(text, column, step_column)
        if not is_json and re.search(r'^[ \t]*\{\s{0,80}"', head[:4096], re.MULTILINE):
            raise ScheduleError("has other text before its JSON; remove those lines")
        return (json_logs.read_lines if is_json else tables.read_table)(text, column, step_column)
    except ScheduleError:
        if _FORMAT_KEY.search(head):
            raise ScheduleError("is a schedule file, and no log; give the log first") from None
        # Broken JSON also names steps and rates, but deserves its own error.
        if not _is_mostly_json(head) and (log := console.read_console(text, column, step_column)):
            return log
        raise


def _is_mostly_json(head: str) -> bool:
    lines = list(filter(None, head.splitlines()))
    return 2 * sum(_JSON_LINE.match(line) is not None for line in lines) >= len(lines)


def _refuse_step_column(step_column: str | None) -> None:
    if step_column is not None:
        raise ScheduleError(
            f"step_column={shown(step_column)} does not apply, as each event carries its own "
            "step; leave it out"
        )
