"""What can be told from looking at a torch optimizer, through its wrappers and containers."""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch

from lrsched.errors import ScheduleError, shown
from lrsched.ir.nodes import is_list
from lrsched.numeric import scalars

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


def rates_of(optimizer: Any) -> list[Any]:
    return [copied(group["lr"]) for group in optimizer.param_groups]


def set_rates(optimizer: Any, rates: Sequence[Any]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        group["lr"] = group["lr"].fill_(float(rate)) if torch.is_tensor(group["lr"]) else rate


def _opened(optimizer: Any) -> Iterator[Any]:
    if is_list(optimizer):
        members = optimizer
    elif held := next(filter(None, map(_members, _layers(optimizer))), None):
        # Megatron keeps a stub without groups for a rank that has nothing to train.
        members = [one for one in held if getattr(one, "param_groups", True)]
    else:
        yield optimizer
        return
    for member in members:
        yield from _opened(member)


def _members(optimizer: Any) -> Sequence[Any]:
    """A container's optimizers. One with several groups of its own hands their rates on itself."""
    held = (getattr(optimizer, name, None) for name in _CONTAINED)
    listed = (list(some.values()) if isinstance(some, dict) else some for some in held)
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
            inner += [one for one in _attributes(optimizer) if shares_groups(one, optimizer)]
        optimizer = next((one for one in inner if hasattr(one, "param_groups")), None)


def innermost(optimizer: Any) -> Any:
    return list(_layers(optimizer))[-1]


def wraps(optimizer: Any, other: Any) -> bool:
    return any(held is other for held in _attributes(optimizer))


def _attributes(optimizer: Any) -> list[Any]:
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
    ours = {id(group["params"]) for group in optimizer.param_groups[:1]}
    return any(id(group["params"]) in ours for group in getattr(other, "param_groups", ()))


def shares_weights(optimizer: Any, other: Any) -> bool:
    """Whether it has as many groups as the other, and is about to update a weight of theirs."""
    groups, theirs = optimizer.param_groups, other.param_groups
    weights = (id(weight) for group in theirs for weight in group["params"])
    return len(groups) == len(theirs) and first_weight(groups) in weights


def first_weight(groups: Sequence[Group]) -> int:
    """The id of the first weight that a step is about to update."""
    if params := groups[0]["params"]:
        return id(params[0])
    return next((id(group["params"][0]) for group in groups if group["params"]), 0)


def has_stock_scheduler(optimizer: Any) -> bool:
    """Whether one of torch's own schedulers has been built on it."""
    steps = (getattr(one, "step", None) for one in _layers(optimizer))
    return any(hasattr(step, "_wrapped_by_lr_sched") for step in steps)


def is_stateless(optimizer: Any) -> bool:
    inner = innermost(optimizer)
    return isinstance(inner, torch.optim.SGD) and not any(g["momentum"] for g in inner.param_groups)


def has_a_past(optimizer: Any) -> bool:
    """Whether it has made updates, here or in the run whose state it has loaded.

    Where no state can show them, the only sign is the `initial_lr` that schedulers write.
    """
    inner = innermost(optimizer)
    scheduled = [group for group in optimizer.param_groups if "initial_lr" in group]
    moved = [group["lr"] for group in scheduled if differs(group["lr"], group["initial_lr"])]
    has_stock = has_stock_scheduler(optimizer)  # Building one writes both, and may set `lr` to 0.
    if is_stateless(optimizer):
        return any(moved) if has_stock else bool(scheduled)
    may_hide_state = not type(inner).__module__.startswith("torch.optim.")
    return has_history(inner) or (may_hide_state and bool(moved) and not has_stock)


def has_history(optimizer: Any) -> bool:
    """Whether its state shows past updates. A dummy step leaves a count of 1 beside zeros."""
    for state in getattr(optimizer, "state", {}).values():
        if isinstance(state, dict) and (count := _count(state)) != 0:
            # A subclass, such as torchao's 8-bit moments, may not support reading.
            tensors = [x for x in map(_local, state.values()) if type(x) is torch.Tensor]
            if (count or 0) > 1 or (tensors and all(tensor.any() for tensor in tensors)):
                return True
    return False


def _first_state(optimizer: Any) -> dict[str, Any]:
    states = getattr(optimizer, "state", None) or {}
    each = (states.get(p) for group in optimizer.param_groups for p in group["params"])
    return next((state for state in each if isinstance(state, dict) and state), {})


def _count(state: dict[str, Any]) -> int | None:
    count = _local(state.get("step"))
    is_number = count.numel() == 1 if torch.is_tensor(count) else isinstance(count, Real)
    return int(count) if is_number else None


def counted_updates(optimizer: Any) -> int | None:
    """The optimizer's own count of its updates, if it keeps one."""
    return _count(_first_state(optimizer))


def state_sample(optimizer: Any) -> str | None:
    """A few numbers of its state, if it has one. They are text, as NaN is not equal to itself."""

    def few(value: Any) -> object:
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            return value.flatten()[:: max(value.numel() // 16, 1)].tolist()
        return value if isinstance(value, Real) else None

    state = _first_state(optimizer)
    return repr({key: few(_local(value)) for key, value in state.items()}) if state else None


def fingerprint(optimizer: Any) -> object:
    """A mark of its present state, which tells that from the state at any other update."""
    if (count := counted_updates(optimizer) or 0) > 1:  # A dummy step leaves a count of 1.
        return count
    # Each update gets a new float object as its rate, and a copy of the state keeps that object.
    group = optimizer.param_groups[0]
    rate = group.get("initial_lr") if torch.is_tensor(group["lr"]) else group["lr"]
    return state_sample(optimizer) or id(rate)


def is_dummy_step(optimizer: Any) -> bool:
    """Whether `torch.distributed.checkpoint` is making a state, with zero rates and gradients."""
    groups = optimizer.param_groups
    if any(group["lr"] != 0 for group in groups) or has_history(optimizer):
        return False
    grads = (p.grad for group in groups for p in group["params"] if p.grad is not None)
    return not any(_local(grad).any() for grad in grads)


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
def _parameters(function: Any) -> dict[str, Any]:
    """The default of each of its parameters."""
    return {name: one.default for name, one in inspect.signature(function).parameters.items()}


def divides_by_rate(optimizer: Any, group: Group, compiled: bool) -> bool:
    """Whether a rate of 0 would put NaN into the weights that have had no gradient yet.

    torch's single-tensor Adam divides by the rate if it is capturable, differentiable or compiled.
    """
    may_be_single = not (group.get("foreach") or group.get("fused"))
    divides = compiled or group.get("capturable") or group.get("differentiable")
    return isinstance(optimizer, torch.optim.Adam) and may_be_single and bool(divides)


def _local(value: Any) -> Any:
    # Each rank looks at its own shard only, so no collective is started.
    return value.to_local() if hasattr(value, "to_local") else value


def uses_cuda(optimizer: Any) -> bool:
    return any(p.is_cuda for group in optimizer.param_groups for p in group["params"][:1])


def default_rate(optimizer: Any) -> float | None:
    """The rate that this optimizer gives a group that has none."""
    rate = getattr(optimizer, "defaults", {}).get("lr")
    return plain(rate) if isinstance(rate, Real | torch.Tensor) else None


def is_placeholder(rate: float, optimizer: Any) -> bool:
    """Whether people leave or write this `lr` when the scheduler is to supply the rate."""
    return rate in (0, 1, _parameters(type(innermost(optimizer)).__init__).get("lr"))


def differs(found: Any, expected: Any) -> bool:
    """Whether two settings differ by more than the rounding of a tensor, float32 at the finest."""
    if found is None or expected is None:
        return found is not expected
    dtype = found.dtype if torch.is_tensor(found) and found.is_floating_point() else torch.float32
    grid = torch.finfo(dtype)
    relative, absolute = max(grid.eps, 1e-6), max(grid.tiny * grid.eps, 1e-37)
    return not math.isclose(float(found), float(expected), rel_tol=relative, abs_tol=absolute)


def copied(value: Any) -> Any:
    """A snapshot of a setting. A tensor is cloned, because the next write fills it in place."""
    return value.clone() if torch.is_tensor(value) else value


def plain(value: Any) -> float:
    """A hyperparameter as the number that was typed: a float32 tensor of 0.1 gives 0.1."""
    if not isinstance(value, torch.Tensor):
        return scalars.non_negative("an optimizer's setting", 0.0 if value is None else value)
    exact = value.item()
    shortest = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    return next((x for x in shortest if torch.tensor(x, dtype=value.dtype).item() == exact), exact)
