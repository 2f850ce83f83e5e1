"""The edits `"cooldown"` and `"extend"`, whose `schedule` and `at` come from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lrsched.builders import edits
from lrsched.errors import ScheduleError
from lrsched.files.decode import checked_type
from lrsched.plan import Plan
from lrsched.run.cooldowns import Cooldown, Edits, cooled, rate_schedules, spent_from
from lrsched.run.open_recipe import OpenRecipe, Run
from lrsched.run.state import State


@dataclass(frozen=True)
class OpenEdit:
    """An edit's name and the arguments that the user gave."""

    name: str
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, recipes: object) -> "OpenEdit | None":
        if not isinstance(recipes, OpenRecipe) or "schedule" in recipes.data:
            return None
        name, _ = checked_type(recipes.data)
        if name == "cooldown" and "steps" not in recipes.data:
            raise ScheduleError("cooldown needs its length; give steps, as in steps=500")
        return cls(name, recipes.data) if name in ("cooldown", "extend") else None

    def no_checkpoint(self) -> ScheduleError:
        return ScheduleError(
            f"{self.name!r} edits the schedule of a checkpoint, and none was restored; resume from "
            "one that was saved with its optimizer and scheduler"
        )

    def cooldown(self, position: int, run: Run) -> Cooldown:
        given = {"shape": "linear", "end": 0, **self.arguments}
        steps = run.with_sizes(given.get("sizes")).updates("steps", given["steps"])
        if not steps:
            raise ScheduleError(f"steps={given['steps']!r} is no update; use a longer cool-down")
        return Cooldown.of(self._updates("at", position, run), steps, given["shape"], given["end"])

    def applied(self, saved: State, run: Run) -> State:
        """The state with the edit in its plan. It is `saved` itself if that has the edit."""
        tracks, k = saved.plan.tracks, saved.reached
        at = self._updates("at", k, run)
        if self.name == "cooldown":
            new = self.cooldown(k, run)
            if self._goes_on(new, saved):
                return saved
            self._check_start(at, saved)
            new.check_end(tracks)
            record, tracks = Edits.of((new,), tracks), cooled(tracks, [new])
        else:
            totals = {one.total for one in rate_schedules(tracks)} - {None}
            total = self._updates("total", 0, run)
            if totals and not total:
                total = run.length("extend was given no total")
            if totals <= {total}:
                return saved
            self._check_start(at, saved)
            record, tracks = Edits(), Plan.of(edits.extend(tracks, at, total)).tracks
        return replace(saved, plan=replace(saved.plan, tracks=tracks), edits=record)

    def _goes_on(self, new: Cooldown, saved: State) -> bool:
        """Without `at`, the line means a cool-down that has begun, wherever that was."""
        for old in saved.edits.cooldowns[-1:]:
            at = new.at if "at" in self.arguments else min(old.at, new.at)
            return new._replace(at=at) == old
        return False

    def _check_start(self, at: int, saved: State) -> None:
        spent = spent_from(saved.plan.tracks)
        replaces = "at" in self.arguments and at == saved.reached
        # The line may be older than a cool-down that was ordered during the run.
        if saved.edits.cooldowns and saved.reached < spent and not replaces:
            raise ScheduleError(
                "the checkpoint holds a cool-down. To go on with it, use "
                f"{saved.edits.cooldowns[-1].as_attach()}. To replace it from here, give "
                f"{self.name!r} at={saved.reached}"
            )
        if spent <= max(at, saved.reached):
            raise ScheduleError(
                f"the checkpoint's schedule has ended at rate 0 by update {spent}, so "
                f"{self.name!r} would learn nothing; begin from an earlier checkpoint or update, "
                "or go on with lrsched.switch"
            )

    def _updates(self, key: str, default: int, run: Run) -> int:
        value = self.arguments.get(key, default)
        if isinstance(value, str) and "%" in value:
            raise ScheduleError(
                f"{key}={value!r} could be a share of the old run or of the new one; give updates"
            )
        return run.with_sizes(self.arguments.get("sizes")).updates(key, value)
