import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lrsched
from lrsched import ScheduleError, ScheduleWarning, from_config
from lrsched.dialects import read_config
from tests.dialects.real_torch import quietly
from tests.dialects.support import assert_rates

UPDATES = 90
COSINE = {"init_value": 0, "peak_value": 1e-3, "warmup_steps": 10, "decay_steps": 80}
LINEAR = {"type": "linear_schedule", "init_value": 1.0, "end_value": 0.0, "transition_steps": 9}


def build(config):
    options = {key: value for key, value in config.items() if key != "type"}
    if "schedules" in options:
        options["schedules"] = [build(member) for member in options["schedules"]]
    return getattr(optax.schedules, config["type"])(**options)


def formula(config):
    """Optax's own code in float64, with arithmetic that the compiler has not rearranged."""
    with jax.enable_x64(True):
        options = {"xla_disable_hlo_passes": "algsimp", "xla_backend_optimization_level": 0}
        rates = jax.jit(jax.vmap(build(config)), compiler_options=options)
        return np.asarray(rates(np.arange(UPDATES, dtype=np.float64)))


def random_configs(rng):
    start, end, peak = rng.uniform(0, 0.1), rng.choice([0.0, 0.01, 0.3]), rng.uniform(0.1, 1)
    steps, warmup = rng.choice([rng.randint(1, 70), 12.5]), rng.choice([0, 2.5, rng.randint(1, 20)])
    power = rng.choice([0, 0.5, 1, 1, 3])
    begin = {"transition_begin": rng.choice([-2, 0, 7])}
    scales = {rng.randint(0, 70): rng.choice([0.5, 3.0, 0.1]) for _ in range(rng.randint(0, 4))}
    line = {"init_value": peak, "end_value": end, "transition_steps": steps, **begin}
    rise = {"init_value": start, "peak_value": peak, "warmup_steps": warmup}
    cosine = {**rise, "decay_steps": warmup + steps, "end_value": end, "exponent": power}
    decay = {
        "transition_steps": steps,
        "decay_rate": rng.choice([0.5, 0.9, 1.0, 1.02]),
        "staircase": rng.random() < 0.5,
        "end_value": rng.choice([None, 0.05, 2.0]),
        **begin,
    }
    cycle = {"transition_steps": steps, "peak_value": peak, "pct_start": rng.choice([0.29, 0, 0.5])}
    configs = {
        "constant_schedule": {"value": peak},
        "linear_schedule": line,
        "polynomial_schedule": {**line, "power": power},
        "piecewise_constant_schedule": {"init_value": peak, "boundaries_and_scales": scales},
        "piecewise_interpolate_schedule": {
            "interpolate_type": rng.choice(["linear", "cosine"]),
            "init_value": peak,
            "boundaries_and_scales": scales or None,
        },
        "exponential_decay": {"init_value": peak, **decay},
        "cosine_decay_schedule": {"init_value": peak, "decay_steps": steps, "alpha": end},
        "linear_onecycle_schedule": {**cycle, "pct_final": rng.choice([0.85, 0.4, 1])},
        "cosine_onecycle_schedule": {**cycle, "div_factor": 10, "final_div_factor": 100},
        "warmup_constant_schedule": rise,
        "warmup_cosine_decay_schedule": cosine,
        "warmup_exponential_decay_schedule": {**rise, **decay},
        "sgdr_schedule": {"cosine_kwargs": [cosine, {**cosine, "peak_value": 0.0}, COSINE]},
    }
    configs = [{"type": name, **options} for name, options in configs.items()]
    for _ in range(2):
        members, boundaries = rng.sample(configs, 3), [rng.randint(0, 60) for _ in range(2)]
        configs.append({"type": "join_schedules", "schedules": members, "boundaries": boundaries})
    return configs


@pytest.mark.parametrize("seed", range(5))
def test_random_configs_match_optax(seed):
    for config in random_configs(random.Random(seed)):
        assert_rates(quietly(from_config, config), formula(config), note=config)


