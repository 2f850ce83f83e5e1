"""Cool-downs that were ordered during a run, kept apart from the schedule that its config gives.

A restart builds the config's schedule again, which lacks the cool-down and so differs from the
saved one. The state therefore records the cool-downs, and the fingerprint of the schedule that they
were applied to. If the restart's schedule has that fingerprint, they are applied again. Any other
schedule is compared with the saved one as usual.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lrsched import units
from lrsched.builders import edits
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.limits import LAST_POSITION
from lrsched.plan import Plan, Track
from lrsched.shapes import as_shape, shape_to_data


class Cooldown(NamedTuple):
    """The arguments of `lrsched.cooldown`, as plain data."""

    at: int
    steps: int
    shape: Any
    end: float | str

    @property
    def stop(self) -> int:
        return self.at + self.steps

    @classmethod
    def of(cls, at: Any, steps: Any, shape: Any, end: Any, total: int | None = None) -> "Cooldown":
        level = units.rate("end", end, 1.0)
        return cls(
            scalars.whole("at", at),
            units.length("steps", steps, total),
            shape_to_data(as_shape(shape)),
            end if isinstance(end, str) else level,
        )

    def check_end(self, tracks: Mapping[str, Track]) -> None:
        """Refuse a new one that would take a rate past its peak, as a share without its % would."""
        for schedule in rate_schedules(tracks):
            units.level("end", self.end, schedule.peak)

    def as_attach(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self._asdict().items())
        return f"attach(trainer, 'cooldown', {arguments})"


def cooled(tracks: Mapping[str, Track], cooldowns: Sequence[Cooldown]) -> Mapping[str, Track]:
    """The tracks with each cool-down applied, in order, to every schedule of the rate."""
    for cooldown in cooldowns:
        tracks = Plan.of(edits.cooldown(tracks, *cooldown)).tracks
    return tracks


def rate_schedules(tracks: Mapping[str, Track]) -> list[Schedule]:
    """The schedules of the rate. One that several groups share is listed once."""
    rates = tracks.get("lr", ())
    each = rates if isinstance(rates, tuple) else (rates,)
    return list({id(one): one for one in each if one is not None}.values())


def spent_from(tracks: Mapping[str, Track]) -> int:
    """The position by which every schedule of the rate has ended at 0."""
    each = rate_schedules(tracks)
    ends = (s.total if s.total is not None and not s(s.total) else LAST_POSITION for s in each)
    return max(ends, default=LAST_POSITION)


class Edits(NamedTuple):
    """A run's cool-downs, and what they were applied to."""

    cooldowns: tuple[Cooldown, ...] = ()
    originals: tuple[str, ...] = ()  # The fingerprints of the schedules that they were made to.

    @classmethod
    def of(cls, cooldowns: tuple[Cooldown, ...], unedited: Mapping[str, Track]) -> "Edits":
        originals = rate_schedules(unedited) if cooldowns else ()
        return cls(cooldowns, tuple(sorted({one.fingerprint for one in originals})))

    def were_made_to(self, tracks: Mapping[str, Track]) -> bool:
        return bool(self.cooldowns) and Edits.of(self.cooldowns, tracks) == self
