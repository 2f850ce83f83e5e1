"""The round recipes that fit a log."""

from typing import NamedTuple

from lrsched.analysis.fitting.families import CONSTANT, FAMILIES, Family, Parameters
from lrsched.analysis.fitting.rounding import complexity, rounded
from lrsched.analysis.fitting.solver import Points, Solver
from lrsched.analysis.logs.log import Floats


class Candidate(NamedTuple):
    """`lags` says how many updates were skipped before each of the solver's points, if any."""

    solver: Solver
    values: Parameters
    first_step: int
    lags: Floats | None = None

    @property
    def lag(self) -> float:
        return 0.0 if self.lags is None else float(self.lags[-1])

    @property
    def family(self) -> Family:
        return self.solver.family

    @property
    def steps(self) -> Floats:
        return self.solver.points.k + self.first_step + (0 if self.lags is None else self.lags)

    def __str__(self) -> str:
        values = ", ".join(f"{key}={value:.8g}" for key, value in self.values.items() if value)
        return f"{self.family.name} ({values})"


class Attempt(NamedTuple):
    """A family's largest gap, and whether it fits if its lengths need not be whole."""

    gap: float
    family: Family
    fits: bool = False


def search(
    points: Points, first_steps: tuple[int, ...], total: int | None
) -> tuple[list[Candidate], list[Attempt]]:
    """The recipes that fit, the simplest first, and how close each family came."""
    found: list[Candidate] = []
    gaps = []
    for family in FAMILIES:
        if any(other.family == CONSTANT or other.family.name == family.simpler for other in found):
            continue
        held = family.held(total)
        for first in first_steps:
            solver = Solver(family, points.counted_from(first))
            gap, values = solver.closest(held)
            if is_another_curve(family, values):
                break
            gaps.append(Attempt(gap, family))
            # Another numbering moves the curve by one update, which cannot close a wide gap.
            steepest = points.rates.max() / max(min(values["warmup"], points.k[-1] / 20), 1)
            if gap > 4 * (points.tolerances.max() + steepest):
                break
            if fitted := solver.solve(values, held):
                gaps[-1] = Attempt(gap, family, fits=True)
                simple = rounded(solver, fitted, held)
                if simple and not is_another_curve(family, simple):
                    found.append(Candidate(solver, simple, first))
    found.sort(key=lambda fit: (complexity(fit.values), bool(fit.values.get("end"))))
    return found, gaps


def is_another_curve(family: Family, values: Parameters) -> bool:
    """Whether the values make the family into another curve, which should not bear its name.

    A decay that rises is part of a cycle, a level warm-up is WSD's plateau, and a warm-up that
    falls to a constant is a decay.
    """
    peak, start = values["peak"], values["start"]
    if family == CONSTANT:
        return start > peak
    return values["end"] > peak or (start == peak and values["warmup"] > 0)
