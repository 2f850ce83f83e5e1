"""A run that is cut on a plateau, and is handed over between two bad evaluations.

The second cut comes on time only if the state carried the count of bad evaluations. The expected
multipliers are written out, so that they do not depend on the rule that is being checked.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import optax
import torch

from lrsched.backends import optax as in_optax
from lrsched.backends.torch import to_torch
from lrsched.ir.schedule import Schedule
from lrsched.parity.optax_runs import OptaxRun
from lrsched.parity.torch_runs import TorchRun, sgd
from lrsched.steering import Plateau

_RULE = Plateau(factor=0.3, patience=1, cooldown=1)
# One evaluation follows each update. The third and the eighth are the second bad ones in a row.
_METRICS = (5.0, 5.0, 6.0, 6.0, 4.0, 3.0, 3.5, float("nan"), 9.0, 9.0)
MULTIPLIERS = (1.0,) * 3 + (0.3,) * 5 + (0.3 * 0.3,) * 2
UPDATES = len(_METRICS)
_HAND_OVER = 7
_report = functools.partial(in_optax.report, _RULE, sync=False)
_traced_report = jax.jit(_report)


class InTorch(TorchRun):
    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        super().__init__(schedule, lambda *a, **k: to_torch(*a, **k, plateau=_RULE), device, sgd())

    def report(self, metric: float) -> None:
        self._scheduler.report(metric, sync=False)

    def state(self) -> Any:
        return self._scheduler.state_dict()


class InOptax(OptaxRun):
    def __init__(self, schedule: Schedule, traced: bool = False) -> None:
        super().__init__(schedule, in_optax.steered(optax.sgd, schedule))
        self._report = _traced_report if traced else _report

    def report(self, metric: float) -> None:
        self._state = self._report(self._state, metric)

    def state(self) -> Any:
        return in_optax.state_dict(self._schedule, self._state)


Trainer: TypeAlias = InTorch | InOptax


def readings(source: Trainer, target: Trainer, first: int) -> Iterator[tuple[int, float]]:
    """Each update from `first` on, and the rate that it applied."""
    trainer = source
    trainer.plain(range(first, first))
    for i, metric in enumerate(_METRICS):
        if i == _HAND_OVER:
            target.load(json.loads(json.dumps(source.state())))
            trainer = target
        yield first + i, trainer.go_on(1)[0]
        trainer.report(metric)
