"""`to_torch`, and the `LambdaLR` that it returns.

The scheduler joins four parts that each own their state: a `Clock` that counts, an `Assignment`
that says what each group gets, a `Helm` that holds the multiplier, and a `Link` for each optimizer.
What they find goes to `Advice`.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lrsched import scalars
from lrsched.backends.torch import guesses, old_pickles, optimizers, stock
from lrsched.backends.torch.advice import Advice
from lrsched.backends.torch.binding import Binding
from lrsched.backends.torch.clock import Clock
from lrsched.backends.torch.groups import Assignment, Maker, Request, check_tracks
from lrsched.backends.torch.guesses import Heritage, Reading, Seen
from lrsched.backends.torch.helm import Helm
from lrsched.backends.torch.hooks import untraced
from lrsched.backends.torch.link import Link
from lrsched.errors import ScheduleError, shown
from lrsched.ir.nodes import is_list
from lrsched.ir.schedule import Schedule
from lrsched.limits import LAST_POSITION
from lrsched.live_edits import Cooldown, Edits, rate_schedules
from lrsched.parts import constant
from lrsched.plan import PerGroup, Schedules, announce, check_change
from lrsched.shapes import ShapeLike
from lrsched.state import ClockFlags, State, is_stock_state, read_state
from lrsched.steering import Plateau, Steering
from lrsched.units import Length, Rate

_OfBase: TypeAlias = Callable[[float], Schedule]
ForTorch: TypeAlias = PerGroup | _OfBase | Mapping[str, PerGroup | _OfBase]
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer]


def to_torch(
    schedule: ForTorch,
    optimizer: Optimizers,
    *,
    position: int = 0,
    scale: Sequence[float] | None = None,
    clock: Literal["updates", "calls"] = "updates",
    allow_change: bool = False,
    plateau: Plateau | Mapping[str, Any] | None = None,
) -> "TorchScheduler":
    """A `LambdaLR` under which update `k` applies `schedule(k)`. Call its `step()` after each.

    Args:
        schedule: One schedule; a list with one for each group, or None to leave a group alone; a
            function from a group's base rate to its schedule; or a mapping such as
            `{"lr": s, "weight_decay": w, "beta1": m}`, in which only "lr" may be a function.
        optimizer: One optimizer, a list of them, or a container such as torchtitan's or
            Megatron's. The groups of several are numbered in order, as one list.
        position: The number of updates already applied.
        scale: A factor on the rate for each group. By default groups keep the ratios of their
            rates, one of which must then be the schedule's peak.
        clock: With "updates", `step()` advances at most once per real update. With "calls" it
            always advances, as stepping per epoch needs.
        allow_change: Accept a checkpoint, or a `set_schedule`, that disagrees about the past.
        plateau: The rule by which `scheduler.report(metric)` cuts the rate.
    """
    return TorchScheduler(
        schedule,
        optimizer,
        position=position,
        scale=scale,
        clock=clock,
        allow_change=allow_change,
        plateau=plateau,
    )


def _refuse_write(*_: object) -> None:
    raise ScheduleError("base_lrs and lr_lambdas only show the schedule; use set_schedule")


class _ReadOnly(list[Any]):
    """A write to an ordinary list would be lost in silence."""

    __setitem__ = _refuse_write


class TorchScheduler(LambdaLR):
    """What `to_torch` returns."""

    # Slots keep these apart from what trainers and subclasses add, which a pickle carries as it is.
    __slots__ = (
        "_advice",
        "_allow_change",
        "_assignment",
        "_bindings",
        "_clock",
        "_given",
        "_helm",
        "_links",
        "_optimizers",
        "_request",
        "_usual_until",
        "_was_restored",
        "_watches",
    )
    _assignment: Assignment
    _given: Any  # As the user gave it, and `_optimizers` with every container opened.
    _optimizers: list[Any]
    _links: list[Link]
    _bindings: list[Binding]  # The links' own, at hand for `step`.

    # LRScheduler.__init__ is skipped: it patches optimizer.step, and fails if that was compiled.
    def __init__(
        self,
        schedule: ForTorch,
        optimizer: Optimizers,
        *,
        position: int = 0,
        scale: Sequence[float] | None = None,
        clock: Literal["updates", "calls"] = "updates",
        allow_change: bool = False,
        plateau: Plateau | Mapping[str, Any] | None = None,
    ) -> None:
        if clock not in ("updates", "calls"):
            raise ScheduleError(f"clock={shown(clock)} is unknown; use 'updates' or 'calls'")
        self._step_count = 1  # Accelerate adds to this.
        self._allow_change, self._watches = allow_change, clock == "updates"
        self._clock, self._advice = Clock(scalars.whole("position", position)), Advice()
        self._helm = Helm(plateau)
        self._link_to(optimizer)
        self._request = Request.of(schedule, scale)
        self._begin()

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, or the first of a list. Setting it moves the schedule to the new one."""
        first: Optimizer = self._given[0] if isinstance(self._given, list) else self._given
        return first

    @optimizer.setter
    def optimizer(self, new: Optimizers) -> None:
        if not hasattr(self, "_assignment"):  # A subclass has set it ahead of __init__.
            self._given = new
        elif new is None:  # As people do to free its memory.
            self.detach()
            self._given, self._optimizers = None, []
        elif new is not self.optimizer:
            several = isinstance(self._given, list) and not is_list(new)
            self._move_to([new, *self._given[1:]] if several else new)

    @property
    def position(self) -> int:
        """The `k` whose rate the optimizer holds now."""
        return self._clock.position

    @property
    def schedule(self) -> Schedules:
        """The schedule in use, or its list or mapping. Scales are not part of it."""
        return self._assignment.plan.as_given()

    def step(self, epoch: None = None) -> None:  # type: ignore[override]
        """Move on to the next update's rate."""
        if torch.compiler.is_dynamo_compiling():
            untraced(self.step, epoch)
            return
        clock, bindings = self._clock, self._bindings
        usual = epoch is None and clock.position < self._usual_until and clock.start == "running"
        for binding in bindings:
            if binding.writer.reached_zero or not binding.is_current():
                usual = False
        if not (usual or self._prepare_step(epoch)):
            return
        if not clock.call():
            self._advice.surplus_call(clock)
        for binding in bindings:
            if foreign := binding.writer.write(clock.position):
                self._advice.written_by_another(foreign)

    def seek(self, k: int) -> None:
        """Set the position, so that the next update applies `schedule(k)`."""
        self._refuse_capture("seek")
        k = scalars.whole("position", k)
        self._follow_groups()
        self._clock.seek(k)
        self._helm.set(self._helm.at(k), None)
        self._take_restored_rates()
        self._write()

    def set_schedule(self, schedule: ForTorch, *, allow_change: bool | None = None) -> None:
        """Go on with another schedule. It must agree on the updates that have been applied."""
        self._refuse_capture("set_schedule")
        request = replace(Request.of(schedule, None), scales=self._request.scales)
        seen, readings = self._read_groups()
        old, allowed = self._assignment, self._allows(allow_change)
        new = guesses.refit(old, request, seen, readings, allowed)
        kept = {i: one.origin for i, one in enumerate(seen) if one.origin is not None}
        before, after = old.plan.only(kept.values()), new.plan.only(kept)
        notice = check_change(before, after, self._clock.reached, allowed, deliberate=True)
        self._request = request
        self._take_restored_rates()
        self._refitted(new, seen, readings)
        announce(notice)
        if not request.scales:
            self._advice.of_a_new_schedule(old, new)

    def report(self, metric: float | torch.Tensor, *, sync: bool = True) -> None:
        """Give the plateau rule an evaluation's result. A cut holds from the next update on.

        Under torch.distributed, all ranks must call this. They go by the mean of their metrics, so
        that they cut alike. `sync=False` leaves that exchange out.
        """
        self._prepare_edit("report")
        self._steer(self._helm.reported(metric, self._clock.updates, sync))

    def rescale(self, factor: float) -> None:
        """Multiply every group's rate by `factor` from the next update on."""
        self._prepare_edit("rescale")
        self._steer(self._helm.at(self._clock.updates).rescaled(factor))

    def cooldown(self, steps: Length, shape: ShapeLike = "linear", end: Rate = 0) -> None:
        """End the run: each group's schedule goes from its present value to `end` in `steps`.

        As with any value of a schedule, a group's scale and the cuts so far multiply `end`.
        """
        self._prepare_edit("cooldown")
        unedited = self._request.unedited(self._assignment.bases, self._groups())
        totals = [one.total for one in rate_schedules(unedited)]
        total = None if None in totals else max(filter(None, totals), default=None)
        new = Cooldown.of(self._clock.updates, steps, shape, end, total)
        kept = (one for one in self._request.cooldowns if one.at < new.at)
        request = replace(self._request, cooldowns=(*kept, new))
        assignment = self._edited(self._assignment, request)
        self._request = request
        self._use(assignment)

    def detach(self) -> None:
        """Leave the optimizer alone from now on, with the values it has."""
        for link in self._links:
            link.detach()
        self._usual_until = 0

    def next_rate(self, group: int = 0) -> float:
        """The rate that the next update will apply, even if `step()` is still to be called."""
        self._advice.rate_asked_for(self._clock)
        return self._rate(group, self._clock.updates, self._helm.multiplier)

    def last_rate(self, group: int = 0) -> float | None:
        """The rate that the last update applied. None before the first."""
        self._advice.rate_asked_for(self._clock)
        k = self._clock.updates
        return self._rate(group, k - 1, self._helm.at(k).last) if k else None

    def state_dict(self) -> dict[str, Any]:
        """The position and the schedule as plain data, which either framework can load."""
        self._follow_groups()
        position, flags = self._clock.updates, self._clock.flags()
        # The optimizer's own count may show that the calls stood for updates.
        if self._clock.mode == "calls":
            counts = (optimizers.counted_updates(link.inner) for link in self._links)
            flags = replace(flags, observed=True) if position in counts else flags
        steering = self._helm.at(position)
        return self._assignment.states.state_at(position, flags, steering, self._edits())

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, allow_change: bool | None = None
    ) -> None:
        """Go to the saved position and write its rate. A load that fails changes nothing.

        A stock scheduler's state loads once `position` or `seek` has said where the run is, if
        its rates are the schedule's there.
        """
        self._refuse_capture("load_state_dict")
        if is_stock_state(state_dict) and self._clock.start == "placed":
            self._take_over(state_dict, stock.rates_in(state_dict), allow_change)
            return
        saved, allowed = read_state(state_dict), self._allows(allow_change)
        self._follow_groups()
        seen, restored = self._seen(), self._was_restored
        request = replace(self._request, cooldowns=())
        new = guesses.resumed(self._assignment, request, seen, saved, restored, allowed)
        if saved.edits.were_made_to(request.unedited(new.bases, self._groups())):
            request = replace(request, cooldowns=saved.edits.cooldowns)
        if request.cooldowns or self._request.cooldowns:
            new = self._edited(new, request)
        notice = check_change(saved.plan, new.plan, saved.reached, allowed)
        self._clock.load(saved.position, saved.clock)
        self._helm.set(saved.steering, self._clock.updates)
        self._request = request
        self._use(new)
        self._advice.loaded(saved, notice)
        self._advice.of_the_groups(new, request, seen)
        if restored and allowed and guesses.may_be_rebuilt(new, request, seen, saved):
            self._advice.base_rates_came_from_a_checkpoint(new)

    def _take_over(
        self, state: Mapping[str, Any], rates: Sequence[Any] | None, allow_change: bool | None
    ) -> None:
        self._follow_groups()
        if self._assignment.doubt:
            raise ScheduleError(self._assignment.doubt)
        if not self._allows(allow_change):
            stock.check_take_over(rates, self._assignment, self.position)
            self._advice.took_over(state, self._assignment)
        self._write()

    def get_last_lr(self) -> list[float | torch.Tensor]:
        """As in torch, each group's rate as last set: the one that the next update applies."""
        self._follow_groups()
        return [optimizers.copied(group["lr"]) for group in self._groups()]

    def get_lr(self) -> list[float | torch.Tensor]:
        rates: list[float | torch.Tensor] = []
        last, unscaled = None, 0.0
        for schedule, scale in self._rate_schedules():
            if schedule is not last:
                last, unscaled = schedule, schedule(self._clock.position)
            rates.append(scale * unscaled)
        return rates

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        """Each group's peak rate."""
        return _ReadOnly(scale * schedule.peak for schedule, scale in self._rate_schedules())

    base_lrs = base_lrs.setter(_refuse_write)  # type: ignore[attr-defined]

    @property
    def lr_lambdas(self) -> list[Callable[[int], float]]:  # type: ignore[override]
        """Each group's rate as a factor on its `base_lrs`."""
        return _ReadOnly(functools.partial(_share, s) for s, _ in self._rate_schedules())

    @property
    def last_epoch(self) -> int:
        return self.position

    @last_epoch.setter
    def last_epoch(self, k: int) -> None:
        if k < 0:  # SequentialLR rewinds its members like this.
            raise ScheduleError(
                f"last_epoch={k} is no position; to run schedules in turn, join them with "
                "lrsched.sequence instead of SequentialLR"
            )
        self.seek(k)

    _last_lr = property(get_last_lr)

    def __repr__(self) -> str:
        return f"TorchScheduler({self.schedule}, position={self.position})"

    # Pickles and copies

    def __getstate__(self) -> dict[str, Any]:
        """Plain data beside the optimizer, so that no later release has to keep these classes."""
        # The optimizer may be in the pickle already, with the rate that a group was added with.
        settled = all(map(Binding.is_current, self._bindings))
        self._follow_groups()
        current, steering = self._assignment, self._helm.at(self._clock.updates)
        # The schedules as they were asked for, from which the edited ones are made again.
        plan = replace(current.plan, tracks=self._request.unedited(current.bases, self._groups()))
        state = State(self.position, plan, ClockFlags(), current.bases, steering, self._edits())
        return {
            "version": 1,
            "optimizer": self._given,
            "state": state.to_data(),
            "plateau": self._helm.rule_as_data(),
            "groups": [dict(current.built), current.doubt, current.unsure],
            "request": [self._request.maker is not None, self._request.scales],
            "lr_scale": bool(self._request.maker and self._request.maker.reads_lr_scale),
            "options": [self._watches, self._allow_change, self._was_restored],
            "clock": self._clock.to_data(),
            "attached": self._links[0].attached,
            "settled": settled,
            "advice": self._advice.to_data(),
            "attributes": dict(vars(self)),
        }

    def __setstate__(self, data: dict[str, Any]) -> None:
        """A copied optimizer has lost its hooks, so they are set again."""
        data = old_pickles.upgraded(data)
        vars(self).update(data["attributes"])
        saved, (is_function, scales) = read_state(data["state"]), data["request"]
        current = Assignment(saved.plan, saved.bases or (), *data["groups"])
        self._request = Request(saved.plan.tracks, None, scales, saved.edits.cooldowns)
        self._watches, self._allow_change, self._was_restored = data["options"]
        self._clock, self._advice = Clock(0), Advice(*data["advice"])
        self._clock.set_data(data["clock"])
        self._helm = Helm(data.get("plateau"))
        self._helm.set(saved.steering, self._clock.updates)
        self._link_to(data["optimizer"])
        if is_function:
            maker = Maker.of(current, self._groups(), data.get("lr_scale", False))
            self._request = replace(self._request, maker=maker)
        current = replace(self._edited(current, self._request), multiplier=self._helm.multiplier)
        # After copy.copy the optimizer is the original's, and stays so.
        if data["attached"] and not any(map(Link.on, self._optimizers)):
            self._attach()
        for link in self._links if data["settled"] else ():
            link.note_restored_rates(current)
        self._use(current)
        self._advice.loaded(saved, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchScheduler":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._request = self._request  # Unlike a pickle, a copy can keep the user's function.
        return twin

    # Taking hold of the optimizers

    def _link_to(self, optimizer: Any) -> None:
        self._optimizers = optimizers.opened(optimizer)  # The links hold them only weakly.
        self._given = list(optimizer) if is_list(optimizer) else optimizer
        first, *others = self._optimizers
        contained = first is not optimizer and not is_list(optimizer)
        mirrors = optimizers.own_groups(optimizer, self._optimizers) if contained else []
        self._bindings = [Binding(first, 0, mirrors)]
        for one in others:
            self._bindings.append(Binding(one, self._bindings[-1].numbers.stop))
        self._links = [Link(one, self, self._clock, self._advice) for one in self._bindings]

    def _begin(self) -> None:
        """Make the first assignment. If that is refused, the optimizers are left as they were."""
        request, advice = self._request, self._advice
        heirs = self._heritage()
        seen = [one for heir in heirs for one in heir.seen]
        decayed = any(heir.restored and not heir.past for heir in heirs)
        first = guesses.assign(request, seen, decayed, guesses.known_scales(heirs))
        self._was_restored = any(heir.restored and not heir.as_built for heir in heirs)
        if any(heir.restored for heir in heirs):
            self._clock.optimizer_restored()
        self._attach()
        self._use(first)
        for heir in heirs:
            advice.of_added_groups(heir.readings)
            if heir.past and self.position:
                advice.of_an_earlier_scheduler(heir.past)
        advice.of_the_groups(first, request, seen)
        if decayed:
            if request.maker and not first.doubt and guesses.was_rebuilt(first, seen):
                advice.base_rates_came_from_a_checkpoint(first)
        elif not any(heir.past for heir in heirs):
            advice.of_a_new_optimizer(first, request, seen, self.position)

    def _heritage(self) -> list[Heritage]:
        return [link.heritage() for link in self._links]

    def _move_to(self, optimizer: Any) -> None:
        """As under LambdaLR, the new groups take the places of the old ones in order."""
        if self._given is not None:
            self._follow_groups()
        current, attached = self._assignment, self._links[0].attached or self._given is None
        groups = optimizers.groups_of(optimizers.opened(optimizer))
        if len(groups) != len(current.bases):
            raise ScheduleError(
                f"the new optimizer has {len(groups)} groups, and the scheduler has "
                f"{len(current.bases)}; call to_torch(schedule, optimizer, position=k) for it"
            )
        check_tracks(current.plan.tracks, groups)
        as_built = replace(current, bases=guesses.bases_shown(groups))
        self.detach()
        self._link_to(optimizer)
        if attached:
            self._attach()
        self._use(current)
        if as_built.bases != current.bases:
            self._advice.of_a_new_optimizer(as_built, self._request, self._seen(), self.position)

    def _attach(self) -> None:
        sees_updates = [link.attach(self._watches) for link in self._links]
        if not any(sees_updates):
            self._clock.count_calls()

    def _use(self, assignment: Assignment) -> None:
        multiplier, cooled = self._helm.multiplier, bool(self._request.cooldowns)
        if (assignment.multiplier, assignment.cooled) != (multiplier, cooled):
            assignment = replace(assignment, multiplier=multiplier, cooled=cooled)
        self._assignment, first = assignment, 0
        taken = {tensor for binding in self._bindings for tensor in binding.tensor_ids}
        for link in self._links:
            link.bind(assignment, first, taken)
            first = link.binding.numbers.stop
        self._find_usual_steps()

    def _find_usual_steps(self) -> None:
        """Below this position, `step` looks into nothing unless the groups or the clock ask."""
        spent = self._assignment.spent_from
        careful = self._assignment.doubt or any(
            link.on_cuda or not link.attached or self._advice.watches_a_cap(link.inner)
            for link in self._links
        )
        self._usual_until = 0 if careful else (LAST_POSITION if spent is None else spent)

    # Steering

    def _prepare_edit(self, method: str) -> None:
        self._refuse_capture(method)
        if not self._links[0].attached:
            self._advice.detached(method)
        self._follow_groups()

    def _steer(self, steering: Steering) -> None:
        if steering.multiplier != 1 and "lr" not in self._assignment.plan.tracks:
            raise ScheduleError("the rate has no schedule that could be rescaled; give it one")
        self._helm.set(steering, self._clock.updates)
        if steering.multiplier != self._assignment.multiplier:
            self._use(self._assignment)

    def _edited(self, assignment: Assignment, request: Request) -> Assignment:
        tracks = request.tracks_for(assignment.bases, self._groups())
        return replace(assignment, plan=replace(assignment.plan, tracks=tracks))

    def _edits(self) -> Edits:
        if not (cooldowns := self._request.cooldowns):
            return Edits()
        return Edits.of(cooldowns, self._request.unedited(self._assignment.bases, self._groups()))

    # Following the groups

    def _groups(self) -> list[optimizers.Group]:
        return optimizers.groups_of(self._optimizers)

    def _seen(self) -> list[Seen]:
        return [one for link in self._links for one in link.binding.seen(link.optimizer)]

    def _read_groups(self) -> tuple[list[Seen], list[Reading]]:
        seen = self._seen()
        last = self._helm.at(self._clock.updates).last
        return seen, guesses.read(self._assignment, seen, self._clock, last)

    def _follow_groups(self) -> None:
        """Catch up with groups that were added, removed or replaced."""
        if not all(map(Binding.is_current, self._bindings)):
            seen, readings = self._read_groups()
            new = guesses.refit(self._assignment, self._request, seen, readings)
            self._refitted(new, seen, readings)

    def _refitted(self, new: Assignment, seen: list[Seen], readings: list[Reading]) -> None:
        self._use(new)
        self._advice.of_added_groups(readings)
        self._advice.of_the_groups(new, self._request, seen)

    # Calls and updates that are out of the ordinary

    def _prepare_step(self, epoch: object) -> bool:
        """Returns whether the call counts."""
        self._refuse_capture("step")
        if epoch is not None:
            raise ScheduleError(
                f"step({shown(epoch)}) takes no epoch or metric; call step(). To jump, use "
                "seek(k), and to cut the rate on a plateau, report(metric)"
            )
        clock, advice = self._clock, self._advice
        if not self._links[0].attached:
            advice.detached("step")
            return False
        self._follow_groups()
        if clock.mode == "calls" and (clock.start != "running" or self._assignment.doubt):
            self._update_begins(0)  # No hook will tell of it.
        if clock.mode == "calls" or clock.debt == "due":
            for link in self._links:
                link.look_at_the_update()
            spent = self._assignment.spent_from
            if spent is not None and clock.position >= spent:
                advice.past_the_end(spent, self._assignment.cooled)
        return True

    def _update_begins(self, weights: int) -> None:
        if self._assignment.doubt:
            raise ScheduleError(self._assignment.doubt)
        found = self._clock.update_begins(weights)
        if found.blind_calls:
            self._write()
        self._find_usual_steps()
        rates = self._take_restored_rates()
        self._advice.update_begins(found, self.position, rates, self._optimizers)

    def _take_restored_rates(self) -> list[Any]:
        """They are checked at the next update, unless the user has changed course since."""
        return [rate for link in self._links for rate in link.take_restored_rates()]

    def _write(self) -> None:
        for link in self._links:
            if link.attached:
                link.binding.writer.write(self.position)

    def _refuse_capture(self, method: str) -> None:
        for link in self._links:
            link.refuse_capture(method)

    def _allows(self, allow_change: bool | None) -> bool:
        return self._allow_change if allow_change is None else allow_change

    def _rate_schedules(self) -> list[tuple[Schedule, float]]:
        self._follow_groups()
        each = zip(self._assignment.rate_schedules, self._groups(), strict=True)
        multiplier = self._helm.multiplier
        return [
            (constant(optimizers.plain(group["lr"])), 1.0)
            if schedule is None
            else (schedule, scale * multiplier)
            for (schedule, scale), group in each
        ]

    def _rate(self, group: int, k: int, multiplier: float) -> float:
        self._follow_groups()
        schedule, scale = self._assignment.rate_schedules[group]
        if schedule is None:
            return optimizers.plain(self.get_last_lr()[group])
        return scale * multiplier * schedule(k)


def _share(schedule: Schedule, k: int) -> float:
    return schedule(k) / schedule.peak if schedule.peak else 0.0
