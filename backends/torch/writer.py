"""Putting scheduled values into parameter groups.

This runs at every update, for what may be hundreds of groups, so the work is sorted out once
beforehand. The places that get the same value form a lane, and each schedule is evaluated once
however many lanes it feeds. A lane also remembers the float object that it last wrote. An identity
test then shows whether something else has written since, without reading a tensor from its device.
"""

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NamedTuple

import torch

from lrsched.backends.torch.optimizers import Group, copied
from lrsched.ir.schedule import Schedule, lowered
from lrsched.ir.terms import Pieces, python_curve
from lrsched.limits import LAST_POSITION

_BETAS = ("beta1", "beta2")


def settings(group: Group) -> dict[str, Any]:
    """What a schedule could drive in this group."""
    numbers = {key: value for key, value in group.items() if key == "lr" or _is_number(value)}
    return dict(zip(_BETAS, group.get("betas") or (), strict=False)) | numbers


def _is_number(value: object) -> bool:
    return isinstance(value, Real | torch.Tensor) and not isinstance(value, bool)


class _Slot:
    """Stands in for a group where the setting is a tensor, or a member of the tuple `betas`.

    `Writer.write` can then treat it like a plain float under its own key. It reads back the very
    float that was written, unless something else has written since.
    """

    def __init__(self, group: Group, name: str, tensor: torch.Tensor | None) -> None:
        self._group, self.tensor = group, tensor
        self._in_betas = name not in group
        self._value: object = None
        self._version = -1

    def __getitem__(self, name: str) -> object:
        found = self._group["betas"][_BETAS.index(name)] if self._in_betas else self._group[name]
        unchanged = (
            self.tensor is not None and found is self.tensor and self._version == self._stamp()
        )
        return self._value if unchanged else found

    def __setitem__(self, name: str, value: float) -> None:
        self._value = value
        stored = value if self.tensor is None else self.tensor
        if self._in_betas:
            betas = list(self._group["betas"])
            betas[_BETAS.index(name)] = stored
            self._group["betas"] = tuple(betas)
        else:
            self._group[name] = stored

    def filled(self) -> None:
        self._version = self._stamp()

    def _stamp(self) -> int:
        """Counts writes to the tensor without reading it, which would wait for its device."""
        assert self.tensor is not None
        return 0 if self.tensor.is_inference() else self.tensor._version


class _Lane:
    """The places that all get one value."""

    __slots__ = ("curve", "first", "last", "name", "pieces", "places", "scale", "written")
    curve: Callable[[int], float]

    def __init__(self, name: str, pieces: Pieces | None, scale: float) -> None:
        self.name, self.scale = name, scale
        self.pieces = pieces  # None if the lane before has evaluated the same schedule.
        self.first, self.last = 0, -1  # The positions for which `curve` holds.
        self.places: list[Any] = []
        self.written: Any = None

    def find_piece(self, k: int) -> None:
        """A run stays in one piece for long, so it need not be looked up at each update."""
        assert self.pieces
        self.first, self.last, term = next(self.pieces.spans(k, LAST_POSITION))
        self.curve = python_curve(term)


class _Tensors:
    """Fills tensors in place, because a compiled step or a CUDA graph has them as its inputs.

    Each value is put into one tensor, and a single call copies it to all the others.
    """

    def __init__(self) -> None:
        self._firsts: dict[tuple[_Lane, object], torch.Tensor] = {}
        self._copies: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        self.slots: list[_Slot] = []

    def add(self, lane: _Lane, slot: _Slot, tensor: torch.Tensor) -> None:
        self.slots.append(slot)
        first = self._firsts.setdefault((lane, (tensor.device, tensor.dtype, tensor.shape)), tensor)
        if first is not tensor:
            self._copies.append(tensor)
            self._sources.append(first)

    def fill(self) -> None:
        for (lane, _), tensor in self._firsts.items():
            tensor.fill_(lane.written)
        if self._copies:
            torch._foreach_copy_(self._copies, self._sources)
        for slot in self.slots:
            slot.filled()


class Target(NamedTuple):
    """A setting to drive. If it is a tensor, `tensor` is the one to fill."""

    group: Group
    name: str
    schedule: Schedule
    scale: float
    tensor: torch.Tensor | None


class Foreign(NamedTuple):
    """A value that something else wrote over ours."""

    name: str
    found: Any
    ours: float | None


class Writer:
    def __init__(self, first_group: Group, targets: Iterable[Target]) -> None:
        self._first_group = first_group
        self.first_rate: object = None  # The first group's `lr` as last written by us.
        self.reached_zero = False  # A value has become 0 since `forget_zero`.
        tensors = _Tensors()
        # Comparing schedules is slow for a long table, so each object is looked up only once.
        by_value: dict[Schedule, dict[tuple[str, float], _Lane]] = {}
        by_object: dict[int, dict[tuple[str, float], _Lane]] = {}
        for group, name, schedule, scale, tensor in targets:
            if id(schedule) not in by_object:
                by_object[id(schedule)] = by_value.setdefault(schedule, {})
            lanes = by_object[id(schedule)]
            if (name, scale) not in lanes:
                lanes[name, scale] = _Lane(name, None if lanes else lowered(schedule).pieces, scale)
            lane = lanes[name, scale]
            simple = tensor is None and name in group
            lane.places.append(group if simple else _Slot(group, name, tensor))
            if tensor is not None:
                tensors.add(lane, lane.places[-1], tensor)
        self._lanes = [lane for lanes in by_value.values() for lane in lanes.values()]
        self._tensors = tensors if tensors.slots else None
        # The commonest case, one float rate, has a shorter way through `write`.
        places = [
            (lane.name, place is first_group) for lane in self._lanes for place in lane.places
        ]
        self._only_rate = self._lanes[0] if places == [("lr", True)] else None

    def forget_zero(self) -> None:
        self.reached_zero = False

    def write(self, k: int) -> list[Foreign] | None:
        """Write the values of position `k`. Returns any values that had replaced our last ones."""
        lane, group = self._only_rate, self._first_group
        # The fast path leaves a new piece, a foreign write and a rate of 0 to the loop below.
        if (
            lane is not None
            and lane.first <= k <= lane.last
            and group["lr"] is lane.written
            and (value := lane.scale * lane.curve(k))
        ):
            group["lr"] = lane.written = self.first_rate = value
            return None
        foreign = None
        unscaled = 0.0
        for lane in self._lanes:
            if lane.pieces is not None:
                if k > lane.last or k < lane.first:
                    lane.find_piece(k)
                unscaled = lane.curve(k)
            name, before = lane.name, lane.written
            lane.written = value = lane.scale * unscaled
            if not value and before != 0:
                self.reached_zero = True
            for place in lane.places:
                if place[name] is not before:
                    foreign = foreign or []
                    foreign.append(Foreign(name, copied(place[name]), before))
                place[name] = value
        if self._tensors is not None:
            self._tensors.fill()
        self.first_rate = group["lr"]
        return foreign
