"""`Schedule`: what every node can do."""

from __future__ import annotations

import math
import sys
from fractions import Fraction
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from lrsched import scalars
from lrsched.errors import ScheduleError, shown
from lrsched.limits import LAST_POSITION, MAX_DEPTH, MAX_NODES, MAX_UNFOLDED
from lrsched.shapes import Shape

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import ClassVar, NoReturn

    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from lrsched.ir.lowered import Lowered


class Schedule:
    """An immutable, pure function from the number of updates already applied to the next rate.

    Make one with a builder, such as `lrsched.warmup_cosine`. Schedules and numbers combine
    with `*` and `+`, and a number can divide one.
    """

    # The modules that do the work build on the nodes, so the methods import them on first use.

    __match_args__: ClassVar[tuple[str, ...]]
    __array_ufunc__ = None  # Makes `np.float64(2) * s` a schedule rather than an array.

    _length: scalars.Exact | None
    _depth: int
    _nodes: int
    _unfolded: int

    def __call__(self, k: int) -> float:
        """The rate that update `k` applies, counting from 0."""
        if type(k) is not int or not 0 <= k <= LAST_POSITION:
            k = scalars.position(k)
        return self._curve(k)

    def values(self, updates: ArrayLike | Iterable[int]) -> NDArray[np.float64]:
        """The rates at many positions, as a float64 array of the same shape."""
        return self._lowered.values(updates)

    @property
    def total(self) -> int | None:
        """The number of updates, from which on the value holds. None if open-ended."""
        return None if self._length is None else math.ceil(self._length)

    @cached_property
    def peak(self) -> float:
        """The largest value at any position."""
        from lrsched.ir.peak import peak

        return peak(self._lowered.pieces)

    @cached_property
    def fingerprint(self) -> str:
        """16 hex digits that name these nodes, the same in every process and Python version."""
        from lrsched.ir.encode import fingerprint

        return fingerprint(self)

    def __mul__(self, other: Schedule | float) -> Schedule:
        return _pointwise("multiply", self, other)

    def __rmul__(self, other: float) -> Schedule:
        return _pointwise("multiply", other, self)

    def __add__(self, other: Schedule | float) -> Schedule:
        return _pointwise("add", self, other)

    def __radd__(self, other: float) -> Schedule:
        return _pointwise("add", other, self)

    def __truediv__(self, divisor: float) -> Schedule:
        if isinstance(divisor, Schedule) or not scalars.non_negative("a divisor", divisor):
            return self.__rtruediv__(divisor)
        return self * (1 / float(divisor))

    def __rtruediv__(self, other: object) -> NoReturn:
        raise ScheduleError(
            "only a number above 0 can divide a schedule; for a decay such as 1 / (1 + k), use "
            "inverse_sqrt(1, timescale=1) times itself, or from_callable(fn, total)"
        )

    def __sub__(self, other: object = None) -> NoReturn:
        raise ScheduleError(
            "a schedule is never negative, so it takes no minus. For 1 - s, swap the ends, as in "
            "ramp(1, 0, n) for 1 - ramp(0, 1, n), or use from_callable(lambda k: 1 - s(k), total)"
        )

    __rsub__ = __neg__ = __sub__

    def __repr__(self) -> str:
        from lrsched.ir.describe import describe

        return describe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(map(_without_fractions, fields_of(self).values()))

    @cached_property
    def _lowered(self) -> Lowered:
        from lrsched.ir.lowering import lower

        return lower(self)

    @cached_property
    def _curve(self) -> Callable[[int], float]:
        return self._lowered.curve

    @cached_property
    def _json(self) -> str:
        from lrsched.ir.encode import json_text

        return json_text(self)

    def _finish(
        self,
        length: scalars.Exact | None,
        children: Iterable[Schedule] = (),
        copies: int = 1,
        **checked: object,
    ) -> None:
        """End a node's construction: store its checked fields, and hold it to the limits.

        `copies` is how often lowering may have to go through the children.
        """
        allow_in_torch_load()
        depth, nodes, unfolded = 1, 1, 1
        for child in children:
            depth, nodes = max(depth, child._depth + 1), nodes + child._nodes
            unfolded += copies * child._unfolded
        if depth > MAX_DEPTH:
            raise ScheduleError(
                f"the schedule nests over the limit of {MAX_DEPTH} levels; flatten it"
            )
        if nodes > MAX_NODES:
            raise ScheduleError(f"the schedule is over the limit of {MAX_NODES:,} nodes; use fewer")
        if unfolded > MAX_UNFOLDED:
            raise ScheduleError(
                f"the schedule unfolds into more than the limit of {MAX_UNFOLDED:,} nodes; "
                "use fewer parts, growing cycles or batch sizes"
            )
        if length is not None and length > LAST_POSITION:
            raise ScheduleError(
                "the schedule is longer than the limit of 2**53 updates; shorten it"
            )
        vars(self).update(checked, _length=length, _depth=depth, _nodes=nodes, _unfolded=unfolded)


def as_schedule(key: str, value: object) -> Schedule:
    if not isinstance(value, Schedule):
        repair = (
            "tabulate it with from_callable" if callable(value) else "use a builder to make one"
        )
        if type(value).__module__.startswith("lrsched.backends."):
            repair = "give the one that it was made from, or of a sweep, one member's"
        raise ScheduleError(f"{key}={shown(value)} is not a schedule; {repair}")
    return value


def fields_of(node: Schedule) -> dict[str, Any]:
    return {name: getattr(node, name) for name in node.__match_args__}


def allow_in_torch_load() -> None:
    """Lightning's `save_hyperparameters` puts a schedule into the checkpoint.

    `torch.load` builds only the classes on its list of safe ones. Ours hold nothing but numbers, so
    they join that list once torch is loaded. It is never imported for this.
    """
    if serialization := sys.modules.get("torch.serialization"):
        _allow(serialization)


@cache
def _allow(serialization: Any) -> None:
    kinds: list[type] = [*Schedule.__subclasses__(), *Shape.__subclasses__()]
    serialization.add_safe_globals([k for k in kinds if k.__module__.startswith("lrsched.")])


def _without_fractions(value: object) -> object:
    """`torch.load` refuses a Fraction, and every node reads one from its text."""
    if isinstance(value, tuple) and Fraction in map(type, value):
        return tuple(map(_without_fractions, value))
    return str(value) if isinstance(value, Fraction) else value


def lowered(schedule: Schedule) -> Lowered:
    """The schedule as flat pieces. They are made on first use, and kept."""
    return schedule._lowered


def encoded(schedule: Schedule) -> str:
    """The schedule's nodes as JSON text. It is kept, as a long table takes a second to encode."""
    return schedule._json


def check_limits(schedule: Schedule) -> None:
    """Raise now, and not in the middle of a run, if lowering the schedule passes a limit."""
    lowered(schedule)


def _pointwise(operation: str, *parts: Any) -> Schedule:
    from lrsched.ir.nodes import Pointwise

    return Pointwise(operation, parts)
