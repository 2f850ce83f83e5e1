"""Seeded random options, groups and schedules for each optimizer that has a twin."""

import random

import torch

import lrsched as lr

EPS = [1e-8, 1e-6, 1e-3]
SWITCH = [False, True]
ADAM = {"betas": [(0.9, 0.999), (0.8, 0.95), (0.0, 0.9)], "eps": EPS, "foreach": SWITCH}
DECOUPLED = {**ADAM, "decoupled_weight_decay": SWITCH}
# The peak rate, the choices for each option, and the options that may have a schedule.
OPTIONS = {
    "SGD": (
        0.03,
        {"momentum": [0, 0.5, 0.9], "dampening": [0, 0.3], "foreach": SWITCH},
        "momentum",
    ),
    "Adam": (3e-3, {**DECOUPLED, "amsgrad": SWITCH}, "beta1 beta2"),
    "AdamW": (3e-3, {**ADAM, "amsgrad": SWITCH}, "beta1 beta2"),
    "Adamax": (3e-3, ADAM, "beta1 beta2"),
    "NAdam": (3e-3, {**DECOUPLED, "momentum_decay": [4e-3, 0.1]}, "beta1 beta2"),
    "RAdam": (3e-3, DECOUPLED, "beta1 beta2"),
    "Adagrad": (
        0.03,
        {"lr_decay": [0, 0.01], "initial_accumulator_value": [0, 0.1], "eps": EPS},
        "",
    ),
    "Adadelta": (1.0, {"rho": [0.9, 0.5], "eps": [1e-6, 1e-5], "foreach": SWITCH}, "rho"),
    "RMSprop": (
        1e-3,
        {"alpha": [0.99, 0.9], "eps": EPS, "momentum": [0, 0.7], "centered": SWITCH},
        "alpha",
    ),
    "Adafactor": (
        0.1,
        {"beta2_decay": [-0.8, -0.5], "eps": [(None, 1e-3), (0.02, 0.3)], "d": [1, 1.2]},
        "",
    ),
    "Muon": (
        0.01,
        {
            "momentum": [0.95, 0.5],
            "nesterov": SWITCH,
            "ns_steps": [5, 3],
            "ns_coefficients": [(3.4445, -4.775, 2.0315), (2, -1.5, 0.5)],
            "adjust_lr_fn": [None, "original", "match_rms_adamw"],
        },
        "momentum",
    ),
}


def case(name, seed):
    """A `make` for `rig.Run`, and the options for that."""
    draw = random.Random(f"{name} {seed}")
    peak, choices, schedulable = OPTIONS[name]
    maximize = name != "Muon" and draw.random() < 0.3
    driven = [key for key in ["weight_decay", *schedulable.split()] if draw.random() < 0.3]

    def options():
        drawn = {key: draw.choice(values) for key, values in choices.items()}
        if name == "SGD" and drawn["momentum"] and not drawn["dampening"]:
            drawn["nesterov"] = draw.choice(SWITCH)
        return drawn | {"weight_decay": draw.choice([0, 0.01, 0.1])}

    groups = [options() | {"lr": peak}, options() | {"lr": peak * draw.choice([1, 0.3])}]
    defaults = groups[0] | ({"maximize": True} if maximize else {})
    rate = draw.choice([lr.warmup_cosine(peak, 200, 20), lr.wsd(peak, 200, 5, decay=50)])
    curves = [lr.ramp(0.6, 0.95, 150), lr.ramp(0.9, 0.7, 200, "cosine")]
    schedules = {"lr": rate} | {
        key: [lr.ramp(0, 0.1, 100), None] if key == "weight_decay" else curves for key in driven
    }

    def make(model):
        weights = [
            [w for w in layer.parameters() if name != "Muon" or w.ndim == 2] for layer in model[::2]
        ]
        given = [group | {"params": some} for group, some in zip(groups, weights, strict=True)]
        optimizer = getattr(torch.optim, name)(given, **defaults)
        if name == "Muon":
            model[0].bias.requires_grad = model[2].bias.requires_grad = False
        return optimizer, lr.to_torch(schedules, optimizer)

    return make, {"sign": -1 if maximize else 1, "max_norm": draw.choice([None, 0.3])}
