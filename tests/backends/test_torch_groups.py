import pickle

import pytest
import torch

import lrsched
from lrsched import ScheduleError, to_torch
from tests.backends.torch_rig import (
    ORDERS,
    TENTHS,
    checkpoint,
    rates,
    refused,
    resume,
    sgd,
    train,
    update,
    weight,
)

DECAY = lrsched.warmup_linear(1e-3, 100)


def mup(base):
    warmup, hold = lrsched.ramp(0, base, 2), lrsched.constant(base, 2)
    return lrsched.sequence(warmup, hold, lrsched.ramp(base, 1e-4, 4, "1-sqrt"))


@pytest.mark.parametrize(
    ("bases", "scale", "factors"),
    [
        ((1e-3, 1e-3), None, [1, 1]),
        ((1e-4, 1e-3, 2e-3), None, [0.1, 1, 2]),
        ((torch.tensor(1e-3), 1e-4), None, [1, 0.1]),
        ((1.0, 1.0), [0.5, 0], [0.5, 0]),
    ],
)
def test_scales(bases, scale, factors):
    optimizer = sgd(*bases)
    applied = train(optimizer, to_torch(DECAY, optimizer, scale=scale), 2)[1]
    assert applied[1:] == [factor * DECAY(1) for factor in factors[1:]]
    assert applied[0] == pytest.approx(factors[0] * DECAY(1), rel=1e-7)


def test_a_schedule_for_each_group():
    optimizer = sgd(1.0, 1.0)
    assert train(optimizer, to_torch([TENTHS, DECAY], optimizer), 2)[1] == [0.2, DECAY(1)]


def test_mup_with_one_absolute_floor():
    optimizer = sgd(4e-3, 5e-5)
    applied = train(optimizer, to_torch(mup, optimizer), 10)
    assert applied[1] == [2e-3, 2.5e-5]
    assert applied[5] == pytest.approx([1e-4 + 3.9e-3 / 2, 1e-4 - 5e-5 / 2])
    assert applied[9] == [1e-4, 1e-4]


def test_groups_that_share_one_tensor():
    shared = torch.tensor(1.0, dtype=torch.float64)
    optimizer = torch.optim.SGD([{"params": [weight()]} for _ in range(2)], lr=shared)
    scheduler = to_torch(lrsched.constant(1), optimizer, scale=[0.5, 0.1])
    assert train(optimizer, scheduler, 1) == [[0.5, 0.1]]
    assert optimizer.param_groups[0]["lr"] is shared
    optimizer.add_param_group({"params": [weight()]})
    assert train(optimizer, scheduler, 1) == [[0.5, 0.1, 1]]


@pytest.mark.parametrize("clock", ["updates", "calls"])
def test_a_tensor_rate_survives_a_load(clock):
    saved, state = checkpoint(TENTHS, sgd(), 4)
    rate = torch.tensor(1.0)
    optimizer = sgd(rate)
    scheduler = to_torch(TENTHS, optimizer, clock=clock)
    scheduler.load_state_dict(state)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] is rate
    assert scheduler.get_last_lr()[0] is not rate
    train(optimizer, scheduler, 1)
    assert rate == torch.tensor(0.6)


def test_weight_decay_momentum_and_betas():
    groups = [{"params": [weight()], "weight_decay": decay} for decay in (0.1, 0.0)]
    optimizer, seen = torch.optim.AdamW(groups), []
    optimizer.register_step_pre_hook(
        lambda o, *_: seen.append([(g["weight_decay"], g["betas"]) for g in o.param_groups])
    )
    plan = {
        "lr": DECAY,
        "weight_decay": TENTHS,
        "beta1": lrsched.ramp(0.5, 0.75, 1),
        "beta2": lrsched.constant(0.9),
    }
    train(optimizer, to_torch(plan, optimizer, scale=[1, 0.5]), 2)
    assert seen == [[(0.1, (0.5, 0.9)), (0, (0.5, 0.9))], [(0.2, (0.75, 0.9)), (0, (0.75, 0.9))]]

    optimizer = sgd(2.0, momentum=0.9)
    scheduler = to_torch({"momentum": lrsched.ramp(0.75, 0.25, 2)}, optimizer)
    assert train(optimizer, scheduler, 3) == [2, 2 * 1.5, 2 * (1 + 0.25 * 1.5)]
    assert scheduler.get_lr() == [2]


