"""Why two optimizers part, as far as three experiments can show.

Both optimizers are black boxes, and a gap in the weights mixes the effects of the rate, the decay
and the momentum. Each experiment chooses weights and gradients that isolate one of them.

1. With the weights held at 0, decay does nothing. If the two steps are then parallel at every
   update, the rules are the same, and the ratio of their lengths gives away Optax's rate.
2. With the gradients at 0, only decay moves a weight.
3. After one gradient alone, only momentum moves it. That shows whether the rate of the present
   update applies, or the rate from when the gradient came.

Each cause is something that an experiment showed. If none shows, the answer says so.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lrsched.parity.pair import Arrays, Pair

_Floats: TypeAlias = NDArray[np.float64]
_Flags: TypeAlias = NDArray[Any]
_Cause: TypeAlias = tuple[str | None, str]

# A share of a step's length. float64 rounding stays far below it, and a misplaced eps above it.
_EXACT = 1e-10
_FLOAT32 = 1e-6  # A share of the peak rate. Optax's own schedules compute in float32.
_ROUNDING = 1e-15  # What float64 rounding can do to a weight of 1.
_SHIFTS = 16  # The longest shift between the two schedules that is tried, in updates.
_UNKNOWN = "The cause is not known. Check the betas, epsilon, any clipping, and the two formulas."


class _Steps(NamedTuple):
    """One weight's steps in an experiment, with an entry for each update."""

    name: str
    rates: _Floats  # torch's.
    ratios: _Floats  # Optax's step over torch's. NaN if torch's is 0, or the two are not parallel.
    in_torch: _Floats  # The lengths of the steps.
    in_optax: _Floats

    @property
    def idle(self) -> _Flags:
        return np.equal(self.in_torch + self.in_optax, 0)

    def agree(self, within: float) -> _Flags:
        return np.logical_or(self.idle, abs(self.ratios - 1) <= within)

    @property
    def same_rule(self) -> bool:
        """Whether the steps are parallel, and could be compared at all."""
        moving = self.in_torch != 0
        return bool(
            np.count_nonzero(self.rates[moving]) > 1 and np.isfinite(self.ratios[moving]).all()
        )

    @property
    def implied(self) -> _Floats:
        """Optax's rates, if the rule is the same. NaN where torch's step of 0 hides them."""
        return np.where(self.idle, self.rates, self.rates * self.ratios)


def diagnose(pair: Pair, updates: int, share: float) -> _Cause:
    """The first cause that shows, for weights that part by this share of how far they moved."""
    zeros = [np.zeros_like(weight) for weight in pair.start]
    dense = _experiment(pair, zeros, pair.gradients(updates))
    if not np.isfinite([(steps.in_torch, steps.in_optax) for steps in dense]).all():
        return None, "One of the two gives steps that are not finite."
    # Clipping also changes only a step's length, but unlike a rate it depends on the gradient. So
    # the experiment is repeated with larger gradients, and a ratio counts only if it stays.
    larger = ([3 * g for g in grads] for grads in pair.gradients(updates))
    for steps, again, zero in zip(dense, _experiment(pair, zeros, larger), zeros, strict=True):
        if zero.size == 1:  # Any two scalars are parallel, so only equal steps count.
            steps.ratios[~steps.agree(_FLOAT32)] = np.nan
        steps.ratios[~np.isclose(steps.ratios, again.ratios, rtol=_EXACT, atol=0)] = np.nan
    causes = itertools.chain(
        _of_the_rate(dense),
        _of_the_decay(pair, zeros, dense),
        _of_the_momentum(pair, zeros, dense),
        _of_the_first_update(dense),
        # Weights at 0 hide a rule that depends on them, so the gap itself must be small too.
        _of_rounding(dense) if share < 10 * _FLOAT32 else (),
    )
    return next(causes, (None, _UNKNOWN))


def _experiment(pair: Pair, start: Arrays, gradients: Iterable[Arrays]) -> list[_Steps]:
    """Each weight's steps under these gradients, with the weights reset to `start` each update."""
    rows = [
        [_compared(*one) for one in zip(start, *update, strict=True)]
        for update in pair.run(start, gradients, rewind=True)
    ]
    return list(map(_Steps, pair.names, *np.array(rows).transpose(2, 1, 0)))


def _compared(start: _Floats, ours: _Floats, theirs: _Floats, rate: float) -> list[float]:
    """One update's entries for `_Steps`. The ratio is the least-squares fit of the two steps."""
    a, b, length = ours - start, theirs - start, np.linalg.norm
    with np.errstate(all="ignore"):
        ratio = (a * b).sum() / (a * a).sum()
        is_parallel = length(b - ratio * a) <= _EXACT * length(b)
        return [rate, ratio if is_parallel else np.nan, float(length(a)), float(length(b))]


