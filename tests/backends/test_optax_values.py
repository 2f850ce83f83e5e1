"""What Optax gets: `float32(s(k))`, under every transform and precision, on each device."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import lrsched
from lrsched import to_optax
from lrsched.ir import nodes
from lrsched.parity.resolution import is_tie
from tests.backends.optax_rig import COSINE, LAST, SINGLE_ULPS, expected, flushed, marks, ulps
from tests.recipe_cases import NAMES, SIZES, recipes
from tests.strategies import schedules


@pytest.fixture(autouse=True)
def on_device(device):
    with jax.default_device(jax.devices(device)[0]):
        yield


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_every_update_of_every_recipe(name, device):
    for n in SIZES:
        s, _ = recipes(n)[name]
        rate, chunk = jax.jit(jax.vmap(to_optax(s))), min(n + 64, 2**19)
        for first in range(0, n + 64, chunk):
            counts = np.arange(first, first + chunk, dtype=np.int32)
            got, want = np.asarray(rate(counts)), s.values(counts).astype(np.float32)
            differing = () if (got == want).all() else np.flatnonzero(flushed(got) != flushed(want))
            for i in differing:
                # The CPU shares NumPy's maths library, and a GPU has its own.
                assert device == "gpu" and is_tie(s, int(counts[i]), float(got[i])), (n, counts[i])
        counts = np.resize(marks(n), chunk)
        assert (flushed(rate(counts))[:64] == expected(s, counts[:64])).all()


def shard_mapped(f, counts, device):
    mesh = Mesh(np.array(jax.devices(device)), ("i",))
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i")))(counts)


TRANSFORMS = {
    "jit": lambda f, counts, _: list(map(jax.jit(f), counts)),
    "scan": lambda f, counts, _: jax.lax.scan(lambda c, k: (c, f(k)), 0, counts)[1],
    "grad": lambda f, counts, _: jax.grad(jax.jit(lambda w: (w * f(counts)).sum()))(jnp.ones(64)),
    "shard_map": shard_mapped,
}
MORE_TRANSFORMS = {
    "eager": lambda f, counts, _: [f(int(k)) for k in counts],
    "vmap of jit": lambda f, counts, _: jax.vmap(jax.jit(f))(counts),
    "matrix": lambda f, counts, _: f(counts.reshape(8, 8)).ravel(),
    "cond": lambda f, counts, _: jax.lax.map(
        lambda k: jax.lax.cond(k >= 0, f, jnp.float32, k), counts
    ),
    "remat": lambda f, counts, _: jax.grad(jax.checkpoint(lambda w: (w * f(counts)).sum()))(
        jnp.ones(64)
    ),
    "pmap": lambda f, counts, device: jax.pmap(f, backend=device)(counts[None])[0],
    "unsigned": lambda f, counts, _: f(counts.astype(np.uint32)),
    "scalar shard_map": lambda f, counts, device: shard_mapped(
        lambda c: jax.lax.map(f, c), counts, device
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", NAMES)
def test_recipes_under_transforms(name, transform, device):
    s, counts = recipes(40_000_000)[name][0], marks(40_000_000)
    assert (
        flushed(TRANSFORMS[transform](to_optax(s), counts, device)) == expected(s, counts)
    ).all()


@pytest.mark.parametrize("transform", MORE_TRANSFORMS)
def test_more_transforms(transform, device):
    s = lrsched.sequence(COSINE, lrsched.cyclic(1, 7, gain=0.99) * nodes.Table([1, 0.5]))
    counts = marks(100_000)
    assert (
        flushed(MORE_TRANSFORMS[transform](to_optax(s), counts, device)) == expected(s, counts)
    ).all()


def test_explicitly_sharded_state(device):
    count = len(jax.devices(device))
    mesh = jax.make_mesh(
        (count,), ("i",), (jax.sharding.AxisType.Explicit,), devices=jax.devices(device)
    )
    with jax.set_mesh(mesh):
        weights = jax.device_put(jnp.ones(2 * count), P("i"))
        moved = jax.jit(lambda w, k: w * to_optax(COSINE)(k))(
            weights, jax.device_put(np.int32(5000), P())
        )
    assert (np.asarray(moved) == np.float32(COSINE(5000))).all()


@settings(max_examples=60)
@given(s=schedules)
def test_random_trees(s):
    counts = np.array([*range(120), 999, 1000, 10**6 - 1, 10**6, LAST], np.int32)
    with jax.enable_x64(True):
        got = np.asarray(to_optax(s)(counts))
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, [s(int(k)) for k in counts], rtol=2e-14, atol=1e-290)
    assert (flushed(got) == expected(s, counts)).all()


def test_faults_of_float32_schedules():
    root = jax.jit(to_optax(lrsched.warmup_polynomial(1, 1000, power=0.5)))
    assert (root(1000), root(5000)) == (0, 0)
    stairs = jax.jit(to_optax(lrsched.step_decay(1, 41, 0.5)))
    assert (stairs(40), stairs(41)) == (1, 0.5)
    assert jax.jit(to_optax(lrsched.warmup_cosine(1, 100_000)))(99_999) == np.float32(2.4674011e-10)


@pytest.mark.parametrize("precision", ["auto", "double", "single"])
def test_tokens_do_not_wrap(precision):
    rate = jax.jit(
        to_optax(lrsched.paced(lrsched.ramp(0, 1, 2**43), {0: 4_194_304}), precision=precision)
    )
    assert (rate(512), rate(2**20), rate(LAST)) == (2**31 / 2**43, 0.5, 1)


def test_the_result_is_strongly_typed_and_x64_stays_off():
    rate = to_optax(COSINE)(7)
    assert (rate.dtype, rate.weak_type, rate.shape) == (np.float32, False, ())
    assert jnp.zeros(1).dtype == np.float32
    assert to_optax(COSINE)(jnp.int32(-3)) == 0


def test_a_float_count_has_no_gradient():
    assert jax.grad(lambda t: t * to_optax(COSINE)(t))(5000.5) == np.float32(COSINE(5000))


def test_no_nan_in_unused_pieces():
    with jax.debug_nans(True), jax.disable_jit():
        assert (
            to_optax(lrsched.wsd(1, 100, 4, decay=9, shape="1-sqrt"), precision="double")(2) == 0.5
        )


@pytest.mark.parametrize("name", NAMES)
def test_single_precision(name, device):
    s, _ = recipes(100_000)[name]
    counts = np.arange(100_008, dtype=np.int32)
    assert ulps(to_optax(s, precision="single")(counts), s.values(counts)) <= SINGLE_ULPS[device]


def test_table_precision():
    counts = np.array([*range(100_008), LAST], np.int32)
    assert (to_optax(COSINE, precision="table")(counts) == flushed(COSINE.values(counts))).all()


def test_pickling_and_other_forms():
    rates = pickle.loads(pickle.dumps(to_optax({"lr": COSINE, "b1": [COSINE * 2]})))
    assert rates["lr"] == to_optax(COSINE)
    assert rates["b1"][0](2000) == np.float32(6e-4)


def test_inside_optaxs_join_schedules():
    joined = optax.join_schedules([optax.constant_schedule(1.0), to_optax(COSINE)], [10])
    assert (joined(5), joined(2010)) == (1, np.float32(3e-4))
    assert (to_optax(COSINE)([0, 2000]) == np.float32([0, 3e-4])).all()
