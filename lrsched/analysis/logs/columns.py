"""Which column holds the rate, and which the step."""

import re
from collections.abc import Collection, Iterable

from lrsched.errors import ScheduleError, shown

# Best first. W&B's own step counts calls to its logger, so a trainer's counter comes before it.
_STEP_NAMES = (
    ("globalstep", "globalsteps"),
    ("optimizerstep", "trainstep", "trainingstep", "numupdates"),
    ("update", "updates"),
    ("step", "steps", "currentsteps"),
    ("iteration", "iterations", "iter", "it"),
)
_LOGGERS_STEP, _EPOCH = len(_STEP_NAMES), len(_STEP_NAMES) + 1
_TAG_NAMES = ("tag", "metric", "metricname", "key", "variable", "name")
_RATE_WORD = re.compile(r"(?<![a-z])(?:lrs?|learning[^a-z0-9]*rates?)(?![a-z])")
# Lightning logs these under the rate's name; W&B adds a band around each column. A run's settings
# are often its first record.
_NOT_A_RATE = re.compile(r"momentum|weight.?decay|__min$|__max$| vs |^(?:config|args|hparams)\.")
# These are settings of the schedule, if the rate itself is logged beside them.
_SETTING = re.compile(r"(?<![a-z])(?:base|init|initial|peak|max|min|scale)(?![a-z])")


def is_rate(name: str, wanted: str | None) -> bool:
    """Whether `choose_rate` could pick this column."""
    if wanted is not None:
        return _plain(wanted) in (_plain(name), _metric(name))
    return bool(_RATE_WORD.search(_metric(name))) and not _NOT_A_RATE.search(_metric(name))


def choose_rate(names: Collection[str], wanted: str | None) -> str:
    if wanted is not None and wanted in names:
        return wanted
    found = [name for name in names if is_rate(name, wanted)]
    # Drop `base_lr` beside `lr`, but keep `lr/base` beside `lr/head`, which is a parameter group.
    # So a setting is dropped only if its name without that word is another rate's.
    plain = {_stem(name) for name in found if not _SETTING.search(_metric(name))}
    found = [n for n in found if not (_SETTING.search(_metric(n)) and _stem(n) in plain)]
    return _only(found, names, "rate", "column", wanted)


def table_rate(names: Collection[str], wanted: str | None) -> tuple[str, str | None]:
    """The column of the rate, and that of the tag if the table has a row for each metric."""
    by_word = {re.sub(r"[\W_]", "", _plain(name)): name for name in names}
    tag = next((by_word[word] for word in _TAG_NAMES if word in by_word), None)
    # TensorBoard's export has values without tags, and names the metric in the file name only.
    has_values = "value" in by_word and (tag or wanted is None)
    if has_values and not any(is_rate(name, wanted) for name in names):
        return by_word["value"], tag
    return choose_rate(names, wanted), None


def is_step(name: str, wanted: str | None) -> bool:
    return step_rank(name, wanted) is not None


def is_epoch(name: str) -> bool:
    return step_rank(name, None) == _EPOCH


def choose_step(names: Collection[str], wanted: str | None) -> str:
    if wanted is not None and wanted in names:
        return wanted
    ranks = {name: rank for name in names if (rank := step_rank(name, wanted)) is not None}
    best = min(ranks.values(), default=None)
    found = [name for name, rank in ranks.items() if rank == best]
    return _only(found, names, "step", "step_column", wanted)


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more


def step_rank(name: str, wanted: str | None) -> int | None:
    """The lower, the likelier the column is to count updates. None if it is no step."""
    if wanted is not None:
        return 0 if _plain(wanted) in (_plain(name), _metric(name)) else None
    last = re.split(r"[/.]", _metric(name))[-1]
    if last == "_step":
        return _LOGGERS_STEP
    word = re.sub(r"[\W_]", "", last)
    if word == "epoch":
        return _EPOCH
    return next((rank for rank, words in enumerate(_STEP_NAMES) if word in words), None)


def _stem(name: str) -> str:
    return re.sub(r"[\W_]", "", _RATE_WORD.sub("lr", _SETTING.sub("", _metric(name))))


def _only(found: list[str], names: Collection[str], what: str, key: str, wanted: str | None) -> str:
    if len(found) == 1:
        return found[0]
    repair = f"name one with --{key.replace('_', '-')} ({key}= in Python)"
    if found:
        raise ScheduleError(f"has several {what} columns: {listed(found)}; {repair}")
    missing = f"{what} column" if wanted is None else f"column {shown(wanted)}"
    if not names:
        raise ScheduleError(f"has no {missing}, nor any other; give a log of steps and rates")
    raise ScheduleError(f"has no {missing} among {listed(names)}; {repair}")


def _plain(name: str) -> str:
    return name.strip().lower()


def _metric(name: str) -> str:
    """The name without the run's, which W&B puts in front and which may well contain "lr"."""
    return _plain(name).rpartition(" - ")[2]
