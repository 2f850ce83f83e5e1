"""Choosing how to compute a rate by the platform that it is compiled for.

Under `precision="auto"`, a CPU, a GPU and a TPU each need other code, and the platform is not known
while a function is traced. JAX's own answer, `lax.platform_dependent`, traces every branch on every
platform. The TPU's branch builds a table of up to a million rates, which a CPU or GPU would pay for
and throw away. So the choice is a JAX primitive of its own. It has a lowering rule for each
platform, and that rule traces only its own branch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

_Rates: TypeAlias = Callable[..., jax.Array]
_BRANCHES = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", None: "elsewhere"}


def by_platform(
    operands: Sequence[jax.Array],
    dtype: np.dtype[Any],
    *,
    cpu: _Rates,
    gpu: _Rates,
    elsewhere: _Rates,
) -> jax.Array:
    """The rates from one of three functions, which work element by element and return `dtype`."""
    operands = jax.lax.stop_gradient(operands)  # A float count is rounded down: its gradient is 0.
    rates = _rate.bind(*operands, dtype=dtype, cpu=cpu, gpu=gpu, elsewhere=elsewhere)
    return cast(jax.Array, rates)


def _lowering(branch: str, context: Any, *operands: Any, **options: Any) -> Any:
    def traced(*operands: jax.Array) -> jax.Array:
        # The flag covers only the tracing. Around the lowering too, it would turn JAX's own
        # platform index into a 64-bit integer.
        with jax.enable_x64(True):
            return cast(jax.Array, options[branch](*operands))

    return mlir.lower_fun(traced, multiple_results=False)(context, *operands)


_rate = Primitive("lrsched_rate")
_rate.def_impl(functools.partial(xla.apply_primitive, _rate))
_rate.def_abstract_eval(lambda count, *_, dtype, **__: count.update(dtype=dtype, weak_type=False))
batching.defvectorized(_rate)
for _platform, _branch in _BRANCHES.items():
    mlir.register_lowering(_rate, functools.partial(_lowering, _branch), _platform)
