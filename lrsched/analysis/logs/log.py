"""`Log`: the rows of a log in the order of the run, and how exact they are."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lrsched.analysis.logs.precision import infer_precision
from lrsched.errors import LogWarning, ScheduleError, shown, warn
from lrsched.numeric.limits import LARGEST_VALUE

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]

# Leaves room in int64 for a schedule that runs many times too fast.
LAST_STEP = 2**44


class Log:
    """A run's logged rates, with their steps and how exact they are.

    `read_log` makes one from a file. Make one yourself for rates that you hold in memory.

    Args:
        steps: Each row's step, a whole number that counts updates from 0 or from 1. Steps may
            repeat after a restart, but the rows must be those of one run and one parameter group.
        rates: Each row's rate. Pass them as logged, because their rounding sets the tolerances.
            Rows with NaN are left out with a warning.
        column: The name of the rate, for messages.
        step_column: The name of the step, for messages. With "epoch", `recover` notes that its
            lengths are epochs.
        printed: Each rate's text, if it had any. "0.00100" shows a rounding that 0.001 does not.

    Attributes:
        steps: The steps as a NumPy array, in the order of the run. Rows that were given newest
            first, or sorted by something else, are put back in that order.
        rates: The rates as a NumPy array, in the same order.
        tolerances: How far each rate may be from the one that was applied.
        precision: The log's precision in words, such as "float32".
        source: The file or folder that `read_log` read, or None.
        total: The run's `max_steps`, if `read_log` found a trainer_state.json with it, or None.
        unfinished: The step and the rate of a file's last line, if it was left out because its
            numbers may have been cut short, or None.

    Example:
        >>> Log([10, 20, 30], [1.25e-4, 2.49e-4, 3.74e-4]).precision
        '3 significant digits'
    """

    def __init__(
        self,
        steps: ArrayLike,
        rates: ArrayLike,
        *,
        column: str = "rate",
        step_column: str = "step",
        printed: Sequence[str] = (),
    ) -> None:
        self.column, self.step_column = column, step_column
        self.source: Path | None = None
        self.total: int | None = None
        self.unfinished: tuple[float, float] | None = None
        at, values = _checked(steps, rates)
        known = ~np.isnan(values)
        if not known.any():
            raise ScheduleError(f"{shown(column)} holds no rates; give a log with at least one")
        if not known.all():
            warn(
                LogWarning,
                f"{shown(column)} is NaN in {np.count_nonzero(~known):,} rows, first at step "
                f"{at[~known][0]}. They are left out as missing values, which is how pandas writes "
                "those. If the run itself applied a rate of NaN, no finding will show it",
            )
        tolerances, self.precision = infer_precision(at, np.where(known, values, 0), printed)
        order = np.flatnonzero(known)[_run_order(at[known], values[known], column)]
        self.steps: Integers = at[order]
        self.rates: Floats = values[order]
        self.tolerances: Floats = tolerances[order]

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        return (
            f"<Log of {self.column!r}: {len(self):,} rows, steps {self.steps.min()} to "
            f"{self.steps.max()}, {self.precision}>"
        )


def numberings(log: Log, first_step: int | None) -> tuple[int, ...]:
    """The numbers that the log may give to the first update."""
    if first_step is None:
        return (0, 1) if log.steps.min() else (0,)
    if isinstance(first_step, bool) or first_step not in (0, 1):
        raise ScheduleError(f"first_step={shown(first_step)} is not a numbering; use 0 or 1")
    return (int(first_step),)


def _checked(steps: ArrayLike, rates: ArrayLike) -> tuple[Integers, Floats]:
    try:
        at, values = np.asarray(steps, dtype=np.float64), np.asarray(rates, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ScheduleError(
            f"steps={shown(steps)} and rates={shown(rates)} are not all numbers; give two lists"
        ) from None
    if at.ndim != 1 or at.shape != values.shape:
        raise ScheduleError(
            f"steps and rates have the shapes {at.shape} and {values.shape}; give one rate per step"
        )
    odd = ~((at >= 0) & (at <= LAST_STEP) & (at == np.floor(at)))
    if odd.any():
        raise ScheduleError(
            f"step {at[odd][0]:.15g} is not a whole number from 0 to 2**44; "
            "use the column that counts updates"
        )
    huge = np.abs(values) > LARGEST_VALUE
    if huge.any():
        raise ScheduleError(
            f"step {at[huge][0]:.0f} has the rate {values[huge][0]:g}, which is over the limit of "
            f"{LARGEST_VALUE:g}; use the column of learning rates, or remove that row"
        )
    return at.astype(np.int64), values


def _run_order(steps: Integers, rates: Floats, column: str) -> Integers:
    """The rows in the order of the run, which goes back only at a restart."""
    order = np.arange(len(steps))
    moves = np.diff(steps)
    back, forth = np.count_nonzero(moves < 0), np.count_nonzero(moves > 0)
    if back > forth:  # Newest first.
        order, back = order[::-1], forth
    if back > len(steps) / 4:  # Sorted by something else.
        order = order[np.argsort(steps[order], kind="stable")]
    repeated = np.diff(steps[order]) == 0
    clashes = np.flatnonzero(repeated & (np.diff(rates[order]) != 0))
    if len(clashes) > max(0.9 * np.count_nonzero(~repeated), 2):
        first, second = order[clashes[0] : clashes[0] + 2]
        raise ScheduleError(
            f"{shown(column)} has several rates at each step, such as {rates[first]:g} and "
            f"{rates[second]:g} at step {steps[first]}; keep the rows of one run and one group, "
            "with a step that counts updates"
        )
    if len(clashes):
        # Sorting by step has interleaved two attempts. Put the earlier one first.
        earlier = np.append(repeated, False)
        cut = np.flatnonzero(earlier)[-1]
        ahead = earlier | (np.arange(len(order)) < clashes[0])
        ahead[cut + 1 :] = False
        order = np.concatenate([order[ahead], order[~ahead]])
    return order
