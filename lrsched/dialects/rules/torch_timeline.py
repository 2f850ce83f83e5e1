"""The rates that torch's schedulers give when they share a parameter group.

SequentialLR and ChainedScheduler look like a concatenation and a product, but they are not: members
change the rate that they find, a milestone resets it, and a constructor may step its members.
Simulating every update would be exact, but would give a table and no formula. So the run is cut
into stretches in which the same schedulers act. One step of their recurrences crosses each cut, and
their closed forms go on from the rate that it leaves. Only a stretch without a closed form is
simulated into a table.

`k` counts the run's updates, and `j` one scheduler's own steps.
"""

import functools
import itertools
import operator
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lrsched.builders.parts import constant, piecewise, repeat
from lrsched.dialects.rules.ending import table_length
from lrsched.dialects.rules.torch_rules import CosineAnnealingLR, ExponentialLR, Leaf, Overwriting
from lrsched.errors import MissingTotalError, QuirkWarning, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule

_MAX_STRETCHES = 1_000


@dataclass
class Chained:
    members: list["Tree"]


@dataclass
class Sequential:
    members: list["Tree"]
    milestones: list[int]
    initial_lr: float

    def __post_init__(self) -> None:
        if len(self.milestones) != len(self.members) - 1:
            raise ScheduleError(
                f"milestones={shown(self.milestones)} does not fit {len(self.members)} "
                "schedulers; give one between each two"
            )
        if self.milestones != sorted(self.milestones):
            raise ScheduleError(f"milestones={shown(self.milestones)} is out of order; sort it")
        for i in range(self.opening + 1, len(self.members)):
            if not isinstance(self.members[i], Leaf):
                raise ScheduleError(
                    f"schedulers[{i}] is itself made of schedulers, and torch raises "
                    "NotImplementedError at its milestone; list its members here instead"
                )

    @property
    def opening(self) -> int:
        """The index of the member that acts at update 0. A milestone at 0 skips a member."""
        return bisect_right(self.milestones, 0)


Tree: TypeAlias = Leaf | Chained | Sequential


class _Move(NamedTuple):
    """What one scheduler does for one update."""

    leaf: Leaf
    j: int
    restarts: bool = False  # Whether a SequentialLR hands over to it at this update.


class _Stretch(NamedTuple):
    rates: Schedule
    steps: int | None  # None if it lasts for ever.


def timeline(scheduler: Tree, lr: float, total: int | None) -> Schedule:
    """The rates for an optimizer built with `lr`: for ever, or at least through update `total`."""
    return continued(scheduler, _built(scheduler, lr), total)


def continued(scheduler: Tree, rate: float, total: int | None) -> Schedule:
    """As `timeline`, from the `rate` that the constructors left for update 0."""
    cuts = sorted({*_milestones(scheduler), *([] if total is None else [total + 1])})
    placed: list[tuple[int, Schedule]] = []
    remarks: dict[str, None] = {}  # The warnings to give, in order and once each.
    k = 0
    while len(placed) < _MAX_STRETCHES:
        moves = _moves(scheduler, k)
        room = next((cut - k for cut in cuts if cut > k), None)
        rates, steps = _stretch(_effective(moves), rate, room)
        placed.append((k, rates))
        applied = steps if total is None else min(steps or total, total - k)
        remarks.update(dict.fromkeys(_remarks(moves, k, applied)))
        if steps is None or (total is not None and k + steps > total):
            for remark in remarks:
                warn(QuirkWarning, remark)
            return piecewise(placed)
        k += steps
        rate = _apply(_moves(scheduler, k), rates(steps - 1))
    raise MissingTotalError(
        f"these schedulers change course over {_MAX_STRETCHES:,} times; "
        "pass total=, the number of updates in the run, or a smaller one"
    )


def _built(scheduler: Tree, rate: float) -> float:
    """The rate after the constructors, which are taken to run in the order of the lists."""
    match scheduler:
        case Chained(members):
            return functools.reduce(lambda rate, member: _built(member, rate), members, rate)
        case Sequential(members, _, initial_lr):
            first = members[scheduler.opening]
            if isinstance(first, Leaf):
                return first.build(initial_lr)
            return _apply(_moves(first, 0, lead=1), initial_lr)
    return scheduler.build(rate)


