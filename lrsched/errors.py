"""The one error, the kinds of warning, and the helpers that word them."""

import importlib
import reprlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType


class ScheduleError(ValueError):
    """The error for all bad input. It is a `ValueError`.

    Its message names the argument or key, the value that was given, and the repair.
    """


class ScheduleWarning(UserWarning):
    """The warning that a run can go on, but probably not as its author meant.

    It is a `UserWarning`, and its message says what to change. To stop at the first one, call
    `warnings.simplefilter("error", lrsched.ScheduleWarning)`. Each is of one of four subclasses.
    """


class RunWarning(ScheduleWarning):
    """A run gets the rates that it asked for, but they are probably a waste, as at rate 0."""


class QuirkWarning(ScheduleWarning):
    """An import replays something that the trainer does, and that its user may not expect."""


class LogWarning(ScheduleWarning):
    """Some rows of a log were left out."""


class TwinWarning(ScheduleWarning):
    """torch's run may do something that its twin cannot see or repeat."""


class MissingDependencyError(ScheduleError, ImportError):
    """An optional library is needed and not installed."""


class MissingTotalError(ScheduleError):
    """A config does not tell the run's length, and `total` would supply it."""


def warn(kind: type[ScheduleWarning], message: str) -> None:
    """Issue a warning that points at the first caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "lrsched":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, kind, stacklevel=level)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"this needs {module.partition('.')[0]}, which cannot be imported ({error}); "
            f"install it, or install lrsched-ir with its [{extra}] extra"
        ) from None


def shown(value: object) -> str:
    """A user's value, short enough for a message however large it is."""
    short = reprlib.Repr()
    short.maxlevel, short.maxstring, short.maxother = 2, 80, 160
    try:
        return short.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "<a huge number>"


def choices(word: object, options: Iterable[str]) -> str:
    """The repair for an unknown name: the nearest option, if one is near, and all of them."""
    import difflib

    names = sorted(options)
    by_lower = {name.lower(): name for name in names}
    near = isinstance(word, str) and difflib.get_close_matches(word[:80].lower(), by_lower, n=1)
    hint = f"did you mean {by_lower[near[0]]!r}? The" if near else "the"
    return f"{hint} choices are: {', '.join(names)}" if names else "there are no options here"


@contextmanager
def within(place: object) -> Iterator[None]:
    """Put a file name or a key in front of any `ScheduleError` raised inside. None adds nothing."""
    try:
        yield
    except ScheduleError as error:
        if place is None:
            raise
        raise type(error)(f"{place}: {error}") from None