def _of_the_rate(dense: list[_Steps]) -> Iterator[_Cause]:
    """Experiment 1: whether Optax's rate is torch's scaled, shifted or in another shape."""
    off = [s for s in dense if s.same_rule and not _close(s.implied, s.rates).all()]
    for steps in off[:1]:
        rates, implied = steps.rates, steps.implied
        where = "" if len(off) == len(dense) else f" for {steps.name}"
        lead = f"The rule is the same{where}, and Optax's rate"
        wrong = np.flatnonzero(~_close(implied, rates))
        seen, k = np.isfinite(implied), wrong[0]
        factor = implied[rates.argmax()] / rates.max()
        if _close(implied, factor * rates).all():
            yield "scaled", f"{lead} is {factor:.6g} times torch's."
        # A longer shift would leave too little of the run to check it on.
        for n in range(1, min(_SHIFTS, len(rates) // 4) + 1) if len(wrong) > 1 else ():
            for way, sign, a, b, known in (
                ("ahead", "+", implied[:-n], rates[n:], seen[:-n]),
                ("behind", "-", implied[n:], rates[:-n], seen[n:]),
            ):
                if wrong[-1] >= n and k < len(rates) - n and _close(a, b)[known].all():
                    yield "shifted", f"{lead} runs {n} {way}: at k it is torch's at k {sign} {n}."
        found = f"{implied[k]:.6g}" if seen[k] else "not 0"
        values = f"at update {k} it is {found}, and torch's is {rates[k]:.6g}."
        if wrong[-1] == 0:
            yield "first update", f"{lead} differs only at first: {values}"
        yield "shaped", f"{lead} follows another curve: {values}"


def _of_the_decay(pair: Pair, zeros: Arrays, dense: list[_Steps]) -> Iterator[_Cause]:
    """Experiment 2: whether the weights shrink by different amounts without a gradient."""
    ones = [zero + 1 for zero in zeros]  # The user's own weights may be 0, as biases are.
    still = [zeros] * len(dense[0].rates)
    decayed, doubled = (_experiment(pair, [n * one for one in ones], still) for n in (1, 2))
    for steps, twice, plain, one in zip(decayed, doubled, dense, ones, strict=True):
        a, b = steps.in_torch / np.linalg.norm(one), steps.in_optax / np.linalg.norm(one)
        k = np.argmax(abs(a - b) * (steps.rates > 0))
        # If the rules differ too, a decay that is added to the gradient differs for that reason
        # alone. So the decay is then blamed only if the ratio of the two decays is far from that of
        # the ordinary steps, and the decay is absent on one side or doubles when the weight does.
        direct = np.allclose(
            (twice.in_torch, twice.in_optax), (2 * steps.in_torch, 2 * steps.in_optax), 1e-3, 1e-12
        )
        less, more = sorted([a[k] * plain.in_optax[k], b[k] * plain.in_torch[k]])
        stands_out = plain.same_rule or (more > 2 * less and (direct or not less))
        if stands_out and steps.rates[k] and abs(a - b)[k] > _FLOAT32 * a.max() + _ROUNDING:
            yield (
                "weight decay",
                f"The weight decay differs: with no gradient, torch shrinks {steps.name} by "
                f"{a[k] / steps.rates[k]:.4g} times the rate, and Optax by "
                f"{b[k] / steps.rates[k]:.4g} times it. Check the amount, the mask, and whether it "
                "is decoupled.",
            )


def _of_the_momentum(pair: Pair, zeros: Arrays, dense: list[_Steps]) -> Iterator[_Cause]:
    """Experiment 3, with its one gradient placed just before the rate's largest change."""
    which = next((i for i, steps in enumerate(dense) if not steps.agree(_FLOAT32).all()), 0)
    rates = dense[which].rates
    changes = np.where(rates[:-1] * rates[1:] > 0, abs(np.diff(rates)), 0)
    if not changes.any():
        return
    k = int(changes.argmax())
    steps = _experiment(pair, zeros, [*[zeros] * k, *pair.gradients(1), zeros])[which]
    implied = steps.implied[k:]
    if _close(implied, rates[[k, k]]).all() and not _close(implied, rates[k : k + 2]).all():
        yield (
            "schedule",
            "The rules agree at a constant rate and part under a schedule: Optax applies the rate "
            "before the momentum, and torch after it.",
        )


def _of_the_first_update(dense: list[_Steps]) -> Iterator[_Cause]:
    for steps in dense:
        a, b = steps.in_torch[0], steps.in_optax[0]
        if not np.isclose(a, b, rtol=_FLOAT32, atol=0):
            yield (
                "first update",
                f"The first update already differs, with no decay: its length for {steps.name} is "
                f"{a:.6g} in torch and {b:.6g} in Optax. Check the rate, the accumulators' start "
                "and decay, the bias correction, epsilon, and any scaling by shape.",
            )


def _of_rounding(dense: list[_Steps]) -> Iterator[_Cause]:
    if any(steps.same_rule and not steps.agree(_EXACT).all() for steps in dense):
        yield (
            "rounding",
            "The rule is the same, and the rates differ by no more than float32 arithmetic gives, "
            "as in Optax's own schedules.",
        )


def _close(a: _Floats, b: _Floats) -> _Flags:
    return np.isclose(a, b, rtol=0, atol=_FLOAT32 * abs(b).max())
