"""`to_torch`, and the `LambdaLR` that it returns.

A stock scheduler counts its own calls, so a stray call or a resume in the wrong order shifts the
rest of the run. This one keeps a position, checks it against the optimizer's real updates, and
always writes the schedule's value at that position. It joins four parts that each own their state:
a `Clock` that counts, an `Assignment` that says what each group gets, a `Helm` that holds the
multiplier, and a `Link` that watches each optimizer. `Advice` turns what they find into warnings.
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
    """Make a torch scheduler under which update `k` applies `schedule(k)`.

    The first rate is written at once. Keep the scheduler, and call its `step()` after each
    `optimizer.step()`. A newer scheduler on the same optimizer replaces this one.

    Args:
        schedule: What the parameter groups follow. A schedule gives rates, not factors on the
            optimizer's `lr`, so build the optimizer with `lr=schedule.peak`. It is one of these:

            - One schedule for all groups.
            - A list with a schedule for each group, or None to leave a group alone.
            - A function from a group's base rate, which is the `lr` that it was built with, to
              its schedule.
            - A mapping from hyperparameters to the above, such as
              `{"lr": s, "weight_decay": w, "beta1": m}`. It can drive any number in the groups,
              and also `beta1` and `beta2`. Only `"lr"` may be a function. Under one schedule of
              `weight_decay`, a group that was built with 0 keeps 0. If the groups differ in a
              hyperparameter in any other way, give it a list.
        optimizer: One optimizer, a list of them, or a container such as torchtitan's or
            Megatron's. The groups of several optimizers are numbered in order, as one list.
        position: The number of updates already applied. It is not needed if you go on to load
            the scheduler's saved state. Without one, the first update warns if a restored
            optimizer's rate is not the schedule's there.
        scale: A factor on the rate for each group. It applies to no other hyperparameter. Without
            it, groups that share one schedule keep the ratios of their base rates. If those
            differ, one of them must be the schedule's peak. timm's `lr_scale` and Megatron's
            `lr_mult` are not applied unless you pass them here.
        clock: With `"updates"`, `step()` advances at most once per real update, so a call after a
            micro-batch or a skipped update does not count. With `"calls"`, every call advances,
            as stepping once per epoch needs. The schedule's lengths, `position` and `seek` then
            count those calls, and not updates.
        allow_change: Whether `load_state_dict` and `set_schedule` accept a schedule that differs
            from the run's at updates that have been applied. By default that is an error. It
            also lets the rate jump unannounced, so do not leave it in a script that resumes.
        plateau: The rule by which `scheduler.report(metric)` cuts the rate. It is a `Plateau`, or
            a mapping of its arguments.

    Returns:
        A `TorchScheduler`, which is a `LambdaLR`.

    Example:
        >>> import lrsched, torch
        >>> schedule = lrsched.warmup_linear(peak=1, total=10, warmup=4)
        >>> optimizer = torch.optim.SGD([torch.ones(1)], lr=schedule.peak)
        >>> scheduler = to_torch(schedule, optimizer)
        >>> for _ in range(3):
        ...     optimizer.step()
        ...     scheduler.step()
        >>> scheduler.position, scheduler.last_rate(), scheduler.next_rate()
        (3, 0.5, 0.75)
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
    """A list that refuses assignment, which would otherwise have no effect on the rates."""

    __setitem__ = _refuse_write


