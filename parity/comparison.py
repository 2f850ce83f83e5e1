"""`compare`: whether a torch optimizer and an Optax one, written by anyone, move weights alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lrsched import scalars, units
from lrsched.errors import require


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printing it gives the same in sentences.

    Attributes:
        updates: How many updates were applied.
        first: The first update, from 0, after which the weights differ. None if there is none.
        largest: The largest gap between two weights after any update.
        cause: One of "scaled", "shifted" and "shaped" for the rate, "weight decay", "first update",
            "schedule" for rules that agree only at a constant rate, and "rounding". None if the
            weights are the same, or no cause was found.
        explanation: The cause as a sentence, with its figures.
    """

    updates: int
    first: int | None
    largest: float
    cause: str | None = None
    explanation: str = ""

    @property
    def same(self) -> bool:
        return self.first is None

    def __str__(self) -> str:
        verdict = "The same" if self.same else f"Differs from update {self.first}"
        gap = f"in {self.updates:,} updates, the largest gap is {self.largest:.1e}."
        return f"{verdict}: {gap} {self.explanation}".strip()


def compare(
    make_torch: Callable[[Any], Any],
    tx: Any,
    updates: int = 200,
    *,
    weights: Any = None,
    max_norm: float | None = None,
    tolerance: float = 1e-12,
) -> Comparison:
    """Feed a torch optimizer and an Optax one the same gradients, in float64 on the CPU.

    Args:
        make_torch: Takes the weights as torch parameters, and returns an optimizer, or a sequence
            of optimizers and schedulers. It is called several times.
        tx: Any Optax transformation, with its own schedule.
        updates: How many to apply. Make it the run's length to see all of a schedule.
        weights: The weights to start from, as a pytree of arrays. Both sides get this structure.
            The default is a list of two matrices and a vector; give your own where groups or masks
            go by name, or a rule depends on size.
        max_norm: What the torch loop passes to `clip_grad_norm_`. `tx` must do its own clipping.
        tolerance: The gap up to which weights are equal, as a share of the largest, or of 1.

    >>> import optax, torch
    >>> found = compare(lambda params: torch.optim.AdamW(params, lr=1e-3), optax.adamw(1e-3), 20)
    >>> found.same, found.cause
    (False, 'weight decay')
    """
    updates = units.count("updates", updates, least=1)
    tolerance = scalars.between("tolerance", tolerance, 0, 0.5)
    max_norm = None if max_norm is None else scalars.non_negative("max_norm", max_norm)
    require("torch", "torch")
    jax, _ = require("jax", "jax"), require("optax", "jax")

    import numpy as np

    from lrsched.parity.diagnosis import diagnose
    from lrsched.parity.pair import Pair

    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        pair = Pair(make_torch, tx, weights, max_norm)
        first, gaps, moved = None, [], 0.0
        for k, (ours, theirs, _) in enumerate(pair.run(pair.start, pair.gradients(updates))):
            gaps.append(np.max([abs(a - b).max() for a, b in zip(ours, theirs, strict=True)]))
            moved = max(moved, *(abs(a - b).max() for a, b in zip(ours, pair.start, strict=True)))
            size = max(1, *(abs(a).max() for a in ours))
            if first is None and not gaps[-1] <= tolerance * size < np.inf:
                first = k
        largest = float(np.max(gaps))
        cause = () if first is None else diagnose(pair, updates, largest / (moved or 1))
    return Comparison(updates, first, largest, *cause)
