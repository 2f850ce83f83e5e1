"""Loops and optimizers that hide their updates or their rates: the rate is right, or refused."""

import copy
import importlib
import itertools
import pickle
import types
import weakref

import jax.numpy as jnp
import optax
import pytest
import torch

import lrsched
from lrsched import ScheduleError, to_torch
from lrsched.backends import optax as in_optax
from tests.backends.test_torch_clock import one_warning
from tests.backends.test_torch_resume import LINEAR
from tests.backends.torch_rig import (
    ORDERS,
    TENTHS,
    adam,
    checkpoint,
    rates,
    refused,
    resume,
    sgd,
    through_disk,
    train,
    update,
    weight,
)

PLATEAU = lrsched.wsd(1, 100, 10, decay=20)
GLOBAL_HOOKS = importlib.import_module("torch.optim.optimizer")._global_optimizer_pre_hooks


def with_momentum():
    return sgd(momentum=0.999)


def accelerated(scheduler, processes):
    """Calls `step()` once for each process, as Accelerate does."""
    return types.SimpleNamespace(step=lambda: [scheduler.step() for _ in range(processes)])


@pytest.mark.parametrize(
    ("make", "saved_just_before"),
    list(itertools.product([sgd, adam, with_momentum], [False, True])),
)
def test_the_optimizer_alone_is_rolled_back_on_a_plateau(make, saved_just_before):
    optimizer = make()
    scheduler = to_torch(PLATEAU, optimizer)
    train(optimizer, scheduler, 40)
    saved = through_disk(optimizer.state_dict())
    train(optimizer, scheduler, 30)
    # Its own state is no rollback. Plain SGD's shows that only if it has stayed in memory.
    own = copy.deepcopy if make is sgd else through_disk
    optimizer.load_state_dict(own(optimizer.state_dict()))
    train(optimizer, scheduler, 1)
    if saved_just_before:
        optimizer.state_dict()
    optimizer.load_state_dict(saved)
    with refused("has a past"):
        update(optimizer)
    scheduler.seek(40)
    train(optimizer, scheduler, 1)
    assert (scheduler.position, scheduler.last_rate()) == (41, 1)


def test_moments_that_are_offloaded_or_edited_are_no_rollback():
    optimizer = adam()
    scheduler = to_torch(TENTHS, optimizer)
    train(optimizer, scheduler, 2)
    update(optimizer)
    own = through_disk(optimizer.state_dict())
    scheduler.step()
    own["state"][0]["exp_avg"].zero_()
    optimizer.load_state_dict(own)
    assert train(optimizer, scheduler, 2) == rates(TENTHS, 3, 5)


@pytest.mark.parametrize("clock", ["updates", "calls"])
def test_updates_past_the_end(clock):
    optimizer = sgd()
    scheduler = to_torch(lrsched.warmup_linear(1, 4), optimizer, clock=clock)
    train(optimizer, scheduler, 4)
    with one_warning("ended at rate 0 after 4 updates"):
        assert train(optimizer, scheduler, 3) == [0, 0, 0]
    for still_learning in (lrsched.warmup_linear(1, 4, end=0.1), [LINEAR, lrsched.ramp(1, 0, 2)]):
        optimizer = sgd(1.0, 1.0)
        train(optimizer, to_torch(still_learning, optimizer, clock=clock), 9)


@pytest.mark.parametrize("reloaded", [False, True])
def test_an_optimizer_swapped_for_another_over_the_same_groups(reloaded):
    own = adam(1.0, 0.5)
    scheduler = to_torch(lrsched.warmup_linear(1, 80), own)
    swapped = torch.optim.Adam(own.param_groups)
    if reloaded:
        swapped.load_state_dict(swapped.state_dict())
    applied = train(swapped, accelerated(scheduler, 8), 40)
    swapped.load_state_dict(swapped.state_dict())
    applied += train(swapped, accelerated(scheduler, 8), 40)
    assert applied == [pytest.approx([1 - k / 80, 0.5 - k / 160]) for k in range(80)]
    assert scheduler.state_dict()["position"] == 80


class Wrapper:
    def __init__(self, base):
        self.base, self.param_groups = base, base.param_groups


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, base):
        super().__init__(base.param_groups, {})
        self.base, self.param_groups = base, base.param_groups


class Lookahead(Wrapper, torch.optim.Optimizer):
    """As timm's: it skips Optimizer.__init__, and makes up only some of the hooks."""

    def __init__(self, base):
        Wrapper.__init__(self, base)
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}


