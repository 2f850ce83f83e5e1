"""torch's groups as chains of Optax's steps, and chains as the groups that run them in torch.

One table says what each of torch's optimizers is in Optax's words. It serves in both directions:
to find torch's own class for some chains, each class is given their options, and is taken only if
it translates back into those very chains.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lrsched.builders.parts import constant
from lrsched.ir.bounds import bounds
from lrsched.ir.schedule import Schedule, lowered
from lrsched.numeric.limits import LAST_COUNT
from lrsched.port.description import (
    CLIP,
    DECAY,
    SCALE,
    SLOTS,
    Chain,
    Chains,
    Step,
    TorchGroup,
    grouped,
    rate_of,
    simplified,
)
from lrsched.port.differences import differences

OURS = "ChainOptimizer"
parsed = functools.lru_cache(1024)(json.loads)  # Its groups hold JSON, which each update reads.


class _Rule(NamedTuple):
    step: str
    options: Mapping[str, str]  # The step's options, each with torch's name for it.
    fixed: Mapping[str, Any] = {}  # Those that torch has no choice in. The rest are 0 or off.
    slots: tuple[str, ...] = ()  # torch's keys for `SLOTS[step]`, if they hold the same numbers.


_BETAS = {"b1": "beta1", "b2": "beta2"}
_ADAM = _Rule("scale_by_adam", _BETAS | {"eps": "eps"}, slots=("exp_avg", "exp_avg_sq"))
_TRACE = _Rule(
    "trace",
    {"decay": "momentum", "nesterov": "nesterov", "dampening": "dampening"},
    slots=("momentum_buffer",),
)
_RMS = _Rule("scale_by_rms", {"decay": "alpha", "eps": "eps"}, slots=("square_avg",))
_AMSGRAD = _Rule(
    "scale_by_amsgrad",
    _ADAM.options,
    {"bias_correction_mu": True, "bias_correction_nu": "after the maximum"},
)
STOCK = {
    "SGD": _TRACE,
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adamax": _Rule("scale_by_adamax", _ADAM.options, slots=("exp_avg", "exp_inf")),
    "Adadelta": _Rule(
        "scale_by_adadelta", {"rho": "rho", "eps": "eps"}, slots=("square_avg", "acc_delta")
    ),
    "RMSprop": _RMS,
    "NAdam": _Rule(
        "scale_by_adam", {**_ADAM.options, "momentum_decay": "momentum_decay"}, {"nesterov": True}
    ),
    "RAdam": _Rule("scale_by_radam", _BETAS | {"eps_before_correction": "eps"}, {"threshold": 5}),
    "Adagrad": _Rule(
        "scale_by_rss",
        {"eps_outside_root": "eps"} | {k: k for k in ("initial_accumulator_value", "lr_decay")},
        slots=("sum",),
    ),
    "Adafactor": _Rule("torch.optim.Adafactor", {k: k for k in ("beta2_decay", "eps", "d")}),
    "Muon": _Rule(
        "scale_by_muon",
        {"beta": "momentum", "ns_coeffs": "ns_coefficients"}
        | {key: key for key in ("ns_steps", "eps", "nesterov")},
        {"iterates_in": "bfloat16", "lacks_bias_correction": True},
    ),
}
# With the other classes, Optax's defaults are out of reach, or a gradient of 0 gives NaN.
_WORTH_TRYING = ("SGD", "Adam", "AdamW", "Adamax", "Adadelta", "RMSprop")


def chains_of(
    groups: Sequence[TorchGroup], names: Sequence[str], max_norm: float | None = None
) -> Chains:
    """The chain of each of these weights. `max_norm` is what the torch loop clips to."""
    clipping = [] if max_norm is None else [Step(CLIP, {"max_norm": max_norm}, place=-1)]
    chains: dict[str, Chain] = dict.fromkeys(names, ())
    for group in groups:
        chains |= dict.fromkeys(group.trained, simplified([*clipping, *_steps(group)]))
    return chains


def steps_of(group: Mapping[str, Any]) -> list[Step]:
    """The steps of a group of ours, with the values that its options have now."""
    return [
        Step(name, {option: group[key] for option, key in keys.items()}, *rest)
        for name, keys, *rest in parsed(group["steps"])
    ]


def _steps(group: TorchGroup) -> Iterator[Step]:
    kind, options = group.kind, group.options
    if kind == OURS:
        yield from steps_of(options)
        return
    decay = Step(DECAY, {"weight_decay": options["weight_decay"]})
    is_decoupled = options.get("decoupled_weight_decay", kind in ("AdamW", "Adafactor", "Muon"))
    if options.get("maximize"):
        yield Step(SCALE, {"step_size": 1.0, "sign": -1})
    if not is_decoupled:
        yield decay
    for rule in _rules(kind, options):
        given = {name: options.get(key, 0) for name, key in rule.options.items()}
        slots = dict(zip(SLOTS.get(rule.step, ()), rule.slots, strict=False))
        yield Step(rule.step, {**given, **rule.fixed}, slots=slots)
    if is_decoupled:
        yield decay
    yield Step(SCALE, {"step_size": options["lr"], "sign": -1}, place=1)


def _rules(kind: str, options: Mapping[str, Any]) -> list[_Rule]:
    """The class's rule, and what some of its options make of that."""
    rule, trace, momentum = STOCK[kind], _TRACE, options.get("momentum")
    if isinstance(momentum, Schedule) and not bounds(lowered(momentum).pieces, 0, LAST_COUNT)[0]:
        trace = trace._replace(fixed={"pauses_at_momentum_0": True})
    match kind:
        case "SGD":
            return [trace]
        case "Adam" | "AdamW" if options.get("amsgrad"):
            return [_AMSGRAD]
        case "RMSprop" if options.get("centered"):
            return [rule._replace(step="scale_by_stddev", slots=("grad_avg", "square_avg")), trace]
        case "RMSprop":
            return [rule, trace]
        case "Muon":
            rms = 0.2 if options["adjust_lr_fn"] == "match_rms_adamw" else None
            fixed = {
                "consistent_rms": rms,
                "unclamped": "unclamped" in str(options["adjust_lr_fn"]),
            }
            return [rule, _Rule("scale_by_shape", {}, fixed)]
    return [rule]


