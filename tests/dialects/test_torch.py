import random

import pytest
import torch

import lrsched
from lrsched import ScheduleError, ScheduleWarning, from_config
from lrsched.dialects import read_config
from tests.dialects.real_torch import (
    applied,
    build,
    optimizer,
    quietly,
    random_cycle,
    random_leaf,
    random_tree,
)
from tests.dialects.support import assert_rates

# torch says this to itself when the constructor of a SequentialLR steps a nested scheduler.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

STEP = {"step_size": 3, "gamma": 0.5}
WARMUP = {"type": "LinearLR", "start_factor": 0.1, "total_iters": 10}
COSINE = {"type": "CosineAnnealingLR", "T_max": 90}
DECAY = {"type": "ExponentialLR", "gamma": 0.99}
ONE_CYCLE = {"type": "OneCycleLR", "max_lr": 0.1, "total_steps": 100}
CYCLIC = {"type": "CyclicLR", "base_lr": 0.01, "max_lr": 0.1, "step_size_up": 4}


def chain(*members):
    return {"type": "ChainedScheduler", "schedulers": list(members)}


def in_turn(milestones, *members):
    return {"type": "SequentialLR", "schedulers": list(members), "milestones": milestones}


def imported(scheduler, **options):
    return from_config({"lr": 0.1, "scheduler": scheduler}, "torch", **options)


def live(scheduler, updates):
    return applied(build(scheduler, optimizer(0.1)), updates)


@pytest.mark.parametrize("seed", range(4))
def test_random_classes_match_torch_for_ever(seed):
    rng = random.Random(seed)
    for _ in range(40):
        config = random_leaf(rng)
        assert_rates(quietly(imported, config), live(config, 120), note=config)


@pytest.mark.parametrize("seed", range(6))
def test_random_nests_match_torch(seed):
    rng, formulas = random.Random(seed), 0
    for _ in range(40):
        config = random_tree(rng, depth=rng.randint(1, 3))
        expected = live(config, 100)
        if min(expected) < -1e-15:  # torch can chain a floored cosine into negative rates.
            with pytest.raises(ScheduleError, match="negative"):
                quietly(imported, config, total=100)
            continue
        assert_rates(quietly(imported, config, total=100), expected, note=config)
        try:
            schedule = quietly(imported, config)
        except ScheduleError as error:
            assert "total=" in str(error)
        else:
            formulas += 1
            assert_rates(schedule, expected, note=config)
    assert formulas > 25


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("hyperparam", "key", "kind"),
    [
        ("lr", "lr", torch.optim.SGD),
        ("momentum", "momentum", torch.optim.SGD),
        ("beta1", "betas", torch.optim.Adam),
    ],
)
def test_random_cycles_match_torch(seed, hyperparam, key, kind):
    rng = random.Random(seed)
    for _ in range(30):
        config = random_cycle(rng)
        scheduler = build(config, optimizer(1.0, kind=kind))
        expected = applied(scheduler, config.get("total_steps", 100), key=key)
        assert_rates(from_config(config, hyperparam=hyperparam), expected, note=config)


@pytest.mark.parametrize(
    "config",
    [
        in_turn([10], WARMUP, ONE_CYCLE),
        in_turn([20], ONE_CYCLE, DECAY),
        in_turn([20], CYCLIC, DECAY),
        in_turn([20], DECAY, CYCLIC),
        in_turn([4], DECAY, {"type": "ConstantLR", "total_iters": 0}),
        in_turn([4], {"type": "ConstantLR", "factor": 0, "total_iters": 9}, DECAY),
        {"type": "CosineAnnealingLR", "T_max": 100.5},
        {**CYCLIC, "step_size_down": 0},
    ],
)
def test_rare_arrangements_match_torch(config):
    assert_rates(imported(config, total=100), live(config, 100))


def test_warmup_then_cosine_is_two_plain_ramps():
    schedule = imported(in_turn([10], WARMUP, COSINE), total=100)
    assert schedule == lrsched.warmup_cosine(0.1, 100, 10, start=0.1 * 0.1)


