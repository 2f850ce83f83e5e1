"""The checkpoint state: a position and a plan, as plain data that both frameworks read.

A state must pass through JSON, `torch.load(weights_only=True)` and distributed checkpoints, which
fix its keys when it is saved. So it has just three keys, and everything whose structure can vary is
one JSON text under `plan`. Reading checks every field, so that a malformed state fails when it is
loaded, and not later in the run.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from lrsched.errors import ScheduleError, shown, within
from lrsched.files.decode import check_version, from_dict
from lrsched.files.syntax import parse_json
from lrsched.ir.nodes import items
from lrsched.ir.schedule import Schedule, encoded
from lrsched.numeric import scalars
from lrsched.numeric.limits import LAST_COUNT
from lrsched.plan import Plan, Schedules, check_change
from lrsched.run.cooldowns import Cooldown, Edits
from lrsched.steering import Steering

# Version 2 adds null for a group that is left alone, and steering. Version 3 adds a refusal. A
# state is written as the lowest version that can hold it.
STATE_VERSION = 3
# Fixed for good: a distributed checkpoint loads only into the keys it was saved with.
_KEYS = ("version", "position", "plan")
_PLAN_KEYS = ("schedules", "tracks", "scales", "bases", "without_decay", "clock")
_UNSTEERED = (Steering(), Edits())


@dataclass(frozen=True)
class ClockFlags:
    """What torch's clock needs, beside the position, to go on as if it had never stopped."""

    observed: bool = True  # Updates could be seen, so a call without one does not advance.
    early: int = 0  # Calls before the first update, which that update will take back.
    # Only earlier releases set these two.
    owed: bool = False  # The last update's step() was still to come.
    lagging: bool = False  # Updates outnumbered calls, so `position` counts the calls.


@dataclass(frozen=True)
class State:
    """A checkpoint state as objects. `to_data` writes it, and `read_state` reads it back."""

    position: int
    plan: Plan
    clock: ClockFlags = field(default_factory=ClockFlags)
    # The rates that torch's groups were built with. A restored optimizer may no longer show them.
    bases: tuple[float, ...] | None = None
    steering: Steering = field(default_factory=Steering)
    edits: Edits = field(default_factory=Edits)  # They are already applied to `plan`.
    refusal: str | None = None  # Why the scheduler that saved it could not have gone on.

    def usable(self, allow_change: bool) -> "State":
        """Itself, unless it would hide a refusal from the run that loads it."""
        if self.refusal and not allow_change:
            raise ScheduleError(
                "this state was saved by a scheduler that could not go on, so use another "
                f"checkpoint, or pass allow_change=True to go on from update {self.position}. The "
                f"cause was that {self.refusal}"
            )
        return self

    def check_resumes_as(self, plan: Plan, allow_change: bool) -> None:
        """Refuse a plan that changes the past, or drops a cool-down that is yet to show in it."""
        check_change(self.plan, plan, self.reached, allow_change)
        for at in (one.at for one in self.edits.cooldowns if one.at >= self.reached):
            try:
                check_change(self.plan, plan, at + 1, allow_change)
            except ScheduleError:
                raise ScheduleError(
                    f"the run is to cool down from update {at}, and this schedule is neither the "
                    "cooled-down one nor written as the original. To go on with the cool-down, use "
                    "lrsched.from_state(state). To drop it, pass allow_change=True"
                ) from None

    @property
    def reached(self) -> int:
        """The position, if each early call of `step()` followed an update that was not seen."""
        return self.position + self.clock.early

    def to_data(self) -> dict[str, Any]:
        writer = StateWriter(self.plan, self.bases)
        return writer.state_at(self.position, self.clock, self.steering, self.edits, self.refusal)


