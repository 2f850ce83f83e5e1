"""The warnings of a torch scheduler.

A loop that breaks a rule usually breaks it at every update, and one mistake often has several
symptoms. So the other modules only report what they find, and this one decides what to say. It
gives most kinds of warning once per scheduler, and leaves out those that an earlier one explains.

Nothing here changes a rate or a saved state. That is why this file may inspect the call stack: a
trainer makes calls that its users cannot help, and those get a log line and no warning.
"""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from lrsched.backends.torch import guesses, optimizers
from lrsched.backends.torch.clock import Clock, Found
from lrsched.backends.torch.groups import Assignment, Request
from lrsched.backends.torch.guesses import Reading, Seen
from lrsched.backends.torch.writer import Foreign, settings
from lrsched.errors import shown, warn
from lrsched.plan import announce
from lrsched.state import State

_log = logging.getLogger("lrsched")

_LIGHTNING = {"lightning", "pytorch_lightning"}
# These call step() once per process, or after a skipped update.
_TRAINERS = {"accelerate", "transformers", *_LIGHTNING}
# More calls in a row without an update than a loss scaler's skips can explain. At the start, it may
# halve its scale from 2**32 downwards, with one skip for each halving.
_SKIPS_AT_FIRST, _SKIPS = 32, 256
_COUNT_CALLS = "pass clock='calls'"
_NOT_PER_PROCESS = ", and give the Accelerator step_scheduler_with_optimizer=False"
_LOAD_OR_SEEK = (
    "Load the scheduler's state too, or call scheduler.seek(k) with the updates already applied"
)
_LEFT_OUT = (
    ". Accelerate leaves the call out when the first optimizer overflows; to avoid that, give the "
    "scheduler to register_for_checkpointing instead of prepare"
)
_REUSED = (
    ". If you passed this scheduler to Trainer, a second train() reuses it; lrsched.attach makes "
    "one for each"
)
_SET_BOTH = "set both its lr and its initial_lr to the rate that it should have at the peak"


