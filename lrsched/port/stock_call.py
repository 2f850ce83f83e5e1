"""Writing out the call of stock Optax that does what some chains do."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax

from lrsched.builders.parts import constant
from lrsched.ir.encode import to_dict
from lrsched.ir.schedule import Schedule
from lrsched.port.description import CLIP, DECAY, SLOTS, Chain, Chains, grouped
from lrsched.port.layout import Layout
from lrsched.port.leaves import Leaves

# The steps before the rate, and the optimizer that consists of them.
_ALIASES: dict[tuple[str, ...], tuple[str, dict[str, Any]]] = {
    (): ("sgd", {}),
    ("trace",): ("sgd", {}),
    ("scale_by_adam",): ("adam", {}),
    ("scale_by_adam", DECAY): ("adamw", {}),
    ("scale_by_adamax",): ("adamax", {}),
    ("scale_by_adadelta",): ("adadelta", {}),
    ("scale_by_rss",): ("adagrad", {"eps": 0.0}),
    ("scale_by_rms",): ("rmsprop", {"eps_in_sqrt": False}),
    ("scale_by_stddev",): ("rmsprop", {"eps_in_sqrt": False, "centered": True}),
}
_ONLY_IN_TORCH = ("dampening", "pauses_at_momentum_0", "eps_outside_root", "lr_decay")


class _Code(str):
    """Text that is written without quotes."""

    __repr__ = str.__str__


def stock_call(chains: Chains, layout: Layout, is_steered: bool) -> str | None:
    members = Leaves(layout).members

    def for_leaves(values: Mapping[str, Any]) -> Any:
        each = [values[names[0]] for names in members.values()]
        return jax.tree.unflatten(jax.tree.structure(layout.abstract), each)

    if any(chains[name] != chains[names[0]] for names in members.values() for name in names):
        return None
    clipping = [step for chain in chains.values() for step in chain if step.name == CLIP][:1]
    alike = grouped({name: chain[len(clipping) :] for name, chain in chains.items()})
    calls = [_call(chain, is_steered, {}) for chain, _ in alike]
    for (chain, names), (other, _) in itertools.permutations(alike, 2) if len(alike) == 2 else ():
        if other == tuple(step for step in chain if step.name != DECAY):
            mask = for_leaves({name: name in names for name in chains})
            calls = [_call(chain, is_steered, {"mask": mask})]
    if None in calls:
        return None
    if len(calls) > 1:
        labels = for_leaves({name: i for i, (_, names) in enumerate(alike) for name in names})
        calls = [_Code(f"optax.partition({dict(enumerate(calls))}, {labels})")]
    for step in clipping:
        clip = _written(CLIP, step.options)
        if not all(chains.values()):  # A frozen weight is no part of torch's norm.
            clip = f"optax.masked({clip}, {for_leaves({k: bool(v) for k, v in chains.items()})})"
        return f"optax.chain({clip}, {calls[0]})"
    return str(calls[0])


def _call(chain: Chain, is_steered: bool, mask: Mapping[str, Any]) -> _Code | None:
    if not chain:
        return _Code("optax.set_to_zero()")
    *steps, rate = chain
    before = []
    if steps and steps[0].name == DECAY:  # torch adds it to the gradient.
        before, steps, mask = [_written(DECAY, {**steps[0].options, **mask})], steps[1:], {}
    if (names := tuple(step.name for step in steps)) not in _ALIASES or rate.options["sign"] > 0:
        return None
    name, options = _ALIASES[names]
    for step in steps:
        if len(step.slots) < len(SLOTS[step.name]) or any(map(step.options.get, _ONLY_IN_TORCH)):
            return None
        own = {key: value for key, value in step.options.items() if key not in _ONLY_IN_TORCH}
        if step.name == "trace":
            own["momentum"] = own.pop("decay")
        options = own | options
    size = rate.options["step_size"]
    schedules_more = any(isinstance(value, Schedule) for value in options.values())
    if not isinstance(size, Schedule):  # The scheduler leaves this group's rate alone.
        if schedules_more:
            return None
        call = _written(name, {"learning_rate": size, **options, **mask})
    elif is_steered or schedules_more:
        listed = ", ".join(f"{k}={_value(v)!r}" for k, v in {**options, **mask}.items())
        call = f"steered(optax.{name}, {_value(size)}, {listed})"
    else:
        size = size(0) if size == constant(size(0)) else size
        call = _written(name, {"learning_rate": size, **options, **mask})
    return _Code(f"optax.chain({before[0]}, {call})" if before else call)


def _written(name: str, options: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return f"lrsched.to_optax({_value(value)})" if isinstance(value, Schedule) else repr(value)

    return f"optax.{name}({', '.join(f'{key}={text(value)}' for key, value in options.items())})"


def _value(value: Any) -> Any:
    return _Code(f"lrsched.from_dict({to_dict(value)})") if isinstance(value, Schedule) else value
