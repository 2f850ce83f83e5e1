"""Stepping a copy of a live torch scheduler, which leaves it and its optimizer as they are.

Stepping the user's scheduler would change their run, and a plain deep copy would duplicate the
model's weights and the optimizer's state. So the copy gets a stand-in optimizer that holds only the
groups' settings, and shares any model that the scheduler refers to. torch cannot step backwards, so
a copy is rewound to update 0 by repeating what the constructors did.
"""

import copy
import dis
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lrsched.errors import ScheduleError, require, shown

_RECORD_IT = "record its rates yourself, and pass them to from_callable"
_REWOUND = {"last_epoch", "_last_lr", "_step_count", "_get_lr_called_within_step"}


class _StandIn:
    """As much of an optimizer as a scheduler uses. The weights and the state stay behind."""

    def __init__(self, optimizer: Any) -> None:
        self.defaults = copy.deepcopy(optimizer.defaults)
        self.param_groups: list[dict[str, Any]] = [
            {key: [] if key == "params" else copy.deepcopy(value) for key, value in group.items()}
            for group in optimizer.param_groups
        ]

    def step(self) -> None:
        """Schedulers look at this, to warn about the order of calls."""


class Replay:
    """A copy of a scheduler, at the original's position until it is stepped or rewound."""

    def __init__(self, scheduler: Any, hyperparam: str) -> None:
        self._hyperparam = hyperparam
        self._optimizer = _StandIn(scheduler.optimizer)
        # This is `deepcopy`'s memo: an object whose id is in it is replaced, and not copied.
        replaced = {id(model): model for model in _models(scheduler)}
        replaced[id(scheduler.optimizer)] = self._optimizer
        replaced[id(scheduler.optimizer.param_groups)] = self._optimizer.param_groups
        with self._guarded("copying"):
            self._scheduler = copy.deepcopy(scheduler, replaced)

    def values(self) -> list[float]:
        """Each group's setting now."""
        groups = self._optimizer.param_groups
        if self._hyperparam == "lr":
            return [float(group["lr"]) for group in groups]
        return [float(g["betas"][0] if "betas" in g else g["momentum"]) for g in groups]

    def run(self, count: int, every: int = 1) -> list[list[float]]:
        """The values now and after each `every` steps: `count` rows, or up to a cycle's end."""
        cycles = [m for m in members(self._scheduler) if type(m).__name__ == "OneCycleLR"]

        def ended() -> bool:
            """What a OneCycleLR does after its last update is never applied, and may fail."""
            return any(cycle.last_epoch >= cycle.total_steps for cycle in cycles)

        rows: list[list[float]] = []
        with self._guarded("stepping"):
            for step in range((count - 1) * every + 1):
                try:
                    if step:
                        self._scheduler.step()
                except ZeroDivisionError:
                    if not ended():
                        raise
                if ended():
                    break
                if step % every == 0:
                    rows.append(self.values())
        return rows

    def rehearse(self, steps: int) -> list[dict[str, Any]]:
        """The groups after so many steps. It raises if the original could not take them."""
        with self._guarded("stepping", repair=f"it cannot take {steps:,} more steps"):
            for _ in range(steps):
                self._scheduler.step()
        return self._optimizer.param_groups

    def rewind(self) -> None:
        """Return to update 0, by repeating what the constructors did."""
        for member in members(self._scheduler):
            if state := _own_state(type(member)):
                raise ScheduleError(
                    f"{type(member).__name__} changes its own {', '.join(state)} as it runs, so "
                    "it cannot be rewound to update 0; pass one that has not been stepped"
                )
        with self._guarded("rewinding"):
            for i, group in enumerate(self._optimizer.param_groups):
                group["lr"] = group["initial_lr"] = initial_lr(self._scheduler, i)
            self._construct(self._scheduler)

    def _construct(self, scheduler: Any) -> None:
        if not hasattr(scheduler, "_schedulers"):
            scheduler.last_epoch = -1
            scheduler._initial_step()
            return
        for member in scheduler._schedulers:
            self._construct(member)
        if hasattr(scheduler, "_milestones"):
            require("torch.optim.lr_scheduler", "torch").SequentialLR.__init__(
                scheduler, self._optimizer, scheduler._schedulers, scheduler._milestones
            )

    @contextmanager
    def _guarded(self, doing: str, repair: str = _RECORD_IT) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            raise ScheduleError(
                f"{doing} a copy of the scheduler raised {shown(error)}; {repair}"
            ) from error


def members(scheduler: Any) -> Iterator[Any]:
    """The scheduler and all that are nested in it."""
    yield scheduler
    for member in getattr(scheduler, "_schedulers", ()):
        yield from members(member)


def position(scheduler: Any) -> int:
    """How many times it has been stepped. A chain keeps no count, so its first member tells."""
    while not hasattr(scheduler, "last_epoch"):
        scheduler = scheduler._schedulers[0]
    return max(int(scheduler.last_epoch), 0)


def initial_lr(scheduler: Any, group: int) -> float:
    """A group's rate before any scheduler acted.

    A distributed checkpoint drops `initial_lr` from the optimizer, so `base_lrs` may have to tell.
    """
    settings = scheduler.optimizer.param_groups[group]
    if "initial_lr" in settings:
        return float(settings["initial_lr"])
    return next(float(m.base_lrs[group]) for m in members(scheduler) if hasattr(m, "base_lrs"))


def _own_state(kind: type) -> list[str]:
    """The attributes that a subclass assigns after it is built, which rewinding cannot undo."""
    assigned = {
        instruction.argval
        for base in kind.__mro__
        if not base.__module__.startswith("torch.")
        for name, method in vars(base).items()
        if inspect.isfunction(method) and name not in ("__init__", "load_state_dict")
        for instruction in dis.get_instructions(method)
        if instruction.opname == "STORE_ATTR"
    }
    return sorted(assigned - _REWOUND)


def _models(scheduler: Any) -> Iterator[Any]:
    """The models that it holds, itself or through a bound method. They are too large to copy."""
    module = require("torch.nn", "torch").Module
    for member in members(scheduler):
        for value in (*vars(member).values(), *getattr(member, "lr_lambdas", ())):
            method = getattr(value, "func", value)
            owner = getattr(method, "__self__", method)
            if isinstance(owner, module):
                yield owner
