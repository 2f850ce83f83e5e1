"""`to_torch`, and the `LambdaLR` that it returns.

A stock scheduler counts its own calls, so a stray call or a resume in the wrong order shifts the
rest of the run. This one keeps a position, and always writes the schedule's value there. A
`Driver` holds its state.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lrsched.backends.torch import distributed, groups, optimizers, pickles, resume_checks
from lrsched.backends.torch.clock import UpdateCounter
from lrsched.backends.torch.driver import Driver
from lrsched.backends.torch.groups import Assignment, Spec
from lrsched.backends.torch.hooks import untraced
from lrsched.builders.parts import constant
from lrsched.errors import ScheduleError, shown
from lrsched.ir.nodes import is_list
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.plan import PerGroup, Schedules, check_change
from lrsched.run.cooldowns import Cooldown, Edits, rate_schedules
from lrsched.run.state import ClockFlags, is_stock_state, read_state
from lrsched.shapes import ShapeLike
from lrsched.steering import Plateau, agreed, as_metric
from lrsched.units import Length, Rate

_OfBase: TypeAlias = Callable[[float], Schedule]
ForTorch: TypeAlias = PerGroup | _OfBase | Mapping[str, PerGroup | _OfBase]
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer]


def to_torch(
    schedule: ForTorch,
    optimizer: Optimizers,
    *,
    position: int | None = None,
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
            - A list with a schedule for each group, or None to leave a group alone. With several
              optimizers, a list of rates may instead have one for each optimizer.
            - A function from a group's base rate, which is the `lr` that it was built with, to
              its schedule.
            - A mapping from hyperparameters to the above, such as
              `{"lr": s, "weight_decay": w, "beta1": m}`. It can drive any number in the groups,
              and also `beta1` and `beta2`. Only `"lr"` may be a function. Under one schedule of
              `weight_decay`, a group that was built with 0 keeps 0. If the groups differ in a
              hyperparameter in any other way, give it a list.
        optimizer: One optimizer, a list of them, or a container such as torchtitan's or
            Megatron's. The groups of several optimizers are numbered in order, as one list.
        position: The number of updates already applied. An optimizer with a past needs this,
            `seek` or the scheduler's saved state before its next update, and its restored rate
            must be the schedule's there. 0 starts the schedule anew on the kept moments.
        scale: A factor on the rate for each group. It applies to no other hyperparameter. Without
            it, groups that share one schedule keep the ratios of their base rates. If those
            differ, one of them must be the schedule's peak. Groups with timm's `lr_scale` or
            Megatron's `lr_mult` need it.
        clock: With `"updates"`, `step()` counts the real updates since the last call. With
            `"calls"`, each call advances by one, as stepping once per epoch needs. The schedule's
            lengths, `position` and `seek` then count those calls.
        allow_change: Whether to accept a schedule that differs from the run's at updates that have
            been applied, and a restored rate that jumps. Do not leave it in a script that resumes.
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
    that starts at 1 and that `report` and `rescale` change. It is an error to write a scheduled
    value yourself.

    Args:
        schedule: A schedule, a list of them, a function of the base rate, or a mapping.
        optimizer: One optimizer, a list of them, or a container.
        position: The number of updates already applied.
        scale: A factor on the rate for each group.
        clock: Whether the position counts real `"updates"`, or all `"calls"` of `step()`.
        allow_change: Whether to accept a schedule that disagrees with the run so far.
        plateau: The rule by which `report` cuts the rate.
    """

    # A slot keeps it apart from what trainers and subclasses add, which a pickle carries as it is.
    __slots__ = ("_driver",)

    # LRScheduler.__init__ is skipped: it patches optimizer.step, and fails if that was compiled.
    def __init__(
        self,
        schedule: ForTorch,
        optimizer: Optimizers,
        *,
        position: int | None = None,
        scale: Sequence[float] | None = None,
        clock: Literal["updates", "calls"] = "updates",
        allow_change: bool = False,
        plateau: Plateau | Mapping[str, Any] | None = None,
    ) -> None:
        if clock not in ("updates", "calls"):
            raise ScheduleError(f"clock={shown(clock)} is unknown; use 'updates' or 'calls'")
        self._step_count = 1  # Accelerate adds to this.
        optimizers.opened(optimizer)  # Only a pickle may have None.
        k = None if position is None else scalars.whole("position", position)
        self._driver = Driver(optimizer, UpdateCounter(k, clock == "calls"), plateau, allow_change)
        first = self._first_assignment(Spec.of(schedule, scale))
        self._driver.attach()
        self._driver.use(first)

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, or the first of a list.

        Setting it moves the schedule to another optimizer, whose groups take the places of the old
        ones in order and must be as many. If the scheduler has a list, one optimizer replaces its
        first member. Setting it to None detaches the scheduler and lets go of the optimizer.
        """
        given = self._driver.given
        first: Optimizer = given[0] if isinstance(given, list) else given
        return first

    @optimizer.setter
    def optimizer(self, new: Optimizers) -> None:
        if new is None:  # Users set it to None to free the optimizer's memory.
            self.detach()
            self._driver.set_optimizers(None)
        elif new is not self.optimizer:
            given = self._driver.given
            several = isinstance(given, list) and not is_list(new)
            self._driver.move_to([new, *given[1:]] if several else new)

    @property
    def position(self) -> int:
        """The `k` whose rate the optimizer holds.

        After `step()`, this is the number of updates applied. Use `seek` to change it.
        """
        return self._driver.clock.position

    @property
    def schedule(self) -> Schedules:
        """The schedule in use, or a list or mapping of them.

        It includes a cool-down that `cooldown` has begun, and leaves out the groups' scales and the
        multiplier. A function, or a recipe without a peak, shows as a list with each group's
        schedule. Use `set_schedule` to change it.
        """
        return self._driver.assignment.plan.as_given()

    def step(self, epoch: None = None) -> None:  # type: ignore[override]
        """Move on to the next update's rate. Call it after each `optimizer.step()`.

        It counts the updates since the last call, so a surplus call does nothing. Calls before the
        first update do advance, so that a plotting loop works, and that update takes them back.
        They stand only as the position of a restored optimizer. With a CUDA graph, call this after
        each replay, and never inside the capture.

        Args:
            epoch: It must be None. To jump, use `seek`, and to pass a metric, use `report`.
        """
        if torch.compiler.is_dynamo_compiling():
            untraced(self.step, epoch)
            return
        if epoch is not None:
            raise ScheduleError(
                f"step({shown(epoch)}) takes no epoch or metric; call step(). To jump, use "
                "seek(k), and to cut the rate on a plateau, report(metric)"
            )
        self._driver.step()

    def seek(self, k: int, *, allow_change: bool | None = None) -> None:
        """Set the position, so that the next update applies `schedule(k)`.

        The rate is written at once. The multiplier and the optimizer's own state, such as Adam's
        count, stay as they are. Under `clock="updates"`, if you seek between an update and its
        `step()`, that call leaves the position at `k`.

        Args:
            k: The number of updates already applied. It may be before the present position.
            allow_change: Whether a restored optimizer's rate may jump. None means as given to
                `to_torch`.
        """
        self._driver.refuse_capture("seek")
        self._driver.seek(scalars.whole("position", k), self._allows(allow_change))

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
        driver = self._driver
        driver.refuse_capture("set_schedule")
        old, clock, allowed = driver.assignment, driver.clock, self._allows(allow_change)
        spec, live = Spec.of(schedule, old.spec.scales), driver.live()
        new = replace(driver.reassigned(spec, live, allowed), cooldowns=(), inherited=Edits())
        kept = {i: one.origin for i, one in enumerate(live) if one.origin is not None}
        before, after = old.plan.only(kept.values()), new.plan.only(kept)
        check_change(before, after, clock.updates + clock.provisional, allowed, deliberate=True)
        clock.may_jump |= allowed
        driver.use(new)

    def report(self, metric: float | torch.Tensor, *, sync: bool = True) -> None:
        """Give an evaluation's result to the plateau rule, which may cut the rate.

        A cut holds from the next update on. The scheduler must have been made with `plateau=`. Go
        on calling `step()` after each update.

        Args:
            metric: One number, or a tensor that holds one. NaN counts as no improvement.
            sync: Whether the ranks of `torch.distributed` go by the mean of their metrics, so that
                they cut alike. All ranks must then call this. Pass False if each process has a run
                of its own.
        """
        driver = self._for_an_edit("report")
        if driver.rule is None:
            raise ScheduleError(
                "report has no rule to go by; pass plateau=lrsched.Plateau(...) where the "
                "scheduler is made"
            )
        value, k = as_metric(metric), driver.clock.applied
        value = agreed(distributed.gathered("report(metric)", value)) if sync else value
        driver.steer(driver.present_steering().reported(driver.rule, value, k))

    def rescale(self, factor: float, *, sync: bool = True) -> None:
        """Multiply the rate of every scheduled group from the next update on.

        The factor joins the multiplier, which is saved in the state.

        Args:
            factor: A number above 0. It comes on top of earlier factors and cuts, so two calls
                with 0.5 leave a quarter of the rate.
            sync: Whether all ranks of `torch.distributed` must make this same call. Pass False if
                each process has a run of its own.
        """
        driver = self._for_an_edit("rescale")
        steering = driver.present_steering().rescaled(factor)
        if sync:
            distributed.gathered(f"rescale({float(factor)})")
        driver.steer(steering)

    def cooldown(
        self, steps: Length, shape: ShapeLike = "linear", end: Rate = 0, *, sync: bool = True
    ) -> None:
        """Take each scheduled group's rate from its present value to `end`, and hold it there.

        This does not stop your own loop, but under `attach` the trainer stops and saves. The
        cool-down is saved in the state, so a restart with the original schedule goes on with it.

        Args:
            steps: The length of the cool-down in updates, or a share of the original schedule's
                total such as `"10%"`. Epochs, samples and tokens are not known here.
            shape: The shape of the ramp, as for `lrsched.ramp`.
            end: The final value, or a share of the schedule's peak such as `"10%"`. As with any
                value of a schedule, the group's scale and the multiplier apply to it.
            sync: Whether all ranks of `torch.distributed` must make this same call. Pass False if
                each process has a run of its own.
        """
        driver = self._for_an_edit("cooldown")
        current = driver.assignment
        totals = [one.total for one in rate_schedules(current.unedited.tracks)]
        total = None if None in totals else max(filter(None, totals), default=None)
        cooldown = Cooldown.of(driver.clock.applied, steps, shape, end, total)
        cooldown.check_end(current.unedited.tracks)
        kept = (one for one in current.cooldowns if one.at < cooldown.at)
        new = replace(current, cooldowns=(*kept, cooldown))
        if new.plan and sync:  # Making the plan checks it.
            distributed.gathered(f"cooldown{cooldown[1:]} at update {cooldown.at}")
        driver.use(new)

    def detach(self) -> None:
        """Remove the hooks, and leave the optimizer alone from then on. `step()` does nothing.

        Call this before your own code or another scheduler takes over. The optimizer keeps its
        values. If it has been restored since its last update, it gets the restored rates back.
        """
        for hooks, optimizer in zip(self._driver.hooks, self._driver.optimizers, strict=True):
            if hooks.is_attached:
                optimizers.set_rates(optimizer, hooks.restored_rates)
        self._driver.release("detached")

    def next_rate(self, group: int = 0) -> float:
        """The rate that the next update will apply, even if `step()` is still to be called.

        Under `clock="calls"`, it is the rate of an update that comes before the next call.

        Args:
            group: The number of the parameter group, counted over all optimizers.

        Returns:
            A float, with the group's scale and the multiplier in it.
        """
        return self._rate(group, self._driver.clock.updates, self._driver.steering.multiplier)

    def last_rate(self, group: int = 0) -> float | None:
        """The rate that the last update applied, which is the one to log beside its loss.

        It is not what `get_last_lr()` gives after `step()`, which is the next update's rate. It is
        the same before and after that call, unless the update has bypassed `optimizer.step()`. It
        is read from the schedule, so `seek` and a change to the past also change it.

        Args:
            group: The number of the parameter group, counted over all optimizers.

        Returns:
            A float, with the group's scale and the multiplier in it, or None before any update.
        """
        k = self._driver.clock.applied
        return self._rate(group, k - 1, self._driver.present_steering().last) if k else None

    def state_dict(self) -> dict[str, Any]:
        """The position, the schedule and any steering, as plain data that either framework loads.

        Save it beside the optimizer's state. Under `clock="updates"`, it counts an update whose
        `step()` is still to come. The plateau rule is not saved, but what it has seen is.

        Returns:
            A dict of numbers and text with the keys `version`, `position` and `plan`. It can be
            written as JSON, and `torch.load` reads it with `weights_only=True`.
        """
        driver = self._driver
        try:  # A distributed checkpoint asks for a state to load into, so this must not fail.
            driver.follow_groups()
            refusal = driver.refusal()
        except ScheduleError as error:
            refusal = str(error)
        clock = driver.clock
        k, counts_updates = clock.updates, clock.has_seen_updates
        if clock.counts_calls:  # They stood for updates if the optimizer's own count agrees.
            counts_updates = k in driver.optimizers_counts()
        flags, current = ClockFlags(counts_updates, clock.provisional), driver.assignment
        return current.states.state_at(k, flags, driver.present_steering(), current.edits, refusal)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, allow_change: bool | None = None
    ) -> None:
        """Go to the saved position, and write its rate at once.

        You may load the optimizer's state before or after this one. The saved schedule is compared
        with the one in use. If they part only after the saved position, the run goes on with the
        one in use. A load that fails changes nothing.

        Args:
            state_dict: A state that lrsched saved, in torch or in Optax. The state of one of
                torch's own schedulers also loads, once `position=` or `seek` has given the number
                of updates applied, and if its rates are the schedule's there.
            allow_change: Whether to accept any schedule and any restored rate. None means as given
                to `to_torch`.

        Raises:
            ScheduleError: The two schedules differ at or before the saved position.
                `lrsched.from_state` returns the saved one.
        """
        driver = self._driver
        driver.refuse_capture("load_state_dict")
        allowed, current, live = self._allows(allow_change), driver.assignment, driver.live()
        if is_stock_state(state_dict) and driver.clock.is_placed:
            driver.follow_groups()
            if current.problem:
                raise ScheduleError(current.problem)
            if not allowed:
                k, multiplier = self.position, driver.steering.multiplier
                resume_checks.check_take_over(state_dict, driver.assignment, k, multiplier)
            self.seek(self.position, allow_change=allowed)
            return
        saved = read_state(state_dict).usable(allowed)
        if live:
            k, multiplier = driver.clock.updates, driver.steering.multiplier
            current = groups.reassign(current, current.spec, live, k, multiplier, allowed)
        new = groups.assign_from_state(current, live, saved, allowed)
        if new.problem:
            raise ScheduleError(new.problem)
        edited = saved.edits.were_made_to(new.unedited.tracks)
        new = replace(new, cooldowns=saved.edits.cooldowns if edited else ())
        if saved.edits.cooldowns and not edited and new.unedited.tracks == saved.plan.tracks:
            new = replace(new, inherited=saved.edits)  # It came from `from_state`.
        saved.check_resumes_as(new.plan, allowed)
        driver.clock.load(saved.position, saved.clock)
        driver.set_steering(saved.steering)
        driver.saved, driver.clock.may_jump = saved, allowed
        driver.use(new)

    def get_last_lr(self) -> list[float | torch.Tensor]:
        """The rate that each group holds, as in torch.

        In spite of the name, after `step()` these are the rates of the next update. For the one
        that the last update applied, use `last_rate`. A rate that is a tensor is copied.
        """
        self._driver.follow_groups()
        return [rate for one in self._driver.optimizers for rate in optimizers.rates_of(one)]

    def get_lr(self) -> list[float | torch.Tensor]:
        """Each group's rate at `position`, computed from its schedule, scale and multiplier."""
        each, k = self._rate_schedules(), self.position
        distinct = {id(schedule): schedule for schedule, _ in each}  # Groups often share one.
        values = {key: schedule(k) for key, schedule in distinct.items()}
        return [scale * values[id(schedule)] for schedule, scale in each]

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
        return pickles.as_data(self._driver) | {"attributes": dict(vars(self))}

    def __setstate__(self, data: dict[str, Any]) -> None:
        data = pickles.upgraded(data)
        vars(self).update(data["attributes"])
        self._driver = pickles.driver_from(data)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchScheduler":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        # Unlike a pickle, a copy can keep the user's function.
        spec = self._driver.assignment.spec
        twin._driver.assignment = replace(twin._driver.assignment, spec=spec)
        return twin

    def _first_assignment(self, spec: Spec) -> Assignment:
        return self._driver.first_assignment(spec)

    def _allows(self, allow_change: bool | None) -> bool:
        return self._driver.allow_change if allow_change is None else allow_change

    def _for_an_edit(self, method: str) -> Driver:
        self._driver.refuse_capture(method)
        self._driver.require_attached(method)
        self._driver.follow_groups()
        return self._driver

    def _rate_schedules(self) -> list[tuple[Schedule, float]]:
        """Each group's schedule and its factor. One that is left alone has a constant."""
        driver = self._driver
        driver.follow_groups()
        multiplier = driver.steering.multiplier
        return [
            (schedule, scale * multiplier)
            if schedule is not None
            else (constant(optimizers.plain(driver.param_groups()[i]["lr"])), 1.0)
            for i, (schedule, scale) in enumerate(driver.assignment.rate_schedules)
        ]

    def _rate(self, group: int, k: int, multiplier: float) -> float:
        self._driver.follow_groups()
        rate = self._driver.assignment.plan.rate(group, k, multiplier)
        return optimizers.plain(self._driver.param_groups()[group]["lr"]) if rate is None else rate


def _share(schedule: Schedule, k: int) -> float:
    return schedule(k) / schedule.peak if schedule.peak else 0.0
