"""Whether a run can go on from where its optimizer was restored.

A position comes from a saved state, from the user, or from calls of `step()` that fast-forward. The
rates that came with the optimizer check it. Things may be loaded in any order, so that is done at
the first update, when all of them are in.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lrsched.backends.torch import optimizers
from lrsched.backends.torch.clock import UpdateCounter
from lrsched.backends.torch.groups import Assignment, are_proportional
from lrsched.backends.torch.hooks import Hooks
from lrsched.backends.torch.optimizers import differs
from lrsched.errors import ScheduleError, shown
from lrsched.ir.nodes import is_list
from lrsched.plan import Plan
from lrsched.run.state import State

_ALLOW = "pass allow_change=True"


def refusal(
    ours: Assignment, hooks: Sequence[Hooks], run: State, saved: State | None, allow_change: bool
) -> str | None:
    """Why a restored optimizer cannot go on with this `run`, if it cannot."""
    clock, is_anew = hooks[0].clock, not (run.position or saved)
    found = _missing_position(clock, hooks) or _hidden_base_rates(ours, hooks, is_anew)
    if found or is_anew or allow_change or clock.may_jump:
        return found
    rates: list[Any] = [None] * len(ours.bases)
    for one in hooks:
        for number, rate in zip(one.numbers, one.restored_rates, strict=False):
            rates[number] = rate
    # The optimizer may have been saved before the call for its last update, or before a cut.
    offsets = [0] if clock.is_fast_forwarded else [0, -1]
    if saved and len(saved.bases or ()) == len(rates):
        run = saved
        if saved.clock.lagging or not saved.clock.observed:  # It leaves out a call that is due.
            offsets.append(1)
    multipliers = run.steering.multiplier, run.steering.last
    near = [(max(run.reached + offset, 0), by) for offset in offsets for by in multipliers]
    found = _jump(rates, run.plan, near)
    return found and (
        f"the optimizer was restored with another rate than the schedule's: {found}. Load the "
        "scheduler's state from the same checkpoint, as it holds the position and any cuts, or "
        "check the position and the schedule. If another scheduler had taken over, call "
        f"scheduler.detach(). To accept the jump, {_ALLOW}"
    )


def _missing_position(clock: UpdateCounter, hooks: Sequence[Hooks]) -> str | None:
    """The error for an optimizer with a past, if nothing has said how long that is."""
    if clock.is_placed or not clock.is_restored:
        return None
    counts = (optimizers.counted_updates(one.inner()) for one in hooks if not clock.counts_calls)
    count = max(filter(None, counts), default=None)
    if clock.is_fast_forwarded and count in (None, clock.position):
        return None
    k = count if count and count > 1 else "k"  # A dummy step leaves a count of 1.
    unit = "calls of step()" if clock.counts_calls else "updates"
    return (
        f"the optimizer has a past, and the scheduler does not know where that ends. Load the "
        f"scheduler's state too, or give the number of {unit} so far with "
        f"scheduler.seek({k}) or position={k}. To start the schedule anew, "
        "give 0. If another scheduler has taken over, call scheduler.detach()"
    )


def _hidden_base_rates(ours: Assignment, hooks: Sequence[Hooks], is_anew: bool) -> str | None:
    """The error for base rates from the optimizer's past, if it shows that others may be meant."""
    maker, by_ratios = ours.spec.maker, ours.spec.shared and not ours.spec.scales
    for one in () if ours.is_as_built else hooks:
        bases, optimizer = ours.bases[one.numbers.start : one.numbers.stop], one.optimizer()
        rates = [optimizers.plain(rate) for rate in one.restored_rates] if is_anew else []
        if len(rates) != len(bases) or not any(rates):
            rates = list(bases)
        built = getattr(optimizer, "defaults", {}).get("lr")
        # A tensor proves nothing: a distributed checkpoint fills it, and so the default, in place.
        if maker and isinstance(built, float) and built not in (0, 1, *bases):
            is_typed = len(set(ours.bases)) == 1 and not optimizers.is_placeholder(built, optimizer)
            rates = [built] if is_anew or is_typed else rates
        if (maker and any(map(differs, rates, bases))) or (
            by_ratios and not are_proportional(rates, bases)
        ):
            return (
                f"the groups' base rates {shown(list(bases))} are from the optimizer's past, and "
                f"it has also been given lr={shown(rates)}. Before you build the scheduler, set "
                "each group's 'initial_lr' (and to start anew, its 'lr') to its rate at the peak, "
                "and optimizer.defaults['lr'] to one of those. Or build the scheduler before you "
                "load anything, and it goes by the rates that the groups were built with"
            )
    return None


def _jump(rates: Sequence[Any], plan: Plan, near: Sequence[tuple[int, float]]) -> str | None:
    """How the rates differ from the plan's, if they fit no position and multiplier in `near`."""
    for i, rate in enumerate(rates):
        schedule, scale = plan.of_group("lr", i)
        if rate is None or schedule is None:
            continue
        ours = [scale * by * schedule(k) for k, by in near]
        # Near 0, a stock cosine has lost most of its digits.
        floor = 1e-9 * scale * schedule.peak
        if all(differs(rate, x) and not abs(float(rate) - x) <= floor for x in ours):
            group = f" of group {i}" if len(rates) > 1 else ""
            change = f"jumps from {float(rate):.7g} to {ours[0]:.7g}"
            return f"at update {near[0][0]} the rate{group} {change}"
    return None


def check_take_over(stock: Mapping[str, Any], ours: Assignment, k: int, multiplier: float) -> None:
    """Refuse to go on at update `k` with other values than a stock scheduler's.

    Its `last_epoch` may count epochs, or one call per process, so only its rates can be trusted.
    """
    rates: Any = stock.get("_last_lr")
    if not is_list(rates):
        fault = f"has no rates to compare with the schedule's at update {k}. To go on unchecked"
    elif len(rates) != len(ours.bases):
        fault = (
            f"has rates for {len(rates)} groups, where there are {len(ours.bases)} now. Give the "
            "optimizer the same groups, or to go on unchecked"
        )
    elif found := _jump(rates, ours.plan, [(k, multiplier)]):
        fault = (
            f"{found} with {ours.rate_schedules[0][0] or 'this schedule'}. Check the position and "
            "the groups' rates. Give the schedule that the run has followed, which "
            "lrsched.from_config reads from its config, and to move its end, use lrsched.extend. "
            "To accept the jump"
        )
    elif stock.get("cycle_momentum") and not {"momentum", "beta1"} & {*ours.plan.tracks}:
        fault = (
            'its scheduler also cycled the momentum. Schedule that too, as in {"lr": ..., "beta1": '
            "...}. To leave it where it is"
        )
    else:
        return
    raise ScheduleError(f"the checkpoint was not saved with lrsched, and {fault}, {_ALLOW}")
