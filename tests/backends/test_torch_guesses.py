"""Base rates and scales: what is inferred depends on values alone, and a doubt is told."""

import itertools

import pytest
import torch

import lrsched
from lrsched import ScheduleError, to_torch
from tests.backends.test_torch_clock import one_warning
from tests.backends.test_torch_resume import ORDERS, resume
from tests.backends.torch_rig import adam, checkpoint, sgd, through_disk, train, update, weight


def curve(peak):
    return lrsched.warmup_cosine(peak, 1000, 100, end=peak / 10)


S = curve(1e-3)


def add(optimizer, **settings):
    optimizer.add_param_group({**settings, "params": [weight()]})


@pytest.mark.parametrize("number", [float, torch.tensor])
@pytest.mark.parametrize("model", [0, 1])
@pytest.mark.parametrize(
    "read",
    [
        lambda scheduler, i: scheduler.optimizer.param_groups[i]["lr"],
        lambda scheduler, i: scheduler.next_rate(i),
        lambda scheduler, i: scheduler.get_last_lr()[i],
        lambda scheduler, i: float(scheduler.get_last_lr()[i]),
    ],
)
def test_a_group_added_with_a_present_rate_follows_that_group(number, model, read):
    optimizer = sgd(number(1e-3), number(3e-4))
    scheduler = to_torch(S, optimizer)
    train(optimizer, scheduler, 20)
    add(optimizer, lr=read(scheduler, model))
    applied = [row[2] for row in train(optimizer, scheduler, 2)]
    assert applied == pytest.approx([[2e-4, 2.1e-4], [6e-5, 6.3e-5]][model], rel=1e-6)


def test_a_group_added_with_the_last_rate():
    def added_at(position):
        optimizer = sgd(1e-3)
        scheduler = to_torch(S, optimizer, position=position)
        add(optimizer, lr=scheduler.last_rate())
        return update(optimizer)[1] / S(position)

    assert added_at(300) == added_at(101) == 1
    with one_warning("lr=0.0005, which is taken as its rate at the peak.*earlier rate"):
        assert added_at(51) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("schedule", "position", "rate", "followed", "at_the_peak"),
    [
        (S, 0, 0.0, 1e-5, 0),  # Every group has this rate, and so has a frozen one.
        (S, 1000, 1e-4, 1e-4, 1e-5),  # The first group's floor is the second one's peak.
        (lrsched.multistep(1e-3, [5], 0.5), 9, 5e-4, 5e-4, 2.5e-4),  # A round number, on a stair.
    ],
)
def test_an_added_rate_with_two_readings(schedule, position, rate, followed, at_the_peak):
    def second_rate(**settings):
        optimizer = sgd(1e-3, 1e-4)
        scheduler = to_torch(schedule, optimizer, position=position)
        add(optimizer, **settings)
        return train(optimizer, scheduler, 2)[1][2]

    with one_warning("present rate of group 0, so it follows.*lr and its initial_lr"):
        assert second_rate(lr=rate) == pytest.approx(followed)
    assert second_rate(lr=rate, initial_lr=rate) == pytest.approx(at_the_peak)


def test_a_copied_group_follows_its_model_even_at_rate_zero():
    optimizer = sgd(1e-3, 1e-4)
    scheduler = to_torch(S, optimizer)
    add(optimizer, **optimizer.param_groups[1])
    assert train(optimizer, scheduler, 2)[1] == pytest.approx([1e-5, 1e-6, 1e-6])


def test_a_state_settles_which_group_an_added_one_follows():
    def replayed():
        optimizer = sgd(1e-3, 1e-4)
        return optimizer, to_torch(S, optimizer)

    optimizer, scheduler = replayed()
    train(optimizer, scheduler, 20)
    add(optimizer, lr=optimizer.param_groups[1]["lr"])
    state = scheduler.state_dict()
    optimizer, scheduler = replayed()
    add(optimizer, lr=optimizer.param_groups[1]["lr"])
    with one_warning("follows that group"):
        scheduler.load_state_dict(state)
    assert update(optimizer) == pytest.approx([2e-4, 2e-5, 2e-5])


@pytest.mark.parametrize(("position", "share"), [(100, 1), (50, 0.5)])
def test_a_typed_rate_wins_over_a_copied_initial_lr(position, share):
    optimizer = sgd(1e-3)
    scheduler = to_torch(S, optimizer, position=position)
    add(optimizer, **{**optimizer.param_groups[0], "lr": 1e-5})
    add(optimizer, lr=7.0, initial_lr=2e-5)
    assert train(optimizer, scheduler, 1) == [
        pytest.approx([share * x for x in (1e-3, 1e-5, 2e-5)])
    ]


@pytest.mark.parametrize(
    ("settings", "share", "warning"),
    [
        ({}, 0.1, "lr=0.001 and another group's initial_lr=0.0001, and the latter is taken"),
        ({"lr": 0.0}, 0.1, "lr=0 and another group's initial_lr"),
        ({"lr": 1.234e-5}, 0.01234, "lr=1.234e-05, which is taken.*earlier rate"),
    ],
)
def test_an_lr_that_disagrees_with_anothers_initial_lr(settings, share, warning):
    optimizer = sgd(1e-3, 1e-4, lr=1e-3)
    scheduler = to_torch(S, optimizer, position=50)
    add(optimizer, initial_lr=1e-4, **settings)
    with one_warning(warning):
        assert train(optimizer, scheduler, 1)[0][2] == pytest.approx(share * 5e-4)


def test_a_group_added_at_a_tenth_of_the_present_rate():
    optimizer = sgd(1e-3)
    scheduler = to_torch(S, optimizer, position=50, scale=[0.5])
    add(optimizer, lr=optimizer.param_groups[0]["lr"] / 10)
    with one_warning("lr=2.5e-05, a tenth of the present rate"):
        assert train(optimizer, scheduler, 1)[0][1] == pytest.approx(0.025 * 5e-4)


