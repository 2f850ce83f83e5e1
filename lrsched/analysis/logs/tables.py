"""CSV and TSV, as W&B, TensorBoard, Lightning and spreadsheets save them."""

import csv
import itertools
from typing import cast

from lrsched.analysis.logs import columns
from lrsched.analysis.logs.log import Log
from lrsched.analysis.logs.rows import Metrics, Rows
from lrsched.analysis.logs.text import Text
from lrsched.errors import ScheduleError, shown, within

_DELIMITERS = ",\t;| "
_TITLE_LINES, _TITLE_CHARACTERS = 50, 100_000
_LINES_TO_SAMPLE = 1000


def read_table(text: Text, column: str | None, step_column: str | None) -> Log:
    head = list(itertools.islice(text, _LINES_TO_SAMPLE))
    at, delimiter, header = _find_header(head, column, step_column)
    step_column = columns.choose_step(header, step_column)
    value_column, tag_column = columns.table_rate(header, column)
    for name in filter(None, (step_column, value_column, tag_column)):
        if header.count(name) > 1:
            raise ScheduleError(f"has several columns named {shown(name)}; rename or remove one")
    step_at, rate_at = header.index(step_column), header.index(value_column)
    tag_at = header.index(tag_column) if tag_column else None
    body = head[at + 1 :]
    rates = "".join("".join(_split(line, delimiter)[rate_at : rate_at + 1]) for line in body)
    mark = _decimal_mark(rates, delimiter)
    metrics, width = Metrics(column, step_column, mark), len(header)
    if tag_at is None:
        metrics[value_column] = Rows(value_column, step_column, mark)
    lines = itertools.islice(text, at + 1, None)
    try:
        with within(text):
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
                if row and row[0].startswith("#"):
                    continue
                if len(row) != width:
                    row = _fitted(row, width)
                step, rate = row[step_at], row[rate_at]
                # A restarted logger writes its header again.
                if rate == value_column and step == step_column:
                    continue
                tag = value_column if tag_at is None else row[tag_at]
                may_be_cut = bool(text.unfinished) and text.may_be_cut(step, rate, tag)
                # A part of a tag must not pass for another metric.
                if rows := metrics.get(tag) if may_be_cut else tag and metrics[tag]:
                    rows.add(step, rate, may_be_cut)
    except csv.Error as error:
        if not text.unfinished.count('"') % 2:  # Or else the file ends inside a cell's quotes.
            raise ScheduleError(
                f"line {text.line_number} is not valid CSV ({error}); check its quotes"
            ) from None
    if tag_at is None:
        return cast(Rows, metrics[value_column]).log()
    with within(f"its column {shown(tag_column)} names each row's metric"):
        return metrics.log()


def _find_header(
    lines: list[str], column: str | None, step_column: str | None
) -> tuple[int, str, list[str]]:
    """The first line that names both columns, or else the one that comes closest."""
    best, most = (0, ",", list[str]()), (0, False, False, 0)
    for at, whole in enumerate(lines[:_TITLE_LINES]):
        # NumPy's savetxt writes the header as a comment.
        forms = dict.fromkeys((whole, whole.lstrip("# ") if whole.startswith("#") else whole))
        for line, delimiter in itertools.product(forms, _DELIMITERS):
            names = _split(line, delimiter)
            if len(names) < 2 or (delimiter == " " and any(d in line for d in ",\t;|")):
                continue
            named = any(columns.is_step(name, step_column) for name in names) + any(
                columns.is_rate(name, column) or name.lower() == "value" for name in names
            )
            # A title may name both as well, but no numbers follow in its layout.
            following = next((row for row in lines[at + 1 :] if any(map(str.isdigit, row))), "")
            score = (named, len(_split(following, delimiter)) == len(names), line == whole, -at)
            if score > most or not best[2]:
                best, most = (at, delimiter, names), score
        if most[:3] == (2, True, True) or sum(map(len, lines[: at + 1])) > _TITLE_CHARACTERS:
            break
    if not best[2]:
        raise ScheduleError(
            "has no header with a step and a rate; begin it with a line such as step,lr"
        )
    return best


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _decimal_mark(rates: str, delimiter: str) -> str | None:
    marks = [mark for mark in ".," if mark in rates]
    if len(marks) == 1:
        return marks[0]
    return "." if delimiter == "," and not marks else None


def _fitted(row: list[str], width: int) -> list[str]:
    if any(cell.strip() for cell in row[width:]):
        raise ScheduleError(
            f"has {len(row)} cells, but the header has {width}; "
            "quote the cells that hold a separator, such as a decimal comma"
        )
    return row + [""] * (width - len(row))
