"""Signs that the torch run does something which its twin will not. Certain ones are errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lrsched.errors import ScheduleError, TwinWarning, shown, warn
from lrsched.port.description import TorchGroup

_Weights = Mapping[str, torch.Tensor]


def of_the_weights(weights: _Weights, groups: Sequence[TorchGroup], are_all_meant: bool) -> None:
    trained = {name for group in groups for name in group.trained}
    idle = [name for name in weights if weights[name].requires_grad and name not in trained]
    if idle and not are_all_meant:
        raise ScheduleError(
            f"{shown(idle)} are in no optimizer that the twin was given, so it would never move "
            "them; pass a list of all optimizers, or freeze them with requires_grad_(False)"
        )
    if narrow := sorted(name for name in trained if weights[name].element_size() < 4):
        warn(
            TwinWarning,
            f"{shown(narrow)} are in {weights[narrow[0]].dtype}. torch rounds to that after each "
            "operation and the twin once per update, so they will part; keep weights in float32",
        )


def of_an_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables = (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)
    hooks = [hook for table in tables for hook in table.values()]
    if others := [h for h in hooks if not str(getattr(h, "__module__", "")).startswith("lrsched.")]:
        warn(
            TwinWarning,
            f"this {name} has the step hook {shown(others[0])}, which the twin does not run. If "
            "it changes gradients or weights, do the same in JAX",
        )


def of_the_gradients(optimizer: Any, weights: _Weights) -> None:
    """torch updates a weight if it has a gradient, and the twin if it has `requires_grad`."""
    names = {id(weight): name for name, weight in weights.items()}
    held = [w for group in optimizer.param_groups for w in group["params"] if id(w) in names]
    if stale := [names[id(w)] for w in held if not w.requires_grad and w.grad is not None]:
        raise ScheduleError(
            f"{shown(stale)} are frozen in the twin, and still have a gradient in torch, which "
            "moves them for as long as they do. Set their grad to None, or give them requires_grad"
        )

    def steps(weight: torch.Tensor) -> int:
        state = optimizer.state.get(weight, {})
        return int(state.get("step", bool(state)))

    any_step, any_grad = any(map(steps, held)), any(w.grad is not None for w in held)
    skipped = []
    for group in optimizer.param_groups:
        trained = [weight for weight in group["params"] if weight.requires_grad]
        # A group that was added later has had fewer updates, and SGD counts only with momentum.
        due = max([any_step and bool(group.get("momentum", 1)), *map(steps, trained)])
        skipped += [
            names[id(w)] for w in trained if steps(w) < due or (any_grad and w.grad is None)
        ]
    if skipped:
        warn(
            TwinWarning,
            f"{shown(skipped)} have had fewer updates than other weights. If they were frozen or "
            "added later, all is well. If they sometimes get no gradient, torch skips them then, "
            "while in JAX their gradient is 0 and decay and momentum go on; freeze those that are "
            "never used with requires_grad_(False)",
        )