class TorchScheduler(LambdaLR):
    """A `LambdaLR` that writes a schedule's values into an optimizer's parameter groups.

    `to_torch` and `get_scheduler` return one, and `to_torch` describes the arguments in full. The
    rate of a group at update `k` is `schedule(k)`, times the group's scale, times a multiplier
    that starts at 1 and that `report` and `rescale` change. A value that you write into a
    scheduled group yourself is overwritten by the next `step()`, with a warning.

    Args:
        schedule: A schedule, a list of them, a function of the base rate, or a mapping.
        optimizer: One optimizer, a list of them, or a container.
        position: The number of updates already applied.
        scale: A factor on the rate for each group.
        clock: Whether the position counts real `"updates"`, or all `"calls"` of `step()`.
        allow_change: Whether to accept a schedule that disagrees with the run so far.
        plateau: The rule by which `report` cuts the rate.
    """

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
    _given: Any  # The optimizer, list or container, as the user gave it.
    _optimizers: list[Any]  # The same as a flat list, with every container opened.
    _links: list[Link]
    _bindings: list[Binding]  # Each link's binding, kept here to save `step` a look-up.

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
        """The optimizer, or the first of a list.

        Setting it moves the schedule to another optimizer, whose groups take the places of the old
        ones in order and must be as many. If the scheduler has a list, one optimizer replaces its
        first member. Setting it to None detaches the scheduler and lets go of the optimizer.
        """
        first: Optimizer = self._given[0] if isinstance(self._given, list) else self._given
        return first

    @optimizer.setter
    def optimizer(self, new: Optimizers) -> None:
        if not hasattr(self, "_assignment"):  # A subclass has set it ahead of __init__.
            self._given = new
        elif new is None:  # Users set it to None to free the optimizer's memory.
            self.detach()
            self._given, self._optimizers = None, []
        elif new is not self.optimizer:
            several = isinstance(self._given, list) and not is_list(new)
            self._move_to([new, *self._given[1:]] if several else new)

    @property
    def position(self) -> int:
        """The `k` whose rate the optimizer holds.

        After `step()`, this is the number of updates applied. Use `seek` to change it.
        """
        return self._clock.position

    @property
    def schedule(self) -> Schedules:
        """The schedule in use, or a list or mapping of them.

        It includes a cool-down that `cooldown` has begun, and leaves out the groups' scales and the
        multiplier. A function, or a recipe without a peak, shows as a list with each group's
        schedule. Use `set_schedule` to change it.
        """
        return self._assignment.plan.as_given()

    def step(self, epoch: None = None) -> None:  # type: ignore[override]
        """Move on to the next update's rate. Call it after each `optimizer.step()`.

        Under `clock="updates"`, a call that follows no update does not advance the schedule, and
        gets a warning. Calls before the first update do advance it, so that a plotting loop works,
        and the first update takes them back. They stand if only the optimizer was restored. With a
        CUDA graph, call this after each replay, and never inside the capture.

        Args:
            epoch: It must be None. To jump, use `seek`, and to pass a metric, use `report`.
        """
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
        """Set the position, so that the next update applies `schedule(k)`.

        The rate is written at once. The multiplier and the optimizer's own state, such as Adam's
        count, stay as they are. Under `clock="updates"`, if you seek between an update and its
        `step()`, that call leaves the position at `k`.

        Args:
            k: The number of updates already applied. It may be before the present position.
        """
        self._refuse_capture("seek")
        k = scalars.whole("position", k)
        self._follow_groups()
        self._clock.seek(k)
        self._helm.set(self._helm.at(k), None)
        if self._advice.has_a_state:
            self._take_restored_rates()
        self._write()

    def set_schedule(self, schedule: ForTorch, *, allow_change: bool | None = None) -> None:
        """Go on from the present position with another schedule.

        The multiplier and any `scale` stay, and a cool-down that `cooldown` has begun is replaced.
        A restart of the run must be given the new schedule.

        Args:
            schedule: Anything that `to_torch` takes. It is read at the run's position and not from
                0, and must agree with the old one on the updates already applied.
                `lrsched.extend`, `lrsched.cooldown` and `lrsched.switch` make such schedules. If
                one schedule replaces a list or a function, the groups keep their ratios.
            allow_change: Whether to accept a schedule that differs at an update that has been
                applied. None means as given to `to_torch`.
        """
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
        """Give an evaluation's result to the plateau rule, which may cut the rate.

        A cut holds from the next update on. The scheduler must have been made with `plateau=`. Go
        on calling `step()` after each update; under `clock="calls"`, report after that call.

        Args:
            metric: One number, or a tensor that holds one. NaN counts as no improvement.
            sync: Whether the ranks of `torch.distributed` go by the mean of their metrics, so that
                they cut alike. All ranks must then call this. Pass False if each process has a run
                of its own.
        """
        self._prepare_edit("report")
        self._steer(self._helm.reported(metric, self._clock.updates, sync))

    def rescale(self, factor: float) -> None:
        """Multiply the rate of every scheduled group from the next update on.

        The factor joins the multiplier, which is saved in the state. Call this on every process,
        and under `clock="calls"`, after `step()`.

        Args:
            factor: A number above 0. It comes on top of earlier factors and cuts, so two calls
                with 0.5 leave a quarter of the rate.
        """
        self._prepare_edit("rescale")
        self._steer(self._helm.at(self._clock.updates).rescaled(factor))

    def cooldown(self, steps: Length, shape: ShapeLike = "linear", end: Rate = 0) -> None:
        """Take each scheduled group's rate from its present value to `end`, and hold it there.

        This does not stop your loop. Call it on every process. The cool-down is saved in the state,
        so a restart with the original schedule goes on with it.

        Args:
            steps: The length of the cool-down in updates, or a share of the original schedule's
                total such as `"10%"`. Epochs, samples and tokens are not known here.
            shape: The shape of the ramp, as for `lrsched.ramp`.
            end: The final value, or a share of the schedule's peak such as `"10%"`. As with any
                value of a schedule, the group's scale and the multiplier apply to it.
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
        """Remove the hooks, and leave the optimizer alone from then on, with the values it has.

        Call this before another scheduler of torch's takes over. On resume, call it before you load
        the optimizer's state, or the schedule's rate replaces the restored one.
        """
        for link in self._links:
            link.detach()
        self._usual_until = 0

    def next_rate(self, group: int = 0) -> float:
        """The rate that the next update will apply, even if `step()` is still to be called.

        Args:
            group: The number of the parameter group, counted over all optimizers.

        Returns:
            A float, with the group's scale and the multiplier in it.
        """
        self._advice.rate_asked_for(self._clock)
        return self._rate(group, self._clock.updates, self._helm.multiplier)

    def last_rate(self, group: int = 0) -> float | None:
        """The rate that the last update applied, which is the one to log beside its loss.

        Under `clock="updates"` it is the same before and after `step()`. It is not what
        `get_last_lr()` gives after `step()`, which is the next update's rate. Under `clock="calls"`
        it is the rate before the last call, so within an epoch, log `get_last_lr()` instead.

        Args:
            group: The number of the parameter group, counted over all optimizers.

        Returns:
            A float, with the group's scale and the multiplier in it, or None at position 0.
        """
        self._advice.rate_asked_for(self._clock)
        k = self._clock.updates
        return self._rate(group, k - 1, self._helm.at(k).last) if k else None

    def state_dict(self) -> dict[str, Any]:
        """The position, the schedule and any steering, as plain data that either framework loads.

        Save it beside the optimizer's state. A state that is taken between an update and its
        `step()` counts that update, unless the clock counts calls or the loop has been making
        several updates per call. The plateau rule is not saved, but what it has seen is.

        Returns:
            A dict of numbers and text with the keys `version`, `position` and `plan`. It can be
            written as JSON, and `torch.load` reads it with `weights_only=True`.
        """
        self._follow_groups()
        position, flags = self._clock.updates, self._clock.flags()
        # If the optimizer's own count equals the position, each call stood for one update. Optax
        # can then load the state without a warning.
        if self._clock.mode == "calls":
            counts = (optimizers.counted_updates(link.inner) for link in self._links)
            flags = replace(flags, observed=True) if position in counts else flags
        steering = self._helm.at(position)
        return self._assignment.states.state_at(position, flags, steering, self._edits())

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, allow_change: bool | None = None
    ) -> None:
        """Go to the saved position, and write its rate at once.

        You may load the optimizer's state before or after this one. The saved schedule is compared
        with the one in use. If they part only after the saved position, the run goes on with the
        one in use, and a warning says where. A load that fails changes nothing.

        Args:
            state_dict: A state that lrsched saved, in torch or in Optax. The state of one of
                torch's own schedulers also loads, once `position=` or `seek` has given the number
                of updates applied, and if its rates are the schedule's there.
            allow_change: Whether to accept any schedule, without an error or a warning about the
                difference. None means as given to `to_torch`.

        Raises:
            ScheduleError: The two schedules differ at or before the saved position.
                `lrsched.from_state` returns the saved one.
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
        """Go on from a stock scheduler's rates, at a position that has been set already."""
        self._follow_groups()
        if self._assignment.doubt:
            raise ScheduleError(self._assignment.doubt)
        if not (allowed := self._allows(allow_change)):
            stock.check_take_over(rates, self._assignment, self.position)
        self._advice.took_over(state, self._assignment, allowed)
        self._write()

    def get_last_lr(self) -> list[float | torch.Tensor]:
        """The rate that each group holds, as in torch.

        In spite of the name, after `step()` these are the rates of the next update. For the one
        that the last update applied, use `last_rate`. A rate that is a tensor is copied.
        """
        self._follow_groups()
        return [optimizers.copied(group["lr"]) for group in self._groups()]

    def get_lr(self) -> list[float | torch.Tensor]:
        """Each group's rate at `position`, computed from its schedule, scale and multiplier."""
        rates: list[float | torch.Tensor] = []
        last, unscaled = None, 0.0
        for schedule, scale in self._rate_schedules():
            if schedule is not last:
                last, unscaled = schedule, schedule(self._clock.position)
            rates.append(scale * unscaled)
        return rates

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        """Each group's peak rate, with its scale and the multiplier in it.

        The list is read-only. To change the rates, use `set_schedule` or `rescale`.
        """
        return _ReadOnly(scale * schedule.peak for schedule, scale in self._rate_schedules())

    base_lrs = base_lrs.setter(_refuse_write)  # type: ignore[attr-defined]

    @property
    def lr_lambdas(self) -> list[Callable[[int], float]]:  # type: ignore[override]
        """For each group, a function from `k` to its rate as a factor on its entry in `base_lrs`.

        The list is read-only. To change the rates, use `set_schedule`.
        """
        return _ReadOnly(functools.partial(_share, s) for s, _ in self._rate_schedules())

    @property
    def last_epoch(self) -> int:
        """torch's name for `position`. Setting it calls `seek`.

        A negative value is an error, so the scheduler cannot be a member of a `SequentialLR`. Join
        schedules with `lrsched.sequence` instead.
        """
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
        """Pickle the optimizer and plain data only, so that internal classes are free to change."""
        # Following an added group rewrites its rate, but the optimizer may have been pickled before
        # that. `settled` tells `__setstate__` whether the pickled rates can be checked.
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
        """Rebuild the parts from plain data, and set the hooks that a copied optimizer has lost."""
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
        # copy.copy shares the optimizer with the original scheduler, which keeps control of it.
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
        """Make this the assignment in use, and write its values into every optimizer."""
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
        """Set the position below which `step` may take its fast path and skip `_prepare_step`."""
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
        """The checks that the fast path of `step` skips. Returns False if the call is ignored."""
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
            self._update_begins(0)  # This clock has no step hook that would call it.
        if clock.mode == "calls" or clock.debt == "due":
            for link in self._links:
                link.look_at_the_update()
            spent = self._assignment.spent_from
            if spent is not None and clock.position >= spent:
                advice.past_the_end(spent, self._assignment.cooled)
        return True

    def _update_begins(self, weights: int) -> None:
        """Tell the clock of an update that is out of the ordinary, and warn of what it finds."""
        if self._assignment.doubt:
            raise ScheduleError(self._assignment.doubt)
        by_hand = self._clock.start == "placed" and not self._advice.has_a_state
        found = self._clock.update_begins(weights)
        if found.blind_calls:
            self._write()
        self._find_usual_steps()
        rates = self._take_restored_rates()
        jump = self._jump_from(rates) if by_hand and not self._allow_change else None
        self._advice.update_begins(found, self.position, rates, jump, self._optimizers)

    def _jump_from(self, restored_rates: Sequence[Any]) -> str | None:
        """Without a state, only the optimizer's rates can show a wrong position or schedule."""
        k, ours = self.position, self._assignment
        # The optimizer may have been saved before or after the rate for update k was written.
        if k and stock.jump(restored_rates, ours, k - 1):
            return stock.jump(restored_rates, ours, k)
        return None

    def _take_restored_rates(self) -> list[Any]:
        """Return and forget the rates that came with an optimizer's state.

        The next update checks them. `set_schedule` drops them, and so does a `seek` away from a
        loaded state, because the user has then chosen another rate on purpose.
        """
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
