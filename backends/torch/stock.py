"""Taking over a run from one of torch's own schedulers.

Their states have no position that can be trusted: `last_epoch` may count epochs, or one call per
process. They do have the rates. So the position comes from elsewhere, and the rates check it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lrsched.backends.torch.groups import Assignment
from lrsched.backends.torch.optimizers import differs
from lrsched.errors import ScheduleError
from lrsched.ir.nodes import is_list

_ALLOW = "pass allow_change=True"


def rates_in(state: Mapping[str, Any]) -> Sequence[Any] | None:
    """The rates that the next update would have applied, if the state has them."""
    rates = state.get("_last_lr")
    return rates if is_list(rates) else None


def jump(saved: Sequence[Any], ours: Assignment, position: int) -> str | None:
    """How the saved rates differ from ours at this position, if they do."""
    for i, (rate, (schedule, scale)) in enumerate(zip(saved, ours.rate_schedules, strict=True)):
        if rate is None or schedule is None or (new := ours.rate(i, position)) is None:
            continue
        # Near 0, a stock cosine has lost most of its digits.
        if differs(rate, new) and not abs(float(rate) - new) <= 1e-9 * scale * schedule.peak:
            group = f" of group {i}" if len(saved) > 1 else ""
            return f"at update {position} the rate{group} jumps from {float(rate):.7g} to {new:.7g}"
    return None


def check_take_over(saved: Sequence[Any] | None, ours: Assignment, position: int) -> None:
    """Refuse to go on from the saved rates with other ones."""
    opening = "the checkpoint was not saved with lrsched, and"
    if saved is None:
        raise ScheduleError(
            f"{opening} has no rates to compare with the schedule's at update {position}. To go on "
            f"unchecked, {_ALLOW}"
        )
    if len(saved) != len(ours.bases):
        raise ScheduleError(
            f"{opening} has rates for {len(saved)} groups, where there are {len(ours.bases)} now. "
            f"Give the optimizer the same groups, or {_ALLOW}"
        )
    if found := jump(saved, ours, position):
        raise ScheduleError(
            f"{opening} {found} with {ours.rate_schedules[0][0] or 'this schedule'}. Check "
            "the position and the groups' rates. Give the schedule that the run has followed, "
            "which lrsched.from_config reads from its config, and to move its end, use "
            f"lrsched.extend. To accept the jump, {_ALLOW}"
        )
