"""A float64 as two 32-bit integers.

JAX holds no float64 unless its x64 flag is on, and a TPU holds none at all. So a state keeps each
float as its bits, and a compiled program puts them together in the widest type that it has.
"""

import struct
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

_Word = np.uint32
_SIGN = _Word(1 << 31)
_BIAS = _Word((1023 - 127) << 20)  # Between the two types' exponents, in a float64's high word.
_INFINITY_32, _INFINITY_64 = _Word(0xFF << 23), _Word(0x7FF << 20)


class Bits(NamedTuple):
    """The upper and lower 32 bits of a float64."""

    high: Any
    low: Any


def bits_of(number: float) -> Bits:
    return Bits(*struct.unpack(">II", struct.pack(">d", number)))


def float_of(bits: Bits) -> float:
    return float(struct.unpack(">d", struct.pack(">II", *bits))[0])


def as_float(high: jax.Array, low: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """The float64 with these bits, or the float32 nearest to it. A subnormal float32 becomes 0."""
    if dtype == np.float64:
        wide = [lax.convert_element_type(word, np.uint64) for word in (high, low)]
        return lax.bitcast_convert_type((wide[0] << np.uint64(32)) | wide[1], np.float64)
    # Change the exponent's bias, keep the top 23 bits of the fraction, and round by the next one.
    size = high & ~_SIGN
    bits = ((size - _BIAS) << _Word(3) | low >> _Word(29)) + (low >> _Word(28) & _Word(1))
    bits = _unless(size < _BIAS + _Word(1 << 20), 0, bits)
    bits = _unless(size >= _BIAS + _Word(0xFF << 20), _INFINITY_32, bits)
    bits = _unless(size > _INFINITY_64, _INFINITY_32 | 1 << 22, bits)  # NaN
    return lax.bitcast_convert_type(high & _SIGN | bits, np.float32)


def as_bits(number: jax.Array) -> Bits:
    """The bits of a float64 array, or of the float64 that equals a float32 one."""
    if number.dtype == np.float64:
        wide = lax.bitcast_convert_type(number, np.uint64)
        return Bits(*(word.astype(_Word) for word in (wide >> np.uint64(32), wide)))
    bits = lax.bitcast_convert_type(number, _Word)
    size = _unless(bits & _INFINITY_32 == 0, 0, bits & ~_SIGN)
    high = lax.select(
        size >= _INFINITY_32, size >> _Word(3) | _INFINITY_64, (size >> _Word(3)) + _BIAS
    )
    return Bits(bits & _SIGN | _unless(size == 0, 0, high), size << _Word(29))


def _unless(condition: jax.Array, then: Any, words: jax.Array) -> jax.Array:
    return lax.select(condition, lax.full_like(words, then), words)