def groups_for(chains: Chains, leaves: Callable[[Chain, Sequence[str]], Any]) -> list[TorchGroup]:
    """Groups that run these chains: of torch's own class if one is exact, or else of ours.

    `leaves` gives the JAX layout of some weights, if their chain needs it.
    """
    alike = grouped({name: chain for name, chain in chains.items() if chain})
    for kind in _WORTH_TRYING:
        groups = [TorchGroup(kind, _guessed(kind, chain), names) for chain, names in alike]
        if not differences(chains_of(groups, list(chains)), chains):
            return groups
    return [TorchGroup(OURS, _ours(chain, leaves(chain, names)), names) for chain, names in alike]


def _guessed(kind: str, chain: Chain) -> dict[str, Any]:
    options = {"weight_decay": 0.0, "lr": _rate(chain)}
    if centered := any(step.name == "scale_by_stddev" for step in chain):
        options["centered"] = centered
    for step in chain:
        for rule in [_Rule(DECAY, {"weight_decay": "weight_decay"}), *_rules(kind, options)]:
            if rule.step == step.name:
                options |= {
                    rule.options[k]: v for k, v in step.options.items() if k in rule.options
                }
    return options


def _ours(chain: Chain, leaves: Any) -> dict[str, Any]:
    """The options of a group of ours. In its steps, each option is the key that holds it."""
    options: dict[str, Any] = {"lr": _rate(chain), "leaves": json.dumps(leaves)}
    steps, slots = [], set[str]()
    for step in chain:
        keys = {"step_size": "lr"} if step is rate_of(chain) else {}
        for name in step.options:
            if name not in keys:
                key = _BETAS.get(name, name)
                keys[name] = f"{key}_{step.place}" if key in options else key
                options[keys[name]] = step.options[name]
        kept = {
            name: f"{name}_{step.place}" if name in slots else name for name in SLOTS[step.name]
        }
        slots.update(kept)
        steps.append([step.name, keys, step.place, kept])
    return options | {"steps": json.dumps(steps)}


def _rate(chain: Chain) -> Schedule:
    rate = rate_of(chain).options["step_size"]
    return rate if isinstance(rate, Schedule) else constant(rate)
