"""A helper for rules in which an earlier phase takes precedence over a later one."""

from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.scalars import Exact


def not_before(first: Exact, begin: Exact, part: Schedule) -> tuple[Exact, Schedule]:
    """A place for `piecewise`: the part counts from `begin`, but applies only from `first` on.

    >>> from lrsched import ramp
    >>> at, part = not_before(3, 2, ramp(4, 0, 4))
    >>> at, part(0)
    (3, 3.0)
    """
    return (begin, part) if begin >= first else (first, nodes.Clock(part, shift=first - begin))