def test_the_rate_that_a_real_optimizer_applies():
    config = {"type": "warmup_cosine_decay_schedule", **COSINE}
    sgd = optax.sgd(build(config))

    def update(state, _):
        change, state = sgd.update(jnp.ones(()), state)
        return state, -change

    _, rates = jax.lax.scan(update, sgd.init(jnp.zeros(())), length=UPDATES)
    assert_rates(from_config(config), rates.tolist(), tolerance=1e-6)


@pytest.mark.parametrize(
    "source",
    [
        {"schedule": {"name": "warmup_cosine_decay_schedule", "kwargs": COSINE}, "seed": 1},
        {"_target_": "optax.schedules.warmup_cosine_decay_schedule", **COSINE},
        {
            "optimizer": {
                "_target_": "optax.adamw",
                "learning_rate": {"_target_": "optax.warmup_cosine_decay_schedule", **COSINE},
            }
        },
        {"type": "warmup_cosine_decay_schedule", **COSINE, "peak_value": None, "lr": 1e-3},
    ],
)
def test_the_forms_that_people_hold(source):
    assert read_config(source).trainer == "optax"
    assert from_config(source) == lrsched.warmup_cosine(1e-3, 80, 10)


def test_boundaries_may_be_text_as_json_has_them():
    config = {"init_value": 1, "boundaries_and_scales": {"10": 0.5, "2": 0.5}}
    schedule = from_config({"type": "piecewise_constant_schedule", **config})
    assert [schedule(k) for k in (1, 2, 9, 10)] == [1, 0.5, 0.5, 0.25]


def test_base_lr_replaces_the_peak_and_total_ends_the_run():
    config = {
        "type": "exponential_decay",
        "init_value": 1,
        "transition_steps": 1,
        "decay_rate": 0.5,
    }
    assert_rates(from_config(config, base_lr=8, total=2), [8, 4, 2, 2, 2])
    with pytest.raises(ScheduleError, match="base_lr=8.0 has no meaning"):
        from_config({"type": "sgdr_schedule", "cosine_kwargs": [COSINE]}, base_lr=8)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**LINEAR, "transition_steps": 0}, "transition_steps=0"),
        (
            {
                "type": "warmup_constant_schedule",
                "init_value": 0.5,
                "peak_value": 1,
                "warmup_steps": 0,
            },
            "stays at init_value=0.5",
        ),
        (
            {"type": "exponential_decay", "init_value": 1, "transition_steps": 5, "decay_rate": 0},
            "decay_rate=0",
        ),
        (
            {"type": "exponential_decay", "init_value": 1, "transition_steps": 0, "decay_rate": 2},
            "transition_steps=0",
        ),
        (
            {
                "type": "cosine_onecycle_schedule",
                "transition_steps": 9,
                "peak_value": 1,
                "pct_start": 1,
            },
            "same update",
        ),
        ({"type": "join_schedules", "schedules": [LINEAR] * 3, "boundaries": [4]}, "surplus"),
    ],
)
def test_quirks_are_kept_and_reported(config, message):
    with pytest.warns(ScheduleWarning, match=message):
        assert_rates(from_config(config), formula(config))


def nested(depth):
    members = [nested(depth - 1)] * 10 if depth > 1 else [LINEAR] * 10
    return {"type": "join_schedules", "schedules": members, "boundaries": list(range(1, 10))}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "optax.contrib.reduce_on_plateau"}, "driven by a metric"),
        ({**LINEAR, "power": 2}, "power=2"),
        ({**LINEAR, "init_value": None}, "init_value is missing"),
        ({**LINEAR, "end_value": -1}, "end_value=-1"),
        ({"type": "warmup_cosine_decay_schedule", **COSINE, "decay_steps": 10}, "includes warmup"),
        ({"type": "join_schedules", "boundaries": []}, "schedules is missing"),
        ({"type": "sgdr_schedule"}, "cosine_kwargs is missing"),
        (
            {"type": "piecewise_constant_schedule", "init_value": 1, "boundaries_and_scales": [1]},
            "not a mapping",
        ),
        (nested(8), "limit of 32 levels or 10,000 sections"),
    ],
)
def test_what_cannot_be_imported_is_an_error(config, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(config)
