"""What is built for a GPU or a TPU. The modules are exported for them, and run on the CPU."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax import lax

import lrsched
from lrsched import ScheduleError, shapes, to_optax
from lrsched.backends.optax import arithmetic
from lrsched.ir import nodes
from lrsched.parity.catalogue import catalogue
from tests.backends.optax_rig import COSINE, LAST, SINGLE_ULPS, expected, flushed, marks, ulps
from tests.recipe_cases import NAMES, recipes
from tests.strategies import schedules

BOUND = 1_048_576  # Up to this length, a TPU's default is exact.
WITHIN_THE_BOUND = [name for name, s in catalogue().items() if (s.total or math.inf) <= BOUND]


def exported(s, platform, counts, **options):
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    rate = jax.jit(to_optax(s, **options))
    return jax.export.export(rate, platforms=[platform], disabled_checks=anywhere)(counts)


def module(s, platform, **options):
    return exported(s, platform, np.int32(0), **options).mlir_module()


def run(s, platform, counts):
    counts = np.asarray(counts, np.int32)
    return flushed(exported(s, platform, counts).call(counts))


def holds(text, dtype):
    return bool(re.search(rf"tensor<(\d+x)*{dtype}>", text))


@pytest.mark.parametrize("name", catalogue())
def test_only_a_tpu_goes_without_float64(name):
    s = catalogue()[name]
    assert holds(module(s, "cuda"), "f64") or name == "constant"
    assert "f64" not in module(s, "tpu")


@pytest.mark.parametrize(
    "s",
    [
        *(pytest.param(catalogue()[name], id=name) for name in ("constant", *WITHIN_THE_BOUND)),
        lrsched.warmup_cosine(3e-4, 50_000),
        lrsched.warmup_cosine(3e-4, BOUND, 2_000),
    ],
)
def test_a_tpu_is_exact_within_the_bound(s):
    counts = [*range((s.total or 0) + 8), LAST]
    assert (run(s, "tpu", counts) == expected(s, counts)).all()
    assert run(s, "tpu", -3) == np.float32(s(0))


def test_past_the_bound_a_tpu_computes_in_float32():
    s, counts = lrsched.warmup_cosine(3e-4, BOUND + 1), np.arange(0, BOUND, 64, dtype=np.int32)
    assert (run(s, "tpu", counts) == flushed(to_optax(s, precision="single")(counts))).all()
    assert len(module(s, "tpu")) < 100_000


def test_a_table_follows_the_schedule_where_numpy_would_round_the_other_way(monkeypatch):
    middle = 1 + 2.0**-24  # Between two float32 numbers, and rounded down to the even one.
    s, values = lrsched.sequence(lrsched.constant(middle, 2), COSINE), lrsched.Schedule.values
    monkeypatch.setattr(lrsched.Schedule, "values", lambda *a: np.nextafter(values(*a), 2))
    assert run(s, "tpu", 1) == 1


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm"])
def test_other_platforms_never_build_the_table(platform, monkeypatch):
    monkeypatch.setattr(lrsched.Schedule, "values", lambda *_: pytest.fail("it was built"))
    assert len(module(lrsched.warmup_cosine(3e-4, BOUND), platform)) < 100_000


def test_one_module_for_several_platforms():
    both = jax.export.export(jax.jit(to_optax(COSINE)), platforms=["tpu", "cpu"])(np.int32(0))
    assert both.call(np.int32(5000)) == np.float32(COSINE(5000))


@pytest.mark.parametrize("name", catalogue())
def test_the_gpus_arrangement_gives_the_same_rates(name):
    s = catalogue()[name]
    counts = [*range(1_100), *marks(s.total or 10**6)]
    assert (run(s, "cuda", counts) == expected(s, counts)).all()
    assert run(s, "cuda", 7) == np.float32(s(7))


@settings(max_examples=40)
@given(s=schedules)
def test_the_gpus_arrangement_on_random_trees(s):
    counts = [*range(120), 999, 1000, 10**6 - 1, 10**6, LAST]
    assert (run(s, "cuda", counts) == expected(s, counts)).all()


def test_the_gpus_arrangement_with_many_pieces_in_a_cycle():
    teeth = lrsched.sequence(*(lrsched.ramp(1, 1 / (i + 2), 3) for i in range(70)))
    s = lrsched.with_warmup(lrsched.repeat(teeth), 5)
    assert (run(s, "cuda", range(500)) == expected(s, range(500))).all()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_clocks_are_32_bit(platform):
    wide = [name for name, s in catalogue().items() if holds(module(s, platform), "i64")]
    assert wide == ["cosine_restarts"]  # One of its growing cycles ends after update 2**31.


SAW = lrsched.repeat(lrsched.ramp(0, 1, 7))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "s",
    [
        lrsched.shift(lrsched.inverse_sqrt(1, timescale=4), 1),
        lrsched.shift(SAW, 1),
        lrsched.ramp(1, 0, LAST + 1),
        lrsched.ramp(1, 0, LAST),
        lrsched.shift(lrsched.ramp(0, 1, LAST + 1), 2),
        lrsched.with_warmup(lrsched.paced(SAW, {0: 2}), LAST // 2 + 9),
        lrsched.paced(SAW, {0: 3}),
        lrsched.repeat(lrsched.ramp(0, 1, 2**32)),
        lrsched.repeat(lrsched.paced(SAW, {0: 2**30 + 1}), period=5),
        lrsched.per_epoch(lrsched.shift(lrsched.inverse_sqrt(1, timescale=4), 2**31 - 2), 9),
    ],
)
def test_no_clock_wraps(s, platform):
    counts = [*range(20), *(k + i for k in (2**30, LAST - 9) for i in range(-9, 10))]
    assert (run(s, platform, counts) == expected(s, counts)).all()


def test_wide_counts_keep_their_range():
    s = lrsched.ramp(0, 1, 2**33)
    assert to_optax(s)(np.uint32(2**31)) == 0.25
    assert to_optax(s)(2**32) == 0.5
    assert to_optax(COSINE, precision="table")(2**32 + 5000) == 0


def nudged(operation, steps):
    """`operation` with its results moved by so many ulp. Zeros stay, and so do exact quotients."""

    def moved(*arguments):
        result = operation(*arguments)
        bits = lax.bitcast_convert_type(result, f"int{8 * result.dtype.itemsize}")
        exact = result == 0
        if operation is DIVIDE:
            exact |= jnp.frexp(arguments[1])[0] == 0.5
        return jnp.where(exact, result, lax.bitcast_convert_type(bits + steps, result.dtype))

    return moved


DIVIDE, MATHS = (
    arithmetic._divide,
    {name: getattr(lax, name) for name in ("sin", "sqrt", "exp", "pow")},
)


def test_an_exponent_of_a_half_does_not_depend_on_pow(monkeypatch):
    """The exact rate is half a float64 ulp under a float32 boundary, and CUDA's pow goes over."""
    monkeypatch.setattr(lax, "pow", nudged(lax.pow, 2))
    s, k = lrsched.inverse_sqrt(3e-4, warmup=800_001), np.int32(24_037_495)
    assert run(s, "cuda", k) == np.float32(s(k)) == np.float32(5.4729553e-05)


