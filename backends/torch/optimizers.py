"""What can be told from looking at a torch optimizer."""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch

from lrsched import scalars
from lrsched.errors import ScheduleError, shown
from lrsched.ir.nodes import is_list

Group: TypeAlias = dict[str, Any]

_WRAPPED = ("optimizer", "base_optimizer")  # As in Accelerate, DeepSpeed, Megatron and SAM.
# As in torchtitan, Megatron, and transformers for GaLore and others that step layer by layer.
_CONTAINED = ("optimizers", "chained_optimizers", "optimizer_dict")
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_load_state_dict_post_hooks")


def opened(optimizer: Any) -> list[Any]:
    """The optimizers in a list or a container, in order. Any other stands for itself."""
    found = list(_opened(optimizer))
    for one in found or [optimizer]:
        if not getattr(one, "param_groups", None):
            raise ScheduleError(
                f"optimizer={shown(one)} has no param_groups; call to_torch(schedule, optimizer)"
            )
    groups = list(map(id, groups_of(found)))
    if len(set(groups)) < len(groups):
        raise ScheduleError("two of the optimizers hold the same parameter group; give each once")
    return found


def groups_of(several: Sequence[Any]) -> list[Group]:
    return [group for one in several for group in one.param_groups]


def _opened(optimizer: Any) -> Iterator[Any]:
    members = optimizer
    if not is_list(members):
        members = next(filter(None, map(_members, _layers(optimizer))), None)
        if members is None:
            yield optimizer
            return
        # Megatron keeps a stub without groups for a rank that has nothing to train.
        members = [one for one in members if getattr(one, "param_groups", True)]
    for member in members:
        yield from _opened(member)


def _members(optimizer: Any) -> Sequence[Any]:
    """The optimizers that a container holds, or none if it is not to be opened.

    One with several groups of its own stays closed, because it hands their rates on itself.
    """
    held = ((name, getattr(optimizer, name, None)) for name in _CONTAINED)
    listed = (
        list(some.values()) if name == "optimizer_dict" and some else some for name, some in held
    )
    members = next((some for some in listed if isinstance(some, list | tuple)), ())
    return members if members and len(own_groups(optimizer, members)) < 2 else ()


def own_groups(container: Any, members: Sequence[Any]) -> list[Group]:
    """Its groups that have a rate and belong to none of its members."""
    theirs = {id(group) for one in members for group in getattr(one, "param_groups", ())}
    groups = getattr(container, "param_groups", ())
    return [group for group in groups if "lr" in group and id(group) not in theirs]


def _layers(optimizer: Any) -> Iterator[Any]:
    """The optimizer, then the one that it wraps, and so on."""
    seen: set[int] = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        inner = [getattr(optimizer, name, None) for name in _WRAPPED]
        if not has_hooks(optimizer):  # Its updates are hidden, so look under every attribute.
            inner += [one for one in attributes(optimizer) if shares_groups(one, optimizer)]
        optimizer = next((one for one in inner if hasattr(one, "param_groups")), None)


def innermost(optimizer: Any) -> Any:
    return list(_layers(optimizer))[-1]


def attributes(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "__dict__", {}).values())


def has_hooks(optimizer: Any) -> bool:
    """False for one that only resembles a torch optimizer, or skipped its `__init__`."""
    return all(name in getattr(optimizer, "__dict__", ()) for name in _HOOKS)


def shares_groups(optimizer: Any, other: Any) -> bool:
    """Whether a torch optimizer was built on the other's groups.

    A load gives it new groups, but they keep their lists of parameters, so those are compared.
    """
    if not (isinstance(optimizer, torch.optim.Optimizer) and has_hooks(optimizer)):
        return False
    ours = [group["params"] for group in optimizer.param_groups[:1]]
    theirs = getattr(other, "param_groups", ())
    return any(group["params"] is params for params in ours for group in theirs)


def shares_weights(optimizer: Any, other: Any) -> bool:
    """Whether it has as many groups as the other, and is about to update a weight of theirs."""
    groups, theirs = optimizer.param_groups, other.param_groups
    return len(groups) == len(theirs) and any(
        group["params"][0] is weight
        for group, their in zip(groups, theirs, strict=True)
        if group["params"]
        for weight in their["params"]
    )


def first_weight(groups: Sequence[Group]) -> int:
    """The id of the first weight that a step is about to update.

    It tells one optimizer's step from another's, and one of ZeRO's partial steps from the next.
    """
    if params := groups[0]["params"]:
        return id(params[0])
    return next((id(group["params"][0]) for group in groups if group["params"]), 0)


def has_history(optimizer: Any) -> bool:
    """Whether its state shows past updates. Some have one from the start: zeros, or step 0."""
    return any(
        state.get("step", 1) > 0
        and any(_is_nonzero(v) for key, v in state.items() if key != "step")
        for state in getattr(optimizer, "state", {}).values()
        if isinstance(state, dict)
    )


def _first_state(optimizer: Any) -> dict[str, Any]:
    if not (states := getattr(optimizer, "state", None)):
        return {}
    each = (states.get(p) for group in optimizer.param_groups for p in group["params"])
    return next((state for state in each if isinstance(state, dict) and state), {})


