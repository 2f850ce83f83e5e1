"""The simple reasons for which two schedules differ: a shift, a factor, or only their ends.

Trying every shift would take too long, so the candidates are the small shifts and those that line
up two edges. Spot checks discard most of them. A cause is named only after a check of the whole
curve.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lrsched.builders.edits import shift
from lrsched.errors import ScheduleError
from lrsched.ir.compare import apart, first_difference
from lrsched.ir.outline import edges
from lrsched.ir.schedule import Schedule, lowered

_SMALL_SHIFTS = range(1, 17)
_SPOT_CHECKS = 32
_FULL_CHECKS = 4


class Tolerance(NamedTuple):
    """Rates are equal if they are within either of these."""

    relative: float
    absolute: float


@dataclass(frozen=True)
class Cause:
    """One explanation of a difference. The docstring of `diff` says what `amount` means."""

    kind: Literal["shifted", "scaled", "past_end"]
    amount: float


def find_causes(
    a: Schedule, b: Schedule, first: int, updates: int, tolerance: Tolerance
) -> Iterator[Cause]:
    """The causes that hold over `updates`, for schedules that part at update `first`."""
    totals = [s.total for s in (a, b) if s.total]
    if totals and first >= min(totals):
        yield Cause("past_end", min(totals))
    if first >= updates:
        return
    spots = [first, *(updates * i // _SPOT_CHECKS for i in range(_SPOT_CHECKS))]

    def lagging_and_ahead(n: int) -> tuple[Schedule, Schedule]:
        return (a, b) if n > 0 else (b, a)

    def is_likely(n: int) -> bool:
        (base, ahead), by = lagging_and_ahead(n), abs(n)
        inside = (k for k in (first - by, *spots) if 0 <= k < updates - by)
        return not any(apart(base(k + by), ahead(k), *tolerance) for k in inside)

    leads = sorted([*_leads(a, b, updates), *(-n for n in _leads(b, a, updates))], key=abs)
    # Nearly periodic schedules have thousands of likely shifts, and a full check reads every part.
    for n in itertools.islice(filter(is_likely, leads), _FULL_CHECKS):
        if _runs_ahead(*lagging_and_ahead(n), abs(n), updates, tolerance):
            yield Cause("shifted", n)
            break
    highest = max(spots, key=a)
    if a(highest) and b(highest):
        factor = b(highest) / a(highest)
        with suppress(ScheduleError):  # The factor, or one more node, is over a limit.
            if not any(apart(factor * a(k), b(k), *tolerance) for k in spots) and (
                first_difference(a * factor, b, updates - 1, *tolerance) is None
            ):
                yield Cause("scaled", float(f"{factor:.14g}"))


def _leads(base: Schedule, ahead: Schedule, updates: int) -> list[int]:
    """Shifts that would line up an edge of `ahead` with an edge of `base`, or with its level."""
    theirs = edges(ahead, updates)
    anchors = {*theirs[:4], theirs[-1]}
    ours = edges(base, 2 * updates)
    leads = {edge - anchor for edge in ours for anchor in anchors}
    tail = range(lowered(base).pieces.starts[-1], 2 * updates)
    leads.add(tail.start - lowered(ahead).pieces.starts[-1])
    for anchor in anchors:  # An endless decay has no edges, but passes each level once.
        reached = tail.start + bisect_left(tail, -ahead(anchor), key=lambda k: -base(k)) - anchor
        leads |= {reached - 1, reached}
    # A longer shift would leave most of the run out of the comparison.
    return [n for n in {*leads, *_SMALL_SHIFTS} if 0 < n <= updates // 2]


def _runs_ahead(
    base: Schedule, ahead: Schedule, n: int, updates: int, tolerance: Tolerance
) -> bool:
    def same(x: Schedule, y: Schedule) -> bool:
        return first_difference(x, y, updates - 1 - n, *tolerance) is None

    with suppress(ScheduleError):  # One more node is over a limit.
        moved = shift(base, n)
        # A shift that leaves either as it is (a level line, whole cycles) explains nothing.
        return same(moved, ahead) and not same(moved, base) and not same(shift(ahead, n), ahead)
    return False
