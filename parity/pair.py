"""A torch optimizer and an Optax one, run side by side on gradients that we choose.

The gradients do not depend on the weights. In a real network a tiny gap changes the next gradient
and grows, whereas here a gap can come only from the optimizers.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
import torch
from numpy.typing import NDArray

from lrsched.errors import ScheduleError, ScheduleWarning, shown
from lrsched.ir.nodes import is_list

Arrays: TypeAlias = list[NDArray[np.float64]]  # One for each weight.

_SHAPES = ((12, 8), (8,), (6, 10))  # Muon treats tall and wide matrices apart.
# Gradients vary in size between updates, so that clipping, a running maximum and epsilon all show.
_SIZES = (-2.0, 1.0)  # As powers of 10.
# The last gradient is large enough for any usual clipping. Earlier, it would swamp the averages.
_LAST_SIZE = 1e3


class Update(NamedTuple):
    """The weights after one update, and the rate that torch had for each."""

    in_torch: Arrays
    in_optax: Arrays
    rates: list[float]


class Pair:
    def __init__(
        self, make_torch: Callable[[Any], Any], tx: Any, weights: Any, max_norm: float | None
    ) -> None:
        if not callable(make_torch):
            raise ScheduleError(
                f"make_torch={shown(make_torch)} cannot be called; give a function such as "
                "lambda params: torch.optim.AdamW(params, lr=1e-3)"
            )
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise ScheduleError(f"tx={shown(tx)} is no Optax transformation; give optax.adamw(...)")
        if weights is None:
            weights = list(map(np.random.default_rng(0).standard_normal, _SHAPES))
        leaves, structure = jax.tree.flatten_with_path(weights)
        self._tree = functools.partial(jax.tree.unflatten, structure)
        self.names = [f"weights{jax.tree_util.keystr(path)}" for path, _ in leaves]
        if not leaves or not all(0 not in getattr(leaf, "shape", [0]) for _, leaf in leaves):
            raise ScheduleError(
                f"weights={shown(weights)} is no list or mapping of arrays with values; give one "
                "such as dict(model.named_parameters())"
            )
        self.start = [_on_host(leaf) for _, leaf in leaves]
        self._make_torch, self._tx, self._max_norm = make_torch, tx, max_norm
        self._has_run = False

    def gradients(self, updates: int) -> Iterator[Arrays]:
        """Random gradients for so many updates. Each call gives the same ones."""
        random = np.random.default_rng(1)
        for k in range(updates):
            size = _LAST_SIZE if 0 < k == updates - 1 else 10 ** random.uniform(*_SIZES)
            yield [np.asarray(size * random.standard_normal(weight.shape)) for weight in self.start]

    def run(
        self, start: Arrays, gradients: Iterable[Arrays], rewind: bool = False
    ) -> Iterator[Update]:
        """Run both optimizers from a new state, and yield the weights after each update.

        With `rewind`, each update begins at the weights `start`, while the optimizers' states go
        on.
        """
        weights = [torch.nn.Parameter(torch.tensor(weight)) for weight in start]
        # Our scheduler's warnings would come again with each probe.
        quiet = functools.partial(_ignoring_ours, self._has_run)
        self._has_run = True
        with quiet():
            optimizers, schedulers = self._built(weights)
        params = self._tree(start)
        state = self._tx.init(jax.device_put(params))
        for grads in gradients:
            groups = [group for one in optimizers for group in one.param_groups]
            rates = {
                id(w): float(group.get("lr") or 0) for group in groups for w in group["params"]
            }
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = torch.tensor(grad) if weight.requires_grad else None
            if self._max_norm is not None:
                torch.nn.utils.clip_grad_norm_(weights, self._max_norm)
            with quiet():
                for one in (*optimizers, *schedulers):
                    one.step()
            moved, state = self._step(self._tree(grads), state, params)
            yield Update(
                list(map(_on_host, weights)),
                list(map(_on_host, jax.tree.leaves(moved))),
                [rates.get(id(weight), 0.0) for weight in weights],
            )
            if rewind:
                for weight, value in zip(weights, start, strict=True):
                    weight.detach().copy_(torch.tensor(value))
            else:
                params = moved

    @functools.cached_property
    def _step(self) -> Callable[..., Any]:
        def step(grads: Any, state: Any, params: Any) -> Any:
            updates, state = self._tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return jax.jit(step)

    def _built(self, weights: list[torch.nn.Parameter]) -> tuple[list[Any], list[Any]]:
        try:
            made = list(_flat(self._make_torch(self._tree(weights))))
        except Exception as error:
            shapes = [weight.shape for weight in self.start]
            error.add_note(f"compare gave it weights of shapes {shown(shapes)}; weights= sets them")
            raise
        optimizers = [one for one in made if hasattr(one, "param_groups")]
        held = {id(w) for one in optimizers for group in one.param_groups for w in group["params"]}
        if not (held and held <= set(map(id, weights)) and all(hasattr(x, "step") for x in made)):
            raise ScheduleError(
                f"make_torch gave {shown(made)}; it must return a new optimizer of the parameters "
                "that it is given, or that and its scheduler"
            )
        return optimizers, [one for one in made if one not in optimizers]


def _ignoring_ours(ignore: bool) -> AbstractContextManager[None]:
    return warnings.catch_warnings(action="ignore" if ignore else None, category=ScheduleWarning)


def _flat(made: Any) -> Iterator[Any]:
    if is_list(made):
        for one in made:
            yield from _flat(one)
    elif made is not None:
        yield made


def _on_host(array: Any) -> NDArray[np.float64]:
    if torch.is_tensor(array):
        array = array.detach().to("cpu", torch.float64).numpy()
    return np.array(array, np.float64)
