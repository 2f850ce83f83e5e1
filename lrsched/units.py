"""Lengths and rates written as text: "2%", "3 epochs", "2B tokens"."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, Literal, TypeAlias

from lrsched.errors import ScheduleError, choices, shown
from lrsched.numeric import scalars

Length: TypeAlias = int | float | str
Rate: TypeAlias = float | str

_QUANTITY = re.compile(
    rf"({scalars.DECIMAL})[\s\xa0]*([kmbt]?)[\s\xa0]*(%|(?:update|step|epoch|sample|token)s?)?",
    re.IGNORECASE | re.ASCII,
)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The sizes of a run, which turn lengths in epochs, samples and tokens into updates.

    Pass one as the `sizes` of a recipe, part or edit, or pass a mapping with the same keys. Give
    only the keys that your lengths need. Each count is a whole number, or text such as `"4M"`. A
    length is converted with exact arithmetic, then rounded to the nearest update, halves up.

    Define an epoch in only one of three ways: by `updates_per_epoch`, by `batches_per_epoch` with
    `accumulation`, or by `samples_per_epoch` with `samples_per_update`.

    Args:
        updates_per_epoch: The number of optimizer updates in an epoch.
        batches_per_epoch: The number of micro-batches that one rank takes in an epoch, such as
            `len(loader)`.
        accumulation: The number of micro-batches in an update, by default 1. It divides only
            `batches_per_epoch`, and is an error without that.
        samples_per_epoch: The number of samples in an epoch, over all ranks.
        samples_per_update: The samples in one update, over all ranks and micro-batches. If that
            changes during the run, use `paced`.
        tokens_per_update: The tokens in one update, over all ranks and micro-batches. If that
            changes during the run, use `paced`.
        last_window: What your trainer does with the batches or samples that are left at the end of
            an epoch, too few for a full update. `"flush"` means that it makes an update of them,
            and `"drop"` that it does not. If there is such a rest, a length in epochs needs this
            key.

    Example:
        >>> import lrsched
        >>> sizes = Sizes(batches_per_epoch=10, accumulation=4, last_window="flush")
        >>> lrsched.warmup_linear(1e-3, total="3 epochs", sizes=sizes).total
        9
        >>> lrsched.warmup_linear(1e-3, total="2B tokens", sizes={"tokens_per_update": "4M"}).total
        500
    """

    updates_per_epoch: int | None = None
    batches_per_epoch: int | None = None
    accumulation: int | None = None
    samples_per_epoch: int | None = None
    samples_per_update: int | None = None
    tokens_per_update: int | None = None
    last_window: Literal["flush", "drop"] | None = None

    def __post_init__(self) -> None:
        given = [f.name for f in fields(self) if getattr(self, f.name) is not None]
        for name in given:
            if name != "last_window":
                object.__setattr__(self, name, count(name, getattr(self, name), least=1))
        if self.last_window not in (None, "flush", "drop"):
            raise ScheduleError(
                f"last_window={shown(self.last_window)} is unknown; use 'flush' or 'drop'"
            )
        epochs = [name for name in given if name.endswith("_per_epoch")]
        if len(epochs) > 1:
            raise ScheduleError(f"{' and '.join(epochs)} each define an epoch; keep one")
        if self.accumulation and not self.batches_per_epoch:
            raise ScheduleError(
                f"accumulation={self.accumulation} only divides batches_per_epoch; give that too, "
                "or remove it (sizes per update already include all micro-batches)"
            )

    def updates_in(self, unit: str) -> Fraction:
        """The number of updates in one epoch, sample or token, as an exact `Fraction`.

        Args:
            unit: `"epoch"`, `"sample"` or `"token"`, in the singular.

        Raises:
            ScheduleError: The unit is unknown, or the keys that it needs were not given.

        Example:
            >>> Sizes(batches_per_epoch=10, accumulation=4, last_window="flush").updates_in("epoch")
            Fraction(3, 1)
        """
        if unit == "epoch":
            return Fraction(self._epoch())
        if unit not in ("sample", "token"):
            raise ScheduleError(f"unit={shown(unit)} is unknown; use 'epoch', 'sample' or 'token'")
        per_update = getattr(self, f"{unit}s_per_update")
        if per_update is None:
            raise ScheduleError(
                f"needs the run's sizes; give sizes with {unit}s_per_update, or in a schedule for "
                "paced, write the bare number, as in '2B'"
            )
        return Fraction(1, per_update)

    def _epoch(self) -> int:
        if self.updates_per_epoch:
            return self.updates_per_epoch
        if self.batches_per_epoch:
            full, rest = divmod(self.batches_per_epoch, self.accumulation or 1)
        elif self.samples_per_epoch and self.samples_per_update:
            full, rest = divmod(self.samples_per_epoch, self.samples_per_update)
        else:
            raise ScheduleError(
                "needs the run's sizes; give sizes with updates_per_epoch, or batches_per_epoch "
                "and accumulation, or samples_per_epoch and samples_per_update"
            )
        if rest and self.last_window is None:
            raise ScheduleError(
                f"depends on an epoch's last, partial window; give sizes last_window='flush' "
                f"({full + 1} updates an epoch) or 'drop' ({full})"
            )
        if not full and self.last_window == "drop":
            raise ScheduleError("has no update, as an epoch is less than one window; use 'flush'")
        return full + bool(rest and self.last_window == "flush")