class Advice:
    def __init__(self, said: Iterable[str] = (), only_trainers: bool = True) -> None:
        self._said = set(said)
        # For the present streak of calls without an update: whether a trainer made them all, and
        # whether the user has been warned of it.
        self._only_trainers, self._told = only_trainers, False
        self._taken_back_at: int | None = None
        self._notice: str | None = None
        self._saved: State | None = None  # The state that was loaded since the last update.
        self.has_a_state = False  # Whether one was, be it ours or a stock scheduler's.

    def to_data(self) -> list[Any]:
        return [sorted(self._said), self._only_trainers]

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warn(message)

    def _of_the_rhythm(self, kind: str, message: str) -> None:
        """Warn that calls and updates disagree, and drop the general warning of surplus calls."""
        self._once(kind, message)
        self._said.add("surplus")

    # Calls and updates

    def surplus_call(self, clock: Clock) -> None:
        """`step()` was called with no update since the last call."""
        caller = next(_frames())
        if clock.surplus == 1:
            self._only_trainers, self._told = True, False
        self._only_trainers &= _package(caller) in _TRAINERS
        processes = _processes(caller)
        repair = _COUNT_CALLS + (_NOT_PER_PROCESS if processes > 1 else "")
        skips = _SKIPS if clock.mode == "watching" and clock.start == "running" else _SKIPS_AT_FIRST
        if clock.mode == "blind":
            if self._only_trainers and clock.early == skips * processes + 1:
                pace = f", so it runs {processes} times too fast" if processes > 1 else ""
                self._of_the_rhythm(
                    "unseen",
                    f"{_package(caller)} has called scheduler.step() {clock.early} times, and no "
                    f"optimizer update was seen. Each call advances the schedule for now{pace}. "
                    f"If updates do happen, they bypass this optimizer's step(); {repair}",
                )
        elif not self._only_trainers and "surplus" not in self._said:
            self._told = True
            self._of_the_rhythm(
                "surplus",
                f"scheduler.step() was called at position {clock.position} with no optimizer "
                "update since the last call, and such calls do not advance the schedule. If its "
                "lengths are in updates, call it once after each update that was applied (not per "
                "micro-batch, nor when GradScaler skips). If they are in calls, or the updates "
                f"bypass this optimizer, the schedule is now too slow; {repair}. To jump, use "
                "seek(k)",
            )
        elif clock.surplus == skips * processes + 1 and not self._told:
            self._of_the_rhythm(
                "stalled",
                f"the rate has stood at position {clock.position} for {clock.surplus} calls of "
                "scheduler.step(), because no optimizer update was seen. If updates do happen, "
                f"they bypass this optimizer's step(); {repair}",
            )
        elif self._only_trainers and "logged" not in self._said:
            self._said.add("logged")
            _log.info("%s calls step() more often than it updates; not counted", _package(caller))

    def rate_asked_for(self, clock: Clock) -> None:
        if clock.early and not self._only_trainers:
            self._of_the_rhythm(
                "surplus",
                f"{clock.early} calls of scheduler.step() have seen no optimizer update, and the "
                f"first one would take them back, so next_rate() and last_rate() go by position "
                f"{clock.updates}. If the updates bypass this optimizer's step(), {_COUNT_CALLS}. "
                "To read the rate that the optimizer holds, use get_last_lr()",
            )

    def update_begins(
        self,
        found: Found,
        position: int,
        restored_rates: Sequence[Any],
        jump: str | None,
        stepped: Sequence[Any],
    ) -> None:
        """Give the one warning that best explains what the clock found as an update began."""
        self.has_a_state = False
        quiet, self._only_trainers = self._only_trainers, True
        notice, saved, self._notice, self._saved = self._notice, self._saved, None, None
        announce(notice)
        if found.restored and found.blind_calls:
            self._of_the_rhythm(
                "restored",
                f"the optimizer was restored and the scheduler was not, so its {found.blind_calls} "
                f"calls of step() are taken as a fast-forward to position {position}. "
                f"{_LOAD_OR_SEEK}",
            )
        elif found.restored:
            course = f"goes on from position {position}"
            self._of_the_rhythm(
                "restored",
                "the optimizer was restored and the scheduler was not, so the schedule "
                f"{course if position else 'replays from position 0, warm-up and all'}. "
                f"{_LOAD_OR_SEEK} (seek(0) to start anew)",
            )
        elif saved and (stray := _stray_rate(saved, restored_rates)):
            self._of_the_rhythm(
                "stray",
                f"the optimizer was restored with lr={stray[0]:g}, and the scheduler's state gives "
                f"{stray[1]:g} at its position {saved.position}. The schedule's rate is used. If "
                "another scheduler had taken over, call detach() on this one before loading the "
                "optimizer's state; otherwise load both states from one checkpoint",
            )
        elif jump:
            self._once(
                "stray",
                f"the optimizer was restored with another rate than the schedule's, so {jump}. "
                "Check the position and the schedule, or pass allow_change=True",
            )
        elif found.blind_calls and not quiet:
            self._taken_back_at = position
            self._of_the_rhythm(
                "surplus",
                f"{found.blind_calls} calls of scheduler.step() came before the first optimizer "
                f"update, and are taken back: this update applies position {position}. If the "
                "schedule's lengths are in updates, call it once after each update that was "
                f"applied. If they are in calls, it is now too slow; {_COUNT_CALLS}. To start "
                "further on, use seek(k)",
            )
        elif found.missed_call and self._taken_back_at == position:
            self._said.add("missed")  # A call at the start of each epoch is one fault, not two.
        elif found.missed_call and "missed" not in self._said and not _set_aside(stepped[0]):
            wrapped = len(stepped) > 1 and any(_package(one) == "accelerate" for one in _frames())
            self._of_the_rhythm(
                "missed",
                "the optimizer made another update with no scheduler.step() in between, so the "
                f"rate stays at position {position} and falls behind. Call scheduler.step() after "
                f'every update (in Lightning, set interval="step"), or {_COUNT_CALLS} to step per '
                f"epoch on purpose{_LEFT_OUT if wrapped else ''}",
            )

    def updates_without_a_scheduler(self, clock: Clock, optimizer: Any) -> None:
        if (clock.start == "placed" or clock.mode == "blind") and not _set_aside(optimizer):
            self._once(
                "thrown away",
                "the scheduler that to_torch returned was thrown away, so the rate never changes; "
                "keep it, and call its step() after every update",
            )

    def detached(self, method: str) -> None:
        self._once(
            "detached",
            f"{method}() does nothing: this scheduler was detached, or a newer one took over its "
            "optimizer. To schedule several settings, give one to_torch a mapping",
        )

    def captured_a_number(self) -> None:
        self._once(
            "captured",
            "a CUDA graph is capturing a scheduled value that is not a CUDA tensor, and will "
            "replay it for ever; build the optimizer with lr=torch.tensor(peak, device='cuda')",
        )

    # The rates that were applied

    def written_by_another(self, foreign: Sequence[Foreign]) -> None:
        for name, found, ours in foreign:
            if optimizers.differs(found, ours):
                self._once(
                    "foreign",
                    f"something else set {name} to {shown(found)}, where the schedule had put "
                    f"{ours:g}; it is overwritten at every step. Remove that write or the other "
                    "scheduler. To change course, use rescale or set_schedule, and in place of "
                    "ReduceLROnPlateau, pass plateau=lrsched.Plateau(...)",
                )

    def after_a_rate_of_zero(self, optimizer: Any) -> None:
        if optimizers.divided_zero_by_zero(optimizer):
            self._once(
                "zero",
                "an update at rate 0 has put NaN into the weights that have had no gradient yet: "
                "torch's single-tensor Adam divides 0 by the rate when it is capturable, "
                "differentiable or compiled. Build the optimizer with fused=True or foreach=True, "
                "or keep the rate above 0, as with start=1e-12 and end=1e-12",
            )

    def past_the_end(self, total: int, cooled: bool) -> None:
        if cooled:
            self._once(
                "spent",
                f"the cool-down has ended at rate 0 after {total} updates, and the run goes on "
                "without learning; stop it there",
            )
            return
        reused = _REUSED if _package(next(_frames())) == "transformers" else ""
        self._once(
            "spent",
            f"the schedule has ended at rate 0 after {total} updates, and the run goes on without "
            f"learning. Give it the run's whole length as total, or an end above 0{reused}",
        )

    def watches_a_cap(self, optimizer: Any) -> bool:
        return isinstance(optimizer, torch.optim.Adafactor) and "capped" not in self._said

    def after_a_capped_update(self, optimizer: Any, rates: Iterable[float | None]) -> None:
        count, rate = optimizers.counted_updates(optimizer), max(x or 0 for x in rates)
        if count and rate > count**-0.5 and optimizers.differs(rate, count**-0.5):
            self._once(
                "capped",
                f"torch's Adafactor caps the rate at 1/sqrt(t) in its t-th update, so it applied "
                f"{count**-0.5:g} where the schedule and last_rate() give {rate:g}. Keep the "
                "schedule below that cap, as minimum(schedule, inverse_sqrt(1, timescale=1)) does",
            )

    # The groups

    def of_a_new_optimizer(
        self, current: Assignment, request: Request, seen: Sequence[Seen], position: int
    ) -> None:
        if current.decay_is_idle:
            self._once(
                "idle",
                "every group was built with weight_decay=0 and keeps it, so that schedule does "
                "nothing; build the groups that should follow it with any other weight_decay",
            )
        if not request.maker and (i := guesses.unused_rate(current, seen, position)) is not None:
            schedule, scale = current.rate_schedules[i]
            assert schedule is not None
            self._once(
                "unused",
                f"the optimizer was built with lr={current.bases[i]:g}, which is not used: a "
                f"schedule gives rates, not factors, and this one peaks at "
                f"{scale * schedule.peak:g}. Build the optimizer with lr=schedule.peak, or change "
                "the schedule's peak",
            )

    def of_the_groups(self, current: Assignment, request: Request, seen: Sequence[Seen]) -> None:
        """Warn of settings by which a group asks for another rate than the one it gets."""
        if current.doubt:
            return
        driven = [
            (one.group, schedule, scale)
            for one, (schedule, scale) in zip(seen, current.rate_schedules, strict=True)
            if schedule
        ]
        if any(group.get("relative_step") for group, _, _ in driven):
            self._once(
                "relative",
                "with relative_step=True, Adafactor sets its own rate and ignores the schedule; "
                "build it with relative_step=False, warmup_init=False and lr=schedule.peak",
            )
        for key in ("lr_scale", "lr_mult"):  # timm's and Megatron's own schedulers apply these.
            factors = [settings(group).get(key, 1) if key in group else 1 for group, _, _ in driven]
            if request.scales or all(factor == 1 for factor in factors):
                continue
            if key == "lr_scale" and request.maker and request.maker.reads_lr_scale:
                self._of_applied_scales(current.bases, factors)
                continue
            got = [scale * (1 if request.shared else s.peak) for _, s, scale in driven]
            if not _in_proportion(got, factors, unit=1 if request.shared else None):
                self._once(
                    key,
                    f"the groups have {key} {shown(factors)}, which is not applied. To apply it, "
                    f"pass scale=[g.get({key!r}, 1) for g in optimizer.param_groups]; to go "
                    "without, pass the scale that you mean",
                )

    def _of_applied_scales(self, bases: Sequence[float], factors: Sequence[Any]) -> None:
        """Warn if `lr_scale` seems to be applied twice.

        timm's groups leave it to the scheduler, but mmengine's have it in their `lr` already.
        """
        if len(set(bases)) > 1 and _in_proportion(bases, factors):
            self._once(
                "lr_scale",
                f"each group peaks at its lr times its lr_scale {shown(factors)}, but the rates "
                f"{shown(list(bases))} seem to include that factor already. To leave it out, pass "
                f"scale=[1] * {len(bases)}",
            )

    def of_an_earlier_scheduler(self, past: Assignment) -> None:
        if past.multiplier != 1 or past.cooled:
            edit = "a cool-down" if past.cooled else f"a multiplier of {past.multiplier:g}"
            self._once(
                "edits",
                f"this optimizer's earlier scheduler had {edit}, and the new one goes on without. "
                "To keep it, load that one's state in place of position=, or use its set_schedule",
            )

    def of_a_new_schedule(self, past: Assignment, new: Assignment) -> None:
        if (i := guesses.passed_over(past, new)) is not None:
            warn(
                f"the groups keep their ratios, so the highest gets the new schedule and group {i} "
                f"gets {new.scales[i]:g} of it, although that group had the same peak. For other "
                "rates, pass set_schedule a list with a schedule for each group"
            )

    def of_added_groups(self, readings: Sequence[Reading]) -> None:
        """Each added group is a new event, so these are not held to one warning."""
        for base, model, doubt, given in readings:
            added = f"a group was added with lr={given:g}"
            if doubt == "tie":
                warn(
                    f"{added}, which is the present rate of group {model}, so it follows that "
                    f"group. The number could also mean another rate; for that, {_SET_BOTH}"
                )
            elif doubt == "initial_lr":
                warn(
                    f"{added} and another group's initial_lr={base:g}, and the latter is taken as "
                    f"its rate at the peak. For another rate, {_SET_BOTH}"
                )
            elif doubt == "earlier":
                warn(
                    f"{added}, which is taken as its rate at the peak, but may be an earlier rate "
                    "of another group. To follow a group, give it that group's present lr; "
                    f"otherwise {_SET_BOTH}"
                )
            elif doubt == "tenth":
                warn(
                    f"{added}, a tenth of the present rate, as Lightning's finetuning does. A "
                    "group's lr is its rate at the schedule's peak, so this one gets less now; "
                    "give it the rate that it should have at the peak"
                )

    def base_rates_came_from_a_checkpoint(self, current: Assignment) -> None:
        self._once(
            "rebuilt",
            "the optimizer's state was loaded before the scheduler was built, so the groups go on "
            f"with the checkpoint's base rates {shown(list(current.bases))}, whatever they were "
            "built with. To change them, build the scheduler before loading anything, and pass "
            "allow_change=True",
        )

    # Loading

    def took_over(self, stock_state: Mapping[str, Any], current: Assignment, allowed: bool) -> None:
        self.has_a_state = True
        scheduled = {"momentum", "beta1"} & {*current.plan.tracks}
        if stock_state.get("cycle_momentum") and not (scheduled or allowed):
            warn(
                "the checkpoint's scheduler also cycled the momentum, which now stays where it "
                'was. Schedule it too, as in {"lr": ..., "beta1": ...}, or pass allow_change=True'
            )

    def loaded(self, saved: State, notice: str | None) -> None:
        self._saved, self.has_a_state = saved, True
        # transformers hides warnings while it loads, so there the notice waits for an update.
        if _package(next(_frames())) == "transformers":
            self._notice = notice
        else:
            announce(notice)


