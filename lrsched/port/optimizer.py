"""The torch optimizer that runs a chain of Optax's steps, and building a run from its groups."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from lrsched.backends.torch import to_torch
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import Schedule
from lrsched.port.description import CLIP, SCALE, TorchGroup
from lrsched.port.steps import STEPS
from lrsched.port.translation import OURS, STOCK, parsed, steps_of
from lrsched.port.update import Tensors, Update, norms

_NOT_KEYS = ("beta1", "beta2", "float64_product")  # Options that torch's groups do not hold.
_CPU_BATCH, _BATCH = 2**16, 2**26  # In numbers. A CPU's fit its cache, and a GPU's keep it busy.


class ChainOptimizer(torch.optim.Optimizer):
    """An Optax optimizer in torch, as `Twin.from_optax` builds it where torch has none that fits.

    The steps and the layout are JSON text in each group, and each option is a key beside them. So
    it is saved, copied and scheduled like any other optimizer. As in JAX, a trained weight without
    a gradient has one of 0.
    """

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "steps" not in param_group:
            raise ScheduleError(
                "this optimizer follows an Optax one, which says what each weight gets; build it "
                "anew with Twin.from_optax"
            )
        for step in steps_of(param_group):
            inspect.signature(STEPS[step.name]).bind(None, None, **step.options)
        super().add_param_group(param_group)
        is_whole = all(type(one.data) is torch.Tensor for one in param_group["params"])
        if parsed(param_group["leaves"]) and not is_whole:
            raise ScheduleError(
                "this optimizer needs whole weights in the JAX model's layout, as Adafactor and "
                "Muon do, and these are sharded; train it under DDP"
            )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        weights = [one for group in self.param_groups for one in group["params"]]
        if all(one.grad is None for one in weights):
            return loss
        if not all(one.requires_grad for one in weights):
            raise ScheduleError(
                "a weight has been frozen, and the Optax optimizer that this one follows trains "
                "it; give it optax.set_to_zero() in a partition, and use Twin.from_optax again"
            )
        runs = [self._run(group, some) for group in self.param_groups for some in _batches(group)]
        waiting = {run: stop for run in runs if (stop := next(run, None))}
        while waiting:
            first = min(place for place, _ in waiting.values())
            together = {run: waiting.pop(run)[1] for run in [*waiting] if waiting[run][0] == first}
            norm = norms(list(together.values())).norm()
            for run in together:
                with contextlib.suppress(StopIteration):
                    waiting[run] = run.send(norm)
        return loss

    def _run(self, group: Any, weights: Tensors) -> Generator[tuple[int, Any], Any, None]:
        """Update some weights. To clip, it yields its place and norm, and gets that of all."""
        at = Update(weights, [self.state[one] for one in weights], parsed(group["leaves"]))
        updates, factor, steps = list(map(_gradient, weights)), 1, steps_of(group)
        for step in steps:
            if step.name == CLIP:
                at.norm = yield step.place, norms(updates).norm()
            if step.name == SCALE and step is steps[-1]:
                factor = step.options["sign"] * step.options["step_size"]  # This saves a pass.
            else:
                at.slots = step.slots
                updates = STEPS[step.name](at, updates, **step.options)
        torch._foreach_add_(weights, updates, alpha=factor)


def _batches(group: Any) -> Iterator[Tensors]:
    """Each step makes a copy of the updates, so a few weights at a time go through the chain."""
    batch, size = [], 0
    for weight in group["params"]:
        batch.append(weight)
        size += weight.numel()
        if size >= (_CPU_BATCH if weight.is_cpu else _BATCH) and not parsed(group["leaves"]):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _gradient(weight: torch.Tensor) -> torch.Tensor:
    if weight.grad is None:
        return torch.zeros_like(weight)
    return weight.grad.to_dense() if weight.grad.is_sparse else weight.grad


def built(
    groups: Sequence[TorchGroup], weights: Mapping[str, Any], fused: bool = False, **options: Any
) -> tuple[Any, Any]:
    """The optimizer, or a list if there are several, and its scheduler with these `options`."""
    optimizers = [
        _optimizer(list(some), weights, fused)
        for _, some in itertools.groupby(groups, lambda group: group.optimizer)
    ]
    each = [{k: v for k, v in g.options.items() if isinstance(v, Schedule)} for g in groups]
    tracks: dict[str, Any] = {k: [one.get(k) for one in each] for k in itertools.chain(*each)}
    optimizer = optimizers if len(optimizers) > 1 else optimizers[0]
    return optimizer, to_torch(tracks, optimizer, **options)


def _optimizer(groups: Sequence[TorchGroup], weights: Mapping[str, Any], fused: bool) -> Any:
    name = groups[0].kind
    kind = {OURS: ChainOptimizer, **{one: getattr(torch.optim, one) for one in STOCK}}[name]
    each = []
    for group in groups:
        options = {k: v.peak if isinstance(v, Schedule) else v for k, v in group.options.items()}
        options.pop("float64_product", None)
        if name != OURS and "beta1" in options:
            options["betas"] = float(options.pop("beta1")), float(options.pop("beta2"))
        each.append(options | {"params": [weights[one] for one in group.names]})
    takes = inspect.signature(kind).parameters
    if fused and "fused" not in takes:
        raise ScheduleError(f"this takes a {name}, which has no fused kernel; leave fused out")
    defaults = {key: value for key, value in each[0].items() if key in takes}
    optimizer = kind(**defaults | {"params": each} | ({"fused": True} if fused else {}))
    if name != OURS and (unknown := groups[0].options.keys() - {*optimizer.defaults, *_NOT_KEYS}):
        raise ScheduleError(f"this torch's {name} has no option {unknown.pop()}; upgrade torch")
    return optimizer