def test_a_weight_decay_that_passes_through_zero_resumes():
    def build():
        return torch.optim.AdamW([{"params": [weight()], "weight_decay": d} for d in (0.1, 0.0)])

    plan = {"lr": DECAY, "weight_decay": lrsched.sequence(lrsched.constant(0, 3), TENTHS)}
    saved, state = checkpoint(plan, build(), 2)
    optimizer = build()
    optimizer.load_state_dict(saved)
    scheduler = to_torch(plan, optimizer)
    scheduler.load_state_dict(state)
    train(optimizer, scheduler, 2)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.2, 0]


@pytest.mark.parametrize(("rate", "factor"), [(1e-3, 1), (1e-4, 0.1), (4e-4, 0.4), (None, 2)])
def test_an_added_group_is_adopted_before_its_first_update(rate, factor):
    optimizer = sgd(1e-3, 1e-4, lr=2e-3)
    scheduler = to_torch(DECAY, optimizer)
    train(optimizer, scheduler, 50)
    optimizer.add_param_group({"params": [weight()]} | ({"initial_lr": rate} if rate else {}))
    assert [row[2] for row in train(optimizer, scheduler, 2)] == [
        factor * r for r in rates(DECAY, 50, 52)
    ]


def test_added_groups_with_a_function_or_a_list():
    optimizer = sgd(4e-3)
    scheduler = to_torch(mup, optimizer, position=1)
    optimizer.add_param_group({"params": [weight()], "initial_lr": 8e-3})
    assert train(optimizer, scheduler, 1) == [[2e-3, 4e-3]]
    optimizer, scheduler = pickle.loads(pickle.dumps((optimizer, scheduler)))
    optimizer.add_param_group({"params": [weight()], "lr": 1.0})
    with pytest.raises(ScheduleError, match="left out of the pickle; pass it to set_schedule"):
        update(optimizer)
    scheduler.set_schedule([mup(4e-3), mup(8e-3), TENTHS])
    assert train(optimizer, scheduler, 1) == [[4e-3, 8e-3, TENTHS(2)]]


def test_a_group_that_is_added_beside_placeholders():
    optimizer = sgd(1.0, 1.0)
    scheduler = to_torch(DECAY, optimizer)
    optimizer.add_param_group({"params": [weight()], "lr": 1e-4})
    optimizer.add_param_group({"params": [weight()]})
    assert train(optimizer, scheduler, 1) == [[1e-3, 1e-3, 1e-4, 1e-3]]


def test_settings_that_the_plan_would_override_or_leave_idle():
    with refused("lr=0.05, which would not be used.*peaks at 0.001"):
        to_torch(DECAY, sgd(lr=0.05))
    with refused("weight_decay=0 and would keep it"):
        to_torch({"lr": DECAY, "weight_decay": TENTHS}, sgd())


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("warmup", [0, 10])
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_a_checkpoint_of_update_zero_with_a_decay_that_ramps_from_zero(make, warmup, order):
    def build():
        return make([{"params": [weight()], "weight_decay": d} for d in (0.1, 0.0)], 1e-3)

    plan = {"lr": lrsched.warmup_linear(1e-3, 100, warmup), "weight_decay": lrsched.ramp(0, 1, 4)}
    optimizer = build()
    train(optimizer, resume(order, plan, optimizer, *checkpoint(plan, build(), 0)), 2)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.5, 0]


@pytest.mark.parametrize(
    ("schedule", "scale", "message"),
    [
        (
            TENTHS,
            None,
            r"\[0.001, 0.0001\], and none is the schedule's peak 1.1.*function.*scale=.*list",
        ),
        (DECAY, [1], "1 factors for 2 groups"),
        (DECAY, [1, -1], "scale=-1 is negative"),
        ([DECAY], None, "1 schedules for 2 groups"),
        ([DECAY, 0.1], None, r"schedule\[1\]=0.1 is not a schedule"),
        (lambda base: base, None, "gave 0.001 for the base rate 0.001"),
        ({"weight_decy": DECAY}, None, "did you mean 'weight_decay'"),
        ({"amsgrad": DECAY}, None, "no number called 'amsgrad'"),
        ({"eps": DECAY}, None, "groups differ in eps.*give a list"),
        ({"beta1": TENTHS}, None, "beta1 reaches 1.1"),
        ({"lr": DECAY, "learning_rate": DECAY}, None, "'learning_rate' is not a new"),
        ({}, None, "has no items"),
    ],
)
def test_a_refusal_leaves_the_optimizer_alone(schedule, scale, message):
    optimizer = torch.optim.Adam([{"params": [weight()], "lr": r, "eps": r} for r in (1e-3, 1e-4)])
    before = optimizer.state_dict()
    with pytest.raises(ScheduleError, match=message):
        to_torch(schedule, optimizer, scale=scale)
    assert optimizer.state_dict() == before
    assert not optimizer._optimizer_step_pre_hooks


