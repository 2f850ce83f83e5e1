"""The live state behind a scheduler, and the checks that keep it true to its optimizers.

A driver checks all that is unusual before it changes anything.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from lrsched.backends.torch import distributed, groups, optimizers, resume_checks
from lrsched.backends.torch.clock import UpdateCounter
from lrsched.backends.torch.groups import Assignment, LiveGroup, Spec
from lrsched.backends.torch.hooks import Hooks
from lrsched.errors import RunWarning, ScheduleError, warn
from lrsched.ir.nodes import is_list
from lrsched.run.cooldowns import spent_from
from lrsched.run.state import State
from lrsched.steering import Steering, as_plateau

# More calls in a row from each process than micro-batches and overflows can explain.
_MOST_SURPLUS_CALLS = 4096
_CHECK_EVERY = 64  # Surplus calls between two looks at the optimizers' own counts.
_MOST_OVERFLOWS = 16  # In a row. Some optimizers count the steps that they skip.


class Driver:
    assignment: Assignment

    def __init__(
        self, optimizer: Any, clock: UpdateCounter, plateau: object, allow_change: bool
    ) -> None:
        self.clock, self.allow_change = clock, allow_change
        self.rule = None if plateau is None else as_plateau("plateau", plateau)
        self.status: Literal["attached", "detached", "replaced"] = "detached"
        self.saved: State | None = None  # The state that was loaded since the last update.
        self._usual_until = 0  # Below this position, a step may skip `_prepare_step`.
        self.set_steering(Steering())
        self._warned: set[str] = set()
        # In a row of surplus calls: the optimizers' own count early on, and the states they show.
        self._idle_count, self._idle_states = 0, set[tuple[object, ...]]()
        self.set_optimizers(optimizer)

    # The optimizers

    def set_optimizers(self, given: Any) -> None:
        """`given` is an optimizer, a list or a container. Hooks hold its members only weakly."""
        self.optimizers = [] if given is None else optimizers.opened(given)
        self.given = list(given) if is_list(given) else given
        contained = not is_list(given) and given not in self.optimizers
        outer_groups = optimizers.own_groups(given, self.optimizers) if contained else []
        self.hooks = [
            Hooks(one, self, self.clock, [] if i else outer_groups)
            for i, one in enumerate(self.optimizers)
        ]

    def first_assignment(self, spec: Spec) -> Assignment:
        """Read the groups. If that is refused, the optimizers are left as they were."""
        live = groups.live_groups(self.optimizers)
        earlier = [hooks.earlier() for hooks in self.hooks]
        records = [
            x for hooks, one in zip(self.hooks, earlier, strict=True) for x in hooks.read(one)
        ]
        # Scales have a meaning only among all of one scheduler's groups.
        pasts = [one for one in earlier if one]
        whole = len({id(one.assignment) for one in pasts}) == 1
        if not (whole and sum(len(one.numbers) for one in pasts) == len(pasts[0].assignment.bases)):
            records = [record._replace(scale=None) for record in records]
        restored = any(
            not one.assignment.is_as_built if one else bool(hooks.restored_rates)
            for hooks, one in zip(self.hooks, earlier, strict=True)
        )
        position = None if pasts else self.clock.position
        return groups.assign_first(spec, live, records, restored, position)

    def attach(self) -> None:
        for older in map(Hooks.on, self.optimizers):
            if older and older.is_attached:
                older.detach()
                if driver := older.driver():
                    driver.release("replaced")
        self.status = "attached"
        if not sum(hooks.attach() for hooks in self.hooks):
            self.clock.counts_calls = self.clock.has_seen_updates = True

    def release(self, status: Literal["detached", "replaced"]) -> None:
        self.status, self._usual_until = status, 0
        for hooks in self.hooks:
            hooks.detach()

    def move_to(self, optimizer: Any) -> None:
        """As under LambdaLR, the new groups take the places of the old ones in order."""
        self.follow_groups()
        current, attached = self.assignment, self.status == "attached" or self.given is None
        live = groups.live_groups(optimizers.opened(optimizer))
        if len(live) != len(current.bases):
            raise ScheduleError(
                f"the new optimizer has {len(live)} groups, and the scheduler has "
                f"{len(current.bases)}; call to_torch(schedule, optimizer, position=k) for it"
            )
        groups.check_tracks(current.plan.tracks, [one.group for one in live])
        is_alike = tuple(groups.base_rate(one.group) for one in live) == current.bases
        if not is_alike and (unused := groups.unused_rate(current, live, self.clock.position)):
            raise ScheduleError(unused)
        self.release("detached")
        self.set_optimizers(optimizer)
        if attached:
            self.attach()
        self.use(current)

    # The groups and their values

    def live(self) -> list[LiveGroup]:
        """The present groups. A wrapper's load fires no hook of ours, and is noticed here."""
        for hooks in self.hooks:
            hooks.note_a_load()
        return [one for hooks in self.hooks for one in hooks.live(hooks.optimizer())]

    def optimizers_counts(self) -> list[int | None]:
        return [optimizers.counted_updates(one.inner() or one.optimizer()) for one in self.hooks]

    def param_groups(self) -> list[optimizers.Group]:
        if not self.optimizers:
            raise ScheduleError("this needs the groups, and scheduler.optimizer is None; set it")
        return optimizers.groups_of(self.optimizers)

    def follow_groups(self) -> None:
        """Catch up with groups that were added, removed or replaced."""
        is_current = all(one.writer.serves(one.optimizer().param_groups) for one in self.hooks)
        if self.status == "attached" and not is_current:
            self._refuse_foreign_values()
            self.use(self.reassigned(self.assignment.spec, self.live(), False))

    def reassigned(self, spec: Spec, live: Sequence[LiveGroup], allowed: bool) -> Assignment:
        old, k = self.assignment, self.clock.updates
        self.param_groups()
        new = groups.reassign(old, spec, live, k, self.steering.multiplier, allowed)
        if new.problem and not old.problem:
            raise ScheduleError(new.problem)
        return new

    def use(self, assignment: Assignment) -> None:
        """Make this the assignment in use, and write its values into every optimizer."""
        self.assignment, first = assignment, 0
        taken = {id(tensor) for hooks in self.hooks for tensor in hooks.tensors.values()}
        for hooks in self.hooks:
            hooks.bind(assignment, self.steering.multiplier, first, taken)
            first = hooks.numbers.stop
        is_capped = any(isinstance(one.inner(), torch.optim.Adafactor) for one in self.hooks)
        careful = assignment.problem or is_capped or self.status != "attached"
        self._usual_until = 0 if careful else spent_from(assignment.plan.tracks)
        self._confirm_restored_rates()

    def _write(self) -> None:
        for hooks in self.hooks if self.status == "attached" else ():
            hooks.writer.write(self.clock.position)

    # Steering

    def set_steering(self, steering: Steering) -> None:
        self.steering, self._steered_at = steering, (self.clock.applied, self.clock.marked)

    def present_steering(self) -> Steering:
        """Once an update has followed an edit, `last` is the new multiplier. This spares `step`."""
        steering, now = self.steering, (self.clock.applied, self.clock.marked)
        if now == self._steered_at or steering.last == steering.multiplier:
            return steering
        return replace(steering, last=steering.multiplier)

    def steer(self, steering: Steering) -> None:
        if steering.multiplier != 1 and "lr" not in self.assignment.plan.tracks:
            raise ScheduleError("the rate has no schedule that could be rescaled; give it one")
        is_cut = steering.multiplier != self.steering.multiplier
        self.set_steering(steering)
        if is_cut:
            self.use(self.assignment)

    # Calls and updates

    def step(self) -> None:
        clock = self.clock
        usual = clock.position < self._usual_until and not clock.is_starting
        for hooks in self.hooks:
            usual = usual and hooks.writer.is_intact(hooks.optimizer().param_groups)
            usual = usual and not (hooks.on_cuda and torch.cuda.is_current_stream_capturing())
        if (usual and (clock.uncounted == 1 or clock.counts_calls)) or self._prepare_step():
            clock.call()
            for hooks in self.hooks:
                hooks.writer.write(clock.position)

    def _prepare_step(self) -> bool:
        """The checks that the fast path of `step` skips. Returns False if the call is ignored."""
        self.refuse_capture("step")
        if self.status == "detached":
            return False
        self.require_attached("step")
        self._refuse_foreign_values()
        self.follow_groups()
        clock = self.clock
        may_fast_forward = clock.is_restored and not (clock.is_placed or clock.has_seen_updates)
        if self.assignment.problem or (clock.counts_calls and not may_fast_forward):
            self.start(is_update=False)  # The updates may be out of our sight.
        if clock.uncounted or clock.counts_calls:
            self._warn_of_the_update()
        elif clock.has_seen_updates and clock.surplus and clock.surplus % _CHECK_EVERY == 0:
            self._check_surplus_calls()
        return True

    def _check_surplus_calls(self) -> None:
        """A long row of them is right if the optimizer is paused, and not if it updates unseen."""
        clock, count = self.clock, max(filter(None, self.optimizers_counts()), default=0)
        if clock.surplus == _CHECK_EVERY:
            self._idle_count, self._idle_states = count, set()
        if not count:
            inner = (one.inner() or one.optimizer() for one in self.hooks)
            self._idle_states.add(tuple(map(optimizers.state_sample, inner)))
        # One change of state may be a reset or a cast, and two in one pause are updates.
        if count > self._idle_count + _MOST_OVERFLOWS or len(self._idle_states) > 2:
            raise ScheduleError(
                "the optimizer's state shows updates without a call of its step(), so the rate "
                f"stands at position {clock.position}. Build the scheduler with "
                'clock="calls", and call its step() once after each update'
            )
        if clock.surplus > _MOST_SURPLUS_CALLS * distributed.count():
            self._warn_once(
                "stalled",
                f"the optimizer has made no update in {clock.surplus} calls of step(), so the rate "
                f"stands at position {clock.position}. That is right if it is paused. If its "
                'updates bypass its step(), pass clock="calls"',
            )

    def _warn_of_the_update(self) -> None:
        clock = self.clock
        if clock.uncounted > 1 and not clock.counts_calls:
            self._warn_once(
                "late",
                f"{clock.uncounted} updates in a row have applied the rate of update "
                f"{clock.position}, as step() was not called between them. The schedule catches up "
                "now; call step() after every update",
            )
        if clock.position >= (end := spent_from(self.assignment.plan.tracks)):
            self._warn_once(
                "spent",
                f"the schedule has ended at rate 0 after {end} updates, and the run goes on "
                "without learning. Stop it there, or give a longer total or an end above 0. A "
                "second run, as by Trainer's train(), needs a new scheduler, which attach makes",
            )
        for inner in (hooks.inner() for hooks in self.hooks):
            if isinstance(inner, torch.optim.Adafactor) and "capped" not in self._warned:
                cap = (optimizers.counted_updates(inner) or 1) ** -0.5
                if (rate := max(map(float, optimizers.rates_of(inner)))) > cap * (1 + 1e-6):
                    self._warn_once(
                        "capped",
                        f"torch's Adafactor caps the rate at 1/sqrt(t) in its t-th update, so it "
                        f"applied {cap:g} where the schedule and last_rate() give {rate:g}. To "
                        "stay below that cap, use minimum(schedule, inverse_sqrt(1, timescale=1))",
                    )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(RunWarning, message)

    def seek(self, k: int, allow_change: bool) -> None:
        self.follow_groups()
        self.clock.seek(k)
        self.clock.may_jump |= allow_change
        self.set_steering(replace(self.steering, last=self.steering.multiplier))
        self._write()
        self._confirm_restored_rates()

    def start(self, is_update: bool) -> None:
        """Check the first update after a build, a load or a seek."""
        clock = self.clock
        if clock.is_starting or self.assignment.problem:
            # A state can be written into an optimizer without a load.
            may_be_new = is_update and not (clock.is_placed or clock.has_seen_updates)
            if may_be_new and any((count or 0) > 1 for count in self.optimizers_counts()):
                clock.note_a_past()
            if refusal := self.refusal():
                raise ScheduleError(refusal)
            provisional, self.saved = clock.provisional, None
            clock.start()
            for hooks in self.hooks:
                hooks.restored_rates = []
            if provisional:
                self._write()
        clock.has_seen_updates |= is_update

    def _confirm_restored_rates(self) -> None:
        """Forget them once they fit a position that was given, so that edits may follow."""
        clock = self.clock
        is_given = clock.is_placed and (clock.updates or self.saved)
        if clock.is_restored and is_given and not self.refusal():
            for hooks in self.hooks:
                hooks.restored_rates = []

    def refusal(self) -> str | None:
        """Why the next update could not be given a rate, as things stand."""
        current, clock = self.assignment, self.clock
        if current.problem or not (clock.is_restored and self.status == "attached"):
            return current.problem
        ours = State(clock.updates, current.plan, steering=self.present_steering())
        return resume_checks.refusal(current, self.hooks, ours, self.saved, self.allow_change)

    def _refuse_foreign_values(self) -> None:
        if error := next(filter(None, map(Hooks.foreign_write, self.hooks)), None):
            raise ScheduleError(error)

    def refuse_capture(self, method: str) -> None:
        if any(one.on_cuda for one in self.hooks) and torch.cuda.is_current_stream_capturing():
            raise ScheduleError(
                f"scheduler.{method}() was called while a CUDA graph is being captured, so every "
                "replay would write this same rate. Capture optimizer.step() without it, and call "
                "scheduler.step() after each replay"
            )

    def require_attached(self, method: str) -> None:
        if self.status != "attached":
            raise ScheduleError(
                f"{method}() cannot reach the optimizer: this scheduler was detached, or a newer "
                "one has taken over. Use that one. For several settings, give to_torch a mapping"
            )
