"""Schedules as plain data."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from fractions import Fraction
from typing import Any

from lrsched import edits, parts, recipes, scalars, units
from lrsched.errors import ScheduleError, choices, shown, within
from lrsched.ir import nodes
from lrsched.ir.describe import is_sequence
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.limits import MAX_DEPTH, MAX_NODES
from lrsched.shapes import Shape, shape_to_data

FORMAT_VERSION = 1

# A node that shares its name with a builder is read by that builder. It is written with all of
# its fields, so no default can change its meaning.
_NODE_NAMES: dict[type[Schedule], str] = {
    nodes.Constant: "constant",
    nodes.Ramp: "ramp",
    nodes.PowerLaw: "power_law",
    nodes.Exponential: "compound",
    nodes.Table: "table",
    nodes.Piecewise: "piecewise",
    nodes.Clock: "clock",
    nodes.Paced: "paced",
    nodes.Repeat: "repeat",
}
_TYPES: dict[str, Callable[..., Schedule]] = {
    **{name: node for node, name in _NODE_NAMES.items()},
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


def to_dict(schedule: Schedule) -> dict[str, Any]:
    """The schedule's nodes as plain data, with the format version."""
    return {"lrsched": FORMAT_VERSION, **encode(as_schedule("schedule", schedule))}


def from_dict(data: Mapping[str, Any]) -> Schedule:
    """The schedule that `data` describes: `type` names a builder or node, the rest are arguments.

    >>> from_dict({"lrsched": 1, "type": "ramp", "start": 0, "end": 1, "steps": 4})
    ramp(0.0, 1.0, 4)
    """
    if isinstance(data, Mapping):
        data = scalars.with_folded_keys(data)
        check_version("lrsched", data.pop("lrsched", FORMAT_VERSION), FORMAT_VERSION)
    schedule = _Decoder().schedule(data, None, depth=1)
    schedule(0)  # Unfolds it, so that a limit is met here and not in the middle of a run.
    return schedule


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


def fingerprint(schedule: Schedule) -> str:
    import hashlib
    import json

    text = json.dumps(encode(schedule), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def encode(node: Schedule) -> dict[str, Any]:
    match node:
        case nodes.Pointwise(operation, members):
            return {"type": operation, "parts": _plain(members)}
        case nodes.Piecewise(members) if is_sequence(node) and not any(
            isinstance(member, nodes.Piecewise) for member in members
        ):
            return {"type": "sequence", "parts": _plain(members)}
        case nodes.Table(rates):
            return {"type": "table", "rates": list(rates)}
    values = ((field.name, getattr(node, field.name)) for field in fields(node))
    return {"type": _NODE_NAMES[type(node)]} | {k: _plain(v) for k, v in values if v is not None}


def _plain(value: object) -> Any:
    if isinstance(value, Schedule):
        return encode(value)
    if isinstance(value, Shape):
        return shape_to_data(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Fraction):
        return float(value) if Fraction(repr(float(value))) == value else str(value)
    return value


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
        if not isinstance(data, Mapping):
            raise ScheduleError(
                f"{shown(data)} is not a schedule; write a mapping with a type and its arguments"
            )
        arguments = scalars.with_folded_keys(data)
        if "type" not in arguments:
            raise ScheduleError(f"the key 'type' is missing, so add it; {choices(None, _TYPES)}")
        name = scalars.folded(arguments.pop("type"))
        if not isinstance(name, str) or name not in _TYPES:
            raise ScheduleError(f"type={shown(name)} is unknown; {choices(name, _TYPES)}")
        if "sizes" in arguments:
            sizes = units.as_sizes(arguments.pop("sizes"))
        parameters = _signature(_TYPES[name]).parameters
        _check_keys(name, arguments, parameters)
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


def _check_keys(
    name: str, arguments: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> None:
    for key, value in arguments.items():
        if key not in parameters:
            raise ScheduleError(
                f"{name} has no key {shown(key)} (given {shown(value)}); {choices(key, parameters)}"
            )
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ScheduleError(f"{name} needs the key {key!r}; add it")
