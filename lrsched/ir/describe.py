"""A schedule as text that reads like the calls that build it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from typing import Any

from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule, fields_of
from lrsched.shapes import Linear, Shape

_SIGNS = {"add": " + ", "multiply": " * "}


def describe(node: Schedule) -> str:
    match node:
        case nodes.Constant(value, steps):
            return f"constant({value!r})" if steps is None else f"constant({value!r}, {steps})"
        case nodes.Ramp(start, end, steps, shape):
            named = "" if shape == Linear() else f", {_text(shape)}"
            return f"ramp({start!r}, {end!r}, {steps}{named})"
        case nodes.Piecewise(parts, boundaries) if is_sequence(node):
            return f"sequence({_listed(parts)})"
        case nodes.Piecewise(parts, boundaries):
            pairs = list(zip((0, *boundaries), parts, strict=True))
            return f"piecewise({_listed(pairs, lambda pair: f'from {pair[0]}: {pair[1]}')})"
        case nodes.Pointwise(operation, parts) if operation in _SIGNS:
            return f"({_listed(parts, _operand, _SIGNS[operation])})"
        case nodes.Pointwise(operation, parts):
            return f"{operation}({_listed(parts, _operand)})"
    options = [
        _text(value) if key == "schedule" else f"{key}={_text(value)}"
        for key, value in fields_of(node).items()
        if value != getattr(type(node), key, MISSING)  # The class holds the defaults.
    ]
    name = "power_law" if isinstance(node, nodes.PowerLaw) else type(node).__name__.lower()
    return f"{name}({', '.join(options)})"


def is_sequence(node: nodes.Piecewise) -> bool:
    """Whether every part simply begins where the one before it ends."""
    gaps = (b - a for a, b in itertools.pairwise((0, *node.boundaries)))
    whole = all(part.total == gap for part, gap in zip(node.parts, gaps, strict=False))
    return whole and node.parts[-1].total != 0


def _text(value: object) -> str:
    if isinstance(value, Shape):
        options = ", ".join(_text(getattr(value, field.name)) for field in fields(value))
        return f"{type(value).__name__}({options})" if options else repr(value.name)
    return f"[{_listed(value)}]" if isinstance(value, tuple) else str(value)


def _operand(part: Schedule) -> str:
    bare = isinstance(part, nodes.Constant) and part.steps is None
    return repr(part(0)) if bare else describe(part)


def _listed(items: Sequence[Any], text: Callable[[Any], str] = str, between: str = ", ") -> str:
    if len(items) <= 6:
        return between.join(map(text, items))
    return between.join([*map(text, items[:3]), f"<{len(items) - 4:,} more>", text(items[-1])])
