import importlib
import importlib.util
import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from lrsched import ScheduleError, ScheduleWarning, from_config
from lrsched.dialects import read_config
from tests.dialects.real_torch import optimizer, quietly
from tests.dialects.support import assert_rates

RUN = {"sched": "cosine", "lr": 1.0, "epochs": 20, "warmup_epochs": 0, "updates_per_epoch": 1}


@pytest.fixture
def factory(monkeypatch):
    """timm's schedulers, without running the parent package, which needs torchvision."""
    parent = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    monkeypatch.setitem(sys.modules, "timm", parent)
    return importlib.import_module("timm.scheduler.scheduler_factory")


def train(factory, config, updates_per_epoch):
    """The rate of each update, with the scheduler called as train.py calls it."""
    sgd, rates = optimizer(config["lr"]), []
    scheduler, epochs = factory.create_scheduler(SimpleNamespace(**config), sgd, updates_per_epoch)
    for epoch in range(epochs):
        for _ in range(updates_per_epoch):
            rates.append(sgd.param_groups[0]["lr"])
            sgd.step()
            if scheduler:
                scheduler.step_update(len(rates))
        if scheduler:
            scheduler.step(epoch + 1)
    return rates


def random_config(rng, kind):
    epochs = rng.randint(8, 24)
    return {
        "sched": kind,
        "lr": rng.choice([0.1, 1e-3]),
        "epochs": epochs,
        "sched_on_updates": rng.random() < 0.5,
        "warmup_epochs": rng.randint(1 if kind == "rsqrt" else 0, 3),
        "warmup_lr": rng.choice([0, 1e-5]),
        "warmup_prefix": rng.random() < 0.5,
        "min_lr": rng.choice([0, 1e-5, 5e-4]),
        "cooldown_epochs": rng.choice([0, 3]),
        "decay_epochs": rng.choice([0.3, 0.8, 1.1, 2.4, 4]),
        "decay_milestones": sorted(rng.choices(range(epochs), k=3)),
        "decay_rate": rng.choice([0.1, 0.97, 2.0]),
        "lr_cycle_mul": rng.choice([1.0, 1.0, 2.0, 3.0, 1.5, 1.1, 0.9]),
        "lr_cycle_decay": rng.choice([0.1, 0.5, 1.0]),
        "lr_cycle_limit": rng.randint(1, 4),
        "lr_k_decay": rng.choice([1.0, 1.0, 0.5, 2.0]),
        "lr_decay_fn": rng.choice([None, "linear", "1-sqrt", "cosine", "power", "exp"]),
        "lr_stable_timescale": rng.choice([None, 2.5]),
        "lr_noise": rng.choice([None, None, [0.0], [0.42, 0.9]]),
        "lr_noise_std": rng.choice([1.0, 0.2]),
        "seed": rng.randrange(100),
    }


@pytest.mark.peers
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "kind", ["cosine", "tanh", "poly", "step", "multistep", "wsd", "rsqrt", "constant", "none"]
)
def test_random_configs_match_timm(factory, kind, seed):
    rng = random.Random(f"{kind}{seed}")
    for _ in range(10):
        config, updates_per_epoch = random_config(rng, kind), rng.randint(1, 4)
        expected = train(factory, config, updates_per_epoch)
        schedule = quietly(from_config, config, total=len(expected))
        assert_rates(schedule, expected, note=config)
        assert schedule.total == len(expected)


def half_cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


def cooled(t, shape):
    return shape(max(t - 15, 0) / 5)


