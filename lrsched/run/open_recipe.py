"""Recipes that leave their `total` and `peak` to the run.

A trainer knows how long the run is, and an optimizer knows each group's rate, so a user need not
say either again. The IR has no such gaps. A recipe therefore stays plain data until the run is
known, and is then read like any schedule file. Arguments, a mapping and a file all give that data.
"""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lrsched import units
from lrsched.errors import ScheduleError, shown, within
from lrsched.files.decode import checked_type, from_dict, without_version
from lrsched.files.schedule_file import read_data
from lrsched.ir.nodes import is_list
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.plan import RATE_NAMES
from lrsched.units import Length, Sizes, SizesLike

# A mapping with one of these keys is a recipe. Any other maps hyperparameters to schedules.
_RECIPE_KEYS = {"lrsched", "type", "name", "peak", "total", "warmup"}
_EPOCHS = ("updates_per_epoch", "batches_per_epoch", "samples_per_epoch")


@dataclass(frozen=True)
class Run:
    """What a trainer or a caller knows of a run, to fill the gaps in a recipe."""

    total: int | None = None
    sizes: Sizes = field(default_factory=Sizes)  # The trainer's, which a recipe's own replace.
    stated_sizes: SizesLike = None  # An argument's, which replace both.
    # How to supply a total that is missing.
    repair: str = "pass num_training_steps, or give the recipe a total"

    def length(self, need: str) -> int:
        """The run's total. `need` says what it is needed for, in case it is not known."""
        if self.total is None:
            raise ScheduleError(f"{need}, and the run's length is not known; {self.repair}")
        return self.total

    def with_sizes(self, sizes: SizesLike) -> "Run":
        """The run with a recipe's own sizes in place of the trainer's."""
        return replace(self, sizes=_overlaid(self.sizes, sizes))

    def updates(self, key: str, value: object) -> int:
        """A length in updates, of which a share is one of the run."""
        need = f"{key}={shown(value)} is a share of the run"
        total = self.length(need) if _is_share(value) else None
        return units.length(key, value, total, _overlaid(self.sizes, self.stated_sizes))


def _overlaid(below: Sizes, above: SizesLike) -> Sizes:
    """The sizes `below`, with each key that `above` gives replaced."""
    old, new = asdict(below), asdict(units.as_sizes(above))
    if any(map(new.get, _EPOCHS)):  # An epoch has only one definition.
        old |= dict.fromkeys((*_EPOCHS, "accumulation"))
    return Sizes(**{key: new[key] or old[key] for key in old})


@dataclass(frozen=True)
class OpenRecipe:
    """A schedule's data, in which `total` and `peak` may be missing."""

    data: Mapping[str, Any]
    file: Path | None

    @classmethod
    def read(cls, source: Any, arguments: Mapping[str, Any]) -> "OpenRecipe":
        """From a name, a mapping or a file. `arguments` replace the keys that it has."""
        if isinstance(source, str) and not {".", "/", os.sep} & set(source):
            source = {"type": source}
        file = None if isinstance(source, Mapping) else Path(source)
        with within(file):
            data = without_version(read_data(file) if file else source)
            data |= scalars.with_folded_keys(arguments)
            # A config leaves a key open with null. Any other key without a value is a mistake.
            data = {k: v for k, v in data.items() if not (v is None and k in ("peak", "total"))}
            checked_type(data)  # Now, and not once the model and the data have been loaded.
        return cls(data, file)

    def resolve(self, run: Run) -> Schedule | Callable[[float], Schedule]:
        """The schedule, or if its peak is open, a function from a peak to the schedule."""
        data = dict(self.data)
        name, parameters = checked_type(data)
        with within(self.file):
            data["sizes"] = _overlaid(_overlaid(run.sizes, data.get("sizes")), run.stated_sizes)
            if "total" in parameters:
                optional = parameters["total"].default is None
                if "total" not in data and (run.total or not optional):
                    data["total"] = run.length(f"{name} was given no total")
            elif "schedule" not in parameters:
                # With no length of its own, a recipe's "3%" can only be a share of the run.
                for key, parameter in parameters.items():
                    if parameter.annotation in (Length, Length | None) and _is_share(data.get(key)):
                        data[key] = run.updates(key, data[key])
        build = functools.partial(_build, data, self.file)
        return build if "peak" in parameters and "peak" not in data else build()


def _is_share(value: object) -> bool:
    return isinstance(value, str) and "%" in value


def _build(data: Mapping[str, Any], file: Path | None, peak: float | None = None) -> Schedule:
    with within(file):
        return from_dict(data if peak is None else {**data, "peak": peak})


def read_recipes(schedule: object, arguments: Mapping[str, Any]) -> Any:
    """What `to_torch` takes, with an `OpenRecipe` in place of each name, recipe's data and file."""
    schedule = _plain(schedule)
    keys = map(scalars.folded, schedule) if isinstance(schedule, dict) else ()
    if isinstance(schedule, str | os.PathLike) or _RECIPE_KEYS.intersection(keys):
        return OpenRecipe.read(schedule, _plain(arguments))
    for key, value in arguments.items():
        raise ScheduleError(
            f"{key}={shown(value)} is no option of the scheduler, so it is taken for a recipe's "
            "argument, and schedule is not one recipe; check its spelling, or pass it where that "
            "schedule is made"
        )
    return _each(lambda _, member: read_recipes(member, {}), schedule)


def resolve(recipes: Any, run: Run, is_the_rate: bool = True) -> Any:
    """Resolve each `OpenRecipe` in what `read_recipes` gave, now that the run is known."""
    if not isinstance(recipes, OpenRecipe):
        return _each(lambda key, one: resolve(one, run, key in RATE_NAMES), recipes)
    result = recipes.resolve(run)
    if not (is_the_rate or isinstance(result, Schedule)):
        raise ScheduleError(
            "only a recipe for the rate of all groups can leave its peak open; give this one a peak"
        )
    return result


def _each(function: Callable[[Any, Any], Any], members: Any) -> Any:
    """`function(key, member)` for the members of a list or a mapping. Anything else stays."""

    def result(key: Any, member: Any) -> Any:
        with within(f"schedule[{key!r}]"):
            return function(key, member)

    if isinstance(members, dict):
        return {key: result(key, member) for key, member in members.items()}
    if isinstance(members, list):
        return [result(i, member) for i, member in enumerate(members)]
    return members


def _plain(value: Any) -> Any:
    """Dicts and lists in place of a config system's own, which may change after they were read."""
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    return list(map(_plain, value)) if is_list(value) else value
