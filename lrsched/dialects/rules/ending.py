"""Where an imported schedule's run ends, and the one rule for what it does after that."""

from lrsched import units
from lrsched.builders.parts import constant, piecewise
from lrsched.errors import ScheduleError
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric.limits import MAX_TABLE
from lrsched.numeric.scalars import Exact


def held(schedule: Schedule, total: int | None) -> Schedule:
    """Updates 0 to `total - 1` as they are, and then `min(s(total - 1), s(total))` for ever.

    Parts that the run never reaches are dropped, and constant parts get their lengths, so that
    the result reads as a plain sequence wherever it is one. Without a total, nothing changes.

    >>> from lrsched import ramp
    >>> held(piecewise([(0, ramp(0, 1, 2)), (2, constant(1)), (9, constant(0))]), 5)
    sequence(ramp(0.0, 1.0, 2), constant(1.0, 3))
    """
    if total is None:
        return schedule
    final = min(schedule(total - 1), schedule(total))
    hold = (total, constant(final, 0))
    cut = piecewise([(0, schedule), hold])
    assert isinstance(cut, nodes.Piecewise)
    placed: list[tuple[Exact, Schedule]] = []
    for begin, end, part in zip((0, *cut.boundaries), cut.boundaries, cut.parts, strict=False):
        if isinstance(part, nodes.Constant) and (end - begin).denominator == 1:
            part = constant(part.value, int(end - begin))
        placed.append((begin, part))
    run = piecewise(placed)
    if run.total is None or run.total > total or run(run.total) != final:
        return piecewise([*placed, hold])
    if run.total < total:
        return piecewise([*placed, (run.total, constant(final, total - run.total))])
    return run


def table_length(total: object) -> int:
    """`total`, checked before any time is spent on filling a table."""
    length = units.length("total", total, least=1)
    if length > MAX_TABLE:
        raise ScheduleError(
            f"total={length} is over the limit of {MAX_TABLE:,} rates in a table; "
            "write the schedule with the builders"
        )
    return length
