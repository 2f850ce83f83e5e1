"""The shapes of a ramp. Those without a parameter are named by text, such as "cosine".

With progress `p` from 0 to 1, a ramp is `end + (start - end) * f(p)`, whether it falls or rises.
Each class states its `f` in the textbook form, but does not compute it that way. A form such as
`1 + cos(pi * p)` subtracts nearly equal numbers at the end of a decay, and so loses the digits of a
rate near 0.

A shape therefore has two functions without such a subtraction: `ahead` gives `f`, the share of the
change that is still to come, and `behind` gives `1 - f`. Both get `done = p` and `left = 1 - p`,
each computed from its own end of the ramp. A falling ramp uses `ahead` and a rising one `behind`,
so that either adds a positive amount to its lower end.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias

from lrsched.errors import ScheduleError, choices, shown
from lrsched.numeric import scalars
from lrsched.numeric.ops import Ops, Value

__all__ = ["Composed", "Exponential", "Logarithmic", "Polynomial", "Power", "Shape", "Tanh"]

Weight: TypeAlias = Callable[..., Value]
_SHAPES: dict[str, type["Shape"]] = {}
_QUARTER_TURN = math.pi / 2


@dataclass(frozen=True)
class Shape:
    """The base class of all shapes. A shape says how a ramp gets from its start to its end.

    With progress `p` from 0 to 1, a ramp is `end + (start - end) * f(p)`, whether it rises or
    falls. So `f` runs from 1 to 0, and a shape that falls fast at first also rises fast at first.

    Give a shape without parameters by its name:

    - `"linear"` is `f = 1 - p`.
    - `"cosine"` is `f = (1 + cos(pi * p)) / 2`.
    - `"1-sqrt"` is `f = 1 - sqrt(p)`.
    - `"geometric"` makes the ramp `start * (end / start) ** p`, a straight line on a log scale.
      Both ends must be above 0.

    The shapes with parameters are the subclasses in `lrsched.shapes`. Give one as an object, or in
    a file or config as a mapping such as `{"type": "polynomial", "power": 2}`. A subclass is known
    to builders and files by its `name`.

    Example:
        >>> import lrsched
        >>> lrsched.ramp(1, 0, 4, "1-sqrt")(1)
        0.5
        >>> lrsched.ramp(1, 0, 4, {"type": "polynomial", "power": 2})
        ramp(1.0, 0.0, 4, Polynomial(2.0))
    """

    name: ClassVar[str]
    ahead: ClassVar[Weight]
    behind: ClassVar[Weight]

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        _SHAPES[name] = cls

    def _weights(self) -> tuple[Weight, Weight]:
        return type(self).ahead, type(self).behind

    def _numbers(self, start: float, end: float) -> tuple[float, ...]:
        """The parameters that `ahead` and `behind` take after `left`, for a ramp of these ends."""
        return tuple(getattr(self, field.name) for field in fields(self))

    def _check(self, key: str, least: float, most: float) -> None:
        object.__setattr__(self, key, scalars.between(key, getattr(self, key), least, most))


ShapeLike: TypeAlias = Shape | str | Mapping[str, Any]


class Linear(Shape, name="linear"):
    """f = 1 - p"""

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value) -> Value:
        return left

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value) -> Value:
        return done


class Cosine(Shape, name="cosine"):
    """f = (1 + cos(pi p)) / 2"""

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value) -> Value:
        # By the half-angle formula, f is sin(pi (1 - p) / 2) ** 2.
        sine = ops.sin(_QUARTER_TURN * left)
        return sine * sine

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value) -> Value:
        return Cosine.ahead(ops, left, done)


class OneMinusSqrt(Shape, name="1-sqrt"):
    """f = 1 - sqrt(p)"""

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value) -> Value:
        return left / (1.0 + ops.sqrt(done))

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value) -> Value:
        return ops.sqrt(done)


# `ahead` and `behind` for an exponent of a half. Every device rounds a square root correctly,
# while `power` differs between maths libraries.
_ROOT_OF_DONE: tuple[Weight, Weight] = (
    lambda ops, done, left, _: OneMinusSqrt.ahead(ops, done, left),
    lambda ops, done, left, _: OneMinusSqrt.behind(ops, done, left),
)
_ROOT_OF_LEFT: tuple[Weight, Weight] = (
    lambda ops, done, left, _: OneMinusSqrt.behind(ops, left, done),
    lambda ops, done, left, _: OneMinusSqrt.ahead(ops, left, done),
)


@dataclass(frozen=True)
class Polynomial(Shape, name="polynomial"):
    """The shape `f = (1 - p) ** power`, the usual polynomial decay.

    For a warm-up of `p ** n`, use `Power(n)`. A rising ramp in this shape is `1 - (1 - p) ** power`
    of the way up.

    Args:
        power: From 1e-6 to 1000. 1 gives a straight line, and a larger one changes faster at first.

    Example:
        >>> from lrsched import ramp
        >>> [ramp(1, 0, 4, Polynomial(2))(k) for k in range(5)]
        [1.0, 0.5625, 0.25, 0.0625, 0.0]
    """

    power: float

    def __post_init__(self) -> None:
        self._check("power", 1e-6, 1e3)

    def _weights(self) -> tuple[Weight, Weight]:
        return _ROOT_OF_LEFT if self.power == 0.5 else super()._weights()

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value, power: Value) -> Value:
        return ops.power(left, power)

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value, power: Value) -> Value:
        # This is 1 - left ** power, as 1 / left = 1 + done / left. Inside a composed shape, `left`
        # can underflow to 0.
        return -ops.expm1(-power * ops.log1p(done / ops.maximum(left, 1e-37)))


@dataclass(frozen=True)
class Power(Shape, name="power"):
    """The shape `f = 1 - p ** exponent`. A warm-up from 0 in this shape is `peak * p ** exponent`.

    Args:
        exponent: From 1e-6 to 1000. 1 gives a straight line, and a larger one changes more slowly
            at first. 0.5 gives `"1-sqrt"`.

    Example:
        >>> from lrsched import ramp
        >>> [ramp(0, 1, 4, Power(2))(k) for k in range(5)]
        [0.0, 0.0625, 0.25, 0.5625, 1.0]
    """

    exponent: float

    def __post_init__(self) -> None:
        self._check("exponent", 1e-6, 1e3)

    def _weights(self) -> tuple[Weight, Weight]:
        return _ROOT_OF_DONE if self.exponent == 0.5 else super()._weights()

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value, exponent: Value) -> Value:
        return Polynomial.behind(ops, left, done, exponent)

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value, exponent: Value) -> Value:
        return Polynomial.ahead(ops, left, done, exponent)


@dataclass(frozen=True)
class Exponential(Shape, name="exponential"):
    """The shape `f = (ratio ** p - ratio) / (1 - ratio)`.

    This is an exponential curve from 1 to `ratio`, moved and scaled to end at 0. Unlike
    `"geometric"`, it can therefore start or end at a rate of 0.

    Args:
        ratio: The slope at the end over the slope at the start, from 1e-30 to 1e30 but not 1. Below
            1, the ramp changes fast at first.

    Example:
        >>> from lrsched import ramp
        >>> round(ramp(1, 0, 2, Exponential(0.25))(1), 6)
        0.333333
    """

    ratio: float

    def __post_init__(self) -> None:
        self._check("ratio", 1e-30, 1e30)
        if self.ratio == 1:
            raise ScheduleError("ratio=1 is a straight line; use shape='linear'")

    def _numbers(self, start: float, end: float) -> tuple[float, ...]:
        return (math.log(self.ratio),)

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value, log_ratio: Value) -> Value:
        return Exponential.behind(ops, left, done, -log_ratio)

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value, log_ratio: Value) -> Value:
        down = -abs(log_ratio)  # With no positive exponent, nothing can overflow.
        rising = ops.exp(-ops.maximum(log_ratio, 0.0) * left)
        return rising * ops.expm1(down * done) / ops.expm1(down)


class Geometric(Shape, name="geometric"):
    """The rate is start * (end / start) ** p: a straight line on a log scale."""

    ahead = staticmethod(Exponential.ahead)
    behind = staticmethod(Exponential.behind)

    def _numbers(self, start: float, end: float) -> tuple[float, ...]:
        if min(start, end) < 1e-100:
            raise ScheduleError(
                f"shape='geometric' cannot run from start={start:g} to end={end:g}; "
                "keep both above 0, or use another shape"
            )
        return (math.log(end / start),)


@dataclass(frozen=True)
class Logarithmic(Shape, name="logarithmic"):
    """The shape `f = 1 - log(1 + (ratio - 1) * p) / log(ratio)`.

    The ramp follows a logarithm whose argument runs from 1 to `ratio`, so it changes fast at first.

    Args:
        ratio: The slope at the start over the slope at the end, from 1.000001 to 1e30.

    Example:
        >>> from lrsched import ramp
        >>> round(ramp(0, 1, 11, Logarithmic(100))(1), 6)
        0.5
    """

    ratio: float

    def __post_init__(self) -> None:
        self._check("ratio", 1 + 1e-6, 1e30)

    def _numbers(self, start: float, end: float) -> tuple[float, ...]:
        return (self.ratio - 1,)

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value, gain: Value) -> Value:
        return ops.log1p(gain * left / (1.0 + gain * done)) / ops.log1p(gain)

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value, gain: Value) -> Value:
        return ops.log1p(gain * done) / ops.log1p(gain)


@dataclass(frozen=True)
class Tanh(Shape, name="tanh"):
    """A stretch of `-tanh`, scaled to run from 1 to 0.

    It is `f = (tanh(upper) - tanh(z)) / (tanh(upper) - tanh(lower))`, where
    `z = lower + (upper - lower) * p`. The ramp is steepest where `z` is nearest to 0.

    Args:
        lower: The argument of `tanh` at the start, from -40 on. The lower it is, the longer the
            ramp stays near its start.
        upper: The argument of `tanh` at the end. It is above `lower`, and at most 40.

    Example:
        >>> from lrsched import ramp
        >>> round(ramp(1, 0, 2, Tanh(-3, 3))(1), 6)
        0.5
    """

    lower: float
    upper: float

    def __post_init__(self) -> None:
        self._check("lower", -40, 40)
        self._check("upper", self.lower + 1e-6, 40)

    @staticmethod
    def ahead(ops: Ops, done: Value, left: Value, lower: Value, upper: Value) -> Value:
        return Tanh.behind(ops, left, done, -upper, -lower)

    @staticmethod
    def behind(ops: Ops, done: Value, left: Value, lower: Value, upper: Value) -> Value:
        # tanh(z) is 2 * logistic(2 z) - 1, and a difference of two logistics is a product.
        width = 2.0 * (lower - upper)
        logistic = (1.0 + ops.exp(-2.0 * upper)) / (
            1.0 + ops.exp(-2.0 * (lower * left + upper * done))
        )
        return logistic * ops.expm1(width * done) / ops.expm1(width)


@dataclass(frozen=True)
class Composed(Shape, name="composed"):
    """The shape `f = outer(1 - inner(p))`, in which one shape bends the progress of another.

    Neither of the two may be `"geometric"` or itself composed.

    Args:
        outer: The shape that gives the value, as a name, a `Shape` or a mapping.
        inner: The shape that bends the progress. `"linear"` leaves it as it is.

    Example:
        This is a squared cosine.

        >>> from lrsched import ramp
        >>> round(ramp(1, 0, 2, Composed(Polynomial(2), "cosine"))(1), 6)
        0.25
    """

    outer: ShapeLike
    inner: ShapeLike

    def __post_init__(self) -> None:
        for key in ("outer", "inner"):
            shape = as_shape(getattr(self, key))
            if isinstance(shape, Composed | Geometric):
                raise ScheduleError(f"{key}={shape.name!r} cannot be composed; use another shape")
            object.__setattr__(self, key, shape)

    def _weights(self) -> tuple[Weight, Weight]:
        outer, inner = as_shape(self.outer), as_shape(self.inner)
        taken = len(inner._numbers(0, 1))
        ahead, behind = (_compose(weight, *inner._weights(), taken) for weight in outer._weights())
        return ahead, behind

    def _numbers(self, start: float, end: float) -> tuple[float, ...]:
        return as_shape(self.inner)._numbers(start, end) + as_shape(self.outer)._numbers(start, end)


@functools.cache  # Evaluators tell same-shaped parts by the identity of this function.
def _compose(outer: Weight, ahead: Weight, behind: Weight, taken: int) -> Weight:
    def weight(ops: Ops, done: Value, left: Value, *numbers: Value) -> Value:
        inner = (ops, done, left, *numbers[:taken])
        return outer(ops, behind(*inner), ahead(*inner), *numbers[taken:])

    return weight


def as_shape(shape: object) -> Shape:
    """A shape from itself, its name, or a mapping with its `type` and parameters."""
    if isinstance(shape, Shape):
        return shape
    options = scalars.with_folded_keys(shape) if isinstance(shape, Mapping) else {"type": shape}
    if "type" not in options:  # OmegaConf turns a Shape into a mapping of its fields alone.
        raise ScheduleError(
            f"shape={shown(shape)} has no type; write a name such as 'cosine', or a mapping such "
            "as {'type': 'polynomial', 'power': 2}"
        )
    name = scalars.folded(options.pop("type"))
    if not isinstance(name, str) or name not in _SHAPES:
        raise ScheduleError(f"shape={shown(shape)} is unknown; {choices(name, _SHAPES)}")
    kind = _SHAPES[name]
    keys = [field.name for field in fields(kind)]
    for key, value in options.items():
        if key not in keys:
            raise ScheduleError(
                f"shape {name!r} does not use {key}={shown(value)}; remove it"
                + (f", or {choices(key, keys)}" if keys else "")
            )
    if len(options) < len(keys):
        raise ScheduleError(
            f"shape={shown(shape)} needs {' and '.join(keys)}; "
            f"write {{'type': {name!r}, {', '.join(f'{key!r}: ...' for key in keys)}}}"
        )
    return kind(**options)


def shape_to_data(shape: Shape) -> str | dict[str, Any]:
    options = {field.name: getattr(shape, field.name) for field in fields(shape)}
    plain = {key: shape_to_data(v) if isinstance(v, Shape) else v for key, v in options.items()}
    return {"type": shape.name, **plain} if plain else shape.name