@pytest.mark.parametrize(
    ("changes", "formula"),
    [
        ({"min_lr": 0.1, "cooldown_epochs": 3}, lambda t: 0.1 + 0.9 * half_cosine(min(t / 20, 1))),
        ({"lr_k_decay": 2}, lambda t: half_cosine((t / 20) ** 2)),
        ({"warmup_epochs": 4, "warmup_lr": 0}, lambda t: t / 4 if t < 4 else half_cosine(t / 20)),
        (
            {"warmup_epochs": 4, "warmup_lr": 0, "warmup_prefix": True},
            lambda t: t / 4 if t < 4 else half_cosine((t - 4) / 20),
        ),
        (
            {"lr_cycle_limit": 2, "lr_cycle_mul": 2, "lr_cycle_decay": 0.5, "min_lr": 0.1},
            lambda t: (
                0.1 + (0.9 * half_cosine(t / 20) if t < 20 else 0.4 * half_cosine(t / 40 - 0.5))
            ),
        ),
        ({"sched": "poly"}, lambda t: (1 - t / 20) ** 0.1),
        ({"sched": "poly", "decay_rate": 0}, lambda t: 1),
        ({"sched": "tanh"}, lambda t: (1 - math.tanh(t / 2 - 7)) / 2 if t else 1),
        (
            {"sched": "tanh", "warmup_epochs": 14, "warmup_lr": 0},
            lambda t: t / 28 if t < 14 else (1 - math.tanh(t / 2 - 7)) / 2,
        ),
        ({"sched": "step", "decay_epochs": 2.4, "decay_rate": 0.9}, lambda t: 0.9 ** (t // 2.4)),
        ({"sched": "step", "decay_epochs": 0.8, "decay_rate": 0.9}, lambda t: 0.9 ** (t // 0.8)),
        ({"sched": "multistep", "decay_milestones": [10]}, lambda t: 1 if t < 9 else 0.1),
        ({"sched": "wsd", "decay_epochs": 0.25}, lambda t: cooled(t, lambda p: 1 - p**0.5)),
        (
            {"sched": "rsqrt", "decay_epochs": 5, "lr_stable_timescale": 2},
            lambda t: (1 + t / 2) ** -0.5 * cooled(t, lambda p: 1 - p),
        ),
        (
            {"sched": "rsqrt", "decay_epochs": 5, "lr_stable_timescale": 2, "min_lr": 0.32},
            lambda t: 0.32 + max((1 + t / 2) ** -0.5 - 0.32, 0) * cooled(t, lambda p: 1 - p),
        ),
        ({"sched": "constant", "warmup_epochs": 2, "warmup_lr": 0}, lambda t: min(t / 2, 1)),
        ({"sched": "none", "warmup_epochs": 2}, lambda t: 1),
    ],
)
def test_each_type_against_its_formula(changes, formula):
    schedule = from_config({**RUN, **changes})
    assert schedule.total >= 20
    assert_rates(schedule, [formula(t) for t in range(schedule.total)])


def test_the_clock_is_epochs_unless_asked():
    command = "train.py /data --sched cosine --lr 1 --epochs 4 --warmup-epochs 0 --model resnet50"
    assert read_config(command, total=12).trainer == "timm"
    assert_rates(from_config(command, total=12), [half_cosine(k // 3 / 4) for k in range(13)])
    smooth = from_config(f"{command} --sched-on-updates", total=12)
    assert_rates(smooth, [half_cosine(k / 12) for k in range(13)])


def test_the_arguments_of_the_factory():
    config = {"sched": "cosine", "num_epochs": 2, "cycle_limit": 2, "step_on_epochs": False}
    expected = [0.1 ** (k // 6) * half_cosine(k % 6 / 6) for k in range(12)]
    assert_rates(from_config({**config, "updates_per_epoch": 3}, base_lr=1.0), expected)


def test_noise_is_drawn_as_torch_draws_it():
    config = {**RUN, "sched": "constant", "lr_noise": [0.5, 0.6], "lr_noise_std": 0.01, "seed": 3}
    draws = [torch.randn(1, generator=torch.Generator().manual_seed(3 + t)) for t in (10, 11)]
    expected = [1] * 10 + [1 + 0.01 * draw.item() for draw in draws] + [1] * 9
    assert_rates(from_config(config), expected)


def test_a_restart_that_timm_misses():
    config = {**RUN, "epochs": 1, "lr_cycle_mul": 3, "lr_cycle_limit": 6, "lr_cycle_decay": 1}
    with pytest.warns(ScheduleWarning, match="at its step 122 and not 121"):
        schedule = from_config(config)
    assert (schedule(40), schedule(121)) == (1, 0)
    assert schedule(122) == pytest.approx(half_cosine(1 / 243))


@pytest.mark.parametrize(
    ("changes", "total", "message"),
    [
        ({"sched": "plateau"}, None, "driven by a metric"),
        ({"lr": None, "lr_base": 0.1}, None, "lr_base.*base_lr"),
        ({"updates_per_epoch": None}, None, "updates_per_epoch is not given.*pass total"),
        ({"updates_per_epoch": None, "cooldown_epochs": 3}, 40, "multiple of the 23 epochs"),
        ({}, 40, "conflicts with the 20 updates"),
        ({"lr_cycle_limit": 10**6, "lr_cycle_decay": 1}, None, "fewer cycles"),
        ({"sched": "multistep", "decay_milestones": [9, 3]}, None, "out of order"),
        ({"sched": "wsd", "decay_epochs": 90}, None, "decay_epochs=90"),
        ({"sched": "rsqrt", "decay_epochs": None}, None, "no timescale"),
        ({"lr_noise": []}, None, "lr_noise is empty"),
        ({"lr_noise": 0.5, "lr_noise_pct": 1e-5}, None, "lr_noise_std"),
        ({"warmup_steps": 500}, None, "warmup_steps=500"),
    ],
)
def test_what_cannot_be_imported_is_an_error(changes, total, message):
    with pytest.raises(ScheduleError, match=message):
        from_config({**RUN, **changes}, "timm", total=total)
