"""Refusing an `opt_state` whose counters or rates are not what they seem."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from lrsched.backends.optax.opt_state import STEERABLE, Part, is_traced, on_host, parts
from lrsched.errors import ScheduleError
from lrsched.plan import RATE_NAMES

_WRAPPERS = {"MultiStepsState": "optax.MultiSteps", "ApplyIfFiniteState": "optax.apply_if_finite"}
_LEAVES_READ = 8  # Of an optimizer's moments, to see if they are empty.
_OR_A_PART = "If that is meant, pass only the part of opt_state that holds the schedule"


def checked_parts(opt_state: object) -> list[Part]:
    """The parts of a state whose schedules count updates. Only its structure is looked at."""
    found = parts(opt_state)
    counters = [part for part in found if part.counter]
    if not counters:
        raise ScheduleError(
            "opt_state holds no schedule counter. Give the optimizer to_optax(schedule) as its "
            "learning rate, under optax.inject_hyperparams if it keeps no such counter, and "
            "restore checkpoints into the structure of tx.init(params)"
        )
    for part, counter in itertools.product(found, counters):
        # A wrapper in another branch of a partition concerns other weights.
        if (problem := _problem(part, counter)) and not _are_in_other_branches(part, counter):
            raise ScheduleError(problem)
    return found


def _problem(part: Part, counter: Part) -> str | None:
    """Why this part keeps the schedule of `counter` from being applied as it is written."""
    around = list(counter.enclosing())
    if (wrapper := _WRAPPERS.get(part.kind)) and all(one.kind != part.kind for one in around):
        return (
            f"the schedule sits outside {wrapper}, so it also counts micro-batches or skipped "
            f"updates; wrap the whole optimizer, as in {wrapper}(optax.adamw(schedule), ...). "
            + _OR_A_PART
        )
    if part.kind == "ApplyEvery":
        return (
            "optax.apply_every runs the rest of the optimizer for each micro-batch, so the "
            "schedule counts those; use optax.MultiSteps(optax.adamw(schedule), k) instead. "
            + _OR_A_PART
        )
    if part.kind == "LookaheadState" and part in around:
        return (
            "opt_state does not show whether optax.lookahead has reset_state=True, which restarts "
            "the schedule and drops its cuts. Leave that option out, pass opt_state.fast_state "
            "here, and put a new state back with opt_state._replace(fast_state=...)"
        )
    if part.kind == "ScaleByRpropState" and counter.name in RATE_NAMES:
        return "Rprop reads its rate only when it starts, so give it a plain number"
    if str(counter.name).endswith("mask"):
        return (
            f"optax.inject_hyperparams has taken the function {counter.name} for a schedule, so it "
            f"selects all weights or none; use steered, or pass static_args={counter.name!r}"
        )
    return None


def refuse_reduce_on_plateau(found: Sequence[Part]) -> None:
    if any(part.kind == "ReduceLROnPlateauState" for part in found):
        raise ScheduleError(
            "optax.contrib.reduce_on_plateau scales the updates, and that would be in neither this "
            "rate nor the saved state. Use steered and report, whose cuts are in both. To go "
            "without its cuts, pass only the part of opt_state that holds the schedule"
        )


def refuse_lost_count(found: Sequence[Part], k: int) -> None:
    """Refuse an optimizer like Adam that has had its moments restored, and not its count."""
    for part in found if k else ():
        if not {"count", "mu", "nu"} <= part.fields.keys():
            continue
        count, mu, nu = (jax.tree.leaves(part.fields[name]) for name in ("count", "mu", "nu"))
        if not (count and all(map(_can_be_read, (*count, *mu, *nu)))) or on_host(count).any():
            continue
        smallest = sorted(zip(mu, nu, strict=False), key=lambda pair: pair[0].size)[:_LEAVES_READ]
        if any(_has_moved(*map(on_host, pair)) for pair in smallest):
            raise ScheduleError(
                f"the schedule is to go to position {k}, and the optimizer's {part.kind} has "
                "restored moments beside a count of 0, so its bias correction would start anew and "
                "the steps be of the wrong size. Restore that count too"
            )


def refuse_unsteered_rates(found: Sequence[Part]) -> None:
    """Refuse a rate that a cut would miss.

    In a chain, one steerable factor cuts the product. In a partition, each branch needs one.
    """
    steered = [part for part in found if part.kind == STEERABLE]
    for rate in filter(is_plain_rate, found):
        if not any(_branches(one) <= _branches(rate) for one in steered) and _branches(rate):
            raise ScheduleError(
                "opt_state also holds a schedule of the rate that is not steerable, and that one "
                "would not be cut. Build each with steered, or pass only the part of opt_state "
                "that is meant"
            )


def is_plain_rate(part: Part) -> bool:
    if part.name:
        return part.name in RATE_NAMES and part.kind != STEERABLE
    return part.kind == "ScaleByScheduleState" or bool(part.counter and part.counter.shared)


def _has_moved(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether a first moment has left its start, which is 0, or in Yogi the second moment."""
    return bool(first.any()) and not np.array_equal(first, second)


def _branches(part: Part) -> set[Part]:
    """The masks around a part. Each branch of a partition is one."""
    return {one for one in part.enclosing() if one.kind == "MaskedState"}


def _are_in_other_branches(a: Part, b: Part) -> bool:
    return bool(_branches(a) - _branches(b) and _branches(b) - _branches(a))


def _can_be_read(leaf: object) -> bool:
    """A template for a checkpoint may have shapes in place of arrays."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not is_traced(leaf)