SizesLike: TypeAlias = Sizes | Mapping[str, Any] | None


def as_sizes(sizes: object) -> Sizes:
    if isinstance(sizes, Sizes):
        return sizes
    if sizes is None:
        return _NO_SIZES
    if not isinstance(sizes, Mapping):
        raise ScheduleError(
            f"sizes={shown(sizes)} is not a mapping; write it as {{'updates_per_epoch': 500}}"
        )
    names = [f.name for f in fields(Sizes)]
    sizes = scalars.with_folded_keys(sizes)
    for key in sizes:
        if key not in names:
            raise ScheduleError(f"sizes has an unknown key {shown(key)}; {choices(key, names)}")
    return Sizes(**sizes)


def count(key: str, value: object, least: int = 0) -> int:
    """A whole number, which text may give with K, M, B or T."""
    match = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) else None
    if match and match[2] and not match[3]:
        value = scalars.exact(key, match[1]) * _MULTIPLES[match[2].lower()]
    return scalars.whole(key, value, least)


def length(
    key: str, value: object, total: int | None = None, sizes: SizesLike = None, least: int = 0
) -> int:
    """A number of updates. Text is resolved exactly, then rounded to the nearest, halves up.

    >>> length("warmup", "29%", total=100), length("total", "1.5k")
    (29, 1500)
    """
    run = as_sizes(sizes)
    if not isinstance(value, str):
        if isinstance(value, float) and 0 < value < 1:
            share = f"{float(scalars.exact(key, value) * 100):.12g}%"
            raise ScheduleError(
                f"{key}={value} is not a whole number of updates; "
                f'for a share of the total, write "{share}"'
            )
        return scalars.whole(key, value, least)
    match = _QUANTITY.fullmatch(value.strip())
    if not match:
        raise ScheduleError(
            f"{key}={shown(value)} is not a length; write a whole number of updates, "
            'or text such as "2%", "3 epochs", "1M samples" or "2B tokens"'
        )
    amount = scalars.exact(key, match[1]) * _MULTIPLES[match[2].lower()]
    unit = (match[3] or "update").lower().removesuffix("s")
    if amount < 0:
        raise ScheduleError(f"{key}={shown(value)} is negative; use 0 or more")
    if unit in ("update", "step"):
        fractional = amount.denominator != 1 and amount < 2**52
        return length(key, float(amount) if fractional else int(amount), least=least)
    if unit == "%":
        if total is None:
            raise ScheduleError(
                f"{key}={shown(value)} is a share of a total, and there is none here; "
                "give a number of updates"
            )
        updates = amount * Fraction(total, 100)
    else:
        try:
            updates = amount * run.updates_in(unit)
        except ScheduleError as error:
            raise ScheduleError(f"{key}={shown(value)} {error}") from None
    return scalars.whole(f"{key}={shown(value)} in updates", math.floor(updates + _HALF), least)


def needs_a_run(value: object) -> bool:
    """Whether this length is a share of a total, or counts epochs, samples or tokens."""
    match = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) else None
    return bool(match and match[3] and not match[3].lower().startswith(("update", "step")))


def rate(key: str, value: object, peak: float) -> float:
    """A rate, or a share of the peak.

    >>> rate("end", "10%", peak=3e-4)
    3e-05
    """
    if isinstance(value, str) and value.strip().endswith("%"):
        match = _QUANTITY.fullmatch(value.strip())
        if match and not match[2] and not match[1].startswith("-"):
            value = Fraction(scalars.exact(key, match[1])) * scalars.exact("peak", peak) / 100
        else:
            raise ScheduleError(f'{key}={shown(value)} is not a share; write one such as "10%"')
    return scalars.non_negative(key, value)


_HALF = Fraction(1, 2)
_NO_SIZES = Sizes()


def level(key: str, value: Rate, peak: float) -> float:
    """A `start` or `end` as a rate, which only a share may put above the peak."""
    number = rate(key, value, peak)
    if number > peak and "%" not in str(value):
        raise ScheduleError(
            f"{key}={number:g} is a rate, and lies above peak={peak:g}. For a share of the peak, "
            f'write "{100 * number:g}%". For a floor that a low peak may not reach, write '
            f"min({number:g}, peak). To go beyond the peak, use lrsched.ramp"
        )
    return number
