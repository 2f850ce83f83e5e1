"""Why two optimizers part, where one of them cannot be read.

A gap in the weights mixes the effects of the rate, the decay and the rule. Two experiments choose
weights and gradients that isolate the first two.

1. With the weights held at 0, decay does nothing. If the two steps are then parallel at every
   update, the rules are the same, and the ratio of their lengths gives away Optax's rate.
2. With the gradients at 0, only decay moves a weight.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from lrsched.ir.nodes import Table
from lrsched.port.differences import Mismatch, in_order, of_decays, of_rates
from lrsched.port.trial import Weights

# From the value of every weight and a factor on the gradients, to the weights after each update.
_Experiment: TypeAlias = Callable[[float, float], Iterable[Weights]]
# A share of a step's length. float64 rounding stays far below it, and a misplaced eps above it.
_EXACT = 1e-10


def probed(experiment: _Experiment, names: Sequence[str]) -> list[Mismatch]:
    """The first difference of each kind that the experiments show."""
    found: dict[str, Mismatch] = {}
    runs = [_measured(experiment, *given) for given in ((0, 1), (0, 3), (1, 0), (2, 0))]
    for name, *each in zip(names, *runs, strict=True):
        for one in _of_a_weight(*each):
            first = found.get(one.cause, one)
            found[one.cause] = replace(first, weights=(*first.weights, name))
    return in_order(found.values(), len(names))


def _measured(experiment: _Experiment, start: float, size: float) -> Any:
    """For each weight, four rows with an entry for each update, as `_compared` gives them."""
    rows = [
        [_compared(a - start, b - start, rate) for a, b, rate in zip(*now, strict=True)]
        for now in experiment(start, size)
    ]
    return np.array(rows).transpose(1, 2, 0)


def _compared(ours: Any, theirs: Any, rate: float) -> list[Any]:
    """torch's rate, Optax's step over torch's or NaN if they are not parallel, and their means."""
    a, b = np.ravel(ours), np.ravel(theirs)
    with np.errstate(all="ignore"):
        ratio = a @ b / (a @ a)
        # Any two numbers are parallel, so a single one shows nothing.
        is_parallel = len(a) > 1 and np.linalg.norm(b - ratio * a) <= _EXACT * np.linalg.norm(b)
        return [rate, ratio if is_parallel else np.nan, a.mean(), b.mean()]


def _of_a_weight(dense: Any, larger: Any, decayed: Any, doubled: Any) -> Iterator[Mismatch]:
    rates, ratios = dense[:2]
    moving = rates > 0
    # Clipping also changes only a step's length, but unlike a rate it depends on the gradient.
    steady = np.isclose(ratios, larger[1], rtol=_EXACT, atol=0) & (ratios >= 0)
    if moving.sum() > 1 and steady[moving].all():
        implied = np.where(moving, rates * ratios, 0)
        yield from of_rates(Table(tuple(rates)), Table(tuple(implied)), len(rates))
    # A decay that is added to the gradient depends on the rule, and does not double with a weight.
    if moving.any() and np.allclose(doubled[2:], 2 * decayed[2:], 1e-6, 1e-14):
        k = rates.argmax()
        # A rate that differs would otherwise be blamed a second time.
        theirs = rates[k] * (ratios[k] if steady[k] and ratios[k] else 1)
        amounts = -decayed[2, k] / rates[k], -decayed[3, k] / theirs
        if not np.isclose(*amounts, rtol=1e-4, atol=1e-14 / rates[k]):
            yield of_decays(*(float(f"{one + 0:.6g}") for one in amounts))
