"""The node kinds. Builders, edits and dialects compose these and never add one.

Lowering and the file format need a case for each kind, so there are few, and every recipe is a tree
of them. Each node checks its fields when it is built.

Each docstring defines its node's value at `x`, the reading of the node's own clock. At the root
that is the position; below a `Clock` or a fractional boundary it may fall between integers.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeGuard, TypeVar, dataclass_transform

from lrsched import units
from lrsched.errors import ScheduleError, choices, shown
from lrsched.ir.formulas import POINTWISE
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.numeric import scalars
from lrsched.numeric.limits import LARGEST_VALUE, LAST_POSITION, MAX_GROWING_CYCLES, MAX_TABLE
from lrsched.numeric.scalars import Exact
from lrsched.shapes import Linear, Shape, as_shape

_Kind = TypeVar("_Kind", bound=type[Schedule])


@dataclass_transform(frozen_default=True)
def _node(kind: _Kind) -> _Kind:
    """A frozen dataclass that does not show as one. `__match_args__` names its fields.

    OmegaConf and Lightning take any dataclass apart, as if it were a config or a batch.
    """
    dataclass(frozen=True, repr=False)(kind)
    delattr(kind, "__dataclass_fields__")
    return kind


@_node
class Constant(Schedule):
    """`value`."""

    value: float
    steps: int | None = None

    def __post_init__(self) -> None:
        steps = None if self.steps is None else scalars.whole("steps", self.steps)
        self._finish(steps, value=scalars.non_negative("value", self.value), steps=steps)


@_node
class Ramp(Schedule):
    """`start` at 0, `end` from `steps` on, and the shape between them."""

    start: float
    end: float
    steps: int
    shape: Shape = Linear()

    def __post_init__(self) -> None:
        start, end = (
            scalars.non_negative("start", self.start),
            scalars.non_negative("end", self.end),
        )
        steps, shape = scalars.whole("steps", self.steps), as_shape(self.shape)
        shape._numbers(start, end)  # Some shapes refuse some ends.
        self._finish(steps, start=start, end=end, steps=steps, shape=shape)


@_node
class PowerLaw(Schedule):
    """`start * (1 + x / timescale) ** exponent`."""

    start: float
    timescale: float
    exponent: float

    def __post_init__(self) -> None:
        self._finish(
            None,
            start=scalars.non_negative("start", self.start),
            timescale=scalars.between("timescale", self.timescale, 1e-12, 1e20),
            exponent=scalars.between("exponent", self.exponent, -100, 100),
        )


@_node
class Exponential(Schedule):
    """`start * gamma ** x`."""

    start: float
    gamma: float

    def __post_init__(self) -> None:
        self._finish(
            None,
            start=scalars.non_negative("start", self.start),
            gamma=scalars.non_negative("gamma", self.gamma),
        )


@_node
class Table(Schedule):
    """`rates[floor(x)]`, and the last of them past the end."""

    rates: tuple[float, ...]

    def __post_init__(self) -> None:
        rates = items("rates", self.rates)
        if len(rates) > MAX_TABLE:
            raise ScheduleError(
                f"a table of {len(rates):,} rates is over the limit of {MAX_TABLE:,}; use a formula"
            )
        rates = tuple(
            rate + 0.0
            if type(rate) is float and 0 <= rate <= LARGEST_VALUE
            else scalars.non_negative(f"rates[{i}]", rate)
            for i, rate in enumerate(rates)
        )
        self._finish(len(rates), rates=rates)


@_node
class Piecewise(Schedule):
    """`parts[0](x)`, then `parts[i](x - boundaries[i - 1])` from each boundary on."""

    parts: tuple[Schedule, ...]
    boundaries: tuple[Exact, ...]

    def __post_init__(self) -> None:
        parts = tuple(as_schedule("a part", part) for part in items("parts", self.parts))
        boundaries = tuple(
            scalars.exact_position("a boundary", at) for at in items("boundaries", self.boundaries)
        )
        if len(boundaries) != len(parts) - 1:
            raise ScheduleError(
                f"{len(parts)} parts have {len(boundaries)} boundaries; give one between each two"
            )
        for before, after in itertools.pairwise((0, *boundaries)):
            if after <= before:
                raise ScheduleError(f"boundary {after} does not come after {before}; sort them")
        tail = parts[-1]._length
        length = None if tail is None else boundaries[-1] + tail
        self._finish(length, parts, parts=parts, boundaries=boundaries)


@_node
class Clock(Schedule):
    """`schedule(scale * x + shift)`, the argument rounded down to a multiple of any `stair`."""

    schedule: Schedule
    scale: Exact = 1
    shift: Exact = 0
    stair: Exact | None = None

    def __post_init__(self) -> None:
        length = as_schedule("schedule", self.schedule)._length
        scale, shift = _above_zero("scale", self.scale), scalars.exact_position("shift", self.shift)
        stair = None if self.stair is None else _above_zero("stair", self.stair)
        if length is not None:
            # With stairs, the end is reached only at the first whole stair at or past it.
            length = length if stair is None else -(-length // stair) * stair
            length = Fraction(max(length - shift, 0)) / scale
        self._finish(length, [self.schedule], scale=scale, shift=shift, stair=stair)


@_node
class Paced(Schedule):
    """`schedule(consumed)`, where `batches` pairs an update with what each consumes from it on."""

    schedule: Schedule
    batches: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        needed = as_schedule("schedule", self.schedule)._length
        vars(self)["batches"] = _batch_table(self.batches)
        length: Exact | None = None
        for update, consumed, size in self.stretches():
            if needed is not None and consumed <= needed:
                length = update + Fraction(needed - consumed) / size
        self._finish(length, [self.schedule], copies=len(self.batches))

    def stretches(self) -> Iterable[tuple[int, int, int]]:
        """For each batch size: its first update, what was consumed before that, and the size."""
        since, consumed, size = 0, 0, 0
        for update, next_size in self.batches:
            since, consumed, size = update, consumed + (update - since) * size, next_size
            yield since, consumed, size


@_node
class Pointwise(Schedule):
    """The sum, product, minimum or maximum of the parts, which all read the same clock."""

    operation: str
    parts: tuple[Schedule, ...]

    def __post_init__(self) -> None:
        if self.operation not in POINTWISE:
            raise ScheduleError(
                f"operation={shown(self.operation)}: {choices(self.operation, POINTWISE)}"
            )
        parts: list[Schedule] = []
        for part in items("parts", self.parts):
            if isinstance(part, Pointwise) and part.operation == self.operation:
                parts += part.parts
            elif callable(part):
                parts.append(as_schedule("a part", part))
            else:
                parts.append(Constant(part))
        # A bare number has no length of its own: half of a schedule ends when the schedule does.
        timed = [p._length for p in parts if not (isinstance(p, Constant) and p.steps is None)]
        ends = [length for length in timed if length is not None]
        length = max(ends) if ends and len(ends) == len(timed) else None
        self._finish(length, parts, parts=tuple(parts))


@_node
class Repeat(Schedule):
    """Cycle `i` is the first `period` of `schedule`, stretched `growth ** i`, times `gain ** i`.

    After `times` cycles it holds what the last one reached.
    """

    schedule: Schedule
    period: int
    times: int | None = None
    growth: Exact = 1
    gain: float = 1.0

    def __post_init__(self) -> None:
        as_schedule("schedule", self.schedule)
        period = scalars.whole("period", self.period, least=1)
        times = None if self.times is None else scalars.whole("times", self.times, least=1)
        growth = scalars.exact("growth", self.growth)
        scalars.between("growth", growth, 1e-3, 1e3)
        if growth < 1 and times is None:
            raise ScheduleError(
                f"growth={shown(self.growth)} makes the cycles shrink to nothing; give times too"
            )
        vars(self).update(period=period, times=times, growth=growth)
        stretches = [times or 0] if growth == 1 else list(self.stretches())
        length = None if times is None else period * sum(stretches)
        copies = len(stretches) + (times is not None)  # One more gives the final value.
        self._finish(length, [self.schedule], copies, gain=scalars.non_negative("gain", self.gain))

    def stretches(self) -> Iterable[Exact]:
        """`growth ** i` for each cycle that starts by the last position."""
        stretch: Exact = 1
        begin: Exact = 0
        for cycle in range(LAST_POSITION if self.times is None else self.times):
            if cycle == MAX_GROWING_CYCLES or stretch < 1e-9:
                raise ScheduleError(
                    f"growth={float(self.growth):g} reaches the limit on cycles of different "
                    f"lengths after {cycle:,}; give fewer times, or a growth further above 1"
                )
            yield stretch
            begin += self.period * stretch
            if begin > LAST_POSITION:
                return
            stretch *= self.growth
            if stretch.denominator > 2**128:  # Keeps the fractions from growing without bound.
                stretch = Fraction(math.floor(stretch * 2**128), 2**128)


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether this is a sequence other than text. Config systems have list types of their own."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def items(key: str, value: Any) -> tuple[Any, ...]:
    """The members of a list that may not be empty."""
    try:
        members = () if isinstance(value, str | bytes | Mapping) else tuple(value)
    except TypeError:
        members = ()
    if not members:
        raise ScheduleError(f"{key}={shown(value)} has no items; give a list of one or more")
    return members


def _above_zero(key: str, value: object) -> Exact:
    number = scalars.exact_position(key, value)
    if number == 0:
        raise ScheduleError(f"{key}={shown(value)} would stop the clock; use a number above 0")
    return number


def _batch_table(batches: Any) -> tuple[tuple[int, int], ...]:
    table: dict[int, int] = {}
    for pair in items("batches", batches.items() if isinstance(batches, Mapping) else batches):
        if not is_list(pair) or len(pair) != 2:
            raise ScheduleError(
                f"batches holds {shown(pair)}; map each first update to a size, as in {{0: 4096}}"
            )
        update = units.count("an update in batches", pair[0])
        if update in table:
            raise ScheduleError(f"batches gives update {update} twice; keep one")
        table[update] = units.count(f"batches[{update}]", pair[1], least=1)
    if 0 not in table:
        raise ScheduleError(f"batches starts at update {min(table)}; add the size from update 0")
    return tuple(sorted(table.items()))
