"""The schedulers of a torch run: their schedules, where they stand, and moving them elsewhere.

lrsched's own scheduler holds its schedules and can load any position. A stock one holds neither:
its schedule is inferred, and it can only be stepped forward. A loop that sets the rate by hand has
only the schedule that the user states. `_Ours`, `_Stock` and `_ByHand` give them the same methods.
A schedule that is inferred or stated could be wrong, so each hand-over checks it against the values
that the groups really hold.

A move has two stages. `move` checks it and returns a function that makes it, so that one
scheduler's refusal leaves all the others unchanged.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from lrsched import units
from lrsched.backends.torch.optimizers import Group, counted_updates, differs, groups_of, set_rates
from lrsched.backends.torch.writer import settings
from lrsched.builders.edits import per_epoch
from lrsched.builders.parts import constant
from lrsched.dialects.live import live_torch, torch_replay
from lrsched.errors import ScheduleError
from lrsched.ir.nodes import is_list
from lrsched.ir.schedule import Schedule
from lrsched.plan import Plan
from lrsched.port.description import UNCOUNTED
from lrsched.run.state import read_state
from lrsched.steering import Plateau, Steering

_Tracks: TypeAlias = dict[str, Schedule]
# A stock scheduler's value may be this share of the peak off its formula, as in a float32 tensor.
_DRIFT = 1e-4


class _Ours:
    """A scheduler from `lrsched.to_torch`."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def groups(self) -> list[tuple[Group, _Tracks]]:
        if self._scheduler._driver.status != "attached":
            raise ScheduleError(
                "the scheduler is detached, or a newer one has taken its optimizer; pass the one "
                "that sets the rates"
            )
        tracks = live_torch.tracks(self._scheduler)
        return list(zip(groups_of(self._scheduler._driver.optimizers), tracks, strict=True))

    def where(self) -> tuple[int, Steering]:
        saved = read_state(self._scheduler.state_dict())
        return saved.position, saved.steering

    def has_moved(self) -> bool:
        return bool(self._scheduler._driver.clock.updates)

    def is_steered(self) -> bool:
        return bool(self._scheduler._driver.rule) or self.where()[1] != Steering()

    def check_pace(self, updates: int | None) -> None:
        driver, position = self._scheduler._driver, self.where()[0]
        is_confirmed = position and position in (updates, *driver.optimizers_counts())
        if driver.clock.may_count_epochs and not is_confirmed:
            raise ScheduleError(
                'under clock="calls", nothing shows how many updates a step of the scheduler '
                "stands for; step it after each update, with per_epoch(schedule, n) if need be"
            )

    def move(self, position: int, steering: Steering | None) -> Callable[[], None]:
        self.check_pace(None)
        saved = read_state(self._scheduler.state_dict())
        if steering is None:  # JAX had no place for what the plateau rule has seen.
            goes_on = saved.steering.multiplier == 1 and position >= saved.position
            steering = saved.steering if goes_on else Steering()
        clock = replace(saved.clock, early=0)
        state = replace(saved, position=position, steering=steering, clock=clock).to_data()
        # The optimizer is overwritten too, so what it was restored with no longer counts.
        return lambda: self._scheduler.load_state_dict(state, allow_change=True)