@pytest.mark.parametrize("wrap", [Wrapper, SharpnessAware, Lookahead])
def test_a_wrapper_with_its_inner_optimizer_under_any_name(wrap):
    base, s = sgd(), lrsched.warmup_linear(1, 1000)
    scheduler = to_torch(s, wrapper := wrap(base))
    assert train(base, accelerated(scheduler, 2), 500) == rates(s, 0, 500)
    assert (scheduler.next_rate(), scheduler.state_dict()["position"]) == (0.5, 500)
    assert scheduler.optimizer is wrapper


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_a_wrapper_whose_groups_go_stale_at_a_load(order):
    """torch's PostLocalSGDOptimizer loads the optimizer inside it, and keeps the old groups."""
    wrapper = Wrapper(base := adam(1.0, 0.5))
    wrapper.load_state_dict = base.load_state_dict
    scheduler = resume(order, LINEAR, wrapper, *checkpoint(LINEAR, adam(1.0, 0.5), 50))
    assert train(base, scheduler, 2) == [[0.5, 0.25], [0.49, 0.245]]


class EveryOther(SharpnessAware):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            self.base.step()


def test_an_optimizer_that_updates_at_every_other_call():
    base = sgd()
    scheduler = to_torch(TENTHS, base)
    wrapper = EveryOther(base)
    assert train(base, scheduler, 6, wrapper.step) == pytest.approx([0, 0.1, 0, 0.2, 0, 0.3])


def test_another_optimizer_of_the_same_weights_is_not_ours(monkeypatch):
    monkeypatch.setattr("lrsched.backends.torch.hooks._searching", weakref.WeakSet())
    ours = sgd()
    scheduler = to_torch(TENTHS, ours)
    other = torch.optim.SGD(ours.param_groups[0]["params"], lr=7)
    assert (update(other), update(other), scheduler.next_rate()) == (7, 7, 0.1)
    assert GLOBAL_HOOKS
    assert train(ours, scheduler, 2) == [0.1, 0.2]
    assert not GLOBAL_HOOKS


def bypassed(calls):
    scheduler = to_torch(LINEAR, sgd())
    for _ in range(calls):
        scheduler.step()
    return scheduler


def test_calls_that_saw_no_update_count_as_past():
    changed, state = lrsched.cooldown(LINEAR, 20, 10), bypassed(50).state_dict()
    with pytest.raises(ScheduleError, match="first at update 21, and the run is at update 50"):
        to_torch(changed, sgd()).load_state_dict(state)
    with pytest.raises(ScheduleError, match="50 calls of step.. and saw no update"):
        in_optax.load_state_dict(changed, optax.sgd(lrsched.to_optax(changed)).init(0.0), state)
    with pytest.raises(ScheduleError, match="first at update 21"):
        bypassed(50).set_schedule(changed)


def test_setting_the_optimizer_moves_the_schedule():
    old = sgd(1.0, 0.5)
    scheduler = to_torch(LINEAR, old)
    train(old, scheduler, 10)
    scheduler.optimizer = new = adam(1.0, 0.5)
    assert train(new, scheduler, 2) == [[0.9, 0.45], [0.89, 0.445]]
    assert (update(old), scheduler.next_rate()) == ([0.9, 0.45], 0.88)
    with pytest.raises(ScheduleError, match="has 1 groups, and the scheduler has 2"):
        scheduler.optimizer = sgd()
    assert scheduler.optimizer is new
    with refused("lr=0.3, which would not be used"):
        scheduler.optimizer = sgd(1.0, 0.3)
    scheduler.optimizer = None
    assert (scheduler.optimizer, scheduler.position) == (None, 12)
    scheduler.optimizer = new
    assert train(new, scheduler, 2) == [[0.88, 0.44], [0.87, 0.435]]


class TakesTheFlag(torch.optim.SGD):
    def step(self, closure=None, found_inf=None):
        if not found_inf:
            self.apply()

    @torch.no_grad()
    def apply(self):
        [group] = self.param_groups
        group["params"][0].sub_(group["lr"] * group["params"][0].grad.sign())


class TakesTheScaler(TakesTheFlag):
    _step_supports_amp_scaling = True

    def step(self, closure=None, grad_scaler=None):
        if not any(grad_scaler._check_inf_per_device(self).values()):
            self.apply()


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
@pytest.mark.parametrize("way", ["keyword", "position", "scaler"])
def test_a_skip_that_is_an_argument_of_step(way):
    w, scaler = weight(torch.float32), torch.amp.GradScaler("cpu")
    optimizer = (TakesTheScaler if way == "scaler" else TakesTheFlag)([w], lr=1)
    scheduler = to_torch(TENTHS, optimizer)
    for overflow in (True, True, False, True, False):
        scaler.scale(-w * (torch.inf if overflow else 1)).backward()
        if way == "scaler":
            scaler.step(optimizer)
            scaler.update()
        elif way == "keyword":
            optimizer.step(found_inf=torch.tensor(float(overflow)))
        else:
            optimizer.step(None, torch.tensor(float(overflow)))
        optimizer.zero_grad()
        accelerated(scheduler, 1).step()
    assert (scheduler.position, w.item()) == (2, pytest.approx(0.1 + 0.2))


