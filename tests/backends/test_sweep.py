import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lrsched
from lrsched import ScheduleError
from lrsched.backends.optax import last_rate, position, sweep
from lrsched.parity.catalogue import catalogue
from tests.backends.optax_rig import LAST, SINGLE_ULPS, expected, flushed, ulps

SHAPES = ["linear", "cosine", "1-sqrt", lrsched.shapes.Polynomial(2), lrsched.shapes.Power(3)]
UPDATES = 320


def members(count):
    draw = random.Random(0)

    def one():
        peak, total, warmup = 10 ** draw.uniform(-5, 0), draw.randint(100, 300), draw.randint(0, 40)
        decay = draw.randint(1, total - warmup)
        return lrsched.wsd(peak, total, warmup, end="3%", decay=decay, shape=draw.choice(SHAPES))

    return [one() for _ in range(count)]


MEMBERS = members(256)
EXPECTED = np.array([expected(s, range(UPDATES)) for s in MEMBERS])


def trained(member, index):
    """How far SGD moves a weight in each update."""
    tx, zero = optax.sgd(member(index)), jnp.zeros(())
    return lax.scan(
        lambda state, _: tx.update(zero - 1, state)[::-1], tx.init(zero), length=UPDATES
    )


def test_under_vmap_and_scan(device):
    member = pickle.loads(pickle.dumps(sweep(MEMBERS)))
    with jax.default_device(jax.devices(device)[0]):
        states, moves = jax.jit(jax.vmap(lambda i: trained(member, i)))(jnp.arange(256))
        in_turn = lax.map(lambda i: member(i)(jnp.arange(UPDATES)), jnp.arange(256))
    assert (moves == EXPECTED).all() and (in_turn == EXPECTED).all()
    assert position(states) == UPDATES
    logged = jax.vmap(lambda i, state: last_rate(member(i), state))(jnp.arange(256), states)
    assert (logged == EXPECTED[:, -1]).all()


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharded_over_devices(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("members",), (kind,), devices=jax.devices("cpu"))
    member, spec = sweep(MEMBERS), P("members")
    run = jax.vmap(lambda i: trained(member, i)[1])
    if how == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        moves = jax.jit(run)(jax.device_put(np.arange(256), NamedSharding(mesh, spec)))
    assert (np.asarray(moves) == EXPECTED).all()
    assert moves.addressable_shards[0].data.shape == (64, UPDATES)


def test_members_of_every_kind():
    schedules = list(catalogue().values())
    member, counts = sweep(schedules), np.array([*range(1_100), 10**6, LAST], np.int32)
    rates = jax.vmap(lambda i: member(i)(counts))(jnp.arange(len(schedules)))
    assert (flushed(rates) == [expected(s, counts) for s in schedules]).all()


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_modules_for_other_devices(platform):
    member, anywhere = sweep(MEMBERS), [jax.export.DisabledSafetyCheck.platform()]
    rates = jax.jit(jax.vmap(lambda i: member(i)(jnp.arange(UPDATES))))
    module = jax.export.export(rates, platforms=[platform], disabled_checks=anywhere)
    exported = module(jnp.arange(256))
    assert (exported.call(jnp.arange(256)) == EXPECTED).all()
    assert ("f64" in exported.mlir_module()) == (platform == "cuda")


def test_single_precision():
    member = sweep(MEMBERS, precision="single")
    rates = jax.vmap(lambda i: member(i)(jnp.arange(UPDATES)))(jnp.arange(256))
    assert 0 < ulps(rates, EXPECTED) <= SINGLE_ULPS["cpu"]


def test_the_graph_does_not_grow_with_the_members():
    def equations(closed):
        inner = (eqn.params["jaxpr"] for eqn in closed.eqns if "jaxpr" in eqn.params)
        return len(closed.eqns) + sum(map(equations, inner))

    def size(count):
        member = sweep(members(count), precision="double")  # "auto" is one primitive until lowered.
        return equations(jax.make_jaxpr(lambda i, k: member(i)(k))(0, 0))

    assert size(64) == size(1024) > 50


def test_vmap_over_numpy_arrays_outside_jit():
    line = lrsched.ramp(0, 1, 2)
    assert jax.vmap(lrsched.to_optax(line))(np.arange(3)).tolist() == [0, 0.5, 1]
    assert jax.vmap(lambda i: sweep([line, 2 * line])(i)(1))(np.arange(2)).tolist() == [0.5, 1]


def test_indices():
    member = sweep(lrsched.constant(rate) for rate in (1, 2))
    assert (len(member), member(1)(0), member(np.int64(0))(0)) == (2, 2, 1)
    closed_over = jnp.int32(1)
    assert jax.jit(lambda k: member(closed_over)(k))(0) == 2
    with pytest.raises(ScheduleError, match="of a sweep, one member's"):
        last_rate(member, optax.ScaleByScheduleState(1))
    traced = jax.vmap(lambda i: member(i)(0))(jnp.arange(-1, 3))
    np.testing.assert_array_equal(traced, [np.nan, 1, 2, np.nan])
    for index, message in [(2, "use 0 to 1"), (0.5, "not one integer"), (jnp.arange(2), "vmap")]:
        with pytest.raises(ScheduleError, match=message):
            member(index)
    for schedules, message in [([], "no items"), ([1.0], r"schedules\[0\]=1.0 is not a schedule")]:
        with pytest.raises(ScheduleError, match=message):
            sweep(schedules)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: lrsched.warmup_cosine(x, 100),
        lambda x: lrsched.warmup_cosine(1, 100, x),
        lambda x: lrsched.wsd(1, 100, decay=9, end=x),
        lambda x: lrsched.constant(1) * x,
        lambda x: x * lrsched.constant(1),
    ],
)
@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_a_traced_argument_is_shown_the_way(build, transform):
    with pytest.raises(ScheduleError, match=r"traced.*sweep\(schedules\).*p \* to_optax\(unit\)"):
        transform(lambda x: lrsched.to_optax(build(x))(3))(jnp.ones(()))


def test_a_gradient_by_the_peak():
    unit = lrsched.warmup_linear(1, 4)
    assert jax.grad(lambda p: p * lrsched.to_optax(unit)(1))(3.0) == 0.75
