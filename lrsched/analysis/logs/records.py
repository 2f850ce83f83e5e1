"""JSON logs: an object per line, a list of objects, or transformers' trainer_state.json."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from lrsched.analysis.logs import columns, limits
from lrsched.analysis.logs.cells import Rows, is_missing
from lrsched.analysis.logs.log import Log
from lrsched.errors import ScheduleError, shown

# Numbers stay text, which keeps their digits. Objects are tuples of pairs, which keeps duplicates.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=tuple
)
_SEPARATORS = re.compile(r"[\s,]*")
_TRAINER_STATE = re.compile(r'"log_history"\s*:\s*\[', re.IGNORECASE)

Record = tuple[str, int, Any]


def is_document(head: str) -> bool:
    """Whether JSON text is one list of rows, and not a row per line."""
    return head.lstrip().startswith("[") or bool(_TRAINER_STATE.search(head))


def read_lines(lines: Iterable[str], column: str | None, step_column: str | None) -> Log:
    return _collect(_line_records(lines), column, step_column)


def read_document(text: TextIO, column: str | None, step_column: str | None) -> Log:
    around: list[str] = []
    log = _collect(_list_records(text, around), column, step_column)
    log.total = _max_steps("".join(around))
    return log


def _max_steps(state: str) -> int | None:
    """The run's length in a trainer_state.json. It is 0 until training starts."""
    try:
        total = json.loads(state).get("max_steps")
    except (ValueError, RecursionError, AttributeError):
        return None
    return total if type(total) is int and total > 0 else None


def _line_records(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        try:
            record, end = _DECODER.raw_decode(line)
            if line[end:] not in ("", ","):
                raise ValueError("more follows the first value")
        except (ValueError, RecursionError) as error:
            raise ScheduleError(
                f"line {number} is not a JSON object ({_reason(error)}); "
                "write one object per line, and remove a line that was cut short"
            ) from None
        yield "line", number, record


def _list_records(text: TextIO, around: list[str]) -> Iterator[Record]:
    """The list's members, through a window: parsed whole, a large file would fill the memory.

    The text before and after them is added to `around`.
    """
    size = limits.MAX_LINE_BYTES
    window = text.read(size)
    history = _TRAINER_STATE.search(window)
    at, number = history.end() if history else window.index("[") + 1, 0
    around.append(window[:at])
    while True:
        if len(window) - at < size and (more := text.read(size)):
            window, at = window[at:] + more, 0
        gap = _SEPARATORS.match(window, at)
        if gap and gap.end() > at:
            at = gap.end()
            continue
        if window.startswith("]", at):
            around.append(window[at:] + text.read(size))
            if not history and around[-1][1:].strip():
                raise ScheduleError("has more after its list of rows; keep one list")
            return
        number += 1
        try:
            record, at = _DECODER.raw_decode(window, at)
        except (ValueError, RecursionError) as error:
            raise ScheduleError(
                f"entry {number} is not valid JSON within the limit of {size // 2**20} MiB "
                f"({_reason(error)}); check that the file is whole"
            ) from None
        yield "entry", number, record


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    return error.msg if isinstance(error, json.JSONDecodeError) else str(error)


def _collect(records: Iterable[Record], column: str | None, step_column: str | None) -> Log:
    is_rate: dict[str, bool] = {}
    rows: Rows | None = None
    rate_key = step_key = ""
    for unit, number, record in records:
        try:
            fields = _flattened(record)
            if not fields.keys() <= is_rate.keys():
                is_rate |= {key: _is_rate(key, column) for key in fields if key not in is_rate}
                limits.check_columns(len(is_rate))
                if any(is_rate.values()):
                    key = columns.choose_rate([key for key in is_rate if is_rate[key]], column)
                    if key != rate_key:
                        rate_key, rows = key, None
            if not rate_key or (rate := fields.get(rate_key)) is None:
                continue
            if rows is None:
                if is_missing(_text(rate)):
                    continue
                step_key = columns.choose_step(fields, step_column)
                rows = Rows(rate_key, step_key)
            if step_key not in fields:
                raise ScheduleError(f"has a rate but no {shown(step_key)}; add it to every row")
            rows.add(_text(fields[step_key]), _text(rate))
        except ScheduleError as error:
            raise ScheduleError(f"{unit} {number}: {error}") from None
    if rows is None:
        # "value" is a rate only in TensorBoard's table. Here it could be anything.
        names = [key for key in is_rate if key.strip().lower() != "value"]
        rows = Rows(columns.choose_rate(names, column), step_key)
    return rows.log()


def _is_rate(key: str, column: str | None) -> bool:
    # A run's settings are often its first record.
    settings = column is None and key.lower().startswith(("config.", "args.", "hparams."))
    return not settings and columns.is_rate(key, column)


def _flattened(record: Any, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """An object's fields, with those of the objects inside it as "outer.inner"."""
    if type(record) is list and len(record) == 3:  # TensorBoard's export: time, step, value.
        return {"step": record[1], "lr": record[2]}
    if type(record) is not tuple:
        raise ScheduleError(f'{shown(record)} is not an object; write {{"step": 1, "lr": 3e-4}}')
    fields = {prefix + key: value for key, value in record} if prefix else dict(record)
    if len(fields) < len(record):
        seen: set[str] = set()
        for key, _ in record:
            if key in seen and (columns.is_rate(key, None) or columns.is_step(key, None)):
                raise ScheduleError(f"has the duplicate key {shown(key)}; keep one")
            seen.add(key)
    if depth < 4 and tuple in map(type, fields.values()):
        for key in [key for key, value in fields.items() if type(value) is tuple]:
            fields |= _flattened(fields.pop(key), f"{key[:200]}.", depth + 1)
    return fields


def _text(value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is list and all(type(item) is str for item in value):
        return f"[{', '.join(value)}]"
    return shown(value)
