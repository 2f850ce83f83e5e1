"""Whatever stands in a config of these six libraries, only ScheduleError comes out."""

import copy
import math
import random

import pytest

from lrsched import ScheduleError, from_config
from tests.dialects import test_keras, test_optax, test_timm, test_transformers
from tests.dialects.real_torch import quietly, random_cycle, random_tree

ODD_VALUES = [
    *(None, True, "", "x", "none", "${nowhere}", "1e-3", "1/3", b"1"),
    *([], [1], [[]], [None], [2.5, "a"], {}, {"a": 1}, {1: None}, {-1: 2}),
    *(0, 1, -1, 2, 0.5, -0.5, 0.9999999999999999, 1.0000000000000002, 1000, 5e-324, 1e-20),
    *(2**53, 10**400, 1e15, 1e29, 1e300, math.inf, math.nan),
]


def torch_config(rng):
    return {"lr": 0.1, "scheduler": rng.choice([random_tree, random_cycle])(rng)}


def transformers_config(rng):
    kind, options = rng.choice(list(test_transformers.random_options(rng, 100).items()))
    return {
        **test_transformers.RUN,
        "warmup_ratio": 0,
        **test_transformers.of_type(kind, **options),
    }


def diffusers_config(rng):
    kinds = ["linear", "cosine_with_restarts", "polynomial", "piecewise_constant"]
    lengths = {"lr_warmup_steps": 5, "max_train_steps": 50, "num_processes": 2}
    options = {"lr_power": 1, "lr_num_cycles": 3, "step_rules": "1:4,0.5", "scale_lr": False}
    return {"learning_rate": 0.1, "lr_scheduler": rng.choice(kinds), **lengths, **options}


def timm_config(rng):
    kind = rng.choice(["cosine", "tanh", "poly", "step", "multistep", "wsd", "rsqrt"])
    return {**test_timm.random_config(rng, kind), "updates_per_epoch": 3}


def keras_config(rng):
    name, options = rng.choice(
        [
            ("ExponentialDecay", {"decay_steps": 5, "decay_rate": 0.5, "staircase": True}),
            ("InverseTimeDecay", {"decay_steps": 5, "decay_rate": 0.5}),
            ("PiecewiseConstantDecay", {"boundaries": [3], "values": [1, 2]}),
            ("PolynomialDecay", {"decay_steps": 5, "power": 2, "cycle": True}),
            ("CosineDecay", {"decay_steps": 5, "warmup_target": 1, "warmup_steps": 2, "alpha": 0}),
            ("CosineDecayRestarts", {"first_decay_steps": 5, "t_mul": 2, "m_mul": 1, "alpha": 0}),
        ]
    )
    return test_keras.adam(test_keras.serialised(name, **options), gradient_accumulation_steps=2)


CONFIGS = {
    "torch": torch_config,
    "optax": lambda rng: rng.choice(test_optax.random_configs(rng)),
    "transformers": transformers_config,
    "diffusers": diffusers_config,
    "timm": timm_config,
    "keras": keras_config,
}


def slots(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from slots(data[key])


def spoiled(trainer, rng):
    config = copy.deepcopy(CONFIGS[trainer](rng))
    for _ in range(rng.randint(1, 2)):
        holder, key = rng.choice(list(slots(config)))
        holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return config


def imports_soundly(config, trainer, total):
    try:
        schedule = quietly(from_config, config, trainer, total)
    except ScheduleError:
        return False
    assert all(0 <= schedule(k) < math.inf for k in (0, 1, 7, 99, 10**6, 2**53)), config
    return True


@pytest.mark.parametrize("trainer", CONFIGS)
def test_odd_values_give_a_sound_schedule_or_a_schedule_error(trainer):
    rng = random.Random(trainer)
    outcomes = {
        imports_soundly(spoiled(trainer, rng), trainer, rng.choice([None, 100])) for _ in range(200)
    }
    assert outcomes == {True, False}


def test_importing_the_dialects_loads_no_framework(python):
    code = (
        "import sys, lrsched.dialects.trainers as r; r.dialects(); "
        "print(sorted({'numpy', 'torch', 'jax'} & set(sys.modules)))"
    )
    assert python("-c", code).stdout.strip() == "[]"
