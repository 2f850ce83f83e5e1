"""An AdamW run that goes to JAX and comes back, beside one that stays in torch."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import torch

from lrsched.backends.torch import to_torch
from lrsched.ir.schedule import Schedule
from lrsched.parity.report import Difference, WeightDifference
from lrsched.port import Twin

_LEG = 4  # Updates in torch, then in JAX, then in torch again.
UPDATES = 3 * _LEG
TOLERANCE = 1e-12  # Of the largest weight.


class _Run:
    def __init__(self, schedule: Schedule, device: torch.device, first: int) -> None:
        # Weights and decay are in proportion to the rates, so that a fault shows at any size.
        self._unit = max(map(schedule, range(first, first + UPDATES))) or 1.0
        self._unit = max(self._unit, 1e-100)  # XLA flushes the smallest floats to 0.
        start, *self._targets = np.random.default_rng(0).standard_normal((UPDATES + 1, 6))
        self._weight = torch.tensor(self._unit * start, device=device, requires_grad=True)
        decay = 0.1 / self._unit
        self._optimizer = torch.optim.AdamW([self._weight], schedule.peak, weight_decay=decay)
        self._scheduler = to_torch(schedule, self._optimizer, position=first)

    def in_torch(self, updates: range) -> Iterator[Any]:
        for i in updates:
            target = self._weight.new_tensor(self._targets[i])
            self._weight.grad = self._weight.detach() / self._unit - target
            self._optimizer.step()
            self._scheduler.step()
            yield self._weight.tolist()

    def in_jax(self, updates: range) -> Iterator[Any]:
        twin = Twin({"w": self._weight}, self._optimizer, self._scheduler)

        @jax.jit
        def step(params: Any, opt_state: Any, target: Any) -> Any:
            grads = {"w": params["w"] / self._unit - target}
            changes, opt_state = twin.tx.update(grads, opt_state, params)
            return optax.apply_updates(params, changes), opt_state

        params, opt_state = twin.to_jax()
        for i in updates:
            params, opt_state = step(params, opt_state, self._targets[i])
            yield params["w"].tolist()
        twin.to_torch(params, opt_state)


def first_difference(schedule: Schedule, device: torch.device, first: int) -> Difference | None:
    """Compare the two runs' float64 weights after each of the `UPDATES` from `first` on."""
    stays, goes = _Run(schedule, device, first), _Run(schedule, device, first)
    with jax.enable_x64(True):
        handed = [
            *goes.in_torch(range(_LEG)),
            *goes.in_jax(range(_LEG, 2 * _LEG)),
            *goes.in_torch(range(2 * _LEG, UPDATES)),
        ]
    for i, (expected, found) in enumerate(zip(stays.in_torch(range(UPDATES)), handed, strict=True)):
        gaps = abs(np.subtract(found, expected))
        if not gaps.max() <= TOLERANCE * max(map(abs, expected)):
            return WeightDifference(first + i, expected[gaps.argmax()], found[gaps.argmax()])
    return None
