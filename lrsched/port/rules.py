"""What each of torch's optimizers does to one weight, written in JAX.

A rule is a class with the name of torch's. Its fields are the options that it follows, and its
slots have the keys of torch's `optimizer.state`, so nothing else has to know of it. An option that
is annotated `Number` may have a schedule.

Optax's `scale_by_*` parts are not used. Most differ from torch in some option (AMSGrad, dampening,
where epsilon goes), and each names its state otherwise, so each would need a rule all the same.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from lrsched.errors import ScheduleError, choices, shown
from lrsched.ir.schedule import Schedule
from lrsched.port.description import TorchGroup

Number: TypeAlias = Any  # A float or a `Schedule`; during an update, a float or an array.
Slots: TypeAlias = dict[str, Array]

RULES: dict[str, type["Rule"]] = {}


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The options of one parameter group, and the formula that they go into.

    In the methods, `w` is a weight, `g` its gradient, `s` its slots (the arrays that the optimizer
    keeps for it), and `t` the number of this update, from 1.
    """

    lr: Number
    weight_decay: Number
    maximize: bool = False
    decoupled_weight_decay: bool = False
    resolution: float = 0  # The machine epsilon of the group's first weight; set for each update.

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        RULES[cls.__name__] = cls

    def fresh(self, w: Array) -> Slots:
        """The slots before the first update."""
        raise NotImplementedError

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        """What update number `t`, from 1, takes off the weight. It puts the new slots into `s`."""
        raise NotImplementedError

    def counts(self) -> Any:
        """Whether this update adds to `t`."""
        return True

    def change(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        """What Optax is to add to the weight. `maximize` and decay are the same in every rule."""
        g = -g if self.maximize else g
        if _is_off(self.weight_decay):
            return -self.step(w, g, s, t)
        if self.decoupled_weight_decay:
            return -self.step(w, g, s, t) - self.lr * self.weight_decay * w
        return -self.step(w, g + self.weight_decay * w, s, t)


class SGD(Rule):
    momentum: Number
    dampening: Number
    nesterov: bool

    def fresh(self, w: Array) -> Slots:
        return _zeros(w, momentum_buffer=not _is_off(self.momentum))

    def counts(self) -> Any:
        return self.momentum != 0  # At 0, torch neither starts the buffer nor touches it.

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        if (old := s.get("momentum_buffer")) is not None:
            new = jnp.where(t == 1, g, self.momentum * old + (1 - self.dampening) * g)
            s["momentum_buffer"] = jnp.where(self.counts(), new, old)
            g = g + self.momentum * new if self.nesterov else jnp.where(self.counts(), new, g)
        return self.lr * g


class Adam(Rule):
    beta1: Number
    beta2: Number
    eps: Number
    amsgrad: bool

    def fresh(self, w: Array) -> Slots:
        return _zeros(w, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=self.amsgrad)

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        mean = _average(s, "exp_avg", g, self.beta1)
        square = _average(s, "exp_avg_sq", g * g, self.beta2)
        if self.amsgrad:
            square = s["max_exp_avg_sq"] = jnp.maximum(s["max_exp_avg_sq"], square)
        # The bias correction is moved out of the divisor, which saves a division per element.
        root = jnp.sqrt(_filled(self.beta2, t))
        size = self.lr * root / _filled(self.beta1, t)
        return size * mean / (jnp.sqrt(square) + self.eps * root)


class AdamW(Adam):
    """Adam's formula. torch sets `decoupled_weight_decay` in the groups of an AdamW."""


class Adamax(Rule):
    beta1: Number
    beta2: Number
    eps: Number

    def fresh(self, w: Array) -> Slots:
        return _zeros(w, exp_avg=True, exp_inf=True)

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        mean = _average(s, "exp_avg", g, self.beta1)
        s["exp_inf"] = jnp.maximum(self.beta2 * s["exp_inf"], abs(g) + self.eps)
        return self.lr / _filled(self.beta1, t) * mean / s["exp_inf"]


class NAdam(Rule):
    beta1: Number
    beta2: Number
    eps: Number
    momentum_decay: Number
    float64_product: bool

    def fresh(self, w: Array) -> Slots:
        dtype = float if self.float64_product else jnp.float32
        return _zeros(w, exp_avg=True, exp_avg_sq=True) | {"mu_product": jnp.ones((), dtype)}

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        mean = _average(s, "exp_avg", g, self.beta1)
        square = _average(s, "exp_avg_sq", g * g, self.beta2)
        now, coming = (self.beta1 * (1 - 0.96 ** (n * self.momentum_decay) / 2) for n in (t, t + 1))
        s["mu_product"] *= now.astype(s["mu_product"].dtype)
        product = s["mu_product"].astype(w.dtype)
        ahead = (1 - now) / (1 - product) * g + coming / (1 - product * coming) * mean
        return self.lr * ahead / (jnp.sqrt(square / _filled(self.beta2, t)) + self.eps)


class RAdam(Rule):
    beta1: Number
    beta2: Number
    eps: Number

    def fresh(self, w: Array) -> Slots:
        return _zeros(w, exp_avg=True, exp_avg_sq=True)

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        mean = _average(s, "exp_avg", g, self.beta1)
        square, filled = _average(s, "exp_avg_sq", g * g, self.beta2), _filled(self.beta2, t)
        limit = 2 / (1 - self.beta2) - 1
        rho = limit - 2 * t * (1 - filled) / filled
        rectified = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        adaptive = jnp.sqrt(rectified * filled) / (jnp.sqrt(square) + self.eps)
        # torch rectifies once rho is over 5. Early on, rho is just under t, and float32 could round
        # it to over 5 at t = 5, one update too soon.
        return self.lr / _filled(self.beta1, t) * mean * jnp.where((rho > 5) & (t > 5), adaptive, 1)


class Adagrad(Rule):
    lr_decay: Number
    eps: Number
    initial_accumulator_value: float

    def fresh(self, w: Array) -> Slots:
        return {"sum": jnp.full_like(w, self.initial_accumulator_value)}

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        s["sum"] += g * g
        return self.lr / (1 + (t - 1) * self.lr_decay) * g / (jnp.sqrt(s["sum"]) + self.eps)


class Adadelta(Rule):
    rho: Number
    eps: Number

    def fresh(self, w: Array) -> Slots:
        return _zeros(w, square_avg=True, acc_delta=True)

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        square = _average(s, "square_avg", g * g, self.rho)
        delta = jnp.sqrt((s["acc_delta"] + self.eps) / (square + self.eps)) * g
        _average(s, "acc_delta", delta * delta, self.rho)
        return self.lr * delta


class RMSprop(Rule):
    alpha: Number
    eps: Number
    momentum: Number
    centered: bool

    def fresh(self, w: Array) -> Slots:
        moving = not _is_off(self.momentum)
        return _zeros(w, square_avg=True, grad_avg=self.centered, momentum_buffer=moving)

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        square = _average(s, "square_avg", g * g, self.alpha)
        if self.centered:
            square -= _average(s, "grad_avg", g, self.alpha) ** 2
        g = g / (jnp.sqrt(square) + self.eps)
        if (old := s.get("momentum_buffer")) is not None:
            g = self.momentum * old + g
            s["momentum_buffer"] = jnp.where(self.momentum != 0, g, old)
        return self.lr * g


class Adafactor(Rule):
    beta2_decay: Number
    eps: tuple[float | None, float]
    d: Number
    decoupled_weight_decay: bool = True

    def fresh(self, w: Array) -> Slots:
        if w.ndim < 2:
            return _zeros(w, variance=True)
        rows, columns = (w.sum(axis, keepdims=True) for axis in (-1, -2))
        return _zeros(rows, row_var=True) | _zeros(columns, col_var=True)

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        tiny = self.resolution if self.eps[0] is None else self.eps[0]
        decay = 1 - t**self.beta2_decay
        if w.ndim < 2:
            variance = _average(s, "variance", g * g, decay)
        else:
            rows = _average(s, "row_var", (g * g).mean(-1, keepdims=True), decay)
            columns = _average(s, "col_var", (g * g).mean(-2, keepdims=True), decay)
            variance = rows * columns / jnp.maximum(rows.mean(-2, keepdims=True), tiny)
        g = g / jnp.sqrt(jnp.maximum(variance, tiny * tiny))
        size = jnp.maximum(self.eps[1], _rms(w)) * jnp.minimum(self.lr, 1 / jnp.sqrt(t))
        return size / jnp.maximum(1, _rms(g) / self.d) * g


_MUON_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class Muon(Rule):
    momentum: Number
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    ns_steps: int
    eps: Number
    adjust_lr_fn: str | None
    decoupled_weight_decay: bool = True

    def __post_init__(self) -> None:
        if (given := self.adjust_lr_fn or "original") not in _MUON_FACTORS:
            raise ScheduleError(
                f"the twin of Muon does not follow adjust_lr_fn={shown(given)}; "
                f"{choices(given, _MUON_FACTORS)}"
            )

    def fresh(self, w: Array) -> Slots:
        return _zeros(w, momentum_buffer=True)

    def step(self, w: Array, g: Array, s: Slots, t: Array) -> Number:
        mean = _average(s, "momentum_buffer", g, self.momentum)
        g = g + self.momentum * (mean - g) if self.nesterov else mean
        rows, columns = w.shape
        factor = _MUON_FACTORS[self.adjust_lr_fn or "original"](rows, columns)
        g = self._orthogonal(g.T).T if rows > columns else self._orthogonal(g)
        return self.lr * factor * g.astype(w.dtype)

    def _orthogonal(self, x: Array) -> Array:
        """The Newton-Schulz iteration, rounded to bfloat16 wherever torch's is."""
        a, b, c = self.ns_coefficients
        x = _rounded(x)
        x = _rounded(x / _rounded(jnp.maximum(jnp.sqrt((x * x).sum()), self.eps)))
        for _ in range(self.ns_steps):
            gram = _rounded(_product(x, x.T))
            x = _rounded(a * x + _product(_rounded(b * gram + c * _product(gram, gram)), x))
        return x


def rule_of(group: TorchGroup) -> Rule:
    """The group's rule. It is an error if that lacks one of its options."""
    types = {field.name: field.type for field in fields(RULES[group.kind])}
    for key, value in group.options.items():
        if key not in types or (isinstance(value, Schedule) and types[key] is not Number):
            raise ScheduleError(
                f"the twin of {group.kind} does not follow {key}={shown(value)}; build the "
                "optimizer without it"
            )
    return RULES[group.kind](**group.options)


def _is_off(option: Number) -> bool:
    """Whether an option is a plain 0. One that has a schedule may be 0 only for a while."""
    return isinstance(option, int | float) and option == 0


def _zeros(w: Array, **needed: bool) -> Slots:
    return {key: jnp.zeros_like(w) for key, is_needed in needed.items() if is_needed}


def _average(s: Slots, key: str, value: Array, decay: Number) -> Array:
    """Take a value into the moving average in a slot."""
    s[key] = decay * s[key].astype(value.dtype) + (1 - decay) * value
    return s[key]


def _filled(decay: Number, t: Array) -> Array:
    """The bias correction `1 - decay**t`. That form would lose five digits in float32."""
    if isinstance(decay, Array):
        return -jnp.expm1(t * jnp.log(decay))
    return -jnp.expm1(t * (math.log(decay) if decay else -math.inf))


def _rms(x: Array) -> Array:
    return jnp.sqrt((x * x).mean())


def _rounded(x: Array) -> Array:
    """The nearest bfloat16, as a float32. XLA is free to leave out a plain cast there and back."""
    return jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)


def _product(x: Array, y: Array) -> Array:
    """Of rounded numbers, which TF32 holds too. XLA on a CPU lacks some products of bfloat16s."""
    # On an explicit mesh, JAX asks how to shard a sum over a sharded axis.
    sharding = jax.typeof(x).sharding
    return jnp.matmul(
        x, y, precision="default", out_sharding=sharding if sharding.mesh.explicit_axes else None
    )
