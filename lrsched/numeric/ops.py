"""The few operations that formulas may use, beside + - * / on their arguments.

Python, NumPy and JAX must compute the same digits, so each formula is written once, against an
`Ops`. Each evaluator supplies its own `Ops`, and so runs the same operations in the same order.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

# A Python number, a NumPy array or a JAX array, according to the evaluator.
Value: TypeAlias = Any
Curve: TypeAlias = Callable[[Value], Value]


class Ops(NamedTuple):
    real: Curve  # A non-negative integer as a float.
    sin: Curve
    sqrt: Curve
    exp: Curve
    expm1: Curve
    log1p: Curve
    power: Callable[[Value, Value], Value]
    # base ** exponent, given (base, log(base), exponent). float32 needs the logarithm, as it
    # cannot hold a base near 1; float64 uses the base, so that 0.5 ** 3 is exact.
    compound: Callable[[Value, Value, Value], Value]
    minimum: Callable[[Value, Value], Value]
    maximum: Callable[[Value, Value], Value]
    quotient: Callable[[Value, Value], Value]  # Of non-negative integers.
    remainder: Callable[[Value, Value], Value]


PYTHON = Ops(
    real=float,
    sin=math.sin,
    sqrt=math.sqrt,
    exp=math.exp,
    expm1=math.expm1,
    log1p=math.log1p,
    power=math.pow,
    compound=lambda base, _, exponent: math.pow(base, exponent),
    # Twice as fast as the builtins.
    minimum=lambda a, b: a if a < b else b,
    maximum=lambda a, b: a if a > b else b,
    quotient=lambda a, b: a // b,
    remainder=lambda a, b: a % b,
)
