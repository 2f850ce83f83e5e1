"""The schedulers of a torch run: their schedules, where they stand, and moving them elsewhere."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from lrsched.backends.torch.optimizers import Group
from lrsched.backends.torch.writer import settings
from lrsched.dialects.live import live_torch, torch_replay
from lrsched.errors import ScheduleError, shown, warn
from lrsched.ir.nodes import is_list
from lrsched.ir.schedule import Schedule
from lrsched.state import read_state
from lrsched.steering import Steering

_Tracks: TypeAlias = dict[str, Schedule]
# A stock scheduler's value may be this share of the peak off its formula, as in a float32 tensor.
_DRIFT = 1e-4


class _Ours:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def groups(self) -> list[tuple[Group, _Tracks]]:
        if not self._scheduler._links[0].attached:
            raise ScheduleError(
                "the scheduler is detached, or a newer one has taken its optimizer; pass the one "
                "that sets the rates"
            )
        tracks = live_torch.tracks(self._scheduler)
        return list(zip(self._scheduler._groups(), tracks, strict=True))

    def where(self) -> tuple[int, Steering]:
        saved = read_state(self._scheduler.state_dict())
        return saved.position, saved.steering

    def counts_calls(self) -> bool:
        return not self._scheduler._watches

    def move(self, position: int, steering: Steering) -> Callable[[], None]:
        saved = read_state(self._scheduler.state_dict())
        clock = replace(saved.clock, early=0, lagging=False)
        state = replace(saved, position=position, steering=steering, clock=clock).to_data()
        return lambda: self._scheduler.load_state_dict(state)


class _Stock:
    def __init__(self, scheduler: Any, total: int | None) -> None:
        self._scheduler, self._pace = live_torch.unwrapped(scheduler)
        # Read once, as a scheduler without a formula may not be readable after it has stepped.
        self._tracks = live_torch.tracks(scheduler, total)

    def groups(self) -> list[tuple[Group, _Tracks]]:
        return list(zip(self._scheduler.optimizer.param_groups, self._tracks, strict=False))

    def where(self) -> tuple[int, Steering]:
        k = torch_replay.position(self._scheduler) // self._pace
        for group, tracks in self.groups():
            for name, schedule in tracks.items():
                found, has_ended = float(settings(group)[name]), k >= (schedule.total or k + 1)
                if not has_ended and abs(found - schedule(k)) > _DRIFT * max(found, schedule.peak):
                    raise ScheduleError(
                        f"the optimizer has {name}={found:g}, and its scheduler's formula gives "
                        f"{schedule(k):g} at update {k}. Restore the two together and build the "
                        "twin after that, and let nothing else write the value"
                    )
        return k, Steering()

    def counts_calls(self) -> bool:
        return False  # It does, but is usually called once per update.

    def move(self, position: int, steering: Steering) -> Callable[[], None]:
        name, (now, _) = type(self._scheduler).__name__, self.where()
        if position < now:
            raise ScheduleError(
                f"opt_state is at update {position}, and this {name} cannot go back from {now}; "
                "build a new optimizer, scheduler and twin"
            )
        # Most of them compute each rate from the last, so stepping is the only way there.
        steps = (position - now) * self._pace
        torch_replay.Replay(self._scheduler, "lr").rehearse(steps)

        def step() -> None:
            with warnings.catch_warnings(action="ignore"):  # Of a step() before any update.
                for _ in range(steps):
                    self._scheduler.step()

        return step


class Schedulers:
    """None, one or several, as one."""

    def __init__(self, given: Any, total: int | None, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._each: list[_Ours | _Stock] = []
        for one in given if is_list(given) else [] if given is None else [given]:
            inner, _ = live_torch.unwrapped(one)
            self._each.append(_Ours(inner) if live_torch.is_ours(inner) else _Stock(one, total))
        if total is not None and not any(isinstance(one, _Stock) for one in self._each):
            raise ScheduleError(f"total={shown(total)} is only for a stock scheduler; leave it out")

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

    def where(self, updates: int | None) -> tuple[int, Steering]:
        """The position and the steering, where the optimizers have counted so many updates."""
        found = {one.where() for one in self._each} or {(updates or 0, Steering())}
        if len(found) > 1:
            raise ScheduleError(
                f"the schedulers are at updates {sorted(k for k, _ in found)}, or were steered "
                "apart, and the twin has one position and one multiplier; step and steer them alike"
            )
        [(position, steering)] = found
        if updates != position if updates else any(one.counts_calls() for one in self._each):
            made = f"has made {updates} updates" if updates else "shows no count of updates"
            warn(
                f"the scheduler is at step {position}, and the optimizer {made}. The twin goes on "
                f"from {position}, with one step for each update. If the torch loop steps once per "
                "epoch, give to_torch per_epoch(schedule, n) and step after each update; if a call "
                "of step() is still due, make it first"
            )
        return position, steering

    def moves(self, position: int, steering: Steering) -> list[Callable[[], None]]:
        """Calls that put them there. Whatever can be refused is refused before any is made."""
        ours = {id(g) for one in self._each if isinstance(one, _Ours) for g, _ in one.groups()}
        if steering.multiplier != 1 and ours != self._group_ids():
            raise ScheduleError(
                f"the rate in opt_state has been rescaled by {steering.multiplier:g}, which only a "
                "scheduler from lrsched.to_torch can hold; build the twin with one"
            )
        return [one.move(position, steering) for one in self._each]

    def _group_ids(self) -> set[int]:
        return {id(group) for one in self._optimizers for group in one.param_groups}