def _moves(scheduler: Tree, k: int, lead: int = 0) -> list[_Move]:
    """The schedulers that act for update `k`, in order.

    A SequentialLR's constructor steps its first member once. If that member is a SequentialLR too,
    it meets its milestones one update early. `lead` counts those extra steps.
    """
    match scheduler:
        case Chained(members):
            return [move for member in members for move in _moves(member, k, lead)]
        case Sequential(members, milestones):
            index = bisect_right(milestones, k + lead)
            member = members[index]
            if index == scheduler.opening or not isinstance(member, Leaf):
                return _moves(member, k, lead + 1)
            since = milestones[index - 1] - lead
            return [_Move(member, k - max(since, 0), restarts=k == since)]
    return [_Move(scheduler, k)]


def _milestones(scheduler: Tree, lead: int = 0) -> Iterator[int]:
    if isinstance(scheduler, Sequential):
        yield from (milestone - lead for milestone in scheduler.milestones)
        lead += 1
    if not isinstance(scheduler, Leaf):
        for member in scheduler.members:
            yield from _milestones(member, lead)


def _apply(moves: list[_Move], rate: float) -> float:
    for leaf, j, restarts in moves:
        rate = leaf.restart() if restarts else leaf.step(rate, j)
    return rate


def _effective(moves: list[_Move]) -> list[_Move]:
    """The moves that affect later updates: unfinished, and not followed by an `Overwriting` one."""
    last_write = max((i for i, m in enumerate(moves) if isinstance(m.leaf, Overwriting)), default=0)
    return [m for m in moves[last_write:] if m.leaf.finished is None or m.j + 1 < m.leaf.finished]


def _stretch(moves: list[_Move], rate: float, room: int | None) -> _Stretch:
    """The rates from `rate` on, and the number of updates that they cover, at most `room`."""
    if not moves:
        return _Stretch(constant(rate), room)
    cosines = [(m.leaf, m.j) for m in moves if isinstance(m.leaf, CosineAnnealingLR)]
    head, j, _ = moves[0]
    if len(moves) > 1:
        # The closed forms multiply only if each scheduler does nothing but scale the rate.
        if isinstance(head, Overwriting) or len(cosines) > 1 or any(c.floor for c, _ in cosines):
            return _stepped(moves, rate, room)
    elif isinstance(head, Overwriting) and head.curve(j) != rate:
        return _Stretch(constant(rate), 1)  # It returns to its own curve at the next step.
    factors = [leaf.onward(1.0, at) for leaf, at, _ in moves[1:]]
    rates = functools.reduce(operator.mul, factors, head.onward(rate, j))
    if not cosines:
        return _Stretch(rates, room)
    [(cosine, j)] = cosines
    until_rise = cosine.until_rise(j)
    if until_rise is None or (len(moves) == 1 and cosine.on_course(rate, j)):
        return _Stretch(rates, room)
    # A cosine's rise from its trough does not depend on the wave before. If the other schedulers
    # apply the same factor at every step, all later waves are equal, and one `repeat` covers them.
    steady = all(leaf is cosine or isinstance(leaf, ExponentialLR) for leaf, _, _ in moves)
    if steady and until_rise == 2 * cosine.half:
        again = _apply([_Move(r, at + until_rise) for r, at, _ in moves], rates(until_rise - 1))
        if again == rate:
            return _Stretch(repeat(rates, period=until_rise), room)
    if room is None and not steady and all(m.leaf.finished is None for m in moves):
        raise _no_formula()
    return _Stretch(rates, min(until_rise, room or until_rise))


def _stepped(moves: list[_Move], rate: float, room: int | None) -> _Stretch:
    """A table from the recurrences, up to where one of the schedulers has finished."""
    limits = [leaf.finished - 1 - j for leaf, j, _ in moves if leaf.finished is not None]
    steps = min([*limits, room] if room else limits, default=None)
    if steps is None:
        raise _no_formula()
    rates = itertools.accumulate(
        range(1, table_length(steps)),
        lambda rate, ahead: _apply([_Move(leaf, j + ahead) for leaf, j, _ in moves], rate),
        initial=rate,
    )
    return _Stretch(nodes.Table(tuple(rates)), steps)


def _remarks(moves: list[_Move], k: int, steps: int | None) -> Iterator[str]:
    """The warnings for a stretch that begins at update `k` and is applied for `steps` updates."""
    for leaf, j, _ in moves:
        if leaf.quirk:
            yield leaf.quirk
        turn = leaf.climbs_after
        if turn is not None and (steps is None or j + steps - 1 > turn):
            yield (
                f"the cosine reaches its floor at update {float(k - j + turn):.15g} and then "
                "climbs back, as it does in torch; if the run ends there, pass that as total="
            )


def _no_formula() -> ScheduleError:
    return MissingTotalError(
        "this chain of schedulers has no formula, so it needs a table; "
        "pass total=, the number of updates in the run"
    )
