"""What each of Optax's steps does, written in torch.

A step is a function with the name, the options and the defaults of Optax's. It takes the updates
`u` of one group and returns new ones. It writes only to `at.writable(u)`, as `u` may be the
gradients or an earlier step's state. It must not read a tensor, which would make the host wait.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from lrsched.errors import ScheduleError
from lrsched.port.update import Tensors, Update, blended, decayed, norms, stored

_Axes: TypeAlias = tuple[Sequence[int], Sequence[int]]  # Those of the input, and of the output.

STEPS: dict[str, Callable[..., Tensors]] = {}
# These look at a leaf as a whole. The first need its axes, and the others only its size.
BY_AXES = ("scale_by_factored_rms", "scale_by_muon", "scale_by_shape")
BY_SIZE = ("clip_by_block_rms", "scale_by_param_block_rms", "scale_by_trust_ratio")
CHOICES = {"mode": ("hard",), "preconditioning": ("frobenius", "aol", "schatten")}


def _step(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
    STEPS[function.__name__] = function
    return function


@_step
def identity(at: Update, u: Tensors) -> Tensors:
    return u


@_step
def set_to_zero(at: Update, u: Tensors) -> Tensors:
    return list(map(torch.zeros_like, u))


@_step
def scale(at: Update, u: Tensors, step_size: float, sign: int = 1) -> Tensors:
    return torch._foreach_mul(u, sign * step_size)


@_step
def add_decayed_weights(at: Update, u: Tensors, weight_decay: float) -> Tensors:
    torch._foreach_add_(u := at.writable(u), at.weights, alpha=weight_decay)
    return u


@_step
def clip(at: Update, u: Tensors, max_delta: float) -> Tensors:
    return [one.clamp(-max_delta, max_delta) for one in u]


@_step
def clip_by_global_norm(at: Update, u: Tensors, max_norm: float) -> Tensors:
    return at.times(u, [(max_norm / at.norm).clamp(max=1)] * len(u))


@_step
def clip_by_block_rms(at: Update, u: Tensors, threshold: float) -> Tensors:
    leaves = at.as_leaves(u)
    return at.as_weights(at.times(leaves, [(threshold / _rms(x)).clamp(max=1) for x in leaves]))


@_step
def scale_by_param_block_rms(at: Update, u: Tensors, min_scale: float) -> Tensors:
    sizes = [_rms(leaf).clamp(min=min_scale) for leaf in at.as_leaves(at.weights)]
    return at.as_weights(at.times(at.as_leaves(u), sizes))


@_step
def scale_by_trust_ratio(
    at: Update, u: Tensors, min_norm: float, trust_coefficient: float, eps: float
) -> Tensors:
    leaves = at.as_leaves(u)
    size, length = (norms(each).clamp(min=min_norm) for each in (at.as_leaves(at.weights), leaves))
    ratios = torch.where((size == 0) | (length == 0), 1, trust_coefficient * size / (length + eps))
    return at.as_weights(at.times(leaves, ratios.unbind()))


@_step
def trace(
    at: Update, u: Tensors, decay: float, nesterov: bool, accumulator_dtype: str | None = None
) -> Tensors:
    old = at.slot("trace", dtype=accumulator_dtype)
    new = stored(old, torch._foreach_add(u, decayed(old, decay)))
    return torch._foreach_add(u, new, alpha=decay) if nesterov else new


@_step
def ema(
    at: Update, u: Tensors, decay: float, debias: bool, accumulator_dtype: str | None = None
) -> Tensors:
    mean = at.average("ema", u, decay, dtype=accumulator_dtype)
    return torch._foreach_div(mean, 1 - decay**at.t) if debias else mean


@_step
def scale_by_adam(
    at: Update,
    u: Tensors,
    b1: float,
    b2: float,
    eps: float,
    eps_root: float,
    mu_dtype: str | None,
    nesterov: bool,
) -> Tensors:
    square = at.squares("nu", u, b2), 1 - b2**at.t
    return _over_root(*_momentum(at, u, b1, nesterov, mu_dtype), *square, eps_root, eps)


@_step
def scale_by_amsgrad(
    at: Update,
    u: Tensors,
    b1: float,
    b2: float,
    eps: float,
    eps_root: float,
    mu_dtype: str | None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Tensors:
    square = torch._foreach_div(at.squares("nu", u, b2), 1 - b2**at.t if bias_correction_nu else 1)
    torch._foreach_maximum_(largest := at.slot("nu_max"), square)
    mean, filled = _momentum(at, u, b1, False, mu_dtype)
    return _over_root(mean, filled if bias_correction_mu else 1, largest, 1, eps_root, eps)


@_step
def scale_by_adamax(at: Update, u: Tensors, b1: float, b2: float, eps: float) -> Tensors:
    torch._foreach_mul_(largest := at.slot("nu"), b2)
    torch._foreach_maximum_(largest, torch._foreach_add(torch._foreach_abs(u), eps))
    return torch._foreach_div(torch._foreach_div(*_momentum(at, u, b1, False, None)), largest)


@_step
def scale_by_radam(
    at: Update,
    u: Tensors,
    b1: float,
    b2: float,
    eps: float,
    eps_root: float,
    threshold: float,
    nesterov: bool,
) -> Tensors:
    square, (mean, filled) = at.squares("nu", u, b2), _momentum(at, u, b1, nesterov, None)
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * at.t * b2**at.t / (1 - b2**at.t)
    if rho < threshold:
        return torch._foreach_div(mean, filled)
    rectified = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return _over_root(mean, filled / rectified, square, 1 - b2**at.t, eps_root, eps)


@_step
def scale_by_lion(
    at: Update, u: Tensors, b1: float, b2: float, mu_dtype: str | None, mode: str = "hard"
) -> Tensors:
    old = at.slot("mu", dtype=mu_dtype)
    # Only the sign counts, so a sum in proportion will do, and is quicker than a blend.
    is_plain = b1 < 1 and not mu_dtype
    signs = torch._foreach_add(u, old, alpha=b1 / (1 - b1)) if is_plain else blended(old, u, b1)
    torch._foreach_sign_(signs)
    at.average("mu", u, b2, dtype=mu_dtype)
    return signs


@_step
def scale_by_rss(at: Update, u: Tensors, initial_accumulator_value: float, eps: float) -> Tensors:
    torch._foreach_addcmul_(sums := at.slot("sum_of_squares", initial_accumulator_value), u, u)
    return [torch.where(s > 0, g * (s + eps).rsqrt(), 0) for g, s in zip(u, sums, strict=True)]


@_step
def scale_by_adadelta(at: Update, u: Tensors, rho: float, eps: float) -> Tensors:
    size = torch._foreach_mul(torch._foreach_sqrt(torch._foreach_add(at.slot("e_x"), eps)), u)
    deltas = _over_root(size, 1, at.squares("e_g", u, rho), 1, eps, 0)
    at.squares("e_x", deltas, rho)
    return deltas


@_step
def scale_by_rms(
    at: Update,
    u: Tensors,
    decay: float,
    eps: float,
    initial_scale: float,
    eps_in_sqrt: bool,
    bias_correction: bool,
) -> Tensors:
    square, filled = at.squares("nu", u, decay, initial_scale), 1 - bias_correction * decay**at.t
    if "mu" in at.slots:
        mean = at.average("mu", u, decay)
        square = torch._foreach_addcmul(square, mean, mean, -1 / filled)
    return _over_root(u, 1, square, filled, *((eps, 0) if eps_in_sqrt else (0, eps)))


STEPS["scale_by_stddev"] = scale_by_rms  # With a slot for the mean, it is centred.


@_step
def scale_by_factored_rms(
    at: Update,
    u: Tensors,
    factored: bool,
    decay_rate: float,
    step_offset: int,
    min_dim_size_to_factor: int,
    epsilon: float,
) -> Tensors:
    if at.t <= step_offset:
        raise ScheduleError(
            f"Adafactor's step_offset={step_offset} is for a run that has made as many updates, "
            "and before that Optax gives NaN; hand that run over, or load its state"
        )
    share, scaled = (at.t - step_offset) ** -decay_rate, []
    for i, g in enumerate(at.as_leaves(u)):
        square, axes = g * g + epsilon, at.longest_axes(i)
        if factored and g.ndim > 1 and g.size(axes[0]) >= min_dim_size_to_factor:
            second, longest = axes
            rows = at.leaf_average(i, "v_row", square.mean(longest), share).unsqueeze(longest)
            columns = at.leaf_average(i, "v_col", square.mean(second), share).unsqueeze(second)
            scaled.append(g * (rows / rows.mean(second, keepdim=True)).rsqrt() * columns.rsqrt())
        else:
            scaled.append(g * at.leaf_average(i, "v", square, share).rsqrt())
    return at.as_weights(scaled)


@_step
def scale_by_muon(
    at: Update,
    u: Tensors,
    ns_coeffs: Sequence[Any],
    ns_steps: int,
    beta: float,
    eps: float,
    mu_dtype: str | None,
    nesterov: bool,
    adaptive: bool,
    weight_dimension_numbers: _Axes,
    preconditioning: str = "frobenius",
) -> Tensors:
    rounds = ns_coeffs if isinstance(ns_coeffs[0], Sequence) else [ns_coeffs] * ns_steps
    scaled = []
    for mean in at.as_leaves(torch._foreach_div(*_momentum(at, u, beta, nesterov, mu_dtype))):
        axes = [*weight_dimension_numbers[0], *weight_dimension_numbers[1]]
        last = list(range(-len(axes), 0))
        moved = mean.movedim(axes, last)
        matrices = moved.reshape(-1, *_fans(mean, weight_dimension_numbers))
        x = _orthogonal(matrices, rounds, preconditioning, eps)
        x = x.reshape(moved.shape).movedim(last, axes)
        scaled.append((mean * x).sum() * x if adaptive else x)
    return at.as_weights(scaled)


@_step
def scale_by_shape(
    at: Update, u: Tensors, weight_dimension_numbers: _Axes, consistent_rms: float | None
) -> Tensors:
    def factor(inputs: int, outputs: int) -> float:
        if consistent_rms is None:
            return math.sqrt(max(1, outputs / inputs))
        return math.sqrt(max(inputs, outputs)) * consistent_rms

    return at.as_weights([x * factor(*_fans(x, weight_dimension_numbers)) for x in at.as_leaves(u)])


def _fans(leaf: torch.Tensor, axes: _Axes) -> list[int]:
    return [math.prod(map(leaf.size, some)) for some in axes]


def _orthogonal(
    x: torch.Tensor, rounds: Sequence[Sequence[float]], preconditioning: str, eps: float
) -> torch.Tensor:
    """The Newton-Schulz iteration, on a batch of matrices."""
    if x.size(1) > x.size(2):
        return _orthogonal(x.mT, rounds, preconditioning, eps).mT
    if preconditioning == "frobenius":
        x = x / (x.norm(dim=(1, 2), keepdim=True) + eps)
    elif preconditioning == "aol":  # Optax leaves these two with its default eps.
        x = x * (x @ x.mT).abs().sum(2, keepdim=True).clamp(min=1e-8).rsqrt()
    else:
        x = x * (x @ x.mT).norm(dim=(1, 2), keepdim=True).clamp(min=1e-8).rsqrt()
    for a, b, c in rounds:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def _momentum(
    at: Update, u: Tensors, b1: float, nesterov: bool, dtype: str | None
) -> tuple[Tensors, float]:
    """Adam's first moment, and the bias correction that it is still to be divided by."""
    mean, filled = at.average("mu", u, b1, dtype=dtype), 1 - b1**at.t
    if nesterov:
        mean = torch._foreach_mul(mean, b1 * filled / (1 - b1 ** (at.t + 1)))
        torch._foreach_add_(mean, u, alpha=1 - b1)
    return mean, filled


def _over_root(
    mean: Tensors, mean_filled: float, square: Tensors, filled: float, inside: float, outside: float
) -> Tensors:
    """`(mean / mean_filled) / (sqrt(square / filled + inside) + outside)`, in few passes."""
    root = torch._foreach_sqrt(torch._foreach_add(square, inside * filled) if inside else square)
    torch._foreach_add_(root, outside * math.sqrt(filled))
    torch._foreach_mul_(ratio := torch._foreach_div(mean, root), math.sqrt(filled) / mean_filled)
    return ratio


def _rms(x: torch.Tensor) -> torch.Tensor:
    rms: torch.Tensor = x.norm() / math.sqrt(x.numel())
    return rms
