"""A torch optimizer and an Optax one, run side by side on gradients that we choose.

The gradients do not depend on the weights. In a real network a tiny gap changes the next gradient
and grows, whereas here a gap can come only from the optimizers.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
import torch
from numpy.typing import NDArray

from lrsched.backends.optax.counters import seek, with_steering
from lrsched.backends.optax.opt_state import Part, replaced
from lrsched.builders.parts import constant
from lrsched.errors import ScheduleError, ScheduleWarning, shown
from lrsched.ir.compare import first_difference
from lrsched.port.layout import Layout, for_few_calls, on_the_cpu
from lrsched.port.leaves import Leaves
from lrsched.port.optax_reader import Reader, each_update
from lrsched.port.optimizer import built
from lrsched.port.translation import groups_for
from lrsched.steering import Steering

Arrays: TypeAlias = list[NDArray[np.float64]]

# Two optimizers that read alike may part by this share of how far they move: torch clips by the
# norm plus 1e-6, and Optax computes some factors in float32.
ROUNDING = 1e-4
_UPDATES = 8  # RAdam changes its rule after five.
# Gradients vary in size between updates, so that clipping and a running maximum show.
_SIZES = (-2.0, 1.0)  # As powers of 10.
# Epsilon shows only while all gradients have been tiny. The last is large enough for any usual
# clipping, and earlier it would swamp the averages.
_FIRST_SIZE, _LAST_SIZE = 1e-7, 1e3


class Weights(NamedTuple):
    """The weights after one update, and the rate that torch had for each."""

    in_torch: Arrays
    in_optax: Arrays
    rates: list[float]


@contextmanager
def in_float64() -> Iterator[None]:
    with jax.enable_x64(True), on_the_cpu():
        yield


class Trial:
    """Use it inside `in_float64`."""

    def __init__(self, layout: Layout, tx: Any, max_norm: float | None = None) -> None:
        self._layout, self._tx, self._max_norm = layout, each_update(tx), max_norm
        self._init = for_few_calls(lambda named: self._tx.init(layout.tree(named)))
        # XLA would otherwise leave out some roundings of a 16-bit momentum.
        self._step = for_few_calls(self._update, xla_allow_excess_precision=False)

    def _update(self, grads: Arrays, state: Any, weights: Any) -> Any:
        params = self._layout.tree(weights)
        tree = jax.tree.unflatten(jax.tree.structure(params), grads)
        updates, state = self._tx.update(tree, state, params)
        moved = self._layout.named(optax.apply_updates(params, updates))
        return self._layout.gradients(weights, tree), state, moved

    def gradients(self, updates: int) -> Iterator[Arrays]:
        """Random gradients of the JAX model's leaves. Each call gives the same ones."""
        random, leaves = np.random.default_rng(1), jax.tree.leaves(self._layout.abstract)
        for k in range(updates):
            size = _LAST_SIZE if k == updates - 1 else 10 ** random.uniform(*_SIZES)
            size = _FIRST_SIZE if k < min(2, updates // 4) else size
            yield [np.asarray(size * random.standard_normal(leaf.shape)) for leaf in leaves]

    def run(
        self,
        weights: Mapping[str, torch.Tensor],
        steppers: Sequence[Any],
        gradients: Iterable[Arrays],
        rewind: bool = False,
    ) -> Iterator[Weights]:
        """Step torch's new optimizers and schedulers beside a new `opt_state`.

        With `rewind`, each update begins at the same weights, while the optimizers' states go on.
        """
        named = {name: in_numpy(weight) for name, weight in weights.items()}
        state = self._init(named)
        state = replaced(state, _wider_count)
        for tree in gradients:
            grads, state, moved = self._step(tree, state, named)
            groups = [group for one in steppers for group in getattr(one, "param_groups", ())]
            rates = {id(w): float(g.get("lr") or 0) for g in groups for w in g["params"]}
            for name, weight in weights.items():
                is_trained = weight.requires_grad and id(weight) in rates
                weight.grad = torch.tensor(in_numpy(grads[name])) if is_trained else None
            if self._max_norm is not None:
                torch.nn.utils.clip_grad_norm_(weights.values(), self._max_norm)
            for one in steppers:
                one.step()
            yield Weights(
                list(map(in_numpy, weights.values())),
                [in_numpy(moved[name]) for name in weights],
                [rates.get(id(weight), 0.0) for weight in weights.values()],
            )
            for name, weight in weights.items() if rewind else ():
                weight.detach().copy_(torch.tensor(named[name]))
            named = named if rewind else moved


def _wider_count(part: Part) -> dict[str, Any]:
    """Optax's own schedules round to float32 for an int32 count, even with x64 on."""
    field = part.counter.field if part.counter and not part.counter.shared else None
    return {field: part.fields[field].astype("int64")} if field == "count" else {}


def in_numpy(array: Any) -> NDArray[np.float64]:
    if torch.is_tensor(array):
        array = array.detach().to("cpu", torch.float64).numpy()
    return np.array(array, np.float64)


def have_parted(start: Arrays, now: Weights, share: float = ROUNDING) -> bool:
    """Whether the two sides of any weight are apart by this share of how far it has moved."""
    return not all(
        np.abs(a - b).max(initial=0)
        <= share * np.abs(a - first).max(initial=0) + 1e-13 * np.abs(a).max(initial=0)
        < np.inf
        for first, a, b in zip(start, now.in_torch, now.in_optax, strict=True)
    )


def confirm(reader: Reader, params: Any) -> None:
    """Refuse the reader's `tx` unless a torch optimizer that is built from its reading follows it.

    The weights are a small copy of `params`, so that a large model costs no memory.
    """
    random = np.random.default_rng(0)

    def small(leaf: Any) -> Any:
        return random.standard_normal([min(size, 4 + size % 3) for size in leaf.shape])

    with in_float64(), warnings.catch_warnings(action="ignore", category=ScheduleWarning):
        layout = Layout.of_leaves(tree := jax.tree.map(small, params))
        leaves, start = Leaves(layout), jax.tree.leaves(tree)
        if not (groups := groups_for(leaves.chains(reader.call(tree)), leaves.pieces)):
            return
        # At a rate of 0, any rule would pass. Before its offset, Adafactor gives NaN.
        first = max(first_difference(group.options["lr"], constant(0)) or 0 for group in groups)
        age = max(0, *(group.options.get("step_offset", 0) for group in groups))
        tensors = (torch.tensor(one, requires_grad=True) for one in start)
        weights = dict(zip(layout.shapes, tensors, strict=True))
        optimizer, scheduler = built(groups, weights, position=first)
        for weight in weights.values() if age else ():
            optimizer.state[weight]["step"] = age
        trial = Trial(layout, _begun(each_update(reader.tx), first, age))
        gradients = trial.gradients(min(_UPDATES, (reader.total or first + _UPDATES) - first))
        try:
            parted = [
                have_parted(start, now)
                for now in trial.run(weights, (optimizer, scheduler), gradients)
            ]
        except TypeError as error:
            raise ScheduleError(
                f"tx must run under jit with x64 on, and raised {shown(error)}"
            ) from error
    if any(parted):
        raise ScheduleError(
            "tx does not do what it was read to do: on made-up gradients, torch leaves it at "
            f"update {first + parted.index(True)}. It may depend on more than its arguments, or "
            f"this release of Optax, {optax.__version__}, may have another formula"
        )


def _begun(tx: Any, position: int, age: int) -> Any:
    """The transformation, with a first state at this position, after `age` updates and no cut."""

    def aged(part: Part) -> dict[str, Any]:
        is_a_rules = "count" in part.fields and not part.counter
        return {"count": part.fields["count"] + age} if is_a_rules else {}

    def init(params: Any) -> Any:
        state = replaced(with_steering(tx.init(params), Steering()), aged)
        return seek(state, position) if position else state

    return optax.GradientTransformation(init, tx.update)
