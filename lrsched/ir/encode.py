"""Schedules as plain data. Reading that back needs the builders, and is in `files/decode.py`."""

import hashlib
import json
from fractions import Fraction
from typing import Any

from lrsched.ir import nodes
from lrsched.ir.describe import is_sequence
from lrsched.ir.schedule import Schedule, as_schedule, fields_of
from lrsched.shapes import Shape, shape_to_data

FORMAT_VERSION = 1

# A node that shares its name with a builder is read by that builder. It is written with all of
# its fields, so no default can change its meaning.
NODE_NAMES: dict[type[Schedule], str] = {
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


def to_dict(schedule: Schedule) -> dict[str, Any]:
    """A schedule as plain data, which `from_dict` reads back and `json.dumps` accepts.

    The data holds the schedule's nodes, and not the recipe that built them, so that no default can
    change its meaning later.

    Args:
        schedule: One schedule.

    Returns:
        A dict with the format version under `"lrsched"`, the node's `"type"`, and its fields.

    Example:
        >>> import lrsched
        >>> to_dict(lrsched.warmup_linear(peak=1, total=4))
        {'lrsched': 1, 'type': 'ramp', 'start': 1.0, 'end': 0.0, 'steps': 4, 'shape': 'linear'}
    """
    return {"lrsched": FORMAT_VERSION, **encode(as_schedule("schedule", schedule))}


def fingerprint(schedule: Schedule) -> str:
    text = json.dumps(encode(schedule), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def json_text(schedule: Schedule) -> str:
    return json.dumps(encode(schedule), separators=(",", ":"))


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
    values = fields_of(node).items()
    return {"type": NODE_NAMES[type(node)]} | {k: _plain(v) for k, v in values if v is not None}


def _plain(value: object) -> Any:
    if isinstance(value, Schedule):
        return encode(value)
    if isinstance(value, Shape):
        return shape_to_data(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Fraction):
        # A decimal is written as a number, which is read back exactly. A third is written as "1/3".
        return float(value) if Fraction(repr(float(value))) == value else str(value)
    return value
