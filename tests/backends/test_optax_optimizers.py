"""Every optimizer and wrapper of Optax that reads a schedule, and JAX's modes of checking."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lrsched
from lrsched import ScheduleError, to_optax
from lrsched.backends.optax import (
    last_rate,
    load_state_dict,
    next_rate,
    position,
    rescale,
    seek,
    state_dict,
    steerable,
)
from lrsched.parity.catalogue import catalogue
from tests.backends.optax_rig import expected, flushed
from tests.backends.test_optax_state import TENTHS, ZERO, run
from tests.backends.torch_rig import refused

WEIGHTS = {"matrix": jnp.ones((2, 2)), "count": jnp.ones(2)}
REQUIRED = {
    "base_optimizer": optax.sgd(0.1),
    "l2_norm_clip": 1.0,
    "noise_multiplier": 1.0,
    "key" if "key" in inspect.signature(optax.contrib.dpsgd).parameters else "seed": 0,
}


def loss(weights, **_):
    return sum(jnp.sum(weight**2) for weight in weights.values())


def scheduled(function):
    """The arguments that may be schedules, by their name or their annotation."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if name in ("learning_rate", "step_size_fn")
        or ("Callable[[" in str(parameter.annotation) and name in OTHERS)
    ]


OTHERS = (
    "weight_decay",
    "weight_decay_rate",
    "adam_learning_rate",
    "alpha",
    "beta",
    "b3",
    "scaling",
)
OPTIMIZERS = {
    name: function
    for module in (optax, optax.contrib)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and not name.startswith("_") and scheduled(function)
}
CASES = [(name, key) for name, function in OPTIMIZERS.items() for key in scheduled(function)]
# Optax itself fails if these get a schedule.
NO_SCHEDULE = {
    *((name, "learning_rate") for name in ("optimistic_adam", "rprop", "scale_by_rprop", "sm3")),
    *(("optimistic_gradient_descent", key) for key in ("alpha", "beta")),
    ("novograd", "weight_decay"),
    ("polyak_sgd", "scaling"),
}
if optax.__version__ == "0.2.7":
    NO_SCHEDULE |= {(f"{start}simplified_ademamix", "alpha") for start in ("", "scale_by_")}


def test_the_optimizers_were_found():
    assert len(OPTIMIZERS) > 45
    assert {("adamw", "weight_decay"), ("ademamix", "b3"), ("prodigy", "learning_rate")} <= {*CASES}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("name", "key"), CASES)
@pytest.mark.slow
def test_after_a_seek_the_schedule_is_read_where_a_whole_run_reads_it(name, key):
    function, read = OPTIMIZERS[name], []
    parameters = inspect.signature(function).parameters

    def schedule(count):
        read.append(int(count))
        return 0.1

    def reads(state):
        gradients = jax.grad(loss)(WEIGHTS)
        if name == "dpsgd":  # It takes a gradient for each sample.
            gradients = jax.tree.map(lambda g: g[None], gradients)
        extra = {"value": loss(WEIGHTS), "grad": gradients, "value_fn": loss, "obj_fn": loss}
        read.clear()
        return optax.with_extra_args_support(tx).update(gradients, state, WEIGHTS, **extra)[1]

    arguments = {k: v for k, v in {**REQUIRED, "learning_rate": 0.1}.items() if k in parameters}
    if name == "lbfgs":
        arguments["linesearch"] = None
    try:
        tx = function(**{**arguments, key: schedule})
        state = reads(tx.init(WEIGHTS))
    except (TypeError, ValueError):
        assert (name, key) in NO_SCHEDULE
        return
    state = reads(reads(state))
    reads(state)
    whole = read.copy()
    assert whole and position(state) == 3
    reads(seek(tx.init(WEIGHTS), 3))
    assert read == whole


def test_counters_of_several_optimizers_move_together():
    rate, labels = to_optax(TENTHS), {"matrix": "a", "count": "b"}
    tx = optax.partition({"a": optax.contrib.prodigy(rate), "b": optax.adam(rate)}, labels)
    state = seek(tx.init(WEIGHTS), 50)
    assert (position(state), state.inner_states["a"].inner_state.count) == (50, 50)
    behind = state._replace(
        inner_states={**state.inner_states, "a": tx.init(WEIGHTS).inner_states["a"]}
    )
    with refused(r"disagree: \[0, 50\].*seek"):
        position(behind)
    # Here the count is prodigy's alone, as the schedule has one of its own.
    injected = seek(optax.inject_hyperparams(optax.contrib.prodigy)(rate).init(WEIGHTS), 50)
    assert (position(injected), injected.inner_state.count) == (50, 0)


def test_apply_every_counts_micro_batches():
    _, state = run(optax.chain(optax.apply_every(4), optax.sgd(to_optax(TENTHS))), [1] * 8)
    with refused("apply_every.*use optax.MultiSteps"):
        position(state)


def test_a_lookahead_that_resets_its_state():
    def after(updates, reset_state):
        tx = optax.lookahead(optax.sgd(to_optax(TENTHS)), 3, 0.5, reset_state)
        weights = optax.LookaheadParams.init_synced(ZERO)
        state = tx.init(weights)
        for _ in range(updates):
            state = tx.update(ZERO, state, weights)[1]
        return state

    assert position(after(7, False).fast_state) == 7
    for function in (position, jax.jit(position), lambda state: seek(state, 3)):
        with refused("reset_state=True.*restarts.*fast_state"):
            function(after(7, True))


def test_a_rate_under_optaxs_own_plateau_rule():
    tx = optax.chain(optax.sgd(to_optax(TENTHS)), optax.contrib.reduce_on_plateau(0.5, patience=1))
    _, state = tx.update(ZERO, tx.init(ZERO), value=1.0)
    assert (position(state), last_rate(TENTHS, state[0])) == (1, 0.1)
    for function in (last_rate, next_rate, state_dict):
        with refused("reduce_on_plateau scales the updates"):
            function(TENTHS, state)


