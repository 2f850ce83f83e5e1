"""A real network ends with the same weights in torch, in the twin, and handed over and back."""

import functools
import warnings

import jax
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import lrsched as lr
from lrsched.port import Twin
from lrsched.port.rules import RULES
from tests.port.random_optimizers import OPTIONS, case
from tests.port.rig import Run, gaps, network

pytestmark = pytest.mark.usefixtures("x64")

S = lr.warmup_cosine(3e-3, 200, 20)
SHORT = (10, 15, 15)


def test_every_rule_has_random_cases():
    assert set(RULES) == set(OPTIONS)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "Muon"])
def test_random_options(name, seed):
    make, options = case(name, seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Adafactor", lr.ScheduleWarning)  # It reaches its cap.
        assert max(gaps(make, **options)) <= 1e-12


def test_random_options_of_muon(seed):
    """One bfloat16 rounding that falls the other way is a change of 0.4% in a step."""
    make, options = case("Muon", seed)
    assert max(gaps(make, **options)) <= 5e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "weight_decay": 0},
        {"momentum": 0.5, "ns_coefficients": (2, -1.5, 0.5), "eps": 10},
    ],
)
def test_muon_beside_adamw_is_exact_until_a_rounding_falls_the_other_way(options):
    def make(model):
        weights = list(model.parameters())
        both = optim.Muon(weights[::2], lr=3e-3, **options), optim.AdamW(weights[1::2], lr=3e-3)
        return *both, lr.to_torch(S, list(both))

    assert max(gaps(make, (2, 3, 2))) <= 1e-12


def scheduled(kind, schedule=S, **options):
    def make(model):
        optimizer = kind(model.parameters(), lr=3e-3, **options)
        return optimizer, lr.to_torch(schedule, optimizer)

    return make


def stock(scheduler, kind=optim.AdamW, **options):
    return lambda model: (one := kind(model.parameters(), lr=3e-3, **options), scheduler(one))


def two_with_their_own_schedulers(model):
    first, second = optim.SGD(model[0].parameters(), 0.1, 0.9), optim.Adam(model[2].parameters())
    return first, second, lr_scheduler.StepLR(first, 7), lr.to_torch(S / 3, second)


def one_group_left_alone(model):
    optimizer = optim.Adam([{"params": layer.parameters()} for layer in model[::2]], lr=3e-3)
    return optimizer, lr.to_torch([S, None], optimizer)


def an_accumulator_that_torch_ignores(model):
    groups = [{"params": model.parameters(), "initial_accumulator_value": 5}]
    return optim.Adagrad(groups, initial_accumulator_value=0.5)


def frozen(model):
    model[0].weight.requires_grad_(False)
    return scheduled(optim.AdamW, weight_decay=0.5)(model)


ONE_CYCLE = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=40)
THROUGH_ZERO = lr.sequence(
    lr.constant(0, 12), lr.constant(0.9, 6), lr.constant(0, 9), lr.constant(0.5)
)
SET_UPS = {
    "no scheduler": lambda model: optim.AdamW(model.parameters(), fused=True),
    "one cycle, beta1": stock(ONE_CYCLE),
    "sequential": stock(
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, total_iters=15), lr_scheduler.ExponentialLR(o, 0.9)], [15]
        )
    ),
    "momentum through 0": scheduled(
        optim.SGD, {"lr": S, "momentum": THROUGH_ZERO}, momentum=0.9, dampening=0.4
    ),
    "two schedulers": two_with_their_own_schedulers,
    "left alone": one_group_left_alone,
    "ignored option": an_accumulator_that_torch_ignores,
    "frozen": frozen,
}


@pytest.mark.parametrize("name", SET_UPS)
def test_set_ups(name):
    assert max(gaps(SET_UPS[name], SHORT, max_norm=0.2)) <= 1e-12


def test_one_cycle_with_momentum_needs_its_pace_as_sgd_keeps_no_count():
    make = stock(ONE_CYCLE, optim.SGD, momentum=0.9, nesterov=True)
    with pytest.raises(lr.ScheduleError, match="keeps no count.*updates_per_step=1"):
        Run(make).in_torch(3).twin.to_jax()
    assert max(gaps(make, SHORT, max_norm=0.2, updates_per_step=1)) <= 1e-12


