"""`compare`: whether a torch optimizer and an Optax one, written by anyone, move weights alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lrsched import units
from lrsched.errors import require
from lrsched.numeric import scalars
from lrsched.port.differences import Mismatch


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printing it gives the same in sentences.

    Attributes:
        updates: The number of updates that were applied.
        first: The first update, counted from 0, after which the weights differ. It is None if they
            never do.
        largest: The largest absolute gap between a weight in torch and in Optax, after any update.
        differences: A `Mismatch` for each way in which the two differ, with both values.
        unread: Why one of the two could not be read, or None if both were. `differences` then has
            only what running them showed of the rate and the weight decay.
    """

    updates: int
    first: int | None
    largest: float
    differences: tuple[Mismatch, ...] = ()
    unread: str | None = None

    @property
    def same(self) -> bool:
        """Whether the two agree. That holds only for the updates and weights that were tried."""
        return self.first is None and not self.differences

    @property
    def cause(self) -> str | None:
        """The cause of the first of the `differences`, or None if there is none."""
        return self.differences[0].cause if self.differences else None

    @property
    def explanation(self) -> str:
        """The differences as sentences, one to a line. It is empty if the two are the same."""
        lines = [str(one) for one in self.differences]
        if not (self.same or lines):
            lines.append("The cause is not known.")
        if not self.same and self.unread:
            lines.append(f"The two were only run, and not read, because {self.unread}.")
        return "\n".join(lines)

    def __str__(self) -> str:
        verdict = "Differs" if self.first is None else f"Differs from update {self.first}"
        gap = f"in {self.updates:,} updates, the largest gap is {self.largest:.1e}."
        return f"{'The same' if self.same else verdict}: {gap}\n{self.explanation}".strip()


def compare(
    make_torch: Callable[[Any], Any],
    tx: Any,
    updates: int = 200,
    *,
    weights: Any = None,
    max_norm: float | None = None,
    tolerance: float = 1e-12,
    to_tree: Callable[[Any], Any] | None = None,
    from_tree: Callable[[Any], Any] | None = None,
) -> Comparison:
    """Tell whether a torch optimizer and an Optax one do the same, and list how they differ.

    Both are read, as a `Twin` reads them. Both are then run on the same random gradients, on the
    CPU and in float64 whatever JAX's x64 flag says. If one cannot be read, the run alone decides.
    What Optax rounds to float32 is no difference, and nor is the 1e-6 that torch adds to a norm.

    Args:
        make_torch: A function that takes the weights as torch parameters, in the structure of
            `weights`. It returns a new optimizer, or a sequence of optimizers and schedulers, each
            of which is stepped once per update. It is called several times.
        tx: Any Optax transformation, with its own schedule. `MultiSteps` around it is left out.
        updates: The number of updates to apply. Make it the run's length to see all of a schedule.
        weights: The weights to start from, as a pytree of arrays or tensors. Both sides get this
            structure. The default is a list of two small matrices and a vector. Give your own where
            groups or masks go by name, or where a rule depends on size. Muon takes only matrices.
            With `to_tree`, or for a twin's `tx`, pass `dict(model.named_parameters())`.
        max_norm: What your torch loop passes to `clip_grad_norm_`, if it clips. This clips only the
            torch side, so `tx` must do its own clipping.
        tolerance: The gap up to which two weights count as equal, as a share of the largest weight,
            or of 1 if that is larger. It hides no difference that was read.
        to_tree: Your function from torch's `{name: array}` to the pytree that `tx` gets, as for a
            `Twin`. Without it, both sides get the weights in one layout.
        from_tree: Its inverse. Give both or neither.

    Returns:
        A `Comparison`. It has `same`, the `differences`, the `first` update after which the weights
        differ, and the `largest` gap.

    Example:
        >>> import optax, torch
        >>> def make_torch(params):
        ...     return torch.optim.AdamW(params, lr=1e-3)
        >>> found = compare(make_torch, optax.adamw(1e-3, b2=0.95), updates=20)
        >>> [(one.cause, one.in_torch, one.in_optax) for one in found.differences]
        [('weight decay', 0.01, 0.0001), ('b2', 0.999, 0.95)]
    """
    updates = units.count("updates", updates, least=1)
    tolerance = scalars.between("tolerance", tolerance, 0, 0.5)
    max_norm = None if max_norm is None else scalars.non_negative("max_norm", max_norm)
    require("torch", "torch")
    require("optax", "jax")

    from lrsched.parity.pair import Pair
    from lrsched.port.trial import in_float64

    with in_float64():
        pair = Pair(make_torch, tx, updates, weights, max_norm, to_tree, from_tree)
        return Comparison(updates, *pair.compared(tolerance))