def _in_proportion(
    values: Sequence[float], factors: Sequence[Any], unit: float | None = None
) -> bool:
    """Whether each value is its factor times `unit`. Without a `unit`, any one number will do."""
    if unit is None:
        unit = max(values) / (max(factors) or 1)
    return not any(optimizers.differs(x, unit * f) for x, f in zip(values, factors, strict=True))


def _stray_rate(saved: State, restored_rates: Sequence[Any]) -> tuple[float, float] | None:
    """A restored optimizer's rate that the scheduler's state does not explain, and the state's."""
    if saved.bases is None or len(saved.bases) != len(restored_rates):
        return None
    then = Assignment.of(saved)
    # The two states may have been taken on either side of a call.
    counts_calls = saved.clock.lagging or not saved.clock.observed
    near = {max(saved.reached + offset, 0) for offset in (-1, 0, counts_calls)}
    for i, found in enumerate(restored_rates):
        own = then.rate(i, saved.reached)
        if found is None or own is None:
            continue
        if all(optimizers.differs(found, then.rate(i, k)) for k in near):
            return float(found), own
    return None


def _set_aside(optimizer: Any) -> bool:
    """Whether Lightning runs its own scheduler for now, to find a rate or to average weights."""
    modules = [_module(frame) for frame in _frames() if _package(frame) in _LIGHTNING]
    averaging = bool(modules) and "swa_lr" in optimizer.param_groups[0]
    return averaging or any(module.endswith(".tuner.lr_finder") for module in modules)


def _frames() -> Iterator[FrameType]:
    """The callers, from the first one outside lrsched and torch's compiler."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if _package(frame) not in ("lrsched", "torch") or not frame.f_back:
            yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _processes(caller: FrameType) -> int:
    """How many calls Accelerate makes for one update."""
    return int(caller.f_locals.get("num_processes", 1)) if _package(caller) == "accelerate" else 1