@pytest.mark.parametrize(
    "s",
    [
        nodes.PowerLaw(1, 3, 0.5),
        nodes.PowerLaw(1, 3, -0.5),
        *(
            lrsched.ramp(*ends, 9, shape)
            for ends in ((0, 1), (1, 0))
            for shape in (shapes.Polynomial(0.5), shapes.Power(0.5))
        ),
    ],
)
def test_an_exponent_of_a_half_is_a_square_root(s):
    operations = set(re.findall(r"stablehlo\.(\w+)", module(s, "cuda")))
    assert operations & {"sqrt", "power", "exponential_minus_one"} == {"sqrt"}


@pytest.mark.parametrize("name", NAMES)
def test_single_precision_with_a_gpus_errors(name, monkeypatch):
    """Every operation is off by the most that NVIDIA documents for it, one way or the other."""
    s, counts = recipes(100_000)[name][0], np.arange(100_008, dtype=np.int32)
    for quotients, others in itertools.product((-1, 1), repeat=2):
        division = arithmetic._lifted(nudged(DIVIDE, 2 * quotients))
        monkeypatch.setattr(arithmetic.Scalar, "__truediv__", division)
        for function, most in {"sin": 2, "sqrt": 1, "exp": 2, "pow": 4}.items():
            monkeypatch.setattr(lax, function, nudged(MATHS[function], most * others))
        rates = to_optax(s, precision="single")(counts)
        assert ulps(rates, s.values(counts)) <= SINGLE_ULPS["gpu"]


def test_the_graph_does_not_grow_with_the_parts():
    def equations(parts):
        ramps = [
            lrsched.ramp(1, 1 / (i + 2), 5 + i, ("linear", "cosine")[i % 2]) for i in range(parts)
        ]
        s = lrsched.sequence(*ramps, *(lrsched.repeat(ramp, 2) for ramp in ramps))
        return [module(s, platform).count(" = stablehlo.") for platform in ("cpu", "cuda")]

    (cpu, gpu), (short_on_cpu, _), (_, long_on_gpu) = map(equations, (500, 6, 100))
    assert cpu == short_on_cpu > 50
    assert gpu == long_on_gpu


@pytest.mark.parametrize(
    ("s", "precision", "message"),
    [
        (lrsched.inverse_sqrt(1, 5), "table", "never ends; end it"),
        (lrsched.warmup_cosine(1, 10**9), "table", "up to 10,000,000 updates.*1,000,000,000"),
        (COSINE, "float64", "precision='float64' is unknown"),
        (nodes.Clock(lrsched.cyclic(1, 5), scale=0.123456789012345), "auto", "64-bit integers"),
        (abs, "auto", "not a schedule"),
    ],
)
def test_refusals(s, precision, message):
    with pytest.raises(ScheduleError, match=message):
        to_optax(s, precision=precision)


def test_an_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 7, 2))
    with pytest.raises(ScheduleError, match="upgrade to jax 0.8.0"):
        to_optax(COSINE)


def test_an_unconverted_schedule_says_so():
    with pytest.raises(ScheduleError, match="pass lrsched.to_optax"):
        jax.jit(lambda k: COSINE(k))(1)


def test_building_touches_no_device(python):
    code = """
import lrsched
from jax._src import xla_bridge
for precision in "auto", "double", "single", "table":
    lrsched.to_optax(lrsched.warmup_cosine(1, 10), precision=precision)
print(xla_bridge.backends_are_initialized())
"""
    assert python("-c", code).stdout == "False\n"
