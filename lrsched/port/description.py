"""Optimizers as plain data, which needs neither framework.

A torch optimizer is read into `TorchGroup`s, and an Optax one into a tree of `Call`s. Those are
enough to build either again, so they are what a file holds. Both then reduce to one form, in which
they can be compared: for each weight, a chain of `Step`s in Optax's words.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lrsched.ir.schedule import Schedule

# The steps of Optax that are followed, each with the arrays that it keeps for a weight.
SLOTS: dict[str, tuple[str, ...]] = {
    "add_decayed_weights": (),
    "clip": (),
    "clip_by_block_rms": (),
    "clip_by_global_norm": (),
    "ema": ("ema",),
    "identity": (),
    "scale": (),
    "scale_by_adadelta": ("e_g", "e_x"),
    "scale_by_adam": ("mu", "nu"),
    "scale_by_adamax": ("mu", "nu"),
    "scale_by_amsgrad": ("mu", "nu", "nu_max"),
    "scale_by_factored_rms": ("v_row", "v_col", "v"),
    "scale_by_lion": ("mu",),
    "scale_by_muon": ("mu",),
    "scale_by_param_block_rms": (),
    "scale_by_radam": ("mu", "nu"),
    "scale_by_rms": ("nu",),
    "scale_by_rss": ("sum_of_squares",),
    "scale_by_shape": (),
    "scale_by_stddev": ("mu", "nu"),
    "scale_by_trust_ratio": (),
    "set_to_zero": (),
    "trace": ("trace",),
}
CLIP, DECAY, SCALE = "clip_by_global_norm", "add_decayed_weights", "scale"
INJECT = "inject_hyperparams"
UNCOUNTED = ("SGD", "Muon")  # The state of these optimizers of torch's has no count of updates.
AXES = "weight_dimension_numbers"  # The one option that Optax takes for each leaf.


class TorchGroup(NamedTuple):
    """One of torch's parameter groups."""

    kind: str  # The name of its optimizer's class.
    options: Mapping[str, Any]  # A scheduled one holds its `Schedule`. A cut spares a plain rate.
    names: tuple[str, ...]  # Of its weights, in order.
    frozen: tuple[str, ...] = ()  # Those of them that are not trained.
    optimizer: int = 0  # Which of the run's optimizers it belongs to.

    @property
    def trained(self) -> list[str]:
        return [name for name in self.names if name not in self.frozen]


class TorchState(NamedTuple):
    """What a torch optimizer keeps for one weight."""

    steps: int  # Where torch keeps no count, all that matters is whether it is 0.
    slots: Mapping[str, Any]


class Call(NamedTuple):
    """A call of one of Optax's functions. Masks and labels are mappings from paths."""

    name: str
    options: Mapping[str, Any]
    inner: tuple[tuple[str, "Call"], ...] = ()  # Each with the path from this one's state to its.


@dataclass(frozen=True)
class Injected:
    """An option that is `factor` times these hyperparameters of `inject_hyperparams`."""

    factor: float
    names: tuple[str, ...]

    def at(self, hyperparams: Mapping[str, Any]) -> Any:
        return math.prod((hyperparams[name] for name in self.names), start=self.factor)


class Step(NamedTuple):
    """One step of a weight's chain. What only torch does is an option that Optax lacks.

    A step `scale` stands for the rate and any other factor. It has a `sign`, and a `step_size` that
    is never negative.
    """

    name: str
    options: Mapping[str, Any]
    place: int = 0  # Steps run in this order. Weights that share a place share a clipped norm.
    slots: Mapping[str, str] = {}  # Where its own framework keeps each of `SLOTS[name]`.
    cuts: int = 0  # How many times the multiplier of a steered run applies here.


Chain: TypeAlias = tuple[Step, ...]  # It is empty for a weight that is frozen.
Chains: TypeAlias = Mapping[str, Chain]


