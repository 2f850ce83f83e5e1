"""The formulas' operations on `lax` primitives.

`jax.numpy` would promote Python numbers through float64, which a TPU module must not hold, and
takes several times as long to trace.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from lrsched.numeric.ops import Ops


def _lifted(primitive: Callable[..., Any]) -> Callable[..., "Scalar"]:
    """A `lax` primitive as an operation on `Scalar` objects and Python numbers."""

    def operation(*arguments: Any) -> "Scalar":
        dtype = next(x.array.dtype for x in arguments if isinstance(x, Scalar))
        arrays = (x.array if isinstance(x, Scalar) else dtype.type(x) for x in arguments)
        return Scalar(primitive(*arrays))

    return operation


def _reflected(operation: Callable[..., "Scalar"]) -> Callable[..., "Scalar"]:
    return lambda a, b: operation(b, a)


def _divide(a: Any, b: Any) -> Any:
    # XLA turns k / n into k * (1 / n), and a / b / c into a / (b * c), which round differently.
    # Swapping the operands where `a` is NaN changes no result, and hides both patterns.
    number = lax.eq(a, a)
    return lax.div(lax.select(number, a, b), lax.select(number, b, a))


class Scalar:
    """A traced scalar. A Python number that meets it is cast to its type on the host."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array

    __add__ = __radd__ = _lifted(lax.add)
    __mul__ = __rmul__ = _lifted(lax.mul)
    __sub__ = _lifted(lax.sub)
    __rsub__ = _reflected(__sub__)
    __truediv__ = _lifted(_divide)
    __neg__ = _lifted(lax.neg)
    __abs__ = _lifted(lax.abs)


def operations(dtype: type[np.floating[Any]]) -> Ops:
    exp, power, maximum = _lifted(lax.exp), _lifted(lax.pow), _lifted(lax.max)
    double = dtype is np.float64
    return Ops(
        # Every formula also runs at positions outside its piece. The bound keeps NaN out of those
        # unused results, where it would mislead JAX's NaN checks.
        real=lambda n: Scalar(lax.convert_element_type(maximum(n, 0).array, dtype)),
        sin=_lifted(lax.sin),
        sqrt=_lifted(lax.sqrt),
        exp=exp,
        expm1=_lifted(lax.expm1),
        log1p=_lifted(lax.log1p),
        power=power,
        compound=lambda base, log, exponent: (
            power(base, exponent) if double else exp(log * exponent)
        ),
        minimum=_lifted(lax.min),
        maximum=maximum,
        quotient=_lifted(lax.div),
        remainder=_lifted(lax.rem),
    )