def test_restored_moments_beside_a_count_of_zero():
    tx = optax.adam(to_optax(TENTHS))
    _, (adam, counter) = run(tx, [1] * 3)
    saved = state_dict(TENTHS, (adam, counter))
    for quiet in (tx.init(ZERO), (adam, counter)):
        load_state_dict(TENTHS, quiet, saved)
    with refused("restored moments beside a count of 0"):
        load_state_dict(TENTHS, (adam._replace(count=adam.count * 0), counter), saved)


@pytest.mark.parametrize("precision", ["auto", "double", "single", "table"])
@pytest.mark.parametrize("mapped", [jax.vmap, lambda f: jax.jit(jax.vmap(f)), lambda f: f])
def test_counts_that_are_sharded_on_an_explicit_mesh(precision, mapped):
    s = lrsched.warmup_linear(1, 8, 4)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    counts = jax.device_put(np.arange(8, dtype=np.int32), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        rates = mapped(to_optax(s, precision=precision))(counts)
    assert np.asarray(rates).tolist() == [0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25]
    assert rates.sharding.spec == P("x")


@pytest.mark.parametrize("precision", ["auto", "double"])
@pytest.mark.parametrize("name", ["table", "ramp shapes", "switch, repeat"])
def test_no_index_is_out_of_bounds(name, precision):
    s = catalogue()[name]
    checked = jax.jit(checkify.checkify(to_optax(s, precision=precision), checkify.index_checks))
    for k in (*range(0, s.total or 999, 13), 10**6):
        error, rate = checked(np.int32(k))
        assert (error.get(), flushed(rate)) == (None, expected(s, [k]))


def test_no_transfer_is_implicit():
    state = optax.inject_hyperparams(optax.adam)(steerable(TENTHS)).init(ZERO)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    for placed in (state, jax.device_put(state, NamedSharding(mesh, P()))):
        with jax.transfer_guard("disallow"):
            moved = rescale(seek(placed, 4), 0.5)
            assert next_rate(TENTHS, moved) == 0.25
        for old, new in zip(jax.tree.leaves(placed), jax.tree.leaves(moved), strict=True):
            assert (old.sharding, old.committed) == (new.sharding, new.committed)


@pytest.mark.parametrize("given", [lambda s: s, to_optax, steerable])
def test_rates_for_logging_inside_and_outside_jit(given):
    tx = optax.inject_hyperparams(optax.sgd)(steerable(TENTHS))

    def logged(state):
        return position(state), last_rate(given(TENTHS), state), next_rate(given(TENTHS), state)

    state = rescale(run(tx, [1] * 2, rescale(tx.init(ZERO), 0.3))[1], 0.7)
    right = (2, 0.3 * TENTHS(1), 0.3 * 0.7 * TENTHS(2))
    assert logged(state) == right
    assert jax.jit(logged)(state) == tuple(np.float32(right))
    with jax.debug_nans():
        assert jax.jit(logged)(tx.init(ZERO))[1] == 0
        assert jax.vmap(lambda _: logged(rescale(tx.init(ZERO), _))[1])(jnp.ones(2)).tolist() == [
            0,
            0,
        ]
    assert state_dict(given(TENTHS), state) == state_dict(TENTHS, state)


def test_counters_that_disagree_inside_jit():
    state = optax.sgd(to_optax(TENTHS)).init(ZERO)
    k, rate = jax.jit(lambda both: (position(both), next_rate(TENTHS, both)))(
        (state, seek(state, 3))
    )
    assert k == -1 and np.isnan(rate)


def test_the_users_own_mappings_are_no_counters():
    own = optax.GradientTransformation(lambda _: {"count": jnp.int32(4)}, None)
    state = seek(optax.chain(own, optax.sgd(to_optax(TENTHS))).init(ZERO), 7)
    assert (position(state), state[0]["count"]) == (7, 4)
    for other in (optax.adam(0.1).init({"count": 0}), {"count": ZERO}, {"count": "text"}):
        with pytest.raises(ScheduleError, match="no schedule counter"):
            position(other)


def test_a_template_with_shapes_in_place_of_adams_arrays():
    tx = optax.adam(to_optax(TENTHS))
    assert position(seek((jax.eval_shape(tx.init, ZERO)[0], tx.init(ZERO)[1]), 3)) == 3


def test_which_rates_a_multiplier_applies_to():
    one, half = lrsched.constant(1), lrsched.constant(0.5)
    build = optax.inject_hyperparams(optax.adamw)
    state = rescale(build(steerable(one), weight_decay=to_optax(half)).init(ZERO), 0.25)
    assert next_rate([steerable(one), one], state) == [0.25, 0.25]
    assert next_rate({"weight_decay": to_optax(half)}, state) == {"weight_decay": 0.5}
    with refused("could be either.*put it in a mapping"):
        next_rate(to_optax(half), state)
    assert next_rate({"lr": one, "weight_decay": half}, state) == {"lr": 0.25, "weight_decay": 0.5}
    with pytest.raises(ScheduleError, match="could be either"):
        next_rate({"encoder": one}, state)
    all_steerable = rescale(build(steerable(one)).init(ZERO), 0.25)
    assert next_rate({"encoder": one}, all_steerable) == {"encoder": 0.25}
    # A chain is a product, so its one steerable factor cuts all of it.
    chain = optax.chain(
        optax.scale_by_schedule(to_optax(half)), optax.inject_hyperparams(optax.sgd)(steerable(one))
    )
    assert run(chain, [-1], rescale(chain.init(ZERO), 0.25))[0] == [0.125]