def test_an_adafactor_that_caps_the_rate():
    def run(schedule, updates):
        optimizer = torch.optim.Adafactor([weight()], lr=0.5, eps=(None, 1.0))
        return train(optimizer, to_torch(schedule, optimizer), updates)

    assert run(lrsched.constant(0.5), 4) == pytest.approx([0.5] * 4)
    with one_warning("applied 0.447214 where the schedule and last_rate.. give 0.5"):
        assert run(lrsched.constant(0.5), 9)[-1] == pytest.approx(1 / 3)
    capped = lrsched.minimum(lrsched.constant(0.5), lrsched.inverse_sqrt(1, timescale=1))
    assert run(capped, 99) == pytest.approx(rates(capped, 0, 99))


def in_jax(state):
    opt_state = optax.sgd(lrsched.to_optax(LINEAR)).init(jnp.zeros(()))
    return in_optax.position(in_optax.load_state_dict(LINEAR, opt_state, state))


@pytest.mark.parametrize("make", [sgd, adam])
def test_a_position_that_counts_epochs_is_not_read_as_updates(make):
    optimizer = make()
    scheduler = to_torch(LINEAR, optimizer, clock="calls")
    for _ in range(3):
        update(optimizer)
        train(optimizer, scheduler, 1)
    state = scheduler.state_dict()
    with refused("position 3 .* not known to be a count of updates.*per_epoch"):
        in_jax(state)


def test_calls_that_the_optimizers_own_count_confirms_go_to_optax_quietly():
    assert in_jax(checkpoint(LINEAR, adam(), 3, clock="calls")[1]) == 3


def taken_over_by_a_plateau():
    optimizer = sgd(0.1)
    scheduler = to_torch(lrsched.ramp(0, 0.1, 3), optimizer)
    train(optimizer, scheduler, 3)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    for _ in range(4):
        plateau.step(1.0)
    return optimizer, scheduler


@pytest.mark.parametrize("order", [order for order in ORDERS if len(order) == 3], ids="-".join)
def test_a_reload_after_another_scheduler_had_taken_over(order):
    saved, state = (through_disk(part.state_dict()) for part in taken_over_by_a_plateau())
    optimizer = sgd(0.1)
    scheduler = resume(order, lrsched.ramp(0, 0.1, 3), optimizer, saved, state)
    with refused("jumps from 0.0125 to 0.1.*detach"):
        update(optimizer)
    scheduler.detach()
    assert update(optimizer) == 0.0125


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_after_another_scheduler_had_taken_over(clone):
    optimizer, scheduler = clone(taken_over_by_a_plateau())
    with refused("something else has set lr to 0.0125"):
        update(optimizer)
    scheduler.detach()
    assert update(optimizer) == 0.0125


def test_a_scheduler_that_is_forgotten_beside_a_stock_one():
    optimizer = sgd()
    _forgotten = to_torch(LINEAR, optimizer)
    stock = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert train(optimizer, stock, 3) == [1, 0.5, 0.25]


@pytest.mark.parametrize("per_list", [False, True])
def test_an_update_in_parts_is_one_update_whoever_makes_it(per_list):
    """ZeRO steps a group at a time: in a list of its own, or with the others emptied."""
    optimizer = sgd(1.0, 0.5)
    scheduler, groups = to_torch(LINEAR, optimizer), optimizer.param_groups
    weights = [group["params"] for group in groups]

    def in_parts():
        for group in groups:
            for other, params in zip(groups, weights, strict=True):
                other["params"] = params if per_list or other is group else []
            optimizer.param_groups = [group] if per_list else groups
            optimizer.step()
        optimizer.param_groups, groups[0]["params"] = groups, weights[0]

    assert train(optimizer, scheduler, 2, in_parts) == [[1, 0.5], [0.99, 0.495]]
    in_parts()
    assert scheduler.state_dict()["position"] == 3
    in_parts()
    with one_warning("2 updates in a row"):
        scheduler.step()
    assert scheduler.position == 4


@pytest.mark.parametrize("by_seek", [False, True])
@pytest.mark.parametrize("load_first", [False, True])
def test_a_position_without_a_state_is_checked_against_the_optimizer(load_first, by_seek):
    old = adam()
    train(old, to_torch(lrsched.warmup_linear(1, 8), old), 4)

    def resumed(total, position, **options):
        optimizer = adam()
        if load_first:
            optimizer.load_state_dict(through_disk(old.state_dict()))
        s = lrsched.warmup_linear(1, total)
        scheduler = to_torch(s, optimizer, position=None if by_seek else position, **options)
        if by_seek:
            scheduler.seek(position)
        if not load_first:
            optimizer.load_state_dict(through_disk(old.state_dict()))
        optimizer.step()
        return scheduler.last_rate()

    assert resumed(8, 4) == 0.5
    assert resumed(8, 5) == 0.375  # As if saved before step(), or by a loop that sets lr itself.
    assert resumed(16, 4, allow_change=True) == 0.75
    with refused("at update 4 the rate jumps from 0.5 to 0.75"):
        resumed(16, 4)
    with refused("at update 2 the rate jumps from 0.5 to 0.75"):
        resumed(8, 2)
