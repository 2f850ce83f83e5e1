"""Inputs that are mistaken for a trainer's config. Each gets an error that says what it is."""

import re
from pathlib import Path

from lrsched.builders import edits, parts, recipes
from lrsched.dialects.reading.config import Config
from lrsched.errors import ScheduleError
from lrsched.ir.encode import FORMAT_VERSION

_LOG = (
    "is a log of a run, not a config; compare it with a schedule by `lrsched audit LOG SCHEDULE` "
    "(the log comes first), or find its schedule by `lrsched recover LOG`"
)
_LOG_NAME = re.compile(r"\.(csv|tsv|jsonl|ndjson|log)$|^trainer_state\.json$|\.tfevents\.")
_RECORD_LINES = re.compile(r"\s*+\{.*\}[ \t\r]*\n\{")
# A header, and under it a row that begins with a number.
_TABLE = re.compile(r"""\s*+["\w][\w /."-]*+([,;\t])[\w /.",;\t-]*+\r?\n"?\d[\d.]*+"?\1""")
_OUR_TYPES = (*parts.__all__, *edits.__all__, *recipes.__all__)


def is_named_as_log(path: Path) -> bool:
    return _LOG_NAME.search(path.name.lower()) is not None


def refuse_log(path: Path, text: str = "") -> None:
    """Raise for a log. Its name alone is enough, since a log is often too large to read here."""
    if is_named_as_log(path) or _RECORD_LINES.match(text) or _TABLE.match(text):
        raise ScheduleError(_LOG if path.name else f"the text {_LOG}")


def refuse_other_data(config: Config) -> None:
    """Raise if settings that no dialect recognises are something else that we can name."""
    if config.mentions("log_history"):
        raise ScheduleError(f"this {_LOG}")
    if config.mentions("lrsched") and config.mentions("type"):
        raise ScheduleError(
            "this is a schedule file, as its key 'lrsched' says, not a trainer's config; "
            "read it with lrsched.load, or its mapping with lrsched.from_dict"
        )
    if all(map(config.mentions, ("version", "position", "plan"))):
        raise ScheduleError(
            "this is a checkpoint state from lrsched's state_dict, not a trainer's config; "
            "read its schedule with lrsched.from_state"
        )
    if isinstance(kind := config.peek("type"), str) and kind in _OUR_TYPES:
        raise ScheduleError(
            f"type={kind!r} is that of a schedule file, but the key 'lrsched' is missing; "
            f"begin it with lrsched: {FORMAT_VERSION} (in Python, read it with lrsched.load)"
        )
