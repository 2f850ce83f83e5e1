"""From live torch schedulers to their formulas. Anything without a known formula is an error.

torch's own classes keep their arguments as attributes. transformers and diffusers return a LambdaLR
instead, so their function is recognised by its name, and the arguments are taken from its partial
or closure. A name does not prove the formula, so the two are compared at a few steps.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from lrsched.builders.parts import constant
from lrsched.dialects.live.torch_replay import initial_lr
from lrsched.dialects.rules import curves, torch_cycles, torch_rules
from lrsched.dialects.rules import transformers_rules as rules
from lrsched.dialects.rules.torch_cycles import Levels
from lrsched.dialects.rules.torch_rules import Leaf, Overwriting
from lrsched.dialects.rules.torch_timeline import Chained, Sequential, Tree
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

# The helper behind each factory: transformers binds it in a partial, diffusers in a closure.
_FACTORS: dict[str, Callable[..., Schedule]] = {
    "_get_constant_lambda": constant,
    "_get_constant_schedule_with_warmup_lr_lambda": rules.constant_with_warmup,
    "_get_linear_schedule_with_warmup_lr_lambda": rules.linear,
    "_get_cosine_schedule_with_warmup_lr_lambda": rules.cosine,
    "_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda": rules.cosine_with_restarts,
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": rules.cosine_one_ahead,
    "_get_polynomial_decay_schedule_with_warmup_lr_lambda": rules.polynomial,
    "_get_inverse_sqrt_schedule_lr_lambda": rules.inverse_sqrt,
    "_get_wsd_scheduler_lambda": rules.warmup_stable_decay,
    "get_constant_schedule": constant,
    "get_constant_schedule_with_warmup": rules.constant_with_warmup,
    "get_linear_schedule_with_warmup": rules.linear,
    "get_cosine_schedule_with_warmup": rules.cosine,
    "get_cosine_with_hard_restarts_schedule_with_warmup": rules.cosine_with_restarts,
    "get_polynomial_decay_schedule_with_warmup": rules.polynomial,
}
_LENGTHS = {
    "num_warmup_steps": "warmup",
    "num_training_steps": "total",
    "num_stable_steps": "stable",
    "num_decay_steps": "decay",
}
_PROBES = 16


def read(scheduler: Any, group: int, hyperparam: str) -> Tree:
    """What the scheduler does to one parameter group."""
    name = type(scheduler).__name__
    if type(scheduler).__module__ != "torch.optim.lr_scheduler":
        raise ScheduleError(f"{name} is not one of torch's own classes")
    if name in ("CyclicLR", "OneCycleLR"):
        cycle = _cyclic if name == "CyclicLR" else _one_cycle
        return Overwriting(cycle(scheduler, group, _momentum(scheduler, group, hyperparam)))
    if hyperparam != "lr":
        raise ScheduleError(f"{name} has no formula for {hyperparam}")
    if name in ("SequentialLR", "ChainedScheduler"):
        members = [read(member, group, hyperparam) for member in scheduler._schedulers]
        if name == "ChainedScheduler":
            return Chained(members)
        milestones = [scalars.whole("a milestone", at) for at in scheduler._milestones]
        return Sequential(members, milestones, initial_lr(scheduler, group))
    base = float(scheduler.base_lrs[group])
    if name == "LambdaLR":
        return _known_lambda(scheduler.lr_lambdas[group], base)
    if name == "MultiStepLR":
        return torch_rules.MultiStepLR(base, [*scheduler.milestones.elements()], scheduler.gamma)
    if name not in torch_rules.BY_CLASS:
        raise ScheduleError(f"{name} calls a function of yours")
    # The other classes keep each argument as an attribute of the same name.
    rule = torch_rules.BY_CLASS[name]
    _, *keys = inspect.signature(rule).parameters
    return rule(base, *(getattr(scheduler, key) for key in keys))


def _momentum(scheduler: Any, group: int, hyperparam: str) -> Levels | None:
    if hyperparam == "lr":
        return None
    settings = scheduler.optimizer.param_groups[group]
    return torch_cycles.momentum_levels(settings["base_momentum"], settings["max_momentum"])


def _cyclic(scheduler: Any, group: int, momentum: Levels | None) -> Schedule:
    if scheduler._scale_fn_custom is not None:
        raise ScheduleError("CyclicLR calls your scale_fn")
    low, high = float(scheduler.base_lrs[group]), float(scheduler.max_lrs[group])
    period = curves.simplest(scheduler.total_size)
    up = min(curves.simplest(scheduler.step_ratio * scheduler.total_size), period)
    levels = momentum or Levels(low, high, low)
    return torch_cycles.cyclic(levels, up, period - up, scheduler.mode, scheduler.gamma)


def _one_cycle(scheduler: Any, group: int, momentum: Levels | None) -> Schedule:
    settings = scheduler.optimizer.param_groups[group]
    levels = momentum or Levels(
        *(float(settings[key]) for key in ("initial_lr", "max_lr", "min_lr"))
    )
    ends = [phase["end_step"] for phase in scheduler._schedule_phases[:-1]]
    return torch_cycles.one_cycle(levels, scheduler.total_steps, ends, scheduler._anneal_func_type)


def _known_lambda(factor: Any, base: float) -> Leaf:
    name, arguments = _bound_arguments(factor)
    if name not in _FACTORS:
        raise ScheduleError(f"LambdaLR calls {shown(factor)}")
    lengths = {
        ours: scalars.exact(key, arguments.pop(key))
        for key, ours in _LENGTHS.items()
        if key in arguments
    }
    rule = _FACTORS[name]
    understood = arguments.keys() & inspect.signature(rule).parameters
    curve = rule(base, **lengths, **{key: arguments[key] for key in understood})

    # Another release may have another formula, so compare at steps within the run and beyond it.
    edges = [abs(int(length)) for length in lengths.values()]
    for k in {*edges, *((sum(edges) + 1) * i // 7 for i in range(_PROBES))}:
        if not math.isclose(curve(k), base * factor(k), rel_tol=1e-9, abs_tol=1e-9 * base):
            raise ScheduleError(f"{name} differs from the known formula at step {k}")
    falls_once = rule in (rules.cosine, rules.cosine_one_ahead) and arguments["num_cycles"] == 0.5
    trough = lengths["total"] - (rule is rules.cosine_one_ahead) if falls_once else None
    return Overwriting(curve, climbs_after=trough)


def _bound_arguments(factor: Any) -> tuple[str, dict[str, Any]]:
    function = factor.func if isinstance(factor, functools.partial) else factor
    module = getattr(function, "__module__", None)
    if module == "transformers.optimization":
        return function.__name__, dict(getattr(factor, "keywords", {}))
    if module == "diffusers.optimization":
        factory = function.__qualname__.partition(".")[0]
        return factory, dict(inspect.getclosurevars(function).nonlocals)
    return "", {}
