"""Reading torch's weights and parameter groups.

An option that was ignored would change the weights without a sign. So every option of an optimizer
is kept, unless it is known to leave the formula alone, and `rules` refuses one that it lacks. That
also covers one that a later torch adds.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from lrsched.backends.torch.optimizers import Group
from lrsched.builders.parts import constant
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.port.description import TorchGroup
from lrsched.port.optimizer import ChainOptimizer
from lrsched.port.translation import STOCK

NamedParameters: TypeAlias = Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]

# These choose a kernel, and leave the formula as it is.
_KERNELS = ("foreach", "fused", "capturable")


def read_weights(given: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Each weight under its first name, and for every name, the first name of its weight."""
    pairs = given.items() if isinstance(given, Mapping) else given
    weights: dict[str, torch.Tensor] = {}
    firsts: dict[str, str] = {}
    by_id: dict[int, str] = {}
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        match pair:
            case (str(name), torch.Tensor() as weight) if name not in firsts:
                firsts[name] = by_id.setdefault(id(weight), name)
                weights[firsts[name]] = weight
            case _:
                raise ScheduleError(
                    f"named_parameters must hold pairs of a unique name and a tensor; pass "
                    f"model.named_parameters(). It holds {shown(pair)}"
                )
    return weights, firsts


def check_whole(weights: Mapping[str, torch.Tensor]) -> None:
    """Refuse weights that cannot be copied to JAX and back."""
    owners: dict[object, str] = {}
    for name, weight in weights.items():
        if type(weight.data) is not torch.Tensor or not weight.is_floating_point():
            raise ScheduleError(
                f"{name!r} is a {type(weight.data).__name__} of {weight.dtype}, and a twin takes "
                "whole tensors of real floats; gather it, or leave it out of named_parameters"
            )
        owner = owners.setdefault((weight.device, weight.data_ptr()), name)
        if owner != name and weight.data_ptr():
            raise ScheduleError(
                f"{owner!r} and {name!r} are two parameters over one memory, which torch moves "
                "twice; tie them by giving both layers the same parameter"
            )


def check_classes(optimizers: Sequence[Any]) -> None:
    known = [ChainOptimizer, *(getattr(torch.optim, name) for name in STOCK)]
    for kind in (type(one) for one in optimizers if type(one) not in known):
        raise ScheduleError(
            f"there is no twin of {kind.__module__}.{kind.__name__}. A twin follows torch.optim's "
            f"own {', '.join(sorted(STOCK))}, and no subclass, as that may change the rule. Of a "
            "wrapper, pass the optimizer inside, and any clipping around it as max_norm: for a "
            "Trainer, trainer.optimizer.optimizer and max_norm=trainer.args.max_grad_norm. To test "
            "a port of your own, use lrsched.parity.compare"
        )


def read_groups(
    weights: Mapping[str, torch.Tensor],
    optimizers: Sequence[Any],
    scheduled: Mapping[int, Mapping[str, Schedule]],
) -> list[TorchGroup]:
    """`scheduled` has the schedules of each group that a scheduler knows, by the group's `id`."""
    names, seen = {id(weight): name for name, weight in weights.items()}, set()
    groups = []
    for i, optimizer in enumerate(optimizers):
        for group in optimizer.param_groups:
            for weight in (one for one in group["params"] if one.requires_grad):
                if id(weight) not in names:
                    raise ScheduleError(
                        f"the optimizer trains a weight of shape {tuple(weight.shape)} that is not "
                        "among named_parameters; pass those of the very model that it was built on"
                    )
                if id(weight) in seen:
                    raise ScheduleError(
                        f"{names[id(weight)]!r} is in the optimizers twice, so torch moves it "
                        "twice in each update; give it to them once"
                    )
                seen.add(id(weight))
            if "initial_lr" in group and id(group) not in scheduled:
                raise ScheduleError(
                    f"a scheduler has been built on this {type(optimizer).__name__}, and the twin "
                    "was not given it; pass scheduler=. If the rate is to stay as it is, pass "
                    f"scheduler=lrsched.constant({float(group['lr']):g})"
                )
            held = tuple(names[id(one)] for one in group["params"] if id(one) in names)
            frozen = tuple(name for name in held if not weights[name].requires_grad)
            # Without a scheduler the rate is still a schedule, so that `rescale` can cut it.
            schedules = scheduled.get(id(group), {"lr": constant(float(group["lr"]))})
            options = _options(optimizer, group, schedules)
            groups.append(TorchGroup(type(optimizer).__name__, options, held, frozen, i))
    if not seen:
        raise ScheduleError(
            "none of the optimizer's weights has requires_grad, so the twin would take all for "
            "frozen; set it on those that are trained, even if you fill in their gradients by hand"
        )
    return groups


def _options(optimizer: Any, group: Group, schedules: Mapping[str, Schedule]) -> dict[str, Any]:
    # A group may hold keys of the user's own. Only those in `defaults` mean something to torch.
    options = {k: group.get(k, v) for k, v in optimizer.defaults.items() if k not in _KERNELS}
    options |= zip(("beta1", "beta2"), options.pop("betas", ()), strict=False)
    if options.get("differentiable") is False:
        del options["differentiable"]
    match optimizer:
        case ChainOptimizer():
            options = {k: v for k, v in group.items() if k not in ("params", "initial_lr")}
        case torch.optim.Adagrad():  # It takes this one from its defaults, whatever the group says.
            options["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
        case torch.optim.NAdam():  # It keeps a product in the default type, not in the weight's.
            options["float64_product"] = torch.get_default_dtype() == torch.float64
    return {key: plain(schedules.get(key, value)) for key, value in options.items()}


def plain(option: Any) -> Any:
    """An option in Python's own types, with tuples for lists and arrays."""
    option = option.tolist() if hasattr(option, "tolist") else option
    return tuple(map(plain, option)) if isinstance(option, list | tuple) else option
