"""Optax's optimizers with random options, masks and schedules."""

import inspect
import random

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

import lrsched as lr
from lrsched.backends.optax import steered


def is_matrix(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def stacked_axes(params):
    return jax.tree.map(lambda x: MuonDimensionNumbers(-2, -1) if x.ndim > 1 else None, params)


BRANCHES = {"gate": True, "value": True, "blocks": False, "head": {"kernel": True, "bias": False}}
MASKS = [None, is_matrix, BRANCHES]
DECAYS, SWITCH = [0, 0.01, 0.1], [False, True]
ADAM = {"b1": [0.8, 0.9], "b2": [0.95, 0.999], "eps": [1e-8, 1e-3], "eps_root": [0.0, 1e-6]}
NARROW = {"mu_dtype": [None, None, jnp.bfloat16]}
ADAMW = ADAM | NARROW | {"weight_decay": DECAYS, "mask": MASKS}
OPTIONS = {
    "sgd": {"momentum": [None, 0.0, 0.9], "nesterov": SWITCH},
    "adam": ADAM | NARROW,
    "adamw": ADAMW,
    "nadam": ADAM,
    "nadamw": ADAMW,
    "amsgrad": ADAM | {"bias_correction_mu": SWITCH, "bias_correction_nu": SWITCH},
    "adamax": {key: ADAM[key] for key in ("b1", "b2", "eps")},
    "radam": ADAM | {"threshold": [5.0, 7.5], "nesterov": SWITCH},
    "adagrad": {"initial_accumulator_value": [0.0, 0.1], "eps": [1e-7, 1e-2]},
    "adadelta": {"rho": [0.9, 0.95], "eps": [1e-6, 1e-4], "weight_decay": DECAYS}
    | {"weight_decay_mask": MASKS},
    "rmsprop": {"decay": [0.9, 0.99], "eps": [1e-6, 1e-3], "initial_scale": [0.0, 1.0]}
    | dict.fromkeys(("eps_in_sqrt", "centered", "nesterov", "bias_correction"), SWITCH)
    | {"momentum": [None, 0.5]},
    "lion": {"b1": [0.9, 0.95], "b2": [0.98, 0.99], "weight_decay": DECAYS, "mask": MASKS} | NARROW,
    "lamb": ADAM | {"weight_decay": DECAYS, "mask": MASKS},
    "lars": {"weight_decay": DECAYS, "trust_coefficient": [0.1, 1.0], "eps": [0.0, 1e-3]}
    | {key: [True, is_matrix, BRANCHES] for key in ("weight_decay_mask", "trust_ratio_mask")}
    | {"momentum": [0.5, 0.9], "nesterov": SWITCH},
    "adafactor": {"min_dim_size_to_factor": [2, 4, 128], "decay_rate": [0.8, 0.5]}
    | {"decay_offset": [0, -3], "clipping_threshold": [None, 0.5, 1.0], "momentum": [None, 0.9]}
    | {"weight_decay_rate": [None, 1e-4], "weight_decay_mask": MASKS, "eps": [1e-30, 1e-6]}
    | {"multiply_by_parameter_scale": SWITCH, "factored": [True, True, False]},
    "muon": {"ns_steps": [3, 5], "beta": [0.9, 0.95], "weight_decay": DECAYS, "adam_b2": [0.95]}
    | {"ns_coeffs": [(3.4445, -4.775, 2.0315), ((3.0, -3.2, 1.2), (1.5, -0.5, 0.0))]}
    | {"nesterov": SWITCH, "adaptive": SWITCH, "consistent_rms": [None, 0.2]}
    | {"preconditioning": ["frobenius", "aol", "schatten"], "adam_weight_decay": DECAYS}
    | {"muon_weight_dimension_numbers": [None, stacked_axes]},
}
SCHEDULES = [
    lr.warmup_cosine(3e-3, 200, 20),
    lr.wsd(3e-3, 200, warmup=10, decay=80),
    lr.inverse_sqrt(3e-3, 30),
    lr.step_decay(3e-3, 45, 0.5),
]
CLIPPINGS = [None, optax.clip_by_global_norm(0.3), optax.clip(0.05), optax.clip_by_block_rms(0.02)]


def drawn(name, seed):
    choose = random.Random(f"{name} {seed}").choice
    factory = getattr(optax, name, None) or optax.contrib.muon
    known = inspect.signature(factory).parameters  # The oldest Optax lacks a few.
    options = {key: choose(values) for key, values in OPTIONS[name].items()}
    options = {key: value for key, value in options.items() if key in known}
    schedule, form = choose(SCHEDULES), choose(["plain", "number", "steered", "injected"])
    if form == "steered":
        tx = steered(factory, schedule, **options)
    elif form == "injected" and not options.get("mu_dtype"):
        static = [key for key in known if not isinstance(options.get(key), float)]
        static.remove("learning_rate")
        tx = optax.inject_hyperparams(factory, static)(lr.to_optax(schedule), **options)
    else:
        tx = factory(1e-3 if form == "number" else lr.to_optax(schedule), **options)
    clipping = choose(CLIPPINGS)
    return optax.chain(clipping, tx) if clipping else tx
