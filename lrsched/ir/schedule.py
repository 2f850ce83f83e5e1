"""`Schedule`, the public face of every node.

A schedule is a tree of the immutable nodes in `nodes.py`, and this class is their base. All that is
derived from the tree, such as its flat pieces, its peak and its JSON text, is computed on first use
and kept. So building a schedule is cheap, and so is each later call.
"""

from __future__ import annotations

import math
import sys
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lrsched.errors import ScheduleError, shown
from lrsched.numeric import scalars
from lrsched.numeric.limits import LAST_POSITION, MAX_DEPTH, MAX_NODES, MAX_UNFOLDED
from lrsched.shapes import Shape

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import ClassVar, NoReturn

    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from lrsched.ir.lowered import Lowered


class Schedule:
    """A learning-rate schedule, as a pure function from an update's number to its rate.

    Make one with a recipe or a part, such as `warmup_cosine` or `ramp`, and not with this class. A
    schedule is immutable, hashable and picklable. It keeps no position, so any number of optimizers
    can share it.

    `s(k)` is the rate that update `k` applies, as a float that is never negative. `k` is the number
    of updates already applied, so the first update has `s(0)`. It must be a whole number of 0 or
    more. For a traced `k`, call `to_optax(s)` instead.

    Operators make new schedules:

    - `s * t` and `s + t` are the product and the sum at each update, where `t` is a schedule or a
      number. The result ends when its longest schedule does, and has no total if one of them never
      ends.
    - `s / x` is `s * (1 / x)`, for a number `x` above 0.
    - Subtraction is refused, because a schedule is never negative.

    `s == t` tells whether the two are made of the same parts. To compare their rates, use
    `lrsched.analysis.diff`.

    Example:
        >>> import lrsched
        >>> s = lrsched.warmup_linear(peak=1, total=6, warmup=2)
        >>> s(0), s(2), s(5), s(6), s(100)
        (0.0, 1.0, 0.25, 0.0, 0.0)
        >>> s.total, s.peak, (0.5 * s + 0.25)(2)
        (6, 1.0, 0.75)
    """

    # The modules that do the work build on the nodes, so the methods import them on first use.

    __match_args__: ClassVar[tuple[str, ...]]
    __array_ufunc__ = None  # Makes `np.float64(2) * s` a schedule rather than an array.

    _length: scalars.Exact | None  # The total before it is rounded up to a whole update.
    _depth: int
    _nodes: int
    _unfolded: int  # The nodes that lowering may visit, with each copy counted.

    def __call__(self, k: int) -> float:
        """The rate that update `k` applies, as a float.

        Args:
            k: The number of updates already applied, so 0 for the first. It may lie past the total.
        """
        if type(k) is not int or not 0 <= k <= LAST_POSITION:
            k = scalars.position(k)
        return self._curve(k)

    def values(self, updates: ArrayLike | Iterable[int]) -> NDArray[np.float64]:
        """The rates of many updates at once, computed with NumPy.

        Args:
            updates: Whole numbers of 0 or more, as a range, a list, an iterator or an array.

        Returns:
            A float64 NumPy array of the same shape as `updates`.

        Example:
            >>> import lrsched
            >>> lrsched.ramp(0, 1, 4).values(range(6)).tolist()
            [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
        """
        return self._lowered.values(updates)

    @property
    def total(self) -> int | None:
        """The number of updates in the schedule, or None if it is open-ended.

        The last update is `total - 1`. From `total` on, the schedule holds the value `s(total)`.
        """
        return None if self._length is None else math.ceil(self._length)

    @cached_property
    def peak(self) -> float:
        """The largest value at any update.

        Where a rising and a falling curve nearly cancel, it is the largest that a bounded search
        finds.
        """
        from lrsched.ir.peak import peak

        return peak(self._lowered.pieces)

    @cached_property
    def fingerprint(self) -> str:
        """A name for this schedule, as 16 hex digits that are the same in every process.

        It is a hash of the nodes that `to_dict` gives, and does not depend on the Python version.
        Two ways of writing one curve can have different fingerprints, so use
        `lrsched.analysis.diff` to compare rates.
        """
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
        if isinstance(value, list) and value and isinstance(value[0], Schedule):
            repair = "it is a list of them, such as one for each group. Take one at a time"
        if type(value).__module__.startswith("lrsched.backends."):
            repair = "give the one that it was made from, or of a sweep, one member's"
        raise ScheduleError(f"{key}={shown(value)} is not a schedule; {repair}")
    return value


def fields_of(node: Schedule) -> dict[str, Any]:
    return {name: getattr(node, name) for name in node.__match_args__}


class TorchLoadPermit:
    """Lets `torch.load` read a checkpoint that holds a schedule.

    Lightning's `save_hyperparameters` puts schedules into checkpoints, and `torch.load` builds only
    the classes on its list of safe ones. Ours hold nothing but numbers, so they join that list.
    torch may be imported later or never, so this waits for it as a finder that finds no module.
    """

    is_given = False

    @classmethod
    def install(cls) -> None:
        cls.find_spec()
        if not cls.is_given:
            sys.meta_path.insert(0, cls)

    @classmethod
    def find_spec(cls, *_: object, **__: object) -> None:
        allow = getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None)
        if allow and not cls.is_given:
            cls.is_given = True
            kinds: list[type] = [*Schedule.__subclasses__(), *Shape.__subclasses__()]
            allow([kind for kind in kinds if kind.__module__.startswith("lrsched.")])


def _without_fractions(value: object) -> object:
    """Fractions as text, because `torch.load` refuses a Fraction. Every node reads the text."""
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
