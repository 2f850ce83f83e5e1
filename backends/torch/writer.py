"""Putting scheduled values into parameter groups."""

from collections.abc import Callable, Iterable
from numbers import Real
from operator import is_
from typing import Any

import torch

from lrsched.backends.torch.optimizers import Group
from lrsched.errors import ScheduleError, choices
from lrsched.ir.schedule import Schedule, lowered

_BETAS = ("beta1", "beta2")


def read_setting(group: Group, name: str) -> Any:
    settings = {key: value for key, value in group.items() if key == "lr" or _is_number(value)}
    settings = dict(zip(_BETAS, group.get("betas") or (), strict=False)) | settings
    if name not in settings:
        raise ScheduleError(
            f"the optimizer has no number called {name!r}; {choices(name, settings)}"
        )
    value = settings[name]
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        raise ScheduleError(f"{name}={value} is a tensor of integers; make it a float tensor")
    return value


def _is_number(value: object) -> bool:
    return isinstance(value, Real | torch.Tensor) and not isinstance(value, bool)


class Slot:
    """Stands in for a group where a setting is more than a float under its own key.

    It reads back the very float that was written, unless something else has written since.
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
        self._value = stored = value
        if self.tensor is not None:
            # In place: a compiled step or a CUDA graph has this very tensor as its input.
            stored = self.tensor.fill_(value)  # type: ignore[assignment]
            self._version = self._stamp()
        if self._in_betas:
            betas = list(self._group["betas"])
            betas[_BETAS.index(name)] = stored
            self._group["betas"] = tuple(betas)
        else:
            self._group[name] = stored

    def _stamp(self) -> int:
        """Counts writes to the tensor without reading it, which would wait for its device."""
        assert self.tensor is not None
        return 0 if self.tensor.is_inference() else self.tensor._version


class _Lane:
    """The places that all get one value."""

    __slots__ = ("curve", "name", "places", "scale", "written")

    def __init__(self, name: str, curve: Callable[[int], float] | None, scale: float) -> None:
        self.name, self.scale = name, scale
        self.curve = curve  # None: the same as in the lane before.
        self.places: list[Any] = []
        self.written: object = None


class Writer:
    """Writes a position's values into one list of groups."""

    def __init__(
        self,
        groups: list[Group],
        targets: Iterable[tuple[str, int, Schedule, float]],
        tensors: dict[tuple[str, int], torch.Tensor],
    ) -> None:
        """`targets` are names, groups, schedules and scales. `tensors` lasts across writers."""
        self.groups, self.members = groups, list(groups)
        self.first_rate: object = None  # As last seen; a cheap sign of outside writes.
        self.reached_zero = False  # Set when a value becomes 0, and cleared by whoever reads it.
        tracks: dict[int, dict[tuple[str, float], _Lane]] = {}
        taken = {id(tensor) for tensor in tensors.values()}
        for name, index, schedule, scale in targets:
            group, setting = groups[index], read_setting(groups[index], name)
            if isinstance(setting, torch.Tensor) and (name, index) not in tensors:
                tensors[name, index] = setting.clone() if id(setting) in taken else setting
                taken.add(id(setting))
            tensor = tensors.get((name, index))
            lanes = tracks.setdefault(id(schedule), {})
            if (name, scale) not in lanes:
                lanes[name, scale] = _Lane(name, None if lanes else lowered(schedule).curve, scale)
            simple = tensor is None and name in group
            lanes[name, scale].places.append(group if simple else Slot(group, name, tensor))
        self._lanes = [lane for lanes in tracks.values() for lane in lanes.values()]

    def serves(self, groups: list[Group]) -> bool:
        """Whether these are still the very groups that it writes to."""
        members = self.members
        if groups is not self.groups or len(groups) != len(members):
            return False
        # The general test costs a tenth of a whole step, and most optimizers have one group.
        return groups[0] is members[0] if len(members) == 1 else all(map(is_, groups, members))

    def write(self, k: int) -> list[tuple[str, Any, Any]] | None:
        """Returns the name, found value and our last value of each place that another changed."""
        foreign = None
        unscaled = 0.0
        for lane in self._lanes:
            if lane.curve:
                unscaled = lane.curve(k)
            name, before = lane.name, lane.written
            lane.written = value = lane.scale * unscaled
            if not value and before != 0:
                self.reached_zero = True
            for place in lane.places:
                if place[name] is not before:
                    foreign = foreign or []
                    found = place[name]
                    # A tensor is about to be filled, so what it held is copied.
                    foreign.append(
                        (name, found.clone() if torch.is_tensor(found) else found, before)
                    )
                place[name] = value
        self.first_rate = self.members[0]["lr"]
        return foreign
