"""Building an Optax transformation again from the calls that were read from it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import _muon

from lrsched.backends.optax import steerable, to_optax
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import Schedule
from lrsched.port.description import AXES, INJECT, SCALE, SLOTS, Call, Injected
from lrsched.port.layout import as_text, by_path


def built(call: Call, injected: Mapping[str, Any] = {}) -> Any:
    """The transformation. Its state has the structure of the one that was read."""
    name, options, inner = call
    if name == INJECT:
        return _injecting(inner[0][1], **options)
    each = [built(one, injected) for _, one in inner]
    match name:
        case "chain":
            return optax.chain(*each)
        case "named_chain":
            return optax.named_chain(*zip((path[1:] for path, _ in inner), each, strict=True))
        case "masked":
            return optax.masked(each[0], _by_leaf(options["mask"]))
        case "partition":
            transforms = dict(zip(options["names"], each, strict=True))
            return optax.partition(transforms, _by_leaf(options["labels"]))
        case "MultiSteps":
            return optax.MultiSteps(each[0], **options)
    if name not in SLOTS:
        raise KeyError(name)
    values = {key: _value(key, value, injected) for key, value in options.items()}
    if name == SCALE and "sign" in values:
        return optax.scale_by_learning_rate(values["step_size"], flip_sign=values["sign"] < 0)
    return (getattr(optax, name, None) or getattr(_muon, name))(**values)


def _value(key: str, value: Any, injected: Mapping[str, Any]) -> Any:
    if key == AXES:
        return _by_leaf({path: _muon.MuonDimensionNumbers(*axes) for path, axes in value.items()})
    if isinstance(value, Injected):
        return value.at(injected)
    return to_optax(value) if isinstance(value, Schedule) else value


def _by_leaf(values: Mapping[str, Any]) -> Callable[[Any], Any]:
    def value(path: Any, _: Any) -> Any:
        if as_text(path) not in values:
            raise ScheduleError(
                f"params has {as_text(path)}, and the model that the optimizer was saved for does "
                "not; pass that model's weights"
            )
        return values[as_text(path)]

    def spread(tree: Any) -> Any:
        branches = values.keys() - by_path(tree)  # A mask for a whole branch shapes the state.
        return jax.tree.map_with_path(
            value, tree, is_leaf=lambda path, _: as_text(path) in branches, is_leaf_takes_path=True
        )

    return spread


def _injecting(
    inner: Call,
    hyperparams: Mapping[str, Any],
    steered: tuple[str, ...],
    hyperparam_dtype: str | None,
    weakly_typed: bool,
) -> Any:
    def factory(**values: Any) -> Any:
        weak = {key: jnp.full_like(0.0, value) for key, value in values.items()}
        return built(inner, weak if weakly_typed else values)

    only = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in hyperparams]
    vars(factory)["__signature__"] = inspect.Signature(only)
    built(inner, dict.fromkeys(hyperparams, 2))  # So that a fault shows now, and not in `init`.
    given = {k: steerable(v) if k in steered else _value(k, v, {}) for k, v in hyperparams.items()}
    dtype = float if hyperparam_dtype == "float" else hyperparam_dtype
    return optax.inject_hyperparams(factory, hyperparam_dtype=dtype)(**given)