def test_cosine_climbs_back_unless_the_run_ends():
    with pytest.warns(ScheduleWarning, match="floor at update 100 and then climbs back"):
        schedule = imported(in_turn([10], WARMUP, COSINE))
    assert schedule(190 + 180 * 10**9) == 0.1
    assert imported(COSINE, total=90)(180) == 0
    with pytest.warns(ScheduleWarning, match="climbs back"):
        imported(COSINE, total=100)


def test_a_chain_with_a_floor_is_not_a_product():
    config = chain({**COSINE, "T_max": 100, "eta_min": 0.01}, DECAY)
    with pytest.raises(ScheduleError, match="no formula.*total="):
        imported(config)
    assert imported(config, total=100)(50) == pytest.approx(0.03461, rel=1e-3)


def test_a_long_run_costs_no_more_than_a_short_one():
    config = chain({**WARMUP, "total_iters": 10**6}, {**COSINE, "T_max": 10**12})
    assert imported(config, total=10**12)(10**12 // 2) == pytest.approx(0.05)


def test_one_cycle_holds_its_last_rate_where_torch_raises():
    schedule = from_config({**ONE_CYCLE, "anneal_strategy": "linear"})
    assert schedule.total == 100
    assert schedule(99) == schedule(100) == schedule(10**6) == pytest.approx(0.1 / 25 / 1e4)


def test_one_cycle_takes_its_length_from_epochs_or_total():
    bare = {"type": "OneCycleLR", "max_lr": 0.1}
    expected = live(ONE_CYCLE, 100)
    assert_rates(from_config({**bare, "epochs": 4, "steps_per_epoch": 25}), expected)
    assert_rates(from_config({**bare, "total_steps": "${steps}"}, total=100), expected)


def test_base_lr_picks_a_group():
    config = {**CYCLIC, "base_lr": [0.01, 0.02], "max_lr": [0.1, 0.5]}
    expected = applied(build(config, optimizer(1.0, 1.0)), 20, group=1)
    assert_rates(from_config(config, base_lr=0.02), expected)
    floored = {**COSINE, "eta_min": 1e-3}
    expected = applied(build(floored, optimizer(0.1, 0.4)), 90, group=1)
    assert_rates(imported(floored, base_lr=0.4, total=90), expected)


@pytest.mark.parametrize(
    "source",
    [
        {"type": "StepLR", **STEP, "lr": 0.1},
        {"name": "StepLR", "params": STEP, "optimizer": {"lr": 0.1}},
        {"name": "run 7", "lr": 0.1, "schedule": {"type": "StepLR", "kwargs": STEP}},
        {"scheduler": {"type": "StepLR", "lr": 0.1, "last_epoch": -1, "verbose": False, **STEP}},
        {
            "model": {
                "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1},
                "scheduler": {
                    "_target_": "torch.optim.lr_scheduler.StepLR",
                    "_partial_": True,
                    **STEP,
                },
            }
        },
        {
            "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": "1e-1"}},
            "lr_scheduler": {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": STEP},
        },
        {"lr": 0.1, "lr_scheduler": {"scheduler": {"type": "StepLR", **STEP}, "interval": "step"}},
        "train.py --lr 0.1 --scheduler.type StepLR --scheduler.step_size 3 --scheduler.gamma .5",
    ],
)
def test_the_forms_that_people_hold(source):
    assert read_config(source).trainer == "torch"
    assert_rates(from_config(source), [0.1 * 0.5 ** (k // 3) for k in range(10)])


def test_lightning_steps_per_epoch():
    config = {"lr": 0.1, "trainer": {"max_epochs": 4}, "scheduler": DECAY}
    with pytest.raises(ScheduleError, match="scheduler.interval: step or epoch"):
        from_config(config)
    config["scheduler"] = {**DECAY, "interval": "epoch"}
    assert_rates(from_config(config, total=20), [0.1 * 0.99 ** (k // 5) for k in range(20)])
    with pytest.raises(ScheduleError, match="pass total"):
        from_config(config)
    with pytest.raises(ScheduleError, match="not a multiple of trainer.max_epochs=4"):
        from_config(config, total=21)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**WARMUP, "total_iters": 0}, "never takes it back"),
        ({"type": "ConstantLR", "total_iters": 0}, "never takes it back"),
        ({"type": "MultiStepLR", "milestones": [7.5, 11]}, "never reaches"),
        ({**CYCLIC, "gamma": 0.9}, "ignores gamma"),
    ],
)
def test_quirks_are_kept_and_reported(config, message):
    with pytest.warns(ScheduleWarning, match=message):
        assert_rates(imported(config), live(config, 30))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "ReduceLROnPlateau"}, "driven by a metric"),
        ({"type": "LambdaLR", "lr_lambda": "os.getcwd"}, "from_torch"),
        ({**CYCLIC, "scale_fn": "f"}, "from_torch"),
        ({"type": "StepLr"}, "did you mean 'StepLR'"),
        ({"_target_": "mine.StepLR", **STEP}, "'mine.StepLR' is unknown"),
        ({"type": "StepLR"}, "scheduler.step_size is missing"),
        ({"type": "StepLR", "stepsize": 3}, "did you mean 'step_size'"),
        ({"type": "StepLR", "params": STEP, "by_epoch": True}, "scheduler.by_epoch"),
        ({"type": "StepLR", "step_size": "${size}"}, "does not define"),
        ({"type": "MultiStepLR", "milestones": 3}, "not a list"),
        ({**DECAY, "last_epoch": 4}, "last_epoch=4"),
        ({**DECAY, "frequency": 2}, "frequency=2"),
        ({**COSINE, "T_max": 0}, "T_max=0"),
        ({**WARMUP, "start_factor": 0}, "start_factor=0"),
        ({**CYCLIC, "mode": "saw"}, "mode='saw'"),
        ({**CYCLIC, "max_lr": [0.1, 0.2]}, "base_lr"),
        ({**CYCLIC, "base_lr": [0, 0, 0], "max_lr": [0.1, 0.2]}, "does not tell one value"),
        ({**CYCLIC, "max_lr": 0, "mode": "exp_range", "gamma": 2}, "negative"),
        ({**ONE_CYCLE, "pct_start": 0.01}, "divides by zero"),
        ({**ONE_CYCLE, "anneal_strategy": "cosine"}, "did you mean 'cos'"),
        ({"type": "OneCycleLR", "max_lr": 0.1, "epochs": 3}, "pass total"),
        (chain(), "schedulers is missing"),
        (chain({"gamma": 1}), r"schedulers\[0\].type is missing"),
        (chain(DECAY, CYCLIC), "put it first"),
        (chain(*[DECAY] * 201), "over 200"),
        (chain({"type": "StepLR", **STEP}, COSINE), "total="),
        (chain({"type": "MultiStepLR", "milestones": [10**9]}, DECAY, COSINE), "change course"),
        (in_turn([], DECAY, DECAY), "does not fit"),
        (in_turn([5, 2], DECAY, DECAY, DECAY), "out of order"),
        (in_turn([5], DECAY, chain(DECAY)), "NotImplementedError"),
        ({"gamma": 0.5}, "names no schedule"),
    ],
)
def test_what_cannot_be_imported_is_an_error(config, message):
    with pytest.raises(ScheduleError, match=message):
        imported(config)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (DECAY, {}, "pass base_lr"),
        ({"scheduler": DECAY, "lr": 1, "optimizer": {"lr": 2}}, {}, "disagree"),
        ({"scheduler": DECAY, "lr_scheduler": COSINE, "lr": 1}, {}, "keep one"),
        ({**DECAY, "lr": 1}, {"hyperparam": "momentum"}, "only CyclicLR and OneCycleLR"),
        ({**CYCLIC, "cycle_momentum": False}, {"hyperparam": "beta1"}, "cycle_momentum=false"),
    ],
)
def test_what_the_config_does_not_say_is_an_error(source, options, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(source, **options)


def test_a_factor_of_zero_ends_in_the_base_rate():
    assert_rates(imported({"type": "ConstantLR", "factor": 0, "total_iters": 2}), [0, 0, 0.1, 0.1])
