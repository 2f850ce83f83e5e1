"""From plain data to a schedule, through the builder or node that each `type` names.

The file format has no schema of its own. The keys of a mapping are checked against the signature of
the builder, which is then called with them. So a file takes what a call takes, and gets the same
checks and messages.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from lrsched import units
from lrsched.builders import edits, parts, recipes
from lrsched.errors import ScheduleError, choices, shown, within
from lrsched.ir import nodes
from lrsched.ir.encode import FORMAT_VERSION, NODE_NAMES
from lrsched.ir.schedule import Schedule, check_limits
from lrsched.numeric import scalars
from lrsched.numeric.limits import MAX_DEPTH, MAX_NODES

_TYPES: dict[str, Callable[..., Schedule]] = {
    **{name: node for node, name in NODE_NAMES.items()},
    "add": lambda *parts: nodes.Pointwise("add", parts),
    "multiply": lambda *parts: nodes.Pointwise("multiply", parts),
    **{
        name: getattr(module, name) for module in (parts, edits, recipes) for name in module.__all__
    },
}
# Inside these, a length is not in updates, so the run's sizes must not convert it again.
_OWN_UNITS = {
    "paced": units.Sizes(tokens_per_update=1, samples_per_update=1),
    "per_epoch": units.Sizes(updates_per_epoch=1),
}
_signature = functools.cache(inspect.signature)


def from_dict(data: Mapping[str, Any]) -> Schedule:
    """Build a schedule from plain data, such as a section of a config or what `to_dict` gave.

    Args:
        data: A mapping whose `"type"` names a recipe, part, edit or node, and whose other keys are
            the arguments. `"schedule"`, `"then"` and `"parts"` hold nested schedules. `"sizes"`
            also applies to those, except inside `paced` and `per_epoch`, which count in their own
            units. The format version, `"lrsched"`, is optional here. Keys and names may be in any
            letter case.

    Raises:
        ScheduleError: A key is unknown or missing, or a value is wrong. A recipe needs its `peak`
            and `total` here; only `get_scheduler` and `attach` take them from the run.

    Example:
        >>> from_dict({"lrsched": 1, "type": "ramp", "start": 0, "end": 1, "steps": 4})
        ramp(0.0, 1.0, 4)
        >>> from_dict({"type": "warmup_cosine", "peak": 3e-4, "total": 100, "warmup": "10%"})(10)
        0.0003
    """
    if isinstance(data, Mapping):
        data = without_version(data)
    schedule = _Decoder().schedule(data, None, depth=1)
    check_limits(schedule)
    return schedule


def without_version(data: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with its keys in lower case, and the format version checked and removed."""
    data = scalars.with_folded_keys(data)
    check_version("lrsched", data.pop("lrsched", FORMAT_VERSION), FORMAT_VERSION)
    return data


def check_version(key: str, version: object, newest: int) -> None:
    try:
        number = scalars.whole(key, version, least=1)
    except ScheduleError:
        raise ScheduleError(
            f"{key}={shown(version)} is not a format version; write {key}: {newest}"
        ) from None
    if number > newest:
        raise ScheduleError(
            f"{key}={shown(version)} is a newer format than version {newest}, "
            "the newest that this release reads; upgrade lrsched-ir"
        )


class _Decoder:
    def __init__(self) -> None:
        self._nodes = 0

    def schedule(self, data: object, sizes: units.Sizes | None, depth: int) -> Schedule:
        self._nodes += 1
        if depth > MAX_DEPTH or self._nodes > MAX_NODES:
            raise ScheduleError(
                f"the schedule is over the limit of {MAX_DEPTH} levels or {MAX_NODES:,} nodes; "
                "flatten it, or use fewer parts"
            )
        if isinstance(data, Schedule):  # A config system has built this part already.
            return data
        if not isinstance(data, Mapping):
            raise ScheduleError(
                f"{shown(data)} is not a schedule; write a mapping with a type and its arguments"
            )
        arguments = scalars.with_folded_keys(data)
        name, parameters = checked_type(arguments)
        del arguments["type"]
        if "sizes" in arguments:
            sizes = units.as_sizes(arguments.pop("sizes"))
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in arguments:
                left_open = key in ("peak", "total") and depth == 1
                raise ScheduleError(
                    f"{name} needs the key {key!r}; add it"
                    + (". Only get_scheduler and attach take it from the run" if left_open else "")
                )
        for key in ("schedule", "then"):
            if key in arguments:
                with within(key):
                    arguments[key] = self.schedule(
                        arguments[key], _OWN_UNITS.get(name, sizes), depth + 1
                    )
        if "parts" in arguments:
            arguments["parts"] = self._parts(arguments["parts"], sizes, depth + 1)
            if parameters["parts"].kind is inspect.Parameter.VAR_POSITIONAL:
                return _TYPES[name](*arguments["parts"])
        if "sizes" in parameters:
            arguments["sizes"] = sizes
        return _TYPES[name](**arguments)

    def _parts(self, data: object, sizes: units.Sizes | None, depth: int) -> list[object]:
        members = list(nodes.items("parts", data))
        for i, member in enumerate(members):
            if isinstance(member, Mapping):  # Bounds and factors may be bare numbers.
                with within(f"parts[{i}]"):
                    members[i] = self.schedule(member, sizes, depth)
        return members


def checked_type(data: Mapping[str, Any]) -> tuple[str, Mapping[str, inspect.Parameter]]:
    """The name and parameters of the builder, which must know all of the lower-case keys."""
    if "type" not in data:
        raise ScheduleError(f"the key 'type' is missing, so add it; {choices(None, _TYPES)}")
    name = scalars.folded(data["type"])
    if not isinstance(name, str) or name not in _TYPES:
        raise ScheduleError(f"type={shown(name)} is unknown; {choices(name, _TYPES)}")
    parameters = _signature(_TYPES[name]).parameters
    for key, value in data.items():
        if key not in parameters and key not in ("type", "sizes"):
            raise ScheduleError(
                f"{name} has no key {shown(key)} (given {shown(value)}); {choices(key, parameters)}"
            )
    return name, parameters
