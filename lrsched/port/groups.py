"""Reading torch's parameter groups as rules.

An option that the twin ignored would change the weights without a sign. So every option of the
optimizer must be a field of the rule, or be known to leave the formula alone. Any other is refused,
which also covers one that a later torch adds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from lrsched.backends.torch.optimizers import Group
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.parts import constant
from lrsched.port.rules import RULES, Number, Rule

# These choose a kernel, and leave the formula as it is.
_KERNELS = ("foreach", "fused", "capturable")


class RuledGroup(NamedTuple):
    """One of torch's parameter groups, as the rule that it follows and the names of its weights."""

    rule: Rule  # Its scheduled options hold their `Schedule`.
    names: tuple[str, ...]  # Frozen weights are left out.


def read_groups(
    weights: Mapping[str, torch.Tensor],
    optimizers: Sequence[Any],
    scheduled: Mapping[int, Mapping[str, Schedule]],
) -> list[RuledGroup]:
    """The groups that have a weight to train.

    `scheduled` has the schedules of each group that a scheduler knows, by the group's `id`.
    """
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
    if not groups:
        raise ScheduleError(
            "none of the optimizer's weights has requires_grad, so the twin would take all for "
            "frozen; set it on those that are trained, even if you fill in their gradients by hand"
        )
    return groups


def check_classes(optimizers: Sequence[Any]) -> None:
    for kind in (type(one) for one in optimizers if type(one) not in RULES):
        known = ", ".join(sorted(one.__name__ for one in RULES))
        raise ScheduleError(
            f"there is no twin of {kind.__module__}.{kind.__name__}. A twin follows torch.optim's "
            f"own {known}, and no subclass, as that may change the rule. Of a wrapper, pass the "
            "optimizer inside; to test a port of your own, use lrsched.parity.compare"
        )


def _claim(weight: torch.Tensor, unclaimed: dict[int, str], weights: Mapping[str, Any]) -> str:
    """The weight's name, which is taken out of `unclaimed` so that a second use is noticed."""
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
    options = {k: group.get(k, v) for k, v in optimizer.defaults.items() if k not in _KERNELS}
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
