"""A run that goes to the other framework and comes back, beside one that stays where it began."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import torch

from lrsched.backends.optax import seek, to_optax
from lrsched.backends.torch import to_torch
from lrsched.ir.schedule import Schedule
from lrsched.parity.report import Difference, WeightDifference
from lrsched.port import Twin

_LEG = 4  # Updates at home, then in the other framework, then at home again.
UPDATES = 3 * _LEG
TOLERANCE = 1e-12  # Of the largest weight.


class _Run:
    """torch's AdamW and its twin, or Optax's clipped NAdamW and its twin in torch."""

    def __init__(self, schedule: Schedule, device: torch.device, first: int, home: str) -> None:
        # Weights and decay are in proportion to the rates, so that a fault shows at any size.
        self._unit = max(map(schedule, range(first, first + UPDATES))) or 1.0
        self._unit = max(self._unit, 1e-100)  # XLA flushes the smallest floats to 0.
        start, *self._targets = np.random.default_rng(0).standard_normal((UPDATES + 1, 6))
        self._weight = torch.tensor(self._unit * start, device=device, requires_grad=True)
        named, decay = {"w": self._weight}, 0.1 / self._unit
        if home == "torch":
            optimizer = torch.optim.AdamW([self._weight], schedule.peak, weight_decay=decay)
            self.twin = Twin(named, optimizer, to_torch(schedule, optimizer, position=first))
        else:
            nadamw = optax.nadamw(to_optax(schedule), weight_decay=decay)
            self.twin = Twin.from_optax(named, optax.chain(optax.clip_by_global_norm(1), nadamw))
            params = {"w": self._unit * start}
            self._in_jax = params, seek(self.twin.tx.init(params), first)
        self._step = jax.jit(self._update)

    def _update(self, params: Any, opt_state: Any, target: Any) -> Any:
        grads = {"w": params["w"] / self._unit - target}
        changes, opt_state = self.twin.tx.update(grads, opt_state, params)
        return optax.apply_updates(params, changes), opt_state

    def through(self, frameworks: list[str]) -> Iterator[Any]:
        """The weights after each update, with each leg in its framework."""
        for i, target in enumerate(self._targets):
            here, before = frameworks[i // _LEG], frameworks[max(i - 1, 0) // _LEG]
            if here == "optax":
                params, opt_state = self._in_jax if before == here else self.twin.to_jax()
                self._in_jax = self._step(params, opt_state, target)
                yield self._in_jax[0]["w"].tolist()
                continue
            if before != here:
                self.twin.to_torch(*self._in_jax)
            self._weight.grad = self._weight.detach() / self._unit - self._weight.new_tensor(target)
            self.twin.optimizer.step()
            self.twin.scheduler.step()
            yield self._weight.tolist()


def first_difference(
    schedule: Schedule, device: torch.device, first: int, home: str, away: str
) -> Difference | None:
    """Compare the two runs' float64 weights after each of the `UPDATES` from `first` on."""
    with jax.enable_x64(True):
        stays, goes = (
            list(_Run(schedule, device, first, home).through([home, middle, home]))
            for middle in (home, away)
        )
    for i, (expected, found) in enumerate(zip(stays, goes, strict=True)):
        gaps = abs(np.subtract(found, expected))
        if not gaps.max() <= TOLERANCE * max(map(abs, expected)):
            return WeightDifference(first + i, expected[gaps.argmax()], found[gaps.argmax()])
    return None