def test_a_tabulated_scheduler():
    make = stock(lambda o: lr_scheduler.LambdaLR(o, lambda k: 1 / (1 + k % 7)))
    run = Run(make).in_torch(10)
    with pytest.raises(lr.ScheduleError, match="pass total="):
        run.new_twin()
    run.twin = run.new_twin(total=40)
    assert run.in_jax(15).in_torch(15).gap(Run(make).in_torch(40)) <= 1e-12


def test_a_weight_that_was_frozen_for_a_while_keeps_its_own_count():
    def thawed():
        run = Run(scheduled(optim.AdamW))
        run.model[0].weight.requires_grad_(False)
        run.in_torch(10).model.requires_grad_(True)
        return run.in_torch(3)

    with pytest.warns(lr.ScheduleWarning, match="0.weight.*fewer updates"):
        handed = thawed().in_jax(10)
    assert handed.in_torch(5).gap(thawed().in_torch(15)) <= 1e-12


def test_a_cut_and_a_cooldown_go_along():
    def steered():
        run = Run(one_group_left_alone).in_torch(10)
        run.schedulers[0].rescale(0.3)
        run.schedulers[0].cooldown(25)
        return run

    assert steered().in_jax(10).in_torch(5).gap(steered().in_torch(15)) <= 1e-12


@pytest.mark.parametrize("kind", [optim.NAdam, optim.Adafactor])
def test_after_a_load(kind):
    """It widens NAdam's product, and adds an option to Adafactor's defaults alone."""

    def reloaded():
        run = Run(scheduled(kind)).in_torch(5)
        run.optimizers[0].load_state_dict(run.optimizers[0].state_dict())
        return run

    assert reloaded().in_jax(10).in_torch(5).gap(reloaded().in_torch(15)) <= 1e-12


def test_a_stock_scheduler_that_is_stepped_per_epoch():
    def epochs(run, n):
        [scheduler], run.schedulers = run.schedulers, []
        for _ in range(n):
            run.in_torch(4)
            scheduler.step()
        run.schedulers = [scheduler]
        return run

    make = stock(lambda o: lr_scheduler.CosineAnnealingLR(o, 9), optim.SGD, momentum=0.9)
    run = epochs(Run(make), 2)
    run.twin = run.new_twin(total=9, updates_per_step=4)
    with pytest.raises(lr.ScheduleError, match="between two epochs"):
        run.in_jax(3)
    assert epochs(run.in_jax(12), 2).gap(epochs(Run(make), 7)) <= 1e-12


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {"capturable": True}])
@pytest.mark.usefixtures("cuda_features")
def test_on_the_device(device, options):
    """A capturable Adam computes its bias correction in float32."""
    runs = [Run(scheduled(optim.AdamW, **options), model=network(device=device)) for _ in "ab"]
    gap = runs[0].in_jax(5).in_torch(5).in_jax(5).gap(runs[1].in_torch(15))
    assert gap <= (1e-6 if "capturable" in options else 1e-12)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RAdam, optim.Adafactor])
def test_float32_weights_agree_to_their_rounding(kind):
    options = {"betas": (0.9, 0.9999)} if kind is not optim.Adafactor else {}
    make = scheduled(kind, lr.constant(3e-3), **options)
    ours, theirs = (Run(make, model=network(torch.float32)) for _ in "ab")
    with jax.enable_x64(False):
        assert ours.in_jax(12).gap(theirs.in_torch(12)) <= 4 * torch.finfo(torch.float32).eps


def test_muons_scaling_by_shape():
    def twin(value):
        weight = torch.ones(2, 8, requires_grad=True)
        optimizer = optim.Muon([{"params": [weight], "adjust_lr_fn": value}], weight_decay=0)
        return Twin({"w": weight}, optimizer)

    def length(value):
        params, opt_state = twin(value).to_jax()
        return float(abs(twin(value).tx.update(params, opt_state, params)[0]["w"]).sum())

    assert length("spectral_unclamped") == pytest.approx((2 / 8) ** 0.5 * length("original"))
    with pytest.raises(lr.ScheduleError, match="does not follow adjust_lr_fn='newer'"):
        twin("newer")