def chain_of(call: Call, leaf: str, dtype: str | None) -> Chain:
    """What an Optax optimizer does to the leaf with this path. Asking for its own type is idle."""
    places = itertools.count()

    def steps(call: Call, at: str, reaches: bool, injecting: Mapping[str, Any]) -> Iterator[Step]:
        name, options, inner = call
        place = next(places)  # Calls that miss this leaf count too, so that all leaves agree.
        if reaches and not inner:
            idle = {key: None for key in options if key.endswith("dtype") and options[key] == dtype}
            yield _step(call._replace(options={**options, **idle}), place, at, leaf, injecting)
        for i, (path, one) in enumerate(inner):
            inside = reaches
            if inside and name == "masked":
                inside = _of_leaf(options["mask"], leaf)
            if inside and name == "partition":
                inside = _of_leaf(options["labels"], leaf) == options["names"][i]
            yield from steps(one, at + path, inside, options if name == INJECT else injecting)

    return simplified(steps(call, "", True, {}))


def _of_leaf(values: Mapping[str, Any], path: str) -> Any:
    """A value may stand for a whole branch."""
    while path and path not in values:
        path = path.rpartition("/")[0]
    return values[path]


def _step(call: Call, place: int, at: str, leaf: str, injecting: Mapping[str, Any]) -> Step:
    options, sign, cuts = {}, 1, 0
    for key, value in call.options.items():
        factors = [value[leaf] if key == AXES else value]
        if isinstance(value, Injected):
            factors = [value.factor, *(injecting["hyperparams"][name] for name in value.names)]
            cuts += sum(name in injecting["steered"] for name in value.names)
        if key == "step_size":
            sign = (-1) ** sum(not isinstance(one, Schedule) and one < 0 for one in factors)
            factors = [one if isinstance(one, Schedule) else abs(one) for one in factors]
        options[key] = functools.reduce(_product, factors)
    if call.name == SCALE:
        options["sign"] = sign * options.get("sign", 1)
    slots = {slot: f"{at}/{slot}" for slot in (*SLOTS[call.name], "count")}
    return Step(call.name, options, place, slots, cuts)


def simplified(steps: Iterable[Step]) -> Chain:
    """The chain without the steps that do nothing, and with factors in a row made one."""
    chain: list[Step] = []
    for step in steps:
        amount = {DECAY: "weight_decay", "trace": "decay"}.get(step.name)
        if step.name == "identity" or (amount and step.options[amount] == 0):
            continue
        if step.name == "set_to_zero":  # Its gradient may still count in a norm.
            while chain and chain[-1].name != CLIP:
                chain.pop()
        if step.name == SCALE and chain and chain[-1].name == SCALE:
            last = chain.pop()
            options = {key: _product(last.options[key], one) for key, one in step.options.items()}
            step = last._replace(options=options, cuts=last.cuts + step.cuts)
        chain.append(step)
    names = [step.name for step in chain]
    if "set_to_zero" in names and DECAY not in names[(end := names.index("set_to_zero")) :]:
        if not end:  # Only a decay makes something of 0.
            return ()
        del chain[end + 1 :]
    if all(step.name != SCALE for step in chain):
        chain.append(Step(SCALE, {"step_size": 1.0, "sign": 1}, place=2**31))
    return tuple(chain)


def _product(a: Any, b: Any) -> Any:
    return a if b == 1 else b if a == 1 else a * b


def rate_of(chain: Chain) -> Step:
    """Of its factors, the one that stands for the learning rate."""

    def likeness(step: Step) -> tuple[object, ...]:
        size = step.options["step_size"]
        return step.cuts, isinstance(size, Schedule), size != 1, step.place

    return max((step for step in chain if step.name == SCALE), key=likeness)


def grouped(values: Mapping[str, Any]) -> list[tuple[Any, tuple[str, ...]]]:
    """Each distinct value, with the names that have it. The values need not be hashable."""
    distinct: list[Any] = []
    names: dict[int, list[str]] = {}
    for name, value in values.items():
        if value not in distinct:
            distinct.append(value)
        names.setdefault(distinct.index(value), []).append(name)
    return [(value, tuple(names[i])) for i, value in enumerate(distinct)]
