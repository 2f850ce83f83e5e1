"""From the tree of nodes to the normal form, a flat list of pieces.

In the tree, each node reads its own clock, which its parents have shifted and scaled. Following
that at run time would round at each level, so that float32 and float64 could put a boundary at
different updates.

Lowering walks the tree once instead. It hands each node a `_Window`: the positions at which the
node applies, and its clock as an exact linear function of the position. Shifts and scales so end up
in the leaves' numbers, and every boundary becomes an integer position. Evaluators then find pieces,
stairs and cycles with integers alone, and their cost does not depend on how the schedule was
nested.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from lrsched.errors import ScheduleError
from lrsched.ir import formulas, nodes
from lrsched.ir.lowered import Lowered
from lrsched.ir.schedule import Schedule
from lrsched.ir.terms import (
    Call,
    Cycles,
    Divided,
    Label,
    Lookup,
    Pieces,
    Stairs,
    Term,
    python_curve,
)
from lrsched.numeric.limits import LARGEST_VALUE, LAST_COUNT, LAST_POSITION
from lrsched.numeric.scalars import Exact

Run: TypeAlias = list[tuple[int, Call]]  # Each term with the position where it takes over.

_HOLD = Label("constant")
_INT64_ROOM = 2**62
_ROOT_LAWS = {0.5: formulas.root_law, -0.5: formulas.inverse_root_law}


def lower(schedule: Schedule) -> Lowered:
    """The pieces of a schedule.

    If their integers could overflow int64 before position 2**53, arrays get a second set of pieces,
    which reaches only as far as Optax counts.
    """
    pieces, fits_int64 = _up_to(schedule, LAST_POSITION)
    if fits_int64:
        return Lowered(pieces, pieces, LAST_POSITION)
    shorter, fits_int64 = _up_to(schedule, LAST_COUNT)
    return Lowered(pieces, shorter, LAST_COUNT if fits_int64 else -1)


def _up_to(schedule: Schedule, last: int) -> tuple[Pieces, bool]:
    """The pieces for the positions from 0 to `last`, and whether their integers fit int64."""
    lowering = _Lowering()
    run = lowering.run(schedule, _Window(1, 0, 0, last + 1))
    return _pieces(run), lowering.fits_int64


class _Window(NamedTuple):
    """The positions `first <= k < stop`, at which a node's clock reads `scale * k + shift`."""

    scale: Exact
    shift: Exact
    first: int
    stop: int

    def reaches(self, x: Exact) -> Exact:
        """The position, maybe between two integers, at which the clock reads `x`."""
        return x - self.shift if self.scale == 1 else Fraction(x - self.shift) / self.scale

    def part(self, begin: Exact, end: Exact | None) -> "_Window":
        """The positions that read from `begin` up to `end`, on a clock that restarts there."""
        first = max(self.first, math.ceil(self.reaches(begin)))
        stop = self.stop if end is None else min(self.stop, math.ceil(self.reaches(end)))
        return _Window(self.scale, self.shift - begin, first, stop)

    def mapped(self, scale: Exact, shift: Exact = 0) -> "_Window":
        """The same positions, on an inner clock that reads `scale * x + shift`."""
        if not 1e-24 < self.scale * scale < 1e24:
            raise ScheduleError("nested clocks change the speed by over 1e24; use smaller scales")
        return self._replace(scale=self.scale * scale, shift=self.shift * scale + shift)

    def origin(self) -> tuple[int, Exact]:
        """The first position at or after the clock's 0, and how far past that 0 it lies.

        Formulas measure from there. A position too far below 0 for int64 is moved up, and the
        distance grows to match.
        """
        begin = self.reaches(0)
        first = max(math.ceil(begin), -_INT64_ROOM // 2)
        return first, first - begin

    def cut(self, run: Run) -> Run:
        """The pieces of a run that apply at one or more of these positions."""
        stops = [start for start, _ in run[1:]] + [self.stop]
        return [
            (max(start, self.first), term)
            for (start, term), stop in zip(run, stops, strict=True)
            if max(start, self.first) < min(stop, self.stop)
        ]


class _Lowering:
    """One walk over a tree, which notes whether any clock's integers outgrow int64."""

    def __init__(self) -> None:
        self.fits_int64 = True

    def run(self, node: Schedule, window: _Window) -> Run:
        """The pieces of a node over the positions of a window."""
        if window.first >= window.stop:
            return []
        match node:
            case nodes.Constant(value):
                return [(window.first, _constant(value))]
            case nodes.Ramp():
                return window.cut(_ramp(node, window))
            case nodes.PowerLaw():
                return window.cut(_power_law(node, window))
            case nodes.Exponential():
                return window.cut(_exponential(node, window))
            case nodes.Table(rates):
                inside = window.part(0, len(rates))
                lookup = self._divided(Stairs, 1, inside, Lookup(rates), Label("table"))
                held = math.ceil(window.reaches(len(rates)))
                return window.cut([(window.first, lookup), (held, _constant(rates[-1]))])
            case nodes.Piecewise(parts, boundaries):
                spans = zip(parts, (0, *boundaries), (*boundaries, None), strict=True)
                return _chain(self.run(part, window.part(begin, end)) for part, begin, end in spans)
            case nodes.Clock(inner, scale, shift, stair):
                window = window.mapped(scale, shift)
                return self._stairs(inner, stair, window) if stair else self.run(inner, window)
            case nodes.Paced(inner):
                ends = [*(update for update, _ in node.batches[1:]), None]
                return _chain(
                    self.run(inner, window.part(update, end).mapped(size, consumed))
                    for (update, consumed, size), end in zip(node.stretches(), ends, strict=True)
                )
            case nodes.Pointwise(operation, parts):
                return self._fold(operation, [self.run(part, window) for part in parts])
            case nodes.Repeat():
                return self._repeat(node, window)
        raise ScheduleError(
            f"{type(node).__name__} is not a node; make schedules with the builders"
        )

    def _divided(
        self, kind: type[Divided], period: Exact, window: _Window, inner: Term, label: Label
    ) -> Call:
        scale, shift, unit = numbers = _in_integers(window, period)
        if scale * window.stop + abs(shift) + unit >= _INT64_ROOM:
            self.fits_int64 = False
        return kind(kind.FORMULA, numbers, (inner,), label)

    def _stairs(self, inner: Schedule, stair: Exact, window: _Window) -> Run:
        """The pieces of `inner`, with its clock rounded down to a multiple of `stair`.

        `inner` is lowered with one position for each stair. Each of its pieces is then moved to the
        update at which its first stair begins, and wrapped in a term that counts the stairs.
        """
        scale, shift, unit = _in_integers(window, stair)
        first, last = ((scale * k + shift) // unit for k in (window.first, window.stop - 1))
        if last >= _INT64_ROOM:
            self.fits_int64 = False
        run = []
        for index, term in self.run(inner, _Window(stair, 0, first, last + 1)):
            run.append((math.ceil(window.reaches(index * stair)), term))
        run = window.cut(run)
        stops = [start for start, _ in run[1:]] + [window.stop]
        labels: dict[Label, Label] = {}
        for i, ((start, term), stop) in enumerate(zip(run, stops, strict=True)):
            if term.formula is not formulas.constant:
                label = labels.setdefault(term.label, Label(f"{term.label.name} in stairs"))
                span = window._replace(stop=stop)
                run[i] = start, self._divided(Stairs, stair, span, term, label)
        return run

    def _repeat(self, node: nodes.Repeat, window: _Window) -> Run:
        """The pieces of all cycles, and of the value that holds after the last.

        Equal cycles are one term, times stairs of the gain. Cycles of different lengths have no
        common period, so each is lowered by itself.
        """
        gains = nodes.Exponential(1.0, node.gain)
        run: Run = []
        if node.growth == 1:
            cycles, during = node.times, window.part(0, node._length)
            if during.first < during.stop:
                stairs = self._stairs(gains, 1, during.mapped(Fraction(1, node.period)))
                run = self._gained([(during.first, self._cycles(node, during))], stairs)
        else:
            # Endless cycles are unfolded up to 2**53 on their own clock, and hold from there.
            cycles, during = 0, window.part(0, 0)
            end: Exact = 0
            for stretch in node.stretches():
                begin, end = end, end + node.period * stretch
                during = window.part(begin, end)
                if during.first < during.stop:
                    one = self.run(node.schedule, during.mapped(1 / Fraction(stretch)))
                    run += self._gained(
                        one, [(during.first, _constant(self._value(gains, cycles)))]
                    )
                cycles += 1
        if cycles is not None and during.stop < window.stop:
            last = self._value(node.schedule, node.period) * self._value(gains, cycles - 1)
            run.append((max(during.stop, window.first), _constant(min(last, LARGEST_VALUE))))
        return run

    def _cycles(self, node: nodes.Repeat, window: _Window) -> Call:
        """Equal cycles as one term. The cycle is lowered with one position for each tick."""
        unit = _in_integers(window, node.period)[2]
        cycle = _pieces(self.run(node.schedule, _Window(Fraction(node.period, unit), 0, 0, unit)))
        return self._divided(Cycles, node.period, window, cycle, Label("cycles"))

    def _gained(self, run: Run, gains: Run) -> Run:
        unchanged = len(gains) == 1 and gains[0][1] == _constant(1.0)
        return run if unchanged else self._fold("multiply", [run, gains])

    def _value(self, node: Schedule, x: Exact) -> float:
        """A node's value where its own clock reads `x`."""
        [(_, term)] = self.run(node, _Window(1, x, 0, 1))
        return float(python_curve(term)(0))

    def _fold(self, operation: str, runs: Sequence[Run]) -> Run:
        """Combine runs piece by piece, as a balanced tree so that it stays shallow."""
        if len(runs) == 1:
            return runs[0]
        half = (len(runs) + 1) // 2
        left, right = (
            dict(self._fold(operation, runs[:half])),
            dict(self._fold(operation, runs[half:])),
        )
        starts = sorted(left.keys() | right.keys())
        run: Run = []
        labels: dict[tuple[Label, Label], Label] = {}
        a, b = left[starts[0]], right[starts[0]]
        for start in starts:
            a, b = left.get(start, a), right.get(start, b)
            # A curve that is combined with a constant keeps its name, as half a cosine is a cosine.
            if _HOLD in (a.label, b.label):
                label = b.label if a.label is _HOLD else a.label
            else:
                label = labels.setdefault((a.label, b.label), Label(operation))
            term = Call(formulas.POINTWISE[operation], (), (a, b), label)
            if a.formula is b.formula is formulas.constant:
                term = _constant(python_curve(term)(start), label)
            run.append((start, term))
        return run


def _chain(runs: Iterable[Run]) -> Run:
    return list(itertools.chain.from_iterable(runs))


def _pieces(run: Run) -> Pieces:
    starts, terms = zip(*run, strict=True)
    return Pieces(starts, terms)


def _in_integers(window: _Window, period: Exact) -> tuple[int, int, int]:
    """Integers such that the clock reads `(scale * k + shift) / unit` periods."""
    scale, shift = Fraction(window.scale) / period, Fraction(window.shift) / period
    unit = math.lcm(scale.denominator, shift.denominator)
    return int(scale * unit), int(shift * unit), unit


def _constant(value: float, label: Label = _HOLD) -> Call:
    return Call(formulas.constant, (value,), (), label)


def _ramp(node: nodes.Ramp, window: _Window) -> Run:
    """A ramp as three pieces: its start, its inside and its end.

    The two edges are constants of their own, so they are exact whatever the shape and float type.
    """
    if node.start == node.end:
        return [(window.first, _constant(node.end))]
    begin, finish = window.reaches(0), window.reaches(node.steps)
    label = Label(node.shape.name, node.shape, math.ceil(finish))
    first, lead = window.origin()
    last = max(min(math.floor(finish), _INT64_ROOM // 2), first)
    low, high = sorted((node.start, node.end))
    # Rounding must not let `low + span` exceed the ramp's higher end.
    span = high - low if low + (high - low) <= high else math.nextafter(high - low, 0)
    ahead, behind = node.shape._weights()
    numbers = (first, last, float(lead), float(finish - last), float(finish - begin), low, span)
    inside = Call(
        formulas.ramp(ahead if node.start > node.end else behind),
        (*numbers, *node.shape._numbers(node.start, node.end)),
        (),
        label,
    )
    held = math.ceil(finish)
    return [
        (min(first, held), _constant(node.start, label)),
        (min(first + (lead == 0), held), inside),
        (held, _constant(node.end)),
    ]


def _power_law(node: nodes.PowerLaw, window: _Window) -> Run:
    if node.start == 0 or node.exponent == 0:
        return [(window.first, _constant(node.start))]
    first, lead = window.origin()
    timescale = Fraction(node.timescale) / window.scale
    numbers = (first, float(lead + timescale), float(timescale), node.start)
    if root := _ROOT_LAWS.get(node.exponent):
        term = Call(root, numbers, (), Label("power law"))
    else:
        term = Call(formulas.power_law, (*numbers, node.exponent), (), Label("power law"))
    if node.exponent < 0:
        return [(first, term)]
    # The number of timescales after which the value reaches its limit. 300 avoids an overflow.
    room = math.expm1(min(_log_room(node.start) / node.exponent, 300))
    return _saturating(first, term, window, node.timescale * room, node.start)


def _exponential(node: nodes.Exponential, window: _Window) -> Run:
    if node.start == 0 or node.gamma == 1:
        return [(window.first, _constant(node.start))]
    first, lead = window.origin()
    if node.gamma == 0:
        return [(first, _constant(node.start)), (first + (lead == 0), _constant(0.0))]
    log_gamma = math.log(node.gamma)
    # A steep decay magnifies any error in the exponent. As a ratio of whole numbers, the exponent
    # is rounded only once.
    unit = _in_integers(window, 1)[2]
    unit = unit if unit < 2**32 else 1
    speed = window.scale * unit
    numbers = (
        first,
        float(speed),
        float(lead * speed),
        float(unit),
        node.start,
        node.gamma,
        log_gamma,
    )
    term = Call(formulas.exponential, numbers, (), Label("exponential"))
    if node.gamma < 1:
        return [(first, term)]
    return _saturating(first, term, window, _log_room(node.start) / log_gamma, node.start)


def _log_room(start: float) -> float:
    """The log of how far a value may grow. The factor itself must fit float32 too."""
    return math.log(LARGEST_VALUE / max(start, 1e-8))


def _saturating(first: int, term: Call, window: _Window, until: float, start: float) -> Run:
    """A growing term, then the constant that it stops at once its clock has passed `until`."""
    held = max(math.floor(window.reaches(Fraction(until))) + 1, first)
    return [
        (first, term),
        (held, _constant(min(start * math.exp(_log_room(start)), LARGEST_VALUE))),
    ]
