"""The owner of a scheduler's multiplier and plateau rule."""

from dataclasses import asdict, replace
from typing import Any

import torch.distributed

from lrsched.errors import ScheduleError
from lrsched.steering import Steering, agreed, as_metric, as_plateau


class Helm:
    def __init__(self, plateau: object) -> None:
        self._rule = None if plateau is None else as_plateau("plateau", plateau)
        self._steering = Steering()
        self._set_at: int | None = None

    @property
    def multiplier(self) -> float:
        return self._steering.multiplier

    def at(self, updates: int) -> Steering:
        """The steering after this many updates.

        Once an update has followed the last edit, the last multiplier applied is the present one.
        Working that out here spares `step` a call at each update.
        """
        steering = self._steering
        if updates == self._set_at or steering.last == steering.multiplier:
            return steering
        return replace(steering, last=steering.multiplier)

    def set(self, steering: Steering, updates: int | None) -> None:
        self._steering, self._set_at = steering, updates

    def reported(self, metric: object, updates: int, sync: bool) -> Steering:
        if self._rule is None:
            raise ScheduleError(
                "report has no rule to go by; pass plateau=lrsched.Plateau(...) where the "
                "scheduler is made"
            )
        value = as_metric(metric)
        if sync and torch.distributed.is_available() and torch.distributed.is_initialized():
            values = [value] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(values, value)
            value = agreed(values)
        return self.at(updates).reported(self._rule, value, updates)

    def rule_as_data(self) -> dict[str, Any] | None:
        return None if self._rule is None else asdict(self._rule)
