"""How closely a run must agree with `s(k)`, and which differences the contract allows.

A weight shows its rate only as finely as the optimizer computes, so each run has a `Resolution`.
Most are compared bit for bit. A tolerance of one ulp would hide real faults, so the one sound
reason for such a difference is tested for instead: `is_tie` computes the update again with 50
digits, to see whether its exact rate lies on a float32 rounding boundary.
"""

import math
from dataclasses import replace
from enum import Enum

import mpmath
import numpy as np

from lrsched.ir.schedule import Schedule, lowered
from lrsched.ir.terms import PYTHON_HOST
from lrsched.numeric.ops import PYTHON

SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # XLA flushes smaller rates to zero.
_TIE_ULPS = 4


class Resolution(Enum):
    """What a weight can show of the rate that moved it."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    # Capturable AdamW divides by the rate and back, in float32. That is four roundings, and a
    # compiled GPU division may be 2 ulp off: 16 * 2**-23 covers them.
    DIVIDED = "2e-6"
    BFLOAT16 = "bfloat16"

    def rounded(self, rate: float) -> float:
        if self is not Resolution.FLOAT32:
            return rate
        with np.errstate(over="ignore"):
            rounded = float(np.float32(rate))
        return 0.0 if abs(rounded) < SMALLEST_NORMAL else rounded

    def agree(self, applied: float, expected: float) -> bool:
        share = {Resolution.DIVIDED: 2e-6, Resolution.BFLOAT16: 2**-8}.get(self)
        if share is None:
            return self.rounded(applied) == self.rounded(expected)
        return abs(applied - expected) <= share * expected + SMALLEST_NORMAL


def is_tie(schedule: Schedule, k: int, applied: float, multiplier: float = 1.0) -> bool:
    """Whether `applied` and `float32(s(k))` are neighbours, and either one is sound.

    They are if the exact rate lies so near the middle between them that the last digits of a
    float64 result decide its side. Two maths libraries need not agree on those digits.
    """
    expected = np.float32(multiplier * schedule(k))
    if applied not in [float(np.nextafter(expected, np.float32(to))) for to in (0, np.inf)]:
        return False
    middle = (applied + float(expected)) / 2
    with mpmath.workdps(50):
        exact = mpmath.mpf(multiplier) * _EXACT.bind(lowered(schedule).pieces.at(k))(k)
        return bool(abs(exact - middle) <= _TIE_ULPS * math.ulp(middle))


# The Python evaluator with mpmath's operations, so that it runs the same formulas with more digits.
_EXACT = replace(
    PYTHON_HOST,
    ops=PYTHON._replace(
        real=mpmath.mpf,
        compound=lambda base, _, exponent: mpmath.power(base, exponent),
        **{
            name: getattr(mpmath, name)
            for name in ("sin", "sqrt", "exp", "expm1", "log1p", "power")
        },
    ),
)
