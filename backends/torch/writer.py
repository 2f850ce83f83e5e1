"""Putting scheduled values into one optimizer's groups, and noticing when something else has.

This runs at every update, for what may be hundreds of groups, so the work is sorted out once
beforehand. The places that get the same value form a lane, and each schedule is evaluated once
however many lanes it feeds. A lane also remembers the float object that it last wrote. An identity
test then shows whether something else has written since, without reading a tensor from its device.
"""

from collections.abc import Callable, Sequence
from numbers import Real
from operator import is_
from typing import Any, NamedTuple

import torch

from lrsched.backends.torch.optimizers import Group, differs
from lrsched.ir.schedule import Schedule, lowered
from lrsched.ir.terms import Pieces, python_curve
from lrsched.numeric.limits import LAST_POSITION

_BETAS = ("beta1", "beta2")


def settings(group: Group) -> dict[str, Any]:
    """What a schedule could drive in this group."""
    numbers = {key: value for key, value in group.items() if key == "lr" or _is_number(value)}
    return dict(zip(_BETAS, group.get("betas") or (), strict=False)) | numbers


def _is_number(value: object) -> bool:
    return isinstance(value, Real | torch.Tensor) and not isinstance(value, bool)


class Target(NamedTuple):
    """A setting to drive. If it is a tensor, `tensor` is the one to fill."""

    group: Group
    name: str
    schedule: Schedule
    scale: float
    tensor: torch.Tensor | None


class _Slot:
    """Stands in for a group where the setting is a tensor, or a member of the tuple `betas`.

    Like a group, it reads back the very float that was written, unless something else has written.
    """

    def __init__(self, group: Group, name: str, tensor: Any) -> None:
        self._group, self._in_betas, self.tensor = group, name not in group, tensor
        self._value: object = None
        self.version = -1  # The tensor's count of writes, after our last one.

    def __getitem__(self, name: str) -> object:
        found = self._group["betas"][_BETAS.index(name)] if self._in_betas else self._group[name]
        unchanged = found is self.tensor and found is not None and _version(found) == self.version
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


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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


class Writer:
    def __init__(self, groups: Sequence[Group], targets: Sequence[Target]) -> None:
        self.groups = list(groups)
        self.tensors = [target.tensor for target in targets]
        self.first_rate: object = None  # The first group's `lr` after our last write.
        self.has_a_zero_rate = False
        # Tensors are filled in place, because a compiled step or a CUDA graph has them as inputs.
        # Each value is put into one tensor, and a single call copies it to all the others.
        self._filled: dict[tuple[_Lane, object], torch.Tensor] = {}
        self._copies: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        self._slots: list[_Slot] = []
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
                self._slots.append(lane.places[-1])
                kind = lane, (tensor.device, tensor.dtype, tensor.shape)
                if self._filled.setdefault(kind, tensor) is not tensor:
                    self._copies.append(tensor)
                    self._sources.append(self._filled[kind])
        self._lanes = [lane for lanes in by_value.values() for lane in lanes.values()]
        # The commonest case, one group with a float rate, has a shorter way through the methods.
        places = [(lane.name, place is groups[0]) for lane in self._lanes for place in lane.places]
        self._only_rate = self._lanes[0] if places == [("lr", True)] and len(groups) == 1 else None

    def serves(self, groups: Sequence[Group]) -> bool:
        """Whether these are the very groups that it writes to."""
        return len(groups) == len(self.groups) and all(map(is_, groups, self.groups))

    def is_intact(self, groups: Sequence[Group]) -> bool:
        """Whether they are, and still hold the very objects that it wrote."""
        if self._only_rate is not None:
            ours = self.groups[0]
            return len(groups) == 1 and groups[0] is ours and ours["lr"] is self.first_rate
        for lane in self._lanes:
            name, written = lane.name, lane.written
            for place in lane.places:
                if place[name] is not written:
                    return False
        return self.serves(groups) and groups[0]["lr"] is self.first_rate

    def foreign_value(self) -> tuple[str, Any, float] | None:
        """A setting that something else has changed: its name, its value and ours."""
        for lane in self._lanes:
            for found in (place[lane.name] for place in lane.places):
                if found is not lane.written and differs(found, lane.written):
                    return lane.name, found, lane.written
        return None

    def write(self, k: int) -> None:
        """Write the values of position `k`."""
        if (lane := self._only_rate) is not None and lane.first <= k <= lane.last:
            self.groups[0]["lr"] = lane.written = self.first_rate = lane.scale * lane.curve(k)
            self.has_a_zero_rate = not lane.written
            return
        unscaled, self.has_a_zero_rate = 0.0, False
        for lane in self._lanes:
            if lane.pieces is not None:
                if not lane.first <= k <= lane.last:  # A run stays in one piece for long.
                    lane.first, lane.last, term = next(lane.pieces.spans(k, LAST_POSITION))
                    lane.curve = python_curve(term)
                unscaled = lane.curve(k)
            name = lane.name
            lane.written = value = lane.scale * unscaled
            if not value and name == "lr":
                self.has_a_zero_rate = True
            for place in lane.places:
                place[name] = value
        for (lane, _), tensor in self._filled.items():
            tensor.fill_(lane.written)
        if self._copies:
            torch._foreach_copy_(self._copies, self._sources)
        for slot in self._slots:
            slot.version = _version(slot.tensor)
        self.first_rate = self.groups[0]["lr"]
