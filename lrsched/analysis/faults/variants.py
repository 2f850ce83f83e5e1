"""A variant is one way in which a run may follow its schedule. `Matcher` tests variants on a log.

A rounded rate stands for an interval, so the answers here are intervals too. `Matcher.follow`
intersects the scales that the rows allow, until none is left. `Matcher.shifts` inverts the
schedule: it cuts it into monotonic slopes, and bisects each for the positions that give a row's
rate.
"""

import math
from bisect import bisect_left, bisect_right
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lrsched.analysis.logs.log import LAST_STEP, Floats, Log
from lrsched.ir import nodes
from lrsched.ir.outline import edges
from lrsched.ir.schedule import Schedule
from lrsched.numeric.limits import LAST_POSITION

Span: TypeAlias = tuple[int, int]  # Both ends belong to it.

# A row's rate is looked for on this many of the schedule's slopes, the nearest first.
_SLOPES_TO_SEARCH = 12
# `follow` tests rows in batches that grow from the first size to the last.
_FIRST_BATCH, _BATCH_GROWTH, _LAST_BATCH = 64, 4, 2**16
# Stands in for a rate of 0, which cannot be divided by.
_TINY_RATE = 1e-250
# Turning points are sought among this many cycles, and on an even grid. Without a total, the grid
# covers a few times the log's length. Corners are sought much further, as a run may be fast.
_CYCLES, _GRID, _GRID_LENGTHS, _CORNER_LENGTHS = 256, 8193, 4, 1024
_FLOAT_DIGITS = 17


class Variant(NamedTuple):
    """The rate of update `k` is the schedule's at `(fast * k + shift) / slow`, times a scale.

    The scale is a range, which each row narrows. With `stairs` the position is rounded down. A
    `held` variant ignores the schedule, and its scale is the rate itself. The numerator,
    `fast * k + shift`, is called the tick; it keeps the arithmetic in whole numbers.
    """

    shift: int = 0
    fast: int = 1
    slow: int = 1
    stairs: bool = False
    scale: tuple[float, float] = (1.0, 1.0)
    held: bool = False

    @property
    def speed(self) -> Fraction:
        return Fraction(self.fast, self.slow)

    @property
    def factor(self) -> float:
        return sum(self.scale) / 2

    def position(self, k: int) -> float:
        return (self.fast * k + self.shift) / self.slow


ON_SCHEDULE = Variant()
ANY_SCALE = (1e-12, 1e12)


