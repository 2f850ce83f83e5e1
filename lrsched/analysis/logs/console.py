"""Telling a trainer's console output from a log that is merely malformed."""

import re

from lrsched.errors import ScheduleError, shown

_PRINTED_DICT = re.compile(r"\{'.*'(?:learning_rate|lr)': '?\d")
_RATE = re.compile(r"\b(?:learning[ _]rate|lr)\s{0,9}[:= ]\s{0,9}\[?\d", re.IGNORECASE)
_STEP = re.compile(r"\b(?:iteration|iter|step|epoch)\s{0,9}[:= ][\s\[]{0,20}\d", re.IGNORECASE)


def refuse_console_output(head: str) -> None:
    """Raise if the text, which could not be read as a log, is what a trainer printed."""
    lines = [line[:2000].strip() for line in head.splitlines() if line.strip()]
    printed = [
        line
        for line in lines
        if _PRINTED_DICT.search(line) or (_RATE.search(line) and _STEP.search(line))
    ]
    # One such line may be a table's title.
    if len(printed) > 1 or (printed and len(lines) == 1):
        raise ScheduleError(
            f"is console output, such as {shown(printed[0])}, and console logs are not read; "
            "give the run's TensorBoard events, its trainer_state.json, or CSV, TSV or "
            "JSON Lines with a step and a rate"
        ) from None
