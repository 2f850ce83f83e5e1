"""Steps and rates as people and programs write them."""

import re
import sys
from array import array
from contextlib import suppress
from typing import cast

from lrsched.analysis.logs import columns, limits
from lrsched.analysis.logs.log import Log
from lrsched.analysis.logs.precision import TENSOR
from lrsched.errors import ScheduleError, shown

_ROWS_WITH_TEXT = 100_000
_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "null", "none"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\N{RIGHT SINGLE QUOTATION MARK}\s])\d{3}(?:\1\d{3})*")
# A scalar of torch, NumPy or JAX, as in tensor(0.0010, device='cuda:0').
_WRAPPED = re.compile(r"\s*[A-Za-z][\w.]*\(([^(),]*)(?:, ?\w+=[^()]*)?\)\s*")


def is_missing(text: str) -> bool:
    return text.strip().lower() in _MISSING


class Rows:
    """Collects the cells of a text log. `decimal_mark` is None where the file leaves it open."""

    def __init__(self, column: str, step_column: str, decimal_mark: str | None = ".") -> None:
        self.column, self.step_column, self._decimal_mark = column, step_column, decimal_mark
        self.steps, self.rates, self._printed = array("d"), array("d"), list[str]()
        self._unfinished: tuple[float, float] | None = None

    def add(self, step: str, rate: str, may_be_cut: bool = False) -> None:
        if may_be_cut:
            with suppress(ScheduleError):  # Such as 3.0e-, which is certainly cut.
                self._unfinished = self._step(step), self._rate(rate)[0]
            return
        try:
            value = float(rate)
        except ValueError:
            if is_missing(rate):
                return
            value, rate = self._rate(rate)
        self.steps.append(float(step) if step.isdecimal() else self._step(step))
        self.rates.append(value)
        # The texts show the precision, but all of them would fill the memory. Later rows keep it
        # only if it looks like a spreadsheet's 1.23E-05, which has a tolerance of its own.
        matters = len(self.rates) <= _ROWS_WITH_TEXT or (len(rate) == 8 and "E" in rate)
        self._printed.append(sys.intern(rate.strip()) if matters and len(rate) < 24 else "")

    def log(self) -> Log:
        if self._unfinished and not self.rates:
            raise ScheduleError("has one row, which may be cut short; end it with a line end")
        names = {"column": self.column, "step_column": self.step_column}
        log = Log(self.steps, self.rates, printed=self._printed, **names)
        log.unfinished = self._unfinished
        return log

    def _rate(self, text: str) -> tuple[float, str]:
        """The value, and the part of the text that shows how it was rounded."""
        # get_last_lr() returns a list, with a rate for each group.
        listed = re.fullmatch(r"\s*\[(.*)\]\s*", text)
        parts = re.split(r",(?! ?\w+=)", listed[1]) if listed else [text]
        groups = {part.strip() for part in parts}
        if len(groups) > 1:
            raise ScheduleError(
                f"{shown(self.column)} is {shown(text)}, a rate for each group; log one of them"
            )
        text = groups.pop()
        if wrapped := _WRAPPED.fullmatch(text):
            inner = wrapped[1]
            return _number(self.column, inner), TENSOR * text.startswith(TENSOR) + inner
        return _number(self.column, text), text

    def _step(self, text: str) -> float:
        text = text.strip("[]")
        grouped = _GROUPED.fullmatch(text.strip())
        if grouped:
            if grouped[1] in (self._decimal_mark or ".,") and text.count(grouped[1]) == 1:
                raise ScheduleError(
                    f"{shown(self.step_column)} is {shown(text)}, where {grouped[1]!r} may mark "
                    "thousands or decimals; write steps as plain whole numbers"
                )
            return float(re.sub(r"\D", "", text))
        return _number(self.step_column, text)


class Metrics(dict[str, Rows | None]):
    """Each name that a log has shown so far, with its rows if it may be the rate."""

    def __init__(
        self, wanted: str | None, step_column: str, decimal_mark: str | None = "."
    ) -> None:
        self._wanted, self._step_column, self._decimal_mark = wanted, step_column, decimal_mark

    def __missing__(self, name: str) -> Rows | None:
        limits.check_columns(len(self) + 1)
        is_rate = columns.is_rate(name, self._wanted)
        self[name] = Rows(name, self._step_column, self._decimal_mark) if is_rate else None
        return self[name]

    def log(self) -> Log:
        return cast(Rows, self[columns.choose_rate(self, self._wanted)]).log()


def _number(column: str, text: str) -> float:
    try:
        return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ScheduleError(
            f"{shown(column)} is {shown(text)}, which is not a number; correct or remove that row"
        ) from None
