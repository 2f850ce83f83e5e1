"""JSON logs: an object per line, a list of objects, or transformers' trainer_state.json."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lrsched.analysis.logs import columns, limits
from lrsched.analysis.logs.log import Log
from lrsched.analysis.logs.rows import Rows, is_missing
from lrsched.analysis.logs.text import Text
from lrsched.errors import ScheduleError, shown

# Numbers stay text, which keeps their digits. Objects are tuples of pairs, which keeps duplicates.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=tuple
)
_TRAINER_STATE = re.compile(r'"log_history"\s*:\s*\[', re.IGNORECASE)


def is_document(head: str) -> bool:
    """Whether JSON text is one list of rows, and not a row per line."""
    return head.lstrip().startswith("[") or bool(_TRAINER_STATE.search(head))


def read_lines(text: Text, column: str | None, step_column: str | None) -> Log:
    return _collect("line", _line_records(text), column, step_column)


def read_document(text: Text, column: str | None, step_column: str | None) -> Log:
    try:
        entries = _DECODER.decode(text.open().read())
    except (ValueError, RecursionError) as error:
        raise ScheduleError(
            f"is not valid JSON ({error}); check that the file is whole, and has one list of rows"
        ) from None
    state = {key.lower(): value for key, value in entries} if type(entries) is tuple else {}
    if type(entries := state.get("log_history", entries)) is not list:
        raise ScheduleError("has no list of rows at its top; give the trainer_state.json itself")
    log = _collect("entry", enumerate(entries, 1), column, step_column)
    # It is 0 until training starts.
    if total := re.fullmatch(r"([1-9]\d{0,15})(?:\.0)?", _text(state.get("max_steps"))):
        log.total = int(total[1])
    return log


def _line_records(text: Text) -> Iterator[tuple[int, Any]]:
    for line in filter(None, map(str.strip, text)):
        try:
            yield text.line_number, _DECODER.decode(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            is_cut = text.unfinished.count("{") > text.unfinished.count("}")
            if not is_cut or text.line_number == 1:  # Alone, it is no sign of a run that goes on.
                raise ScheduleError(
                    f"line {text.line_number} is not a JSON object "
                    f"({getattr(error, 'msg', 'nested too deeply')}); write one object per line"
                ) from None


def _collect(
    unit: str, records: Iterable[tuple[int, Any]], column: str | None, step_column: str | None
) -> Log:
    names, rates, rows = dict[str, None](), list[str](), Rows("", "")
    for number, record in records:
        try:
            fields = _flattened(record)
            if not fields.keys() <= names.keys():
                new = [key for key in fields if key not in names and columns.is_rate(key, column)]
                names |= dict.fromkeys(fields)
                limits.check_columns(len(names))
                rates += new
                if new and (key := columns.choose_rate(rates, column)) != rows.column:
                    rows = Rows(key, "")
            if not rates or (rate := fields.get(rows.column)) is None:
                continue
            if not rows.step_column:
                if is_missing(_text(rate)):
                    continue
                rows.step_column = columns.choose_step(fields, step_column)
            step = rows.step_column
            if step not in fields:
                raise ScheduleError(f"has a rate but no {shown(step)}; add it to every row")
            rows.add(_text(fields[step]), _text(rate))
        except ScheduleError as error:
            raise ScheduleError(f"{unit} {number}: {error}") from None
    columns.choose_rate(rates or names, column)  # Without a rate, this lists what there is.
    return rows.log()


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
