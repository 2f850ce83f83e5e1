"""Finding parameters that put a family's curve within the tolerance of every row.

This is a minimax problem: the worst row decides, and with rounded rates a least-squares fit often
leaves a few rows outside. So Levenberg-Marquardt first gets close, and Lawson's algorithm then
reweights the rows until the worst one fits, or until it is clear that it cannot.

Rounding calls the solver many times, and a log may have millions of rows. So it fits a small
sample, checks the result on all rows, and adds the worst of those to the sample if any miss.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from lrsched.analysis.fitting.families import LENGTHS, RATES, Family, Parameters
from lrsched.analysis.logs.log import Floats

_SAMPLE = 160


class Points(NamedTuple):
    """A log's rows, sorted by their position `k`."""

    k: Floats
    rates: Floats
    tolerances: Floats

    def take(self, rows: object) -> "Points":
        return Points(*(column[np.asarray(rows)] for column in self))

    def counted_from(self, first_step: int) -> "Points":
        return self._replace(k=np.maximum(self.k - first_step, 0))

    def misses(self, family: Family, values: Parameters) -> Floats:
        """Each row's distance from the curve, in tolerances."""
        return np.asarray(np.abs(family.curve(self.k, values) - self.rates) / self.tolerances)


class Solver:
    """Fits one family to one log. Its sample of rows grows from call to call."""

    def __init__(self, family: Family, points: Points) -> None:
        self.family, self.points = family, points
        top = np.flatnonzero(points.rates == points.rates.max())
        last = len(points.k) - 1
        # The warm-up and the decay get rows of their own, as either may be a small part of the log.
        parts = [(0, top[0], _SAMPLE // 8), (top[-1], last, _SAMPLE // 2), (0, last, _SAMPLE // 2)]
        self._rows = np.unique(np.concatenate([np.linspace(*part) for part in parts]).astype(int))
        self._sample = points.take(self._rows)

    def closest(self, held: Parameters) -> tuple[float, Parameters]:
        """The least-squares curve from several first guesses, and its largest gap."""
        sample, best = self._sample, (np.inf, Parameters())
        free = [key for key in self.family.keys if key not in held]
        even = np.full(len(sample.k), sample.rates.max())
        for guess in _guesses(self.family, self.points):
            values = self._least_squares(guess | held, free, even, 40)
            gap = float(np.abs(self.family.curve(sample.k, values) - sample.rates).max())
            best = min(best, (gap, values), key=lambda found: found[0])
            if gap < sample.tolerances.max():
                break
        return best

    def solve(self, values: Parameters, held: Collection[str]) -> Parameters | None:
        """Values near these that fit every row, or None. Those in `held` do not move."""
        free = [key for key in self.family.keys if key not in held]
        for _ in range(12):
            found = self._fit_sample(values, free)
            if found is None:
                # A root-shaped decay has an infinite slope at one end, where gradient steps stall.
                # That end is at a whole update, so round the lengths and fit only the rest.
                near = self._least_squares(values, free, self._sample.tolerances, 5)
                near |= {key: round(near[key]) for key in LENGTHS if key in free}
                is_root = self.family.shape == "1-sqrt" or near.get("power", 1) < 1
                rest = [key for key in free if key not in LENGTHS]
                if not is_root or (found := self._fit_sample(near, rest)) is None:
                    return None
            values, misses = found, self.points.misses(self.family, found)
            if misses.max() <= 1:
                return values
            parts = np.array_split(np.arange(len(misses)), min(len(misses), 32))
            worst = [part[misses[part].argmax()] for part in parts]
            self._rows = np.union1d(self._rows, worst)
            self._sample = self.points.take(self._rows)
        return None

    def refit(self, values: Parameters, free: list[str]) -> Parameters:
        """The least-squares values of `free`, however well the given ones fit already."""
        return self._least_squares(values, free, self._sample.tolerances, 10)

    def _fit_sample(self, values: Parameters, free: list[str]) -> Parameters | None:
        """Values that put every sampled row within its tolerance, or None."""
        sample = self._sample
        if sample.misses(self.family, values).max() <= 1:
            return values
        if not free:
            return None
        values = self._least_squares(values, free, sample.tolerances, 60)
        # Lawson's algorithm: multiplying each row's weight by its error, round after round, moves
        # the least-squares fit towards the one with the smallest worst error.
        weights = np.ones(len(sample.k))
        for _ in range(60):
            misses = sample.misses(self.family, values)
            if misses.max() <= 1:
                return values
            # The least weighted mean is a lower bound on the worst squared miss. NaN stops too.
            if not np.average(misses**2, weights=weights) <= 1:
                return None
            weights = weights * misses + 1e-12
            weights /= weights.max()
            values = self._least_squares(values, free, sample.tolerances / np.sqrt(weights), 2)
        return None

    def _least_squares(
        self, values: Parameters, free: list[str], scales: Floats, rounds: int
    ) -> Parameters:
        """Levenberg-Marquardt on the `free` values, with each row's error divided by its scale.

        One SVD of the Jacobian gives the step for every damping. So each round tries them all in
        one NumPy call and keeps the best, instead of adapting a single damping.
        """
        if not free:
            return values
        k, rates = self._sample.k, self._sample.rates

        def residuals(trials: Floats) -> Floats:
            columns = {key: trials[:, i, None] for i, key in enumerate(free)}
            return np.asarray((self.family.curve(k, values | columns) - rates) / scales)

        least = np.array([0.02 if key == "power" else 0.0 for key in free])
        most = np.array([50.0 if key == "power" else 2.0**50 for key in free])
        units = np.array([rates.max() if key in RATES else 1.0 for key in free])
        dampings = np.array([1e-22, 1e-14, 1e-9, 1e-6, 1e-4, 1e-2, 1.0, 30.0])[:, None]
        x = np.clip([values[key] for key in free], least, most)
        for _ in range(rounds):
            # `slopes` is the Jacobian by forward differences, per nudge of each value.
            nudges = 1e-7 * np.maximum(x, units)
            around = residuals(np.vstack([x, x + np.diag(nudges)]))
            here, slopes = around[0], (around[1:] - around[0]).T
            # A value that the gradient pushes below its lower bound is left out of this step.
            slopes[:, (x <= least) & (here @ slopes > 0)] = 0
            # Marquardt's scaling: with unit columns, one damping suits both rates and lengths.
            norms = np.maximum(np.linalg.norm(slopes, axis=0), 1e-100)
            left, singular, right = np.linalg.svd(slopes / norms, full_matrices=False)
            to_values = right * np.where(norms > 1e-100, nudges / norms, 0)
            moves = (singular / (singular**2 + dampings) * (here @ left)) @ to_values
            trials = np.clip(x - np.vstack([moves, moves[0] / 3, moves[0] / 10]), least, most)
            # A second-order correction. Where values trade off along a curve, as an inverse root's
            # peak and warm-up do, a long straight step leaves that curve and would be rejected. So
            # each trial also gets a second, damped step with the same Jacobian.
            returns = (singular / (singular**2 + 1e-4) * (residuals(trials) @ left)) @ to_values
            trials = np.vstack([trials, np.clip(trials - np.nan_to_num(returns), least, most)])
            costs = (residuals(trials) ** 2).sum(axis=1)
            if costs.min() < here @ here:
                x = trials[costs.argmin()]
            if not costs.min() < 0.999 * (here @ here):
                break
        return values | dict(zip(free, x.tolist(), strict=True))


def _guesses(family: Family, points: Points) -> Iterator[Parameters]:
    """Starting values read off the log. The fit is local, so it gets several."""
    k, rates, tolerances = points
    top = np.flatnonzero(rates >= rates.max() - 2 * tolerances.max())
    floor = np.flatnonzero(rates > rates[-1] + tolerances[-1])
    levels_at = k[min(floor[-1] + 1, len(k) - 1)] if len(floor) else k[-1]
    # The warm-up ends just before the highest row or just after it.
    before = k[top[0] - 1] if top[0] else 0.0
    after = k[min(top[0] + 1, len(k) - 1)]
    highest = k[top[0]]
    starts = [((before + highest) / 2, 1, 1.5), ((highest + after) / 2, 1, 0.6), (highest, 2.5, 1)]
    for warmup, reach, power in starts:
        total = reach * levels_at + 0.01
        is_floored = reach == 1 and (family.recipe != "inverse_sqrt" or levels_at < k[-1])
        guess = {
            "peak": rates.max(),
            "start": 0.0,
            "end": rates[-1] if is_floored else 0.0,
            "warmup": warmup,
            "total": total,
            "decay": max(total - k[top[-1]] - 0.25, 1.0),
            "timescale": max(warmup, k[-1] / 50),
            "power": power,
        }
        yield {key: float(guess[key]) for key in family.keys}
