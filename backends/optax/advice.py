"""Warnings about an `opt_state` whose counters or rates are not what they seem."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from lrsched.backends.optax.opt_state import STEERABLE, Part, is_traced, on_host
from lrsched.errors import warn

_GATES = {"MultiStepsState": "optax.MultiSteps", "ApplyIfFiniteState": "optax.apply_if_finite"}
_LEAVES_READ = 8  # Of an optimizer's moments, to see if they are empty.


def of_the_count(parts: Sequence[Part]) -> None:
    """Warn if the schedule is placed so that it counts micro-batches or skipped updates."""
    for kind, gate in _GATES.items():
        gates = [part for part in parts if part.kind == kind]
        if gates and not any(_counters_in(one, parts) for one in gates):
            warn(
                f"the schedule sits outside {gate}, so it also counts micro-batches or skipped "
                f"updates; wrap the whole optimizer, as in {gate}(optax.adamw(schedule), ...)"
            )
            return
    if any(part.kind == "ApplyEvery" for part in parts):
        warn(
            "optax.apply_every runs the rest of the optimizer for each micro-batch, so the "
            "schedule counts those; use optax.MultiSteps(optax.adamw(schedule), k) instead"
        )


def of_a_mask(parts: Sequence[Part]) -> None:
    if name := next((part.name for part in parts if str(part.name).endswith("mask")), None):
        warn(
            f"optax.inject_hyperparams has taken the function {name} for a schedule, so it selects "
            f"all weights or none; pass it static_args={name!r}"
        )


def of_a_lookahead(parts: Sequence[Part], saving: bool) -> None:
    """Warn that `optax.lookahead(reset_state=True)` may be restarting the schedule.

    A state does not show that option. Only a count that has passed a synchronisation rules it out.
    """
    for part in parts:
        if part.kind != "LookaheadState" or is_traced(since := part.fields["steps_since_sync"]):
            continue
        counts = [one.fields.get("count") for one in _counters_in(part, parts)]
        steps = int(on_host(since)[0])
        # At position 0 the two are always equal, and every run asks there. So only a save warns.
        if (steps or saving) and any(n is not None and on_host(n)[0] == steps for n in counts):
            warn(
                "the position of the schedule inside optax.lookahead is also the number of steps "
                "since the last synchronisation. That is right at the start of a run. With "
                "reset_state=True it always holds, as the schedule then restarts at each "
                "synchronisation; leave that option out"
            )


def of_the_rate(parts: Sequence[Part]) -> None:
    for part in parts:
        if part.kind == "ReduceLROnPlateauState":
            scale = part.fields["scale"]
            if is_traced(scale) or (on_host(scale) != 1).any():
                warn(
                    "optax.contrib.reduce_on_plateau scales the updates, and that is in neither "
                    "this rate nor the saved state. Multiply by its state's scale, or use "
                    "steerable and report, whose cuts are in both"
                )


def of_a_seek(parts: Sequence[Part], k: int) -> None:
    """Warn if an optimizer like Adam has had its moments restored, and not its count."""
    for part in parts if k else ():
        if not {"count", "mu", "nu"} <= part.fields.keys():
            continue
        count, mu, nu = (jax.tree.leaves(part.fields[name]) for name in ("count", "mu", "nu"))
        if not (count and all(map(_can_be_read, (*count, *mu, *nu)))) or on_host(count).any():
            continue
        smallest = sorted(zip(mu, nu, strict=False), key=lambda pair: pair[0].size)[:_LEAVES_READ]
        if any(_has_moved(*map(on_host, pair)) for pair in smallest):
            warn(
                f"the schedule goes to position {k}, and the optimizer's {part.kind} has restored "
                "moments beside a count of 0, so its bias correction starts anew and the steps "
                "are of the wrong size. Restore that count too"
            )
            return


def of_unsteered_rates(parts: Sequence[Part]) -> None:
    """Warn of a rate that a cut will miss.

    In a chain, one steerable factor cuts the product. In a partition, each branch needs one.
    """
    for branch in (part for part in parts if part.kind == "MaskedState"):
        counters = _counters_in(branch, parts)
        if any(map(is_plain_rate, counters)) and not any(
            one.kind == STEERABLE and (one in counters or not _is_masked(one)) for one in parts
        ):
            warn(
                "opt_state also holds a schedule of the rate that is not steerable, and that one "
                "is not cut. Make each steerable, or pass only the part of opt_state that is meant"
            )
            return


def is_plain_rate(part: Part) -> bool:
    if part.name:
        return part.name == "learning_rate" and part.kind != STEERABLE
    return part.kind == "ScaleByScheduleState" or bool(part.counter and part.counter.shared)


def _has_moved(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether a first moment has left its start, which is 0, or in Yogi the second moment."""
    return bool(first.any()) and not np.array_equal(first, second)


def _is_masked(part: Part) -> bool:
    return any(one.kind == "MaskedState" for one in part.enclosing())


def _can_be_read(leaf: object) -> bool:
    """A template for a checkpoint may have shapes in place of arrays."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not is_traced(leaf)


def _counters_in(outer: Part, parts: Sequence[Part]) -> list[Part]:
    return [one for one in parts if one.counter and outer in one.enclosing()]