class _Stock:
    """A stock torch scheduler, which may be inside Accelerate's wrapper.

    The loop steps it once in every `_updates` updates. The wrapper turns each such step into
    `_calls` calls of the scheduler itself.
    """

    def __init__(self, scheduler: Any, total: int | None, updates_per_step: int | None) -> None:
        self._scheduler, self._calls = live_torch.unwrapped(scheduler)
        self._updates, self._pace_is_known = updates_per_step or 1, bool(updates_per_step)
        # Read once, as a scheduler without a formula may not be readable after it has stepped.
        self._tracks = live_torch.tracks(scheduler, total)
        cycles = [m for m in torch_replay.members(self._scheduler) if hasattr(m, "cycle_momentum")]
        # No update applies the value that torch leaves after the last step, so it may differ.
        lengths = [one.total_steps // self._calls for one in cycles if hasattr(one, "total_steps")]
        self._ends = {total, *lengths}
        if total and self._steps < total:
            self._rehearse(self._steps + 1)

    @property
    def _steps(self) -> int:
        return torch_replay.position(self._scheduler) // self._calls

    def groups(self) -> list[tuple[Group, _Tracks]]:
        paced = (
            {key: per_epoch(one, self._updates) if self._updates > 1 else one for key, one in each}
            for each in map(dict.items, self._tracks)
        )
        return list(zip(self._scheduler.optimizer.param_groups, paced, strict=False))

    def where(self) -> tuple[int, Steering]:
        self._check(self._scheduler.optimizer.param_groups, self._steps)
        return self._steps * self._updates, Steering()

    def has_moved(self) -> bool:
        return self._steps > 0

    def check_stepped(self, updates: int | None) -> None:
        position = self._steps * self._updates
        if updates is not None and 0 < updates - position <= self._updates:
            raise ScheduleError(
                f"the optimizer has made {updates} updates, and the scheduler is at {position}; "
                "hand over after its next step()"
            )

    def check_pace(self, updates: int | None) -> None:
        position = self._steps * self._updates
        if (position or updates) and updates != position and not self._pace_is_known:
            made = "keeps no count of updates" if updates is None else f"has made {updates} updates"
            raise ScheduleError(
                f"the scheduler is at its step {position}, and the optimizer {made}. If you have "
                "resumed, load the states of both. Otherwise say how often the scheduler is "
                "stepped: updates_per_step=1, or the updates in an epoch"
            )

    def _rehearse(self, k: int) -> None:
        """Check the values that the scheduler would write at its step `k`, without moving it."""
        calls = (k - self._steps) * self._calls
        self._check(torch_replay.Replay(self._scheduler, "lr").rehearse(calls), k)

    def _check(self, groups: Sequence[Group], k: int) -> None:
        """Refuse groups that do not hold, at the scheduler's step `k`, what the twin applies."""
        live = self._scheduler.optimizer.param_groups
        for group, now, tracks in zip(groups, live, self._tracks, strict=False):
            for name, held in settings(now).items() if k not in self._ends else ():
                found, schedule = float(settings(group)[name]), tracks.get(name)
                ours = schedule(k) if schedule else float(held)
                if abs(found - ours) > _DRIFT * max(found, schedule.peak if schedule else 0):
                    raise ScheduleError(
                        f"at its step {k} the scheduler leaves {name}={found:g}, and the twin has "
                        f"{ours:g}. A twin follows only the rate and a cycle's momentum, and no "
                        "further than total. Let nothing else write them, and build the twin after "
                        "restoring both the optimizer and the scheduler"
                    )

    def move(self, position: int, steering: Steering | None) -> Callable[[], None]:
        name, (now, _) = type(self._scheduler).__name__, self.where()
        if position < now:
            raise ScheduleError(
                f"opt_state is at update {position}, and this {name} cannot go back from {now}; "
                "build a new optimizer, scheduler and twin"
            )
        if position % self._updates:
            raise ScheduleError(
                f"opt_state is at update {position}, and this {name} is stepped every "
                f"{self._updates} updates; hand over between two epochs"
            )
        # Most of them compute each rate from the last, so stepping is the only way there.
        self._rehearse(position // self._updates)
        steps = (position - now) // self._updates * self._calls

        def step() -> None:
            with warnings.catch_warnings(action="ignore"):  # torch warns if no update came first.
                for _ in range(steps):
                    self._scheduler.step()

        return step


class _ByHand:
    """The schedule of a loop that writes `lr` itself. The optimizers' count is its position."""

    def __init__(self, given: Any, optimizers: Sequence[Any]) -> None:
        self._optimizers, groups = optimizers, groups_of(optimizers)
        [(name, rates), *others] = Plan.of(given).tracks.items()
        if isinstance(rates, Schedule) and len({float(group["lr"]) for group in groups}) == 1:
            rates = (rates,) * len(groups)
        if others or name != "lr" or not isinstance(rates, tuple) or len(rates) != len(groups):
            raise ScheduleError(
                "for a loop that sets the rate by hand, scheduler is the schedule of the rate. If "
                f"the groups' rates differ, give a list with one for each of the {len(groups)}"
            )
        self._rates = [
            one or constant(float(group["lr"])) for one, group in zip(rates, groups, strict=True)
        ]
        varies = any(one != constant(one(0)) for one in self._rates)
        if varies and all(type(one).__name__ in UNCOUNTED for one in optimizers):
            raise ScheduleError(
                "this optimizer keeps no count of its updates, so a schedule alone gives no "
                "position; pass scheduler=lrsched.to_torch(schedule, optimizer, position=updates)"
            )

    def groups(self) -> list[tuple[Group, _Tracks]]:
        each = zip(groups_of(self._optimizers), self._rates, strict=True)
        return [(group, {"lr": rate}) for group, rate in each]

    def where(self) -> tuple[int, Steering]:
        k = max(counted_updates(one) or 0 for one in self._optimizers)
        for group, rate in zip(groups_of(self._optimizers), self._rates, strict=True):
            if k and all(differs(group["lr"], rate(at)) for at in (k - 1, k)):
                raise ScheduleError(
                    f"after {k} updates the optimizer holds lr={float(group['lr']):g}, and the "
                    f"schedule has {rate(k - 1):g} for the last of them; give the one that the "
                    "loop follows"
                )
        return k, Steering()

    def has_moved(self) -> bool:
        return False

    def check_pace(self, updates: int | None) -> None:
        pass

    def move(self, position: int, steering: Steering | None) -> Callable[[], None]:
        def write() -> None:
            rates = (rate(position) for rate in self._rates)
            for one in self._optimizers:
                set_rates(one, [next(rates) for _ in one.param_groups])

        return write


class Schedulers:
    """All of a run's schedulers, however many, with one position and one multiplier."""

    def __init__(
        self, given: Any, optimizers: Sequence[Any], total: int | None, updates_per_step: int | None
    ) -> None:
        self._optimizers = optimizers
        self._history = Steering()  # What a plateau rule saw in JAX, if no scheduler can hold it.
        if updates_per_step is not None:
            updates_per_step = units.count("updates_per_step", updates_per_step, least=1)
        self._each: list[_Ours | _Stock | _ByHand] = []
        listed = given if is_list(given) else [] if given is None else [given]
        if any(isinstance(one, Schedule | Mapping) for one in listed):
            self._each, listed = [_ByHand(given, optimizers)], []
        for one in listed:
            inner, _ = live_torch.unwrapped(one)
            is_ours = live_torch.is_ours(inner)
            self._each.append(_Ours(inner) if is_ours else _Stock(one, total, updates_per_step))
        if updates_per_step and not any(isinstance(one, _Stock) for one in self._each):
            raise ScheduleError(
                f"updates_per_step={updates_per_step} is only for a stock scheduler; leave it out"
            )

    def tracks(self) -> dict[int, _Tracks]:
        """The schedules of each group that a scheduler knows, by the group's `id`."""
        found = [(id(group), tracks) for one in self._each for group, tracks in one.groups()]
        if not dict(found).keys() <= self._group_ids():
            raise ScheduleError(
                "the scheduler sets the rates of an optimizer that the twin was not given; pass "
                "all of the run's optimizers in a list, and their own schedulers"
            )
        if len(dict(found)) < len(found):
            raise ScheduleError(
                "two schedulers set the rates of one optimizer; join them in a ChainedScheduler"
            )
        return dict(found)

    def have_moved(self) -> bool:
        return any(one.has_moved() for one in self._each)

    def are_steered(self) -> bool:
        return any(isinstance(one, _Ours) and one.is_steered() for one in self._each)

    def plateau(self) -> Plateau | None:
        rules = {one._scheduler._driver.rule for one in self._each if isinstance(one, _Ours)}
        if any(rules):
            self._check_steerable("a plateau rule", is_shared=len(rules) == 1)
        return next(iter(rules), None)

    def check_stepped(self, updates: int | None) -> None:
        for one in self._each:
            if isinstance(one, _Stock):
                one.check_stepped(updates)

    def position(self) -> int:
        return max((one.where()[0] for one in self._each), default=0)

    def where(self, updates: int | None) -> tuple[int, Steering]:
        """The position and the steering. `updates` is the optimizers' own count, or None."""
        found = {one.where() for one in self._each} or {(updates or 0, Steering())}
        if len(found) > 1:
            raise ScheduleError(
                f"the schedulers are at updates {sorted(k for k, _ in found)}, or were steered "
                "apart, and the twin has one position and one multiplier; step and steer them alike"
            )
        [(position, steering)] = found
        for one in self._each:
            one.check_pace(updates)
        self._check_cut(steering)
        has_ours = any(isinstance(one, _Ours) for one in self._each)
        return position, steering if has_ours else self._history

    def moves(self, position: int, steering: Steering | None) -> list[Callable[[], None]]:
        """Calls that put them there. Whatever can be refused is refused before any is made."""
        self._check_cut(steering)

        def keep_history() -> None:
            self._history = steering or Steering()

        return [*(one.move(position, steering) for one in self._each), keep_history]

    def _check_cut(self, steering: Steering | None) -> None:
        if steering and steering.multiplier != 1:
            self._check_steerable(f"a rate that was rescaled by {steering.multiplier:g}")

    def _check_steerable(self, what: str, is_shared: bool = True) -> None:
        """The twin has one multiplier and one rule for all groups."""
        ours = {id(g) for one in self._each if isinstance(one, _Ours) for g, _ in one.groups()}
        if not is_shared or ours != self._group_ids():
            raise ScheduleError(
                f"for {what}, the twin needs a scheduler from lrsched.to_torch over all groups; "
                "give one all the optimizers, with None for a group that it is to leave alone"
            )

    def _group_ids(self) -> set[int]:
        return {id(group) for one in self._optimizers for group in one.param_groups}