@pytest.mark.parametrize("make", [sgd, adam])
def test_a_new_scheduler_after_a_group_was_added(make):
    optimizer = make(1e-3, 1e-3)
    train(optimizer, to_torch(S, optimizer, scale=[1, 0.1]), 3)
    add(optimizer, lr=5e-4)
    scheduler = to_torch(S, optimizer, position=100)
    assert train(optimizer, scheduler, 1) == [pytest.approx([1e-3, 1e-4, 5e-4])]


def test_the_ratios_stay_when_the_groups_come_to_share_one_schedule():
    def rates(old, new, bases=(1e-3, 1e-4), **options):
        scheduler = to_torch(old, sgd(*bases), position=100)
        scheduler.set_schedule(new, **options)
        return pytest.approx(scheduler.get_last_lr())

    assert rates(curve, S) == [1e-3, 1e-4]
    assert rates(curve, curve(1e-4)) == [1e-3, 1e-4]
    assert rates(curve, curve(5e-4), allow_change=True) == [5e-4, 5e-5]
    assert rates([S, S], S, bases=(1e-3, 1.0)) == [1e-3, 1e-3]
    assert rates([S, 0.5 * S], S, bases=(1.0, 1.0)) == [1e-3, 5e-4]
    with one_warning("group 1 gets 0.1 of it.*a list"):
        assert rates(curve, curve(1e-4), allow_change=True) == [1e-4, 1e-5]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("per_group", [False, True])
def test_an_optimizer_rebuilt_at_another_rate(order, per_group):
    def resumed(rate, **options):
        optimizer = adam(rate, lr=1e-3) if per_group else adam(lr=rate)
        saved = checkpoint(curve, adam(1e-3), 100)
        return train(optimizer, resume(order, curve, optimizer, *saved, **options), 1)

    assert resumed(1e-3) == [1e-3]
    if order[0] == "build":
        assert resumed(5e-4, allow_change=True) == [5e-4]
        with pytest.raises(ScheduleError, match="has changed"):
            resumed(5e-4)
    else:
        with one_warning(r"checkpoint's base rates \[0.001\].*build the scheduler before"):
            assert resumed(5e-4, allow_change=True) == [1e-3]


def test_a_typed_default_shows_whether_the_optimizer_was_rebuilt():
    order, saved = ["optimizer", "build", "state"], checkpoint(curve, adam(lr=2e-3), 100)
    resume(order, curve, adam(lr=2e-3), *saved, allow_change=True)
    with one_warning(r"checkpoint's base rates \[0.002\]"):
        resume(order, curve, adam(lr=5e-4), *saved)


def test_a_rebuilt_rate_that_equals_the_saved_one_by_chance():
    optimizer = sgd(lr=5e-4)
    saved = checkpoint(curve, sgd(1e-3), 50)
    scheduler = resume(["build", "state"], curve, optimizer, *saved, allow_change=True)
    assert train(optimizer, scheduler, 1) == [2.5e-4]


def test_new_ratios_that_a_load_has_hidden():
    optimizer = adam(1e-3, 5e-4)
    saved = checkpoint(S, adam(1e-3, 1e-4), 100)
    with one_warning(r"checkpoint's base rates \[0.001, 0.0001\]"):
        resume(["optimizer", "build", "state"], S, optimizer, *saved, allow_change=True)


@pytest.mark.parametrize(
    ("order", "scheduler_first"), list(itertools.product(ORDERS, [False, True]))
)
def test_a_default_group_with_a_tensor_rate_saved_at_update_zero(order, scheduler_first):
    def build():
        return sgd(lr=torch.tensor(1e-3, dtype=torch.float64))

    optimizer = build()
    scheduler = to_torch(S, optimizer)
    add(optimizer)
    state = scheduler.state_dict() if scheduler_first else None
    saved = through_disk(optimizer.state_dict())
    optimizer = build()
    add(optimizer)
    scheduler = resume(order, S, optimizer, saved, state or scheduler.state_dict())
    assert train(optimizer, scheduler, 2)[1] == pytest.approx([1e-5, 1e-5])


@pytest.mark.parametrize("peak", [1, 0.02, 0.01])
def test_a_schedule_far_above_the_default_rate_looks_like_a_factor(peak):
    with one_warning(f"lr=0.001, which is not used.*not factors.*peaks at {peak}"):
        to_torch(curve(peak), torch.optim.AdamW([weight()], lr=1e-3))
    to_torch(curve(9e-3), torch.optim.AdamW([weight()]))


@pytest.mark.parametrize("key", ["lr_scale", "lr_mult"])
def test_a_factor_that_another_scheduler_would_apply(key):
    def build(*rates):
        optimizer = sgd(*rates)
        optimizer.param_groups[1][key] = 0.1
        return optimizer

    for schedule in (S, curve, [S, S]):
        with one_warning(rf"{key} \[1, 0.1\], which is not applied.*scale="):
            to_torch(schedule, build(1e-3, 1e-3))
    for schedule, rates, scale in [(S, 1e-3, [1, 0.1]), (S, 1e-4, None), (curve, 1e-4, None)]:
        scheduler = to_torch(schedule, build(1e-3, rates), scale=scale, position=100)
        assert scheduler.get_last_lr() == pytest.approx([1e-3, 1e-4])
    optimizer = sgd(1e-3)
    optimizer.param_groups[0][key] = None
    scheduler = to_torch(curve, optimizer)
    add(optimizer, lr=1e-3, **{key: 0.5})
    with one_warning("which is not applied"):
        update(optimizer)