class Matcher:
    """A log beside its schedule, with its steps as positions."""

    def __init__(self, log: Log, schedule: Schedule, first_step: int) -> None:
        self.schedule, self.first_step = schedule, first_step
        self.updates = np.maximum(log.steps - first_step, 0)
        self.rates, self.tolerances = log.rates, log.tolerances
        self._slowed = {1: schedule}

    def __len__(self) -> int:
        return len(self.updates)

    def update(self, row: int) -> int:
        return int(self.updates[row])

    def step(self, row: int) -> int:
        return self.update(row) + self.first_step

    def expected(self, variant: Variant, rows: Any) -> Floats:
        return variant.factor * self._unscaled(variant, rows)

    def miss(self, variant: Variant, row: int) -> float:
        """How far a row is from the variant, in tolerances."""
        gap = abs(self.expected(variant, [row])[0] - self.rates[row])
        return float(gap / self.tolerances[row])

    def follow(self, variant: Variant, start: int, stop: int | None = None) -> tuple[Variant, int]:
        """The variant with its scale narrowed, and the first row from `start` that it misses.

        A `stop` below `start` walks backwards. Batches grow, so a wrong variant costs little.
        """
        stop = len(self) if stop is None else stop
        direction, size = (1 if stop >= start else -1), _FIRST_BATCH
        low, high = variant.scale
        while start != stop:
            rows = start + direction * np.arange(min(size, abs(stop - start)))
            values, rates = self._unscaled(variant, rows), self.rates[rows]
            least, most = rates - self.tolerances[rows], rates + self.tolerances[rows]
            values = np.maximum(values, _TINY_RATE)
            lows = np.maximum(np.maximum.accumulate(least / values), low)
            highs = np.minimum(np.minimum.accumulate(most / values), high)
            fitting = int(np.count_nonzero(lows <= highs))
            if fitting:
                low, high = float(lows[fitting - 1]), float(highs[fitting - 1])
            start += direction * fitting
            if fitting < len(rows):
                break
            size = min(_BATCH_GROWTH * size, _LAST_BATCH)
        return variant._replace(scale=(low, high)), start

    def fitting_rows(self, variant: Variant, rows: slice) -> Any:
        """Whether each row by itself fits the variant, at some scale in its range."""
        values, rates = self._unscaled(variant, rows), self.rates[rows]
        nearest = np.clip(rates, variant.scale[0] * values, variant.scale[1] * values)
        return np.abs(nearest - rates) <= self.tolerances[rows]

    def shifts(self, variant: Variant, row: int) -> list[Span]:
        """The shifts that would put the variant on this row. A span may be empty: (n + 1, n)."""
        least = (self.rates[row] - self.tolerances[row]) / variant.scale[1]
        most = (self.rates[row] + self.tolerances[row]) / variant.scale[0]
        turns, values = self._turning_points
        crossing = np.flatnonzero(
            (np.minimum(values[:-1], values[1:]) <= most)
            & (np.maximum(values[:-1], values[1:]) >= least)
        )
        here = variant.position(self.update(row))
        distance = np.maximum(turns[crossing] - here, here - turns[crossing + 1])
        ticks, spans = variant.fast * self.update(row), []
        for slope in crossing[np.argsort(distance, kind="stable")[:_SLOPES_TO_SEARCH]]:
            along = range(
                int(turns[slope]) * variant.slow, int(turns[slope + 1]) * variant.slow + 1
            )
            sign = 1 if values[slope + 1] >= values[slope] else -1
            first, last = self._between(variant, along, sign, least, most)
            # Every position before 0 gives the first rate.
            spans.append((first - ticks if first or last < 0 else -LAST_POSITION, last - ticks))
        return spans

    def _between(
        self, variant: Variant, ticks: range, sign: int, least: float, most: float
    ) -> Span:
        """The ticks of a slope with rates from `least` to `most`. `sign` is 1 if it rises."""
        schedule, divisor = self._slowed_schedule(variant)

        def height(tick: int) -> float:
            return sign * schedule(tick // divisor)

        low, high = sorted((sign * least, sign * most))
        first, stop = bisect_left(ticks, low, key=height), bisect_right(ticks, high, key=height)
        return ticks.start + first, ticks.start + stop - 1

    def _unscaled(self, variant: Variant, rows: Any) -> Floats:
        updates = self.updates[rows]
        if variant.held:
            return np.ones(len(updates))
        schedule, divisor = self._slowed_schedule(variant)
        ticks = np.clip(variant.fast * updates + variant.shift, 0, LAST_POSITION)
        return schedule.values(ticks // divisor)

    def _slowed_schedule(self, variant: Variant) -> tuple[Schedule, int]:
        """The schedule to read, and how many of the variant's ticks make one of its positions."""
        # A schedule too long to slow down hardly changes between two of its positions.
        if variant.stairs or (self.schedule.total or 0) * variant.slow > LAST_POSITION:
            return self.schedule, variant.slow
        if variant.slow not in self._slowed:
            self._slowed[variant.slow] = nodes.Clock(self.schedule, scale=Fraction(1, variant.slow))
        return self._slowed[variant.slow], 1

    @cached_property
    def _turning_points(self) -> tuple[Any, Floats]:
        """Positions between which the schedule only rises or only falls, and its values there."""
        length = int(self.updates.max()) + 1
        reach = self.schedule.total or _GRID_LENGTHS * length
        far = min(max(reach, _CORNER_LENGTHS * length), LAST_STEP)
        corners = np.array(edges(self.schedule, far, repeats=_CYCLES))
        even = np.linspace(0, min(reach, far), _GRID).astype(np.int64)
        grid = np.unique(np.concatenate([corners, np.maximum(corners - 1, 0), even, [far]]))
        values = self.schedule.values(grid)
        signs = np.sign(np.diff(values))
        moving = np.flatnonzero(signs)
        bends = moving[1:][np.diff(signs[moving]) != 0]
        kept = np.concatenate([[0], bends, [len(grid) - 1]])
        return grid[kept], values[kept]


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits in a range."""
    near = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(_FLOAT_DIGITS))
    return next((x for x in near if low <= x <= high and math.isfinite(x)), low)
