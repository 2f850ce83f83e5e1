"""`compare`: whether a torch optimizer and an Optax one, written by anyone, move weights alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lrsched import scalars, units
from lrsched.errors import require


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printing it gives the same in sentences.

    It names one likely cause, so mend that and compare again. Each cause is what a probe showed:

    - `"scaled"`: The rule is the same, and Optax's rate is a multiple of torch's.
    - `"shifted"`: The rule is the same, and Optax's rate runs up to 16 updates ahead or behind.
    - `"shaped"`: The rule is the same, and Optax's rate follows another curve.
    - `"weight decay"`: With no gradient, the weights shrink by different amounts.
    - `"schedule"`: The rules agree at a constant rate and part under a schedule, because Optax
      applies the rate before the momentum and torch after it.
    - `"first update"`: The very first step differs, even without decay.
    - `"rounding"`: Only the rates differ, by at most 1e-6 of the peak. Optax's own warm-ups compute
      in float32. Pass `tolerance=1e-7` to `compare` to accept that.

    Attributes:
        updates: The number of updates that were applied.
        first: The first update, counted from 0, after which the weights differ. It is None if they
            never do.
        largest: The largest absolute gap between a weight in torch and in Optax, after any update.
        cause: One of the causes above. It is None if the weights are the same, or if no probe
            showed the cause.
        explanation: The cause as a sentence, with its figures. It is empty if the weights are the
            same.
    """

    updates: int
    first: int | None
    largest: float
    cause: str | None = None
    explanation: str = ""

    @property
    def same(self) -> bool:
        """Whether the weights agreed. That holds only for the updates and weights tried."""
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
    """Tell whether a torch optimizer and an Optax one move the weights alike, and if not, why.

    Both get the same random gradients, which do not depend on the weights, so a gap can come only
    from the optimizers and their schedules. They run on the CPU, in float64 whatever JAX's x64 flag
    says.

    Args:
        make_torch: A function that takes the weights as torch parameters, in the structure of
            `weights`. It returns a new optimizer, or a sequence of optimizers and schedulers, each
            of which is stepped once per update. It is called several times.
        tx: Any Optax transformation, with its own schedule.
        updates: The number of updates to apply. Make it the run's length to see all of a schedule.
        weights: The weights to start from, as a pytree of arrays or tensors. Both sides get this
            structure. The default is a list of two small matrices and a vector. Give your own where
            groups or masks go by name, or where a rule depends on size. Muon takes only matrices,
            and a twin's `tx` needs `weights=twin.to_jax()[0]`.
        max_norm: What your torch loop passes to `clip_grad_norm_`, if it clips. This clips only the
            torch side, so `tx` must do its own clipping.
        tolerance: The gap up to which two weights count as equal, as a share of the largest weight,
            or of 1 if that is larger. Pass 1e-7 to accept rates that Optax computed in float32.

    Returns:
        A `Comparison`. It has `same`, the `first` update after which the weights differ, the
        `largest` gap, a likely `cause` and its `explanation`. Its docstring lists the causes.

    Example:
        >>> import optax, torch
        >>> def make_torch(params):
        ...     return torch.optim.AdamW(params, lr=1e-3)
        >>> found = compare(make_torch, optax.adamw(1e-3), updates=20)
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
            # With `not`, a NaN or an infinite weight counts as a difference too.
            if first is None and not gaps[-1] <= tolerance * size < np.inf:
                first = k
        largest = float(np.max(gaps))
        cause = () if first is None else diagnose(pair, updates, largest / (moved or 1))
    return Comparison(updates, first, largest, *cause)
