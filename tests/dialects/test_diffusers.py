import math
import random

import pytest

from lrsched import ScheduleError, ScheduleWarning, from_config, from_torch
from lrsched.dialects import read_config
from tests.dialects.real_torch import applied, optimizer, quietly
from tests.dialects.support import assert_rates

RUN = {"learning_rate": 1e-3, "lr_scheduler": "cosine", "lr_warmup_steps": 4, "max_train_steps": 16}
RULES = {"name": "piecewise_constant", "lr": 1.0, "step_rules": "0.5:6,1:2,0.1"}


def half_cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


@pytest.mark.peers
@pytest.mark.parametrize("seed", range(10))
def test_random_configs_match_diffusers(seed):
    from diffusers.optimization import SchedulerType, get_scheduler

    rng = random.Random(seed)
    for kind in [*SchedulerType] * 5:
        total = rng.randint(1, 90)
        steps = [f"{rng.random():.2f}:{rng.randint(0, 90)}" for _ in range(rng.randint(0, 4))]
        config = {
            "name": kind.value,
            "step_rules": ",".join([*steps, "0.01"]),
            "num_warmup_steps": rng.choice([0, total + 3, rng.randrange(total)]),
            "num_training_steps": total,
            "num_cycles": rng.randint(1, 30),
            "power": rng.choice([0.5, 1.0, 2.0]),
        }
        scheduler = get_scheduler(optimizer=optimizer(1e-3, 4e-3), **config)
        schedules = [quietly(from_config, {**config, "lr": 1e-3}, base_lr=4e-3)]
        if kind.value != "piecewise_constant":
            schedules.append(quietly(from_torch, scheduler, group=1))
        expected = applied(scheduler, total, group=1)
        for schedule in schedules:
            assert_rates(schedule, expected, note=config)


@pytest.mark.parametrize(
    ("changes", "factor"),
    [
        ({"lr_scheduler": "constant_with_warmup"}, lambda p: 1),
        ({"lr_scheduler": "linear"}, lambda p: 1 - p),
        ({"lr_scheduler": "cosine"}, half_cosine),
        (
            {"lr_scheduler": "cosine_with_restarts", "lr_num_cycles": 2},
            lambda p: half_cosine(2 * p % 1),
        ),
        (
            {"lr_scheduler": "polynomial", "lr_power": 2},
            lambda p: 1e-4 + (1 - 1e-4) * (1 - p) ** 2,
        ),
    ],
)
def test_each_type_against_its_formula(changes, factor):
    expected = [1e-3 * (k / 4 if k < 4 else factor((k - 4) / 12)) for k in range(16)]
    assert_rates(from_config({**RUN, **changes}), expected)


def test_a_launch_command():
    command = (
        "accelerate launch train_dreambooth.py --learning_rate=5e-6 --lr_scheduler=constant "
        "--lr_warmup_steps=0 --max_train_steps=400 --train_batch_size=1"
    )
    assert read_config(command).trainer == "diffusers"
    schedule = from_config(command)
    assert (schedule(0), schedule(399), schedule.total) == (5e-6, 5e-6, 400)


def test_step_rules_do_not_accumulate_and_follow_the_processes():
    assert_rates(from_config(RULES), [1, 1, 0.5, 0.5, 0.5, 0.5, 0.1, 0.1])
    assert_rates(from_config({**RULES, "num_processes": 2}), [1, 0.5, 0.5, 0.1])


def test_a_scaled_rate_is_given_as_base_lr():
    config = {**RUN, "lr_scheduler": "polynomial", "scale_lr": True}
    schedule = from_config(config, base_lr=8e-3)
    assert (schedule(4), schedule(16)) == (8e-3, 1e-7)


@pytest.mark.parametrize(
    ("changes", "message", "at_10"),
    [
        ({"lr_num_cycles": 3}, "ignores lr_num_cycles=3", 5e-4),
        ({"lr_power": 2}, "ignores lr_power=2", 5e-4),
        ({"lr_scheduler": "constant"}, "ignores lr_warmup_steps=4", 1e-3),
    ],
)
def test_ignored_options_are_reported(changes, message, at_10):
    with pytest.warns(ScheduleWarning, match=message):
        assert from_config({**RUN, **changes})(10) == pytest.approx(at_10)


def test_step_rules_are_not_advised_away():
    with pytest.warns(ScheduleWarning, match="ignores num_warmup_steps=4; set it to 0"):
        assert from_config({**RULES, "num_warmup_steps": 4}, "diffusers")(0) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**RUN, "max_train_steps": None}, "max_train_steps is missing.*pass total"),
        ({**RUN, "lr_warmup_steps": None}, "lr_warmup_steps is missing"),
        ({**RUN, "scale_lr": True}, "scale_lr.*base_lr"),
        ({**RUN, "lr_scheduler": "inverse_sqrt"}, "unknown"),
        ({**RUN, "lr_end": 1e-5}, "lr_end"),
        ({**RULES, "step_rules": "1,0.1"}, "not understood"),
        ({**RULES, "step_rules": "1:x,0.1"}, "a step in step_rules"),
    ],
)
def test_what_cannot_be_imported_is_an_error(config, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(config)