def test_groups_removed_or_replaced_in_place():
    optimizer = sgd(1e-3, 1e-4, torch.tensor(5e-4, dtype=torch.float64))
    scheduler = to_torch(DECAY, optimizer, position=50)
    del optimizer.param_groups[1]
    assert train(optimizer, scheduler, 1) == [[DECAY(50), 0.5 * DECAY(50)]]
    optimizer.param_groups.pop()
    optimizer.add_param_group({"params": [weight()], "initial_lr": 2e-3})
    assert train(optimizer, scheduler, 2) == [[r, 2 * r] for r in rates(DECAY, 51, 53)]


def test_a_second_stage_on_the_same_optimizer():
    def applied(schedule):
        return train(optimizer, to_torch(schedule, optimizer, position=0), 1)[0]

    optimizer = sgd(1e-3, 1e-4)
    assert applied(DECAY) == [1e-3, 1e-4]
    assert applied(lrsched.constant(1e-4)) == [1e-4, 1e-5]
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.5, 0.25
    with refused(r"base rates \[0.001, 0.0001\].*lr=\[0.5, 0.25\].*'initial_lr'"):
        applied(lrsched.constant(1e-3))
    for group, rate in zip(optimizer.param_groups, (0.5, 0.25), strict=True):
        group["lr"] = group["initial_lr"] = rate
    assert applied(lrsched.constant(0.5)) == [0.5, 0.25]
    optimizer.param_groups[0].update(lr=8.0, initial_lr=8.0)
    optimizer.defaults["lr"] = 8.0
    assert applied(lrsched.constant) == [8, 0.25]


def test_a_weight_decay_that_our_own_write_set_to_zero():
    plan, optimizer = {"lr": DECAY, "weight_decay": lrsched.ramp(0, 0.1, 1)}, sgd(weight_decay=0.1)
    to_torch(plan, optimizer)
    saved = optimizer.state_dict()
    train(optimizer, to_torch(plan, optimizer), 1)
    assert optimizer.param_groups[0]["weight_decay"] == 0.1
    optimizer = sgd(weight_decay=0.1)
    optimizer.load_state_dict(saved)
    scheduler = to_torch(plan, optimizer)
    with pytest.raises(ScheduleError, match="every group has weight_decay=0.*load the scheduler's"):
        train(optimizer, scheduler, 1)


def test_a_difference_that_comes_later_is_not_levelled():
    optimizer = sgd(weight_decay=0.3)
    scheduler = to_torch({"lr": DECAY, "weight_decay": TENTHS}, optimizer)
    for decay in (0.3, 0):
        optimizer.add_param_group({"params": [weight()], "weight_decay": decay})
    train(optimizer, scheduler, 1)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.2, 0.2, 0]
    optimizer.add_param_group({"params": [weight()], "weight_decay": 0.001, "momentum": 0.5})
    with pytest.raises(ScheduleError, match="groups differ in weight_decay"):
        update(optimizer)
    with pytest.raises(ScheduleError, match="groups differ in momentum"):
        scheduler.set_schedule({"lr": DECAY, "momentum": TENTHS}, allow_change=True)


def test_an_integer_tensor_cannot_hold_a_rate():
    with pytest.raises(ScheduleError, match="tensor of integers"):
        to_torch(DECAY, sgd(torch.tensor(1)))


def test_base_rates_cannot_be_written():
    scheduler = to_torch(DECAY, sgd())
    with pytest.raises(ScheduleError, match="use set_schedule"):
        scheduler.base_lrs[0] = 1
    with pytest.raises(ScheduleError, match="use set_schedule"):
        scheduler.base_lrs = [1]
