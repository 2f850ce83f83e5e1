"""Reading torch's parameter groups as rules. What a rule would not follow is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from lrsched.backends.torch.link import Link
from lrsched.backends.torch.optimizers import Group
from lrsched.errors import ScheduleError, shown, warn
from lrsched.ir.schedule import Schedule
from lrsched.parts import constant
from lrsched.port.rules import RULES, Number, Rule

# These choose a kernel, and leave the formula as it is.
_KERNELS = ("foreach", "fused", "capturable")


class RuledGroup(NamedTuple):
    rule: Rule  # Its scheduled options hold their `Schedule`.
    names: tuple[str, ...]  # Of the weights that are not frozen.


def read_groups(
    weights: Mapping[str, torch.Tensor],
    optimizers: Sequence[Any],
    scheduled: Mapping[int, Mapping[str, Schedule]],
) -> list[RuledGroup]:
    """`scheduled` has the schedules of each group that a scheduler knows, by the group's `id`."""
    unclaimed = {id(weight): name for name, weight in weights.items()}
    groups = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            trained = [weight for weight in group["params"] if weight.requires_grad]
            names = tuple(_claim(weight, unclaimed, weights) for weight in trained)
            # Without a scheduler the rate is still a schedule, so that `rescale` can cut it.
            schedules = scheduled.get(id(group), {"lr": constant(float(group["lr"]))})
            if names:
                groups.append(RuledGroup(_rule(optimizer, group, schedules), names))
    return groups


def check_classes(optimizers: Sequence[Any]) -> None:
    for kind in (type(one) for one in optimizers if type(one) not in RULES):
        known = ", ".join(sorted(one.__name__ for one in RULES))
        raise ScheduleError(
            f"there is no twin of {kind.__module__}.{kind.__name__}. A twin follows torch.optim's "
            f"own {known}, and no subclass, as that may change the rule. Of a wrapper, pass the "
            "optimizer inside; to test a port of your own, use lrsched.parity.compare"
        )


def warn_of_gaps(
    weights: Mapping[str, torch.Tensor],
    optimizers: Sequence[Any],
    scheduled: Mapping[int, object],
    groups: Sequence[RuledGroup],
) -> None:
    """Tell of the signs that the torch run does more than the twin was given."""
    trained = {name for group in groups for name in group.names}
    if idle := [name for name in weights if weights[name].requires_grad and name not in trained]:
        warn(
            f"{shown(idle)} are in no optimizer that the twin was given, so it never moves them. "
            "Pass a list of all optimizers, or mark them as frozen with requires_grad_(False)"
        )
    if narrow := sorted(name for name in trained if weights[name].element_size() < 4):
        warn(
            f"{shown(narrow)} are in {weights[narrow[0]].dtype}. torch rounds to that after each "
            "operation and the twin once per update, so they will part; keep weights in float32"
        )
    for one in optimizers:
        name = type(one).__name__
        if any("initial_lr" in group and id(group) not in scheduled for group in one.param_groups):
            warn(
                f"a scheduler has been built on this {name}, and the twin was not given it, so the "
                "twin keeps the present rate for ever; pass scheduler="
            )
        hooks = (*one._optimizer_step_pre_hooks.values(), *one._optimizer_step_post_hooks.values())
        if others := [h for h in hooks if not isinstance(getattr(h, "__self__", None), Link)]:
            warn(
                f"this {name} has the step hook {shown(others[0])}, which the twin does not run. "
                "If it changes gradients or weights, do the same in JAX"
            )


def _claim(weight: torch.Tensor, unclaimed: dict[int, str], weights: Mapping[str, Any]) -> str:
    if id(weight) in unclaimed:
        return unclaimed.pop(id(weight))
    for name in (name for name in weights if weights[name] is weight):
        raise ScheduleError(
            f"{name!r} is in the optimizers twice, so torch moves it twice in each update; give "
            "it to them once"
        )
    raise ScheduleError(
        f"the optimizer trains a weight of shape {tuple(weight.shape)} that is not among "
        "named_parameters; pass those of the very model that it was built on"
    )


def _rule(optimizer: Any, group: Group, schedules: Mapping[str, Schedule]) -> Rule:
    rule = RULES[type(optimizer)]
    # A group may hold keys of the user's own. Only those in `defaults` mean something to torch.
    options = {key: group[key] for key in optimizer.defaults if key not in _KERNELS}
    options |= {key: optimizer.defaults[key] for key in rule.ignores_groups}
    options |= zip(("beta1", "beta2"), options.pop("betas", ()), strict=False)
    options = {key: _plain(schedules.get(key, value)) for key, value in options.items()}
    if options.get("differentiable") is False:
        del options["differentiable"]
    types = {field.name: field.type for field in fields(rule)}
    for key, value in options.items():
        if key not in types or (key in schedules and types[key] is not Number):
            raise ScheduleError(
                f"the twin of {rule.__name__} does not follow {key}={shown(value)}; build the "
                "optimizer without it"
            )
    return rule(**options)


def _plain(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return tuple(map(_plain, option))
    return option.item() if hasattr(option, "item") else option