class StateWriter:
    """Encodes a plan once, for all the states that are saved with it."""

    def __init__(self, plan: Plan, bases: tuple[float, ...] | None) -> None:
        # Groups often share a schedule, so each is stored once and named by its index.
        indices: dict[str, int] = {}

        def index(schedule: Schedule | None) -> int | None:
            return None if schedule is None else indices.setdefault(encoded(schedule), len(indices))

        tracks = {
            name: list(map(index, track)) if isinstance(track, tuple) else index(track)
            for name, track in plan.tracks.items()
        }
        self._version = 2 if any(isinstance(t, list) and None in t for t in tracks.values()) else 1
        self._schedules = list(indices)
        self._rest = {
            "tracks": tracks,
            "scales": plan.scales,
            "bases": bases,
            "without_decay": plan.without_decay,
        }
        self._written: object = None  # What the last state was made from, beside its position.
        self._state: dict[str, Any] = {}

    def state_at(
        self,
        position: int,
        clock: ClockFlags,
        steering: Steering,
        edits: Edits,
        refusal: str | None,
    ) -> dict[str, Any]:
        if (clock, steering, edits, refusal) != self._written:
            self._written = clock, steering, edits, refusal
            rest: dict[str, Any] = {**self._rest, "clock": asdict(clock)}
            if steered := (steering, edits) != _UNSTEERED:
                rest["steering"] = asdict(steering) | edits._asdict()
            if refusal:
                rest["refusal"] = refusal
            version = 3 if refusal else 2 if steered else self._version
            tail = json.dumps(rest, separators=(",", ":")).removeprefix("{")
            text = f'{{"schedules":[{",".join(self._schedules)}],{tail}'
            self._state = {"version": version, "position": 0, "plan": text}
        return {**self._state, "position": position}


def from_state(state: Mapping[str, Any]) -> Schedules:
    """Get back the schedule that a checkpoint was saved with.

    The result includes a cool-down that was ordered during the run. It does not include the
    position, the groups' scales or the multiplier of a steered run. Load the state as well to go on
    from where it was saved.

    Args:
        state: What a `TorchScheduler`'s `state_dict()` or `lrsched.backends.optax.state_dict` gave,
            and not the whole checkpoint. A stock torch scheduler's state is refused.

    Returns:
        One schedule, a list with one for each group, or a mapping from hyperparameters to either,
        as the run was given them. A mapping has torch's names, such as `"lr"` and `"beta1"`, and
        one that held only the rate comes back as its value.

    Example:
        >>> import lrsched, torch
        >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        >>> from_state(lrsched.to_torch(lrsched.ramp(1, 0, 4), optimizer).state_dict())
        ramp(1.0, 0.0, 4)
    """
    return read_state(state).plan.as_given()


def is_state(data: object) -> bool:
    """Whether this looks like a state of lrsched's, even a damaged one."""
    return isinstance(data, Mapping) and not {"position", "plan"}.isdisjoint(data)


def is_stock_state(data: object) -> bool:
    return isinstance(data, Mapping) and not {"last_epoch", "_last_lr"}.isdisjoint(data)


def read_state(data: Any) -> State:
    if is_stock_state(data):
        raise ScheduleError(
            f"this is the state of a stock torch scheduler, with last_epoch="
            f"{shown(data.get('last_epoch'))}. Under Accelerate or Lightning that is not a count "
            "of updates, so give the number of updates already applied first, with position= or "
            "seek. In transformers' Trainer or Lightning, lrsched.attach does that for you. The "
            "state holds no schedule; lrsched.from_config reads that from the run's config"
        )
    with within("the checkpoint state cannot be loaded"):
        if isinstance(data, Mapping) and "version" in data:
            check_version("version", data["version"], STATE_VERSION)
        state = _record("it", data, _KEYS)
        position = scalars.whole("position", state["position"])
        if not isinstance(state["plan"], str):
            raise ScheduleError(f"plan={shown(state['plan'])} is not text; {_REPAIR}")
        try:
            parsed = parse_json(state["plan"])
        except ScheduleError as error:
            raise ScheduleError(f"its plan {error}; {_REPAIR}") from None
        steered = isinstance(parsed, dict) and "steering" in parsed
        steering, edits = _steering(parsed.pop("steering")) if steered else _UNSTEERED
        refusal = str(parsed.pop("refusal", "")) if isinstance(parsed, dict) else ""
        saved = _record("its plan", parsed, _PLAN_KEYS)
        plan, bases = _plan(saved), _numbers("bases", saved["bases"])
        counts = {plan.groups(name) for name in plan.tracks} | {len(plan.scales or ())}
        if bases and counts - {None, len(bases)}:
            raise ScheduleError(f"its plan disagrees on the number of groups; {_REPAIR}")
        return State(
            position, plan, _clock(saved["clock"]), bases, steering, edits, refusal or None
        )


