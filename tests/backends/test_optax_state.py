"""Position, seeking and state, inside Optax's own wrappers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lrsched
from lrsched import ScheduleError, to_optax
from lrsched.backends.optax import last_rate, load_state_dict, next_rate, position, seek, state_dict
from tests.backends.torch_rig import refused, sgd, train

TENTHS = lrsched.ramp(0.1, 1.1, 10)
ZERO = jnp.zeros(())


def run(tx, gradients, state=None, weights=ZERO):
    """How far each gradient moved weights that start at 0, and the state afterwards."""
    state = tx.init(weights) if state is None else state
    update, moves = jax.jit(tx.update), []
    for gradient in gradients:
        move, state = update(jax.tree.map(lambda w, g=gradient: w + g, weights), state, weights)
        moves.append(jax.tree.map(float, move))
    return moves, state


def f32(*rates):
    return [float(np.float32(rate)) for rate in rates]


def test_skipped_updates_do_not_count():
    moves, state = run(optax.apply_if_finite(optax.sgd(to_optax(TENTHS)), 9), [-1, np.inf, -1, -1])
    assert moves == f32(0.1, 0, 0.2, 0.3)
    assert position(state) == 3
    assert (last_rate(TENTHS, state), next_rate(TENTHS, state)) == pytest.approx((0.3, 0.4))


def test_micro_batches_do_not_count():
    moves, state = run(optax.MultiSteps(optax.sgd(to_optax(TENTHS)), 4), [-1] * 8)
    assert moves == f32(0, 0, 0, 0.1, 0, 0, 0, 0.2)
    assert position(state) == 2


@pytest.mark.parametrize("gate", [optax.MultiSteps, optax.apply_if_finite])
def test_a_schedule_outside_its_gate_is_refused(gate):
    held_back, rate = gate(optax.scale_by_adam(), 4), optax.scale_by_learning_rate(to_optax(TENTHS))
    state = optax.chain(held_back, rate).init(ZERO)
    saved = state_dict(TENTHS, state[1])
    for function in (
        position,
        jax.jit(position),
        lambda state: seek(state, 1),
        lambda state: next_rate(TENTHS, state),
        lambda state: last_rate(TENTHS, state),
        lambda state: state_dict(TENTHS, state),
        lambda state: load_state_dict(TENTHS, state, saved),
    ):
        with refused(f"outside optax.{gate.__name__}.*wrap the whole"):
            function(state)
    apart = optax.partition({"a": optax.chain(held_back), "b": rate}, {"a": "a", "b": "b"})
    assert position(apart.init({"a": ZERO, "b": ZERO})) == 0


def test_seek_moves_a_growing_accumulation_along():
    tx = optax.MultiSteps(optax.sgd(to_optax(TENTHS)), lambda k: jnp.where(k < 3, 1, 2))
    whole, _ = run(tx, [-1] * 9)
    for seeking in (seek, jax.jit(seek, static_argnums=1)):
        assert run(tx, [-1] * 4, seeking(tx.init(ZERO), 4))[0] == whole[5:] == f32(0, 0.5, 0, 0.6)


def test_loading_keeps_the_windows_that_were_skipped():
    tx = optax.MultiSteps(optax.apply_if_finite(optax.sgd(to_optax(TENTHS)), 9), 1)
    state = run(tx, [-1, np.inf])[1]
    loaded = load_state_dict(TENTHS, state, state_dict(TENTHS, state))
    assert (position(loaded), loaded.gradient_step) == (1, 2)
    assert jax.jit(seek, static_argnums=1)(state, 1).gradient_step == 2


def test_an_accumulation_in_another_branch_does_not_move():
    other = optax.MultiSteps(optax.sgd(1.0), 4).gradient_transformation()
    tx = optax.partition({"a": optax.sgd(to_optax(TENTHS)), "b": other}, {"a": "a", "b": "b"})
    state = seek(tx.init({"a": ZERO, "b": ZERO}), 12)
    assert (position(state), state.inner_states["b"].inner_state.gradient_step) == (12, 0)


def test_the_scales_of_torchs_groups_must_be_in_the_schedules():
    rising, fresh = lrsched.ramp(0, 1, 10), optax.sgd(to_optax(TENTHS)).init(ZERO)
    with refused(r"scaled its groups' rates by \(0.1,\)"):
        load_state_dict(rising, fresh, lrsched.to_torch(rising, sgd(), scale=[0.1]).state_dict())
    optimizer = sgd(TENTHS.peak)
    scheduler = lrsched.to_torch(TENTHS, optimizer, scale=[0.1])
    train(optimizer, scheduler, 3)
    saved = scheduler.state_dict()
    with refused("jump from 0.04 to 0.4"):
        load_state_dict([TENTHS], fresh, saved)
    for carrying in (0.1 * TENTHS, [0.1 * TENTHS]):
        assert position(load_state_dict(carrying, fresh, saved)) == 3
    scheduler.load_state_dict(state_dict(0.1 * TENTHS, seek(fresh, 3)))
    with refused("jump from 0.4 to 0.04"):
        scheduler.load_state_dict(state_dict(TENTHS, seek(fresh, 3)))


@pytest.mark.parametrize(("clock", "k"), [("calls", 3), ("updates", 0)])
def test_a_position_that_counts_calls_is_refused(clock, k):
    scheduler = lrsched.to_torch(TENTHS, sgd(TENTHS.peak), clock=clock)
    for _ in range(3):
        scheduler.step()
    saved, fresh = scheduler.state_dict(), optax.sgd(to_optax(TENTHS)).init(ZERO)
    with refused(r"calls of step\(\).*allow_change=True.*seek"):
        load_state_dict(TENTHS, fresh, saved)
    assert position(load_state_dict(TENTHS, fresh, saved, allow_change=True)) == k


def test_an_optax_schedule_is_no_schedule_for_torch():
    for function in (optax.cosine_decay_schedule(1.0, 10), optax.constant_schedule(1.0)):
        with refused("lrsched.from_callable"):
            lrsched.to_torch(function, sgd())


def test_inject_hyperparams():
    plan = {"learning_rate": TENTHS, "momentum": lrsched.ramp(0, 0.9, 100)}
    tx = optax.inject_hyperparams(optax.sgd)(**to_optax(plan))
    saved = state_dict(plan, run(tx, [0] * 3)[1])
    moves, state = run(tx, [-1], load_state_dict(plan, tx.init(ZERO), saved))
    assert moves == f32(0.4)
    assert state.hyperparams["momentum"] == np.float32(0.027)
    assert next_rate(plan, state) == pytest.approx({"learning_rate": 0.5, "momentum": 0.036})
    assert lrsched.from_state(saved) == {"lr": TENTHS, "momentum": plan["momentum"]}


def test_partition():
    plan = [TENTHS, 0.5 * TENTHS]
    body, head = map(optax.sgd, to_optax(plan))
    tx = optax.partition({"a": body, "b": head, "c": optax.set_to_zero()}, {x: x for x in "abc"})
    weights = dict.fromkeys("abc", ZERO)
    [move], state = run(tx, [-1], seek(tx.init(weights), 4), weights)
    assert move == {"a": 0.5, "b": 0.25, "c": 0}
    assert last_rate(plan, state) == [0.5, 0.25]
    assert lrsched.from_state(state_dict(plan, state)) == plan


def test_seek_moves_every_schedule_and_not_adam():
    tx = optax.adamw(to_optax(TENTHS), weight_decay=to_optax(TENTHS))
    assert last_rate(TENTHS, tx.init(ZERO)) is None
    before = run(tx, [1, 1])[1]
    adam, decay, schedule = after = jax.jit(lambda state: seek(state, 7))(before)
    assert (adam.count, decay.count, schedule.count, position(before)) == (2, 7, 7, 2)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, before)


def test_bfloat16_weights_get_the_rate_in_their_own_type():
    moves, _ = run(optax.sgd(to_optax(TENTHS)), [-1] * 3, weights=jnp.zeros((), jnp.bfloat16))
    assert moves == [float(jnp.bfloat16(rate)) for rate in (0.1, 0.2, 0.3)]


def test_replicated_counters():
    state = seek(optax.sgd(to_optax(TENTHS)).init(ZERO), 5)
    assert position(jax.tree.map(lambda x: np.stack([x] * 4), state)) == 5


def test_states_without_one_clear_position():
    tx = optax.sgd(to_optax(TENTHS))
    with pytest.raises(ScheduleError, match="no schedule counter"):
        position(optax.adam(0.1).init(ZERO))
    with pytest.raises(ScheduleError, match="no schedule counter"):
        seek(optax.adam(0.1).init(ZERO), 3)
    with pytest.raises(ScheduleError, match=r"disagree: \[0, 3\]"):
        position((tx.init(ZERO), seek(tx.init(ZERO), 3)))
    with pytest.raises(ScheduleError, match="past Optax's int32"):
        seek(tx.init(ZERO), 2**31)
    with pytest.raises(ScheduleError, match="inside jit"):
        jax.jit(lambda state: state_dict(TENTHS, state))(tx.init(ZERO))


def test_loading_sets_the_position_and_checks_the_schedule():
    old = lrsched.wsd(1, 100, 10, decay=20)
    fresh = optax.sgd(to_optax(old)).init(ZERO)
    saved = json.loads(json.dumps(state_dict(old, seek(fresh, 50))))
    assert position(load_state_dict(old, load_state_dict(old, fresh, saved), saved)) == 50
    assert position(load_state_dict(lrsched.wsd(1, 200, 10, decay=20), fresh, saved)) == 50
    with pytest.raises(ScheduleError, match="jump from 1 to 0.1"):
        load_state_dict(old * 0.1, fresh, saved)
    assert position(load_state_dict(old * 0.1, fresh, saved, allow_change=True)) == 50
