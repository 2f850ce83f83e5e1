"""Checks that turn a user's value into a plain number, or say what is wrong with it."""

import math
import operator
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from lrsched.errors import ScheduleError, shown
from lrsched.numeric.limits import LARGEST_VALUE, LAST_POSITION

Exact: TypeAlias = int | Fraction

# The digit counts are bounded so that "1e999999999" cannot become an integer of that size.
DECIMAL = r"[-+]?(?:\d(?:_?\d){0,39}(?:\.\d{0,40})?|\.\d{1,40})(?:[eE][-+]?\d{1,3})?"
_EXACT_TEXT = re.compile(rf"{DECIMAL}|[-+]?\d{{1,80}}/[1-9]\d{{0,79}}", re.ASCII)


def real(key: str, value: Any) -> float:
    """A finite float, from a number of any library or from its text."""
    if type(value) is not float and _is_traced(value):
        raise ScheduleError(
            f"{key} is a traced JAX value, and a schedule is built from plain numbers. To vary it "
            "under vmap, build each schedule and use lrsched.backends.optax.sweep(schedules)(i). "
            "For a gradient by the peak, build it with peak=1 and use p * to_optax(unit)(k). For a "
            "Plateau of each member's own, choose among calls of report with jax.lax.switch"
        )
    try:
        if isinstance(value, bool | bytes):
            raise TypeError
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ScheduleError(
            f"{key}={shown(value)} is not a number; write one such as 100 or 3e-4"
        ) from None
    except OverflowError:
        number = math.inf
    if not abs(number) <= LARGEST_VALUE:
        raise ScheduleError(
            f"{key}={shown(value)} is not a finite number up to {LARGEST_VALUE:g}; give one that is"
        )
    return number + 0.0  # -0.0 would give an equal schedule another fingerprint.


def _is_traced(value: object) -> bool:
    return "Tracer" in type(value).__name__


def non_negative(key: str, value: object) -> float:
    number = real(key, value)
    if number < 0:
        raise ScheduleError(f"{key}={shown(value)} is negative; use 0 or more")
    return number


def between(key: str, value: object, least: float, most: float) -> float:
    number = real(key, value)
    if not least <= number <= most:
        raise ScheduleError(
            f"{key}={shown(value)} is out of range; use a number from {least:g} to {most:g}"
        )
    return number


def exact(key: str, value: Any) -> Exact:
    """A number without rounding. A float means its decimal text, so 0.1 is one tenth."""
    if type(value) is int:
        return value
    if isinstance(value, Fraction):
        number = value
    elif isinstance(value, str) and _EXACT_TEXT.fullmatch(value.strip()):
        number = Fraction(value.strip().replace("_", ""))
    else:
        number = Fraction(repr(real(key, value)))
    return number.numerator if number.denominator == 1 else number


def exact_position(key: str, value: object) -> Exact:
    """A place on a clock, which may fall between two updates."""
    number = exact(key, value)
    if number < 0:
        raise ScheduleError(f"{key}={shown(value)} is negative; use 0 or more")
    if number > LAST_POSITION:
        raise ScheduleError(f"{key}={shown(value)} is over the limit of 2**53; use a smaller one")
    if number.denominator > 10**60:
        raise ScheduleError(f"{key}={shown(value)} has over 60 decimals; round it")
    return number


def whole(key: str, value: object, least: int = 0) -> int:
    number = exact_position(key, value)
    if not isinstance(number, int):
        raise ScheduleError(
            f"{key}={shown(value)} is not a whole number; "
            f"use {math.floor(number)} or {math.ceil(number)}"
        )
    if number < least:
        raise ScheduleError(f"{key}={shown(value)} is too small; use {least} or more")
    return number


def folded(name: Any) -> Any:
    """A name in lower case, so that its case does not matter. What is not text is unchanged."""
    return name.strip().lower() if isinstance(name, str) else name


def with_folded_keys(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    for key, value in mapping.items():
        if folded(key) in result:
            raise ScheduleError(f"{shown(key)} is a duplicate key in another letter case; keep one")
        result[folded(key)] = value
    return result


def position(value: Any) -> int:
    """The `k` of `s(k)` as an int. Positions past 2**53 are clamped to that."""
    if _is_traced(value):
        raise ScheduleError(
            "a schedule was called with a traced JAX value; pass lrsched.to_optax(schedule) instead"
        )
    if isinstance(value, float) and value > LAST_POSITION:
        return LAST_POSITION
    if not isinstance(value, bool):
        try:
            value = min(operator.index(value), LAST_POSITION)
        except TypeError:
            return whole("position", value)
    return whole("position", value)
