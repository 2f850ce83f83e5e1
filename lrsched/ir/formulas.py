"""Every formula, written once for Python floats, NumPy and JAX.

A formula takes the operations, a term's numbers and its children's curves, and returns a curve:
a function of the integer position. Distances are taken between integers first, and made real
after, so that they are exact at any position and in any float type.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from lrsched.numeric.limits import LARGEST_VALUE
from lrsched.numeric.ops import Curve, Ops, Value

Formula: TypeAlias = Callable[..., Curve]


def constant(ops: Ops, value: Value) -> Curve:
    return lambda k: value


@functools.cache  # Evaluators tell same-shaped parts by the identity of the formula.
def ramp(weight: Callable[..., Value]) -> Formula:
    """The inside of a ramp, which starts `lead` before `first` and ends `lag` after `last`."""

    def formula(ops: Ops, *numbers: Value) -> Curve:
        first, last, lead, lag, length, low, span, *shape = numbers
        real, minimum = ops.real, ops.minimum
        # Unpacking even an empty list at each call would cost a tenth of the time.
        share: Callable[..., Value] = (lambda *at: weight(*at, *shape)) if shape else weight

        def curve(k: Value) -> Value:
            done = (real(k - first) + lead) / length
            left = (real(last - k) + lag) / length
            # `minimum` keeps the value within the ramp. It also keeps compilers from fusing the *
            # and + into one instruction, which would round differently from Python.
            return low + minimum(span * share(ops, done, left), span)

        return curve

    return formula


def power_law(
    ops: Ops, first: Value, lead: Value, timescale: Value, start: Value, exponent: Value
) -> Curve:
    return lambda k: start * ops.power((ops.real(k - first) + lead) / timescale, exponent)


# Every device rounds a square root correctly, while `power` differs between maths libraries.
def root_law(ops: Ops, first: Value, lead: Value, timescale: Value, start: Value) -> Curve:
    return lambda k: start * ops.sqrt((ops.real(k - first) + lead) / timescale)


def inverse_root_law(ops: Ops, first: Value, lead: Value, timescale: Value, start: Value) -> Curve:
    return lambda k: start * ops.sqrt(timescale / (ops.real(k - first) + lead))


def exponential(ops: Ops, *numbers: Value) -> Curve:
    first, speed, lead, unit, start, gamma, log_gamma = numbers

    def curve(k: Value) -> Value:
        return start * ops.compound(gamma, log_gamma, (speed * ops.real(k - first) + lead) / unit)

    return curve


def stairs(ops: Ops, scale: Value, shift: Value, period: Value, inner: Curve) -> Curve:
    return lambda k: inner(ops.quotient(scale * k + shift, period))


def cycles(ops: Ops, scale: Value, shift: Value, period: Value, inner: Curve) -> Curve:
    return lambda k: inner(ops.remainder(scale * k + shift, period))


def add(ops: Ops, a: Curve, b: Curve) -> Curve:
    return lambda k: ops.minimum(a(k) + b(k), LARGEST_VALUE)


def multiply(ops: Ops, a: Curve, b: Curve) -> Curve:
    return lambda k: ops.minimum(a(k) * b(k), LARGEST_VALUE)


def minimum(ops: Ops, a: Curve, b: Curve) -> Curve:
    return lambda k: ops.minimum(a(k), b(k))


def maximum(ops: Ops, a: Curve, b: Curve) -> Curve:
    return lambda k: ops.maximum(a(k), b(k))


POINTWISE: dict[str, Formula] = {f.__name__: f for f in (add, multiply, minimum, maximum)}