def counted_updates(optimizer: Any) -> int | None:
    """The optimizer's own count of its updates, if it keeps one."""
    count = _local(_first_state(optimizer).get("step"))
    is_number = count.numel() == 1 if torch.is_tensor(count) else isinstance(count, Real)
    return int(count) if is_number else None


def glimpse(optimizer: Any) -> str:
    """A few numbers from its state, which tell that state from those of other updates."""

    def few(value: Any) -> object:
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            return value.flatten()[:: max(value.numel() // 16, 1)].tolist()
        return value if isinstance(value, Real) else None

    # As text, because NaN is not equal to itself.
    return repr({key: few(_local(value)) for key, value in _first_state(optimizer).items()})


def looks_restored(optimizer: Any) -> bool:
    """Whether it seems to have loaded a state before our hooks could see that.

    A state with past updates shows it. Without one, the only sign is an `initial_lr` that no live
    stock scheduler explains.
    """
    stock = hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")
    scheduled = any(
        "initial_lr" in group
        and group["lr"] != 0
        and (differs(group["lr"], group["initial_lr"]) or not stock)
        for group in optimizer.param_groups
    )
    return scheduled or has_history(innermost(optimizer))


def is_dummy_step(optimizer: Any) -> bool:
    """Whether this step is no update, but `torch.distributed.checkpoint` creating a missing state.

    It does that by a step with zero rates and gradients.
    """
    groups = optimizer.param_groups
    if any(group["lr"] != 0 for group in groups) or has_history(optimizer):
        return False
    grads = (p.grad for group in groups for p in group["params"] if p.grad is not None)
    return not any(map(_is_nonzero, grads))


def skips_this_step(optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a loss scaler has told the optimizer to do nothing in this step.

    A fused optimizer is called even after an overflow. torch's GradScaler then sets an attribute,
    torch_xla passes the flag, and Apex gets the scaler.
    """
    if getattr(optimizer, "found_inf", None):
        return True
    if len(args) > 1:
        kwargs = dict(zip(_parameters(type(optimizer).step), args, strict=False)) | kwargs
    if not kwargs:
        return False
    if isinstance(scaler := kwargs.get("grad_scaler"), torch.amp.GradScaler):
        return scaler.is_enabled() and any(scaler._found_inf_per_device(optimizer).values())
    return bool(kwargs.get("found_inf"))


@functools.cache
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def divided_zero_by_zero(optimizer: Any) -> bool:
    """Whether Adam has left NaN in a weight that never had a gradient, in spite of its epsilon.

    Its single-tensor code divides the second moment by the rate, if it is capturable,
    differentiable or compiled. The weights are asked, as compiling leaves no mark on the groups.
    """
    # A subclass may keep its moments in another form.
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    return any(
        _is_nonzero(_local(p).isnan() & (_local(optimizer.state[p]["exp_avg_sq"]) == 0))
        for group in optimizer.param_groups
        if not (group.get("foreach") or group.get("fused"))
        for p in group["params"]
        if "exp_avg_sq" in optimizer.state.get(p, ()) and group["eps"] >= torch.finfo(p.dtype).tiny
    )


def _is_nonzero(value: Any) -> bool:
    return isinstance(local := _local(value), torch.Tensor) and bool(local.any())


def _local(value: Any) -> Any:
    # Each rank looks at its own shard only, so no collective is started.
    return value.to_local() if hasattr(value, "to_local") else value


def differs(found: Any, expected: Any) -> bool:
    """Whether two settings differ by more than the rounding of a tensor, float32 at the finest."""
    if found is None or expected is None:
        return found is not expected
    dtype = found.dtype if torch.is_tensor(found) and found.is_floating_point() else torch.float32
    grid = torch.finfo(dtype)
    return not math.isclose(
        float(found),
        float(expected),
        rel_tol=max(grid.eps, 1e-6),
        abs_tol=max(grid.tiny * grid.eps, 1e-37),
    )


def copied(value: Any) -> Any:
    """A snapshot of a setting. A tensor is cloned, because the next write fills it in place."""
    return value.clone() if torch.is_tensor(value) else value


def holds(value: Any, rate: float) -> bool:
    """Whether a setting is this very rate, or what a tensor makes of it."""
    dtype = value.dtype if torch.is_tensor(value) else torch.float32
    return value is not None and float(value) in (rate, torch.tensor(rate, dtype=dtype).item())


def uses_cuda(optimizer: Any) -> bool:
    return any(p.is_cuda for group in optimizer.param_groups for p in group["params"][:1])


def default_rate(optimizer: Any) -> float | None:
    """The rate that this optimizer gives a group that has none."""
    rate = getattr(optimizer, "defaults", {}).get("lr")
    return plain(rate) if isinstance(rate, Real | torch.Tensor) else None


def usual_rate(optimizer: Any) -> object:
    """The rate that this class of optimizer takes when it is given none."""
    parameter = inspect.signature(type(innermost(optimizer)).__init__).parameters.get("lr")
    return parameter and parameter.default


def plain(value: Any) -> float:
    """A hyperparameter as the number that was typed: a float32 tensor of 0.1 gives 0.1."""
    if not isinstance(value, torch.Tensor):
        return scalars.non_negative("an optimizer's setting", 0.0 if value is None else value)
    exact = value.item()
    shortest = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    return next((x for x in shortest if torch.tensor(x, dtype=value.dtype).item() == exact), exact)