_REPAIR = "it is damaged, or was not made by lrsched's state_dict. Use another checkpoint, or seek"


def _record(what: str, data: object, keys: tuple[str, ...]) -> Mapping[str, Any]:
    """`data`, which must be a mapping with exactly these keys."""
    if not isinstance(data, Mapping) or set(data) != set(keys):
        found = (
            f"has the keys {shown(list(data))}"
            if isinstance(data, Mapping)
            else f"is {shown(data)}"
        )
        raise ScheduleError(f"{what} {found}, and needs the keys {', '.join(keys)}; {_REPAIR}")
    return data


def _plan(saved: Mapping[str, Any]) -> Plan:
    schedules = [from_dict(data) for data in items("schedules", saved["schedules"])]

    def named(index: object) -> Schedule | None:
        if index is None:
            return None
        if type(index) is not int or not 0 <= index < len(schedules):
            raise ScheduleError(f"its plan has no schedule {shown(index)}; {_REPAIR}")
        return schedules[index]

    if not isinstance(saved["tracks"], dict):
        raise ScheduleError(f"tracks={shown(saved['tracks'])} is not a mapping; {_REPAIR}")
    tracks = {
        name: list(map(named, track)) if isinstance(track, list) else named(track)
        for name, track in saved["tracks"].items()
    }
    scales = _numbers("scales", saved["scales"])
    exempt = () if saved["without_decay"] == [] else items("without_decay", saved["without_decay"])
    plan = Plan(Plan.of(tracks).tracks, scales, tuple(scalars.whole("a group", i) for i in exempt))
    if scales and "lr" in tracks and plan.groups("lr") != len(scales):
        raise ScheduleError(f"its plan has {len(scales)} scales for other groups; {_REPAIR}")
    return plan


def _clock(data: object) -> ClockFlags:
    saved = _record("its clock", data, tuple(flag.name for flag in fields(ClockFlags)))
    for flag in fields(ClockFlags):
        if type(saved[flag.name]) is not type(flag.default):
            raise ScheduleError(f"{flag.name}={shown(saved[flag.name])} is no flag; {_REPAIR}")
    scalars.whole("early", saved["early"])
    return ClockFlags(**saved)


def _steering(data: object) -> tuple[Steering, Edits]:
    saved = _record("its steering", data, (*vars(Steering()), *Edits._fields))
    cooldowns, originals = saved["cooldowns"], saved["originals"]
    if not (
        saved["mode"] in (None, "min", "max")
        and isinstance(saved["best"], float)
        and not math.isnan(saved["best"])
        and isinstance(originals, list)
        and isinstance(cooldowns, list)
        and all(isinstance(one, list) and len(one) == len(Cooldown._fields) for one in cooldowns)
    ):
        raise ScheduleError(f"its steering is {shown(saved)}; {_REPAIR}")
    multiplier, last = (scalars.non_negative(key, saved[key]) for key in ("multiplier", "last"))
    bad, cooling = (min(scalars.whole(key, saved[key]), LAST_COUNT) for key in ("bad", "cooling"))
    return (
        Steering(multiplier, last, saved["mode"], saved["best"], bad, cooling),
        Edits(tuple(Cooldown.of(*one) for one in cooldowns), tuple(map(str, originals))),
    )


def _numbers(key: str, data: object) -> tuple[float, ...] | None:
    if data is None:
        return None
    return tuple(scalars.non_negative(key, number) for number in items(key, data))
